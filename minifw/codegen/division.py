"""Quotients of integers and remainders of float32 in the kernel language, as NumPy gives them."""

from math import inf

from minifw.codegen.builder import builder
from minifw.codegen.maths import with_sign_of
from minifw.codegen.values import Register, equal, intrinsic, where
from minifw.tensor_types import FLOAT32, FLOAT64

_DIGIT_BITS = 28
"""A quotient of so many bits, and its product with a float32, are exact in float64."""
_DIGITS = 10
"""The largest float32 is 2**277 times the smallest."""


def _truncated_quotient(a: Register, b: Register) -> Register:
    instruction = "udiv" if a.dtype.kind == "u" else "sdiv"
    return Register(builder().pure(f"{instruction} {a}, {b.ref}"), a.dtype, a.lanes)


def floor_divide(a: Register, b: Register) -> Register:
    """The processor traps on a divisor of 0 and on the least integer over -1, so it never sees 0 or -1."""
    is_zero = equal(b, 0)
    if a.dtype.kind == "u":
        return where(is_zero, 0, _truncated_quotient(a, where(is_zero, 1, b)))
    only_negates = is_zero | equal(b, -1)
    divisor = where(only_negates, 1, b)
    quotient = _truncated_quotient(a, divisor)
    was_rounded_up = ~equal(quotient * divisor, a) & ((a ^ b) < 0)
    return where(only_negates, a * b, where(was_rounded_up, quotient - 1, quotient))


def fmod(a: Register, b: Register) -> Register:
    """Long division, which is exact however large the quotient is."""
    rest = a.astype(FLOAT64)
    for digit in reversed(range(_DIGITS)):
        unit = b.astype(FLOAT64) * 2.0 ** (digit * _DIGIT_BITS)
        rest = rest - intrinsic("trunc", rest / unit) * unit
    return where(equal(abs(b), inf) & (abs(a) < inf), a, with_sign_of(a, rest.astype(FLOAT32)))
