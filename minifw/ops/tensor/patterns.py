"""Operators that choose by an element's position: triangles, diagonals and one-hot vectors."""

from math import prod

from minifw.ops.context import Context, checked_indices
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.math.broadcasting import sum_to
from minifw.ops.schema import Backward, Operator
from minifw.ops.shape_rules import (
    FLOATS,
    INTEGERS,
    NUMBERS,
    TRUTHS,
    require_kind,
    require_single,
    resolve_axis,
    same_type,
)
from minifw.ops.tensor.element_types import named_type
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import require
from minifw.tensor_types import BOOL, FLOAT32, Array, ArrayModule, Shape, TensorType, resized


def _diagonals(xp: ArrayModule, x: Array) -> Array:
    """The diagonal of each element of x's matrices: 0 for the main one, and more above it."""
    rows, columns = x.shape[-2:]
    return xp.arange(columns) - xp.arange(rows).reshape(rows, 1)


class Trilu(Operator, inputs="X k?", outputs="Y", in_place="X:Y", widens=False):
    """Each matrix of X with zeros below its diagonal k, or with `upper=0` above it. The main one, 0, is the default."""

    upper: bool = True

    def infer(self, x: TensorType, k: TensorType | None = None) -> list[TensorType]:
        require(x.ndim >= 2, f"X needs at least 2 dimensions; got {x}")
        if k:
            require_single("k", k, INTEGERS)
        return [same_type(NUMBERS + TRUTHS, x)]

    def forward(self, ctx: Context, x: Array, k: Array = None) -> list[Array]:
        if not x.size:
            return [x]
        diagonals = _diagonals(ctx.xp, x)
        edge = 0 if k is None else k.reshape(())
        return [ctx.xp.where(diagonals >= edge if self.upper else diagonals <= edge, x, x.dtype.type(0))]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("Trilu", [g.dy(), *g.inputs[1:]], [g.dx()])]


class EyeLike(Operator, inputs="X", outputs="Y", widens=False):
    """A matrix like X, or of `dtype`, with ones on the diagonal `k`, numbered as in Trilu, and zeros elsewhere."""

    k: int = 0
    dtype: int | None = None

    def infer(self, x: TensorType) -> list[TensorType]:
        require(x.ndim == 2, f"X must be a matrix; got {x}")
        y = TensorType(x.shape, x.dtype if self.dtype is None else named_type("dtype", self.dtype))
        require_kind("Y", y, NUMBERS + TRUTHS)
        return [y]

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        return [_diagonals(ctx.xp, x) == self.k if x.size else ctx.xp.zeros(x.shape, BOOL)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return []


class _Hot(Operator):
    axis: int = -1
    strict: bool = True

    def result_type(self, indices: TensorType, depth: TensorType, values: TensorType | None = None) -> TensorType:
        require_kind("indices", indices, INTEGERS if self.strict else NUMBERS)
        require_single("depth", depth, NUMBERS)
        [size] = depth.elements
        require(0 <= size < 2**63, f"depth must be a size; got {size}")
        require(not values or values.size == 2, f"values must have 2 elements; got {values}")
        size = int(size) if depth.dtype.kind == "f" else size
        axis = resolve_axis(self.axis, indices.ndim + 1)
        return TensorType((*indices.shape[:axis], size, *indices.shape[axis:]), values.dtype if values else FLOAT32)

    def is_hot(self, ctx: Context, indices: Array, shape: Shape) -> Array:
        xp = ctx.xp
        axis = self.axis % len(shape)
        if self.strict:
            indices = checked_indices(ctx, "indices", indices, shape[axis])
        if not prod(shape):
            return xp.zeros(shape, BOOL)
        indices = indices.reshape(resized(shape, axis, 1))
        places = xp.arange(shape[axis]).reshape(shape[axis], *[1] * (len(shape) - axis - 1))
        if indices.dtype.kind == "f":
            indices = xp.where(indices < 0, xp.ceil(indices), xp.floor(indices))
        return (indices == places) | (indices == places - shape[axis])


class OneHot(_Hot, inputs="indices depth values?", outputs="Y", shape_inputs="depth"):
    """A new `axis` of `depth` elements, with 1 at each index and 0 elsewhere, or else values[1] and values[0].

    With `strict=0` an index may be a float, which is truncated, a negative one counts from the end, and one that is out
    of range gives no 1.
    """

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        return [self.result_type(*inputs)]

    def forward(self, ctx: Context, indices: Array, depth: Array, values: Array = None) -> list[Array]:
        is_hot = self.is_hot(ctx, indices, ctx.outputs[0].shape)
        return [is_hot if values is None else ctx.xp.where(is_hot, values.reshape(2)[1:], values.reshape(2)[:1])]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("OneHotGradient", [g.dy(), *g.inputs], [g.dx(2)])] if self.n_inputs == 3 else []


class OneHotGradient(Backward, _Hot, inputs="dY indices depth values", outputs="dvalues", shape_inputs="depth"):
    """The sum of dY over the places of each of the two values."""

    def infer(self, dy: TensorType, *inputs: TensorType) -> list[TensorType]:
        same_type(FLOATS, dy, self.result_type(*inputs))
        return [inputs[2]]

    def forward(self, ctx: Context, dy: Array, indices: Array, depth: Array, values: Array) -> list[Array]:
        xp = ctx.xp
        is_hot = self.is_hot(ctx, indices, dy.shape)
        parts = xp.where(is_hot, 0, dy), xp.where(is_hot, dy, 0)
        return [xp.stack([sum_to(part, ()) for part in parts]).reshape(values.shape)]
