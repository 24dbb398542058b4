"""A layer's weights as int8, and its bias as int32."""

from typing import NamedTuple

import numpy as np

from minifw.io.quantizing.layers import Layer, per_filter
from minifw.io.quantizing.ranges import LEAST_SCALE
from minifw.tensor_types import FLOAT32, INT8, INT32, Array

_MOST_WEIGHT = 127
_MOST_BIAS = 2**30
"""Other runtimes add it to the sum in int32, so half of that type's range is left for the products."""


class Filters(NamedTuple):
    w: Array
    scales: Array
    b: Array
    """In units of these scales times the input's."""

    def real(self, x_scale: float) -> tuple[Array, Array]:
        """The weights and the bias that they stand for."""
        return self.w * per_filter(self.scales, self.w), (self.b * (self.scales * x_scale)).astype(FLOAT32)


def _mean_response(layer: Layer, w: Array, means: Array) -> Array:
    """Of each filter of w, to an input whose channels have these means. Padding is left out of account."""
    by_channel = np.moveaxis(w, layer.channel_axis, 1).reshape(len(w), layer.depth, -1).sum(axis=2)
    grouped = by_channel.reshape(layer.groups, -1, layer.depth)
    return np.einsum("gfc,gc->gf", grouped, means.reshape(layer.groups, layer.depth)).ravel()


def _rounded(layer: Layer, w: Array) -> Array:
    """Neighbouring pixels are alike, so what counts most is the sum of the errors over one channel's taps.

    To bring that within a half, the taps that are nearest to a tie are rounded the other way.
    """
    by_channel = np.moveaxis(w, layer.channel_axis, 1)
    exact = by_channel.reshape(len(w), layer.depth, -1)
    nearest = np.rint(exact)
    errors = nearest - exact
    excess = np.rint(errors.sum(axis=2, keepdims=True))
    if excess.any():
        ranks = np.argsort(np.argsort(-errors * np.sign(excess), axis=2, kind="stable"), axis=2)
        nearest -= np.sign(excess) * (ranks < abs(excess))
    return np.moveaxis(nearest.reshape(by_channel.shape), 1, layer.channel_axis).clip(-_MOST_WEIGHT, _MOST_WEIGHT)


def quantize_filters(layer: Layer, x_scale: float, means: Array) -> Filters:
    """The bias takes back what the rounding of the weights adds on average.

    A filter that is tiny beside its bias, as a dead channel's is, gets a coarser scale, in which the bias fits.
    """
    peaks = abs(layer.w).reshape(len(layer.w), -1).max(axis=1)
    needed = np.maximum(peaks / _MOST_WEIGHT, abs(layer.b.astype(float)) / (x_scale * _MOST_BIAS))
    scales = np.where(needed > 0, np.maximum(needed, LEAST_SCALE), 1).astype(FLOAT32)
    steps = per_filter(scales, layer.w)
    w = _rounded(layer, layer.w / steps)
    b = layer.b - _mean_response(layer, w * steps - layer.w, means)
    return Filters(np.ascontiguousarray(w, INT8), scales, np.rint(b / (scales * np.float32(x_scale))).astype(INT32))
