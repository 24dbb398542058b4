"""Reading and adding slices at positions that come from an array.

`indices` is a vector of int64 within the axis. Kernels stay inside their arrays whatever it holds.
"""

from math import prod

from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.tensor_types import Array, ArrayModule, resized


@Primitive
def take(xp: ArrayModule, x: Array, indices: Array, axis: int) -> Array:
    return x.take(indices, axis=axis)


@Primitive
def add_at(xp: ArrayModule, slices: Array, indices: Array, axis: int, size: int) -> Array:
    """The adjoint of `take`: zeros with `size` along the axis, to which each slice is added at its index."""
    outer = prod(slices.shape[:axis])
    inner = prod(slices.shape[axis + 1 :])
    rows = xp.arange(outer).reshape(outer, 1, 1) * size + indices.reshape(1, len(indices), 1)
    total = xp.zeros(outer * size * inner, slices.dtype)
    positions = rows * inner + xp.arange(inner)
    xp.add.at(total, positions.reshape(slices.size), slices.reshape(slices.size))  # it is quick only on vectors
    return total.reshape(resized(slices.shape, axis, size))
