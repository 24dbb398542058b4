"""Arithmetic on shapes and strides. Nets repeat the same few, so the results are remembered."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from math import inf, prod
from operator import mul
from typing import NamedTuple

import numpy as np

from minifw import tuning
from minifw.compiler.ir.walks import Dims, can_nest, cuts_of, in_order, loop_extents, merged, strides_along
from minifw.tensor_types import Shape

Layout = tuple[Shape, Shape]
"""A shape and its strides, in elements. An axis of one element has the stride 0."""

Order = tuple[int, ...] | range
"""Axes from the outermost in memory to the innermost."""

remembered = lru_cache(maxsize=tuning.REMEMBERED_DETAILS)


@remembered
def dense_strides(shape: Shape, order: Order | None = None) -> Shape:
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        if shape[axis] != 1:
            strides[axis] = step
            step = step * shape[axis]
    return tuple(strides)


@remembered
def walk(shape: Shape, strides: Shape, order: Order) -> Dims:
    return merged((shape[axis], strides[axis]) for axis in order)


def suits_vectors(dims: Dims) -> bool:
    """Whether a vector loop can follow a walk: its innermost stride is 0 or 1."""
    return not dims or dims[-1][1] in (0, 1)


@remembered
def memory_order(strides: Shape) -> Order:
    """Broadcast axes come first."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]) or -inf))


def leading_order(layouts: Sequence[Layout]) -> Order:
    """The layout of a result: that of an operand that is not broadcast. A private layout wins over row-major."""
    for shape, strides in layouts:
        steps = [abs(stride) for extent, stride in zip(shape, strides, strict=True) if extent != 1]
        if all(steps) and steps != sorted(steps, reverse=True):
            return memory_order(strides)
    return range(len(layouts[0][0]))


class Joint(NamedTuple):
    """Operands that are broadcast against each other."""

    shape: Shape
    core: Shape
    """The shape without the axes along which they all repeat, which is all that needs computing."""
    strides: tuple[Shape, ...]
    order: Order
    walks: tuple[Dims, ...]
    """Through each operand, over the core in that order."""
    result_strides: Shape


@remembered
def joint(*layouts: Layout) -> Joint:
    shapes = {shape for shape, _ in layouts if shape}
    shape = np.broadcast_shapes(*shapes) if len(shapes) != 1 else shapes.pop()
    strides = tuple([(0,) * (len(shape) - len(steps)) + steps for _, steps in layouts])
    core = tuple([n if any(steps) or n == 0 else 1 for n, *steps in zip(shape, *strides, strict=True)])
    order = leading_order([(core, steps) for steps in strides])
    walks = tuple([walk(core, steps, order) for steps in strides])
    return Joint(shape, core, strides, order, walks, dense_strides(core, order))


@remembered
def regrouped(dims: Dims, shape: Shape) -> tuple[Dims, ...] | None:
    """A walk as one along each axis of a new shape, or None if their corners do not nest."""
    cuts = {*cuts_of(dims), *(prod(shape[axis:]) for axis in range(len(shape)))}
    if not can_nest(cuts):
        return None
    extents = loop_extents(prod(shape), cuts)
    loops = list(zip(extents, strides_along(dims, extents), strict=True))
    axes = []
    for extent in shape:
        count = [*accumulate((n for n, _ in loops), mul, initial=1)].index(extent)
        axes.append(tuple(loops[:count]))
        del loops[:count]
    return tuple(axes)


@remembered
def composed(outer: Dims, inner: Dims) -> Dims | None:
    """The walk through an array that `outer` makes through a copy of it, which was made along `inner`.

    None unless `outer` visits each element of the copy once, and their corners nest.
    """
    order = sorted(outer, key=lambda dim: -dim[1])
    is_whole = merged(order) == in_order(prod(extent for extent, _ in inner))
    axes = regrouped(inner, tuple(extent for extent, _ in order)) if is_whole else None
    return None if axes is None else merged(dim for each in outer for dim in axes[order.index(each)])


def order_of_copy(axes: Sequence[Dims]) -> Order:
    """Row-major, but that the axis which has the source's neighbouring elements stays innermost."""
    steps = [min((abs(stride) for _, stride in dims if stride), default=inf) for dims in axes]
    innermost = min(reversed(range(len(axes))), key=steps.__getitem__)
    return (*(axis for axis in range(len(axes)) if axis != innermost), innermost)


def order_for_reshape(old: Shape, strides: Shape, new: Shape) -> Order:
    """The order nearest to the present one in which the axes that a reshape merges lie together."""
    corners = {prod(new[axis:]) for axis in range(len(new))}
    rank = memory_order(strides).index
    groups: list[list[int]] = []
    for axis in range(len(old)):
        if prod(old[axis:]) in corners or not groups:
            groups.append([])
        groups[-1].append(axis)
    return tuple(axis for group in sorted(groups, key=lambda group: max(map(rank, group))) for axis in group)
