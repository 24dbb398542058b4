"""Im2Col and Col2Im, each the other's gradient."""

from typing import ClassVar

from minifw.compiler.trace.primitives.convolution import fold, unfold
from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.nn.window_arguments import WindowOperator
from minifw.ops.shape_rules import float_type, require_shape
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.tensor_types import Array, Shape, TensorType


class _Columns(WindowOperator):
    sides_override: ClassVar[bool] = True

    def columns_shape(self, x: TensorType) -> Shape:
        batch, sizes, channels = self.split(x)
        window = self.window(sizes)
        return self.join(batch, window.output_shape, channels * window.taps)


class Im2Col(_Columns, inputs="X", outputs="columns"):
    """The contents of each window as channels: (N, C * kh * kw, oh, ow) in NCHW, (N, oh, ow, kh * kw * C) in NHWC."""

    def infer(self, x: TensorType) -> list[TensorType]:
        return [TensorType(self.columns_shape(x), float_type(x))]

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        x = self.channels_last(ctx, x)
        columns = unfold(ctx.xp, x, self.window(x.shape[1:-1]))
        # For NCHW, the channels go to the front, and then the taps behind them.
        if self.order == "NCHW":
            columns = ctx.xp.moveaxis(ctx.xp.moveaxis(columns, -1, 1), -1, 2)
        return [columns.reshape(ctx.outputs[0].shape)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("Col2Im", [g.dy(), g.inputs[0]], [g.dx()])]


class Col2Im(_Columns, inputs="columns X", outputs="Y"):
    """Adds each element of `columns` to the position from which Im2Col takes it. X gives only its shape."""

    def infer(self, columns: TensorType, x: TensorType) -> list[TensorType]:
        require_shape("columns", columns, self.columns_shape(x))
        return [TensorType(x.shape, float_type(columns))]

    def forward(self, ctx: Context, columns: Array, x: Array) -> list[Array]:
        batch, sizes, channels = self.split(ctx.outputs[0])
        window = self.window(sizes)
        if self.order == "NCHW":
            columns = columns.reshape(batch, channels, window.taps, *window.output_shape)
            columns = ctx.xp.moveaxis(ctx.xp.moveaxis(columns, 2, -1), 1, -1)
        else:
            columns = columns.reshape(batch, *window.output_shape, window.taps, channels)
        return [self.in_order(ctx, fold(ctx.xp, columns, window))]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("Im2Col", [g.dy()], [g.dx()])]
