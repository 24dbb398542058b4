"""Putting the maxima of a pooling back where they were."""

from math import prod

from minifw.ops.context import Context, checked_indices
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.schema import Backward, Operator
from minifw.ops.shape_rules import INTEGERS, float_type, integers_in, require_kind, require_shape
from minifw.ops.tensor.gathering import Rows
from minifw.ops.tensor.scattering import scatter_gradients, scattered
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import require
from minifw.tensor_types import Array, Shape, TensorType


def _check_indices(x: TensorType, indices: TensorType) -> None:
    require_kind("indices", indices, INTEGERS)
    require_shape("indices", indices, x.shape)


def _elements(ctx: Context, indices: Array, shape: Shape) -> Rows:
    return Rows(checked_indices(ctx, "indices", indices, prod(shape)).ravel(), prod(shape), 1)


class MaxUnpool(Operator, inputs="X indices shape?", outputs="Y", shape_inputs="shape", widens=False):
    """Zeros, with each element of the NCHW images X at its index, as MaxPool numbers them.

    Y has the `shape`, or else the least that a pooling with these `kernels`, `strides` and `pads` takes to X's.
    """

    kernels: tuple[int, ...]
    strides: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()

    def unpooled_shape(self, x: TensorType) -> Shape:
        rank = len(self.kernels)
        strides = self.strides or (1,) * rank
        pads = self.pads or (0,) * 2 * rank
        fits = (x.ndim, len(strides), len(pads)) == (rank + 2, rank, 2 * rank)
        require(fits, f"X {x.shape} does not go with kernels {self.kernels}, strides {strides} and pads {pads}")
        require(
            min(*self.kernels, *strides, 1, 1) > 0,
            f"kernels and strides must be above 0; got {self.kernels}, {strides}",
        )
        sides = ((x.shape[2 + i] - 1) * strides[i] + self.kernels[i] - pads[i] - pads[rank + i] for i in range(rank))
        return (*x.shape[:2], *sides)

    def infer(self, x: TensorType, indices: TensorType, shape: TensorType | None = None) -> list[TensorType]:
        _check_indices(x, indices)
        return [TensorType(integers_in("shape", shape) if shape else self.unpooled_shape(x), float_type(x))]

    def forward(self, ctx: Context, x: Array, indices: Array, *_: Array) -> list[Array]:
        shape = ctx.outputs[0].shape
        return [scattered(ctx.xp, ctx.xp.zeros(shape, x.dtype), _elements(ctx, indices, shape), x)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("MaxUnpoolGradient", [g.dy(), *g.inputs[:2]], [g.dx()], inherit=False)]


class MaxUnpoolGradient(Backward, inputs="dY X indices", outputs="dX"):
    """dY at each index. Of elements with the same index, only the last has a gradient."""

    def infer(self, dy: TensorType, x: TensorType, indices: TensorType) -> list[TensorType]:
        _check_indices(x, indices)
        return [TensorType(x.shape, float_type(x, dy))]

    def forward(self, ctx: Context, dy: Array, x: Array, indices: Array) -> list[Array]:
        return scatter_gradients(ctx.xp, dy, dy, _elements(ctx, indices, dy.shape), x)[1:]
