"""Resizing by interpolation, in each of the ways that frameworks place the new pixels."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from minifw.compiler.trace.primitives.indexing import add_at, blend, take
from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.nn.images import Copies
from minifw.ops.schema import Backward, Gapped
from minifw.ops.shape_rules import (
    FLOATS,
    NUMBERS,
    common_type,
    distinct_axes,
    float_type,
    integers_in,
    require_kind,
    require_shape,
)
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import Refusal, require
from minifw.tensor_types import FLOAT32, FLOAT64, INT64, Array, ArrayModule, DType, Shape, TensorType, resized

Mode = Literal["nearest", "linear", "cubic"]
Coordinates = Literal[
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy = Literal["stretch", "not_larger", "not_smaller"]

MAX_SIDE = 1 << 24
"""Up to which float32 holds every position."""
TIE = 1e-6
"""A position that is this near to a half counts as one, as in onnxruntime."""
MAX_BLENDED_TAPS = 4
"""They are unrolled. More, which only antialiasing has, are taken together and then summed."""
MAX_COPIES = 64
"""Of a pixel, up to which they are made in one pass. Each takes a launch."""


def cubic_weights(distance: Array, a: float) -> tuple[Array, Array]:
    """Keys's cubic filter: its piece for distances up to 1, and that for those from 1 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return near, far


class Stretch(NamedTuple):
    """What happens to one axis. `start` and `end` bound the region of interest, as shares of the axis."""

    axis: int
    size: int
    outputs: int
    scale: float
    start: float
    end: float

    def spread(self, values: Array, x: Array) -> Array:
        """In the shape that broadcasts along this axis of x."""
        return values.reshape(resized((1,) * x.ndim, self.axis, -1))


def _resized_shape(shape: Shape, stretches: Sequence[Stretch]) -> Shape:
    outputs = {stretch.axis: stretch.outputs for stretch in stretches}
    return tuple(outputs.get(axis, size) for axis, size in enumerate(shape))


class _Interpolation(Gapped, shape_inputs="roi scales sizes"):
    scales: tuple[float, ...] = ()
    sizes: tuple[int, ...] = ()
    roi: tuple[float, ...] = ()
    axes: tuple[int, ...] = ()
    mode: Mode = "linear"
    coordinates: Coordinates = "half_pixel"
    rounding: Rounding = "round_prefer_floor"
    keep_aspect_ratio_policy: Policy = "stretch"
    antialias: bool = False
    exclude_outside: bool = False
    cubic_coeff_a: float = -0.75
    extrapolation_value: float = 0.0

    def check(self) -> None:
        super().check()
        require(abs(self.cubic_coeff_a) <= 2, f"cubic_coeff_a must be from -2 to 2; got {self.cubic_coeff_a}")
        if not {"scales", "sizes"} & {*self.input_ports}:
            _check_targets(self.scales, self.sizes)

    def scaled_sides(self, sides: Shape, scales: Sequence[float], sizes: Shape) -> list[tuple[int, float]]:
        """The new size and the scale of each axis. Sizes are computed in float32, so that 10 * 0.7 is 7."""
        if scales:
            pairs = zip(sides, scales, strict=True)
            return [(side if k == 1 else math.floor(np.float32(side) * np.float32(k)), k) for side, k in pairs]
        ratios = [size / side if side else 1.0 for size, side in zip(sizes, sides, strict=True)]
        if self.keep_aspect_ratio_policy == "stretch":
            return list(zip(sizes, ratios, strict=True))
        ratio = min(ratios) if self.keep_aspect_ratio_policy == "not_larger" else max(ratios)
        return [(math.floor(float(np.float32(side) * np.float32(ratio)) + 0.5), ratio) for side in sides]

    def regions(self, roi: Sequence[float], count: int) -> list[tuple[float, float]]:
        if self.coordinates != "tf_crop_and_resize" or not roi:
            return [(0.0, 1.0)] * count
        fits = len(roi) == 2 * count and all(abs(bound) < MAX_SIDE for bound in roi)
        require(fits, f"roi needs {count} starts and then {count} ends, all below 2^24; got {roi}")
        return list(zip(roi[:count], roi[count:], strict=True))

    def stretches(self, shape: Shape, roi: Sequence[float], scales: Sequence[float], sizes: Shape) -> list[Stretch]:
        """The axes that change, from the elements of the inputs. An empty one leaves its argument in force.

        Those that shrink most come first, so that no intermediate result is larger than both X and Y. Among
        equals, the outermost axis is the one that meets the larger array, since whole slices are quick to blend.
        """
        if not scales and not sizes:
            scales, sizes = self.scales, self.sizes
        _check_targets(scales, sizes)
        count = len(scales or sizes)
        require(count <= len(shape), f"it resizes the {count} last axes of X, which must exist; got {shape}")
        axes = distinct_axes(self.axes or range(-count, 0), len(shape))
        require(len(axes) == count, f"it needs a scale or a size for each of the axes {axes}; got {scales or sizes}")
        targets = self.scaled_sides(tuple(shape[axis] for axis in axes), scales, sizes)
        stretches = [
            Stretch(axis, shape[axis], *target, *region)
            for axis, target, region in zip(axes, targets, self.regions(roi or self.roi, count), strict=True)
            if (target, region) != ((shape[axis], 1), (0, 1))
        ]
        for stretch in stretches:
            if stretch.outputs >= MAX_SIDE or (stretch.outputs and not stretch.size):
                raise Refusal(f"an axis of {stretch.size} cannot become {stretch.outputs}; the limit is below 2^24")
        return sorted(stretches, key=lambda stretch: (stretch.scale, stretch.axis * (1 - stretch.scale)))

    def resized_shape(self, x: TensorType, *settings: TensorType | None) -> Shape:
        roi, scales, sizes = (setting if setting and setting.size else None for setting in settings)
        for port, setting in (("roi", roi), ("scales", scales)):
            if setting:
                require_kind(port, setting, FLOATS)
        floats = [setting.elements if setting else () for setting in (roi, scales)]
        stretches = self.stretches(x.shape, floats[0], floats[1], integers_in("sizes", sizes) if sizes else ())
        return _resized_shape(x.shape, stretches)

    def stretches_of(self, x: Array, *settings: Array) -> list[Stretch]:
        return self.stretches(x.shape, *(() if given is None else tuple(given.ravel().tolist()) for given in settings))

    def positions(self, stretch: Stretch, dtype: DType) -> Array:
        """Where in an axis of X each pixel of Y lies. In float32 each step is rounded as onnxruntime rounds it."""
        size, outputs, scale, start, end = np.array(stretch[1:], dtype)
        i = np.arange(stretch.outputs, dtype=dtype)
        if self.coordinates == "tf_crop_and_resize":
            if outputs == 1:
                return i + 0.5 * (start + end) * (size - 1)
            return start * (size - 1) + i * (end - start) * (size - 1) / (outputs - 1)
        if self.coordinates == "align_corners":
            return i * (size - 1) / max(outputs - 1, 1)
        if self.coordinates == "asymmetric" or (self.coordinates == "pytorch_half_pixel" and outputs == 1):
            return i / scale
        if self.coordinates == "tf_half_pixel_for_nn":
            return (i + 0.5) / scale
        if self.coordinates == "half_pixel_symmetric":
            shift = size / 2 * (1 - outputs / (scale * size))
            return (shift + (i.astype(FLOAT64) + 0.5) / scale - 0.5).astype(dtype)
        return (i + 0.5) / scale - 0.5

    def nearest(self, stretch: Stretch) -> Array:
        """The pixel of X that each of Y copies."""
        p = self.positions(stretch, FLOAT32).clip(0, stretch.size - 1)
        below = np.floor(p)
        threshold = {"floor": 1, "ceil": 0, "round_prefer_floor": 0.5 + TIE, "round_prefer_ceil": 0.5 - TIE}
        return below.astype(INT64) + (p - below > threshold[self.rounding])

    def taps(self, stretch: Stretch) -> tuple[Array, Array]:
        """Along one axis, Y is the sum of X[indices] * weights over their first axis."""
        last = stretch.size - 1
        p = self.positions(stretch, FLOAT64)
        if self.coordinates == "tf_crop_and_resize":
            p = p.clip(0, last)
        squeeze = min(stretch.scale, 1) if self.antialias else 1
        radius = math.ceil((1 if self.mode == "linear" else 2) / squeeze)
        indices = np.floor(p).astype(INT64) + np.arange(1 - radius, 1 + radius)[:, None]
        distance = abs(indices - p) * squeeze
        if self.mode == "linear":
            weights = np.maximum(1 - distance, 0)
        else:
            weights = np.select([distance < 1, distance < 2], cubic_weights(distance, self.cubic_coeff_a))
        if self.exclude_outside:
            weights[(indices < 0) | (indices > last)] = 0
        indices = np.where(weights == 0, indices[radius - 1], indices)  # so that a NaN beside it does not spread
        totals = weights.sum(axis=0)
        return indices.clip(0, last), weights / np.where(totals == 0, 1, totals)

    def copies(self, x: Array, stretches: Sequence[Stretch]) -> Copies | None:
        """If that is all that Y has: the same number of copies of each pixel of some images."""
        if self.mode != "nearest" or self.coordinates == "tf_crop_and_resize" or x.dtype.kind != "f":
            return None
        factors = [1] * x.ndim
        for stretch in stretches:
            factor, rest = divmod(stretch.outputs, stretch.size)
            if rest or not np.array_equal(self.nearest(stretch), np.arange(stretch.outputs) // factor):
                return None
            factors[stretch.axis] = factor
        if x.ndim < 3 or factors[0] > 1 or not 1 < math.prod(factors) <= MAX_COPIES:
            return None
        return next((Copies(factors, channels) for channels in (1, x.ndim - 1) if factors[channels] == 1), None)

    def extrapolated(self, xp: ArrayModule, y: Array, stretches: Sequence[Stretch], value: float) -> Array:
        """y with the value wherever the region of interest leaves X."""
        for stretch in stretches if self.coordinates == "tf_crop_and_resize" else ():
            p = self.positions(stretch, FLOAT32)
            outside = stretch.spread((p < 0) | (p > stretch.size - 1), y)
            y = xp.where(xp.asarray(outside), xp.asarray(np.array(value).astype(y.dtype)), y)
        return y


def _check_targets(scales: Sequence[float], sizes: Shape) -> None:
    require(bool(scales) != bool(sizes), f"it needs either 'scales' or 'sizes', but not both; got {scales} and {sizes}")
    fits = all(0 < k < MAX_SIDE for k in scales) and min(sizes, default=0) >= 0
    require(fits, f"scales must be above 0 and below 2^24, and sizes not negative; got {scales or sizes}")


def _weighted_sum(xp: ArrayModule, x: Array, stretch: Stretch, indices: Array, weights: Array) -> Array:
    axis = stretch.axis
    weights = weights.astype(x.dtype)
    if len(indices) <= MAX_BLENDED_TAPS:
        return blend(xp, x, xp.asarray(indices), xp.asarray(weights), axis)
    terms = take(xp, x, xp.asarray(indices.ravel()), axis) * xp.asarray(stretch.spread(weights, x))
    return terms.reshape(resized(x.shape, axis, *indices.shape)).sum(axis=axis)


def _weighted_sum_gradient(xp: ArrayModule, dy: Array, stretch: Stretch, indices: Array, weights: Array) -> Array:
    axis = stretch.axis
    by_tap = weights.astype(dy.dtype).reshape(resized((1,) * dy.ndim, axis, *weights.shape))
    shares = dy.reshape(resized(dy.shape, axis, 1, stretch.outputs)) * xp.asarray(by_tap)
    return add_at(xp, shares.reshape(resized(dy.shape, axis, -1)), xp.asarray(indices.ravel()), axis, stretch.size)


class Resize(_Interpolation, inputs="X roi? scales? sizes?", outputs="Y"):
    """X with its `axes`, by default the last, stretched by `scales` or to `sizes`. Only "nearest" takes integers.

    `coordinates` and `rounding` take the values of ONNX's `coordinate_transformation_mode` and `nearest_mode`, and the
    other arguments are ONNX's. The inputs, which `given` may name, take the place of the arguments.
    """

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        x, *settings = self.with_gaps(inputs)
        dtype = common_type(NUMBERS if self.mode == "nearest" else FLOATS, x)
        return [TensorType(self.resized_shape(x, *settings), dtype)]

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        xp = ctx.xp
        x, *settings = self.with_gaps(inputs)
        if not ctx.outputs[0].size:
            return [xp.zeros(ctx.outputs[0].shape, x.dtype)]
        stretches = self.stretches_of(x, *settings)
        if copies := self.copies(x, stretches):
            return [copies.made(xp, x)]
        for stretch in stretches:
            if self.mode == "nearest":
                x = take(xp, x, xp.asarray(self.nearest(stretch)), stretch.axis)
            else:
                x = _weighted_sum(xp, x, stretch, *self.taps(stretch))
        return [self.extrapolated(xp, x, stretches, self.extrapolation_value)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("ResizeGradient", [g.dy(), *g.inputs], [g.dx()])]


class ResizeGradient(
    Backward, _Interpolation, inputs="dY X roi? scales? sizes?", outputs="dX", shape_inputs="roi scales sizes"
):
    """Each pixel of dY goes to the pixels that Y was made from, by their weights. X gives only its shape."""

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        dy, x, *settings = self.with_gaps(inputs)
        require_shape("dY", dy, self.resized_shape(x, *settings))
        return [TensorType(x.shape, float_type(x, dy))]

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        xp = ctx.xp
        dy, x, *settings = self.with_gaps(inputs)
        if not dy.size:
            return [xp.zeros_like(x)]
        stretches = self.stretches_of(x, *settings)
        if copies := self.copies(x, stretches):
            return [copies.summed(xp, dy)]
        dy = self.extrapolated(xp, dy, stretches, 0)
        for stretch in reversed(stretches):
            if self.mode == "nearest":
                dy = add_at(xp, dy, xp.asarray(self.nearest(stretch)), stretch.axis, stretch.size)
            else:
                dy = _weighted_sum_gradient(xp, dy, stretch, *self.taps(stretch))
        return [dy]


class _Bilinear(_Interpolation):
    height_scale: float = 1.0
    width_scale: float = 1.0
    coordinates = "align_corners"

    def check(self) -> None:
        self.scales = self.scales or (self.height_scale, self.width_scale)
        if self.given is None and self.input_ports[-1] == "roi":
            self.given = ("scales",)
        super().check()


class UpsampleBilinear(_Bilinear, Resize, **vars(Resize.traits)):
    """Resize of NCHW images by `height_scale` and `width_scale`, linear and with the corners aligned.

    A second input may give the two scales instead.
    """

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("UpsampleBilinearGradient", [g.dy(), *g.inputs], [g.dx()])]


class UpsampleBilinearGradient(_Bilinear, ResizeGradient, **vars(ResizeGradient.traits)):
    """ResizeGradient with the arguments of UpsampleBilinear."""
