"""Max, average and Lp pooling."""

from collections.abc import Sequence
from functools import reduce
from math import inf, prod

import numpy as np

from minifw.compiler.rounding import ceil_div
from minifw.compiler.trace.primitives.indexing import take
from minifw.compiler.trace.primitives.pooling import (
    window_argmax,
    window_max,
    window_max_gradient,
    window_sum,
    window_sum_gradient,
)
from minifw.compiler.trace.primitives.window import Axis, Window
from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.math.moments import mean_over
from minifw.ops.math.reductions import to_first_equal
from minifw.ops.nn.window_arguments import AutoPadded, Geometry, register_ranks
from minifw.ops.shape_rules import float_type, require_shape
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import Refusal, require
from minifw.tensor_types import INT8, INT64, UINT8, Array, ArrayModule, Shape, TensorType

MAX_OVERSIZED_TAPS = 1 << 16
"""The limit on a window that is larger than the whole image."""


def _taps_inside(axis: Axis, start: int, stop: int) -> Array:
    """For each window, how many of its taps lie from `start` up to `stop`."""
    origins = np.arange(axis.outputs) * axis.stride - axis.pad
    before_start, before_stop = (np.clip(-((origins - end) // axis.dilation), 0, axis.taps) for end in (start, stop))
    return before_stop - before_start


class _Pooling(AutoPadded):
    global_pooling: bool = False
    ceil_mode: bool = False

    def check_kernel(self) -> None:
        require(not (self.ceil_mode and self.legacy_pad), "it takes either ceil_mode or legacy_pad, but not both")
        if self.global_pooling:
            strides = self.values("stride")
            pads = self.values("pad")
            require(max(strides) == 1 and not any(pads), f"global_pooling has no stride or pad; got {strides}, {pads}")
            require(max(self.values("dilation")) == 1, f"global_pooling has no dilation; got {self.values('dilation')}")
        else:
            super().check_kernel()

    def placement(self, size: int, geometry: Geometry) -> tuple[int, int]:
        if not self.ceil_mode or self.auto_pad != "NOTSET":
            return super().placement(size, geometry)
        _, stride, _, head, tail = geometry
        rounded_up = ceil_div(size + head + tail - geometry.span, stride) + 1
        starting_before_tail = ceil_div(size + head, stride)
        return min(rounded_up, starting_before_tail), head

    def window(self, image: Shape, kernel: Shape = ()) -> Window:
        if self.global_pooling:
            return Window(Axis(size, 1, size) for size in image)
        window = super().window(image)
        for axis, geometry in zip(window, self.geometries(len(image)), strict=True):
            pads = [geometry.head, geometry.tail]
            span = geometry.span
            require(max(pads) < span, f"each pad must be smaller than the kernel; got {pads} for {span}")
            start = (axis.outputs - 1) * axis.stride - axis.pad
            require(start < axis.size, f"the last window would be empty: it starts at {start} in a side of {axis.size}")
            if axis.dilation > axis.size and not _taps_inside(axis, 0, axis.size).all():
                raise Refusal(f"a window would be empty: dilation={axis.dilation} steps over a side of {axis.size}")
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


class _Pool(_Pooling, inputs="X", outputs="Y", rows="X"):
    def infer(self, x: TensorType) -> list[TensorType]:
        return [TensorType(self.output_shape(x), float_type(x))]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op(f"{g.definition.type}Gradient", [*g.inputs, g.outputs[0], g.sole_dy()], [g.dx()])]


class _PoolGradient(_Pooling, inputs="X Y dY", outputs="dX"):
    def infer(self, x: TensorType, y: TensorType, dy: TensorType) -> list[TensorType]:
        require_shape("Y", y, self.output_shape(x))
        require_shape("dY", dy, y.shape)
        return [TensorType(x.shape, float_type(x, y, dy))]


def _whole_axes(window: Window) -> Shape:
    """The spatial axes of channels-last images if the window is the whole image, which makes pooling a reduction."""
    return tuple(range(1, len(window) + 1)) if window.is_whole else ()


def _grid(steps: Sequence[Array]) -> Array:
    """Every sum of one number from each vector."""
    return reduce(np.add.outer, steps)


class MaxPool(_Pool, outputs="Y indices?"):
    """The largest element of each window, or NaN if it holds one. `global_pooling` takes each image as one window.

    `ceil_mode` keeps a last window that reaches past the pads, unless it starts in them. `auto_pad` pads as in ONNX.
    `indices` numbers each first maximum among the elements of X in the order NCHW, or with `storage_order` NCWH.
    X may also be int8 or uint8.
    """

    storage_order: bool = False

    def infer(self, x: TensorType) -> list[TensorType]:
        shape = self.output_shape(x)
        dtype = x.dtype if x.dtype in (INT8, UINT8) else float_type(x)
        return [TensorType(shape, dtype), TensorType(shape, INT64)]

    def mixes_rows(self, inputs: Sequence[TensorType]) -> bool:
        return self.n_outputs > 1  # the indices count through the batch

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        x = self.channels_last(ctx, x)
        window = self.window(x.shape[1:-1])
        axes = _whole_axes(window)
        outputs = [x.max(axis=axes, keepdims=True) if axes else window_max(ctx.xp, x, window)]
        if self.n_outputs > 1:
            outputs.append(self.indices(ctx.xp, x, window))
        return [self.in_order(ctx, y) for y in outputs]

    def indices(self, xp: ArrayModule, x: Array, window: Window) -> Array:
        sides = window.input_shape
        pitches = [prod(sides[:i] if self.storage_order else sides[i + 1 :]) for i in range(len(sides))]
        pairs = list(zip(window, pitches, strict=True))
        origins = _grid([(np.arange(axis.outputs) * axis.stride - axis.pad) * pitch for axis, pitch in pairs])
        tap_offsets = _grid([np.arange(axis.taps) * axis.dilation * pitch for axis, pitch in pairs])
        planes = np.arange(len(x) * x.shape[-1]).reshape(len(x), *[1] * len(sides), x.shape[-1]) * prod(sides)
        taps = window_argmax(xp, x, window)
        offsets = take(xp, xp.asarray(tap_offsets.ravel()), taps.astype(INT64).ravel(), 0)
        return offsets.reshape(taps.shape) + xp.asarray(origins[..., None]) + xp.asarray(planes)


class MaxPoolGradient(_PoolGradient):
    """The gradient of MaxPool, which goes to the first maximum of each window."""

    def forward(self, ctx: Context, x: Array, y: Array, dy: Array) -> list[Array]:
        x = self.channels_last(ctx, x)
        dy = self.channels_last(ctx, dy)
        window = self.window(x.shape[1:-1])
        if axes := _whole_axes(window):
            return [self.in_order(ctx, to_first_equal(ctx.xp, x, x.max(axis=axes, keepdims=True), dy, axes))]
        return [self.in_order(ctx, window_max_gradient(ctx.xp, x, dy, window))]


class _Averaging(_Pooling):
    count_include_pad: bool = False

    def counts(self, axis: Axis, geometry: Geometry) -> Array:
        """The terms of each mean, along one axis."""
        if not self.count_include_pad:
            return _taps_inside(axis, 0, axis.size)
        if self.ceil_mode and self.auto_pad == "NOTSET":
            return _taps_inside(axis, -geometry.head, axis.size + geometry.tail)
        return np.full(axis.outputs, axis.taps)

    def divided(self, ctx: Context, y: Array, window: Window) -> Array:
        """Channels-last y, divided by the number of elements in each window."""
        sides = list(map(self.counts, window, self.geometries(len(window), window.kernel)))
        if prod(side.min() for side in sides) == window.taps:
            return y * (1 / window.taps)
        counts = reduce(np.multiply.outer, sides)
        return y * ctx.xp.asarray((1 / counts[..., None]).astype(y.dtype))


class AveragePool(_Pool, _Averaging):
    """The mean of each window, without the padding unless `count_include_pad`.

    `global_pooling` takes each image as one window. `ceil_mode` and `auto_pad` are as in MaxPool, and what lies past
    the pads is never counted.
    """

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        x = self.channels_last(ctx, x)
        window = self.window(x.shape[1:-1])
        if axes := _whole_axes(window):
            y = mean_over(x, axes, keepdims=True)
        else:
            y = self.divided(ctx, window_sum(ctx.xp, x, window), window)
        return [self.in_order(ctx, y)]


class AveragePoolGradient(_PoolGradient, _Averaging):
    """The gradient of AveragePool."""

    def forward(self, ctx: Context, x: Array, y: Array, dy: Array) -> list[Array]:
        window = self.window(self.channels_last(ctx, x).shape[1:-1])
        shares = self.divided(ctx, self.channels_last(ctx, dy), window)
        return [self.in_order(ctx, window_sum_gradient(ctx.xp, shares, window))]


class _Norms(_Pooling):
    p: float = 2.0

    def check(self) -> None:
        super().check()
        require(0 < self.p < inf, f"p must be above 0 and finite; got {self.p}")


class LpPool(_Pool, _Norms):
    """The p-norm of each window, sum(|X|^p)^(1/p). Its windows are as in MaxPool."""

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        powers = abs(self.channels_last(ctx, x)) ** self.p
        window = self.window(powers.shape[1:-1])
        axes = _whole_axes(window)
        sums = powers.sum(axis=axes, keepdims=True) if axes else window_sum(ctx.xp, powers, window)
        return [self.in_order(ctx, sums ** (1 / self.p))]


class LpPoolGradient(_PoolGradient, _Norms):
    """dX = sign(X) * |X|^(p - 1) * sum(dY / Y^(p - 1)) over the windows that hold it, and 0 where X is."""

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        xp = ctx.xp
        x, y, dy = (self.channels_last(ctx, array) for array in inputs)
        shares = xp.where(y == 0, 0, dy / y ** (self.p - 1))
        slopes = xp.where(x == 0, 0, xp.sign(x) * abs(x) ** (self.p - 1))
        return [self.in_order(ctx, slopes * window_sum_gradient(xp, shares, self.window(x.shape[1:-1])))]


register_ranks(MaxPool, MaxPoolGradient)
register_ranks(AveragePool, AveragePoolGradient)
