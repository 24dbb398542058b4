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


def _shifted(x: Array, shift: int) -> Array:
    """x / 2^shift, with ties away from 0."""
    sign = x >> (8 * x.dtype.itemsize - 1)
    return (x + sign + (1 << shift - 1)) >> shift


def _saturated(xp: ArrayModule, steps: Array, zero_point: int, least: int) -> Array:
    return xp.minimum(xp.maximum(steps + zero_point, least), _LARGEST_BYTE).astype(UINT8)


def _as_fraction(ratio: float) -> tuple[int, int]:
    """A float32 as an integer, and the power of two by which to divide it."""
    fraction, exponent = frexp(ratio)
    return int(fraction * 2**_SIGNIFICAND_BITS), _SIGNIFICAND_BITS - exponent


def scaled_once(xp: ArrayModule, sums: Array, ratio: float, zero_point: int, least: int) -> Array:
    """The byte that is nearest to sums * ratio + zero_point, and at least `least`."""
    multiplier, shift = _as_fraction(ratio)
    return _saturated(xp, _shifted(sums.astype(INT64) * multiplier, shift), zero_point, least)


def scaled_twice(xp: ArrayModule, sums: Array, ratio: float, zero_point: int, least: int) -> Array:
    """Likewise, but the product with the ratio's significand is rounded, with ties up, before its exponent applies."""
    multiplier, shift = _as_fraction(ratio)
    exponent = shift - _SIGNIFICAND_BITS
    if exponent < 0:
        return scaled_once(xp, sums, ratio, zero_point, least)
    if exponent in _NARROW_EXPONENTS and sums.dtype == INT32:
        return _scaled_twice_narrowly(xp, sums, ratio, zero_point, least)
    product = (sums.astype(INT64) * multiplier + (1 << _SIGNIFICAND_BITS - 1)) >> _SIGNIFICAND_BITS
    return _saturated(xp, _shifted(product, exponent) if exponent else product, zero_point, least)


def _scaled_twice_narrowly(xp: ArrayModule, sums: Array, ratio: float, zero_point: int, least: int) -> Array:
    """The same bytes without int64, which takes a fifth off the time of a net of small layers.

    The two roundings are one, of a number that is 2^-(exponent + 1) further from 0. Saturating comes first, so that
    number fits int32 with 23 bits after the point. The bits of the multiplier that reach below those multiply apart.
    """
    multiplier, shift = _as_fraction(ratio)
    low_bits = shift - _FRACTION_BITS
    high, low = divmod(multiplier, 1 << low_bits)
    sums = xp.maximum(sums, round((least - zero_point) / ratio))
    sums = xp.minimum(sums, round((_LARGEST_BYTE - zero_point) / ratio))
    middle = np.int32((zero_point + 0.5) * 2**_FRACTION_BITS)
    nudge = 1 << _FRACTION_BITS - low_bits
    offset = middle + nudge if least >= zero_point else xp.where(sums < 0, middle - nudge, middle + nudge)
    return ((sums * high + (sums * low >> low_bits) + offset) >> _FRACTION_BITS).astype(UINT8)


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
