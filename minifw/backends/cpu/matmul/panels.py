"""A convolution's filters as the tile's operand B: one panel for each group, slab and block of columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import NamedTuple

from minifw.backends.cpu.conv.packing import Filter, Slab, pack_filter
from minifw.backends.cpu.conv.winograd.transforms import Winograd, transform_filter
from minifw.backends.cpu.tasks import Cut, scratch, task_count
from minifw.codegen.control import loop, piece_length, unravel
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.ir.sink import Sink
from minifw.compiler.rounding import ceil_div, round_up
from minifw.tensor_types import DType


class Panels(NamedTuple):
    """A panel is (taps, channels, columns), or after Winograd's transform (planes, channels, columns)."""

    slab: Slab
    strides: Filter
    groups: int
    group_stride: int
    columns: int
    """In each group."""
    width: int
    lanes: int
    winograd: Winograd | None

    @property
    def blocks(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.groups, prod(self.slab.counts), self.blocks

    @property
    def pixel(self) -> int:
        """The channels of the input."""
        return self.groups * self.slab.all_channels

    @property
    def planes(self) -> int:
        return self.winograd.planes if self.winograd else 1

    @property
    def depth(self) -> int:
        """Of one product."""
        return self.slab.channels if self.winograd else self.slab.depth

    def column(self, group: Int, block: Int) -> Int:
        return group * self.columns + block * self.width

    @property
    def plane(self) -> int:
        """The odd vector keeps the planes out of each other's cache sets."""
        return self.slab.channels * self.width + self.lanes

    def size(self, transformed: bool) -> int:
        return self.winograd.planes * self.plane if self.winograd and transformed else self.slab.depth * self.width

    def source(self, w: Pointer, group: Int, slab: Int, block: Int) -> Pointer:
        """The lowest address that a panel is gathered from, if its taps run forwards or it has all of them."""
        corner, channel = self.slab.corner(slab)
        strides = self.strides
        steps = self.slab.steps
        lowest = [
            (t + (n - 1) * (step.tap_step < 0)) * step.tap_step
            for t, n, step in zip(corner, self.slab.box, steps, strict=True)
        ]
        start = group * self.group_stride + block * self.width * strides.column
        return w + (start + channel * strides.channel + sum(lowest) * strides.tap)

    @property
    def source_rows(self) -> tuple[int, int]:
        """The number of evenly spaced rows that a panel is gathered from, and their stride."""
        strides = self.strides
        taps = prod(self.slab.box)
        count, stride = (self.width, strides.column) if strides.channel == 1 else (self.slab.channels, strides.channel)
        return (count * taps, strides.tap) if stride == taps * strides.tap else (count, stride)

    def gather(self, w: Pointer, to: Pointer, group: Int, slab: Int, block: Int, width: int) -> None:
        source = w + group * self.group_stride + block * (self.width * self.strides.column)
        pack_filter(self.slab, self.strides, width, w=source, to=to, index=slab).call()

    def transform(self, panel: Pointer, to: Pointer, width: int) -> None:
        assert self.winograd
        size = self.slab.channels * round_up(width, self.lanes)
        transform_filter(self.winograd, size, self.plane, w=panel, to=to).call()


@kernel
def _pack(panels: Panels, transformed: bool, *, w: Pointer, to: Pointer, spare: Pointer, cut: Cut) -> None:
    first, stop = cut.range(task_index())
    for number in loop(stop, first):
        group, slab, block = unravel(number, panels.counts)
        panel = to + number * panels.size(transformed)
        for width in piece_length(block * panels.width, panels.columns, panels.width):
            panels.gather(w, spare if transformed else panel, group, slab, block, width)
            if transformed:
                panels.transform(spare, panel, width)


@dataclass(frozen=True)
class PackedFilter(Kernel):
    """All the panels of each sweep, which starts at a tap of its own. It is kept for as long as the weight is."""

    sweeps: tuple[tuple[Panels, int], ...]
    transformed: bool
    dtype: DType

    @property
    def summary(self) -> Summary:
        return Summary("PACK", "filter")

    @property
    def starts(self) -> list[int]:
        """Of each sweep's panels, and lastly their end."""
        sizes = [prod(panels.counts) * panels.size(self.transformed) for panels, _ in self.sweeps]
        return list(accumulate(sizes, initial=0))

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        w = inputs[0].view(self.dtype)
        to = sink.target
        for (panels, tap), start in zip(self.sweeps, self.starts, strict=False):
            cycles = prod(panels.counts) * panels.size(self.transformed) / 4
            cut = Cut.into(prod(panels.counts), task_count(cycles))
            spare = scratch(self.dtype, panels.size(False))
            if cycles:
                first = w + tap * panels.strides.tap
                yield _pack(panels, self.transformed, w=first, to=to + start, spare=spare, cut=cut).over(
                    cut.parts, cycles
                )
