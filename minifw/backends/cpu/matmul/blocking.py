"""How a dense convolution is cut into tasks, and the scratch memory that one of them needs."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from minifw.backends.cpu.conv.frames import Frame
from minifw.backends.cpu.conv.winograd.tiles import tile_count
from minifw.backends.cpu.conv.winograd.transforms import Planes
from minifw.backends.cpu.matmul.panels import Panels
from minifw.backends.cpu.matmul.register_tile import tile_height
from minifw.backends.cpu.tasks import Cut, scratch, task_count
from minifw.backends.cpu.threads import get_num_threads
from minifw.backends.sweeps import Sweep
from minifw.codegen import target
from minifw.codegen.memory import Pointer
from minifw.compiler.rounding import ceil_div, round_up
from minifw.tensor_types import INT64, DType


class Scheme(NamedTuple):
    """Which operands come prepared, and so which stages a task goes through."""

    rows_ready: bool
    """The input is the matrix A itself, or its transformed tiles."""
    gathered: bool
    transformed: bool
    bytewise: bool = False


class Memory(NamedTuple):
    """What a scheme does not need is None."""

    tiles: Planes | None
    padded: Pointer | None
    sources: Pointer | None
    targets: Pointer | None
    gathered: Pointer | None
    transformed: Pointer | None
    sums: Planes | None


class Blocking:
    def __init__(self, batch: int, sweep: Sweep, panels: Panels, scheme: Scheme, dtype: DType, reduces: bool) -> None:
        self.sweep = sweep
        self.panels = panels
        self.scheme = scheme
        self.dtype = dtype
        f = panels.winograd
        groups, slabs, blocks = panels.counts
        self.rows = tile_count(batch, sweep, f) if f else batch * prod(sweep.outputs)
        self.terms = groups * slabs * panels.depth * panels.planes
        self.height = tile_height(self.rows, min(panels.width, panels.columns), dtype, not (f or scheme.rows_ready))
        vectors = ceil_div(panels.columns, panels.lanes)
        self.cycles = (self.rows + 2) * (self.terms + 8 * groups * panels.planes) * vectors / 2
        # Winograd's tasks stream larger filters, so they are fewer. The cut of a sum ignores the number of threads.
        self.tasks = task_count(self.cycles, 1 if f else 2, fixed=reduces)
        self.threads = min(self.tasks, 2 if reduces else get_num_threads())
        options = sorted({min(1 << k, groups * blocks) for k in range((groups * blocks).bit_length() + 1)})
        self.cuts = min(map(self._cuts, options), key=self._overhead)
        """Of the rows, the groups and the blocks of columns."""

    def _cuts(self, shares: int) -> list[Cut]:
        """Tasks that each take one of so many shares of the columns, and as many rows as fit in the cache."""
        panels = self.panels
        groups, slabs, blocks = self.panels.counts
        by_group = Cut.into(groups, shares)
        by_block = Cut.into(blocks, ceil_div(shares, by_group.parts))
        shares = by_group.parts * by_block.parts
        room = target.current().cache_bytes // self.dtype.itemsize
        sums = panels.width * (by_block.longest if slabs > 1 else panels.winograd is not None)
        if f := panels.winograd:
            # Groups share cache lines, so the pixels themselves should stay too.
            pixels = (groups > 1) * f.outputs**2 * by_group.longest * (panels.slab.all_channels + panels.columns)
            most = int(0.8 * room) // (f.planes * (sums + panels.depth * (not self.scheme.rows_ready)) + pixels)
        else:
            read = groups * panels.slab.all_channels * prod(min(s.stride, s.taps) for s in self.sweep.steps)
            most = int(0.3 * room) // (sums + (panels.depth if self.scheme.rows_ready else read) + 16)
            most = most if self.scheme.rows_ready else max(most, 64)
        fitting = round_up(ceil_div(self.rows, max(most, self.height)), ceil_div(self.threads, shares))
        return [Cut.into(self.rows, max(ceil_div(self.tasks, shares), fitting), self.height), by_group, by_block]

    def _overhead(self, cuts: list[Cut]) -> float:
        """Each chunk of rows goes through all the filters, and each share of the columns through all the rows."""
        scheme = self.scheme
        f = self.panels.winograd
        # Cycles for a task to get an element of A, and of B. A filter that is only read is prefetched.
        a = 0.375 if f and not scheme.rows_ready else 0.125 / max(self.sweep.taps if not f else 1, 1)
        b = 0.4 if not scheme.gathered or (f and not scheme.transformed) else 0.125 if f else 0.03
        shares = cuts[2].parts * cuts[1].parts
        rounds = ceil_div(prod(cut.parts for cut in cuts), self.threads)
        idle = prod(cut.longest / cut.total for cut in cuts) * rounds * self.threads - 1
        return self.terms * (self.rows * a * shares + self.panels.columns * b * cuts[0].parts) + idle * self.cycles

    def memory(self, transformed: Sequence[Pointer]) -> Memory:
        """`transformed` holds the tiles of the whole batch, if the scheme has them ready."""
        panels = self.panels
        scheme = self.scheme
        dtype = self.dtype
        chunks = self.cuts[0]
        f = panels.winograd
        slabs = panels.counts[1]
        rows = chunks.longest

        def planes(row: int, copies: int = 1) -> Planes:
            stride = rows * row + panels.lanes
            return Planes(scratch(dtype, copies * panels.planes * stride), stride)

        tiles = padded = None
        frame = Frame.of(self.sweep.steps, self.sweep.spans)
        windows = not (f or scheme.rows_ready)
        if f:
            pitch = round_up(panels.depth, panels.lanes)
            tiles = Planes(transformed[0], self.rows * pitch + panels.lanes) if transformed else planes(pitch)
        elif frame.padded:
            ranges = (frame.under(*chunks.range(i)) for i in range(chunks.parts))
            padded = scratch(dtype, max(high - low for low, high in ranges) * panels.pixel)
        return Memory(
            tiles,
            padded,
            scratch(INT64, rows) if windows else None,
            scratch(INT64, rows) if windows and any(step.spacing > 1 for step in self.sweep.steps) else None,
            None if scheme.gathered else scratch(dtype, panels.size(False)),
            scratch(dtype, panels.size(True)) if f and not scheme.transformed else None,
            planes(panels.width, self.cuts[2].longest if slabs > 1 else 1) if f or slabs > 1 else None,
        )
