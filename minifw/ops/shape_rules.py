"""The checks that shape rules share."""

from collections.abc import Iterable
from math import prod

from minifw.refusals import Refusal, require
from minifw.tensor_types import DType, Shape, TensorType

MAX_RANK = 16
MAX_BYTES = 1 << 38


FLOATS = "f"
INTEGERS = "iu"
NUMBERS = "fiu"
TRUTHS = "b"
ANYTHING = "fiubO"
"""Sets of element types, as NumPy's kind letters."""
_KIND_NAMES = {FLOATS: "floating-point ", INTEGERS: "integer ", NUMBERS: "numeric ", TRUTHS: "boolean "}
_KIND_NAMES |= {kinds + TRUTHS: f"{_KIND_NAMES[kinds]}or boolean " for kinds in (INTEGERS, NUMBERS)}


def common_type(kinds: str, *inputs: TensorType | None) -> DType:
    """The one element type, of one of the `kinds`, that the given inputs share."""
    dtypes = [x.dtype for x in inputs if x is not None]
    if dtypes[0].kind not in kinds or len(set(dtypes)) > 1:
        raise Refusal(f"needs inputs of one {_KIND_NAMES.get(kinds, '')}type; got {', '.join(map(str, dtypes))}")
    return dtypes[0]


def float_type(*inputs: TensorType | None) -> DType:
    """The one floating-point type that the given inputs share."""
    return common_type(FLOATS, *inputs)


def same_type(kinds: str, *inputs: TensorType) -> TensorType:
    """The shape and element type that the inputs of an elementwise operator share."""
    if any(x.shape != inputs[0].shape for x in inputs):
        raise Refusal(f"needs inputs of one shape; got {', '.join(str(x.shape) for x in inputs)}")
    return TensorType(inputs[0].shape, common_type(kinds, *inputs))


def require_kind(port: str, x: TensorType, kinds: str) -> None:
    if x.dtype.kind not in kinds:
        raise Refusal(f"{port} must have {_KIND_NAMES[kinds]}elements; got {x}")


def require_single(port: str, x: TensorType, kinds: str = FLOATS) -> None:
    """The rule for a rate, a weight or a counter: one element in any shape, and of any width."""
    require_kind(port, x, kinds)
    if x.size != 1:
        raise Refusal(f"{port} must have one element; got {x}")


def distinct_axes(axes: Iterable[int], ndim: int) -> Shape:
    """`axes` counted from the front, in their own order."""
    resolved = tuple(resolve_axis(axis, ndim) for axis in axes)
    require(len({*resolved}) == len(resolved), f"an axis is named twice in {resolved}")
    return resolved


def require_rank(name: str, shape: Shape) -> Shape:
    """Call this before any arithmetic on a shape from a file, whose product could have millions of digits."""
    require(len(shape) <= MAX_RANK, f"{name} would have {len(shape)} dimensions; the limit is {MAX_RANK}")
    return shape


def require_size(name: str, y: TensorType) -> None:
    """An empty tensor counts without its empty axes, because NumPy multiplies the others."""
    if prod(filter(None, y.shape)) * y.dtype.itemsize > MAX_BYTES:
        raise Refusal(f"{name} would be {y}; the limit is {MAX_BYTES >> 30} GiB")


def integers_in(port: str, x: TensorType) -> Shape:
    """The elements of one of the `shape_inputs`."""
    require_kind(port, x, INTEGERS)
    require(x.ndim <= 1, f"{port} must be a vector; got {x}")
    return x.elements


def resolve_axis(axis: int, ndim: int, name: str = "axis") -> int:
    """`axis` counted from the front."""
    require(-ndim <= axis < ndim, f"{name}={axis} is out of range for {ndim} dimensions")
    return axis % ndim


def require_shape(port: str, x: TensorType, shape: Shape) -> None:
    if x.shape != shape:
        raise Refusal(f"{port} must have the shape {shape}; got {x.shape}")
