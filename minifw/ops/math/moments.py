"""Sums, means and variances that are as accurate on NumPy as on kernels.

Along any axis but the last, NumPy keeps one running sum, whose error in float32 grows with its length.
"""

import numpy as np

from minifw.tensor_types import FLOAT32, FLOAT64, Array, ArrayModule, Shape


def sum_over(x: Array, axes: Shape, keepdims: bool = False) -> Array:
    """On NumPy, float32 is added up in float64. Kernels and CuPy cut a sum into blocks, and need no wider type."""
    if isinstance(x, np.ndarray) and x.dtype == FLOAT32:
        return x.sum(axis=axes, dtype=FLOAT64, keepdims=keepdims).astype(FLOAT32)
    return x.sum(axis=axes, keepdims=keepdims)


def mean_over(x: Array, axes: Shape, keepdims: bool = False) -> Array:
    """Added up in float64, so that the mean of equal float32 numbers is exactly that number, and they centre to 0."""
    return x.mean(axis=axes, dtype=FLOAT64, keepdims=keepdims).astype(x.dtype)


def variance_over(x: Array, axes: Shape, keepdims: bool = False) -> Array:
    return x.var(axis=axes, dtype=FLOAT64, keepdims=keepdims).astype(x.dtype)


def euclidean_norm(xp: ArrayModule, x: Array, axes: Shape) -> Array:
    """In float64, in which no square of a float32 overflows or underflows. The axes stay."""
    wide = x.astype(FLOAT64)
    return xp.sqrt((wide * wide).sum(axis=axes, keepdims=True))
