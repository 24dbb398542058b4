"""Many products of matrices that both change from run to run, as in attention.

Their sizes follow a text's length, so the code takes them all as it runs. It reads both factors where they lie.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from minifw import tuning
from minifw.backends.cpu.loops.transpose import Stack, transpose_block
from minifw.backends.cpu.matmul.register_tile import Finish, Matrices, RegisterTile, product
from minifw.backends.cpu.tasks import LONGEST_SUM, Cut, scratch, task_count
from minifw.backends.epilogue import Access, Epilogue
from minifw.backends.problem import require_wide
from minifw.codegen import target
from minifw.codegen.builder import builder
from minifw.codegen.control import cases, loop, unravel, when
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, at_most, equal
from minifw.compiler.ir.expressions import KernelCall
from minifw.compiler.ir.formula import Formula
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.rounding import ceil_div
from minifw.compiler.trace.symbolic import Symbolic
from minifw.tensor_types import Shape


class _Sizes(NamedTuple):
    batch: Sequence[Int]
    rows: Int
    depth: Int
    columns: Int


@kernel
def _turn(*, b: Pointer, pitch: Int, to: Pointer, to_pitch: Int, depth: Int, columns: Int) -> None:
    """A block of the columns of a B that lies transposed."""
    lanes = builder().target.lanes(b.dtype)
    for j in loop(columns, step=lanes):
        for k in loop(depth, step=lanes):
            for whole in cases((j + lanes <= columns) & (k + lanes <= depth)):
                height, width = (lanes if whole else at_most(left, lanes) for left in (columns - j, depth - k))
                transpose_block(b + j * pitch + k, pitch, to + k * to_pitch + j, to_pitch, height, width)


@kernel
def _tiles(
    formula: Formula, height: int, vectors: int, *, m: Matrices, finish: Finish, pitches: Sequence[Int], count: Int
) -> None:
    """A column of tiles. `pitches` are those of A, B and the result, and `count` is of the last vector's lanes."""
    a_row, b_step, columns = pitches
    tile = RegisterTile(height, vectors * builder().target.lanes(m.b.dtype), a_row, 1, b_step, ragged=height > 1)
    product(tile, Epilogue(formula, (Access.strided(columns, 1),), columns), m=m, finish=finish, count=count)


@kernel
def _multiply(
    formula: Formula,
    height: int,
    vectors: int,
    *,
    a: Stack,
    b: Stack,
    arrays: Arrays,
    sizes: _Sizes,
    chunks: Cut,
    cut: Cut,
    turned: Pointer | None,
) -> None:
    """A unit of work is a chunk of the rows of one product. `turned` has room for a block of a transposed B."""
    lanes = builder().target.lanes(a.at.dtype)
    width = vectors * lanes
    first, stop = cut.range(task_index())
    for unit in loop(stop, first):
        number, chunk = unravel(unit, [0, chunks.parts])
        coordinates = unravel(number, sizes.batch)
        top, bottom = chunks.range(chunk)
        rows = a.matrix(coordinates) + top * a.pitch
        for left in loop(sizes.columns, step=width):
            columns = at_most(sizes.columns - left, width)
            block = b.matrix(coordinates) + left * (b.pitch if turned else 1)
            if turned:
                _turn(b=block, pitch=b.pitch, to=turned, to_pitch=width, depth=sizes.depth, columns=columns).call()
            m = Matrices(rows, turned or block, bottom - top, sizes.depth, None)
            finish = Finish(arrays, 1, number * sizes.rows + top, left)
            pitches = a.pitch, width if turned else b.pitch, sizes.columns
            for used in range(1, vectors + 1):
                with when(equal((columns + lanes - 1) // lanes, used)):
                    count = columns - (used - 1) * lanes
                    _tiles(formula, height, used, m=m, finish=finish, pitches=pitches, count=count).call()


class _Layout(NamedTuple):
    offset: int
    batch_strides: Shape
    pitch: int

    def at(self, start: Address) -> Stack:
        return Stack(start + self.offset, self.batch_strides, self.pitch)


@dataclass(frozen=True)
class BatchedProduct(Kernel):
    """Its inputs are the expressions that hold A and B."""

    batch: Shape
    sides: tuple[int, int, int]
    """The rows, the depth and the columns."""
    a: _Layout
    b: _Layout
    b_transposed: bool

    @property
    def summary(self) -> Summary:
        return Summary("DIRECT", "batched matmul", 2 * prod(self.batch) * prod(self.sides))

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        a, b = inputs
        rows, depth, columns = self.sides
        processor = target.current()
        lanes = processor.lanes(a.dtype)
        vectors, most_rows = next(iter(tuning.TILE_ROWS[processor.registers].items()))
        height = most_rows if rows >= most_rows else 1 << (rows.bit_length() - 1)
        products = prod(self.batch)
        sums = products * (rows + tuning.PRODUCT_START_ROWS) * ceil_div(columns, lanes)
        cycles = sums * (depth + tuning.PRODUCT_FINISH_TERMS) * tuning.MULTIPLY_ADD_CYCLES
        tasks = task_count(cycles, tuning.FEW_TASKS_PER_THREAD)
        cached_rows = int(tuning.PRODUCT_CACHE_SHARE * processor.cache_bytes) // (depth * a.dtype.itemsize)
        chunks = Cut.into(rows, ceil_div(tasks, products), height, max(cached_rows, tuning.LEAST_TASK_ROWS))
        cut = Cut.into(products * chunks.parts, tasks)
        launch = _multiply(
            sink.formula,
            height,
            vectors,
            a=self.a.at(a),
            b=self.b.at(b),
            arrays=sink.arrays,
            sizes=_Sizes(self.batch, *self.sides),
            chunks=chunks,
            cut=cut,
            turned=scratch(a.dtype, depth * vectors * lanes) if self.b_transposed else None,
        )
        yield launch.over(cut.parts, cycles)


def _lies_along(x: Symbolic, axis: int) -> bool:
    return x.strides[axis] == 1 or x.shape[axis] == 1


def _in_rows(x: Symbolic) -> Symbolic:
    """A row-major copy, with each matrix once however often the batch repeats it."""
    batch = [size if stride else 1 for size, stride in zip(x.shape[:-2], x.strides, strict=False)]
    return x.strided([*batch, *x.shape[-2:]], x.strides).dense().broadcast_to(x.shape)


def multiply_batched(a: Symbolic, b: Symbolic) -> Symbolic:
    """Each sum is one chain in the order of k, whatever the layouts are."""
    require_wide(a)
    *batch, rows, depth = a.shape
    if depth > LONGEST_SUM:
        half = depth // 2
        return multiply_batched(a[..., :half], b[..., :half, :]) + multiply_batched(a[..., half:], b[..., half:, :])
    a = a if _lies_along(a, -1) else _in_rows(a)
    b = b if _lies_along(b, -1) or _lies_along(b, -2) else _in_rows(b)
    is_transposed = not _lies_along(b, -1)
    a_layout = _Layout(a.offset, a.strides[:-2], a.strides[-2])
    b_layout = _Layout(b.offset, b.strides[:-2], b.strides[-1 if is_transposed else -2])
    shape = (*batch, rows, b.shape[-1])
    batched = BatchedProduct(tuple(batch), (rows, depth, b.shape[-1]), a_layout, b_layout, is_transposed)
    call = KernelCall(batched, (a.expr.whole, b.expr.whole), prod(shape), a.dtype)
    return Symbolic(a.tape, a.tape.add(call), shape)
