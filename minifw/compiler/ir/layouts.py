"""Arithmetic on shapes and strides. Nets repeat the same few, so the results are remembered."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf, prod
from typing import NamedTuple

import numpy as np

from minifw import tuning
from minifw.compiler.ir.walks import Dims, merged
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
def reshaped(dims: Dims, shape: Shape) -> Shape | None:
    """The strides that give a walk a new shape, or None if that takes a copy."""
    strides = []
    runs = list(dims)
    left = 1
    stride = 0
    for extent in reversed(shape):
        if left == 1 and extent > 1:
            left, stride = runs.pop()
        if left % extent:
            return None
        strides.append(stride if extent > 1 else 0)
        left = left // extent
        stride = stride * extent
    return tuple(strides[::-1])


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
