"""A.T @ B, where both lie a row for each term of the sums, as in the gradient of a weight.

Such a result is often too small to share out among tasks. The sums are then split, and the kernel gives each part.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, Self

from minifw import tuning
from minifw.backends.cpu.matmul.packing import copy_run, slab_size
from minifw.backends.cpu.matmul.register_tile import (
    Ahead,
    Finish,
    Matrices,
    RegisterTile,
    Sums,
    multiply,
    tile_height,
    tile_width,
)
from minifw.backends.cpu.memory import LINE
from minifw.backends.cpu.tasks import LONGEST_SUM, Cut, scratch, sum_parts, task_count
from minifw.backends.epilogue import Epilogue
from minifw.codegen import target
from minifw.codegen.builder import builder
from minifw.codegen.control import cases, loop, pieces, unravel
from minifw.codegen.dots import Dot, paired
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, at_most, constant, where
from minifw.compiler.ir.kernel import Kernel, Rows, Summary
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.rounding import ceil_div, power_of_two_above, round_up
from minifw.compiler.trace.symbolic import Symbolic, call_kernel, to_bfloat16
from minifw.tensor_types import FLOAT32, DType


def split_sum(depth: int, cycles: float, blocks: int, least_depth: int = tuning.LEAST_SUM_DEPTH) -> Cut:
    """Cut the sum so that there are enough tasks, if the result is in so many `blocks`."""
    wanted = ceil_div(sum_parts(cycles, depth * blocks, least_depth), blocks)
    parts = min(power_of_two_above(wanted), ceil_div(depth, min(tuning.SUM_RUN, least_depth)))
    return Cut.into(depth, parts, most=LONGEST_SUM)


def slab_columns(rows: int) -> int:
    """At most, for a result of so many rows."""
    return tuning.SLAB_COLUMNS if rows < tuning.MANY_SUM_ROWS else tuning.SLAB_COLUMNS // 2


def _spread_pitch(width: int, dtype: DType) -> int:
    """An odd number of cache lines, so that the rows of a run use every set of the cache."""
    line = LINE // dtype.itemsize
    return round_up(width + line, 2 * line) - line


def _is_crowded(pitch: int, dtype: DType, limit: int) -> bool:
    """Whether rows so far apart fall into few of those sets."""
    return pitch * dtype.itemsize % limit == 0


@kernel
def _copy_rows(width: int, pitch: int, to_pitch: int, *, source: Pointer, to: Pointer, count: Int) -> None:
    """If the source's elements are half as wide, two of its rows make one."""
    if source.dtype == to.dtype:
        for k in loop(count):
            copy_run(source + k * pitch, to + k * to_pitch, width)
        return
    lanes = builder().target.lanes(to.dtype)
    for k in loop(count, step=2):
        for is_pair in cases(k + 1 < count):
            for j, used in pieces(width, lanes):
                first = (source + k * pitch + j).load(lanes, used)
                second = (
                    (source + (k + 1) * pitch + j).load(lanes, used) if is_pair else constant(0, first.dtype, lanes)
                )
                (to + k // 2 * to_pitch + j).store(paired(first, second, to.dtype), used)


@dataclass(frozen=True)
class Slabs:
    """B of each group, as `count` slabs of `width` columns. These are a matrix's; a subclass may gather others."""

    groups: int
    channels: int
    """The elements of each group in a row of the input."""
    count: int
    width: int

    @property
    def pitch(self) -> int:
        return self.groups * self.channels

    @property
    def is_input(self) -> bool:
        """The one slab is the whole input, as it lies."""
        return self.width == self.pitch

    def pack(self, b: Pointer, to: Pointer, to_pitch: int, slab: Int, terms: tuple[Int, Int], geometry: Any) -> None:
        """A range of one slab's rows. `b` is the group's first element, and `geometry` the kernel's."""
        first, stop = terms
        source = b + first * self.pitch + slab * self.width
        _copy_rows(self.width, self.pitch, to_pitch, source=source, to=to, count=stop - first).call()


class _Design(NamedTuple):
    slabs: Slabs
    rows: int
    """Of each group's result."""
    tile: RegisterTile
    copied_rows: int
    """Of the result, for which a task copies A. 0 if it is read where it lies."""


class _Operands(NamedTuple):
    a: Pointer
    b: Pointer
    packed: Pointer | None
    copied: Pointer | None
    """Scratch memory for a run of A, if it is not read where it lies."""
    staged: Pointer | None
    """For the windows of a run, before their rows are paired."""
    sums: Pointer
    geometry: Any
    cuts: Sequence[Cut]


@kernel
def _multiply(design: _Design, epilogue: Epilogue, *, operands: _Operands, arrays: Arrays) -> None:
    slabs, _, tile, copied_rows = design
    a, b, packed, copied, staged, sums, geometry, cuts = operands
    run = tuning.SUM_RUN * tile.dot.terms
    numbers = unravel(task_index(), [cut.parts for cut in cuts])
    (first, stop), groups, own_rows, own_slabs = (cut.range(i) for cut, i in zip(cuts, numbers, strict=True))
    a_pitch = slabs.groups * design.rows
    rows = own_rows[1] - own_rows[0]
    streams = [(a, a_pitch), (b, slabs.pitch)] if slabs.is_input else [(a, a_pitch)]
    shares = ceil_div(slabs.width, tile.width)  # of the next run, which the products prefetch between them
    lanes = builder().target.lanes(sums.dtype)
    if packed and slabs.width % lanes:  # no copy touches the lanes beyond a row
        for k in loop(tuning.SUM_RUN):
            (packed + k * tile.b_step + slabs.width // lanes * lanes).store(constant(0, packed.dtype, lanes))
    for group in loop(groups[1], groups[0]):
        source = b + group * slabs.channels
        top = group * design.rows + own_rows[0]
        for slab in loop(own_slabs[1], own_slabs[0]):
            for start in loop(stop, first, run):
                end = at_most(start + run, stop)
                depth = (end - start + tile.dot.terms - 1) // tile.dot.terms
                left = a + start * a_pitch + top
                right = packed or source + start * slabs.pitch
                if copied:
                    first_row = at_most(top, a_pitch - copied_rows)
                    source_rows = a + start * a_pitch + first_row
                    _copy_rows(
                        copied_rows, a_pitch, tile.a_step, source=source_rows, to=copied, count=end - start
                    ).call()
                    left = copied + (top - first_row)
                if packed and staged:
                    slabs.pack(source, staged, slabs.width, slab, (start, end), geometry)
                    _copy_rows(
                        slabs.width, slabs.width, tile.b_step, source=staged, to=packed, count=end - start
                    ).call()
                elif packed:
                    slabs.pack(source, packed, tile.b_step, slab, (start, end), geometry)
                for j, width in pieces(slabs.width, tile.width):
                    turns = tile.turns(rows, depth)
                    share = j // tile.width
                    prefetch = [Ahead.over(at + end * n, run * n // shares, turns, share) for at, n in streams]
                    finish = Finish(arrays, where(end < stop, 0, 1), numbers[0] * a_pitch + top, slab * slabs.width + j)
                    m = Matrices(left, right + j, rows, depth, Sums(sums + j * rows, start - first))
                    multiply(tile._replace(width=width), epilogue, m=m, finish=finish, prefetch=prefetch).call()


def _cuts_of_result(tasks: int, rows: int, least_rows: int, height: int, slabs: Slabs) -> tuple[Cut, Cut, Cut]:
    by_group = Cut.into(slabs.groups, tasks)
    by_slab = Cut.into(slabs.count, ceil_div(tasks, by_group.parts))
    wanted = min(ceil_div(tasks, by_group.parts * by_slab.parts), ceil_div(rows, least_rows))
    room = int(tuning.SUMS_CACHE_SHARE * target.current().cache_bytes) // FLOAT32.itemsize
    return by_group, Cut.into(rows, wanted, height, room // slabs.width), by_slab


def _count(cuts: Sequence[Cut]) -> int:
    return prod(cut.parts for cut in cuts)


def _cuts(depth: int, rows: int, height: int, slabs: Slabs, cycles: float) -> tuple[Cut, ...]:
    """Only the cut of the sum ignores the number of threads."""
    most = sum_parts(cycles, depth, 1)
    is_long = depth > tuning.LONG_SUM * most * max(rows, tuning.SUM_RUN)
    blocks = _cuts_of_result(1 if is_long else most, rows, tuning.LEAST_TASK_ROWS, height, slabs)
    by_term = split_sum(depth, cycles, _count(blocks))
    tasks = ceil_div(task_count(cycles, tuning.FEW_TASKS_PER_THREAD), by_term.parts)
    cuts = _cuts_of_result(tasks, rows, tuning.LEAST_TASK_ROWS, height, slabs)
    if by_term.parts * _count(cuts) < (threads := task_count(cycles, per_thread=1)):
        cuts = _cuts_of_result(threads // by_term.parts, rows, tuning.SCARCE_TASK_ROWS, height, slabs)
    return by_term, *cuts


@dataclass(frozen=True)
class TransposedProduct(Kernel):
    """It takes what B comes from, and A as (depth, groups, rows). The result is (parts, groups, rows, columns)."""

    detail: str
    design: _Design
    packs: bool
    """B is copied, and not read where it lies."""
    geometry: Any
    """What the slabs need besides, to be packed. It is passed as the kernel runs."""
    cuts: tuple[Cut, ...]
    """Of the sum, the groups, the rows and the slabs."""
    cycles: float

    @classmethod
    def of(cls, detail: str, depth: int, rows: int, slabs: Slabs, dtype: DType, dot: Dot, geometry: Any = None) -> Self:
        lanes = target.current().lanes(dtype)
        width = tile_width(slabs.width, dtype)
        height = tile_height(rows, min(width, slabs.width), dtype)
        vectors = slabs.groups * rows * slabs.count * ceil_div(slabs.width, lanes)
        cycles = (depth / dot.terms + tuning.PRODUCT_FINISH_TERMS) * vectors * tuning.MULTIPLY_ADD_CYCLES
        cuts = _cuts(depth, rows, height, slabs, cycles)
        is_crowded = _is_crowded(slabs.pitch, dtype, tuning.CROWDED_B_BYTES) and rows >= tuning.LEAST_COPY_USES
        is_paired = dot is not Dot.PLAIN
        packs = is_paired or is_crowded or not slabs.is_input or slabs.channels % (lanes // 2) > 0
        a_pitch = slabs.groups * rows
        is_a_crowded = _is_crowded(a_pitch, dtype, tuning.CROWDED_A_BYTES) and slabs.width >= tuning.LEAST_COPY_USES
        copies = is_paired or is_a_crowded
        copied_rows = cuts[2].longest if copies else 0
        a_step = _spread_pitch(copied_rows, dtype) if copies else a_pitch
        b_step = _spread_pitch(slabs.width, dtype) if packs else slabs.pitch
        tile = RegisterTile(height, width, 1, a_step, b_step, rows % height > 0, dot, b_is_padded=packs)
        return cls(detail, _Design(slabs, rows, tile, copied_rows), packs, geometry, cuts, cycles)

    @property
    def rows(self) -> Rows:
        return Rows(self.design.slabs.count * self.design.slabs.width)

    @property
    def summary(self) -> Summary:
        multiply_adds = self.cuts[0].total * self.design.slabs.groups * self.design.rows * self.rows.columns
        return Summary("DIRECT", self.detail, 2 * multiply_adds, dot=self.design.tile.dot)

    def total(self, a: Symbolic, b: Symbolic) -> Symbolic:
        """The sum of the parts, as (groups * rows, columns)."""
        shape = (self.cuts[0].parts, self.design.slabs.groups * self.design.rows, self.rows.columns)
        factors = [b, a] if self.design.tile.dot is Dot.PLAIN else [to_bfloat16(x.dense()) for x in (b, a)]
        return call_kernel(self, factors, shape, a.dtype).sum(0)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        b, a = inputs
        slabs, _, tile, copied_rows = self.design
        dtype = tile.dot.total(b.dtype)
        packed = scratch(dtype, tuning.SUM_RUN * tile.b_step) if self.packs else None
        copied = scratch(dtype, tuning.SUM_RUN * tile.a_step) if copied_rows else None
        is_staged = dtype != b.dtype and self.geometry is not None
        staged = scratch(b.dtype, tuning.SUM_RUN * tile.dot.terms * slabs.width) if is_staged else None
        sums = scratch(dtype, self.cuts[2].longest * round_up(slabs.width, tile.width))
        operands = _Operands(a, b, packed, copied, staged, sums, self.geometry, self.cuts)
        launch = _multiply(
            self.design, Epilogue.by_rows(sink, self.rows.columns), operands=operands, arrays=sink.arrays
        )
        yield launch.over(_count(self.cuts), self.cycles)


def multiply_transposed(a: Symbolic, b: Symbolic, groups: int = 1, dot: Dot = Dot.PLAIN) -> Symbolic:
    """From (..., groups * rows) and (..., groups * columns) to (groups * rows, columns)."""
    rows = a.shape[-1] // groups
    columns = b.shape[-1] // groups
    lanes = target.current().lanes(a.dtype)
    if groups == 1 and columns < 2 * lanes <= rows:  # vectors run along the columns, which the other way fills better
        return multiply_transposed(b, a, dot=dot).T
    width = slab_size(columns, slab_columns(rows), lanes)
    slabs = Slabs(groups, columns, columns // width, width)
    return TransposedProduct.of("transposed matmul", a.size // a.shape[-1], rows, slabs, a.dtype, dot).total(a, b)
