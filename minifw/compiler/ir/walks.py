"""Walks through flat memory, and the nests of loops that follow several of them at once."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

Dims = tuple[tuple[int, int], ...]
"""A walk, as (extent, stride) pairs, outermost first."""


class ReducedAxes(NamedTuple):
    """An array seen as three axes, of which the middle one is reduced."""

    outer: int
    extent: int
    inner: int

    @property
    def cuts(self) -> set[int]:
        return {self.inner, self.inner * self.extent}


def merged(dims: Iterable[tuple[int, int]]) -> Dims:
    """The same walk in the fewest dimensions."""
    result: list[tuple[int, int]] = []
    for extent, stride in dims:
        if result and result[-1][1] == extent * stride:
            result[-1] = (result[-1][0] * extent, stride)
        elif extent != 1:
            result.append((extent, stride))
    return tuple(result)


def in_order(size: int) -> Dims:
    """The walk through so many consecutive elements."""
    return ((size, 1),) if size != 1 else ()


def inverse(dims: Dims) -> Dims | None:
    """For a walk that visits each of the first elements once: the position at which it comes to each of them."""
    steps = [prod(extent for extent, _ in dims[i + 1 :]) for i in range(len(dims))]
    order = sorted(range(len(dims)), key=lambda i: -dims[i][1])
    if merged(dims[i] for i in order) != in_order(prod(extent for extent, _ in dims)):
        return None
    return merged((dims[i][0], steps[i]) for i in order)


def cuts_of(dims: Dims) -> set[int]:
    """The numbers of elements after which a walk turns a corner."""
    cuts = set()
    inner = 1
    for extent, _ in dims[:0:-1]:
        inner *= extent
        cuts.add(inner)
    return cuts


def can_nest(cuts: Iterable[int]) -> bool:
    """Whether one nest of loops can turn all of these corners."""
    return all(outer % inner == 0 for inner, outer in pairwise(sorted(cuts)))


def loop_extents(size: int, cuts: Iterable[int]) -> list[int]:
    """Of the loops over `size` positions that turn at these cuts, outermost first."""
    corners = sorted({*cuts, size} - {1})
    return [outer // inner for inner, outer in pairwise([1, *corners])][::-1]


def strides_along(dims: Dims, extents: Sequence[int]) -> list[int]:
    """The stride of each of the loops that subdivide `dims`."""
    strides = []
    rest = list(dims)
    left, stride = 1, 0  # what remains of the dimension that is being divided
    for extent in reversed(extents):
        if left == 1 and extent > 1:
            left, stride = rest.pop()
        strides.append(stride if extent > 1 else 0)
        left //= extent
        stride *= extent
    return strides[::-1]
