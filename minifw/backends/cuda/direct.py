"""Convolution without matrices, for depthwise and narrow groups, and for int8.

A thread takes one channel and a run of outputs along the last axis. It loads the inputs under that run once for
all the taps along the axis, so a 31-tap row costs 77 loads for 496 multiply-adds. A warp takes neighbouring
channels, and a block's warps take neighbouring rows, whose inputs overlap and so stay in the first-level cache.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import gcd, prod

from minifw import tuning
from minifw.backends.cuda.threads import WARP, thread
from minifw.backends.epilogue import Epilogue
from minifw.backends.problem import Problem
from minifw.backends.sweeps import Sweep, source_of, sweeps, target_of
from minifw.codegen.control import Variable, grid, loop, pieces, ravel, unravel, when
from minifw.codegen.kernel import Address, Launch, kernel
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, Register, as_register, at_least, at_most, constant, multiply_add, within
from minifw.compiler.ir.kernel import Kernel, Rows, Summary
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.rounding import ceil_div
from minifw.compiler.trace.primitives.window import Axis, Window
from minifw.tensor_types import DType, Shape


def _sweeps(p: Problem) -> list[Sweep]:
    """A last axis that is too long to unroll is looped over, like the others."""
    long = p.window[-1].taps > tuning.GPU_UNROLLED_TAPS
    return sweeps(Window([*p.window, *[Axis(1, 1, 1)] * long]), p.backward)


def _run(sweep: Sweep) -> int:
    """The outputs that a thread takes: a row in equal pieces, which are longer where there are more taps to share."""
    outputs = sweep.outputs[-1]
    most = tuning.GPU_MAX_RUN if sweep.stencils[-1].taps > tuning.GPU_FEW_TAPS else tuning.GPU_MAX_RUN // 2
    return ceil_div(outputs, ceil_div(outputs, most))


def _side_by_side(channels: int) -> int:
    """How many channels go to consecutive threads."""
    return tile if (tile := gcd(channels, WARP)) >= tuning.GPU_SECTOR else channels


@dataclass(frozen=True)
class _Direct(Kernel):
    problem: Problem
    algorithm: str
    dtype: DType
    """Of the sums. The operands may be narrower."""
    rectify: bool
    """Apply Relu to the first operand."""

    @property
    def summary(self) -> Summary:
        return Summary(self.algorithm, self.problem.primitive.name, self.problem.work, "channels-last")

    def line(self, sweep: Sweep, start: Pointer, pitch: int, first: Int) -> Callable[[int, int], Register]:
        """The input for each (output after `first`, tap) along the last axis. Each is loaded once."""
        stencil = sweep.stencils[-1]
        span = sweep.spans[-1]
        origin = first * stencil.stride - span.pad

        @cache
        def at(k: int) -> Register:
            x = (start + (origin + k) * pitch).load(when=within(origin + k, span.size)).astype(self.dtype)
            return as_register(at_least(x, 0)) if self.rectify else x

        return lambda output, tap: at(output * stencil.stride + tap * stencil.dilation)


class Direct(_Direct):
    """The forward pass or the data gradient. The filter is (tap, channel that a group reads, channel written)."""

    @property
    def columns(self) -> int:
        return self.problem.shapes[2][-1]

    @property
    def rows(self) -> Rows:
        return Rows(self.columns)

    def threads(self, sweep: Sweep) -> Shape:
        *rows, outputs = sweep.outputs
        tile = _side_by_side(self.columns)
        return self.problem.batch, self.columns // tile, ceil_div(outputs, _run(sweep)), *rows, tile

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        for sweep in _sweeps(self.problem):
            launch = convolve(self, sweep, Epilogue.by_elements(sink), x=inputs[0], w=inputs[1], arrays=sink.arrays)
            yield launch.over(prod(self.threads(sweep))).as_piece()


@kernel
def convolve(d: Direct, sweep: Sweep, epilogue: Epilogue, *, x: Pointer, w: Pointer, arrays: Arrays) -> None:
    stencils, spans, first_tap = sweep
    reads, writes = d.problem.sides
    run = _run(sweep)
    threads = d.threads(sweep)
    pitch = d.problem.groups * reads
    for image, tile, piece, *row, member in thread(threads):
        channel = tile * threads[-1] + member
        first = piece * run
        sums = [Variable(constant(0, d.dtype)) for _ in range(run)]
        for taps in grid([stencil.taps for stencil in stencils[:-1]]):
            pixel, exists = source_of(stencils, spans, [image, *row], taps)
            tap = first_tap + sum(t * stencil.tap_step for t, stencil in zip(taps, stencils, strict=False))
            with when(exists):
                for c in loop(reads):
                    inputs = d.line(sweep, x + pixel * pitch + channel // writes * reads + c, pitch, first)
                    for t in range(stencils[-1].taps):
                        weight = (w + ((tap + t * stencils[-1].tap_step) * reads + c) * d.columns + channel).load()
                        for o, total in enumerate(sums):
                            total.value = multiply_add(inputs(o, t), weight.astype(d.dtype), total.value)
        for o, total in enumerate(sums):
            with when(o < sweep.outputs[-1] - (threads[2] - 1) * run or first + o < sweep.outputs[-1]):
                position = target_of(stencils, spans, [image, *row, first + o]) * d.columns + channel
                epilogue.compute_one(arrays, position, result=total.value)


class DirectFilterGradient(_Direct):
    """Each part sums over some lines of dy. A thread keeps the sums for one row of taps."""

    @property
    def sweep(self) -> Sweep:
        return _sweeps(self.problem)[0]

    @property
    def lines(self) -> Shape:
        return self.problem.batch, *self.sweep.outputs[:-1]

    @property
    def lines_per_part(self) -> int:
        p = self.problem
        threads = prod(p.shapes[2]) // self.sweep.stencils[-1].taps
        return ceil_div(prod(self.lines), ceil_div(tuning.GPU_ENOUGH_THREADS, threads))

    @property
    def shape(self) -> Shape:
        p = self.problem
        return ceil_div(prod(self.lines), self.lines_per_part), *p.window.kernel, p.channels, p.groups * p.filters

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        launch = filter_gradient(self, x=inputs[0], dy=inputs[1], dw=sink.target)
        yield launch.over(prod(self.shape) // self.sweep.stencils[-1].taps)


@kernel
def filter_gradient(d: DirectFilterGradient, *, x: Pointer, dy: Pointer, dw: Pointer) -> None:
    p = d.problem
    sweep = d.sweep
    parts = d.shape[0]
    filters = d.shape[-1]
    *outer_taps, width = [stencil.taps for stencil in sweep.stencils]
    side = _side_by_side(filters)
    pitch = p.groups * p.channels
    outputs = sweep.outputs[-1]
    for tile, part, *taps, c, member in thread([filters // side, parts, *outer_taps, p.channels, side]):
        m = tile * side + member
        sums = [Variable(constant(0, d.dtype)) for _ in range(width)]
        for row in loop(at_most((part + 1) * d.lines_per_part, prod(d.lines)), part * d.lines_per_part):
            pixel, exists = source_of(sweep.stencils, sweep.spans, unravel(row, d.lines), taps)
            with when(exists):
                for first, run in pieces(outputs, _run(sweep)):
                    inputs = d.line(sweep, x + pixel * pitch + m // p.filters * p.channels + c, pitch, first)
                    for o in range(run):
                        slope = (dy + (row * outputs + first + o) * filters + m).load().astype(d.dtype)
                        for t, total in enumerate(sums):
                            total.value = multiply_add(inputs(o, t), slope, total.value)
        for t, total in enumerate(sums):
            (dw + ravel([part, *taps, t, c, m], [parts, *outer_taps, width, p.channels, filters])).store(total.value)
