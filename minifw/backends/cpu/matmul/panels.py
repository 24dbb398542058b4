"""The operand B as panels: one for each group, slab of the summed axis, and block of columns."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod

from minifw import tuning
from minifw.backends.cpu.matmul.packing import Strides, copy_block
from minifw.backends.cpu.tasks import Cut, scratch, task_count
from minifw.codegen.control import loop, piece_length, unravel
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.ir.sink import Sink
from minifw.compiler.rounding import ceil_div
from minifw.compiler.trace.symbolic import Symbolic, call_kernel
from minifw.tensor_types import DType


@dataclass(frozen=True)
class Panels(ABC):
    """A panel is (depth, width), in rows of whole vectors. A subclass knows where its elements come from."""

    groups: int
    slabs: int
    depth: int
    """Of one slab."""
    columns: int
    """In each group."""
    width: int
    """Of one block."""
    lanes: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.groups, self.slabs, self.blocks

    def column(self, group: Int, block: Int) -> Int:
        """The first, among the columns of all groups."""
        return group * self.columns + block * self.width

    def widths(self, block: Int) -> Iterator[int]:
        """The columns of a block, with a body for each number that they may be."""
        return piece_length(block * self.width, self.columns, self.width)

    @property
    def planes(self) -> int:
        """The products that each panel takes part in, side by side."""
        return 1

    @property
    def gathered_size(self) -> int:
        return self.depth * self.width

    @property
    def packed_size(self) -> int:
        return self.gathered_size

    @abstractmethod
    def source(self, b: Pointer, group: Int, slab: Int, block: Int) -> Pointer:
        """The lowest address that a panel is gathered from."""

    @property
    @abstractmethod
    def source_rows(self) -> tuple[int, int]:
        """The number of evenly spaced rows that a panel is gathered from, and their stride."""

    @abstractmethod
    def gather(self, b: Pointer, to: Pointer, group: Int, slab: Int, block: Int, width: int) -> None: ...

    def pack(self, b: Pointer, to: Pointer, spare: Pointer, group: Int, slab: Int, block: Int, width: int) -> None:
        """Write a panel as it is kept. `spare` has room for a gathered one."""
        self.gather(b, to, group, slab, block, width)


def is_worth_packing(is_steady: bool, rows: int) -> bool:
    """Whether B's panels are made beforehand, and not by each task that needs them."""
    return is_steady or rows > tuning.FEW_ROWS


def panel_depth(is_packed: bool) -> int:
    return tuning.PANEL_DEPTH if is_packed else tuning.GATHERED_PANEL_DEPTH


@kernel
def _gather(strides: Strides, rows: int, columns: int, *, source: Pointer, to: Pointer) -> None:
    copy_block(source, strides, to, rows, columns)


@dataclass(frozen=True)
class MatrixPanels(Panels):
    """Of one matrix for each group, which lie one after another."""

    strides: Strides

    def source(self, b: Pointer, group: Int, slab: Int, block: Int) -> Pointer:
        row, column = self.strides
        matrix = self.slabs * self.depth * self.columns
        return b + (group * matrix + slab * (self.depth * row) + block * (self.width * column))

    @property
    def source_rows(self) -> tuple[int, int]:
        return (self.width, self.strides.column) if self.strides.row == 1 else (self.depth, self.strides.row)

    def gather(self, b: Pointer, to: Pointer, group: Int, slab: Int, block: Int, width: int) -> None:
        _gather(self.strides, self.depth, width, source=self.source(b, group, slab, block), to=to).call()


@kernel
def _pack(panels: Panels, *, b: Pointer, to: Pointer, spare: Pointer, cut: Cut) -> None:
    first, stop = cut.range(task_index())
    for number in loop(stop, first):
        group, slab, block = unravel(number, panels.counts)
        panel = to + number * panels.packed_size
        for width in panels.widths(block):
            panels.pack(b, panel, spare, group, slab, block, width)


@dataclass(frozen=True)
class Pack(Kernel):
    """All the panels of one or more products. Those of a weight are kept for as long as it is."""

    products: tuple[tuple[Panels, int], ...]
    """Each with the element of the input that its B starts at."""
    dtype: DType

    @property
    def summary(self) -> Summary:
        return Summary("PACK", "filter")

    @property
    def moved(self) -> int:
        every = [panels for panels, _ in self.products]
        if any(panels.packed_size != panels.gathered_size for panels in every):  # it transforms them
            return 0
        return sum(each.groups * each.slabs * (each.gathered_size // each.width) * each.columns for each in every)

    @property
    def starts(self) -> list[int]:
        """Of each product's panels, and lastly their end."""
        return list(accumulate((prod(panels.counts) * panels.packed_size for panels, _ in self.products), initial=0))

    def of(self, b: Symbolic) -> Symbolic:
        return call_kernel(self, [b], (max(self.starts[-1], 1),), self.dtype)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        b = inputs[0].view(self.dtype)
        for (panels, first), start in zip(self.products, self.starts, strict=False):
            if cycles := prod(panels.counts) * panels.packed_size * tuning.WEIGHT_PACK_CYCLES:
                cut = Cut.into(prod(panels.counts), task_count(cycles))
                spare = scratch(self.dtype, panels.gathered_size)
                launch = _pack(panels, b=b + first, to=sink.target + start, spare=spare, cut=cut)
                yield launch.over(cut.parts, cycles).as_piece()
