"""One task of a product of rows by panels, whatever the rows are: a matrix's, windows, or Winograd's tiles.

It takes a chunk of the rows and a range of the columns, and goes through the summed axis slab by slab, so that all it
touches stays in its core's cache.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, repeat
from typing import NamedTuple

from minifw import tuning
from minifw.backends.cpu.matmul.panels import Panels
from minifw.backends.cpu.matmul.register_tile import Ahead, Finish, Matrices, RegisterTile, Sums, Windows, multiply
from minifw.backends.cpu.tasks import Cut
from minifw.backends.epilogue import Epilogue
from minifw.codegen.control import loop, ravel, unravel
from minifw.codegen.dots import Dot
from minifw.codegen.kernel import task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, at_most, where
from minifw.compiler.ir.kernel import Band
from minifw.compiler.ir.sink import Arrays
from minifw.compiler.rounding import round_up


class Planes(NamedTuple):
    """Arrays of one shape that lie evenly spaced, for products that are made side by side."""

    at: Pointer
    stride: Int

    def walk(self, offset: Int) -> Iterator[Pointer]:
        """One element of each. Stepping takes one register where 36 addresses would not fit."""
        return accumulate(repeat(self.stride), Pointer.__add__, initial=self.at + offset)


class Design(NamedTuple):
    """What a task's code depends on."""

    panels: Panels
    height: int
    ragged: bool
    dot: Dot
    epilogue: Epilogue
    abreast: int = 1
    """The packed panels that one tile spans. With a row or two, one panel's sums would wait for each other."""


class Operands(NamedTuple):
    """What it is given as it runs, other than the rows."""

    b: Pointer
    """The packed panels, or if there is scratch memory to gather one in, where they come from."""
    arrays: Arrays
    cuts: Sequence[Cut]
    """Of the rows, the groups and the blocks of columns."""
    gathered: Pointer | None
    sums: Planes | None
    parts: Cut
    """Of the rows, each with its own partial results if the epilogue reduces. A chunk is some of them."""


class Part(NamedTuple):
    """Of a task's chunk."""

    arrays: Arrays
    skipped: Int
    """The rows of the chunk before it."""
    rows: Int


class Panel(NamedTuple):
    """One panel, ready for the register tile."""

    tile: RegisterTile
    b: Pointer
    following: Pointer
    """Where the next panel comes from."""
    sums: Planes | None
    column: Int


class Task:
    def __init__(self, design: Design, operands: Operands, band: Band | None = None) -> None:
        """As a phase, it takes the rows of a `band`."""
        self.design = design
        self.panels = panels = design.panels
        self.operands = operands
        numbers = unravel(task_index(), [cut.parts for cut in operands.cuts])
        self.chunk, self.groups, self.blocks = (cut.range(i) for cut, i in zip(operands.cuts, numbers, strict=True))
        if band:
            self.chunk = band.top, band.bottom
        self.rows = self.chunk[1] - self.chunk[0]
        self._number = numbers[0]
        first = panels.column(self.groups[0], self.blocks[0])
        stop = at_most(panels.column(self.groups[1] - 1, self.blocks[1]), panels.column(self.groups[1], 0))
        for part in self.parts():
            design.epilogue.clear(part.arrays, first, stop)

    def parts(self) -> Iterator[Part]:
        arrays = self.operands.arrays
        if not arrays.partials:
            yield Part(arrays, 0, self.rows)
            return
        cut = self.operands.parts
        count = cut.parts // self.operands.cuts[0].parts
        for i in loop((self._number + 1) * count, self._number * count):
            first, stop = cut.range(i)
            yield Part(arrays.at_part(i, self.design.epilogue.columns), first - self.chunk[0], stop - first)

    def slabs(self) -> Iterator[tuple[Int, Int]]:
        """Each of its groups, with the number of each slab."""
        for group in loop(self.groups[1], self.groups[0]):
            for slab in loop(self.panels.slabs):
                yield group, slab

    def columns(self) -> Iterator[tuple[Int, int]]:
        """The first column and the width of each of its blocks, in all its groups."""
        for group in loop(self.groups[1], self.groups[0]):
            for block in loop(self.blocks[1], self.blocks[0]):
                for width in self.panels.widths(block):
                    yield self.panels.column(group, block), width

    def _abreast(self) -> Iterator[tuple[Int, int]]:
        """Its blocks, as the first and the number of those that are taken together."""
        first, stop = self.blocks
        if (count := self.design.abreast) > 1:
            whole = at_most(stop, self.panels.columns // self.panels.width) - first
            yield from ((block, count) for block in loop(first + whole - whole % count, first, count))
            first += whole - whole % count
        yield from ((block, 1) for block in loop(stop, first))

    def panels_of(self, group: Int, slab: Int, a_row: int) -> Iterator[Panel]:
        """Its panels of one slab, for rows of A that are `a_row` apart."""
        panels = self.panels
        source, _, _, gathered, all_sums, _ = self.operands
        first, stop = self.blocks
        source_rows, stride = panels.source_rows if gathered else (1, 0)
        scattered = max(source_rows, 1), stride * source.dtype.itemsize
        for block, count in self._abreast():
            is_last = block + 1 >= stop
            if gathered:
                b = gathered
                following = panels.source(
                    source, group, where(is_last, slab + 1, slab), where(is_last, first, block + 1)
                )
            else:
                b = source + ravel((group, slab, block), panels.counts) * panels.packed_size
                skips = is_last & (slab + 1 < panels.slabs)  # the blocks of other tasks
                following = b + where(skips, panels.blocks - (stop - first) + 1, 1) * panels.packed_size
            sums = all_sums
            if sums and panels.slabs > 1:
                sums = Planes(sums.at + (block - first) * panels.planes * sums.stride, sums.stride)
            for width in panels.widths(block) if count == 1 else [count * panels.width]:
                if gathered:
                    panels.gather(source, gathered, group, slab, block, width)
                tile = self.tile(width)._replace(a_row=a_row, a_step=1, b_step=round_up(width // count, panels.lanes))
                if count > 1:
                    tile = tile._replace(b_panel=panels.packed_size)
                yield Panel(tile._replace(scattered=scattered), b, following, sums, panels.column(group, block))

    def tile(self, width: int) -> RegisterTile:
        return RegisterTile(self.design.height, width, 0, 0, 0, self.design.ragged, self.design.dot, b_is_padded=True)

    def multiply(
        self, panel: Panel, slab: Int, a: Pointer, windows: Windows | None = None, targets: Pointer | None = None
    ) -> None:
        """Add one panel's product to the sums, and after the last slab apply the epilogue."""
        panels = self.panels
        tile = panel.tile
        ahead = Ahead.over(panel.following, panels.gathered_size, tile.turns(self.rows, panels.depth))
        gains = self.design.dot is not Dot.PLAIN and panels.depth >= tuning.OVERLAPPED_DEPTH
        can_overlap = not (windows or panel.sums or self.design.epilogue.formula.reductions)
        for part in self.parts():
            finish = self._finish(part, where(slab + 1 < panels.slabs, 0, 1), panel.column, targets)
            rest = ahead._replace(start=tile.turns(part.skipped, panels.depth) * ahead.per_turn)
            # A row or two only stream B, which the processor does best alone.
            prefetch = [rest] if tile.height > 1 and self.design.abreast == 1 else []
            sums = panel.sums and Sums(panel.sums.at + part.skipped * round_up(tile.width, panels.lanes), slab)
            own = windows and windows._replace(starts=windows.starts + part.skipped)
            m = Matrices(a if windows else a + part.skipped * tile.a_row, panel.b, part.rows, panels.depth, sums, own)
            overlapping = tile._replace(overlaps=gains and can_overlap)
            multiply(overlapping, self.design.epilogue, m=m, finish=finish, prefetch=prefetch).call()

    def _finish(self, part: Part, now: Int, column: Int, targets: Pointer | None) -> Finish:
        return Finish(part.arrays, now, self.chunk[0] + part.skipped, column, targets and targets + part.skipped)

    def finish_alone(self, targets: Pointer | None = None) -> None:
        """The epilogue, on the rows in the order in which `multiply` would finish them."""
        for column, width in self.columns():
            for part in self.parts():
                no_terms = Matrices(self.operands.b, self.operands.b, part.rows, 0, None)
                finish = self._finish(part, 1, column, targets)
                multiply(self.tile(width), self.design.epilogue, m=no_terms, finish=finish).call()
