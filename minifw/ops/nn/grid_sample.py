"""Sampling images at positions that come from data.

Sizes enter the formulas as floats, so that one kernel serves images of every size.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod
from operator import add, and_, mul
from typing import Literal, NamedTuple

import numpy as np

from minifw import tuning
from minifw.compiler.trace.primitives.indexing import add_at, take
from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.nn.interpolation import Mode, cubic_weights
from minifw.ops.schema import Operator
from minifw.ops.shape_rules import FLOATS, float_type, require_kind, require_shape
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import Refusal, require
from minifw.tensor_types import FLOAT64, INT64, Array, ArrayModule, Shape, TensorType

CUBIC_A = -0.75
FARTHEST = 2.0**22
"""In pixels. Further positions are moved here, so that float32 holds their neighbours. It also limits a side."""


class _Tap(NamedTuple):
    """One of the pixels that are read along an axis. Each array has a row for each sample."""

    offset: Array
    """Among all the pixels of the image, in float64."""
    inside: Array
    weight: Array
    slope: Array
    """Of the weight, by the grid's coordinate."""


def _cubic_slopes(distance: Array) -> tuple[Array, Array]:
    """Of `cubic_weights`."""
    near = (3 * (CUBIC_A + 2) * distance - 2 * (CUBIC_A + 3)) * distance
    far = CUBIC_A * (distance - 2) * (3 * distance - 4)
    return near, far


class _Corner(NamedTuple):
    """A tap for each axis, and the pixel that they meet in."""

    taps: Sequence[_Tap]
    pixels: Array

    def masked(self, xp: ArrayModule, rows: Array) -> Array:
        insides = [tap.inside for tap in self.taps if tap.inside is not None]
        return xp.where(reduce(and_, insides), rows, 0) if insides else rows

    def weight(self, sloped_axis: int | None = None) -> Array:
        return reduce(mul, (tap.slope if axis == sloped_axis else tap.weight for axis, tap in enumerate(self.taps)))


class _Sampling(Operator):
    mode: Mode = "linear"
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: bool = False

    def sampled_type(self, x: TensorType, grid: TensorType) -> TensorType:
        rank = x.ndim - 2
        require_kind("grid", grid, FLOATS)
        require(1 <= rank <= 3, f"X must be images of 1 to 3 dimensions; got {x.shape}")
        require(all(0 < side < FARTHEST for side in x.shape[2:]), f"X's sides must be from 1 to 2^22; got {x.shape}")
        if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
            raise Refusal(f"for X {x.shape}, grid needs {x.ndim} axes: the batch first, {rank} last; got {grid.shape}")
        return TensorType((*x.shape[:2], *grid.shape[1:-1]), float_type(x))

    def neighbours(self, xp: ArrayModule, p: Array) -> list[tuple[Array, Array, Array]]:
        """Of a position: each one's index, its weight, and the slope of that."""
        if self.mode == "nearest":
            return [(xp.rint(p), 0 * p + 1, 0 * p)]
        below = xp.floor(p)
        t = p - below
        if self.mode == "linear":
            return [(below, 1 - t, -1.0), (below + 1, t, 1.0)]
        neighbours = []
        for step in (-1, 0, 1, 2):
            sign = 1 if step <= 0 else -1
            distance = sign * (t - step)
            piece = int(step in (-1, 2))
            weight = cubic_weights(distance, CUBIC_A)[piece]
            neighbours.append((below + step, weight, sign * _cubic_slopes(distance)[piece]))
        return neighbours

    def within(self, xp: ArrayModule, index: Array, size: float) -> Array:
        """The pixel that is read for an index. NaN reads the first."""
        if self.padding_mode == "reflection" and size > 1:
            period = 2 * (size - self.align_corners)
            index = index - xp.floor(index / period) * period
            index = xp.minimum(index, period - (not self.align_corners) - index)
        return xp.where(index > 0, xp.minimum(index, size - 1), 0)

    def taps(self, xp: ArrayModule, coordinate: Array, sides: Shape, axis: int) -> list[_Tap]:
        size = float(sides[axis])
        extent = size - self.align_corners
        p = (coordinate + 1) / 2 * extent if self.align_corners else ((coordinate + 1) * extent - 1) / 2
        taps = []
        for index, weight, slope in self.neighbours(xp, xp.minimum(xp.maximum(p, -FARTHEST - 2), FARTHEST + 2)):
            offset = self.within(xp, index, size).astype(FLOAT64) * float(prod(sides[axis + 1 :]))
            inside = (index >= 0) & (index < size) if self.padding_mode == "zeros" else None
            taps.append(_Tap(offset, inside, weight, slope * (extent / 2)))
        return taps

    def corners(self, xp: ArrayModule, shape: Shape, grid: Array) -> Iterator[_Corner]:
        """The grid's last coordinate is along the first of the sides."""
        batch, _, *sides = shape
        rank = len(sides)
        points = grid.reshape(batch, -1, 1, rank)
        taps = [self.taps(xp, points[..., rank - 1 - axis], tuple(sides), axis) for axis in range(rank)]
        first_pixels = xp.asarray(np.arange(batch, dtype=FLOAT64).reshape(batch, 1, 1) * prod(sides))
        for corner in product(*taps):
            yield _Corner(corner, sum((tap.offset for tap in corner), first_pixels).astype(INT64).ravel())


def _by_pixel(xp: ArrayModule, x: Array) -> Array:
    """Images as (N, pixels, C)."""
    return xp.moveaxis(x, 1, -1).reshape(len(x), -1, x.shape[1])


def _as_images(xp: ArrayModule, rows: Array, shape: Shape) -> Array:
    return xp.moveaxis(rows.reshape(shape[0], *shape[2:], shape[1]), -1, 1)


def _pixels(xp: ArrayModule, x: Array) -> Array:
    """A row for each pixel of all images, in the layout that is the quicker to read at indices."""
    table = _by_pixel(xp, x).reshape(-1, x.shape[1])
    return xp.ascontiguousarray(table) if x.shape[1] >= tuning.SAMPLED_ROW_CHANNELS else table


def _read(xp: ArrayModule, pixels: Array, batch: int, corner: _Corner) -> Array:
    rows = take(xp, pixels, corner.pixels, 0)
    return corner.masked(xp, rows.reshape(batch, -1, pixels.shape[1]))


class GridSample(_Sampling, inputs="X grid", outputs="Y"):
    """The NCHW images X at the positions in `grid`, (N, *sides of Y, rank), whose coordinates come as (x, y, z).

    -1 and 1 are the outer edges of the first and last pixels, or with `align_corners` their centres. `padding_mode`
    says what lies beyond.
    """

    def infer(self, x: TensorType, grid: TensorType) -> list[TensorType]:
        return [self.sampled_type(x, grid)]

    def forward(self, ctx: Context, x: Array, grid: Array) -> list[Array]:
        xp = ctx.xp
        shape = ctx.outputs[0].shape
        if not prod(shape):
            return [xp.zeros(shape, x.dtype)]
        pixels = _pixels(xp, x)
        terms = (_read(xp, pixels, len(x), corner) * corner.weight() for corner in self.corners(xp, x.shape, grid))
        return [_as_images(xp, reduce(add, terms), shape)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("GridSampleGradient", [*g.inputs, g.dy()], [g.dx(0), g.dx(1)])]


class GridSampleGradient(_Sampling, inputs="X grid dY", outputs="dX dgrid"):
    """The gradients of GridSample."""

    def infer(self, x: TensorType, grid: TensorType, dy: TensorType) -> list[TensorType]:
        require_shape("dY", dy, self.sampled_type(x, grid).shape)
        float_type(x, dy)
        return [x, grid]

    def forward(self, ctx: Context, x: Array, grid: Array, dy: Array) -> list[Array]:
        xp = ctx.xp
        if not dy.size:
            return [xp.zeros_like(x), xp.zeros_like(grid)]
        channels = x.shape[1]
        dy = _by_pixel(xp, dy)
        corners = list(self.corners(xp, x.shape, grid))
        shares = xp.concatenate([corner.masked(xp, dy * corner.weight()).reshape(-1, channels) for corner in corners])
        dx = add_at(xp, shares, xp.concatenate([corner.pixels for corner in corners]), 0, x.size // channels)
        pixels = _pixels(xp, x)
        pulls = [(_read(xp, pixels, len(x), corner) * dy).sum(axis=-1, keepdims=True) for corner in corners]
        dgrid = [
            reduce(add, (pull * corner.weight(axis) for pull, corner in zip(pulls, corners, strict=True)))
            for axis in reversed(range(x.ndim - 2))
        ]
        return [_as_images(xp, dx, x.shape), xp.concatenate(dgrid, axis=-1).reshape(grid.shape)]
