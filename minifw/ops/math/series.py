"""Functions that not every array module has, as polynomials and their quotients."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from minifw.tensor_types import FLOAT64, Array, ArrayModule


def _horner(coefficients: Sequence[float], x: Array) -> Array:
    total: Array = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def sine(x: Array) -> Array:
    """sin(x) for |x| <= pi / 2, to float32's precision, by Taylor's series."""
    return x * _horner([(-1) ** k / math.factorial(2 * k + 1) for k in range(6)], x * x)


# The numerator and the denominator of P(Z > a) * exp(a * a / 2), fitted for the least largest relative error.
_MILLS_RATIO = (  # 2e-7 up to a = 10
    [0.5, 0.3513638763, 0.1135006116, 0.01562953405],
    [1.0, 1.500604647, 0.9243881875, 0.2841968133, 0.03918643845],
)
_PRECISE_MILLS_RATIO = (  # 3e-15 up to 38
    [
        0.5,
        0.7182976279084148,
        0.5090168914692504,
        0.22658354431924496,
        0.06859826070049373,
        0.014419810009216749,
        0.002059884000196641,
        0.0001842666056567232,
        8.038063210815801e-06,
    ],
    [
        1.0,
        2.23447981661999,
        2.30089073003553,
        1.437733890295722,
        0.6031824783958589,
        0.17707338744911771,
        0.036606991967107844,
        0.00518351190123344,
        0.0004618878839675061,
        2.0148436516622525e-05,
    ],
)
_FAR = 40.0  # from where the tail is 0 even in float64


class NormalTail(NamedTuple):
    """Of a standard normal variable Z, at a distance from 0. They keep their relative precision however small."""

    distance: Array
    bell: Array
    """exp(-distance^2 / 2)."""
    probability: Array
    """P(Z > distance)."""

    @classmethod
    def at(cls, xp: ArrayModule, x: Array) -> Self:
        distance = xp.minimum(xp.abs(x), _FAR)
        bell = xp.exp(-0.5 * distance * distance)
        above, below = _PRECISE_MILLS_RATIO if x.dtype == FLOAT64 else _MILLS_RATIO
        return cls(distance, bell, _horner(above, distance) / _horner(below, distance) * bell)

    def below(self, xp: ArrayModule, x: Array) -> Array:
        """P(Z < x), for the x that this is the tail at."""
        return xp.where(x < 0, self.probability, 1 - self.probability)
