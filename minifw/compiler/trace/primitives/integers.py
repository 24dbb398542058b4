"""Convolution of bytes, with exact sums. A product of matrices is one with a single tap."""

from minifw.compiler.trace.primitives.convolution import convolve
from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.compiler.trace.primitives.window import Window
from minifw.tensor_types import FLOAT64, INT8, INT32, UINT8, Array, ArrayModule, DType


def unsigned(x: Array) -> Array:
    """Signed bytes plus 128, and other integers as they are. Kernels read this, so whoever else does needs no copy."""
    return x.astype(UINT8) ^ 128 if x.dtype == INT8 else x


def unsigned_zero(xp: ArrayModule, x: Array, zero: Array) -> Array:
    """What stands for 0 in `unsigned(x)`, as int32. `zero` does so in x, or is None."""
    return unsigned(xp.zeros((), x.dtype) if zero is None else zero).astype(INT32)


def signed(x: Array) -> Array:
    """Unsigned bytes less 128."""
    return (x ^ 128).astype(INT8)


def centred(x: Array, zero: Array, dtype: DType) -> Array:
    """x - zero, which has the type of x or is None."""
    return x.astype(dtype) if zero is None else unsigned(x).astype(dtype) - unsigned(zero).astype(dtype)


@Primitive
def convolve_bytes(
    xp: ArrayModule, x: Array, w: Array, window: Window, group: int, x_zero: Array, w_zero: Array
) -> Array:
    """`convolve` of x - x_zero with w - w_zero, as int32. Each of x and w is int8 or uint8.

    `x_zero` has no axes, and `w_zero` as many as w, with a number for each filter or for all. Either may be None.
    """
    # float64 holds these sums exactly, and has fast matrix products on every device.
    return convolve(xp, centred(x, x_zero, FLOAT64), centred(w, w_zero, FLOAT64), window, group).astype(INT32)
