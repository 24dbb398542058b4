"""Finding the tiles that Winograd's method would get wrong, so that they can be computed directly.

The method spreads each pixel over all of a tile's products, and relies on cancellation in the outputs that do not read
it. NaN and infinity do not cancel, and a number cancels only up to its own rounding. So a tile is marked if it is not
finite, or if one of its pixels dwarfs another. A pixel's *energy* is the sum over its channels of x^2 times the
channel's *gain*: the sum of its shares of each filter's squared weights. That makes channels of different units
comparable, and gives a quiet filter as much say as a loud one.

A gain of NaN marks every tile. It stands for a filter of whole numbers, whose exact results the method would round.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import inf, nan, prod
from typing import NamedTuple

import numpy as np

from minifw import tuning
from minifw.backends.cpu.conv.winograd.transforms import Grid, Winograd
from minifw.backends.cpu.nesting import nested_launches
from minifw.backends.problem import Problem
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, as_long_as, grid, loop, pieces, unravel, vectors
from minifw.codegen.kernel import Address, Launch, kernel
from minifw.codegen.memory import Pointer
from minifw.codegen.values import (
    Int,
    Register,
    Size,
    any_lane,
    at_least,
    at_most,
    constant,
    equal,
    fold_lanes,
    intrinsic,
    multiply_add,
    sums_of_lanes,
    where,
)
from minifw.compiler.ir.expressions import Input
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.ir.layouts import Layout
from minifw.compiler.ir.sink import Sink
from minifw.compiler.trace.primitives.window import Axis, Window
from minifw.compiler.trace.symbolic import Symbolic, call_kernel
from minifw.compiler.trace.tape import Lowering, Tape

TOLERANCE = 1e-3  # of an output that is made of a tile's smallest pixels
TRANSFORM_ROUNDINGS = 8  # the worst error of a product's factors, in units of float32's precision
SUM_ROUNDINGS = 3  # and of its running sum, for the square root of each term
HEADROOM = 2.0**40  # by which the transforms and the weights may enlarge a gradient before it overflows
LEAST_GAIN = 2.0**-100  # with which a pixel that would overflow the transform still overflows its energy


@cache
def widest_range(f: Winograd, depth: int, groups: int) -> float:
    """The ratio of two pixels' energies up to which the larger disturbs an output by less than the tolerance.

    Along one axis, rounding the product at point k adds A[k, o] * G[k] * Bt[k, p] of pixel p to output o. An output
    sees only its group's share of a small pixel's energy, and all of a large one's may lie in that group.
    """
    a, g, bt = map(np.square, (f.output_matrix, f.filter_matrix, f.input_matrix))
    spread = ((a * g.mean(axis=1, keepdims=True)).T @ bt).max()
    error = (TRANSFORM_ROUNDINGS + SUM_ROUNDINGS * depth**0.5) * 2.0**-24
    return float(TOLERANCE / (error * spread)) ** 2 / groups


class Weights(NamedTuple):
    """Where a filter's elements lie, in whatever layout it has. A column is one channel of the result."""

    start: Size
    group: Size
    column: Size
    row_tap: Size
    column_tap: Size
    channel: Size

    @classmethod
    def of(cls, p: Problem, w: Symbolic) -> "Weights":
        w = w.reshape(p.groups, p.filters, *w.shape[1:])
        w = w.transpose(0, 4, 2, 3, 1)[:, :, ::-1, ::-1] if p.backward else w
        return cls(w.offset, *w.strides)

    def offset(self, *coordinates: Int) -> Int:
        return sum((i * stride for i, stride in zip(coordinates, self[1:], strict=False)), self.start)  # type: ignore[no-any-return]


def as_it_lies(w: Symbolic) -> Symbolic:
    """The memory behind a view, which a kernel can take without a copy."""
    return Symbolic(w.tape, w.expr, (w.expr.size,))


@kernel
def _find_whole(*, w: Pointer, weights: Weights, shape: Sequence[Int], to: Pointer, size: Int) -> None:
    """It leaves a column at the first fraction, so a trained filter costs a load for each."""
    found = Variable(constant(1, w.dtype))
    for group, column in grid(shape[:2]):
        position = Variable(0)
        largest = Variable(constant(0, w.dtype))
        fraction = Variable(constant(0, w.dtype))
        with as_long_as(lambda: (position.value < prod(shape[2:])) & equal(fraction.value, 0.0)):  # noqa: B023
            weight = (w + weights.offset(group, column, *unravel(position.value, shape[2:]))).load()
            fraction.value = weight - intrinsic("floor", weight)
            largest.value = at_least(largest.value, abs(weight))
            position.value += 1
        found.value = where(equal(fraction.value, 0.0) & (largest.value > 0.0), nan, found.value)
    for i in loop(size):
        (to + i).store(found.value)


@dataclass(frozen=True)
class WholeFilters(Kernel):
    """A gain for each channel: NaN if all the weights of some column are whole numbers, and not all 0. Otherwise 1."""

    weights: Weights
    shape: tuple[int, ...]

    @property
    def summary(self) -> Summary:
        return Summary("WINOGRAD", "guard")

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        launch = _find_whole(w=inputs[0], weights=self.weights, shape=self.shape, to=sink.target, size=sink.size)
        yield launch.over(1, tuning.WHOLE_SEARCH_CYCLES * prod(self.shape[:2]))


@dataclass(frozen=True)
class SteadyGains(Kernel):
    """`gains` of a weight. They do not depend on the images, so they are traced only when they must be computed."""

    p: Problem
    layout: Layout
    offset: int
    size: int
    """Of the memory that the filter lies in."""

    @property
    def summary(self) -> Summary:
        return Summary("WINOGRAD", "guard")

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        memory = Input(self.size, self.p.dtype)
        w = Symbolic(Tape(Lowering(supports=lambda _: True, rules={})), memory, *self.layout, self.offset)
        result = _traced_gains(self.p, w).dense().expr
        for launch, _ in nested_launches([memory], [result], [*inputs, sink.target], sink):
            yield launch


def gains(p: Problem, w: Symbolic) -> Symbolic:
    if not p.steady:
        return _traced_gains(p, w)
    one_window = p._replace(batch=1, window=Window(Axis(taps, 1, taps) for taps in p.window.kernel))
    kernel = SteadyGains(one_window, w.layout, w.offset, w.expr.size)
    return call_kernel(kernel, [as_it_lies(w)], (p.groups * p.sides[0],), w.dtype)


def _traced_gains(p: Problem, w: Symbolic) -> Symbolic:
    """For each channel that is read. They are equal in a gradient, in which only overflow matters.

    They are also equal where reading the filter costs too much. That is so in the deep layers of a net that is being
    trained, whose channels have no units of their own.
    """
    reads, writes = p.sides
    search = WholeFilters(Weights.of(p, w), (p.groups, writes, *p.window.kernel, reads))
    equal_gains = call_kernel(search, [as_it_lies(w)], (p.groups * reads,), w.dtype)
    if not (p.steady or w.size <= tuning.GUARDED_FILTER or p.pixels >= tuning.GUARDED_PIXELS):
        return equal_gains
    w = w.dense().reshape(p.groups, p.filters, p.window.taps, p.channels)
    squares = w * w
    if p.is_gradient:  # the forward pass has these sums
        return equal_gains + 0 * squares.sum((2, 3)).max()
    summed, columns = ((1, 2), (2, 3)) if p.backward else ((2, 3), (1, 2))
    shares = squares / (squares.sum(summed, keepdims=True) + LEAST_GAIN)
    return equal_gains * (shares.sum(columns).reshape(-1) + LEAST_GAIN)


class Area(NamedTuple):
    top: Size
    left: Size
    rows: Size
    columns: Size


def area_under(f: Winograd, over_x: Grid, tiles: Sequence[Int]) -> Area:
    """The pixels of a range of tiles, and some more."""
    first, last = (over_x.box(number, f.outputs, f.points) for number in (tiles[0], tiles[1] - 1))
    in_one_row = equal(tiles[0] // over_x.columns, (tiles[1] - 1) // over_x.columns)
    left = where(in_one_row, first.left, 0)
    right = where(in_one_row, last.right, over_x.width)
    return Area(first.rows[0], left, last.rows[-1] + 1 - first.rows[0], right - left)


def _energies(pixels: Sequence[Pointer], channels: int, gain: Pointer, finite_only: bool) -> Register:
    """With infinity for NaN. If `finite_only`, they say no more than that, and tiny gradients are not squared."""
    lanes = len(pixels)
    totals = [Variable(constant(0, gain.dtype, lanes)) for _ in pixels]
    for c, count in pieces(channels, lanes):
        factor = (gain + c).load(lanes, count)
        for pixel, total in zip(pixels, totals, strict=True):
            x = (pixel + c).load(lanes, count)
            total.value = multiply_add(x, factor * (HEADROOM if finite_only else x), total.value)
    energies = abs(sums_of_lanes([total.value for total in totals]))
    return where(energies < inf, energies, inf)


@kernel
def _measure(channels: int, finite_only: bool, *, x: Pointer, gain: Pointer, count: Int, to: Pointer) -> None:
    """The energies of consecutive pixels."""
    lanes = builder().target.lanes(x.dtype)
    for start, used in vectors(count, 0, lanes):
        pixels = [x + start * channels + at_most(i, used - 1) * channels for i in range(lanes)]
        (to + start).store(_energies(pixels, channels, gain, finite_only), used)


def _stretches(over_x: Grid, tiles: Sequence[Int]) -> Iterator[tuple[Int, Int]]:
    """A range of tiles, or if it is short each row's part of it. The area under both parts would be mostly waste."""
    start = Variable(tiles[0])
    with as_long_as(lambda: start.value < tiles[1]):
        first = start.value
        end_of_row = (first // over_x.columns + 1) * over_x.columns
        start.value = stop = where(tiles[1] - tiles[0] < 2 * over_x.columns, at_most(end_of_row, tiles[1]), tiles[1])
        yield first, stop


@kernel
def mark_tiles(
    f: Winograd,
    channels: int,
    limit: float | None,
    *,
    x: Pointer,
    gain: Pointer,
    over_x: Grid,
    tiles: Sequence[Int],
    energies: Pointer,
    marks: Pointer,
) -> None:
    """Mark those of a range of tiles that are not finite, or in which the ratio of two energies exceeds the limit."""
    lanes = builder().target.lanes(x.dtype)
    width = over_x.width
    for first, stop in _stretches(over_x, tiles):
        area = area_under(f, over_x, (first, stop))
        is_one_run = equal(area.columns, width)
        for row in loop(where(is_one_run, 1, area.rows)):
            start = (area.top + row) * width + area.left
            count = where(is_one_run, area.rows * width, area.columns)
            pixels = x + start * channels
            to = energies + row * width
            _measure(channels, not limit, x=pixels, gain=gain, count=count, to=to).call()
        for number in loop(stop, first):
            box = over_x.box(number, f.outputs, f.points)
            least, most = (Variable(constant(start, x.dtype, lanes)) for start in (inf, 0))
            for column in loop(box.right, box.left, lanes):
                for row in box.rows:
                    at = energies + (row - area.top) * width + (column - area.left)
                    least.value = at_most(least.value, at.load(lanes, box.right - column, other=inf))
                    most.value = at_least(most.value, at.load(lanes, box.right - column))
            largest = float(np.finfo(x.dtype).max)
            bound = at_most(fold_lanes(at_most, least.value) * limit, largest) if limit else largest
            (marks + (number - tiles[0])).store(any_lane(most.value > bound))
