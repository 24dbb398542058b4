"""The logarithm of softmax."""

from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.nn.softmax import Rivals, Softmax
from minifw.ops.schema import Backward
from minifw.ops.shape_rules import FLOATS, same_type
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.tensor_types import Array, TensorType


class LogSoftmax(Softmax):
    """Y = log(Softmax(X)), which stays finite where a probability underflows and precise where one is nearly 1."""

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        if not x.size:
            return [x]
        xp = ctx.xp
        axes = self.row_axes(x)
        shifted = x - x.max(axis=axes, keepdims=True)
        # Each largest element adds exactly 1 to the sum, and log1p takes one of those apart from the small terms.
        ties = (shifted == 0).astype(x.dtype).sum(axis=axes, keepdims=True) - 1
        smaller = xp.where(shifted == 0, 0, xp.exp(shifted)).sum(axis=axes, keepdims=True)
        return [shifted - xp.log1p(smaller + ties)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("LogSoftmaxGradient", [g.outputs[0], g.dy()], [g.dx()])]


class LogSoftmaxGradient(Backward, Rivals, inputs="Y dY", outputs="dX"):
    """dX = dY - exp(Y) * sum(dY)."""

    def infer(self, y: TensorType, dy: TensorType) -> list[TensorType]:
        self.row_axes(y)
        return [same_type(FLOATS, y, dy)]

    def forward(self, ctx: Context, y: Array, dy: Array) -> list[Array]:
        return [dy - ctx.xp.exp(y) * dy.sum(axis=self.row_axes(y), keepdims=True)]
