"""Running sums and products along an axis."""

from typing import ClassVar

from minifw.compiler.trace.primitives.accumulating import Running, accumulate
from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.schema import Backward, Operator
from minifw.ops.shape_rules import FLOATS, INTEGERS, NUMBERS, require_single, resolve_axis, same_type
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import require
from minifw.tensor_types import INT64, Array, ArrayModule, TensorType, along, resized


def _flipped(x: Array, axis: int) -> Array:
    return x[along(axis, slice(None, None, -1))]


def _delayed(xp: ArrayModule, x: Array, axis: int, first: int) -> Array:
    """x one place later along the axis, without its last slice."""
    start = xp.full(resized(x.shape, axis, 1), first, x.dtype)
    return xp.concatenate([start, x[along(axis, slice(-1))]], axis)


def _sums_from(xp: ArrayModule, x: Array, axis: int) -> Array:
    """The sum of each element and those after it."""
    return _flipped(accumulate(xp, _flipped(x, axis), axis, "add"), axis)


class _Cumulative(Operator):
    axis: int = 0
    exclusive: bool = False
    reverse: bool = False

    def check(self) -> None:
        is_twice = "axis" in self.input_ports and "axis" in vars(self)
        require(not is_twice, "give axis as an argument or as an input, not both")

    def check_axis(self, x: TensorType, axis: TensorType | None = None) -> None:
        if axis:
            require_single("axis", axis, INTEGERS)
        resolve_axis(axis.elements[0] if axis else self.axis, x.ndim)

    def running_axis(self, x: Array, axis: Array = None) -> int:
        return resolve_axis(self.axis if axis is None else axis.item(), x.ndim)

    def in_running_order(self, x: Array, axis: int) -> Array:
        """It is its own inverse."""
        return _flipped(x, axis) if self.reverse else x


class CumSum(_Cumulative, inputs="X axis?", outputs="Y", shape_inputs="axis"):
    """The sum of each element and those before it along `axis`, which is an argument or an input.

    `exclusive` leaves out the element itself, and `reverse` takes those after it.
    """

    combiner: ClassVar[Running] = "add"
    neutral: ClassVar[int] = 0

    def infer(self, x: TensorType, *axis: TensorType) -> list[TensorType]:
        self.check_axis(x, *axis)
        return [same_type(NUMBERS, x)]

    def forward(self, ctx: Context, x: Array, *given: Array) -> list[Array]:
        if not x.size:
            return [x]
        axis = self.running_axis(x, *given)
        y = accumulate(ctx.xp, self.in_running_order(x, axis), axis, self.combiner)
        return [self.in_running_order(_delayed(ctx.xp, y, axis, self.neutral) if self.exclusive else y, axis)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("CumSum", [g.dy(), *g.inputs[1:]], [g.dx()], reverse=not self.reverse)]


class CumProd(CumSum):
    """The product of each element and those before it, as in CumSum."""

    combiner = "multiply"
    neutral = 1

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("CumProdGradient", [g.dy(), *g.inputs], [g.dx()])]


class CumProdGradient(Backward, _Cumulative, inputs="dY X axis?", outputs="dX", shape_inputs="axis"):
    """dX = the sum of dY * Y / X over the results that X is a factor of, also where X is 0."""

    def infer(self, dy: TensorType, x: TensorType, *axis: TensorType) -> list[TensorType]:
        self.check_axis(x, *axis)
        return [same_type(FLOATS, dy, x)]

    def forward(self, ctx: Context, dy: Array, x: Array, *given: Array) -> list[Array]:
        if not x.size:
            return [x]
        xp = ctx.xp
        axis = self.running_axis(x, *given)
        dy, x = (self.in_running_order(array, axis) for array in (dy, x))
        if self.exclusive:
            dy = _flipped(_delayed(xp, _flipped(dy, axis), axis, 0), axis)
        # The first 0 counts as 1 in its own gradient. It hides the later results from every other element.
        zeros = accumulate(xp, (x == 0).astype(INT64), axis, "add")
        is_first_zero = (x == 0) & (zeros == 1)
        terms = dy * accumulate(xp, xp.where(is_first_zero, 1, x), axis, "multiply")
        before = _sums_from(xp, xp.where(zeros == 0, terms, 0), axis) / x
        dx = xp.where(zeros == 0, before, xp.where(is_first_zero, _sums_from(xp, terms, axis), 0))
        return [self.in_running_order(dx, axis)]
