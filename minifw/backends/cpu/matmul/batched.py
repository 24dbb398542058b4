"""Many products of matrices that both change from run to run, as in attention.

Their sizes follow a text's length, so the code takes them all as it runs. It reads A where it lies, and each task lays
out the B that it is working on as panels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

from minifw import tuning
from minifw.backends.cpu.loops.transpose import Stack, transpose_block
from minifw.backends.cpu.matmul.lanes import across_rows, may_round
from minifw.backends.cpu.matmul.register_tile import Finish, Matrices, RegisterTile, Sums, product
from minifw.backends.cpu.tasks import Cut, scratch, task_count
from minifw.backends.epilogue import Access, Epilogue
from minifw.backends.problem import require_wide
from minifw.codegen import target
from minifw.codegen.builder import builder
from minifw.codegen.control import cases, loop, unravel, when
from minifw.codegen.dots import Dot
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer, either
from minifw.codegen.values import Int, Size, at_most, equal, where
from minifw.compiler.ir.expressions import KernelCall
from minifw.compiler.ir.formula import Formula
from minifw.compiler.ir.kernel import NO_BAND, Band, Banding, Kernel, Rows, Summary
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.ir.walks import strides_along
from minifw.compiler.rounding import ceil_div, power_of_two_below, round_up
from minifw.compiler.trace.symbolic import Symbolic, to_bfloat16
from minifw.tensor_types import DType, Shape


class _Design(NamedTuple):
    formula: Formula
    column_strides: tuple[int, ...]
    height: int
    vectors: int
    a_transposed: bool
    b_transposed: bool
    dot: Dot


class _Sizes(NamedTuple):
    batch: Sequence[Size]
    rows: Size
    depth: Size
    columns: Size
    slab: Size
    """Terms that are added in one chain."""


class _Room(NamedTuple):
    """Scratch memory. Each block of columns has its own part, or where a stride is 0 they use the same in turn."""

    panels: Pointer
    panel_stride: Size
    packs: Size
    """0 if B is read where it lies."""
    sums: Pointer
    sum_stride: Size


class _Operands(NamedTuple):
    a: Stack
    b: Stack
    arrays: Arrays
    strides: Sequence[Sequence[Size]]
    """Along the batch and the rows, for each array of the epilogue."""
    sizes: _Sizes
    room: _Room


@kernel
def _pack(is_transposed: bool, width: int, *, b: Pointer, pitch: Int, to: Pointer, depth: Int, columns: Int) -> None:
    """Some `columns` of B, in rows of `width`."""
    lanes = builder().target.lanes(b.dtype)
    if not is_transposed:
        for k in loop(depth):
            for j in loop(columns, step=lanes):
                (to + k * width + j).store((b + k * pitch + j).load(lanes, columns - j))
        return
    for j in loop(columns, step=lanes):
        for k in loop(depth, step=lanes):
            for whole in cases((j + lanes <= columns) & (k + lanes <= depth)):
                height, length = (lanes if whole else at_most(left, lanes) for left in (columns - j, depth - k))
                transpose_block(b + j * pitch + k, pitch, to + k * width + j, width, height, length, pads=True)


class _Pitches(NamedTuple):
    a: Int
    b: Int
    arrays: Sequence[Int]
    columns: Int
    origin: Int


@kernel
def _tiles(design: _Design, *, m: Matrices, finish: Finish, pitches: _Pitches, count: Int | None) -> None:
    """A column of tiles. `count` is of the last vector's lanes, unless that is whole."""
    a_row, a_step = (1, pitches.a) if design.a_transposed else (pitches.a, 1)
    width = design.vectors * builder().target.lanes(m.b.dtype)
    tile = RegisterTile(design.height, width, a_row, a_step, pitches.b, design.height > 1, design.dot, b_is_padded=True)
    accesses = tuple(map(Access.strided, pitches.arrays, design.column_strides))
    epilogue = Epilogue(design.formula, accesses, pitches.columns, pitches.origin)
    product(tile, epilogue, m=m, finish=finish, count=count)


def _any_tiles(design: _Design, m: Matrices, finish: Finish, pitches: _Pitches, columns: Int) -> None:
    lanes = builder().target.lanes(m.b.dtype)
    design = design._replace(b_transposed=False)  # so that both share the code
    for is_whole in cases(equal(columns, design.vectors * lanes)):
        if is_whole:
            _tiles(design, m=m, finish=finish, pitches=pitches, count=None).call()
            continue
        for used in range(1, design.vectors + 1):
            with when(equal((columns + lanes - 1) // lanes, used)):
                count = columns - (used - 1) * lanes
                _tiles(design._replace(vectors=used), m=m, finish=finish, pitches=pitches, count=count).call()


def _block(
    design: _Design, given: _Operands, number: Int, rows: Sequence[Int], terms: Sequence[Int], is_new: Int
) -> None:
    """A range of the terms, for a range of one product's rows. Unless its B `is_new`, any kept panels are B's."""
    a, b, arrays, strides, sizes, room = given
    width = design.vectors * builder().target.lanes(a.at.dtype)
    coordinates = unravel(number, sizes.batch)
    top, bottom = rows
    first, stop = terms
    here = arrays.moved([sum(map(mul, coordinates, each)) for each in strides])
    row_strides = [each[-1] for each in strides]
    for left in loop(sizes.columns, step=width):
        columns = at_most(sizes.columns - left, width)
        for slab in loop((stop - first + sizes.slab - 1) // sizes.slab):
            start = first + slab * sizes.slab
            depth = at_most(stop - start, sizes.slab)
            source = b.element(coordinates, start, left, design.b_transposed)
            panel = room.panels + where(room.panel_stride > 0, left * room.panel_stride + start * width, 0)
            with when((room.packs > 0) & ((is_new > 0) | equal(room.panel_stride, 0))):
                _pack(
                    design.b_transposed, width, b=source, pitch=b.pitch, to=panel, depth=depth, columns=columns
                ).call()
            sums = Sums(room.sums + left * room.sum_stride, start)
            left_factor = a.element(coordinates, top, start, design.a_transposed)
            m = Matrices(left_factor, either(room.packs > 0, panel, source), bottom - top, depth, sums)
            finish = Finish(here, where(start + depth < sizes.depth, 0, 1), top, left)
            b_pitch = where(room.packs > 0, width, b.pitch)
            pitches = _Pitches(a.pitch, b_pitch, row_strides, sizes.columns, number * sizes.rows * sizes.columns)
            _any_tiles(design, m, finish, pitches, columns)


@kernel
def _multiply(design: _Design, *, given: _Operands, chunks: Cut, cut: Cut) -> None:
    """A unit of work is a chunk of the rows of one product."""
    first, stop = cut.range(task_index())
    for unit in loop(stop, first):
        number, chunk = unravel(unit, [0, chunks.parts])
        is_new = where(equal(unit, first) | equal(chunk, 0), 1, 0)
        _block(design, given, number, chunks.range(chunk), (0, given.sizes.depth), is_new)


@kernel
def _multiply_band(design: _Design, *, band: Band, given: _Operands) -> None:
    """The band is of A's rows as they lie, which for a transposed A are the terms."""
    sizes = given.sizes
    period = sizes.depth if design.a_transposed else sizes.rows
    number = band.top // period
    own = band.top - number * period, band.bottom - number * period
    rows, terms = ((0, sizes.rows), own) if design.a_transposed else (own, (0, sizes.depth))
    _block(design, given, number, rows, terms, band.is_first)


class _Layout(NamedTuple):
    offset: int
    batch_strides: Shape
    pitch: int
    is_transposed: bool

    def at(self, start: Address) -> Stack:
        return Stack(start + self.offset, self.batch_strides, self.pitch)


@dataclass(frozen=True)
class BatchedProduct(Kernel):
    """Its inputs are the expressions that hold A and B."""

    batch: Shape
    sides: tuple[int, int, int]
    """The rows, the depth in lanes and the columns."""
    a: _Layout
    b: _Layout
    a_is_dense: bool
    """It is the whole of its expression, in order."""
    slab: int
    dot: Dot

    @property
    def summary(self) -> Summary:
        return Summary("DIRECT", "batched matmul", 2 * prod(self.batch) * prod(self.sides)).by(self.dot)

    @property
    def rows(self) -> Rows:
        rows, _, columns = self.sides
        return Rows(columns, cuts=tuple(accumulate(reversed(self.batch), mul, initial=rows * columns)))

    @property
    def _tile(self) -> tuple[int, int]:
        """Its height and its vectors. Few rows have a few lower tiles, whatever their number is."""
        rows = self.sides[0]
        vectors, most_rows = next(iter(tuning.TILE_ROWS[target.current().registers].items()))
        return most_rows if rows >= most_rows else power_of_two_below(rows), vectors

    @property
    def banding(self) -> Banding:
        rows, depth, _ = self.sides
        period, step = (depth, self.slab) if self.a.is_transposed else (rows, self._tile[0])
        return Banding(prod(self.batch) * period, step, period, self.a_is_dense, sums_rows=self.a.is_transposed)

    def _cycles(self, dtype: DType) -> float:
        rows, depth, columns = self.sides
        sums = prod(self.batch) * (rows + tuning.PRODUCT_START_ROWS) * ceil_div(columns, target.current().lanes(dtype))
        return sums * (depth + tuning.PRODUCT_FINISH_TERMS) * tuning.MULTIPLY_ADD_CYCLES

    def _room(self, dtype: DType, rows_at_once: int, keeps_sums: bool) -> _Room:
        rows, depth, columns = self.sides
        lanes = target.current().lanes(dtype)
        width = self._tile[1] * lanes
        padded = round_up(columns, width)
        packs = self.b.is_transposed or rows > tuning.UNPACKED_ROWS or columns % lanes > 0
        keeps_panels = rows_at_once < rows and depth * padded <= tuning.KEPT_PANEL_ELEMENTS
        panel_size = depth * padded if keeps_panels else min(depth, self.slab) * width
        sum_size = rows_at_once * (padded if keeps_sums else width) if depth > self.slab else 0
        panels = scratch(dtype, panel_size * packs)
        return _Room(panels, depth * keeps_panels, int(packs), scratch(dtype, sum_size), rows_at_once * keeps_sums)

    def _arguments(self, inputs: Sequence[Address], sink: Sink, room: _Room) -> tuple[_Design, _Operands]:
        a, b = (x.view(self.dot.total(x.dtype)) for x in inputs)
        rows, _, columns = self.sides
        strides = [strides_along(dims, (*self.batch, rows, columns)) for dims in sink.walks]
        column_strides = tuple(each[-1] if columns > 1 else 1 for each in strides)
        design = _Design(
            sink.formula, column_strides, *self._tile, self.a.is_transposed, self.b.is_transposed, self.dot
        )
        sizes = _Sizes(self.batch, *self.sides, self.slab)
        return design, _Operands(self.a.at(a), self.b.at(b), sink.arrays, [x[:-1] for x in strides], sizes, room)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        dtype = self.dot.total(inputs[0].dtype)
        rows, depth, _ = self.sides
        products = prod(self.batch)
        cycles = self._cycles(dtype)
        tasks = task_count(cycles, tuning.FEW_TASKS_PER_THREAD)
        cached_rows = int(tuning.PRODUCT_CACHE_SHARE * target.current().cache_bytes) // (depth * dtype.itemsize)
        chunks = Cut.into(rows, ceil_div(tasks, products), self._tile[0], max(cached_rows, tuning.LEAST_TASK_ROWS))
        cut = Cut.into(products * chunks.parts, tasks)
        design, given = self._arguments(inputs, sink, self._room(dtype, chunks.longest, keeps_sums=False))
        yield _multiply(design, given=given, chunks=chunks, cut=cut).over(cut.parts, cycles)

    def phase(self, inputs: Sequence[Address], sink: Sink, longest: int) -> Launch:
        dtype = self.dot.total(inputs[0].dtype)
        rows = self.sides[0]
        room = self._room(dtype, rows if self.a.is_transposed else min(longest, rows), self.a.is_transposed)
        design, given = self._arguments(inputs, sink, room)
        return _multiply_band(design, band=NO_BAND, given=given).over(1, self._cycles(dtype))


def _lies_along(x: Symbolic, axis: int) -> bool:
    return x.strides[axis] == 1 or x.shape[axis] == 1


def _readable(x: Symbolic) -> tuple[Symbolic, _Layout]:
    """x as it lies. If its matrices lie along neither axis, a copy that has each of them once."""
    if not _lies_along(x, -1) and not _lies_along(x, -2):
        batch = [size if stride else 1 for size, stride in zip(x.shape[:-2], x.strides, strict=False)]
        x = x.strided([*batch, *x.shape[-2:]], x.strides).dense().broadcast_to(x.shape)
    is_transposed = not _lies_along(x, -1)
    return x, _Layout(x.offset, x.strides[:-2], x.strides[-1 if is_transposed else -2], is_transposed)


def _swapped(x: Symbolic) -> Symbolic:
    return x.transpose((*range(x.ndim - 2), -1, -2))


def _rounded(x: Symbolic, is_transposed: bool) -> tuple[Symbolic, _Layout]:
    """As bfloat16, with a layout in lanes. The terms of x are its last axis, and are to lie together."""
    x = to_bfloat16(x)
    x = x if _lies_along(x, -1) else x.dense()
    *batch_strides, pitch, _ = (stride // Dot.BFLOAT16.terms for stride in x.strides)
    return x, _Layout(0, tuple(batch_strides), pitch, is_transposed)


def multiply_batched(a: Symbolic, b: Symbolic) -> Symbolic:
    """The order of its sums follows from the layout that A had when it was first traced."""
    require_wide(a)
    *batch, rows, depth = a.shape
    columns = b.shape[-1]
    a, a_layout = _readable(a)
    b, b_layout = _readable(b)
    if a.tape.settle(lambda: a_layout.is_transposed and not b_layout.is_transposed and columns > rows):
        # Only A can come a band at a time, so it is to be the larger.
        return _swapped(multiply_batched(_swapped(b), _swapped(a)))
    sums_rows = a.tape.settle(lambda: a_layout.is_transposed)
    dot = Dot.PLAIN
    if may_round(a) and not sums_rows and depth % 2 == 0 and min(rows, depth, columns) >= tuning.LEAST_ROUNDED_USES:
        dot = Dot.BFLOAT16
        a, a_layout = _rounded(a, is_transposed=False)
        b, b_layout = _rounded(_swapped(b), is_transposed=True) if b_layout.is_transposed else _readable(across_rows(b))
    slab = tuning.TRANSPOSED_RUN if sums_rows else tuning.PANEL_DEPTH
    last_two = (-1, -2) if a_layout.is_transposed else (-2, -1)
    is_dense = a.walk((*range(len(batch)), *last_two)).is_whole
    sides = rows, depth // dot.terms, columns
    batched = BatchedProduct(tuple(batch), sides, a_layout, b_layout, is_dense, slab, dot)
    shape = (*batch, rows, columns)
    call = KernelCall(batched, (a.expr.whole, b.expr.whole), prod(shape), dot.total(a.dtype))
    return Symbolic(a.tape, a.tape.add(call), shape)
