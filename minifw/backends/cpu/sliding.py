"""Kernels whose vector lanes are channels and whose registers are neighbouring pixels of a line.

They serve depthwise and narrow-group convolution, pooling, Col2Im and their gradients, which differ only in
how an input joins a sum. A vector holds whole groups, and a shuffle brings each lane an input of its group.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import inf, prod
from typing import ClassVar, Literal, NamedTuple

from minifw.backends.cpu.epilogue import Arrays, Epilogue, Tail
from minifw.backends.cpu.jobs import Cut, Job, ceil_div, task_count
from minifw.backends.cpu.sweeps import Span, Steps, Sweep, source_of, sweeps, target_of
from minifw.codegen import target
from minifw.codegen.control import Variable, cases, grid, loop, pieces, ravel, unravel, when
from minifw.codegen.kernel import kernel, task_index
from minifw.codegen.maths import isnan, maximum
from minifw.codegen.memory import Pointer, in_all_lanes
from minifw.codegen.values import Bool, Int, Value, as_value, constant, equal, shuffle, where, within
from minifw.ops.types import INT32, DType
from minifw.ops.window import Axis, Window

MAX_LANES = 64
MAX_LINE_TAPS = 32
Join = Literal["convolve", "sum", "fold", "max", "argmax", "route"]


class Groups(NamedTuple):
    count: int
    inputs: int
    outputs: int
    lanes: int

    @classmethod
    def of(cls, count: int, inputs: int, outputs: int, dtype: DType) -> "Groups":
        return cls(
            count, inputs, outputs, max(target.current().lanes(dtype), 1 << (max(inputs, outputs) - 1).bit_length())
        )

    @property
    def per_vector(self) -> int:
        return self.lanes // max(self.inputs, self.outputs)

    def spread(self, x: Value, j: int) -> Value:
        """In each output's lane, input `j` of its group."""
        return shuffle([min(lane // self.outputs * self.inputs + j, self.lanes - 1) for lane in range(self.lanes)], x)


def _pixels(most: int, outputs: int) -> int:
    """How many to take at once: many, but with little waste at the end of a line."""
    return min(range(most, 0, -1), key=lambda n: ceil_div(outputs, n) * (max(n, 3) + 1.5))


def _blocks(step: Steps, span: Span, pixels: int) -> Iterator[tuple[Int, Int, Callable[[int], Bool], list[Bool]]]:
    """Blocks along a line: the first output, its first input, which inputs after that exist, and which outputs."""
    reach = (pixels - 1) * step.stride + (step.taps - 1) * step.dilation
    for o in loop(span.outputs, step=pixels):
        left = o * step.stride - span.pad
        for inside in cases((left >= 0) & (left + reach < span.size) & (o + pixels <= span.outputs)):
            exists = [inside or i == 0 or o + i < span.outputs for i in range(pixels)]
            yield o, left, lambda k, left=left, inside=inside: inside or within(left + k, span.size), exists  # type: ignore[misc]


@kernel
def _slide(
    join: Join,
    steps: tuple[Steps, ...],
    groups: Groups,
    all_taps: int,
    pixels: int,
    tail: Tail,
    *,
    x: Pointer,
    other: Pointer | None,
    arrays: Arrays,
    spans: Sequence[Span],
    first_tap: Int,
    cut: Cut,
) -> None:
    """`other` is the filter as (taps, inputs, groups * outputs), or for "route" the argmax of each window."""
    lanes, step, columns = groups.lanes, steps[-1], groups.count * groups.outputs
    pitch = groups.count * groups.inputs * (all_taps if join == "fold" else 1)
    blank = -inf if join in ("max", "argmax") else 0
    arrays = arrays.at_part(task_index(), columns)
    tail.clear(arrays, 0, columns)
    first, stop = cut.range(task_index())
    for number in loop(stop, first):
        line = unravel(number, [0, *(span.outputs for span in spans[:-1])])
        for o, left, there, exists in _blocks(step, spans[-1], pixels):
            for g, count in pieces(groups.count, groups.per_vector):
                totals = [Variable(constant(blank, x.dtype, lanes)) for _ in range(pixels)]
                winners = [Variable(constant(0, INT32, lanes)) for _ in range(pixels * (join == "argmax"))]
                # Backwards, so that the first of equal maxima is the last to be taken.
                for reverse in grid([s.taps for s in steps[:-1]]):
                    tap = [s.taps - 1 - t for s, t in zip(steps, reverse, strict=False)]
                    pixel, line_exists = source_of(steps, spans, line, tap)
                    at = (pixel + left) * pitch + g * groups.inputs
                    tap_number = first_tap + sum(t * s.tap_step for t, s in zip(tap, steps, strict=False))

                    @cache
                    def load(source: Pointer, k: int, shift: Int = 0) -> Value:
                        return (source + at + shift + k * pitch).load(
                            lanes, count * groups.inputs, there(k), other=blank if source is x else 0
                        )

                    with when(line_exists):
                        for j in range(groups.inputs):
                            for t in reversed(range(step.taps)):
                                n = tap_number + t * step.tap_step
                                if join == "convolve" and other:
                                    weight = (other + (n * groups.inputs + j) * columns + g * groups.outputs).load(
                                        lanes, count * groups.outputs
                                    )
                                for i, total in enumerate(totals):
                                    k = i * step.stride + t * step.dilation
                                    value = load(x, k, n * columns) if join == "fold" else load(x, k)
                                    if join == "convolve":
                                        total.value += groups.spread(value, j) * weight
                                    elif join == "route" and other:
                                        chosen = equal(load(other, k).astype(INT32), as_value(n).astype(INT32))
                                        total.value = where(chosen, total.value + value, total.value)
                                    elif join == "argmax":
                                        wins = ((value >= total.value) | isnan(value)) & (
                                            there(k) is True or in_all_lanes(there(k), lanes)
                                        )
                                        total.value = where(wins, value, total.value)
                                        winners[i].value = where(wins, as_value(n).astype(INT32), winners[i].value)
                                    else:
                                        total.value = (
                                            maximum(total.value, value) if join == "max" else total.value + value
                                        )
                row, head = target_of(steps, spans, [*line, o]), tail.formula.instructions[0].dtype
                rows = [
                    (row + i * step.spacing, r.value.astype(head), exists[i]) for i, r in enumerate(winners or totals)
                ]
                tail.apply(arrays, rows, g * groups.outputs, lanes, count * groups.outputs)


@dataclass(frozen=True)
class Sliding:
    join: Join
    batch: int
    sweeps: tuple[Sweep, ...]
    groups: Groups
    taps: int
    reduces: ClassVar[bool] = True

    @property
    def algorithm(self) -> str:
        return "DEPTHWISE" if self.join == "convolve" else "WINDOW"

    @property
    def summary(self) -> tuple[str, int]:
        terms = self.batch * sum(prod(sweep.outputs) * sweep.taps for sweep in self.sweeps) * self.columns
        return ("", 2 * terms * self.groups.inputs) if self.join == "convolve" else (self.join, terms)

    @property
    def columns(self) -> int:
        return self.groups.count * self.groups.outputs

    def jobs(self, inputs: Sequence[Pointer], epilogue: Epilogue) -> Iterator[Job]:
        groups, other = self.groups, inputs[1] if len(inputs) > 1 else None
        tail = epilogue.tail(self.batch * prod(span.extent for span in self.sweeps[0].spans), self.columns)
        vectors = ceil_div(groups.count, groups.per_vector)
        cycles = [self.batch * prod(s.outputs) * vectors * (s.taps * groups.inputs * 0.7 + 3) for s in self.sweeps]
        cuts = [
            Cut.into(self.batch * prod(s.outputs[:-1]), task_count(c, fixed=epilogue.reduces))
            for s, c in zip(self.sweeps, cycles, strict=True)
        ]
        arrays = epilogue.with_partials(sum(cut.parts for cut in cuts) * self.columns)
        for sweep, cut, cost in zip(self.sweeps, cuts, cycles, strict=True):
            most = target.current().registers // (
                4 if self.join != "argmax" and sweep.steps[-1].taps * groups.inputs < 100 else 8
            )
            launch = _slide(
                self.join,
                sweep.steps,
                groups,
                self.taps,
                _pixels(most, sweep.outputs[-1]),
                tail,
                x=inputs[0],
                other=other,
                arrays=arrays,
                spans=sweep.spans,
                first_tap=sweep.first_tap,
                cut=cut,
            )
            yield Job(launch, cut.parts, cost)
            arrays = arrays.at_part(cut.parts, self.columns)


@kernel
def _filter_gradient(
    steps: tuple[Steps, ...],
    groups: Groups,
    pixels: int,
    *,
    x: Pointer,
    dy: Pointer,
    to: Pointer,
    spans: Sequence[Span],
    cut: Cut,
) -> None:
    lanes, step, span = groups.lanes, steps[-1], spans[-1]
    pitch, columns, kernel_lines = (
        groups.count * groups.inputs,
        groups.count * groups.outputs,
        [s.taps for s in steps[:-1]],
    )
    sums = [(t, j) for j in range(groups.inputs) for t in range(step.taps)]
    size = prod(kernel_lines) * len(sums) * columns
    to, (first, stop) = to + task_index() * size, cut.range(task_index())
    for start, count in pieces(size, lanes):
        (to + start).store(constant(0, x.dtype, lanes), count)
    copies = max(min(8 // len(sums) + 1, pixels), 1)  # of each sum, so that enough chains are under way
    for number in loop(stop, first):
        line = unravel(number, [0, *(s.outputs for s in spans[:-1])])
        for g, count in pieces(groups.count, groups.per_vector):
            for tap in grid(kernel_lines):
                pixel, line_exists = source_of(steps, spans, line, tap)
                with when(line_exists):
                    totals = {key: [Variable(constant(0, x.dtype, lanes)) for _ in range(copies)] for key in sums}
                    for o, left, there, exists in _blocks(step, span, pixels):
                        source, gradient = (
                            x + (pixel + left) * pitch + g * groups.inputs,
                            dy + (number * span.outputs + o) * columns + g * groups.outputs,
                        )
                        load = cache(lambda k: (source + k * pitch).load(lanes, count * groups.inputs, there(k)))  # noqa: B023
                        for i in range(pixels):
                            d = (gradient + i * columns).load(lanes, count * groups.outputs, exists[i])
                            for t, j in sums:
                                total, term = (
                                    totals[t, j][i % copies],
                                    groups.spread(load(i * step.stride + t * step.dilation), j) * d,
                                )
                                total.value = where(
                                    exists[i] is True or in_all_lanes(exists[i], lanes), total.value + term, total.value
                                )
                    for (t, j), parts in totals.items():
                        out = (
                            to
                            + ((ravel(tap, kernel_lines) * step.taps + t) * groups.inputs + j) * columns
                            + g * groups.outputs
                        )
                        out.store(
                            sum((part.value for part in parts), out.load(lanes, count * groups.outputs)),
                            count * groups.outputs,
                        )


@dataclass(frozen=True)
class SlidingFilterGradient:
    """The result is (parts, taps, inputs, groups * outputs)."""

    algorithm: ClassVar[str] = "DEPTHWISE"
    columns: ClassVar[int] = 0
    reduces: ClassVar[bool] = False

    batch: int
    sweep: Sweep
    groups: Groups

    @property
    def summary(self) -> tuple[str, int]:
        return "filter gradient", 2 * self.batch * prod(self.sweep.outputs) * self.sweep.taps * prod(self.groups[:3])

    @property
    def cycles(self) -> float:
        groups = self.groups
        return (
            self.batch
            * prod(self.sweep.outputs)
            * ceil_div(groups.count, groups.per_vector)
            * self.sweep.taps
            * groups.inputs
        )

    @property
    def cut(self) -> Cut:
        return Cut.into(self.batch * prod(self.sweep.outputs[:-1]), task_count(self.cycles, fixed=True))

    def jobs(self, inputs: Sequence[Pointer], epilogue: Epilogue) -> Iterator[Job]:
        sweep, cut = self.sweep, self.cut
        pixels = _pixels(8 if sweep.steps[-1].taps * self.groups.inputs <= 16 else 4, sweep.outputs[-1])
        launch = _filter_gradient(
            sweep.steps,
            self.groups,
            pixels,
            x=inputs[0],
            dy=inputs[1],
            to=epilogue.arrays.stores[0],
            spans=sweep.spans,
            cut=cut,
        )
        yield Job(launch, cut.parts, self.cycles)


def sliding_sweeps(window: Window, backward: bool) -> tuple[Sweep, ...]:
    """The last axis's taps are unrolled, so one with very many is followed by an axis of one pixel."""
    long = window and window[-1].taps > MAX_LINE_TAPS
    return tuple(sweeps(Window([*window, Axis(1, 1, 1)]) if long else window, backward))
