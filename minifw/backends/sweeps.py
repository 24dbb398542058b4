"""A window operation, or its data gradient, as sweeps that gather each output from a regular grid of inputs.

A forward pass is one sweep. The data gradient at stride s is s sweeps along each axis, one for each phase
of the outputs, with only the taps that reach that phase. So it never multiplies by the zeros between inputs.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from minifw import tuning
from minifw.codegen.control import Variable, as_long_as, ravel, unravel
from minifw.codegen.values import Bool, Int, Size, at_most, within
from minifw.compiler.trace.primitives.window import Axis, Window


class Stencil(NamedTuple):
    """What a model fixes about one axis. Tap `t` is `tap_step * t` after the sweep's first tap in the kernel."""

    taps: int
    stride: int
    dilation: int
    tap_step: int
    spacing: int

    def reach(self, outputs: Size) -> Size:
        """The inputs from the first to the last that so many neighbouring outputs read."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1


class Span(NamedTuple):
    """What follows from the image. Output `o` goes to `phase + o * spacing` of the result's `extent`."""

    size: Size
    outputs: Size
    pad: Size
    phase: Size
    extent: Size


class Sweep(NamedTuple):
    stencils: tuple[Stencil, ...]
    spans: tuple[Span, ...]
    first_tap: int

    @property
    def taps(self) -> int:
        return prod(stencil.taps for stencil in self.stencils)

    @property
    def outputs(self) -> list[int]:
        return [span.outputs for span in self.spans]

    @property
    def is_pointwise(self) -> bool:
        """Each output reads the input at its own position."""
        pairs = zip(self.stencils, self.spans, strict=True)
        return all((s.taps, s.stride, span.pad, span.size) == (1, 1, 0, span.outputs) for s, span in pairs)


def _forward(axis: Axis, tap_step: int) -> Iterator[tuple[Stencil, Span, int]]:
    stencil = Stencil(axis.taps, axis.stride, axis.dilation, tap_step, 1)
    yield stencil, Span(axis.size, axis.outputs, axis.pad, 0, axis.outputs), 0


def _backward(axis: Axis, tap_step: int) -> Iterator[tuple[Stencil, Span, int]]:
    """dx[i] takes dy[(i + pad - t * dilation) / stride] for each tap t at which that is a whole number."""
    common = gcd(axis.stride, axis.dilation)
    for phase in range(min(axis.stride, axis.size)):
        taps = [t for t in range(axis.taps) if (phase + axis.pad - t * axis.dilation) % axis.stride == 0]
        last = taps[-1] if taps else 0
        pad = (last * axis.dilation - phase - axis.pad) // axis.stride
        stencil = Stencil(len(taps), 1, axis.dilation // common, -axis.stride // common * tap_step, axis.stride)
        outputs = len(range(phase, axis.size, axis.stride))
        yield stencil, Span(axis.outputs, outputs, pad, phase, axis.size), last * tap_step


@lru_cache(maxsize=tuning.REMEMBERED_LAYERS)
def sweeps(window: Window, backward: bool) -> list[Sweep]:
    along = _backward if backward else _forward
    axes = [along(axis, prod(window.kernel[i + 1 :])) for i, axis in enumerate(window)]
    found = []
    for parts in product(*axes):
        stencils, spans, first_taps = zip(*parts, strict=True)
        found.append(Sweep(stencils, spans, sum(first_taps)))
    return found


def backward_sweep_count(window: Window) -> int:
    """Without making them, since they may be very many."""
    return prod(min(axis.stride, axis.size) for axis in window)


def source_of(
    stencils: Sequence[Stencil], spans: Sequence[Span], output: Sequence[Int], tap: Sequence[Int]
) -> tuple[Int, Bool]:
    """For (image, *outer axes) of an output and an outer tap: the first pixel of the input line, and if it exists."""
    line: Int = output[0]
    exists: Bool = True
    for stencil, span, o, t in zip(stencils, spans, output[1:], tap, strict=False):
        position = o * stencil.stride - span.pad + t * stencil.dilation
        line = line * span.size + position
        exists = within(position, span.size) & exists
    return line * spans[-1].size, exists


def target_of(stencils: Sequence[Stencil], spans: Sequence[Span], output: Sequence[Int]) -> Int:
    """The result's row for the coordinates (image, *axes) of an output."""
    positions = [span.phase + o * stencil.spacing for stencil, span, o in zip(stencils, spans, output[1:], strict=True)]
    return ravel([output[0], *positions], [0, *(span.extent for span in spans)])


def lines(extents: Sequence[Int], first: Int, stop: Int) -> Iterator[tuple[list[Int], Int, Int, Int]]:
    """The pixels numbered from `first` to `stop` in a batch of images, line by line.

    Yields (image, *outer axes), the range along the last axis, and the number of the line's pixel 0.
    """
    done = Variable(first)
    with as_long_as(lambda: done.value < stop):
        number = done.value
        *line, left = unravel(number, [0, *extents])
        right = at_most(left + (stop - number), extents[-1])
        yield line, left, right, number - left
        done.value = number + (right - left)
