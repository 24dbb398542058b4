"""The one register tile. It serves convolution, FC, both gradients and Winograd's products."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minifw.backends.cpu.memory import LINE
from minifw.backends.epilogue import Epilogue
from minifw.codegen import target
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, cases, grid, loop, ravel, when
from minifw.codegen.kernel import kernel
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Bool, Int, Size, at_most, constant, dot_bytes, multiply_add
from minifw.compiler.ir.sink import Arrays
from minifw.compiler.rounding import ceil_div, round_up
from minifw.tensor_types import UINT8, DType

# The most rows for each number of vectors, by the number of registers. The sums, one row of B and one element
# of A must fit. Eight sums keep two multiply-add units with a latency of four busy, and more save loads.
MAX_ROWS = {32: {4: 6, 3: 8, 5: 5, 2: 12, 1: 12}, 16: {2: 6, 3: 4, 1: 12}}
MAX_WINDOWS = 8  # each takes an address register
UNROLLED_DEPTH = 12


def tile_width(columns: int, dtype: DType, most: int = 5) -> int:
    """The columns of a tile. The first choice that leaves no narrow remainder wins."""
    lanes = target.current().lanes(dtype)
    vectors = ceil_div(columns, lanes)
    choices = [n for n in MAX_ROWS[target.current().registers] if n <= most]
    return lanes * next((n for n in choices if vectors % n == 0 and (n > 1 or vectors == 1)), choices[0])


def tile_height(rows: int, width: int, dtype: DType, windows: bool = False) -> int:
    """The rows of a tile: many, but with little waste in the last one."""
    vectors = ceil_div(width, target.current().lanes(dtype))
    most = min(MAX_ROWS[target.current().registers][vectors], rows, MAX_WINDOWS if windows else rows)
    return min(range(most, 0, -1), key=lambda n: ceil_div(rows, n) * max(n * vectors + 0.7, n + vectors + 0.5, 9))


class Tile(NamedTuple):
    """C[i, j] = sum over k of A[i * a_row + k * a_step] * B[k * b_step + j]."""

    height: int
    width: int
    a_row: Size
    a_step: int
    b_step: int
    ragged: bool
    """The rows are no multiple of the height. The last tile then overlaps the one before, and skips its first rows."""
    bytewise: bool = False
    """Each int32 of A holds four unsigned bytes, and each of B four signed ones."""
    scattered: tuple[int, int] = (1, 0)
    """What is prefetched lies in so many rows, so many bytes apart. It is taken a line from each row in turn."""
    box: tuple[int, ...] = ()
    """For rows that are `Windows`, the taps along each axis, and lastly the length of a run of memory."""

    def steps(self, rows: Int, depth: Int) -> Int:
        return (rows + self.height - 1) // self.height * depth


class Windows(NamedTuple):
    """Rows of A that are no matrix: each starts where a table says, and k runs through a box of taps."""

    starts: Pointer
    strides: Sequence[Int]


class Sums(NamedTuple):
    """Where C is kept between two blocks of k. Its rows are whole vectors."""

    at: Pointer
    resume: Int


class Matrices(NamedTuple):
    a: Pointer
    b: Pointer
    rows: Int
    """At least the tile's height."""
    depth: Int
    sums: Sums | None
    windows: Windows | None = None
    b_rows: Pointer | None = None
    """Where each row of B starts, if they are not evenly spaced."""


class Finish(NamedTuple):
    """Where C lies in the result that the epilogue sees."""

    arrays: Arrays
    now: Int
    """This is the last block of k. Without `Sums`, it always is."""
    row: Int
    column: Int
    rows: Pointer | None = None
    """The result's row for each of C's, where they are not consecutive."""

    def row_of(self, i: Int) -> Int:
        return (self.rows + i).load() if self.rows else self.row + i


class Ahead(NamedTuple):
    """Bytes that a later product reads, which this one prefetches from `start`, at `step` for each k of each tile."""

    at: Pointer
    start: Int
    step: Int

    @classmethod
    def over(cls, at: Pointer, size: Int, steps: Int, share: Int = 0) -> "Ahead":
        """One of several equal shares, of `size` elements each."""
        size *= at.dtype.itemsize
        return cls(at.view(UINT8), share * size, at_most((size + steps) // (steps + 1), LINE))


def _steps(tile: Tile, depth: Int, windows: Windows | None) -> Iterator[tuple[Int, Int]]:
    """Each k, with its offset in a row of A."""
    if windows is None:
        yield from ((k * tile.a_step, k) for k in loop(depth))
        return
    *box, run = tile.box
    for tap in grid(box):
        offset = sum(t * stride for t, stride in zip(tap, windows.strides, strict=True))
        for k in range(run) if run <= UNROLLED_DEPTH else loop(run):
            yield offset + k, ravel(tap, box) * run + k


def product(
    tile: Tile,
    epilogue: Epilogue | None,
    *,
    m: Matrices,
    finish: Finish | None = None,
    prefetch: Sequence[Ahead] = (),
    count: Int | None = None,
) -> None:
    """A column of tiles. A tile of one vector may have a `count` of columns that is known only as it runs."""
    a, b, rows, depth, sums, windows, b_rows = m
    lanes = builder().target.lanes(b.dtype)
    vectors = [(j, min(lanes, tile.width - j) if count is None else count) for j in range(0, tile.width, lanes)]
    pitch = round_up(tile.width, lanes)
    fetched = [Variable(ahead.start) for ahead in prefetch]
    if epilogue and finish:
        for j, _ in vectors:
            epilogue.prefetch_shared(finish.arrays, finish.column + j)
    for start in loop(rows, step=tile.height):
        top = at_most(start, rows - tile.height) if tile.ragged else start
        new: list[Bool] = [not tile.ragged or i == tile.height - 1 or top + i >= start for i in range(tile.height)]
        if epilogue and finish:
            at = [finish.row_of(top + i) for i in range(tile.height)]
            with when(sums is None or finish.now > 0):
                for j, _ in vectors:
                    epilogue.prefetch(finish.arrays, at, finish.column + j)
        c = {(i, j): Variable(constant(0, b.dtype, lanes)) for i in range(tile.height) for j, _ in vectors}
        starts = [
            a + ((windows.starts + (top + i)).load() if windows else (top + i) * tile.a_row) for i in range(tile.height)
        ]
        for offset, k in _steps(tile, depth, windows):
            line = b + ((b_rows + k).load() if b_rows else k * tile.b_step)
            right = {j: (line + j).load(lanes, n) for j, n in vectors}
            for i, row in enumerate(starts):
                left = (row + offset).splat(lanes)
                for j, _ in vectors:
                    before = c[i, j].value
                    c[i, j].value = (
                        dot_bytes(before, left, right[j]) if tile.bytewise else multiply_add(left, right[j], before)
                    )
            for ahead, done in zip(prefetch, fetched, strict=True):
                many, stride = tile.scattered
                n = done.value
                (ahead.at + (n if many == 1 else (n >> 6) % many * stride + (n >> 6) // many * LINE)).prefetch()
                done.value = n + ahead.step
        if sums:  # each block starts from 0, so that rounding errors do not grow with the whole depth
            with when(sums.resume > 0):
                for (i, j), total in c.items():
                    total.value += (sums.at + top * pitch + (i * pitch + j)).load(lanes)
        for last in cases(finish is not None and (sums is None or finish.now > 0)):
            if last and epilogue and finish:
                for j, used in vectors:
                    results = [(at[i], c[i, j].value, new[i]) for i in range(tile.height)]
                    epilogue.apply(finish.arrays, results, finish.column + j, lanes, used)
            elif sums:
                for (i, j), total in c.items():
                    (sums.at + top * pitch + (i * pitch + j)).store(total.value, when=new[i])


multiply = kernel(product)
"""`product`, compiled apart and shared by its callers."""
