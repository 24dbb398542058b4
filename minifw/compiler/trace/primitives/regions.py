"""Pooling bilinear samples in the bins of regions, and its gradient. Images are (N, H, W, C).

Region r lies in image `images[r]`. `grids` is (R, 2, 3), and has for the height and the width of each region where it
starts, the size of a bin, and the number of samples in a bin. Kernels stay inside their arrays whatever those hold.

A sample's weights are a product of one for each axis, and none is negative. So both a sum and a maximum of the
weighted pixels can be taken an axis at a time.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from minifw.compiler.trace.primitives.indexing import add_at
from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.tensor_types import INT64, Array, ArrayModule, DType, Shape

MAX_SAMPLES = 1 << 16
"""Along one side of a region."""


class _Taps(NamedTuple):
    """Along one axis of a region. The arrays are (bins, taps), and `indices` count from the start of `span`."""

    span: slice
    indices: Array
    weights: Array
    inside: Array

    def terms(self, xp: ArrayModule, x: Array) -> Array:
        """From (pixels, a, b) to (bins, taps, a, b)."""
        return xp.where(self.inside[..., None, None], x[self.indices] * self.weights[..., None, None], 0)

    def pooled(self, xp: ArrayModule, x: Array, largest: bool) -> Array:
        """From (pixels, a, b) to (a, bins, b)."""
        terms = self.terms(xp, x)
        return (terms.max(axis=1) if largest else terms.sum(axis=1)).transpose(1, 0, 2)

    def gradient(self, xp: ArrayModule, x: Array, dy: Array, largest: bool) -> Array:
        """Of `pooled`."""
        counts = self.inside[..., None, None]
        if largest:
            taps = xp.arange(self.indices.shape[1]).reshape(-1, 1, 1)
            counts = counts & (taps == self.terms(xp, x).argmax(axis=1)[:, None])
        shares = xp.where(counts, dy.transpose(1, 0, 2)[:, None] * self.weights[..., None, None], 0)
        return add_at(xp, shares.reshape(-1, *x.shape[1:]), self.indices.ravel(), 0, len(x))


def _taps(xp: ArrayModule, grid: Sequence[float], bins: int, size: int, dtype: DType) -> _Taps:
    """A sample up to a pixel outside the image takes the edge's value, and one further out is 0."""
    start, step, count = np.array(grid, dtype)
    p = start + np.arange(bins, dtype=dtype)[:, None] * step + (np.arange(count, dtype=dtype) + 0.5) * step / count
    inside = (p >= -1) & (p <= size)
    needed = inside.any(axis=0)
    needed[needed.argmin()] = True  # of the samples that are all outside, one stands for the rest
    p = p[:, needed].clip(0, size - 1)
    below = np.floor(p)
    indices = np.hstack([below, np.minimum(below + 1, size - 1)]).astype(INT64)
    weights = np.hstack([1 - (p - below), p - below])
    span = slice(int(indices.min()), int(indices.max()) + 1)
    return _Taps(span, *map(xp.asarray, (indices - span.start, weights, np.tile(inside[:, needed], 2))))


def _regions(
    xp: ArrayModule, x: Array, grids: Array, bins: Shape, largest: bool
) -> Iterator[tuple[int, _Taps, _Taps, float]]:
    """Those that have samples: each one's number, its rows and columns, and what its results are divided by."""
    for number, sides in enumerate(grids.tolist()):
        samples = sides[0][2] * sides[1][2]
        if samples:
            rows, columns = (_taps(xp, sides[i], bins[i], x.shape[1 + i], x.dtype) for i in range(2))
            yield number, rows, columns, 1 if largest else samples


@Primitive
def pool_regions(xp: ArrayModule, x: Array, images: Array, grids: Array, bins: Shape, largest: bool) -> Array:
    """(R, *bins, C): the mean of each bin's samples, or else the largest of their weighted pixels. Without any, 0."""
    y = xp.zeros((len(images), *bins, x.shape[-1]), x.dtype)
    for number, rows, columns, divisor in _regions(xp, x, grids, bins, largest):
        region = x[int(images[number]), rows.span, columns.span]
        y[number] = columns.pooled(xp, rows.pooled(xp, region, largest), largest) / divisor
        if largest:  # the largest of a column hides an infinity below it, which a weight of 0 turns into NaN
            least = rows.terms(xp, region).min(axis=1).transpose(1, 0, 2)
            y[number] = xp.maximum(y[number], columns.pooled(xp, least, largest))
    return y


@Primitive
def pool_regions_gradient(xp: ArrayModule, dy: Array, x: Array, images: Array, grids: Array, largest: bool) -> Array:
    dx = xp.zeros(x.shape, x.dtype)
    for number, rows, columns, divisor in _regions(xp, x, grids, dy.shape[1:3], largest):
        box = int(images[number]), rows.span, columns.span
        halfway = columns.gradient(xp, rows.pooled(xp, x[box], largest), dy[number] / divisor, largest)
        dx[box] += rows.gradient(xp, x[box], halfway, largest)
    return dx


@Primitive
def largest_in_bins(xp: ArrayModule, x: Array, images: Array, rows: Array, columns: Array) -> Array:
    """(R, bins, bins, C): the number within its image of each bin's first largest pixel, or -1 if it has none.

    `rows` and `columns` are (R, bins, 2), and have the start and the end of each bin, inside the image.
    """
    _, _, width, channels = x.shape
    found = xp.full((len(images), rows.shape[1], columns.shape[1], channels), -1, INT64)
    for number, (image, *spans) in enumerate(zip(images.tolist(), rows.tolist(), columns.tolist(), strict=True)):
        for (i, (top, bottom)), (j, (left, right)) in product(*map(enumerate, spans)):
            if top < bottom and left < right:
                best = x[image, top:bottom, left:right].reshape(-1, channels).argmax(axis=0)
                found[number, i, j] = (top + best // (right - left)) * width + left + best % (right - left)
    return found
