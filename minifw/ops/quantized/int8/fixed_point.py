"""Scaling exact sums to bytes in integers, with the roundings of Caffe2's kernels.

A byte that is off by one moves many in the next layer, so a deep net follows Caffe2 only if each layer has its bits.
"""

from collections.abc import Sequence
from functools import reduce
from math import frexp
from operator import add

import numpy as np

from minifw.refusals import require
from minifw.tensor_types import INT32, INT64, UINT8, Array, ArrayModule, Quantization, limits_of

_SIGNIFICAND_BITS = 24
"""Of a float32."""
_ADDEND_BITS = 22
"""Of the largest multiplier in a sum of tensors."""
_RATIOS = 2.0**-32, 2.0**16
"""The range of a step of the sums, in steps of the result."""
_LARGEST_BYTE = 255
_FRACTION_BITS = 23
"""What a byte leaves of an int32."""
_NARROW_EXPONENTS = range(1, 11)
"""For ratios below 2^-exponent. From 1 on, some sum gives each byte, and up to 10 no product exceeds int32."""


def step_ratio(*factors: float, over: float, terms: int = 1) -> float:
    """The product of the factors, over `over * terms`, with each operation rounded to float32."""
    with np.errstate(all="ignore"):
        ratio = float(np.prod(factors, dtype=np.float32) / (np.float32(over) * np.float32(terms)))
    low, high = _RATIOS
    scales = " * ".join(f"{factor:g}" for factor in factors)
    require(low <= ratio < high, f"the scale {scales} must be from 2^-32 to 2^16 times Y_scale={over:g}")
    return ratio


def _sign(x: Array) -> Array:
    """-1 where x is negative, and otherwise 0."""
    return x >> (8 * x.dtype.itemsize - 1)


def _shifted(x: Array, shift: int) -> Array:
    """x / 2^shift, with ties away from 0."""
    return (x + _sign(x) + (1 << shift - 1)) >> shift


def _saturated(xp: ArrayModule, steps: Array, zero_point: int, least: int) -> Array:
    return xp.minimum(xp.maximum(steps + zero_point, least), _LARGEST_BYTE).astype(UINT8)


def _as_fraction(ratio: float) -> tuple[int, int]:
    """A float32 as an integer, and the power of two by which to divide it."""
    fraction, exponent = frexp(ratio)
    return int(fraction * 2**_SIGNIFICAND_BITS), _SIGNIFICAND_BITS - exponent


def scaled(xp: ArrayModule, sums: Array, ratio: float, zero_point: int, least: int, twice: bool = False) -> Array:
    """The byte that is nearest to sums * ratio + zero_point, and at least `least`. Ties go away from the zero point.

    With `twice`, the product with the ratio's significand is first rounded by itself, with ties up.
    """
    multiplier, shift = _as_fraction(ratio)
    exponent = shift - _SIGNIFICAND_BITS
    if exponent in _NARROW_EXPONENTS and sums.dtype == INT32:
        return _scaled_narrowly(xp, sums, ratio, zero_point, least, twice)
    product = sums.astype(INT64) * multiplier
    if twice and exponent >= 0:
        product = (product + (1 << _SIGNIFICAND_BITS - 1)) >> _SIGNIFICAND_BITS
        shift = exponent
    return _saturated(xp, _shifted(product, shift) if shift else product, zero_point, least)


def _scaled_narrowly(xp: ArrayModule, sums: Array, ratio: float, zero_point: int, least: int, twice: bool) -> Array:
    """The same bytes without int64, which takes a fifth off the time of a net of small layers.

    Saturating comes first, so that the result fits int32 with 23 bits after the point. The bits of the multiplier that
    reach below those multiply apart. Two roundings are one, of a number that is 2^-(exponent + 1) further from 0.
    """
    multiplier, shift = _as_fraction(ratio)
    low_bits = shift - _FRACTION_BITS
    high, low = divmod(multiplier, 1 << low_bits)
    sums = xp.maximum(sums, round((least - zero_point) / ratio))
    sums = xp.minimum(sums, round((_LARGEST_BYTE - zero_point) / ratio))
    offset = np.int32((zero_point + 0.5) * 2**_FRACTION_BITS)
    lows = sums * low
    if twice:
        nudge = 1 << _FRACTION_BITS - low_bits
        offset = offset + nudge if least >= zero_point else xp.where(sums < 0, offset - nudge, offset + nudge)
    else:
        lows = lows + _sign(sums)
    return ((sums * high + (lows >> low_bits) + offset) >> _FRACTION_BITS).astype(UINT8)


def summed(xp: ArrayModule, xs: Sequence[Array], given: Sequence[Quantization], y: Quantization, least: int) -> Array:
    """The sum of tensors of bytes, each with its own quantization."""
    ratios = [step_ratio(x.scale, over=y.scale) for x in given]
    shift = _ADDEND_BITS - frexp(max(ratios))[1]
    multipliers = [round(ratio * 2**shift) for ratio in ratios]
    offset = sum(multiplier * x.zero_point for multiplier, x in zip(multipliers, given, strict=True))
    largest = sum(multipliers) * _LARGEST_BYTE + (1 << shift - 1)
    dtype = INT32 if largest <= limits_of(INT32)[1] else INT64
    total = reduce(add, (x.astype(dtype) * multiplier for x, multiplier in zip(xs, multipliers, strict=True)))
    return _saturated(xp, _shifted(total - offset, shift), y.zero_point, least)
