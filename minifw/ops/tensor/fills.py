"""Operators that make a tensor from their arguments, or from a few numbers."""

from collections.abc import Sequence
from math import ceil, isfinite, prod
from typing import Any, ClassVar

import numpy as np

from minifw.compiler.rounding import ceil_div
from minifw.ops.arguments import is_list
from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.schema import Operator
from minifw.ops.shape_rules import NUMBERS, TRUTHS, common_type, integers_in, require_kind, require_rank, require_single
from minifw.ops.tensor.element_types import named_type
from minifw.proto.caffe2_pb2 import OperatorDef, TensorProto
from minifw.refusals import Refusal, require
from minifw.tensor_types import FLOAT32, FLOAT64, INT64, STRING, UINT8, Array, DType, Shape, TensorType

MAX_CONSTANT = 64
"""The most elements of a given tensor that the shape rule keeps track of, so that it may serve as a shape."""


class Fill(Operator, abstract=True, inputs="like?", outputs="Y", in_place="like:Y", any_device="like", widens=False):
    """The output has the argument `shape`, or the shape of the input followed by `extra_shape`.

    With `input_as_shape`, the input's elements take the place of its shape.
    """

    shape: tuple[int, ...] = ()
    extra_shape: tuple[int, ...] = ()
    input_as_shape: bool = False

    def check(self) -> None:
        if self.n_inputs:
            require(not self.shape, "give the argument 'shape' or an input, not both")
        else:
            require(not (self.extra_shape or self.input_as_shape), "extra_shape and input_as_shape need an input")
        if self.input_as_shape:
            self.specialise(shape_inputs=f"{self.traits.shape_inputs} like")

    def filled_shape(self, like: TensorType | None) -> Shape:
        if like is None:
            shape = self.shape
        else:
            leading = integers_in("the input", like) if self.input_as_shape else like.shape
            shape = leading + self.extra_shape
        require_rank("the output", shape)
        require(min(shape, default=0) >= 0, f"a size must not be negative; got {shape}")
        return shape

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return []


def converted_list(name: str, values: Any, dtype: DType) -> Array:
    """A list from an argument as a vector, unless that would change more than a float's rounding."""
    if len(values) and isinstance(values[0], bytes) != (dtype == STRING):
        raise Refusal(f"{name} cannot fill a tensor of {dtype}; got {values[0]!r:.80}")
    if dtype == STRING:
        return np.array(list(values), STRING)
    given = np.asarray(values)
    require(given.dtype.kind in "biuf", f"{name} must hold numbers")
    with np.errstate(all="ignore"):
        array = given.astype(dtype, copy=False)
    if dtype.kind in "iu":
        changed = given[array != given]
        if changed.size:
            raise Refusal(f"{name} holds {changed[0]}, which does not fit {dtype}")
    return array


class ConstantFill(Fill, inputs="like? V?"):
    """A tensor full of `value`, or of V's one element. Its shape is `shape`, or the input's followed by `extra_shape`.

    With `input_as_shape` the input holds the shape. Without `dtype`, an integer value makes int64, and a float makes
    float32 or the input's floating-point type.
    """

    value: int | float | bytes | None = None
    dtype: int | None = None

    def infer(self, like: TensorType | None = None, v: TensorType | None = None) -> list[TensorType]:
        if self.dtype is not None:
            dtype = named_type("dtype", self.dtype)
        elif v:
            dtype = v.dtype
        elif isinstance(self.value, int | bytes):
            dtype = INT64 if isinstance(self.value, int) else STRING
        else:
            dtype = like.dtype if like and like.dtype.kind == "f" else FLOAT32
        if v:
            require(v.size == 1 and v.dtype == dtype, f"V must be one element of {dtype}; got {v}")
        else:
            self.element(dtype)
        return [TensorType(self.filled_shape(like), dtype)]

    def element(self, dtype: DType) -> Array:
        default = b"" if dtype == STRING else 0
        return converted_list("value", [default if self.value is None else self.value], dtype)

    def forward(self, ctx: Context, like: Array = None, v: Array = None) -> list[Array]:
        shape = ctx.outputs[0].shape
        dtype = ctx.outputs[0].dtype
        if v is not None:
            return [ctx.xp.broadcast_to(v.reshape(()), shape)]
        if dtype == STRING:
            return [np.broadcast_to(self.element(dtype).reshape(()), shape)]
        return [ctx.xp.full(shape, self.element(dtype).item(), dtype)]


class Float16ConstantFill(ConstantFill):
    """ConstantFill for float16."""

    dtype = TensorProto.FLOAT16


class DiagonalFill(ConstantFill, inputs="like?"):
    """ConstantFill where all coordinates are equal, and zeros elsewhere. Only a matrix may have unequal sides.

    In a tall matrix, the diagonal starts again after a row of zeros.
    """

    def infer(self, like: TensorType | None = None, v: TensorType | None = None) -> list[TensorType]:
        [y] = super().infer(like)
        require_kind("Y", y, NUMBERS + TRUTHS)
        is_cube = y.ndim > 2 and len(set(y.shape)) == 1
        require(y.ndim == 2 or is_cube, f"the shape must have 2 sides, or more that are equal; got {y.shape}")
        return [y]

    def forward(self, ctx: Context, like: Array = None, v: Array = None) -> list[Array]:
        y = ctx.outputs[0]
        if not y.size:
            return super().forward(ctx)
        step = sum(prod(y.shape[axis + 1 :]) for axis in range(y.ndim))
        diagonal = ctx.xp.full((ceil_div(y.size, step), 1), self.element(y.dtype).item(), y.dtype)
        return [ctx.xp.pad(diagonal, [(0, 0), (0, step - 1)]).ravel()[: y.size].reshape(y.shape)]


class RangeFill(Fill):
    """The numbers 0, 1, 2 and so on in row-major order, as float32. The shape is as in ConstantFill."""

    def infer(self, like: TensorType | None = None) -> list[TensorType]:
        return [TensorType(self.filled_shape(like), FLOAT32)]

    def forward(self, ctx: Context, like: Array = None) -> list[Array]:
        return [ctx.xp.arange(ctx.outputs[0].size).reshape(ctx.outputs[0].shape)]


class Range(Operator, inputs="start? stop step?", outputs="Y", shape_inputs="start stop step", widens=False):
    """The numbers from `start`, by default 0, up to but without `stop`, in steps of `step`, by default 1."""

    def bounds(self, given: Sequence[Any]) -> tuple[Any, Any, Any]:
        by_port = dict(zip(self.input_ports, given, strict=True))
        return by_port.get("start", 0), by_port["stop"], by_port.get("step", 1)

    def infer(self, *given: TensorType) -> list[TensorType]:
        dtype = common_type(NUMBERS, *given)
        for port, x in zip(self.input_ports, given, strict=True):
            require_single(port, x, NUMBERS)
        start, stop, step = self.bounds([x.elements[0] for x in given])
        require(step != 0, "step must not be 0")
        if dtype.kind != "f":
            return [TensorType((max(ceil_div(stop - start, step), 0),), dtype)]
        steps = (stop - start) / step
        require(isfinite(steps) and isfinite(step), f"start, stop and step must be finite; got {start, stop, step}")
        return [TensorType((max(ceil(steps), 0),), dtype)]

    def forward(self, ctx: Context, *given: Array) -> list[Array]:
        start, _, step = self.bounds([x.item() for x in given])
        y = ctx.outputs[0]
        return [ctx.xp.arange(y.size, dtype=FLOAT64 if y.dtype.kind == "f" else INT64) * step + start]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return []


class _GivenFill(Fill):
    values: Any = ()
    code: ClassVar[int]

    def check(self) -> None:
        super().check()
        if not is_list(self.values):
            raise Refusal(f"argument 'values' must be a list; got {self.values!r:.80}")
        self.vector = self.read_vector()
        if self.vector.dtype == STRING:
            self.specialise(host="Y")
        elif self.vector.size <= MAX_CONSTANT:
            self.specialise(constant_outputs="Y")

    def read_vector(self) -> Array:
        return converted_list("values", self.values, named_type("dtype", getattr(self, "dtype", self.code)))

    def infer(self, like: TensorType | None = None) -> list[TensorType]:
        shape = self.filled_shape(like)
        count = self.vector.size
        require(prod(shape) == count, f"the shape {shape} needs {prod(shape)} values; got {count}")
        elements = tuple(self.vector.tolist()) if self.traits.constant_outputs else None
        return [TensorType(shape, self.vector.dtype, elements)]

    def forward(self, ctx: Context, like: Array = None) -> list[Array]:
        tensor = self.vector.reshape(ctx.outputs[0].shape)
        return [tensor if self.traits.host else ctx.xp.asarray(tensor)]

    def work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        """No work: the values are handed over as they are."""
        return 0


class GivenTensorFill(_GivenFill):
    """A tensor of `values` in row-major order, float32 unless `dtype` is given. Its shape is as in ConstantFill."""

    code = TensorProto.FLOAT
    dtype: int = TensorProto.FLOAT


for _name in ("Double", "Bool", "Int", "Int16", "Int64", "String"):
    _code = "INT32" if _name == "Int" else _name.upper()
    _namespace = {"__doc__": f"GivenTensorFill for {_code}.", "code": TensorProto.DataType.Value(_code)}
    type(f"GivenTensor{_name}Fill", (_GivenFill,), {"__module__": __name__, **_namespace})


class GivenTensorByteStringToUInt8Fill(_GivenFill):
    """GivenTensorFill for UINT8, with the elements as the bytes of the one string in `values`."""

    def read_vector(self) -> Array:
        require(len(self.values) == 1 and isinstance(self.values[0], bytes), "values must be a list of one string")
        return np.frombuffer(self.values[0], UINT8)
