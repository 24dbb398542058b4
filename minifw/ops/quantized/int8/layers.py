"""The Int8 layers with weights. Their sums are exact."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from minifw.compiler.rounding import ceil_div
from minifw.compiler.trace.primitives.window import Axis, Window
from minifw.ops.context import Context
from minifw.ops.math.matmul import FC, as_matrix
from minifw.ops.nn.conv import Conv
from minifw.ops.nn.conv_transpose import ConvTranspose
from minifw.ops.quantized.int8.family import Int8Operator, quantization_of, zero_of
from minifw.ops.quantized.int8.fixed_point import scaled, step_ratio
from minifw.ops.quantized.linear import require_type
from minifw.ops.quantized.products import sums_of_rows, sums_of_windows
from minifw.refusals import require
from minifw.tensor_types import INT32, UINT8, Array, ArrayModule, Quantization, TensorType

MAX_PHASES = 4096
"""The limit on the product of a transposed convolution's strides."""


class _Layer(Int8Operator, int8_inputs="X W b"):
    def check_input(self, port: str, x: TensorType) -> None:
        require_type(port, x, [INT32 if port == "b" else UINT8])

    def output_quantization(self, inputs: Sequence[TensorType]) -> Quantization:
        self.ratio(inputs)
        return self.stated

    def ratio(self, inputs: Sequence[TensorType]) -> float:
        return step_ratio(*(quantization_of(x).scale for x in inputs[:2]), over=self.Y_scale)

    def zeros(self, ctx: Context) -> list[Array]:
        """Of X and W."""
        return [ctx.xp.asarray(zero_of(x)) for x in ctx.inputs[:2]]

    def finished(self, ctx: Context, sums: Array, b: Array) -> Array:
        sums = sums if b is None else sums + b
        return scaled(ctx.xp, sums, self.ratio(ctx.inputs), self.Y_zero_point, self.least_byte, twice=True)


class _Convolution(_Layer, Conv):
    def check(self) -> None:
        super().check()
        require(not self.fuse_relu_before_depthwise_conv, "fuse_relu_before_depthwise_conv is only for floats")

    def forward(self, ctx: Context, x: Array, w: Array, b: Array = None) -> list[Array]:
        y = self.convolved(ctx, self.channels_last(ctx, x), self.channels_last(ctx, w), b)
        return [self.in_order(ctx, y)]

    def convolved(self, ctx: Context, x: Array, w: Array, b: Array) -> Array:
        return self.finished(ctx, sums_of_windows(ctx.xp, x, w, *self.window_and_groups(x, w), *self.zeros(ctx)), b)


class Int8Conv(_Convolution):
    """Conv on Int8 blobs, to one with `Y_scale` and `Y_zero_point`. Caffe2 takes only the order NHWC.

    b is int32, and is added to the sums as it is: whatever it states, its scale is that of X times that of W.
    """


class Int8ConvRelu(_Convolution):
    """Int8Conv, and then Relu."""

    rectifies = True


def _phase_filters(xp: ArrayModule, w: Array, window: Window, group: int, zero_point: int) -> Array:
    """From (C, *kernel, M / group), filters whose taps are `stride` apart, by group, phase and output channel."""
    rank = len(window)
    taps = [ceil_div(axis.taps, axis.stride) for axis in window]
    ends = [(0, count * axis.stride - axis.taps) for count, axis in zip(taps, window, strict=True)]
    w = xp.pad(w, [(0, 0), *ends, (0, 0)], constant_values=zero_point)
    depth = len(w) // group
    sides = [n for count, axis in zip(taps, window, strict=True) for n in (count, axis.stride)]
    w = w.reshape(group, depth, *sides, w.shape[-1])
    w = w.transpose(0, *range(3, 2 * rank + 2, 2), w.ndim - 1, *range(2, 2 * rank + 2, 2), 1)
    return w.reshape(-1, *taps, depth)[(slice(None), *[slice(None, None, -1)] * rank)]


def _block_axis(axis: Axis) -> Axis:
    """The windows over X that give Y in blocks of `stride` pixels. The first block may start in what is cut off."""
    taps = ceil_div(axis.taps, axis.stride)
    skipped, cut = divmod(axis.pad, axis.stride)
    return Axis(axis.outputs, ceil_div(cut + axis.size, axis.stride), taps, pad=taps - 1 - skipped)


def _interleaved(y: Array, window: Window, group: int) -> Array:
    """Images of blocks, whose channels are as in `_phase_filters`, as images of pixels."""
    rank = len(window)
    batch, *blocks, channels = y.shape
    strides = [axis.stride for axis in window]
    width = channels // (group * prod(strides))
    y = y.reshape(batch, *blocks, group, *strides, width)
    pairs = [axis for i in range(rank) for axis in (1 + i, rank + 2 + i)]
    y = y.transpose(0, *pairs, rank + 1, y.ndim - 1)
    y = y.reshape(batch, *np.multiply(blocks, strides).tolist(), group * width)
    cuts = [axis.pad % axis.stride for axis in window]
    return y[(slice(None), *(slice(cut, cut + axis.size) for cut, axis in zip(cuts, window, strict=True)))]


class Int8ConvTranspose(_Convolution, ConvTranspose):
    """ConvTranspose on Int8 blobs, which are as in Int8Conv. It takes no dilation."""

    def check(self) -> None:
        super().check()
        require(max(self.values("dilation")) == 1, f"it takes no dilation; got {self.values('dilation')}")

    def infer(self, *inputs: Any, **_: Any) -> list[TensorType]:
        types = super().infer(*inputs)
        strides = self.per_axis("stride", inputs[0].ndim - 2)
        require(prod(strides) <= MAX_PHASES, f"the strides {strides} may multiply to at most {MAX_PHASES}")
        return types

    def convolved(self, ctx: Context, x: Array, w: Array, b: Array) -> Array:
        """The pixels of Y at each phase of the strides are a plain convolution of X, so one gives them all."""
        xp = ctx.xp
        window, group = self.window_and_groups(x, w)
        filters = _phase_filters(xp, w, window, group, quantization_of(ctx.inputs[1]).zero_point)
        if b is not None:
            phases = prod(axis.stride for axis in window)
            b = xp.broadcast_to(b.reshape(group, 1, -1), (group, phases, len(b) // group)).reshape(-1)
        sums = sums_of_windows(xp, x, filters, Window(map(_block_axis, window)), group, *self.zeros(ctx))
        return _interleaved(self.finished(ctx, sums, b), window, group)


class Int8FC(_Layer, FC):
    """FC on Int8 blobs, which are as in Int8Conv."""

    def forward(self, ctx: Context, x: Array, w: Array, b: Array) -> list[Array]:
        sums = sums_of_rows(ctx.xp, as_matrix(x, self.axis), as_matrix(w, self.axis_w), *self.zeros(ctx))
        return [self.finished(ctx, sums, b).reshape(ctx.outputs[0].shape)]
