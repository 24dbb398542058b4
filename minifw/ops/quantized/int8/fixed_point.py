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
    """Likewise, but the product with the ratio's significand is rounded before its exponent is applied."""
    multiplier, shift = _as_fraction(ratio)
    if shift < _SIGNIFICAND_BITS:
        return scaled_once(xp, sums, ratio, zero_point, least)
    product = (sums.astype(INT64) * multiplier + (1 << _SIGNIFICAND_BITS - 1)) >> _SIGNIFICAND_BITS
    product = product.astype(INT32)
    steps = _shifted(product, shift - _SIGNIFICAND_BITS) if shift > _SIGNIFICAND_BITS else product
    return _saturated(xp, steps, zero_point, least)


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
