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

from minifw import tuning
from minifw.backends.cpu.matmul.register_tile import Finish, Matrices, RegisterTile, product, tile_height
from minifw.backends.cpu.tasks import Cut, scratch, task_count
from minifw.backends.epilogue import Access, Epilogue
from minifw.backends.problem import Problem
from minifw.backends.sweeps import Span, Stencil, Sweep, sweeps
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
from minifw.compiler.trace.symbolic import Symbolic, call_kernel
from minifw.tensor_types import INT64

_MAX_REACH = 1 << 30  # along a line, because masks count in 32 bits


class _Design(NamedTuple):
    stencils: tuple[Stencil, ...]
    channels: int
    filters: int
    tile: RegisterTile
    formula: Formula
    column_strides: tuple[int, ...]


def _phases(down: Stencil) -> list[int]:
    """The input lines that are read, modulo the stride."""
    return sorted({t * down.dilation % down.stride for t in range(down.taps)})


def _halo(down: Stencil) -> int:
    """The lines of a copy beyond one for each line of outputs."""
    return (down.taps - 1) * down.dilation // down.stride


def _copy(design: _Design, spans: Sequence[Span], x: Pointer, to: Pointer, size: Int, top: Int, bottom: Int) -> None:
    """From one group's planes to (channel, phase, horizontal tap) copies of `size` elements.

    It stores whole vectors, from the right of the lines to the left, so what runs past an end is written over later.
    """
    down, across = design.stencils
    height, width = spans
    lanes = builder().target.lanes(x.dtype)
    phases = _phases(down)
    stride = across.stride
    stop = bottom + _halo(down)

    def first_line_from(y: Int, phase: int) -> Int:
        """The first line of a copy that lies at or below line `y` of the image."""
        line = (at_least(y + height.pad - phase, 0) + down.stride - 1) // down.stride
        return at_most(at_least(line, top), stop)  # type: ignore[no-any-return]

    def clear(out: Pointer, begin: Int, end: Int) -> None:
        for i in loop(end * width.outputs, begin * width.outputs, lanes):
            (out + i).store(constant(0, x.dtype, lanes))

    for c in loop(design.channels):
        for number, phase in enumerate(phases):
            first = first_line_from(0, phase)
            last = first_line_from(height.size, phase)
            source = x + (c * height.size + phase - height.pad) * width.size
            for t in loop(across.taps):
                out = to + ((c * len(phases) + number) * across.taps + t) * size + -top * width.outputs
                clear(out, top, first)
                for back in loop(width.outputs, step=lanes):
                    o = (width.outputs - 1 - back) // lanes * lanes
                    left = o * stride + t * across.dilation - width.pad
                    for line in loop(last, first):  # innermost, because all lines have the same masks
                        at = source + line * down.stride * width.size + left
                        pixels = at.load(lanes * stride, width.size - left, first=-left)
                        (out + line * width.outputs + o).store(shuffle(range(0, lanes * stride, stride), pixels))
                clear(out, last, stop)


def _fill_table(design: _Design, table: Pointer, size: Int, pitch: Int) -> None:
    """Where each row of B starts."""
    down, across = design.stencils
    phases = _phases(down)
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
    pairs = zip(work.strides, design.column_strides, strict=True)
    accesses = tuple(Access.strided(row_stride, column_stride) for (_, row_stride), column_stride in pairs)
    _fill_table(design, work.table, work.size, width.outputs)
    for unit in loop(stop, first):
        image, group, part = unravel(unit, (0, work.groups, work.lines.parts))
        top, bottom = work.lines.range(part)
        planes = x + (image * work.groups + group) * design.channels * height.size * width.size
        if work.copies:
            _copy(design, work.spans, planes, work.copies, work.size, top, bottom)
        here = arrays.moved([image * image_stride for image_stride, _ in work.strides])
        epilogue = Epilogue(design.formula, accesses, pixels, image * work.groups * design.filters * pixels)
        start = top * width.outputs
        length = (bottom - top) * width.outputs
        a = w + group * design.filters * tile.a_row
        b = work.copies or planes + start
        whole = length - length % tile.width
        for begin, end, columns, is_rest in ((0, whole, tile.width, False), (whole, length, lanes, True)):
            for j in loop(end, begin, columns):
                m = Matrices(a, b + j, design.filters, tile.a_row, None, b_rows=work.table)
                finish = Finish(here, 1, group * design.filters, start + j)
                count = at_most(length - j, lanes) if is_rest else None
                product(tile._replace(width=columns), epilogue, m=m, finish=finish, count=count)


class _Timed(NamedTuple):
    cycles: float
    """For each k and each vector of pixels."""
    tile: RegisterTile


@dataclass(frozen=True)
class Planar(Kernel):
    """Its inputs are the images and the filter, both channels-first."""

    p: Problem

    @property
    def summary(self) -> Summary:
        return Summary("PLANAR", work=self.p.work)

    @property
    def rows(self) -> Rows:
        """A row is one channel of one image, and the walks of an epilogue may turn at the end of an image too."""
        return Rows(self._pixels, cuts=(self.p.groups * self.p.filters * self._pixels,))

    def of(self, x: Symbolic, w: Symbolic) -> Symbolic:
        """With channels-last shapes, like every option. The transposes cancel those of the operator."""
        batch, *sizes, filters = self.p.shapes[2]
        y = call_kernel(self, [a.transpose(0, 3, 1, 2) for a in (x, w)], (batch, filters, *sizes), x.dtype)
        return y.transpose(0, 2, 3, 1)

    @property
    def _pixels(self) -> int:
        return prod(self.p.window.output_shape)

    @property
    def _sweep(self) -> Sweep:
        return sweeps(self.p.window, backward=False)[0]

    @property
    def _depth(self) -> int:
        return self.p.channels * self.p.window.taps

    @property
    def _lanes(self) -> int:
        return target.current().lanes(self.p.dtype)

    @property
    def _copies(self) -> int:
        down, across = self._sweep.stencils
        in_place = self._sweep.is_pointwise and self.p.channels <= tuning.PLANAR_STREAMS
        return 0 if in_place else self.p.channels * len(_phases(down)) * across.taps

    @property
    def _room(self) -> float:
        """How many lines of each copy fill a private cache."""
        line = (self._copies or self.p.channels) * self._sweep.outputs[1] * self.p.dtype.itemsize
        return float(target.current().cache_bytes / line)

    @property
    def applies(self) -> bool:
        down, across = self._sweep.stencils
        line = self._sweep.spans[1]
        reach = line.size + abs(line.pad) + line.outputs * across.stride + across.taps * across.dilation
        fits = _halo(down) + 1 <= tuning.PLANAR_COPY_CACHES * self._room and reach < _MAX_REACH
        is_small = across.stride <= tuning.PLANAR_STRIDE and down.taps <= tuning.PLANAR_TAPS
        return self.p.dtype.kind == "f" and is_small and fits

    def _timed(self, vectors: int) -> _Timed:
        filters = self.p.filters
        width = vectors * self._lanes
        height = tile_height(filters, width, self.p.dtype)
        multiplying = height * vectors * tuning.MULTIPLY_ADD_CYCLES + tuning.PLANAR_LOOKUP_CYCLES
        loading = (height + 1) * tuning.LOAD_CYCLES + width * tuning.PLANAR_LOAD_CYCLES
        turn = max(multiplying, loading, tuning.PLANAR_LATENCY_CYCLES)
        tile = RegisterTile(height, width, self._depth, 1, 0, filters % height > 0)
        return _Timed(ceil_div(filters, height) * turn / vectors, tile)

    @property
    def _best(self) -> _Timed:
        widths = tuning.TILE_ROWS[target.current().registers]
        return min(self._timed(n) for n in widths if n == 1 or n * self._lanes <= self._pixels)

    def _lines(self, tasks: int) -> Cut:
        halo = _halo(self._sweep.stencils[0])
        most = max(int(self._room * tuning.PLANAR_CACHE_SHARE) - halo, halo, 1)
        return Cut.into(self._sweep.outputs[0], ceil_div(tasks, self.p.batch * self.p.groups), most=most)

    @property
    def cycles(self) -> float:
        p = self.p
        lines = self._lines(1)
        down, across = self._sweep.stencils
        width = self._sweep.outputs[1]
        per_term, tile = self._best
        wasted = tuning.PLANAR_EDGE_SHARE * tile.width / self._lanes
        computed = lines.parts * (ceil_div(lines.longest * width, self._lanes) + wasted)
        copied_lines = self._copies * (lines.total + lines.parts * _halo(down))
        copied = copied_lines * (ceil_div(width, self._lanes) + tuning.PLANAR_LINE_VECTORS)
        computing = computed * (self._depth * per_term + tuning.PLANAR_STORE_CYCLES * self._lanes * p.filters)
        copying = copied * tuning.PLANAR_COPY_CYCLES * (1 + across.stride)
        return float(p.batch * p.groups * (computing + copying))

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        p = self.p
        x, w = inputs
        sweep = self._sweep
        cycles = self.cycles
        tasks = task_count(cycles)
        lines = self._lines(tasks)
        units = Cut.into(p.batch * p.groups * lines.parts, tasks)
        strides = [strides_along(dims, (p.batch, p.groups * p.filters, self._pixels)) for dims in sink.walks]
        size = prod(p.window.input_shape)
        copies = None
        if self._copies:  # an odd number of vectors keeps the copies in different sets of the cache
            elements = (lines.longest + _halo(sweep.stencils[0])) * sweep.outputs[1]
            size = round_up(elements, 2 * self._lanes) + self._lanes
            copies = scratch(p.dtype, self._copies * size)
        column_strides = tuple(s[2] for s in strides)
        design = _Design(sweep.stencils, p.channels, p.filters, self._best.tile, sink.formula, column_strides)
        table = scratch(INT64, self._depth)
        work = _Work(sweep.spans, p.groups, lines, units, [s[:2] for s in strides], table, copies, size)
        yield _planar(design, x=x, w=w, arrays=sink.arrays, work=work).over(units.parts, cycles)
