"""Copies that lay out the two operands of the tile: windows as rows, and filters as panels."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from minifw.backends.cpu.loops.transpose import transpose_block
from minifw.backends.sweeps import Span, Steps, lines, source_of
from minifw.codegen.builder import builder
from minifw.codegen.control import cases, grid, loop, pieces, ravel, unravel
from minifw.codegen.kernel import kernel
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Bool, Int, within
from minifw.compiler.rounding import round_up

UNROLLED = 8


class Slab(NamedTuple):
    """A block of the (tap, channel) axis that a convolution sums over: a box of taps, and some channels of each."""

    steps: tuple[Steps, ...]
    all_channels: int
    box: tuple[int, ...]
    channels: int

    @classmethod
    @lru_cache(maxsize=1024)
    def within(cls, limit: int, steps: tuple[Steps, ...], channels: int, lanes: int) -> "Slab":
        """The largest that is one of equal parts and near or below `limit`. It is contiguous in a filter."""
        box = [1] * len(steps)
        for axis in reversed(range(len(steps))):
            if prod(box) * steps[axis].taps * channels > limit:
                break
            box[axis] = steps[axis].taps
        if channels <= limit:
            return cls(steps, channels, tuple(box), channels)
        parts = [n for n in range(limit, limit // 4, -1) if channels % n == 0]
        parts = parts or [next(channels // n for n in range(channels // limit, 0, -1) if channels % n == 0)]
        part = next((n for n in parts if n % lanes == 0), parts[0])
        return cls(steps, channels, tuple(box), part)

    @property
    def depth(self) -> int:
        return prod(self.box) * self.channels

    @property
    def counts(self) -> list[int]:
        boxes = [step.taps // n if n else 1 for step, n in zip(self.steps, self.box, strict=True)]
        return [*boxes, self.all_channels // self.channels]

    def corner(self, index: Int) -> tuple[list[Int], Int]:
        """The first tap and channel of one of the slabs."""
        *boxes, part = unravel(index, self.counts)
        return [i * n for i, n in zip(boxes, self.box, strict=True)], part * self.channels


def _taps(box: Sequence[int]) -> Iterator[tuple[Int, ...]]:
    return product(*map(range, box)) if prod(box) <= UNROLLED else grid(box)


def copy_run(source: Pointer, to: Pointer, length: int, exists: Bool = True) -> None:
    """The last few elements take the narrowest vector that holds them, which crosses fewer cache lines."""
    lanes = builder().target.lanes(source.dtype)
    for start, size in pieces(length, UNROLLED * lanes):
        for j in range(0, size, lanes):
            width = min(max(1 << (size - j - 1).bit_length(), 4), lanes)
            (to + start + j).store((source + start + j).load(width, size - j, exists), size - j)


@kernel
def pack_windows(
    slab: Slab,
    pitch: int,
    to_pitch: int,
    *,
    x: Pointer,
    to: Pointer,
    spans: Sequence[Span],
    index: Int,
    rows: Sequence[Int],
) -> None:
    """One slab of a range of windows, a row each. Pixels of `x` are `pitch` apart."""
    lanes = builder().target.lanes(x.dtype)
    corner, channel = slab.corner(index)
    step = slab.steps[-1]
    span = spans[-1]
    channels = slab.channels
    run = slab.box[-1] * channels
    # A few channels would fill no vector, so the taps of a line are copied as one run.
    joined = step.dilation == 1 and channels == pitch and channels % lanes > 0 and run <= UNROLLED * lanes
    for line, left, right, origin in lines([span.outputs for span in spans], *rows):
        for o in loop(right, left):
            row = to + (origin + o - rows[0]) * to_pitch
            position = o * step.stride - span.pad + corner[-1] * step.dilation
            for inside in cases(joined and (position >= 0) & (position + slab.box[-1] <= span.size)):
                for tap in _taps(slab.box[:-1]):
                    pixel, exists = source_of(
                        slab.steps, spans, line, [a + b for a, b in zip(corner, tap, strict=False)]
                    )
                    source = x + channel + pixel * pitch + position * pitch
                    out = row + ravel(tap, slab.box[:-1]) * run
                    if inside:
                        copy_run(source, out, run, exists)
                        continue
                    for t in loop(slab.box[-1]):
                        there = within(position + t * step.dilation, span.size) & exists
                        copy_run(source + t * (step.dilation * pitch), out + t * channels, channels, there)


class Filter(NamedTuple):
    """The strides of a filter, as the matrix B. One of the first two is 1."""

    channel: int
    column: int
    tap: int


@kernel
def pack_filter(slab: Slab, strides: Filter, width: int, *, w: Pointer, to: Pointer, index: Int) -> None:
    """One slab of `width` columns, as (taps, channels, columns) with rows of whole vectors."""
    lanes = builder().target.lanes(w.dtype)
    corner, channel = slab.corner(index)
    pitch = round_up(width, lanes)
    box = slab.box
    channels = slab.channels
    if strides.channel == 1 and strides.tap == channels and slab.steps[-1].tap_step == 1:
        box = (1,) * len(box)
        channels = slab.depth
    for tap in grid(box):
        number = sum((a + b) * step.tap_step for a, b, step in zip(corner, tap, slab.steps, strict=True))
        source = w + number * strides.tap + channel * strides.channel
        out = to + ravel(tap, box) * (channels * pitch)
        if strides.column == 1:
            for c in loop(channels):
                copy_run(source + c * strides.channel, out + c * pitch, width)
            continue
        for j, columns in pieces(width, lanes):
            for c, count in pieces(channels, lanes):
                transpose_block(
                    source + j * strides.column + c, strides.column, out + c * pitch + j, pitch, columns, count
                )
