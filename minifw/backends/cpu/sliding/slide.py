"""Depthwise and narrow-group convolution, pooling, Col2Im and their data gradients, as one kernel.

They differ only in how an input joins the total of a window.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import repeat
from math import prod
from operator import itemgetter
from typing import Literal, NamedTuple

from minifw import tuning
from minifw.backends.cpu.sliding.lines import Block, Groups, blocks, line_of, prefetch_next_line
from minifw.backends.cpu.tasks import Cut, sum_parts, task_count
from minifw.backends.epilogue import Epilogue
from minifw.backends.operations import neutral
from minifw.backends.sweeps import Span, Stencil, Sweep, source_of, target_of
from minifw.codegen import target
from minifw.codegen.control import Variable, grid, loop, pieces, unravel, when
from minifw.codegen.dots import Dot
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.maths import isnan, maximum
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, Register, as_register, at_least, at_most, constant, equal, where
from minifw.compiler.ir.kernel import NO_BAND, Band, Banding, Kernel, Reach, Rows, Summary
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.rounding import ceil_div, round_up
from minifw.tensor_types import FLOAT32, INT32

Join = Literal["convolve", "sum", "fold", "max", "argmax", "route"]


class _Design(NamedTuple):
    join: Join
    stencils: tuple[Stencil, ...]
    groups: Groups
    taps: int
    blocks: tuple[Block, ...]
    prefetch: bool

    @property
    def columns(self) -> int:
        return self.groups.number * self.groups.outputs

    @property
    def pitch(self) -> int:
        return self.groups.number * self.groups.inputs * (self.taps if self.join == "fold" else 1)


class _Lines(NamedTuple):
    spans: Sequence[Span]
    ends: Sequence[Int]
    first_tap: Int
    cut: Cut
    """Each of its units has partial results of its own."""


def _join_line(
    design: _Design,
    block: Block,
    count: int,
    x: Pointer,
    other: Pointer,
    zero: Register | None,
    first_tap: Int,
    totals: Sequence[Variable],
    winners: Sequence[Variable],
) -> None:
    """Join one line of taps, for `count` groups, to each output's total."""
    join = design.join
    groups = design.groups
    load: Callable[[Pointer, int], Register] = cache(lambda at, channels: at.load(groups.lanes, count * channels))
    for j in range(groups.inputs):
        for t, i, k in sorted(block.terms, key=itemgetter(2), reverse=True):  # so each input is needed only briefly
            tap = first_tap + t * design.stencils[-1].tap_step
            total = totals[i].value
            value = load(x + (tap * design.columns if join == "fold" else 0) + k * design.pitch, groups.inputs)
            if join == "convolve":
                weight = load(other + (tap * groups.inputs + j) * design.columns, groups.outputs)
                value = value if zero is None else value.astype(INT32) - zero
                total = (Dot.PLAIN if zero is None else Dot.PAIRS).add(total, groups.spread(value, j), weight)
            elif join == "route":
                chosen = equal(load(other + k * design.pitch, 1).astype(INT32), as_register(tap).astype(INT32))
                total = where(chosen, total + value, total)
            elif join == "argmax":  # taps come last first, so the first of equal maxima wins
                wins = (value >= total) | isnan(value)
                total = where(wins, value, total)
                winners[i].value = where(wins, as_register(tap).astype(INT32), winners[i].value)
            else:
                total = maximum(total, value) if join == "max" else total + value
            totals[i].value = total


def _join_windows(
    design: _Design, lines: _Lines, block: Block, inputs: Sequence[Pointer], at: tuple[list[Int], Int, Int], count: int
) -> list[Register]:
    """The results of a block of outputs. `at` is its line, its first input there, and the first of `count` groups."""
    line, left, g = at
    x = inputs[0]
    other = inputs[-1]
    join = design.join
    stencils = design.stencils
    groups = design.groups
    zero = inputs[1].splat(groups.lanes) if len(inputs) == 3 else None
    blank = neutral("maximum" if join in ("max", "argmax") else "add", x.dtype if zero is None else INT32, groups.lanes)
    totals = [Variable(blank) for _ in range(block.pixels)]
    winners = [Variable(constant(0, INT32, groups.lanes)) for _ in totals if join == "argmax"]
    if design.prefetch:
        channels = x + g * groups.inputs
        lowest, _ = source_of(stencils, lines.spans, line, [stencil.taps - 1 for stencil in stencils])
        prefetch_next_line(
            stencils, block, channels + (lowest + left) * design.pitch, lines.spans[-1].size, design.pitch
        )
    for backwards in grid([stencil.taps for stencil in stencils[:-1]]):
        tap = [stencil.taps - 1 - t for stencil, t in zip(stencils, backwards, strict=False)]
        pixel, exists = source_of(stencils, lines.spans, line, tap)
        with when(exists):
            start = g * groups.inputs + (pixel + left) * design.pitch
            beside = other + (g * groups.outputs if join == "convolve" else start)
            tap_number = lines.first_tap + sum(t * stencil.tap_step for t, stencil in zip(tap, stencils, strict=False))
            _join_line(design, block, count, x + start, beside, zero, tap_number, totals, winners)
    return [result.value for result in winners or totals]


def _lines_by_parts(
    epilogue: Epilogue, arrays: Arrays, first: Int, stop: Int, unit: Int
) -> Iterator[tuple[Int, Arrays]]:
    """Each of a range of lines, with the arrays of its part. A part's first line starts its partial results."""
    if not arrays.partials:
        yield from ((number, arrays) for number in loop(stop, first))
        return
    for part in loop((stop + unit - 1) // unit, first // unit):
        here = arrays.at_part(part, epilogue.columns)
        with when(part * unit >= first):
            epilogue.clear(here, 0, epilogue.columns)
        yield from ((number, here) for number in loop(at_most((part + 1) * unit, stop), at_least(part * unit, first)))


@kernel
def _slide(
    design: _Design, epilogue: Epilogue, *, band: Band | None, inputs: Sequence[Pointer], arrays: Arrays, lines: _Lines
) -> None:
    """The last of several inputs is the filter as (taps, inputs, groups * outputs), or for "route" the argmax of each
    window. Images that are bytes are followed by their zero point."""
    spans = lines.spans
    stencils = design.stencils
    groups = design.groups
    first, stop = (band.top, band.bottom) if band else lines.cut.range(task_index())
    for number, here in _lines_by_parts(epilogue, arrays, first, stop, lines.cut.unit):
        line = unravel(number, [0, *(span.outputs for span in spans[:-1])])
        for block, o, left in blocks(design.blocks, lines.ends, stencils[-1], spans[-1]):
            rows = [target_of(stencils, spans, [*line, o]) + i * stencils[-1].spacing for i in range(block.pixels)]
            for g, count in pieces(groups.number, groups.per_vector):
                if design.prefetch:
                    below = [row + stencils[-2].spacing * spans[-1].extent for row in rows]
                    epilogue.prefetch(arrays, below, g * groups.outputs)
                results = (
                    _join_windows(design, lines, block, inputs, (line, left, g), count) if inputs else repeat(None)
                )
                outputs = [(row, result, True) for row, result in zip(rows, results, strict=False)]
                epilogue.apply(here, outputs, g * groups.outputs, groups.lanes, count * groups.outputs)


@dataclass(frozen=True)
class Sliding(Kernel):
    join: Join
    batch: int
    sweeps: tuple[Sweep, ...]
    groups: Groups
    taps: int

    @property
    def summary(self) -> Summary:
        terms = self.batch * sum(prod(sweep.outputs) * sweep.taps for sweep in self.sweeps) * self.columns
        if self.join == "convolve":
            return Summary("DEPTHWISE", "", 2 * terms * self.groups.inputs, "channels-last")
        return Summary("WINDOW", self.join, terms, "channels-last")

    @property
    def columns(self) -> int:
        return self.groups.number * self.groups.outputs

    @property
    def rows(self) -> Rows:
        return Rows(self.columns, reduces=True)

    @property
    def images(self) -> int:
        return 0 if self.join == "route" else self.batch  # its second input has the batch too

    def on_images(self, count: int) -> Kernel:
        return replace(self, batch=count)

    def epilogue_launches(self, sink: Sink) -> Iterator[Launch]:
        return self.launches((), sink)

    def _cycles(self, sweep: Sweep, reduces: bool) -> float:
        per_vector = sweep.taps * self.groups.inputs * tuning.SLIDING_TERM_CYCLES + tuning.SLIDING_STORE_CYCLES
        if reduces:
            per_vector += self.groups.lanes * tuning.REDUCED_TERM_CYCLES
        return self.batch * prod(sweep.outputs) * self.groups.vectors * per_vector

    def _cut(self, sweep: Sweep, reduces: bool) -> Cut:
        """Of the lines."""
        lines = self.batch * prod(sweep.outputs[:-1])
        cycles = self._cycles(sweep, reduces)
        parts = sum_parts(cycles, lines * sweep.outputs[-1], tuning.LEAST_SUM_ROWS) if reduces else lines
        return Cut.into(lines, task_count(cycles, tuning.FEW_TASKS_PER_THREAD), ceil_div(lines, parts))

    @property
    def banding(self) -> Banding | None:
        """For the forward pass over images of two axes."""
        sweep, *others = self.sweeps
        down = sweep.stencils[0]
        if others or len(sweep.stencils) != 2 or down.spacing > 1 or self.join in ("fold", "route"):
            return None
        size, outputs, pad, *_ = sweep.spans[0]
        reach = Reach(outputs, size, down.stride, pad, down.reach(1))
        cut = self._cut(sweep, reduces=True)
        return Banding(cut.total, period=round_up(ceil_div(cut.total, cut.parts), cut.unit), reach=reach)

    def phase(self, inputs: Sequence[Address], sink: Sink, longest: int) -> Launch:
        [launch] = self._launches(inputs, sink, NO_BAND)
        return launch

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        return self._launches(inputs, sink, None)

    def _launches(self, inputs: Sequence[Address], sink: Sink, band: Band | None) -> Iterator[Launch]:
        """One for each sweep. Without inputs, they run the epilogue alone."""
        processor = target.current()
        epilogue = Epilogue.by_rows(sink, self.columns)
        cuts = [self._cut(sweep, sink.reduces) for sweep in self.sweeps]
        counts = [ceil_div(cut.total, cut.unit) for cut in cuts]
        input_bytes = self.batch * prod(span.size for span in self.sweeps[0].spans) * self.columns * FLOAT32.itemsize
        is_large = not band and input_bytes > tuning.PREFETCHED_CACHES * processor.cache_bytes
        arrays = sink.with_partials(sum(counts) * self.columns)
        for sweep, cut, parts in zip(self.sweeps, cuts, counts, strict=True):
            line = line_of(sweep, tuning.LINE_PIXELS, self.groups.inputs)
            prefetch = is_large and len(sweep.stencils) > 1
            design = _Design(self.join, sweep.stencils, self.groups, self.taps, line.blocks, prefetch)
            lines = _Lines(sweep.spans, line.ends, sweep.first_tap, cut)
            launch = _slide(design, epilogue, band=band, inputs=inputs, arrays=arrays, lines=lines)
            yield launch.over(cut.parts, self._cycles(sweep, sink.reduces)).as_piece()
            arrays = arrays.at_part(parts, self.columns)
