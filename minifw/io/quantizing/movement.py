"""How far a model's outputs are from those of the float model."""

from collections.abc import Iterable, Sequence
from math import inf, sqrt
from typing import Any, NamedTuple

import numpy as np

from minifw.tensor_types import Array


class Movement(NamedTuple):
    """Of one output, over some examples."""

    name: str
    error: float
    """|y - float| / |float|, in the 2-norm. If the output is not of floats, the share of its elements that differ."""
    largest_difference: float
    top1_agreement: float | None
    """For an output in the shape (batch, classes), the share of its rows whose largest element is at the same place."""
    reshaped: int
    """The examples for which it has another shape, as a detector's may. Rows without a counterpart are wholly wrong."""


class _Tally:
    def __init__(self, name: str) -> None:
        self._name = name
        self._is_real = True
        self._error = 0.0
        self._size = 0.0
        self._largest = 0.0
        self._rows = 0
        self._agreeing = 0
        self._reshaped = 0

    def _mass(self, x: Array) -> float:
        return float(np.square(x[np.isfinite(x)], dtype=float).sum()) if self._is_real else x.size

    def add(self, y: Array, wanted: Array) -> None:
        self._is_real = wanted.dtype.kind == "f"
        self._size += self._mass(wanted)
        if y.shape != wanted.shape:
            self._reshaped += 1
            common = min(len(y), len(wanted)) if y.shape[1:] == wanted.shape[1:] else 0
            self._error += self._mass(y[common:]) + self._mass(wanted[common:])
            if common:
                self._compare(y[:common], wanted[:common])
        else:
            self._compare(y, wanted)

    def _compare(self, y: Array, wanted: Array) -> None:
        differs = (y != wanted) & ((y == y) | (wanted == wanted))  # two NaNs agree
        if wanted.dtype.kind in "fiu":
            gaps = np.nan_to_num(abs(y[differs].astype(float) - wanted[differs]), nan=inf, posinf=inf)
            self._largest = max(self._largest, float(gaps.max(initial=0)))
        self._error += float(np.square(gaps).sum() if self._is_real else differs.sum())
        if self._is_real and y.ndim > 1 and y.shape[1] > 1 and set(y.shape[2:]) <= {1}:
            self._rows += len(y)
            self._agreeing += int((y.argmax(axis=1) == wanted.argmax(axis=1)).sum())

    def movement(self) -> Movement:
        share = self._error and (self._error / self._size if self._size else inf)
        agreement = self._agreeing / self._rows if self._rows else None
        return Movement(self._name, sqrt(share) if self._is_real else share, self._largest, agreement, self._reshaped)


def movements(names: Sequence[str], pairs: Iterable[tuple[Sequence[Any], Sequence[Any]]]) -> list[Movement]:
    """From a model's outputs and the float model's, for each example."""
    tallies = [_Tally(name) for name in names]
    for outputs, expected in pairs:
        for tally, y, wanted in zip(tallies, outputs, expected, strict=True):
            tally.add(np.atleast_1d(y), np.atleast_1d(wanted))
    return [tally.movement() for tally in tallies]


def worst_error(found: Iterable[Movement]) -> float:
    return max(movement.error for movement in found)
