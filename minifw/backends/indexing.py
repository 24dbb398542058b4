"""The indexing primitives as both back ends' kernels see them: on an (outer, axis, inner) array."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from minifw.compiler.ir.kernel import Kernel
from minifw.compiler.ir.layouts import memory_order
from minifw.compiler.trace.symbolic import Symbolic, call_kernel
from minifw.tensor_types import resized


class Sizes(NamedTuple):
    axis: int
    """The extent that the indices lie within."""
    indices: int
    inner: int
    """The elements of a slice."""


def indexed(
    make_kernel: Callable[[int, Sizes], Kernel],
    x: Symbolic,
    indices: Symbolic,
    axis: int,
    size: int = 0,
    weights: Symbolic | None = None,
) -> Symbolic:
    """`take`, with a size `add_at`, or with weights `blend`, in the layout that x has.

    `make_kernel` takes the outer size and the others.
    """
    order = memory_order(x.strides) if x.shape[axis] > 1 else range(x.ndim)
    x = x.transpose(order)
    axis = order.index(axis)
    sizes = Sizes(size or x.shape[axis], indices.shape[-1], prod(x.shape[axis + 1 :]))
    shape = resized(x.shape, axis, size or indices.shape[-1])
    inputs = [x, indices] if weights is None else [x, indices, weights]
    y = call_kernel(make_kernel(prod(x.shape[:axis]), sizes), inputs, shape, x.dtype)
    return y.transpose([order.index(i) for i in range(x.ndim)])
