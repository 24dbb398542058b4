"""Convolution from NCHW to NCHW, whose vector lanes are neighbouring pixels.

A layer that stands alone has nobody to share two changes of layout with, and a light one spends most of its time in
them. Here the filter is the tile's operand A as it lies, and each row of B is one channel under one tap.

A task copies the lines under its outputs once for each horizontal tap, at the outputs' own width. The row of B for any
vertical tap is then a run of memory in one of those copies.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from minifw.backends.cpu.loops.fused import vectors
from minifw.backends.cpu.matmul.register_tile import MAX_ROWS, Finish, Matrices, Tile, product, tile_height
from minifw.backends.cpu.tasks import Cut, scratch, task_count
from minifw.backends.epilogue import Access, Epilogue
from minifw.backends.problem import Problem
from minifw.backends.sweeps import Span, Steps, Sweep, sweeps
from minifw.codegen import target
from minifw.codegen.builder import builder
from minifw.codegen.control import grid, loop, ravel, unravel
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, as_register, at_least, at_most, constant, shuffle
from minifw.compiler.ir.formula import Formula
from minifw.compiler.ir.kernel import Kernel, Rows, Summary
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.ir.walks import strides_along
from minifw.compiler.rounding import ceil_div, round_up
from minifw.tensor_types import INT64

MAX_STRIDE = 4
MAX_TAPS = 32  # vertical ones, which are unrolled
MAX_COPY_CACHES = 8  # the copies under one line of outputs, in private caches
MAX_STREAMS = 32  # planes that the processor follows at once


class _Design(NamedTuple):
    steps: tuple[Steps, ...]
    channels: int
    filters: int
    tile: Tile
    formula: Formula
    column_strides: tuple[int, ...]


def _phases(down: Steps) -> list[int]:
    """The input lines that are read, modulo the stride."""
    return sorted({t * down.dilation % down.stride for t in range(down.taps)})


def _halo(down: Steps) -> int:
    """The lines of a copy beyond one for each line of outputs."""
    return (down.taps - 1) * down.dilation // down.stride


def _copy(design: _Design, spans: Sequence[Span], x: Pointer, to: Pointer, size: Int, top: Int, bottom: Int) -> None:
    """From one group's planes to (channel, phase, horizontal tap) copies of `size` elements."""
    down, across = design.steps
    height, width = spans
    lanes = builder().target.lanes(x.dtype)
    phases = _phases(down)
    stride = across.stride
    stop = bottom + _halo(down)
    for c in loop(design.channels):
        for number, phase in enumerate(phases):
            first, last = (  # the lines between are no padding
                at_most(at_least((at_least(y + height.pad - phase, 0) + down.stride - 1) // down.stride, top), stop)
                for y in (0, height.size)
            )
            source = x + (c * height.size + phase - height.pad) * width.size
            for t in loop(across.taps):
                out = to + ((c * len(phases) + number) * across.taps + t) * size + -top * width.outputs
                for begin, end in ((top, first), (last, stop)):
                    for i, count in vectors(end * width.outputs, begin * width.outputs, lanes):
                        (out + i).store(constant(0, x.dtype, lanes), count)
                for o, count in vectors(width.outputs, 0, lanes):
                    left = o * stride + t * across.dilation - width.pad
                    for line in loop(last, first):  # innermost, because all lines have the same masks
                        at = source + line * down.stride * width.size + left
                        pixels = at.load(lanes * stride, width.size - left, first=-left)
                        (out + line * width.outputs + o).store(shuffle(range(0, lanes * stride, stride), pixels), count)


def _fill_table(design: _Design, table: Pointer, size: Int, pitch: Int) -> None:
    """Where each row of B starts."""
    down, across = design.steps
    phases = _phases(design.steps[0])
    for c, t in grid((design.channels, across.taps)):
        for tap in range(down.taps):
            line, phase = divmod(tap * down.dilation, down.stride)
            start = ((c * len(phases) + phases.index(phase)) * across.taps + t) * size + line * pitch
            (table + ravel((c, tap, t), (0, down.taps, across.taps))).store(as_register(start))


class _Work(NamedTuple):
    spans: Sequence[Span]
    groups: Int
    lines: Cut
    units: Cut
    """Each is an image, a group and a range of lines."""
    strides: Sequence[Sequence[Int]]
    """Between images and between filters, for each array of the epilogue."""
    table: Pointer
    copies: Pointer | None
    size: Int
    """Of a copy, or without them of a plane."""


@kernel
def _planar(design: _Design, *, x: Pointer, w: Pointer, arrays: Arrays, work: _Work) -> None:
    height, width = work.spans
    tile = design.tile
    lanes = builder().target.lanes(x.dtype)
    pixels = height.outputs * width.outputs
    first, stop = work.units.range(task_index())
    accesses = tuple(
        Access.strided(row, column) for (_, row), column in zip(work.strides, design.column_strides, strict=True)
    )
    _fill_table(design, work.table, work.size, width.outputs)
    for unit in loop(stop, first):
        image, group, part = unravel(unit, (0, work.groups, work.lines.parts))
        top, bottom = work.lines.range(part)
        planes = x + (image * work.groups + group) * design.channels * height.size * width.size
        if work.copies:
            _copy(design, work.spans, planes, work.copies, work.size, top, bottom)
        here = arrays.moved([image * step for step, _ in work.strides])
        epilogue = Epilogue(design.formula, accesses, pixels, image * work.groups * design.filters * pixels)
        start = top * width.outputs
        length = (bottom - top) * width.outputs
        a = w + group * design.filters * tile.a_row
        b = work.copies or planes + start
        whole = length - length % tile.width
        for begin, end, step, narrow in ((0, whole, tile.width, False), (whole, length, lanes, True)):
            for j in loop(end, begin, step):
                m = Matrices(a, b + j, design.filters, tile.a_row, None, b_rows=work.table)
                finish = Finish(here, 1, group * design.filters, start + j)
                count = at_most(length - j, lanes) if narrow else None
                product(tile._replace(width=step), epilogue, m=m, finish=finish, count=count)


@dataclass(frozen=True)
class Planar(Kernel):
    """Its inputs are the images and the filter, both channels-first."""

    p: Problem

    @property
    def summary(self) -> Summary:
        return Summary("PLANAR", work=self.p.work)

    @property
    def columns(self) -> int:
        return prod(self.p.window.output_shape)

    @property
    def rows(self) -> Rows:
        """A row is one channel of one image, and the walks of an epilogue may turn at the end of an image too."""
        return Rows(self.columns, cuts=(self.p.groups * self.p.filters * self.columns,))

    @property
    def _sweep(self) -> Sweep:
        return sweeps(self.p.window, False)[0]

    @property
    def _depth(self) -> int:
        return self.p.channels * self.p.window.taps

    @property
    def _lanes(self) -> int:
        return target.current().lanes(self.p.dtype)

    @property
    def _copies(self) -> int:
        down, across = self._sweep.steps
        in_place = self._sweep.is_pointwise and self.p.channels <= MAX_STREAMS
        return 0 if in_place else self.p.channels * len(_phases(down)) * across.taps

    @property
    def _room(self) -> float:
        """How many lines of each copy fill a private cache."""
        line = (self._copies or self.p.channels) * self._sweep.outputs[1] * self.p.dtype.itemsize
        return float(target.current().cache_bytes / line)

    @property
    def applies(self) -> bool:
        p = self.p
        down, across = self._sweep.steps
        line = self._sweep.spans[1]
        reach = line.size + abs(line.pad) + line.outputs * across.stride + across.taps * across.dilation
        fits = _halo(down) + 1 <= MAX_COPY_CACHES * self._room and reach < 1 << 30  # masks count in 32 bits
        return p.dtype.kind == "f" and across.stride <= MAX_STRIDE and down.taps <= MAX_TAPS and fits

    def _tile(self) -> tuple[float, Tile]:
        """The best, with its cycles for each k and each vector of pixels."""

        def timed(n: int) -> tuple[float, Tile]:
            height = tile_height(self.p.filters, width := n * self._lanes, self.p.dtype)
            step = max(height * n / 2 + 1.5, (height + 1) / 2 + 1.5 * n, 4)  # loads straddle cache lines
            tile = Tile(height, width, self._depth, 1, 0, self.p.filters % height > 0)
            return ceil_div(self.p.filters, height) * step / n, tile

        return min(timed(n) for n in MAX_ROWS[target.current().registers] if n == 1 or n * self._lanes <= self.columns)

    def _lines(self, tasks: int) -> Cut:
        halo = _halo(self._sweep.steps[0])
        rows = self._sweep.outputs[0]
        most = max(int(self._room / 4) - halo, halo, 1)
        return Cut.into(rows, ceil_div(tasks, self.p.batch * self.p.groups), most=most)

    @property
    def cycles(self) -> float:
        p = self.p
        lines = self._lines(1)
        down, across = self._sweep.steps
        width = self._sweep.outputs[1]
        rate, tile = self._tile()
        done = lines.parts * (ceil_div(lines.size * width, self._lanes) + 0.15 * tile.width / self._lanes)
        copied = self._copies * (lines.total + lines.parts * _halo(down)) * (ceil_div(width, self._lanes) + 0.5)
        each = done * (self._depth * rate + 3 * p.filters) + copied * (2 + 2 * across.stride)
        return float(p.batch * p.groups * each)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        p = self.p
        sweep = self._sweep
        tasks = task_count(self.cycles)
        lines = self._lines(tasks)
        x, w = inputs
        units = Cut.into(p.batch * p.groups * lines.parts, tasks)
        strides = [strides_along(dims, (p.batch, p.groups * p.filters, self.columns)) for dims in sink.walks]
        size = prod(p.window.input_shape)
        copies = None
        if self._copies:  # an odd number of vectors keeps the copies in different sets of the cache
            size = round_up((lines.longest + _halo(sweep.steps[0])) * sweep.outputs[1], 2 * self._lanes) + self._lanes
            copies = scratch(p.dtype, self._copies * size)
        design = _Design(
            sweep.steps, p.channels, p.filters, self._tile()[1], sink.formula, tuple(s[2] for s in strides)
        )
        table = scratch(INT64, self._depth)
        work = _Work(sweep.spans, p.groups, lines, units, [s[:2] for s in strides], table, copies, size)
        yield _planar(design, x=x, w=w, arrays=sink.arrays, work=work).over(units.parts, self.cycles)
