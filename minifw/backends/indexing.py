"""The indexing primitives as both back ends' kernels see them: on an (outer, axis, inner) array."""

from collections.abc import Callable
from math import prod

from minifw.ops.types import resized
from minifw.planner.layouts import memory_order
from minifw.planner.symbolic import Symbolic

Sizes = tuple[int, int, int]
"""Of the indexed axis, of the indices, and of a slice."""


def indexed(
    kernel: Callable[[int, Sizes], object], x: Symbolic, indices: Symbolic, axis: int, size: int = 0
) -> Symbolic:
    """`take`, or with a size `add_at`, in the layout that x has. `kernel` takes the outer size and the others."""
    order = memory_order(x.strides) if x.shape[axis] > 1 else range(x.ndim)
    x, axis = x.transpose(order), order.index(axis)
    made = kernel(prod(x.shape[:axis]), (size or x.shape[axis], len(indices), prod(x.shape[axis + 1 :])))
    y = x.xp.kernel(made, [x, indices], resized(x.shape, axis, size or len(indices)), x.dtype)
    return y.transpose([order.index(i) for i in range(x.ndim)])
