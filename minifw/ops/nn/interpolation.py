"""Resizing by interpolation, in each of the ways that frameworks place the new pixels."""

import math
from typing import Literal

import numpy as np

from minifw.compiler.trace.primitives.indexing import add_at, take
from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.schema import Backward, Operator
from minifw.ops.shape_rules import float_type, require_shape
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import require
from minifw.tensor_types import Array, ArrayModule, Shape, TensorType, resized

Mode = Literal["nearest", "linear"]
Coordinates = Literal["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


class _Interpolation(Operator):
    scales: tuple[float, ...] = ()
    sizes: tuple[int, ...] = ()
    mode: Mode = "linear"
    coordinates: Coordinates = "half_pixel"
    rounding: Rounding = "round_prefer_floor"

    def check(self) -> None:
        require(bool(self.scales) != bool(self.sizes), "it needs either 'scales' or 'sizes', but not both")
        given = self.scales or self.sizes
        require(all(0 < k < 2**24 for k in given), f"scales and sizes must be above 0 and below 2^24; got {given}")

    def new_shape(self, shape: Shape) -> Shape:
        count = len(self.scales or self.sizes)
        fits = count <= len(shape) and all(shape[-count:])
        require(fits, f"it resizes the {count} last axes of X, which must exist and not be empty; got {shape}")
        pairs = zip(shape[-count:], self.scales, strict=False)
        scaled = (math.floor(np.float32(size) * np.float32(k)) for size, k in pairs)
        return (*shape[:-count], *(self.sizes or scaled))

    def positions(self, size: int, outputs: int, scale: float) -> Array:
        """Where in an axis of X each pixel of Y lies."""
        i = np.arange(outputs)
        if self.coordinates == "align_corners":
            return i * (size - 1) / max(outputs - 1, 1)
        if self.coordinates == "asymmetric" or (self.coordinates == "pytorch_half_pixel" and outputs == 1):
            return i / scale
        shift = (size - outputs / scale) / 2 if self.coordinates == "half_pixel_symmetric" else 0
        return (i + 0.5) / scale - 0.5 + shift

    def taps(self, x: Array, axis: int) -> list[tuple[Array, Array]]:
        """Along one axis, Y is the sum of X[indices] * weights over these pairs."""
        size = x.shape[axis]
        outputs = self.new_shape(x.shape)[axis]
        scale = self.scales[axis - x.ndim] if self.scales else outputs / size
        p = self.positions(size, outputs, scale)
        halves = (2 * p).round() / 2
        p = np.where(p.round(6) == halves, halves, p)  # rounding errors must not move a position off a half or a whole
        p = np.clip(p, 0, size - 1)
        if self.mode == "nearest":
            nudge = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(self.rounding, 0)
            rounded = np.ceil(p + nudge) if self.rounding in ("ceil", "round_prefer_floor") else np.floor(p + nudge)
            return [(rounded.astype(int), np.ones(outputs))]
        return [(np.floor(p).astype(int), 1 - p % 1), (np.ceil(p).astype(int), p % 1)]

    def arrays(self, xp: ArrayModule, x: Array, axis: int) -> list[tuple[Array, Array]]:
        """The taps on the device, with weights that broadcast along the axis."""
        spread = resized((1,) * x.ndim, axis, -1)
        return [(xp.asarray(i), xp.asarray(w.astype(x.dtype).reshape(spread))) for i, w in self.taps(x, axis)]

    def changed_axes(self, x: Array) -> list[int]:
        """Those that shrink most come first, so that no intermediate result is larger than both X and Y."""
        ratios = dict(enumerate(self.scales, x.ndim - len(self.scales)))
        ratios |= {axis: size / x.shape[axis] for axis, size in enumerate(self.sizes, x.ndim - len(self.sizes))}
        return sorted((axis for axis, ratio in ratios.items() if ratio != 1), key=ratios.__getitem__)


class Resize(_Interpolation, inputs="X", outputs="Y"):
    """X with its last axes stretched by `scales`, or to `sizes`, by "linear" or "nearest" interpolation.

    `coordinates` and `rounding` take the values of ONNX's `coordinate_transformation_mode` and `nearest_mode`.
    """

    def infer(self, x: TensorType) -> list[TensorType]:
        return [TensorType(self.new_shape(x.shape), float_type(x))]

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        xp = ctx.xp
        y = x
        if not ctx.outputs[0].size:
            return [xp.zeros(ctx.outputs[0].shape, x.dtype)]
        for axis in self.changed_axes(x):
            first, *others = (take(xp, y, indices, axis) * weights for indices, weights in self.arrays(xp, x, axis))
            y = sum(others, first)
        return [y]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("ResizeGradient", [g.dy(), g.inputs[0]], [g.dx()])]


class ResizeGradient(Backward, _Interpolation, inputs="dY X", outputs="dX"):
    """Each pixel of dY goes to the pixels that Y was made from, by their weights. X gives only its shape."""

    def infer(self, dy: TensorType, x: TensorType) -> list[TensorType]:
        require_shape("dY", dy, self.new_shape(x.shape))
        return [TensorType(x.shape, float_type(x, dy))]

    def forward(self, ctx: Context, dy: Array, x: Array) -> list[Array]:
        xp = ctx.xp
        if not dy.size:
            return [xp.zeros_like(x)]
        for axis in reversed(self.changed_axes(x)):
            taps = self.arrays(xp, x, axis)
            first, *others = (add_at(xp, dy * weights, indices, axis, x.shape[axis]) for indices, weights in taps)
            dy = sum(others, first)
        return [dy]


class UpsampleBilinear(Resize):
    """Resize of NCHW images by `height_scale` and `width_scale`, linear and with the corners aligned."""

    height_scale: float = 1.0
    width_scale: float = 1.0
    coordinates = "align_corners"

    def check(self) -> None:
        self.scales = self.scales or (self.height_scale, self.width_scale)
        super().check()

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [
            g.op("ResizeGradient", [g.dy(), g.inputs[0]], [g.dx()], scales=self.scales, coordinates=self.coordinates)
        ]
