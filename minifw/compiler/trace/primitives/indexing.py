"""Reading, adding and writing slices at positions that come from an array.

`indices` is a vector of int64 within the axis. Kernels stay inside their arrays whatever it holds.
"""

from math import prod
from typing import Literal

from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.tensor_types import UINT64, Array, ArrayModule, resized

Joining = Literal["add", "multiply", "maximum", "minimum"]


@Primitive
def take(xp: ArrayModule, x: Array, indices: Array, axis: int) -> Array:
    return x.take(indices, axis=axis)


@Primitive
def blend(xp: ArrayModule, x: Array, indices: Array, weights: Array, axis: int) -> Array:
    """The sum of what `take` gives for each row of indices, times that row of weights."""
    spread = resized((1,) * x.ndim, axis, -1)
    first, *others = (take(xp, x, indices[i], axis) * weights[i].reshape(spread) for i in range(len(indices)))
    return sum(others, first)


@Primitive
def add_at(xp: ArrayModule, slices: Array, indices: Array, axis: int, size: int) -> Array:
    """The adjoint of `take`: zeros with `size` along the axis, to which each slice is added at its index."""
    outer = prod(slices.shape[:axis])
    inner = prod(slices.shape[axis + 1 :])
    rows = xp.arange(outer).reshape(outer, 1, 1) * size + indices.reshape(1, len(indices), 1)
    is_integer = slices.dtype.kind in "iu"  # CuPy refuses most integer types. These sums wrap around in the same way
    terms = slices.reshape(slices.size).astype(UINT64 if is_integer else slices.dtype, copy=False)
    total = xp.zeros(outer * size * inner, terms.dtype)
    positions = rows * inner + xp.arange(inner)
    xp.add.at(total, positions.reshape(slices.size), terms)  # it is quick only on vectors
    return total.astype(slices.dtype, copy=False).reshape(resized(slices.shape, axis, size))


@Primitive
def put(xp: ArrayModule, table: Array, indices: Array, rows: Array, combiner: Joining | None) -> Array:
    """A matrix with each of the rows joined to the one at its index. Without a combiner, the last takes its place.

    CuPy's `ufunc.at` has few types. So rows with the same index are brought together, and joined in runs that double.
    """
    order = xp.argsort(indices, kind="stable")
    indices = indices[order]
    rows = rows[order]
    step = 1
    while combiner and (together := indices[step:] == indices[:-step]).any():
        rows[step:] = xp.where(together[:, None], getattr(xp, combiner)(rows[:-step], rows[step:]), rows[step:])
        step *= 2
    is_last = xp.concatenate([indices[1:] != indices[:-1], xp.ones(1, bool)])
    indices = indices[is_last]
    table = table.copy()
    table[indices] = getattr(xp, combiner)(table[indices], rows[is_last]) if combiner else rows[is_last]
    return table
