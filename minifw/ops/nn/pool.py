"""Max and average pooling."""

from collections.abc import Sequence
from functools import reduce
from math import prod

import numpy as np

from minifw.compiler.trace.primitives.pooling import window_max, window_max_gradient, window_sum, window_sum_gradient
from minifw.compiler.trace.primitives.window import Axis, Window
from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.math.moments import mean_over
from minifw.ops.math.reductions import to_first_equal
from minifw.ops.nn.window_arguments import WindowOperator, register_ranks
from minifw.ops.shape_rules import float_type, require_shape
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import require
from minifw.tensor_types import Array, Shape, TensorType

MAX_OVERSIZED_TAPS = 1 << 16
"""The limit on a window that is larger than the whole image."""


class _Pooling(WindowOperator):
    global_pooling: bool = False

    def check_kernel(self) -> None:
        require(set(self.values("dilation")) == {1}, f"pooling has no dilation; got {self.values('dilation')}")
        if self.global_pooling:
            strides = self.values("stride")
            pads = self.values("pad")
            require(max(strides) == 1 and not any(pads), f"global_pooling has no stride or pad; got {strides}, {pads}")
        else:
            super().check_kernel()

    def window(self, image: Shape) -> Window:
        if self.global_pooling:
            return Window(Axis(size, 1, size) for size in image)
        window = super().window(image)
        for axis, (taps, _, _, *pads) in zip(window, self.axis_arguments(len(image)), strict=True):
            require(max(pads) < taps, f"each pad must be smaller than the kernel; got {pads} for {taps}")
            start = (axis.outputs - 1) * axis.stride - axis.pad
            require(start < axis.size, f"the last window would be empty: it starts at {start} in a side of {axis.size}")
        if window.taps > prod(image):
            rule = f"a kernel with more elements than the image may have at most {MAX_OVERSIZED_TAPS}"
            require(window.taps <= MAX_OVERSIZED_TAPS, f"the kernel {window.kernel} is far larger than {image}; {rule}")
        return window

    def output_shape(self, x: TensorType) -> Shape:
        batch, sizes, channels = self.split(x)
        return self.join(batch, self.window(sizes).output_shape, channels)

    def work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        _, sizes, _ = self.split(inputs[0])
        return prod(self.output_shape(inputs[0])) * self.window(sizes).taps


class _Pool(_Pooling, inputs="X", outputs="Y"):
    def infer(self, x: TensorType) -> list[TensorType]:
        return [TensorType(self.output_shape(x), float_type(x))]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op(f"{g.definition.type}Gradient", [*g.inputs, *g.outputs, g.dy()], [g.dx()])]


class _PoolGradient(_Pooling, inputs="X Y dY", outputs="dX"):
    def infer(self, x: TensorType, y: TensorType, dy: TensorType) -> list[TensorType]:
        require_shape("Y", y, self.output_shape(x))
        require_shape("dY", dy, y.shape)
        return [TensorType(x.shape, float_type(x, y, dy))]


def _whole_axes(window: Window) -> Shape:
    """The spatial axes of channels-last images if the window is the whole image, which makes pooling a reduction."""
    whole = all((axis.outputs, axis.taps, axis.pad) == (1, axis.size, 0) for axis in window)
    return tuple(range(1, len(window) + 1)) if whole else ()


class MaxPool(_Pool):
    """The largest element of each window, or NaN if it holds one. `global_pooling` takes each image as one window."""

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        x = self.channels_last(ctx, x)
        window = self.window(x.shape[1:-1])
        axes = _whole_axes(window)
        y = x.max(axis=axes, keepdims=True) if axes else window_max(ctx.xp, x, window)
        return [self.in_order(ctx, y)]


class MaxPoolGradient(_PoolGradient):
    """The gradient of MaxPool, which goes to the first maximum of each window."""

    def forward(self, ctx: Context, x: Array, y: Array, dy: Array) -> list[Array]:
        x = self.channels_last(ctx, x)
        dy = self.channels_last(ctx, dy)
        window = self.window(x.shape[1:-1])
        if axes := _whole_axes(window):
            return [self.in_order(ctx, to_first_equal(ctx.xp, x, x.max(axis=axes, keepdims=True), dy, axes))]
        return [self.in_order(ctx, window_max_gradient(ctx.xp, x, dy, window))]


def _weighted(ctx: Context, y: Array, window: Window, count_include_pad: bool) -> Array:
    """Channels-last y, divided by the number of elements in each window."""
    sides = []
    for axis in window:
        starts = np.arange(axis.outputs) * axis.stride - axis.pad
        sides.append(np.minimum(starts + axis.taps, axis.size) - np.maximum(starts, 0))
    counts = reduce(np.multiply.outer, sides)
    if count_include_pad or counts.min() == window.taps:
        return y * (1 / window.taps)
    return y * ctx.xp.asarray((1 / counts[..., None]).astype(y.dtype))


class AveragePool(_Pool):
    """The mean of each window, without the padding unless `count_include_pad`.

    `global_pooling` takes each image as one window.
    """

    count_include_pad: bool = False

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        x = self.channels_last(ctx, x)
        window = self.window(x.shape[1:-1])
        if axes := _whole_axes(window):
            y = mean_over(x, axes, keepdims=True)
        else:
            y = _weighted(ctx, window_sum(ctx.xp, x, window), window, self.count_include_pad)
        return [self.in_order(ctx, y)]


class AveragePoolGradient(_PoolGradient):
    """The gradient of AveragePool."""

    count_include_pad: bool = False

    def forward(self, ctx: Context, x: Array, y: Array, dy: Array) -> list[Array]:
        window = self.window(self.channels_last(ctx, x).shape[1:-1])
        shares = _weighted(ctx, self.channels_last(ctx, dy), window, self.count_include_pad)
        return [self.in_order(ctx, window_sum_gradient(ctx.xp, shares, window))]


register_ranks(MaxPool, MaxPoolGradient)
register_ranks(AveragePool, AveragePoolGradient)
