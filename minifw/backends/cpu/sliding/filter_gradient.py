"""The filter gradient of depthwise and narrow-group convolution."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import NamedTuple

from minifw import tuning
from minifw.backends.cpu.sliding.lines import Block, Groups, blocks, line_of, prefetch_next_line
from minifw.backends.cpu.tasks import Cut, sum_parts, task_count
from minifw.backends.sweeps import Span, Stencil, Sweep, source_of
from minifw.codegen import target
from minifw.codegen.control import Variable, loop, piece_length, unravel, when
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Bool, Int, constant, multiply_add
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.ir.sink import Sink
from minifw.compiler.rounding import ceil_div


class _Design(NamedTuple):
    """The lanes are x's channels, so `groups` takes dy as its inputs."""

    stencils: tuple[Stencil, ...]
    groups: Groups
    blocks: tuple[Block, ...]
    together: int
    """The lines of taps that are summed in one pass over a line of dy."""

    @property
    def x_pitch(self) -> int:
        return self.groups.number * self.groups.outputs

    @property
    def dy_pitch(self) -> int:
        return self.groups.number * self.groups.inputs


class _Line(NamedTuple):
    """One line of dy with the lines of x under it, for one vector of groups."""

    x: Pointer
    sources: Sequence[tuple[Int, Bool]]
    """The first pixel of each line of x, and whether it exists."""
    dy: Pointer
    groups: int


def _sum_line(design: _Design, spans: Sequence[Span], ends: Sequence[Int], line: _Line, j: int) -> list[Variable]:
    """For filter `j` of each group, the sum along the line for each of the taps."""
    stencils, groups, _, together = design
    taps = stencils[-1].taps
    totals = [Variable(constant(0, line.x.dtype, groups.lanes)) for _ in range(together * taps)]
    for block, o, left in blocks(design.blocks, ends, stencils[-1], spans[-1]):
        slopes = [
            groups.spread((line.dy + (o + i) * design.dy_pitch).load(groups.lanes, line.groups * groups.inputs), j)
            for i in range(block.pixels)
        ]
        if j == 0 and len(stencils) > 1:
            for i in range(block.pixels):
                (line.dy + (spans[-1].outputs + o + i) * design.dy_pitch).prefetch()
            lowest = line.x + (line.sources[-1][0] + left) * design.x_pitch
            prefetch_next_line(stencils, block, lowest, spans[-1].size, design.x_pitch)
        for n, (pixel, exists) in enumerate(line.sources):
            with when(exists):
                load = cache(lambda at: at.load(groups.lanes, line.groups * groups.outputs))
                for t, i, k in sorted(block.terms, key=lambda term: term[2]):
                    total = totals[n * taps + t]
                    seen = load(line.x + (pixel + left + k) * design.x_pitch)
                    total.value = multiply_add(seen, slopes[i], total.value)
    return totals


@kernel
def _filter_gradient(
    design: _Design,
    *,
    x: Pointer,
    dy: Pointer,
    to: Pointer,
    spans: Sequence[Span],
    ends: Sequence[Int],
    cuts: Sequence[Cut],
) -> None:
    """Each task sums a range of dy's lines into a part, for a range of the vectors of groups."""
    stencils, groups, _, together = design
    *outer_taps, taps = (stencil.taps for stencil in stencils)
    size = prod(outer_taps) * taps * groups.inputs * design.x_pitch
    part, share = unravel(task_index(), [cut.parts for cut in cuts])
    first, stop = cuts[0].range(part)
    first_vector, stop_vector = cuts[1].range(share)
    to += part * size

    def own_groups() -> Iterator[tuple[Int, int]]:
        for vector in loop(stop_vector, first_vector):
            g = vector * groups.per_vector
            yield from ((g, count) for count in piece_length(g, groups.number, groups.per_vector))

    for start in loop(size, step=design.x_pitch):
        for g, count in own_groups():
            (to + start + g * groups.outputs).store(constant(0, x.dtype, groups.lanes), count * groups.outputs)
    for number in loop(stop, first):
        output = unravel(number, [0, *(span.outputs for span in spans[:-1])])
        for g, count in own_groups():
            images = x + g * groups.outputs
            slopes = dy + g * groups.inputs + number * spans[-1].outputs * design.dy_pitch
            used = count * groups.outputs
            for top in loop(prod(outer_taps), step=together):
                sources = [source_of(stencils, spans, output, unravel(top + k, outer_taps)) for k in range(together)]
                for j in range(groups.inputs):
                    totals = _sum_line(design, spans, ends, _Line(images, sources, slopes, count), j)
                    for n, total in enumerate(totals):
                        at = to + g * groups.outputs + ((top * taps + n) * groups.inputs + j) * design.x_pitch
                        at.store(at.load(groups.lanes, used) + total.value, used)


@dataclass(frozen=True)
class SlidingFilterGradient(Kernel):
    """The result is (parts, taps, filters of a group, channels)."""

    batch: int
    sweep: Sweep
    groups: Groups

    @property
    def _terms(self) -> int:
        """For each channel."""
        return self.batch * prod(self.sweep.outputs) * self.sweep.taps * self.groups.inputs

    @property
    def summary(self) -> Summary:
        return Summary("DEPTHWISE", "filter gradient", 2 * self._terms * self.groups.number * self.groups.outputs)

    @property
    def cycles(self) -> float:
        return self._terms * self.groups.vectors

    @property
    def cut(self) -> Cut:
        pixels = self.batch * prod(self.sweep.outputs)
        parts = sum_parts(self.cycles, pixels, tuning.LEAST_SUM_ROWS * self.sweep.taps)
        return Cut.into(self.batch * prod(self.sweep.outputs[:-1]), parts)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        x, dy = inputs
        sweep = self.sweep
        taps = sweep.stencils[-1].taps
        tap_lines = sweep.taps // taps
        registers = target.current().registers - tuning.SPARE_REGISTERS
        most = min((registers - tuning.LEAST_LINE_PIXELS) // taps, tuning.TAP_LINES)
        together = max((n for n in range(1, most + 1) if tap_lines % n == 0), default=1)
        pixels = min(max(registers - together * taps, tuning.LEAST_LINE_PIXELS), tuning.LINE_PIXELS)
        line = line_of(sweep, pixels, self.groups.inputs * together)
        design = _Design(sweep.stencils, self.groups, line.blocks, together)
        cuts = self.cut, Cut.into(self.groups.vectors, ceil_div(task_count(self.cycles, per_thread=1), self.cut.parts))
        launch = _filter_gradient(design, x=x, dy=dy, to=sink.target, spans=sweep.spans, ends=line.ends, cuts=cuts)
        yield launch.over(prod(cut.parts for cut in cuts), self.cycles)
