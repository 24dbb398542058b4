"""Dense and grouped convolution and its data gradient, directly or by Winograd's method.

Both are products of rows (windows, or transformed tiles) by filter panels. A task takes a chunk of the rows
and a range of the columns, and goes through the summed axis slab by slab, so that all it touches stays in its
core's cache. Winograd's method makes that product once for each plane.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from minifw.backends.cpu.conv.frames import Frame, copy_padded, fill_tables
from minifw.backends.cpu.conv.winograd.guard import Guard, Guarding, Rule
from minifw.backends.cpu.conv.winograd.tiles import Transform, tiling
from minifw.backends.cpu.conv.winograd.transforms import Outputs, Planes, finish_tiles
from minifw.backends.cpu.matmul.blocking import Blocking, Memory, Scheme
from minifw.backends.cpu.matmul.panels import PackedFilter, Panels
from minifw.backends.cpu.matmul.register_tile import Ahead, Finish, Matrices, Sums, Tile, Windows, multiply
from minifw.backends.cpu.tasks import Cut, scratch
from minifw.backends.epilogue import Epilogue
from minifw.backends.sweeps import Span, Sweep
from minifw.codegen.control import loop, piece_length, ravel, unravel, when
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, at_most, equal, where
from minifw.compiler.ir.kernel import Kernel, Rows, Summary
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.rounding import ceil_div, round_up

UNSIGNED_ZEROS = -0x7F7F7F80  # four int8 zeros after the shift by 128


class _Design(NamedTuple):
    panels: Panels
    scheme: Scheme
    height: int
    ragged: bool
    epilogue: Epilogue


class _Operands(NamedTuple):
    x: Pointer
    w: Pointer
    arrays: Arrays
    spans: Sequence[Span]
    cuts: Sequence[Cut]
    memory: Memory


class _Product(NamedTuple):
    """One panel, ready for the tile."""

    tile: Tile
    b: Pointer
    following: Pointer
    """Where the next panel comes from."""
    sums: Planes | None
    column: Int


class _Task:
    def __init__(self, design: _Design, operands: _Operands) -> None:
        self.design = design
        self.panels = design.panels
        self.scheme = design.scheme
        self.epilogue = design.epilogue
        self.x, self.w, arrays, self.spans, cuts, self.memory = operands
        task = unravel(task_index(), [cut.parts for cut in cuts])
        self.chunk, self.groups, self.blocks = (cut.range(i) for cut, i in zip(cuts, task, strict=True))
        self.rows = self.chunk[1] - self.chunk[0]
        self.arrays = arrays.at_part(task[0], self.epilogue.columns)
        g0, g1 = self.groups
        b0, b1 = self.blocks
        column = self.panels.column
        self.epilogue.clear(self.arrays, column(g0, b0), at_most(column(g1 - 1, b1), column(g1, 0)))

    def slabs(self) -> Iterator[tuple[Int, Int]]:
        for group in loop(self.groups[1], self.groups[0]):
            for s in loop(self.panels.counts[1]):
                yield group, s

    def products(self, group: Int, s: Int, a_row: int) -> Iterator[_Product]:
        panels = self.panels
        memory = self.memory
        b0, b1 = self.blocks
        slabs = self.panels.counts[1]
        size = panels.size(self.scheme.transformed)
        count, stride = (1, 0) if self.scheme.gathered else panels.source_rows
        for block in loop(b1, b0):
            b = self.w + ravel((group, s, block), panels.counts) * size
            turn = block + 1 >= b1
            following = b + where(turn & (s + 1 < slabs), panels.blocks - (b1 - b0) + 1, 1) * size
            if not self.scheme.gathered:
                following = panels.source(self.w, group, where(turn, s + 1, s), where(turn, b0, block + 1))
            if (sums := memory.sums) and slabs > 1:
                sums = Planes(sums.at + (block - b0) * panels.planes * sums.stride, sums.stride)
            for width in piece_length(block * panels.width, panels.columns, panels.width):
                if memory.gathered:
                    panels.gather(self.w, b := memory.gathered, group, s, block, width)
                if memory.transformed:
                    panels.transform(b, memory.transformed, width)
                tile = Tile(self.design.height, width, a_row, 1, round_up(width, panels.lanes), self.design.ragged)
                tile = tile._replace(
                    bytewise=self.scheme.bytewise, scattered=(max(count, 1), stride * b.dtype.itemsize)
                )
                yield _Product(tile, memory.transformed or b, following, sums, panels.column(group, block))


@kernel
def _direct(design: _Design, *, operands: _Operands) -> None:
    task = _Task(design, operands)
    panels = design.panels
    slab = design.panels.slab
    memory = operands.memory
    x = memory.padded or task.x
    frame = Frame(slab.steps, task.spans, memory.padded is not None)
    box = list(slab.box)
    strides = [n * panels.pixel for n in frame.tap_strides]
    depth = slab.channels
    windows = None
    if memory.padded:
        fill = UNSIGNED_ZEROS if design.scheme.bytewise else 0
        copy_padded(slab.steps, panels.pixel, fill, x=task.x, to=x, spans=task.spans, rows=task.chunk).call()
    if memory.sources:
        fill_tables(frame, panels.pixel, task.chunk, memory.sources, memory.targets)
        if strides[-1] == depth:  # the taps of a line are one run of memory
            depth *= box.pop()
        windows = Windows(memory.sources, strides[: len(box)])
    else:
        x += task.chunk[0] * panels.pixel
    for group, s in task.slabs():
        tap, channel = slab.corner(s)
        a = x + (group * slab.all_channels + channel + sum(t * n for t, n in zip(tap, strides, strict=True)))
        for tile, b, following, sums, column in task.products(group, s, panels.pixel):
            tile = tile._replace(box=(*box, depth)) if windows else tile
            end = Finish(task.arrays, where(s + 1 < panels.counts[1], 0, 1), task.chunk[0], column, memory.targets)
            # A single row only streams its weights, which the processor does best alone.
            fetch = [Ahead.over(following, panels.size(False), tile.steps(task.rows, slab.depth))] * (tile.height > 1)
            matrices = Matrices(a, b, task.rows, depth, sums and Sums(sums.at, s), windows)
            multiply(tile, design.epilogue, m=matrices, finish=end, prefetch=fetch).call()


@kernel
def _winograd(design: _Design, rule: Rule, *, operands: _Operands, guarding: Guarding) -> None:
    task = _Task(design, operands)
    panels = design.panels
    tiles = operands.memory.tiles
    f = rule.f
    assert tiles
    depth = panels.depth
    rows = task.rows
    over_x, over_y = tiling(f, panels.slab.steps, task.spans)
    transform = Transform(f.input_matrix, f.outputs, panels.pixel, depth, panels.lanes)
    guarding.mark(rule, panels, task.x, over_x, task.chunk)
    for group, s in task.slabs():
        a = tiles
        number = group * panels.counts[1] + s
        if design.scheme.rows_ready:
            a = transform.find(tiles, number, task.chunk[0], depth)
        else:
            transform.write(task.x + number * depth, over_x, task.chunk, depth, tiles)
        for tile, b, following, sums, column in task.products(group, s, round_up(depth, panels.lanes)):
            assert sums
            for e in loop(f.planes):
                left = a.at + e * a.stride
                right = b + e * panels.plane
                kept = Sums(sums.at + e * sums.stride, s)
                if design.scheme.transformed:
                    fetch = Ahead.over(right + panels.plane, panels.plane, tile.steps(rows, depth))
                else:
                    fetch = Ahead.over(following, ceil_div(panels.size(False), f.planes), tile.steps(rows, depth), e)
                multiply(tile, None, m=Matrices(left, right, rows, depth, kept), prefetch=[fetch]).call()
            with when(equal(s, panels.counts[1] - 1)):
                guarding.redo(rule, panels, task.x, over_x, task.chunk, column, tile.width)
                outputs = Outputs(task.arrays, task.chunk, column)
                redone = guarding.redone
                finish_tiles(f, design.epilogue, tile.width, sums=sums, redone=redone, grid=over_y, to=outputs).call()


@kernel
def _epilogue_alone(design: _Design, *, operands: _Operands) -> None:
    """The rows in the order in which the product would finish them. Nothing reads the product, so it has no terms."""
    task = _Task(design, operands)
    panels = design.panels
    memory = operands.memory
    if memory.sources and memory.targets:
        fill_tables(Frame(panels.slab.steps, task.spans, False), 0, task.chunk, memory.sources, memory.targets)
    for group in loop(task.groups[1], task.groups[0]):
        for block in loop(task.blocks[1], task.blocks[0]):
            for width in piece_length(block * panels.width, panels.columns, panels.width):
                column = panels.column(group, block)
                if (f := panels.winograd) and memory.sums:
                    grid = tiling(f, panels.slab.steps, task.spans)[1]
                    outputs = Outputs(task.arrays, task.chunk, column)
                    finish_tiles(f, design.epilogue, width, sums=memory.sums, redone=None, grid=grid, to=outputs).call()
                else:
                    tile = Tile(design.height, width, 0, 0, 0, design.ragged)
                    no_terms = Matrices(task.x, task.w, task.rows, 0, None)
                    end = Finish(task.arrays, 1, task.chunk[0], column, memory.targets)
                    multiply(tile, design.epilogue, m=no_terms, finish=end).call()


@dataclass(frozen=True)
class Dense(Kernel):
    """Its inputs are the images, and the filter or its `PackedFilter`.

    Winograd's method also takes the channels' gains, the filter as it lies, and maybe the transformed tiles.
    """

    batch: int
    sweeps: tuple[Sweep, ...]
    filter: PackedFilter
    scheme: Scheme
    guard: Guard | None = None

    @property
    def _panels(self) -> Panels:
        return self.filter.sweeps[0][0]

    @property
    def summary(self) -> Summary:
        f = self._panels.winograd
        terms = sum(prod(sweep.outputs) * sweep.taps for sweep in self.sweeps) * self._panels.slab.all_channels
        return Summary(
            "WINOGRAD" if f else "DIRECT", str(f or ""), 2 * self.batch * terms * self.columns, "channels-last"
        )

    @property
    def rows(self) -> Rows:
        return Rows(self.columns, reduces=True)

    @property
    def images(self) -> int:
        reads_tiles = self.scheme.rows_ready and self._panels.winograd is not None
        return 0 if reads_tiles else self.batch

    def on_images(self, count: int) -> Kernel:
        return replace(self, batch=count)

    @property
    def columns(self) -> int:
        return self._panels.groups * self._panels.columns

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        x, w, *others = (pointer.view(self.filter.dtype) for pointer in inputs)
        if (guard := self.guard) is None:
            return self._launches(sink, x, w, (), lambda _, design, operands: _direct(design, operands=operands))
        gains, raw_filter, *tiles = others

        def launch(plan: Blocking, design: _Design, operands: _Operands) -> Launch:
            return _winograd(design, guard.rule, operands=operands, guarding=guard.guarding(plan, gains, raw_filter))

        return self._launches(sink, x, w, tiles, launch)

    def epilogue_launches(self, sink: Sink) -> Iterator[Launch]:
        unread = scratch(self.filter.dtype, 0)
        return self._launches(
            sink, unread, unread, (), lambda _, design, operands: _epilogue_alone(design, operands=operands)
        )

    def _launches(
        self,
        sink: Sink,
        x: Pointer,
        w: Pointer,
        tiles: Sequence[Pointer],
        launch: Callable[[Blocking, _Design, _Operands], Launch],
    ) -> Iterator[Launch]:
        """One for each sweep."""
        dtype = self.filter.dtype
        scheme = self.scheme
        epilogue = Epilogue.by_rows(sink, self.columns)
        pairs = zip(self.sweeps, self.filter.sweeps, strict=True)
        plans = [
            Blocking(self.batch, sweep, panels, scheme, dtype, sink.reduced is not None) for sweep, (panels, _) in pairs
        ]
        arrays = sink.with_partials(sum(plan.cuts[0].parts for plan in plans) * self.columns)
        for plan, start in zip(plans, self.filter.starts, strict=False):
            panels = plan.panels
            f = plan.panels.winograd
            design = _Design(panels, scheme, plan.height, plan.rows % plan.height > 0 or f is not None, epilogue)
            weights = w + (start if scheme.gathered else plan.sweep.first_tap * panels.strides.tap)
            operands = _Operands(x, weights, arrays, plan.sweep.spans, plan.cuts, plan.memory(tiles))
            yield launch(plan, design, operands).over(prod(cut.parts for cut in plan.cuts), plan.cycles)
            arrays = arrays.at_part(plan.cuts[0].parts, self.columns)
