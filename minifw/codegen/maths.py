"""NumPy's elementwise functions in the kernel language.

LLVM would turn a vector exp or log into calls of the C library, so they are series here, for float32.
"""

import math
from collections.abc import Sequence
from math import factorial, inf, nan

from minifw.codegen.builder import builder
from minifw.codegen.values import (
    Register,
    as_register,
    at_least,
    at_most,
    equal,
    intrinsic,
    multiply_add,
    scaled,
    where,
)
from minifw.tensor_types import FLOAT32, FLOAT64, INT32, INT64

_LN2_HIGH = 0.693359375  # it has few bits, so its multiples are exact
_LN2_LOW = -2.1219444005469057e-4  # the rest of ln(2)
_ROUNDER = 1.5 * 2**23 + 254  # adding it leaves the nearest integer in the low bits, with twice an exponent's bias
# For |r| <= ln(2) / 2: exp(r) to 1e-7 by a minimax fit, and expm1(r) / r to 1e-8 through Chebyshev's points.
_EXP_SERIES = [1.0, 0.999999705, 0.499991461, 0.166676401, 0.0418983906, 0.00829022953]
_EXPM1_SERIES = [1.00000001, 0.500000001, 0.166665052, 0.0416664649, 0.00836915396, 0.00139336479]


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    total = multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = multiply_add(total, x, coefficient)
    return total


def _doublings(x: Register) -> tuple[Register, Register]:
    """n + `_ROUNDER`, and r, with x = n ln(2) + r."""
    shifted = multiply_add(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    return shifted, multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))


def exp(x: Register) -> Register:
    """2**n * exp(r)."""
    shifted, r = _doublings(as_register(at_most(at_least(x, -104.0), 89.0), lanes=x.lanes))
    power = polynomial(r, _EXP_SERIES)
    if builder().target.has_masks and x.lanes == builder().target.lanes(FLOAT32):
        return scaled(power, shifted - _ROUNDER)
    # The same bits, by two halves of n, so that the result may underflow gradually.
    bits = shifted.view(INT32)
    first = bits >> 1 << 23
    return power * first.view(FLOAT32) * ((bits << 23) - first).view(FLOAT32)


def _moderate_expm1(x: Register) -> Register:
    """2**n * expm1(r) + (2**n - 1), for |x| up to 80."""
    shifted, r = _doublings(x)
    power = (shifted.view(INT32) - 127 << 23).view(FLOAT32)
    return multiply_add(r * polynomial(r, _EXPM1_SERIES), power, power - 1.0)


def expm1(x: Register) -> Register:
    return where(abs(x) < 20.0, with_sign_of(x, _moderate_expm1(x)), exp(x) - 1.0)


def tanh(x: Register) -> Register:
    size = at_most(abs(x), 10.0)  # from where it rounds to 1
    grown = _moderate_expm1(size + size)
    return with_sign_of(x, grown / (grown + 2.0))


def _split(x: Register) -> tuple[Register, Register]:
    """n and m with x = 2**n * m, and m within a factor sqrt(2) of 1."""
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**24, x).view(INT32)
    n = (bits - 0x3F3504F3) >> 23  # the bits of sqrt(1/2)
    m = (bits - (n << 23)).view(FLOAT32)
    return where(subnormal, n - 24, n).astype(FLOAT32), m


def log(x: Register) -> Register:
    """n ln(2) + 2 atanh((m - 1) / (m + 1)), with n and m from `_split`."""
    whole, m = _split(x)
    s = (m - 1.0) / (m + 1.0)
    series = polynomial(s * s, [2 / k for k in range(1, 10, 2)])
    y = multiply_add(whole, _LN2_HIGH, multiply_add(s, series, whole * _LN2_LOW))
    positive = x > 0.0
    if_positive = where(x < inf, y, x)
    otherwise = where(equal(x, 0.0), y * 0.0 - inf, y + nan)
    return where(positive, if_positive, otherwise)


def log1p(x: Register) -> Register:
    """The quotient corrects for the rounding of 1 + x."""
    u = x + 1.0
    return where(equal(u, 1.0) | equal(u, inf), x, log(u) * (x / (u - 1.0)))


def _positive_power(x: Register, exponent: Register) -> Register:
    """The series of `log` and `exp`, but longer and in float64, so that a result that float32 can hold is exact."""
    whole, m = (part.astype(FLOAT64) for part in _split(x))
    s = (m - 1.0) / (m + 1.0)
    log2 = multiply_add(s, polynomial(s * s, [2 / k / math.log(2) for k in range(1, 16, 2)]), whole)
    log2 = where(equal(x, 0.0), -inf, where(x < inf, log2, x.astype(FLOAT64)))
    doublings = at_most(at_least(log2 * exponent.astype(FLOAT64), -160.0), 160.0)
    n = intrinsic("roundeven", doublings)
    rest = polynomial(doublings - n, [math.log(2) ** k / factorial(k) for k in range(11)])
    return (rest * ((n.astype(INT32) + 1023).astype(INT64) << 52).view(FLOAT64)).astype(FLOAT32)


def _is_whole(x: Register) -> Register:
    return equal(intrinsic("floor", x), x)


def _unsigned_power(x: Register, exponent: Register) -> Register:
    result = where(equal(exponent & 1, 0), 1, x)
    for bit in range(1, 8 * x.dtype.itemsize):
        x = x * x
        result = where(equal(exponent >> bit & 1, 0), result, result * x)
    return result


def power(x: Register, exponent: Register) -> Register:
    """With the special cases of C's `pow`."""
    if x.dtype.kind == "u":
        return _unsigned_power(x, exponent)
    size = where(equal(abs(x), 1.0) & (abs(exponent) <= inf), 1.0, _positive_power(abs(x), exponent))
    is_odd = _is_whole(exponent) & ~_is_whole(exponent * 0.5)
    is_complex = (x < 0.0) & (x > -inf) & ~_is_whole(exponent)
    y = where(is_complex, nan, where(is_odd, with_sign_of(x, size), size))
    return where(equal(exponent, 0.0) | equal(x, 1.0), 1.0, y)


def with_sign_of(x: Register, size: Register) -> Register:
    return intrinsic("copysign", size, x)


def isnan(x: Register) -> Register:
    return ~(x <= x)


def maximum(a: Register, b: Register) -> Register:
    return where(isnan(b), b, at_least(a, b))


def minimum(a: Register, b: Register) -> Register:
    return where(isnan(b), b, at_most(a, b))
