"""The kernel that pools bilinear samples in the bins of regions. A bin's channels are summed in the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf, prod

from minifw import tuning
from minifw.backends.cpu.tasks import Cut, task_count
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, loop, unravel, vectors, when
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.maths import maximum
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, Register, as_register, at_least, at_most, constant, multiply_add, where, within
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


def _samples(grid: Pointer, number: Int, size: Int) -> Iterator[Taps]:
    """Along one axis, the samples of a bin that are not outside the image."""
    start, step, count = ((grid + i).load() for i in range(3))
    extent = as_register(size).astype(grid.dtype)
    origin = start + as_register(number).astype(grid.dtype) * step
    for i in loop(_sample_count(grid)):
        p = origin + (as_register(i).astype(grid.dtype) + 0.5) * step / count
        with when((p >= -1) & (p <= extent)):
            p = at_most(at_least(p, 0), extent - 1)
            below = at_most(p.astype(INT64), size - 1)
            fraction = p - below.astype(grid.dtype)
            yield [(below, 1 - fraction), (at_most(below + 1, size - 1), fraction)]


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
    batch, height, width, channels = shape
    lanes = builder().target.lanes(x.dtype)
    first, stop = cut.range(task_index())
    for number in loop(stop, first):
        region, row, column = unravel(number, [0, *bins])
        image = (images + region).load()
        pixels = x + where(within(image, batch), image, 0) * height * width * channels
        vertical = grids + region * 6
        horizontal = vertical + 3
        out = to + number * channels
        for c, n in vectors(channels, 0, lanes):
            (out + c).store(constant(-inf if largest else 0, x.dtype, lanes), n)
        inside = Variable(0)
        for rows in _samples(vertical, row, height):
            for columns in _samples(horizontal, column, width):
                _join(largest, pixels, [(i * width + j, u * v) for i, u in rows for j, v in columns], out, channels)
                inside.value += 1
        samples = at_least(_sample_count(vertical) * _sample_count(horizontal), 1)
        floor = where(inside.value < samples, constant(0, x.dtype), -inf)  # a sample that is outside counts as 0
        for c, n in vectors(channels, 0, lanes):
            total = (out + c).load(lanes, n)
            (out + c).store(at_least(total, floor) if largest else total / samples.astype(x.dtype), n)


@dataclass(frozen=True)
class PoolRegions(Kernel):
    shape: Shape
    regions: int
    bins: Shape
    largest: bool

    @classmethod
    def lower(cls, x: Symbolic, images: Symbolic, grids: Symbolic, bins: Shape, largest: bool) -> Symbolic:
        shape = (len(images), *bins, x.shape[-1])
        return call_kernel(cls(x.shape, len(images), bins, largest), [x, images, grids], shape, x.dtype)

    @property
    def summary(self) -> Summary:
        return Summary("WINDOW", "regions", self.regions * prod(self.bins) * self.shape[-1], "channels-last")

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        cycles = self.summary.work * tuning.REGION_ELEMENT_CYCLES
        cut = Cut.into(self.regions * prod(self.bins), task_count(cycles))
        launch = _pool_regions(self.largest, inputs=inputs, to=sink.target, shape=self.shape, bins=self.bins, cut=cut)
        yield launch.over(cut.parts, cycles)
