"""Softmax, alone and with its loss."""

from collections.abc import Sequence
from math import prod

from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.math.reductions import to_first_equal
from minifw.ops.nn.losses import check_labels, chosen, labelled
from minifw.ops.schema import Backward, Operator
from minifw.ops.shape_rules import FLOATS, float_type, require_single, resolve_axis, same_type
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import require
from minifw.tensor_types import Array, ArrayModule, Shape, TensorType


def softmax(xp: ArrayModule, x: Array, axes: Shape) -> tuple[Array, Array, Array]:
    """The probabilities, and two terms whose difference is their logarithm, which stays finite where they underflow."""
    shifted = x - x.max(axis=axes, keepdims=True)
    powers = xp.exp(shifted)
    total = powers.sum(axis=axes, keepdims=True)
    return powers * (1 / total), shifted, xp.log(total)


def softmax_gradient(y: Array, dy: Array, axes: Shape) -> Array:
    return y * (dy - (y * dy).sum(axis=axes, keepdims=True))


class Rowwise(Operator, abstract=True):
    """An operator that takes all the axes from `axis` on as one row."""

    axis: int = 1

    def row_axes(self, x: TensorType | Array) -> Shape:
        return tuple(range(resolve_axis(self.axis, x.ndim), x.ndim))


class Rivals(Rowwise, abstract=True):
    """An operator in which the elements of a row compete. With `single_axis`, a row lies along `axis` alone."""

    single_axis: bool = False

    def row_axes(self, x: TensorType | Array) -> Shape:
        axes = super().row_axes(x)
        return axes[:1] if self.single_axis else axes


class Softmax(Rivals, inputs="X", outputs="Y", in_place="X:Y", rows="X"):
    """Y = exp(X) / sum(exp(X)), with the sum over all the axes from `axis` on, or with `single_axis` over that one."""

    def infer(self, x: TensorType) -> list[TensorType]:
        self.row_axes(x)
        return [same_type(FLOATS, x)]

    def mixes_rows(self, inputs: Sequence[TensorType]) -> bool:
        return 0 in self.row_axes(inputs[0])

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        return [softmax(ctx.xp, x, self.row_axes(x))[0] if x.size else x]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("SoftmaxGradient", [g.outputs[0], g.dy()], [g.dx()])]


class SoftmaxGradient(Backward, Rivals, inputs="Y dY", outputs="dX"):
    """dX = Y * (dY - sum(Y * dY))."""

    def infer(self, y: TensorType, dy: TensorType) -> list[TensorType]:
        self.row_axes(y)
        return [same_type(FLOATS, y, dy)]

    def forward(self, ctx: Context, y: Array, dy: Array) -> list[Array]:
        return [softmax_gradient(y, dy, self.row_axes(y))]


class Hardmax(Softmax):
    """Y = 1 at the first largest element of each row and 0 elsewhere, with rows as in Softmax.

    It passes no gradient back.
    """

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        axes = self.row_axes(x)
        return [to_first_equal(ctx.xp, x, x.max(axis=axes, keepdims=True), x.dtype.type(1), axes) if x.size else x]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return []


class _SoftmaxLoss(Rowwise):
    scale: float = 1.0
    label_prob: bool = False
    average_by_batch_size: bool = False

    def check_inputs(self, x: TensorType, label: TensorType, weight: TensorType | None = None) -> None:
        rows, classes = self.matrix(x)
        require(classes, f"X needs at least one class; got the shape {x.shape}")
        if self.label_prob:
            float_type(x, label)
            require(label.shape in (x.shape, (rows, classes)), f"label must be shaped like X {x.shape}; got {label}")
        else:
            check_labels(label, x.shape[: self.axis])
        float_type(x, weight)
        require(not weight or weight.size == rows, f"weight needs an element for each of {rows} rows; got {weight}")

    def matrix(self, x: TensorType | Array) -> Shape:
        axis = self.row_axes(x)[0]
        return prod(x.shape[:axis]), prod(x.shape[axis:])

    def shares(self, xp: ArrayModule, rows: int, weight: Array = None) -> Array:
        """The factor of each row's loss in the total, as a column or one number."""
        if weight is None:
            return self.scale / max(rows, 1)
        total = max(rows, 1) if self.average_by_batch_size else xp.where(weight.sum() == 0, xp.inf, weight.sum())
        return weight.reshape(rows, 1) * self.scale / total


class SoftmaxWithLoss(_SoftmaxLoss, inputs="X label weight?", outputs="P loss"):
    """P = Softmax(X), and loss = scale * the mean of -log P[label] over the rows, weighted if there are weights.

    With `label_prob` each label is a distribution. `average_by_batch_size` divides by the rows, not by their weight.
    """

    def infer(self, x: TensorType, label: TensorType, *weight: TensorType) -> list[TensorType]:
        self.check_inputs(x, label, *weight)
        return [x, TensorType((), x.dtype)]

    def forward(self, ctx: Context, x: Array, label: Array, *weight: Array) -> list[Array]:
        xp = ctx.xp
        rows, classes = self.matrix(x)
        p, shifted, log_total = softmax(xp, x.reshape(rows, classes), (1,))
        if self.label_prob:
            label = label.reshape(rows, classes)
            _check_distributions(ctx, label)
            losses = xp.where(label == 0, 0, label * (log_total - shifted))
        else:
            losses = log_total - chosen(xp, shifted, labelled(ctx, label, classes))
        return [p.reshape(x.shape), (losses * self.shares(xp, rows, *weight)).sum()]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("SoftmaxWithLossGradient", [*g.inputs, g.outputs[0], g.sole_dy(1)], [g.dx()])]


def _check_distributions(ctx: Context, label: Array) -> None:
    totals = label.sum(axis=1)
    least = label.min(axis=1)
    wrong = (least < 0) | (ctx.xp.abs(totals - 1) > 1e-3)  # float16 rounds by up to 5e-4

    def explain() -> str:
        row = int(wrong.argmax())
        found = f"row {row} adds up to {float(totals[row]):g}, and its least is {float(least[row]):g}"
        return f"with label_prob, each row of label must be probabilities that add up to 1; {found}"

    ctx.insist(~wrong, explain)


class SoftmaxWithLossGradient(Backward, _SoftmaxLoss, inputs="X label weight? P dloss", outputs="dX"):
    """dX = dloss * (P - the labels' distribution) * each row's share of the loss."""

    def infer(self, x: TensorType, *rest: TensorType) -> list[TensorType]:
        *targets, p, dloss = rest
        self.check_inputs(x, *targets)
        require_single("dloss", dloss)
        return [same_type(FLOATS, x, p)]

    def forward(self, ctx: Context, x: Array, label: Array, *rest: Array) -> list[Array]:
        xp = ctx.xp
        rows, classes = self.matrix(x)
        *weight, p, dloss = rest
        target = label.reshape(rows, classes) if self.label_prob else labelled(ctx, label, classes).astype(p.dtype)
        factor = dloss.reshape(()) * self.shares(xp, rows, *weight)
        return [((p.reshape(rows, classes) - target) * factor).reshape(x.shape)]
