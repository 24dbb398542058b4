"""Pooling and resizing Int8 images."""

from dataclasses import replace

from minifw.compiler.trace.primitives.indexing import take
from minifw.ops.context import Context
from minifw.ops.nn.images import ResizeNearest
from minifw.ops.nn.pool import AveragePool, MaxPool
from minifw.ops.nn.regions import RoIAlign
from minifw.ops.quantized.int8.family import OnBytes, OnReals, Rescaling, quantization_of, zero_of
from minifw.ops.quantized.int8.fixed_point import scaled, step_ratio
from minifw.ops.quantized.products import MAX_TERMS, sums_of_windows
from minifw.ops.schema import Order
from minifw.refusals import require
from minifw.tensor_types import INT8, INT32, INT64, Array, TensorType


class Int8MaxPool(OnBytes, MaxPool, outputs="Y"):
    """MaxPool of an Int8 blob, which keeps its scale and zero point."""

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        [y] = super().forward(ctx, x)
        return [ctx.xp.maximum(y, zero_of(ctx.outputs[0])) if self.rectifies else y]


class Int8MaxPoolRelu(Int8MaxPool):
    """Int8MaxPool, and then Relu."""

    rectifies = True


class Int8AveragePool(Rescaling, AveragePool):
    """AveragePool of an Int8 blob, as one with `Y_scale` and `Y_zero_point`. The padding always counts."""

    def check(self) -> None:
        super().check()
        require(not self.ceil_mode, "it takes no ceil_mode")
        self.count_include_pad = True

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        xp = ctx.xp
        if not x.size:
            return [xp.zeros(ctx.outputs[0].shape, x.dtype)]
        scale, zero_point = quantization_of(ctx.inputs[0])
        x = self.channels_last(ctx, x)
        window = self.window(x.shape[1:-1])
        if window.is_whole:
            dtype = INT32 if window.taps <= MAX_TERMS else INT64
            sums = x.sum(axis=tuple(range(1, x.ndim - 1)), dtype=dtype, keepdims=True) - zero_point * window.taps
        else:  # as a depthwise layer, whose kernel reads bytes
            ones = xp.full((x.shape[-1], *window.kernel, 1), 1, INT8)
            sums = sums_of_windows(xp, x, ones, window, x.shape[-1], xp.asarray(zero_of(ctx.inputs[0])), None)
        ratio = step_ratio(scale, over=self.Y_scale, terms=window.taps)
        return [self.in_order(ctx, scaled(xp, sums, ratio, self.Y_zero_point, self.least_byte))]


class Int8AveragePoolRelu(Int8AveragePool):
    """Int8AveragePool, and then Relu."""

    rectifies = True


class Int8ResizeNearest(OnBytes, ResizeNearest, inputs="X", shape_inputs=""):
    """ResizeNearest of an Int8 blob, which keeps its scale and zero point. The order is NHWC by default.

    `output_size` gives the height and the width of Y, in place of the two scales.
    """

    order: Order = "NHWC"
    output_size: tuple[int, ...] = ()

    def check(self) -> None:
        super().check()
        sizes = self.output_size
        is_size = len(sizes) == 2 and min(sizes) > 0
        require(is_size or not sizes, f"output_size must be a height and a width above 0; got {sizes}")

    def infer(self, x: TensorType, scales: TensorType | None = None) -> list[TensorType]:
        [y] = super().infer(x)
        if not self.output_size:
            return [y]
        require(all(x.shape[axis] for axis in self.spatial_axes(x)), f"X has a spatial size of 0: {x.shape}")
        sides = dict(zip(self.spatial_axes(x), self.output_size, strict=True))
        return [replace(y, shape=tuple(sides.get(axis, size) for axis, size in enumerate(x.shape)))]

    def forward(self, ctx: Context, x: Array, scales: Array = None) -> list[Array]:
        y = ctx.outputs[0]
        if not y.size:
            return [ctx.xp.zeros(y.shape, y.dtype)]
        factors = self.factors(x)
        for axis in self.spatial_axes(x):
            size = x.shape[axis]
            factor = y.shape[axis] / size if self.output_size else factors[axis]
            x = take(ctx.xp, x, self.sources(ctx.xp, size, y.shape[axis], factor), axis)
        return [x]


class Int8RoIAlign(OnReals, RoIAlign, inputs="X rois"):
    """RoIAlign of an Int8 blob, as one with `Y_scale` and `Y_zero_point`. The order is NHWC by default."""

    order: Order = "NHWC"
