"""Functions that not every array module has, as polynomials."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from minifw.tensor_types import FLOAT64, Array, ArrayModule


def _horner(coefficients: Sequence[float], x: Array) -> Array:
    total: Array = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def sine(x: Array) -> Array:
    """sin(x) for |x| <= pi / 2, to float32's precision, by Taylor's series."""
    return x * _horner([(-1) ** k / math.factorial(2 * k + 1) for k in range(6)], x * x)


@cache
def _tail_coefficients(degree: int) -> list[float]:
    """P such that erfc(z) / 2 = t * exp(-z * z) * P(t - 1/2) with t = 3 / (3 + z). It is fitted for z up to 12."""

    def smooth_part(t: float) -> float:
        z = 3 / t - 3
        return math.erfc(z) * math.exp(z * z) / (2 * t)

    fit = np.polynomial.Chebyshev.interpolate(lambda u: np.vectorize(smooth_part)(u + 0.5), degree, [-0.3, 0.5])
    return [float(coefficient) for coefficient in fit.convert(kind=np.polynomial.Polynomial).coef]


def normal_cdf(xp: ArrayModule, x: Array) -> Array:
    """The probability that a standard normal variable is below x. It keeps its relative precision far below 0."""
    t = 3 / (3 + xp.abs(x) * math.sqrt(0.5))
    degree = 18 if x.dtype == FLOAT64 else 8
    tail = t * xp.exp(-0.5 * x * x) * _horner(_tail_coefficients(degree), t - 0.5)
    return xp.where(x < 0, tail, 1 - tail)
