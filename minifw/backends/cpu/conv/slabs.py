"""The axis that a convolution sums over, cut into slabs, and the copies that lay windows and filters out by them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple, Self

from minifw import tuning
from minifw.backends.cpu.loops.transpose import transpose_block
from minifw.backends.cpu.matmul.packing import Strides, copy_block, copy_run, slab_size
from minifw.backends.cpu.matmul.panels import Panels
from minifw.backends.cpu.matmul.transposed import Slabs
from minifw.backends.problem import Problem
from minifw.backends.sweeps import Span, Stencil, lines, source_of
from minifw.codegen import target
from minifw.codegen.builder import builder
from minifw.codegen.control import cases, grid, loop, pieces, ravel, unravel
from minifw.codegen.kernel import kernel
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, within
from minifw.compiler.rounding import round_up


class Slab(NamedTuple):
    """A block of the (tap, channel) axis: a box of taps, and some channels of each."""

    stencils: tuple[Stencil, ...]
    all_channels: int
    box: tuple[int, ...]
    channels: int

    @classmethod
    @lru_cache(maxsize=tuning.REMEMBERED_LAYERS)
    def within(cls, limit: int, stencils: tuple[Stencil, ...], channels: int, lanes: int) -> "Slab":
        """The largest that is one of equal parts and near or below `limit`. It is contiguous in a filter."""
        box = [1] * len(stencils)
        for axis in reversed(range(len(stencils))):
            if prod(box) * stencils[axis].taps * channels > limit:
                break
            box[axis] = stencils[axis].taps
        return cls(stencils, channels, tuple(box), slab_size(channels, limit, lanes))

    @classmethod
    def of_all_taps(cls, stencils: tuple[Stencil, ...], all_channels: int, channels: int) -> "Slab":
        return cls(stencils, all_channels, tuple(stencil.taps for stencil in stencils), channels)

    @property
    def depth(self) -> int:
        return prod(self.box) * self.channels

    @property
    def counts(self) -> list[int]:
        boxes = [stencil.taps // n if n else 1 for stencil, n in zip(self.stencils, self.box, strict=True)]
        return [*boxes, self.all_channels // self.channels]

    def corner(self, index: Int) -> tuple[list[Int], Int]:
        """The first tap and channel of one of the slabs."""
        *boxes, part = unravel(index, self.counts)
        return [i * n for i, n in zip(boxes, self.box, strict=True)], part * self.channels


def _taps(box: Sequence[int]) -> Iterator[tuple[Int, ...]]:
    return product(*map(range, box)) if prod(box) <= tuning.UNROLLED_COPIES else grid(box)


@kernel
def pack_windows(
    slab: Slab,
    pitch: int,
    to_pitch: int,
    *,
    x: Pointer,
    to: Pointer,
    spans: Sequence[Span],
    index: Int,
    rows: Sequence[Int],
) -> None:
    """One slab of a range of windows, a row each. Pixels of `x` are `pitch` apart."""
    lanes = builder().target.lanes(x.dtype)
    corner, channel = slab.corner(index)
    stencil = slab.stencils[-1]
    span = spans[-1]
    *outer_box, width = slab.box
    run = width * slab.channels
    # A few channels would fill no vector, so the taps of a line are copied as one run.
    is_contiguous = stencil.dilation == 1 and slab.channels == pitch
    joins = is_contiguous and slab.channels % lanes > 0 and run <= tuning.UNROLLED_COPIES * lanes
    for line, left, right, origin in lines([span.outputs for span in spans], *rows):
        for o in loop(right, left):
            row = to + (origin + o - rows[0]) * to_pitch
            position = o * stencil.stride - span.pad + corner[-1] * stencil.dilation
            for is_joined in cases(joins and (position >= 0) & (position + width <= span.size)):
                for tap in _taps(outer_box):
                    outer_tap = [a + b for a, b in zip(corner, tap, strict=False)]
                    pixel, exists = source_of(slab.stencils, spans, line, outer_tap)
                    source = x + channel + pixel * pitch + position * pitch
                    out = row + ravel(tap, outer_box) * run
                    if is_joined:
                        copy_run(source, out, run, exists)
                        continue
                    for t in loop(width):
                        there = within(position + t * stencil.dilation, span.size) & exists
                        copy_run(source + t * (stencil.dilation * pitch), out + t * slab.channels, slab.channels, there)


def _gather_taps(slab: Slab, strides: Strides, width: int, w: Pointer, to: Pointer) -> None:
    """From a filter whose taps lie together, for a slab that has them all, forwards or backwards."""
    lanes = builder().target.lanes(w.dtype)
    pitch = round_up(width, lanes)
    taps = prod(slab.box)
    step = slab.stencils[-1].tap_step
    lowest = 0 if step > 0 else taps - 1
    plane = slab.channels * pitch
    for k in loop(slab.channels):
        for j, columns in pieces(width, lanes):
            for t, count in pieces(taps, lanes):
                source = w + (k * strides.row + j * strides.column + t - lowest)
                first = to + ((lowest + t * step) * plane + k * pitch + j)
                transpose_block(source, strides.column, first, step * plane, columns, count, pads=True)


@kernel
def _gather_filter(
    slab: Slab, strides: Strides, tap_stride: int, width: int, *, w: Pointer, to: Pointer, index: Int
) -> None:
    """One slab of `width` columns, as (taps, channels, columns)."""
    corner, channel = slab.corner(index)
    pitch = round_up(width, builder().target.lanes(w.dtype))
    if 1 not in strides:
        _gather_taps(slab, strides, width, w + channel * strides.row, to)
        return
    is_contiguous = strides.row == 1 and tap_stride == slab.channels and slab.stencils[-1].tap_step == 1
    box = (1,) * len(slab.box) if is_contiguous else slab.box
    rows = slab.depth if is_contiguous else slab.channels
    for tap in grid(box):
        number = sum((a + b) * stencil.tap_step for a, b, stencil in zip(corner, tap, slab.stencils, strict=True))
        source = w + number * tap_stride + channel * strides.row
        copy_block(source, strides, to + ravel(tap, box) * (rows * pitch), rows, width)


@dataclass(frozen=True)
class FilterPanels(Panels):
    """Of a filter. A panel's rows are the (tap, channel) pairs of a slab."""

    slab: Slab
    strides: Strides
    """Between channels, and between columns."""
    tap_stride: int
    group_stride: int

    @classmethod
    def of(cls, p: Problem, slab: Slab, depth: int, width: int, *others: Any) -> Self:
        """`others` are the fields of a subclass."""
        one_filter = p.window.taps * p.channels
        strides = Strides(one_filter, 1) if p.backward else Strides(1, one_filter)
        sizes = p.groups, prod(slab.counts), depth, p.sides[1], width, target.current().lanes(p.dtype)
        return cls(*sizes, slab, strides, p.channels, p.filters * one_filter, *others)

    def with_taps_together(self, p: Problem) -> Self:
        """Of a filter in the order NCHW, as PyTorch keeps it."""
        strides = Strides(*(p.window.taps if stride == 1 else stride for stride in self.strides))
        return replace(self, strides=strides, tap_stride=1)

    @property
    def pixel(self) -> int:
        """The channels of the input."""
        return self.groups * self.slab.all_channels

    @property
    def gathered_size(self) -> int:
        return self.slab.depth * self.width

    def source(self, b: Pointer, group: Int, slab: Int, block: Int) -> Pointer:
        """It is exact if the taps run forwards, or the slab has all of them."""
        corner, channel = self.slab.corner(slab)
        lowest_taps = [
            (t + (n - 1 if stencil.tap_step < 0 else 0)) * stencil.tap_step
            for t, n, stencil in zip(corner, self.slab.box, self.slab.stencils, strict=True)
        ]
        start = group * self.group_stride + block * self.width * self.strides.column
        return b + (start + channel * self.strides.row + sum(lowest_taps) * self.tap_stride)

    @property
    def source_rows(self) -> tuple[int, int]:
        taps = prod(self.slab.box)
        row, column = self.strides
        count, stride = (self.width, column) if row <= column else (self.slab.channels, row)
        return (count * taps, self.tap_stride) if stride == taps * self.tap_stride else (count, stride)

    def gather(self, b: Pointer, to: Pointer, group: Int, slab: Int, block: Int, width: int) -> None:
        w = b + group * self.group_stride + block * (self.width * self.strides.column)
        _gather_filter(self.slab, self.strides, self.tap_stride, width, w=w, to=to, index=slab).call()


@dataclass(frozen=True)
class WindowSlabs(Slabs):
    """A row for each window, as the operand B of a filter's gradient. Their geometry is the sweep's spans."""

    slab: Slab

    @property
    def is_input(self) -> bool:
        return False

    def pack(self, b: Pointer, to: Pointer, to_pitch: int, slab: Int, terms: tuple[Int, Int], geometry: Any) -> None:
        pack_windows(self.slab, self.pitch, to_pitch, x=b, to=to, spans=geometry, index=slab, rows=terms).call()
