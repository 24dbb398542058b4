"""Pooling, Im2Col and their gradients. Each thread gathers one vector of channels of the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

from minifw.backends.cuda.loops import lanes_for
from minifw.backends.cuda.threads import thread
from minifw.backends.epilogue import Epilogue
from minifw.backends.operations import neutral
from minifw.codegen.control import Variable, loop, ravel, unravel, when
from minifw.codegen.kernel import Address, Launch, kernel
from minifw.codegen.maths import isnan, maximum
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Bool, Int, Register, as_register, at_least, at_most, constant, equal, where, within
from minifw.compiler.ir.kernel import Kernel, Rows, Summary
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.trace.primitives.window import Axis, Window
from minifw.tensor_types import INT32, DType, Shape

Join = Literal["unfold", "fold", "sum", "spread", "max", "argmax", "route"]
"""`spread` is the gradient of `sum`. `route` gives dy to the tap that `argmax` found."""


def _positions(axis: Axis, output: Int) -> Iterator[tuple[Int, Int]]:
    """The positions inside one window, with their taps."""
    start = output * axis.stride - axis.pad
    first = (at_least(-start, 0) + axis.dilation - 1) // axis.dilation
    stop = (axis.size - start + axis.dilation - 1) // axis.dilation
    for tap in loop(at_most(stop, axis.taps), first):
        yield start + tap * axis.dilation, tap


def _windows(axis: Axis, position: Int) -> Iterator[tuple[Int, Int]]:
    """The windows that hold one position, with the tap that it is in each."""
    reach = position + axis.pad
    first = (at_least(reach - (axis.taps - 1) * axis.dilation, 0) + axis.stride - 1) // axis.stride
    for output in loop(at_most(reach // axis.stride + 1, axis.outputs), first):
        gap = reach - output * axis.stride
        with when(equal(gap % axis.dilation, 0)):
            yield output, gap // axis.dilation


def _sources(axes: Sequence[Axis], at: Sequence[Int], back: bool, pixel: Int, tap: Int) -> Iterator[tuple[Int, Int]]:
    """The pixels that the result's pixel `at` gathers, each with its tap, in row-major order."""
    if not axes:
        yield pixel, tap
        return
    axis = axes[0]
    for i, t in (_windows if back else _positions)(axis, at[0]):
        extent = axis.outputs if back else axis.size
        yield from _sources(axes[1:], at[1:], back, pixel * extent + i, tap * axis.taps + t)


@dataclass(frozen=True)
class Gather(Kernel):
    join: Join
    batch: int
    window: Window
    channels: int
    dtype: DType
    """Of the arithmetic. Inputs may be narrower."""
    groups: int = 1
    """Columns are (pixel, group, tap, channel), which makes each group's a matrix."""

    @property
    def backward(self) -> bool:
        return self.join in ("fold", "spread", "route")

    @property
    def shape(self) -> Shape:
        image = self.window.input_shape if self.backward else self.window.output_shape
        return (self.batch, *image, *[self.window.taps] * (self.join == "unfold"), self.channels)

    @property
    def rows(self) -> Rows:
        return Rows(self.channels)

    @property
    def summary(self) -> Summary:
        work = self.batch * prod(self.window.output_shape) * self.window.taps * self.channels
        return Summary("WINDOW", self.join, work, "channels-last")

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        lanes = lanes_for(sink, self.channels // self.groups)
        launch = (unfold if self.join == "unfold" else gather)(
            self, Epilogue.by_elements(sink), lanes, xs=inputs, arrays=sink.arrays
        )
        yield launch.over(prod(self.shape) // lanes)


@kernel
def unfold(g: Gather, epilogue: Epilogue, lanes: int, *, xs: Sequence[Pointer], arrays: Arrays) -> None:
    width = g.channels // g.groups
    for [i] in thread([prod(g.shape) // lanes]):
        extents = [g.batch, *g.window.output_shape, g.groups, g.window.taps, width // lanes]
        pixel, *outputs, group, tap, j = unravel(i, extents)
        inside: Bool = True
        for axis, o, t in zip(g.window, outputs, unravel(tap, g.window.kernel), strict=True):
            position = o * axis.stride + t * axis.dilation - axis.pad
            pixel = pixel * axis.size + position
            inside = within(position, axis.size) & inside
        x = (xs[0] + pixel * g.channels + group * width + j * lanes).load(lanes, when=inside)
        epilogue.compute_one(arrays, i * lanes, lanes, x.astype(g.dtype))


@kernel
def gather(g: Gather, epilogue: Epilogue, lanes: int, *, xs: Sequence[Pointer], arrays: Arrays) -> None:
    width = g.channels // g.groups
    for [i] in thread([prod(g.shape) // lanes]):
        image, *at, group, j = unravel(i, [*g.shape[:-1], g.groups, width // lanes])
        total = Variable(neutral("maximum" if "max" in g.join else "add", g.dtype, lanes))
        winner = Variable(constant(-1, INT32, lanes))
        for pixel, tap in _sources(g.window, at, g.backward, image, 0):
            row = ravel([pixel, group, tap], [0, g.groups, g.window.taps]) if g.join == "fold" else pixel
            x = (xs[0] + row * width + j * lanes).load(lanes).astype(g.dtype)
            best = total.value
            number: Register = as_register(tap).astype(INT32)
            if g.join == "argmax":  # the first NaN, or else the first maximum
                wins = (x > best) | (isnan(x) & ~isnan(best)) | (winner.value < 0)
                winner.value = where(wins, number, winner.value)
            elif g.join == "route":
                x = where(equal((xs[1] + row * width + j * lanes).load(lanes), number), x, 0.0)
            total.value = maximum(best, x) if "max" in g.join else best + x
        epilogue.compute_one(arrays, i * lanes, lanes, (winner if g.join == "argmax" else total).value)
