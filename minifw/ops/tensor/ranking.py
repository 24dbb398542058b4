"""The largest or the smallest elements along an axis."""

from minifw.compiler.trace.primitives.indexing import take
from minifw.compiler.trace.primitives.ranking import top_positions
from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.schema import Operator
from minifw.ops.shape_rules import INTEGERS, NUMBERS, require_kind, require_single, resolve_axis
from minifw.ops.tensor.gathering import element_numbers
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import Refusal, require
from minifw.tensor_types import INT64, Array, TensorType, resized


class TopK(Operator, inputs="X k?", outputs="values indices flat_indices?", shape_inputs="k"):
    """The `k` largest elements along `axis` in falling order, or without `largest` the smallest in rising order.

    NaN is larger than any number, and of equal elements the first comes first. `indices` count along the axis, and
    `flat_indices` through all of X. The input `k` takes the place of the argument.
    """

    k: int | None = None
    axis: int = -1
    largest: bool = True

    def infer(self, x: TensorType, k: TensorType | None = None) -> list[TensorType]:
        require_kind("X", x, NUMBERS)
        if k:
            require_single("k", k, INTEGERS)
        count = k.elements[0] if k else self.k
        if count is None:
            raise Refusal("it needs k, as an argument or as an input")
        axis = resolve_axis(self.axis, x.ndim)
        require(
            0 <= count <= x.shape[axis], f"k must be from 0 to the {x.shape[axis]} elements of the axis; got {count}"
        )
        shape = resized(x.shape, axis, count)
        return [TensorType(shape, dtype) for dtype in (x.dtype, INT64, INT64)]

    def forward(self, ctx: Context, x: Array, *_: Array) -> list[Array]:
        xp = ctx.xp
        if not ctx.outputs[0].size:
            return [xp.zeros(y.shape, y.dtype) for y in ctx.outputs]
        axis = self.axis % x.ndim
        count = ctx.outputs[0].shape[axis]
        rows = xp.moveaxis(x, axis, -1)
        positions = top_positions(xp, rows.reshape(-1, x.shape[axis]), count, self.largest)
        indices = xp.moveaxis(positions.reshape(*rows.shape[:-1], count), -1, axis)
        numbers = element_numbers(xp, x.shape, indices, axis)
        return [take(xp, x.ravel(), numbers.ravel(), 0).reshape(indices.shape), indices, numbers]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        inputs = [g.inputs[0], g.outputs[1], g.sole_dy()]
        return [g.op("GatherElementsGradient", inputs, [g.dx()], inherit=False, axis=self.axis)]
