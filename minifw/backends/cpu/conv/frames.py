"""A direct convolution's windows as the rows of the tile's operand A, read where they lie.

A task copies the pixels under its windows only if they need padding, and then once, not once for each tap.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from minifw.backends.sweeps import Span, Stencil, lines, target_of
from minifw.codegen.builder import builder
from minifw.codegen.control import loop, ravel, unravel, vectors
from minifw.codegen.kernel import kernel
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Bool, Int, Size, as_register, at_least, at_most, constant, where, within


class Frame(NamedTuple):
    """The images as the windows see them: with their padding, or as they are where there is none."""

    stencils: Sequence[Stencil]
    spans: Sequence[Span]
    padded: bool

    @classmethod
    def of(cls, stencils: Sequence[Stencil], spans: Sequence[Span]) -> "Frame":
        covered = cls(stencils, spans, True).extents
        overhangs = any(span.pad > 0 or n - span.pad > span.size for span, n in zip(spans, covered, strict=True))
        return cls(stencils, spans, overhangs and all(stencil.taps for stencil in stencils))

    @property
    def extents(self) -> list[Int]:
        return [
            stencil.reach(span.outputs) if self.padded else span.size
            for stencil, span in zip(self.stencils, self.spans, strict=True)
        ]

    @property
    def tap_strides(self) -> list[Int]:
        return [stencil.dilation * prod(self.extents[axis + 1 :]) for axis, stencil in enumerate(self.stencils)]

    def corner(self, output: Sequence[Int]) -> Int:
        """The pixel under the first tap of the window at (image, *axes)."""
        axes = zip(output[1:], self.stencils, self.spans, strict=True)
        positions = [o * stencil.stride - (0 if self.padded else span.pad) for o, stencil, span in axes]
        return ravel([output[0], *positions], [0, *self.extents])

    def under(self, first: Int, stop: Int) -> tuple[Size, Size]:
        """The range of pixels that holds a range of windows."""
        low, high = (self.corner(unravel(n, [0, *(span.outputs for span in self.spans)])) for n in (first, stop - 1))
        return low, high + sum((s.taps - 1) * n for s, n in zip(self.stencils, self.tap_strides, strict=True)) + 1


@kernel
def copy_padded(
    stencils: tuple[Stencil, ...],
    pitch: int,
    *,
    fill: Pointer | None,
    x: Pointer,
    to: Pointer,
    spans: Sequence[Span],
    rows: Sequence[Int],
    channels: Sequence[Int] | None,
) -> None:
    """The pixels under a range of windows, padded with 0 or `fill`. Of each, all or a range of its `channels`."""
    frame = Frame(stencils, spans, True)
    lanes = builder().target.lanes(x.dtype)
    last = spans[-1]
    padding = fill.splat(lanes) if fill else constant(0, x.dtype, lanes)

    def elements(left: Int, right: Int) -> Iterator[tuple[Int, Int]]:
        if channels is None:
            yield from vectors(right * pitch, left * pitch, lanes)
            return
        for pixel in loop(right, left):
            yield from ((pixel * pitch + c, count) for c, count in vectors(channels[1], channels[0], lanes))

    low, high = frame.under(*rows)
    for (image, *outer), left, right, origin in lines(frame.extents, low, high):
        positions = [i - span.pad for i, span in zip(outer, spans, strict=False)]
        exists: Bool = True
        for i, span in zip(positions, spans, strict=False):
            exists = within(i, span.size) & exists
        start = at_most(at_least(last.pad, left), right)
        end = where(exists, at_least(at_most(last.pad + last.size, right), start), start)
        source = x + ravel([image, *positions, -last.pad], [0, *(span.size for span in spans)]) * pitch
        line = to + (origin - low) * pitch
        for i, count in elements(start, end):
            (line + i).store((source + i).load(lanes, count), count)
        for a, b in ((left, start), (end, right)):
            for i, count in elements(a, b):
                (line + i).store(padding, count)


def fill_tables(frame: Frame, pitch: int, rows: Sequence[Int], sources: Pointer, targets: Pointer | None) -> None:
    """For each of a range of windows: its first element, and its row in the result."""
    low = frame.under(*rows)[0] if frame.padded else 0
    for line, left, right, origin in lines([span.outputs for span in frame.spans], *rows):
        for o in loop(right, left):
            (sources + (origin + o - rows[0])).store(as_register((frame.corner([*line, o]) - low) * pitch))
            if targets:
                (targets + (origin + o - rows[0])).store(
                    as_register(target_of(frame.stencils, frame.spans, [*line, o]))
                )
