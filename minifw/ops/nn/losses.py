"""Losses, and accuracy."""

from math import prod

from minifw.compiler.trace.primitives.indexing import take
from minifw.ops.context import Context, checked_indices
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.nn.activations import sigmoid, softplus
from minifw.ops.schema import Backward, Operator
from minifw.ops.shape_rules import FLOATS, INTEGERS, float_type, require_kind, require_shape, same_type
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import require
from minifw.tensor_types import FLOAT32, INT32, INT64, Array, ArrayModule, Shape, TensorType

LEAST_PROBABILITY = 1e-20


def check_labels(label: TensorType, rows: Shape) -> None:
    """The rule for one label per row, as a vector, a column or in the rows' own shape."""
    require_kind("label", label, INTEGERS)
    n = prod(rows)
    shapes = rows, (*rows, 1), (n,), (n, 1)
    require(label.shape in shapes, f"label needs an element for each of {n} rows; got {label}")


def labelled(ctx: Context, label: Array, classes: int) -> Array:
    """A matrix that is true at each row's label."""
    column = checked_indices(ctx, "label", label.reshape(label.size, 1), classes)
    return ctx.xp.arange(classes, dtype=INT32) == column.astype(INT32)


def chosen(xp: ArrayModule, x: Array, mask: Array) -> Array:
    """The one element of each row at which the mask is true, as a column."""
    return xp.where(mask, x, 0).sum(axis=1, keepdims=True)


def _matrix_shape(x: TensorType | Array) -> Shape:
    """A vector of scores is one row."""
    require(x.ndim >= 1, "X needs at least one dimension")
    return (1, x.size) if x.ndim == 1 else (x.shape[0], prod(x.shape[1:]))


def _row_losses(x: TensorType, label: TensorType) -> TensorType:
    rows = _matrix_shape(x)[:1]
    check_labels(label, rows)
    return TensorType(rows, float_type(x))


def _check_dy(dy: TensorType, y: TensorType) -> None:
    require_shape("dY", dy, y.shape)
    float_type(y, dy)


class Accuracy(Operator, inputs="X label", outputs="accuracy"):
    """The share of rows whose label is among the `top_k` highest scores.

    Of equal scores the first ranks higher. A row that holds a NaN is wrong.
    """

    top_k: int = 1

    def check(self) -> None:
        require(self.top_k >= 1, f"top_k must be at least 1; got {self.top_k}")

    def infer(self, x: TensorType, label: TensorType) -> list[TensorType]:
        require(x.ndim == 2, f"X must be a matrix of scores; got the shape {x.shape}")
        _row_losses(x, label)
        return [TensorType((), FLOAT32)]

    def forward(self, ctx: Context, x: Array, label: Array) -> list[Array]:
        xp = ctx.xp
        score = chosen(ctx.xp, x, labelled(ctx, label, x.shape[1]))
        higher = x > score
        tied = x == score
        earlier = xp.arange(x.shape[1]) < label.reshape(len(x), 1).astype(INT64)
        ahead = higher | (tied & earlier)
        rank = xp.where(xp.isnan(x), xp.inf, ahead.astype(FLOAT32)).sum(axis=1)
        return [(rank < self.top_k).astype(FLOAT32).sum() / len(x)]


class LabelCrossEntropy(Operator, inputs="X label", outputs="Y"):
    """Y[i] = -log(max(X[i, label[i]], 1e-20)), for probabilities X."""

    def infer(self, x: TensorType, label: TensorType) -> list[TensorType]:
        return [_row_losses(x, label)]

    def forward(self, ctx: Context, x: Array, label: Array) -> list[Array]:
        x = x.reshape(_matrix_shape(x))
        columns = checked_indices(ctx, "label", label.reshape(len(x)), x.shape[1])
        p = take(ctx.xp, x.reshape(x.size), ctx.xp.arange(len(x)) * x.shape[1] + columns, 0)
        return [-ctx.xp.log(ctx.xp.maximum(p, LEAST_PROBABILITY))]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("LabelCrossEntropyGradient", [*g.inputs, g.dy()], [g.dx()])]


class LabelCrossEntropyGradient(Backward, inputs="X label dY", outputs="dX"):
    """dX[i, label[i]] = -dY[i] / max(X[i, label[i]], 1e-20), and 0 elsewhere."""

    def infer(self, x: TensorType, label: TensorType, dy: TensorType) -> list[TensorType]:
        _check_dy(dy, _row_losses(x, label))
        return [x]

    def forward(self, ctx: Context, x: Array, label: Array, dy: Array) -> list[Array]:
        p = x.reshape(_matrix_shape(x))
        slope = -dy[:, None] / ctx.xp.maximum(p, LEAST_PROBABILITY)
        return [ctx.xp.where(labelled(ctx, label, p.shape[1]), slope, 0).reshape(x.shape)]


class _LogisticLoss(Operator):
    log_D_trick: bool = False
    unjoined_lr_loss: bool = False

    def check(self) -> None:
        require(not (self.log_D_trick and self.unjoined_lr_loss), "give log_D_trick or unjoined_lr_loss, not both")

    def loss_type(self, x: TensorType, target: TensorType) -> TensorType:
        return TensorType(x.shape[:-1], same_type(FLOATS, x, target).dtype)


class SigmoidCrossEntropyWithLogits(_LogisticLoss, inputs="X T", outputs="Y"):
    """Y = the mean over the last axis of (1 - T) * softplus(X) + T * softplus(-X).

    With `log_D_trick` the term is (2 T - 1) * softplus(-X), and with `unjoined_lr_loss` (1 - T) * softplus(X) - T * X.
    """

    def infer(self, x: TensorType, t: TensorType) -> list[TensorType]:
        return [self.loss_type(x, t)]

    def forward(self, ctx: Context, x: Array, t: Array) -> list[Array]:
        if self.log_D_trick:
            terms = (2 * t - 1) * softplus(ctx.xp, -x)
        elif self.unjoined_lr_loss:
            terms = (1 - t) * softplus(ctx.xp, x) - t * x
        else:
            terms = (ctx.xp.maximum(x, 0) - t * x) + softplus(ctx.xp, -ctx.xp.abs(x))
        return [terms.sum(axis=-1) / max(x.shape[-1], 1) if x.ndim else terms]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("SigmoidCrossEntropyWithLogitsGradient", [g.dy(), *g.inputs], [g.dx()])]


class SigmoidCrossEntropyWithLogitsGradient(Backward, _LogisticLoss, inputs="dY X T", outputs="dX"):
    """dX = dY * (sigmoid(X) - T) / the length of the last axis, or the like for the other two losses."""

    def infer(self, dy: TensorType, x: TensorType, t: TensorType) -> list[TensorType]:
        _check_dy(dy, self.loss_type(x, t))
        return [x]

    def forward(self, ctx: Context, dy: Array, x: Array, t: Array) -> list[Array]:
        if self.log_D_trick:
            slope = (1 - 2 * t) * sigmoid(ctx.xp, -x)
        else:
            slope = sigmoid(ctx.xp, x) * (1 - t if self.unjoined_lr_loss else 1) - t
        return [slope * (dy[..., None] / max(x.shape[-1], 1) if x.ndim else dy)]


def _distances(a: TensorType, b: TensorType) -> TensorType:
    return TensorType(a.shape[:1] or (1,), same_type(FLOATS, a, b).dtype)


class SquaredL2Distance(Operator, inputs="A B", outputs="Y"):
    """Y[i] = sum((A[i] - B[i])^2) / 2."""

    def infer(self, a: TensorType, b: TensorType) -> list[TensorType]:
        return [_distances(a, b)]

    def forward(self, ctx: Context, a: Array, b: Array) -> list[Array]:
        difference = a - b
        return [(difference * difference).sum(axis=tuple(range(1, a.ndim))).reshape(ctx.outputs[0].shape) * 0.5]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("SquaredL2DistanceGradient", [*g.inputs, g.dy()], [g.dx(0), g.dx(1)])]


class SquaredL2DistanceGradient(Backward, inputs="A B dY", outputs="dA dB"):
    """dA[i] = dY[i] * (A[i] - B[i]), and dB = -dA."""

    def infer(self, a: TensorType, b: TensorType, dy: TensorType) -> list[TensorType]:
        _check_dy(dy, _distances(a, b))
        return [a, b]

    def forward(self, ctx: Context, a: Array, b: Array, dy: Array) -> list[Array]:
        da = (a - b) * dy.reshape(a.shape[:1] + (1,) * (a.ndim - 1))
        return [da, -da]
