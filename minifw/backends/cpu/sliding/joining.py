"""Depthwise and narrow-group convolution, pooling, Col2Im and their data gradients, as one kernel.

They differ only in how an input joins the total of a window.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import repeat
from math import inf, prod
from typing import Literal, NamedTuple

from minifw.backends.cpu.sliding.lines import Block, Groups, blocks, line_of
from minifw.backends.cpu.tasks import Cut, task_count
from minifw.backends.epilogue import Epilogue
from minifw.backends.sweeps import Span, Steps, Sweep, source_of, target_of
from minifw.codegen import target
from minifw.codegen.control import Variable, grid, loop, pieces, unravel, when
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.maths import isnan, maximum
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, Register, as_register, constant, equal, multiply_add, where
from minifw.compiler.ir.kernel import Kernel, Rows, Summary
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.tensor_types import INT32

Join = Literal["convolve", "sum", "fold", "max", "argmax", "route"]


class _Shape(NamedTuple):
    join: Join
    steps: tuple[Steps, ...]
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


class _Place(NamedTuple):
    spans: Sequence[Span]
    ends: Sequence[Int]
    first_tap: Int
    cut: Cut


def _join_line(
    shape: _Shape,
    block: Block,
    count: int,
    x: Pointer,
    other: Pointer,
    first_tap: Int,
    totals: Sequence[Variable],
    winners: Sequence[Variable],
) -> None:
    """Join one line of taps, for `count` groups, to each output's total."""
    join = shape.join
    groups = shape.groups
    load: Callable[[Pointer, int], Register] = cache(lambda at, channels: at.load(groups.lanes, count * channels))
    for j in range(groups.inputs):
        for t, i, k in block.terms:
            tap = first_tap + t * shape.steps[-1].tap_step
            total = totals[i].value
            value = load(x + (tap * shape.columns if join == "fold" else 0) + k * shape.pitch, groups.inputs)
            if join == "convolve":
                weight = load(other + (tap * groups.inputs + j) * shape.columns, groups.outputs)
                total = multiply_add(groups.spread(value, j), weight, total)
            elif join == "route":
                chosen = equal(load(other + k * shape.pitch, 1).astype(INT32), as_register(tap).astype(INT32))
                total = where(chosen, total + value, total)
            elif join == "argmax":  # taps come last first, so the first of equal maxima wins
                wins = (value >= total) | isnan(value)
                total = where(wins, value, total)
                winners[i].value = where(wins, as_register(tap).astype(INT32), winners[i].value)
            else:
                total = maximum(total, value) if join == "max" else total + value
            totals[i].value = total


def _prefetch(shape: _Shape, spans: Sequence[Span], block: Block, x: Pointer, line: Sequence[Int], left: Int) -> None:
    """The inputs of the block below, a whole line ahead."""
    steps = shape.steps
    below = x + (source_of(steps, spans, line, [step.taps - 1 for step in steps])[0] + left) * shape.pitch
    for down in range(1, min(steps[-2].stride, 2) + 1):
        for k in range(block.pixels * min(steps[-1].stride, 2)):
            (below + down * spans[-1].size * shape.pitch + k * shape.pitch).prefetch()


def _join_windows(
    shape: _Shape, place: _Place, block: Block, inputs: Sequence[Pointer], at: tuple[list[Int], Int, Int], count: int
) -> list[Register]:
    """The results of a block of outputs. `at` is its line, its first input there, and the first of `count` groups."""
    line, left, g = at
    x = inputs[0]
    other = inputs[-1]
    join = shape.join
    steps = shape.steps
    groups = shape.groups
    blank = constant(-inf if join in ("max", "argmax") else 0, x.dtype, groups.lanes)
    totals = [Variable(blank) for _ in range(block.pixels)]
    winners = [Variable(constant(0, INT32, groups.lanes)) for _ in totals if join == "argmax"]
    if shape.prefetch:
        _prefetch(shape, place.spans, block, x + g * groups.inputs, line, left)
    for backwards in grid([step.taps for step in steps[:-1]]):
        tap = [step.taps - 1 - t for step, t in zip(steps, backwards, strict=False)]
        pixel, exists = source_of(steps, place.spans, line, tap)
        with when(exists):
            start = g * groups.inputs + (pixel + left) * shape.pitch
            beside = other + (g * groups.outputs if join == "convolve" else start)
            tap_number = place.first_tap + sum(t * step.tap_step for t, step in zip(tap, steps, strict=False))
            _join_line(shape, block, count, x + start, beside, tap_number, totals, winners)
    return [result.value for result in winners or totals]


@kernel
def _slide(shape: _Shape, epilogue: Epilogue, *, inputs: Sequence[Pointer], arrays: Arrays, place: _Place) -> None:
    """A second input is the filter as (taps, inputs, groups * outputs), or for "route" the argmax of each window."""
    spans = place.spans
    steps = shape.steps
    groups = shape.groups
    arrays = arrays.at_part(task_index(), shape.columns)
    first, stop = place.cut.range(task_index())
    epilogue.clear(arrays, 0, shape.columns)
    for number in loop(stop, first):
        line = unravel(number, [0, *(span.outputs for span in spans[:-1])])
        for block, o, left in blocks(shape.blocks, place.ends, steps[-1], spans[-1]):
            rows = [target_of(steps, spans, [*line, o]) + i * steps[-1].spacing for i in range(block.pixels)]
            for g, count in pieces(groups.number, groups.per_vector):
                if shape.prefetch:
                    below = [row + steps[-2].spacing * spans[-1].extent for row in rows]
                    epilogue.prefetch(arrays, below, g * groups.outputs)
                results = _join_windows(shape, place, block, inputs, (line, left, g), count) if inputs else repeat(None)
                outputs = [(row, result, True) for row, result in zip(rows, results, strict=False)]
                epilogue.apply(arrays, outputs, g * groups.outputs, groups.lanes, count * groups.outputs)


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

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        groups = self.groups
        epilogue = Epilogue.by_rows(sink, self.columns)
        costs = [
            self.batch * prod(s.outputs) * groups.vectors * (s.taps * groups.inputs * 0.7 + 3) for s in self.sweeps
        ]
        cuts = [
            Cut.into(self.batch * prod(sweep.outputs[:-1]), task_count(cycles, 2, fixed=sink.reduced is not None))
            for sweep, cycles in zip(self.sweeps, costs, strict=True)
        ]
        large = (
            self.batch * prod(span.size for span in self.sweeps[0].spans) * self.columns * 4
            > 2 * target.current().cache_bytes
        )
        arrays = sink.with_partials(sum(cut.parts for cut in cuts) * self.columns)
        for sweep, cut, cycles in zip(self.sweeps, cuts, costs, strict=True):
            line = line_of(sweep, min(target.current().registers // 3, 8), groups.inputs)
            shape = _Shape(self.join, sweep.steps, groups, self.taps, line.blocks, len(sweep.steps) > 1 and large)
            place = _Place(sweep.spans, line.ends, sweep.first_tap, cut)
            yield _slide(shape, epilogue, inputs=inputs, arrays=arrays, place=place).over(cut.parts, cycles)
            arrays = arrays.at_part(cut.parts, self.columns)
