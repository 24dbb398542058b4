"""Transposed convolution. Its output is a convolution's data gradient, and its data gradient is a convolution."""

from minifw.compiler.trace.primitives.convolution import convolve, convolve_data_gradient, convolve_filter_gradient
from minifw.compiler.trace.primitives.window import Axis, Window
from minifw.ops.context import Context
from minifw.ops.nn.conv import Conv, ConvGradient, Convolution
from minifw.ops.nn.window_arguments import CAFFE_POOLING, Listed
from minifw.ops.shape_rules import float_type
from minifw.refusals import require
from minifw.tensor_types import Array, Shape, TensorType


class _Transposed(Convolution):
    adj: int | None = None
    adjs: Listed = ()
    adj_h: int | None = None
    adj_w: int | None = None

    def check(self) -> None:
        super().check()
        require(self.legacy_pad != CAFFE_POOLING, f"legacy_pad must be 0, 1 or 2; {CAFFE_POOLING} is for pooling")
        require(not self.fuse_relu_before_depthwise_conv, "fuse_relu_before_depthwise_conv is for Conv")

    def window(self, image: Shape) -> Window:
        """The windows over Y, one for each pixel of X. As in Caffe2, SAME pads no more than VALID does."""
        axes = []
        rank = len(image)
        for outputs, adj, arguments in zip(image, self.per_axis("adj", rank), self.axis_arguments(rank), strict=True):
            taps, stride, dilation, head, tail = arguments
            require(adj <= stride, f"adj={adj} must not exceed stride={stride}")
            size = (outputs - 1) * stride + dilation * (taps - 1) + 1 + adj
            require(size > head + tail, f"pads {head} and {tail} leave nothing of a side of {size}")
            axes.append(Axis(size - head - tail, outputs, taps, stride, dilation, head))
        return Window(axes)

    def output_shape(self, x: TensorType, w: TensorType) -> Shape:
        batch, sizes, channels = self.split(x)
        count, depth = self.filter_counts(w, len(sizes))
        require(count == channels, f"X has {channels} channels, but W has filters for {count}")
        return self.join(batch, self.window(sizes).input_shape, depth * self.groups(channels))

    def multiply_adds(self, x: TensorType, w: TensorType) -> int:
        return x.size * w.size // w.shape[0]

    def output(self, ctx: Context, x: Array, w: Array) -> Array:
        return convolve_data_gradient(ctx.xp, x, w, *self.geometry(x))

    def data_gradient(self, ctx: Context, x: Array, w: Array, dy: Array) -> Array:
        return convolve(ctx.xp, dy, w, *self.geometry(x))

    def filter_gradient(self, ctx: Context, x: Array, dy: Array) -> Array:
        return convolve_filter_gradient(ctx.xp, dy, x, *self.geometry(x))


class ConvTranspose(Conv, _Transposed):
    """Each pixel of X adds a scaled copy of the filters W to Y, `stride` from its neighbour's; then the bias b.

    W is (C, M / group, *kernel) in the order NCHW, and (C, *kernel, M / group) in NHWC. The pads are cut off Y, and
    `adj` lengthens it at the trailing end.
    """

    def infer(self, x: TensorType, w: TensorType, b: TensorType | None = None) -> list[TensorType]:
        float_type(x, w, b)
        return super().infer(x, w, b)


class ConvTransposeGradient(ConvGradient, _Transposed):
    """The gradients of ConvTranspose. With `no_bias` the outputs are dW and dX."""
