"""Sums and maxima over sliding windows, and their gradients. Arrays are channels-last, as in `convolution.py`.

Both are taken an axis at a time, which costs the sum of the kernel's sides in place of their product. The last axis
goes first, so that the first maximum of each partial result leads to the first in row-major order.
"""

from collections.abc import Callable, Iterator
from math import inf

from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.compiler.trace.primitives.window import Axis, Window, axis_overlaps, overlaps
from minifw.tensor_types import INT32, Array, ArrayModule, along, limits_of, resized


def _taps_along(dim: int, axis: Axis) -> Iterator[tuple[object, object]]:
    return ((along(dim, windows), along(dim, positions)) for _, windows, positions in axis_overlaps(axis))


def _by_axis(xp: ArrayModule, x: Array, window: Window, combine: Callable[..., Array], start: float) -> list[Array]:
    """x, and what it becomes as each axis is reduced."""
    partials = [x]
    for dim, axis in reversed(list(enumerate(window, 1))):
        y = xp.full_like(x, start, shape=resized(x.shape, dim, axis.outputs))
        for windows, positions in _taps_along(dim, axis):
            combine(y[windows], x[positions], out=y[windows])
        partials.append(y)
        x = y
    return partials


@Primitive
def window_sum(xp: ArrayModule, x: Array, window: Window) -> Array:
    return _by_axis(xp, x, window, xp.add, 0.0)[-1]


@Primitive
def window_sum_gradient(xp: ArrayModule, dy: Array, window: Window) -> Array:
    for dim, axis in enumerate(window, 1):
        dx = xp.zeros_like(dy, shape=resized(dy.shape, dim, axis.size))
        for windows, positions in _taps_along(dim, axis):
            dx[positions] += dy[windows]
        dy = dx
    return dy


@Primitive
def window_max(xp: ArrayModule, x: Array, window: Window) -> Array:
    """The largest element of each window, or NaN if it holds one. The padding takes no part."""
    return _by_axis(xp, x, window, xp.maximum, limits_of(x.dtype)[0])[-1]


@Primitive
def window_argmax(xp: ArrayModule, x: Array, window: Window) -> Array:
    """The number of the tap that holds each window's first maximum, as int32."""
    y = window_max(xp, x, window)
    winners = xp.zeros(y.shape, INT32)
    for tap, windows, positions in reversed(list(overlaps(window))):
        wins = (x[positions] == y[windows]) | xp.isnan(x[positions])
        winners[windows] = xp.where(wins, tap, winners[windows])
    return winners


@Primitive
def window_max_gradient(xp: ArrayModule, x: Array, dy: Array, window: Window) -> Array:
    """Each window's gradient goes to its first maximum."""
    partials = _by_axis(xp, x, window, xp.maximum, -inf)
    for dim, axis in enumerate(window, 1):
        y = partials[-dim]
        x = partials[-dim - 1]
        dx = xp.zeros_like(x)
        unclaimed = xp.ones_like(y, bool)
        for windows, positions in _taps_along(dim, axis):
            first = ((x[positions] == y[windows]) | xp.isnan(x[positions])) & unclaimed[windows]
            dx[positions] += xp.where(first, dy[windows], 0)
            unclaimed[windows] ^= first
        dy = dx
    return dy
