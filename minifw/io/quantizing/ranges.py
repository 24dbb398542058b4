"""Which numbers a blob holds, and the scale and the zero point that suit them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minifw.tensor_types import FLOAT32, Array

STEPS = 255
LEAST_SCALE = 2.0**-60
"""The product of two such is still a normal float32."""
_DROPPED_BITS = 16
_BINS = 1 << (32 - _DROPPED_BITS)
_SHARES = np.geomspace(1, 1 / 16, 49)
"""Of an extreme, at which the range may end."""


class Code(NamedTuple):
    """real = (byte - zero) * scale."""

    scale: float
    zero: int

    @classmethod
    def spanning(cls, low: float, high: float) -> "Code":
        """For low <= 0 <= high."""
        scale = max((high - low) / STEPS, LEAST_SCALE) if low < high else 1.0
        return cls(float(np.float32(scale)), round(-low / scale))

    @property
    def bounds(self) -> tuple[float, float]:
        return -self.zero * self.scale, (STEPS - self.zero) * self.scale


class Histogram:
    """A bin holds the floats with the same leading bits. So one pass serves any range, to within 1% of each number."""

    def __init__(self) -> None:
        self.counts = np.zeros(_BINS, np.int64)
        self.low = 0.0
        self.high = 0.0

    def add(self, x: Array) -> None:
        """Of finite float32."""
        bins = x.reshape(-1).view(np.uint32) >> _DROPPED_BITS
        self.counts += np.bincount(bins, minlength=_BINS)
        self.low = float(x.min(initial=self.low))
        self.high = float(x.max(initial=self.high))

    @property
    def is_all_zero(self) -> bool:
        return self.low == self.high


def _squared_error(code: Code, numbers: Array, counts: Array) -> float:
    """Rounding is taken as uniform noise, but for the numbers that become 0."""
    low, high = code.bounds
    clipping = numbers - np.clip(numbers, low, high)
    rounding = np.where(abs(numbers) < code.scale / 2, numbers**2, code.scale**2 / 12)
    return float((counts * (clipping**2 + rounding)).sum())


def best_code(histograms: Sequence[Histogram]) -> Code:
    """With the least squared error. Each end of the range is chosen in turn."""
    least = min(each.low for each in histograms)
    most = max(each.high for each in histograms)
    all_counts = np.sum([each.counts for each in histograms], axis=0)
    [bins] = all_counts.nonzero()
    counts = all_counts[bins]
    middles = (2 * bins.astype(np.uint32) + 1) << (_DROPPED_BITS - 1)
    numbers = np.clip(middles.view(FLOAT32).astype(float), least, most)

    def error(low: float, high: float) -> float:
        return _squared_error(Code.spanning(low, high), numbers, counts)

    high = min(most * _SHARES, key=lambda high: error(least, high))
    low = min(least * _SHARES, key=lambda low: error(low, high)) if least else 0.0
    return Code.spanning(low, high)
