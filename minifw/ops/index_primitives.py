"""Reading and adding slices at positions that come from an array. Back ends have kernels for both.

`indices` is a vector of int64 within the axis. Kernels stay inside their arrays whatever it holds.
"""

from math import prod

from minifw.ops.context import Array, ArrayModule, primitive
from minifw.ops.types import resized


@primitive
def take(xp: ArrayModule, x: Array, indices: Array, axis: int) -> Array:
    return x.take(indices, axis=axis)


@primitive
def add_at(xp: ArrayModule, slices: Array, indices: Array, axis: int, size: int) -> Array:
    """The adjoint of `take`: zeros with `size` along the axis, to which each slice is added at its index."""
    outer, inner = prod(slices.shape[:axis]), prod(slices.shape[axis + 1 :])
    rows = xp.arange(outer).reshape(outer, 1, 1) * size + indices.reshape(1, len(indices), 1)
    total = xp.zeros(outer * size * inner, slices.dtype)
    xp.add.at(
        total, (rows * inner + xp.arange(inner)).reshape(slices.size), slices.reshape(slices.size)
    )  # quick on vectors
    return total.reshape(resized(slices.shape, axis, size))
