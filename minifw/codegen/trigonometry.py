"""The circular and hyperbolic functions and their inverses in the kernel language, for float32."""

import math
from functools import reduce
from itertools import pairwise
from math import factorial, log, pi, sqrt
from operator import add

from minifw.codegen.maths import exp, expm1, log1p, polynomial, with_sign_of
from minifw.codegen.values import Register, constant, equal, intrinsic, multiply_add, where
from minifw.tensor_types import FLOAT32, FLOAT64

_TURNS_PER_RADIAN = 0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041_FE5163AB
"""1 / (2 pi), in units of 2**-226."""
_CUTS = [224, 195, 166, 137, 108, 79, 0]
_PIECES = [(_TURNS_PER_RADIAN % 2**high >> low) * 2.0 ** (low - 226) for high, low in pairwise(_CUTS)]
"""All but the last have 29 bits, so their products with a float32 are exact in float64."""

_SINE_SERIES = [(-1) ** k * (2 * pi) ** (2 * k + 1) / factorial(2 * k + 1) for k in range(7)]
_ARCTAN_SERIES = [(-1) ** k / (2 * k + 1) for k in range(10)]
_HUGE = 2.0**25  # adding 1 to it changes nothing, and its square is far from overflowing


def _fraction(x: Register) -> Register:
    return x - intrinsic("roundeven", x)


def _sine(x: Register, phase: float) -> Register:
    """Of x radians and `phase` turns. Whole turns leave each exact product, so no angle is too large.

    The nearest half turn is taken off before the small parts are added, so that they keep their digits.
    """
    wide = x.astype(FLOAT64)
    parts = [_fraction(wide * piece) for piece in _PIECES]
    nearest = intrinsic("roundeven", (reduce(add, parts) + phase) * 2.0) * 0.5
    rest = reduce(add, parts, phase - nearest)
    sine = rest * polynomial(rest * rest, _SINE_SERIES)
    return where(equal(_fraction(nearest), 0.0), sine, -sine).astype(FLOAT32)


def sin(x: Register) -> Register:
    return where(equal(x, 0.0), x, _sine(x, 0.0))


def cos(x: Register) -> Register:
    return _sine(x, 0.25)


def tan(x: Register) -> Register:
    return sin(x) / cos(x)


def arctan(x: Register) -> Register:
    """The nearest of 0, pi / 4 and pi / 2, and a series for the rest of the angle, which is at most pi / 8."""
    size = abs(x)
    is_steep = size > sqrt(2) + 1
    is_flat = size < sqrt(2) - 1
    rise = where(is_flat, size, where(is_steep, -1.0, size - 1.0))
    run = where(is_flat, 1.0, where(is_steep, size, size + 1.0))
    nearest = where(is_flat, 0.0, where(is_steep, pi / 2, constant(pi / 4, FLOAT32)))
    slope = rise / run
    return with_sign_of(x, multiply_add(slope, polynomial(slope * slope, _ARCTAN_SERIES), nearest))


def arcsin(x: Register) -> Register:
    return arctan(x / intrinsic("sqrt", (1.0 - x) * (1.0 + x)))


def arccos(x: Register) -> Register:
    return arctan(intrinsic("sqrt", (1.0 - x) / (1.0 + x))) * 2.0


def _half_exp(x: Register) -> Register:
    """exp(x) / 2, which is finite for a little longer than exp(x)."""
    is_large = x > 80.0
    return exp(where(is_large, x - 80.0, x)) * where(is_large, constant(math.exp(80) / 2, x.dtype, x.lanes), 0.5)


def sinh(x: Register) -> Register:
    size = abs(x)
    grown = expm1(size)
    return with_sign_of(x, where(size > 80.0, _half_exp(size), (grown + grown / (grown + 1.0)) * 0.5))


def cosh(x: Register) -> Register:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _log1p_or_doubled(x: Register, excess: Register) -> Register:
    """log(1 + excess), where 1 + excess tends to 2 x, and would overflow before x does."""
    is_huge = x > _HUGE
    logarithm = log1p(where(is_huge, x, excess))
    return where(is_huge, logarithm + log(2), logarithm)


def arcsinh(x: Register) -> Register:
    size = abs(x)
    square = x * x
    return with_sign_of(x, _log1p_or_doubled(size, size + square / (1.0 + intrinsic("sqrt", square + 1.0))))


def arccosh(x: Register) -> Register:
    above = x - 1.0
    return _log1p_or_doubled(x, multiply_add(intrinsic("sqrt", above), intrinsic("sqrt", x + 1.0), above))


def arctanh(x: Register) -> Register:
    size = abs(x)
    return with_sign_of(x, log1p(size * 2.0 / (1.0 - size)) * 0.5)
