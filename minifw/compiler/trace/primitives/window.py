"""The N-dimensional geometry that convolution, pooling, Im2Col and their gradients share."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from minifw.tensor_types import Shape

Index = tuple[slice, ...]


class Axis(NamedTuple):
    """Along one axis, tap `t` of window `o` lies at `o * stride + t * dilation - pad`.

    A position outside [0, size) is padding. The trailing pad is implied by `outputs`.
    """

    size: int
    outputs: int
    taps: int
    stride: int = 1
    dilation: int = 1
    pad: int = 0


class Window(tuple[Axis, ...]):
    """One `Axis` for each spatial dimension."""

    @property
    def input_shape(self) -> Shape:
        return tuple(axis.size for axis in self)

    @property
    def output_shape(self) -> Shape:
        return tuple(axis.outputs for axis in self)

    @property
    def kernel(self) -> Shape:
        return tuple(axis.taps for axis in self)

    @property
    def taps(self) -> int:
        return prod(self.kernel)

    @property
    def is_whole(self) -> bool:
        """There is one window, and it is the image."""
        return all((axis.outputs, axis.taps, axis.dilation, axis.pad) == (1, axis.size, 1, 0) for axis in self)


def axis_overlaps(axis: Axis) -> Iterator[tuple[int, slice, slice]]:
    """Each tap that is ever inside the input, with the windows in which it is and its positions there."""
    for tap in range(axis.taps):
        offset = tap * axis.dilation - axis.pad
        first = max(-(offset // axis.stride), 0)
        last = min((axis.size - 1 - offset) // axis.stride, axis.outputs - 1)
        if first <= last:
            positions = slice(first * axis.stride + offset, last * axis.stride + offset + 1, axis.stride)
            yield tap, slice(first, last + 1), positions


def overlaps(window: Window) -> Iterator[tuple[int, Index, Index]]:
    """`axis_overlaps` over all axes: the row-major number of a tap, and indices into channels-last y and x."""
    for parts in product(*map(axis_overlaps, window)):
        taps, windows, positions = zip(*parts, strict=True)
        number = 0
        for axis, tap in zip(window, taps, strict=True):
            number = number * axis.taps + tap
        yield number, (slice(None), *windows), (slice(None), *positions)


def blocks(batch: int, window: Window, limit: int) -> Iterator[tuple[Index, Window]]:
    """Cut the windows of a batch into boxes of at most `limit`: each one's index into y, and its own geometry."""
    cuts: list[list[slice]] = []
    for count in reversed((batch, *window.output_shape)):
        step = max(min(limit, count), 1)
        cuts.insert(0, [slice(start, min(start + step, count)) for start in range(0, count, step)])
        limit //= step
    for box in product(*cuts):
        pairs = zip(window, box[1:], strict=True)
        yield box, Window(a._replace(outputs=s.stop - s.start, pad=a.pad - s.start * a.stride) for a, s in pairs)
