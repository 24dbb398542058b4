"""Kernels that pool the bins of regions, and their gradient. A bin's channels are summed in the result."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf, prod
from typing import NamedTuple, Self

from minifw import tuning
from minifw.backends.cpu.memory import LINE
from minifw.backends.cpu.tasks import Cut, task_count
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, loop, unravel, vectors, when
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.maths import isnan, maximum
from minifw.codegen.memory import Pointer
from minifw.codegen.values import (
    Int,
    Register,
    as_register,
    at_least,
    at_most,
    constant,
    equal,
    multiply_add,
    where,
    within,
)
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.ir.sink import Sink
from minifw.compiler.trace.primitives.regions import MAX_SAMPLES
from minifw.compiler.trace.symbolic import Symbolic, call_kernel
from minifw.tensor_types import INT64, Shape

Taps = list[tuple[Int, Register]]
"""Pixels with their weights."""


def _sample_count(grid: Pointer) -> Register:
    count = (grid + 2).load()
    return where((count > 0) & (count <= MAX_SAMPLES), count, 0).astype(INT64)


def _sample(grid: Pointer, number: Int, size: Int, i: Int) -> tuple[Register, Taps]:
    """Along one axis, one sample of a bin: whether it is not outside the image, and its two pixels."""
    start, step, count = ((grid + k).load() for k in range(3))
    extent = as_register(size).astype(grid.dtype)
    origin = start + as_register(number).astype(grid.dtype) * step
    p = origin + (as_register(i).astype(grid.dtype) + 0.5) * step / count
    is_inside = (p >= -1) & (p <= extent)
    p = where(is_inside, at_most(at_least(p, 0), extent - 1), 0)
    below = at_most(p.astype(INT64), size - 1)
    fraction = p - below.astype(grid.dtype)
    return is_inside, [(below, 1 - fraction), (at_most(below + 1, size - 1), fraction)]


def _samples(grid: Pointer, number: Int, size: Int) -> Iterator[Taps]:
    """Along one axis, the samples of a bin that are not outside the image."""
    for i in loop(_sample_count(grid)):
        is_inside, taps = _sample(grid, number, size, i)
        with when(is_inside):
            yield taps


class _Bin(NamedTuple):
    image: Int
    """Its first element, in the batch."""
    grid: Pointer
    row: Int
    column: Int
    shape: Sequence[Int]

    @classmethod
    def numbered(cls, number: Int, images: Pointer, grids: Pointer, shape: Sequence[Int], bins: Sequence[Int]) -> Self:
        region, row, column = unravel(number, [0, *bins])
        return cls(_image_start(images + region, shape), grids + region * 6, row, column, shape)

    @property
    def vertical(self) -> tuple[Pointer, Int, Int]:
        return self.grid, self.row, self.shape[1]

    @property
    def horizontal(self) -> tuple[Pointer, Int, Int]:
        return self.grid + 3, self.column, self.shape[2]

    def sample_count(self) -> Register:
        return as_register(at_least(_sample_count(self.grid) * _sample_count(self.grid + 3), 1))

    def samples(self) -> Iterator[Taps]:
        """Those that are not outside the image."""
        for rows in _samples(*self.vertical):
            for columns in _samples(*self.horizontal):
                yield [(i * self.shape[2] + j, u * v) for i, u in rows for j, v in columns]


def _image_start(image: Pointer, shape: Sequence[Int]) -> Int:
    batch, height, width, channels = shape
    number = image.load()
    return where(within(number, batch), number, 0) * height * width * channels


def _join(largest: bool, x: Pointer, taps: Taps, out: Pointer, channels: Int) -> None:
    lanes = builder().target.lanes(x.dtype)
    for c, n in vectors(channels, 0, lanes):
        total = (out + c).load(lanes, n)
        for pixel, weight in taps:
            value = (x + pixel * channels + c).load(lanes, n)
            total = maximum(total, value * weight) if largest else multiply_add(value, weight, total)
        (out + c).store(total, n)


@kernel
def _pool_regions(
    largest: bool, *, inputs: Sequence[Pointer], to: Pointer, shape: Sequence[Int], bins: Sequence[Int], cut: Cut
) -> None:
    x, images, grids = inputs
    channels = shape[-1]
    lanes = builder().target.lanes(x.dtype)
    first, stop = cut.range(task_index())
    for number in loop(stop, first):
        found = _Bin.numbered(number, images, grids, shape, bins)
        out = to + number * channels
        for c, n in vectors(channels, 0, lanes):
            (out + c).store(constant(-inf if largest else 0, x.dtype, lanes), n)
        inside = Variable(0)
        for taps in found.samples():
            _join(largest, x + found.image, taps, out, channels)
            inside.value += 1
        samples = found.sample_count()
        floor = where(inside.value < samples, constant(0, x.dtype), -inf)  # a sample that is outside counts as 0
        for c, n in vectors(channels, 0, lanes):
            total = (out + c).load(lanes, n)
            (out + c).store(at_least(total, floor) if largest else total / samples.astype(x.dtype), n)


def _outdoes(value: Register, best: Register) -> Register:
    """As in NumPy's argmax, where the first NaN wins."""
    return ~(value <= best) & ~isnan(best)


class _Winner(NamedTuple):
    value: Register
    pixel: Register
    """Along one axis, or -1 for a sample outside the image."""
    weight: Register


def _largest_tap(grid: Pointer, number: Int, size: Int, read: Callable[[Int], Register]) -> _Winner:
    """Along one axis of a bin, the first largest of the weighted pixels, in the definition's order."""
    best = Variable(constant(-inf, grid.dtype)), Variable(-1), Variable(constant(0, grid.dtype))
    for side in range(2):
        for i in loop(_sample_count(grid)):
            is_inside, taps = _sample(grid, number, size, i)
            pixel, weight = taps[side]
            tap = _Winner(where(is_inside, read(pixel) * weight, 0), where(is_inside, pixel, -1), weight)
            with when(_outdoes(tap.value, best[0].value) | (equal(i, 0) & (side == 0))):
                for variable, value in zip(best, tap, strict=True):
                    variable.value = value
    return _Winner(*(variable.value for variable in best))


def _route(found: _Bin, x: Pointer, dy: Register, dx: Pointer) -> None:
    """For one channel, to the pixel that gave the bin's maximum."""
    _, _, width, channels = found.shape

    def down(column: Int) -> _Winner:
        return _largest_tap(*found.vertical, lambda row: (x + (row * width + column) * channels).load())

    across = _largest_tap(*found.horizontal, lambda column: down(column).value)
    with when(across.pixel >= 0):
        winner = down(across.pixel)
        with when(winner.pixel >= 0):
            at = dx + (winner.pixel * width + across.pixel) * channels
            at.store(at.load() + dy * across.weight * winner.weight)


@kernel
def _spread_regions(
    largest: bool, *, inputs: Sequence[Pointer], to: Pointer, shape: Sequence[Int], pooled: Sequence[Int], cut: Cut
) -> None:
    """A task owns some channels and goes through all the bins, so the order of each sum is fixed."""
    dy, x, images, grids = inputs
    batch, height, width, channels = shape
    regions, rows, columns = pooled
    lanes = builder().target.lanes(x.dtype)
    first, stop = cut.range(task_index())
    for pixel in loop(batch * height * width):
        for c, n in vectors(stop, first, lanes):
            (to + pixel * channels + c).store(constant(0, x.dtype, lanes), n)
    for number in loop(regions * rows * columns):
        found = _Bin.numbered(number, images, grids, shape, (rows, columns))
        given = dy + number * channels
        if largest:
            for c in loop(stop, first):
                _route(found, x + found.image + c, (given + c).load(), to + found.image + c)
            continue
        samples = found.sample_count().astype(x.dtype)
        for taps in found.samples():
            for pixel, weight in taps:
                out = to + found.image + pixel * channels
                share = weight / samples
                for c, n in vectors(stop, first, lanes):
                    (out + c).store(multiply_add((given + c).load(lanes, n), share, (out + c).load(lanes, n)), n)


def _span(ends: Pointer, size: Int) -> Iterator[Int]:
    return loop(at_most((ends + 1).load(), size), at_least(ends.load(), 0))


@kernel
def _find_largest(
    *, inputs: Sequence[Pointer], to: Pointer, shape: Sequence[Int], bins: Sequence[Int], cut: Cut
) -> None:
    x, images, rows, columns = inputs
    _, height, width, channels = shape
    lanes = builder().target.lanes(x.dtype)
    first, stop = cut.range(task_index())
    for number in loop(stop, first):
        region, row, column = unravel(number, [0, *bins])
        image = x + _image_start(images + region, shape)
        for c, n in vectors(channels, 0, lanes):
            best = Variable(constant(0, x.dtype, lanes))
            winner = Variable(constant(-1, INT64, lanes))
            for i in _span(rows + (region * bins[0] + row) * 2, height):
                for j in _span(columns + (region * bins[1] + column) * 2, width):
                    value = (image + (i * width + j) * channels + c).load(lanes, n)
                    wins = _outdoes(value, best.value) | (winner.value < 0)
                    best.value = where(wins, value, best.value)
                    winner.value = where(wins, i * width + j, winner.value)
            (to + number * channels + c).store(winner.value, n)


@dataclass(frozen=True)
class _OverBins(Kernel):
    shape: Shape
    regions: int
    bins: Shape

    @property
    def summary(self) -> Summary:
        return Summary("WINDOW", "regions", self.regions * prod(self.bins) * self.shape[-1], "channels-last")

    @property
    def cycles(self) -> float:
        return self.summary.work * tuning.REGION_ELEMENT_CYCLES

    def _by_bins(self, body: Callable[..., Launch], inputs: Sequence[Address], sink: Sink) -> Launch:
        cut = Cut.into(self.regions * prod(self.bins), task_count(self.cycles))
        launch = body(inputs=inputs, to=sink.target, shape=self.shape, bins=self.bins, cut=cut)
        return launch.over(cut.parts, self.cycles)


@dataclass(frozen=True)
class LargestInBins(_OverBins):
    @classmethod
    def lower(cls, x: Symbolic, images: Symbolic, rows: Symbolic, columns: Symbolic) -> Symbolic:
        bins = rows.shape[1], columns.shape[1]
        shape = (len(images), *bins, x.shape[-1])
        return call_kernel(cls(x.shape, len(images), bins), [x, images, rows, columns], shape, INT64)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        yield self._by_bins(_find_largest, inputs, sink)


@dataclass(frozen=True)
class SpreadRegions(_OverBins):
    largest: bool

    @classmethod
    def lower(cls, dy: Symbolic, x: Symbolic, images: Symbolic, grids: Symbolic, largest: bool) -> Symbolic:
        return call_kernel(cls(x.shape, len(images), dy.shape[1:3], largest), [dy, x, images, grids], x.shape, x.dtype)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        cut = Cut.into(self.shape[-1], task_count(self.cycles, per_thread=1), LINE // inputs[0].dtype.itemsize)
        pooled = (self.regions, *self.bins)
        launch = _spread_regions(self.largest, inputs=inputs, to=sink.target, shape=self.shape, pooled=pooled, cut=cut)
        yield launch.over(cut.parts, self.cycles)


@dataclass(frozen=True)
class PoolRegions(_OverBins):
    largest: bool

    @classmethod
    def lower(cls, x: Symbolic, images: Symbolic, grids: Symbolic, bins: Shape, largest: bool) -> Symbolic:
        shape = (len(images), *bins, x.shape[-1])
        return call_kernel(cls(x.shape, len(images), bins, largest), [x, images, grids], shape, x.dtype)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        yield self._by_bins(partial(_pool_regions, self.largest), inputs, sink)
