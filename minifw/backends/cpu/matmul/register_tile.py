"""The one register tile. It serves matrix products, convolution, both its gradients and Winograd's products."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple

from minifw import tuning
from minifw.backends.cpu.memory import LINE
from minifw.backends.epilogue import Epilogue, is_long
from minifw.codegen import target
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, cases, grid, loop, ravel, when
from minifw.codegen.dots import Dot
from minifw.codegen.kernel import kernel
from minifw.codegen.memory import Pointer, on_stack
from minifw.codegen.values import Bool, Int, Register, Size, at_most, constant
from minifw.compiler.ir.sink import Arrays
from minifw.compiler.rounding import ceil_div, round_up
from minifw.tensor_types import UINT8, DType


def tile_width(columns: int, dtype: DType, most_vectors: int = tuning.TILE_VECTORS, dot: Dot = Dot.PLAIN) -> int:
    """The columns of a tile. The first choice that leaves no narrow remainder wins."""
    processor = target.current()
    lanes = processor.lanes(dtype)
    vectors = ceil_div(columns, lanes)
    room = processor.registers - 1 - dot.needs_spare_register(processor)  # beside an element of A
    heights = tuning.TILE_ROWS[processor.registers]
    choices = [n for n, height in heights.items() if n <= most_vectors and n * height + n <= room]
    return lanes * next((n for n in choices if vectors % n == 0 and (n > 1 or vectors == 1)), choices[0])


def tile_height(rows: int, width: int, dtype: DType, windows: bool = False) -> int:
    """The rows of a tile: the most, whose code all sizes share, unless fewer waste much less in the last one."""
    processor = target.current()
    vectors = ceil_div(width, processor.lanes(dtype))
    most = min(tuning.TILE_ROWS[processor.registers][vectors], rows, tuning.TILE_WINDOWS if windows else rows)
    return _best_height(rows, vectors, most)


@lru_cache(maxsize=tuning.REMEMBERED_LAYERS)
def _best_height(rows: int, vectors: int, most: int) -> int:
    def slots(height: int) -> float:
        multiply_adds = height * vectors + tuning.TILE_LOOP_SLOTS
        loads = height + vectors + tuning.TILE_LOAD_SLOTS
        return ceil_div(rows, height) * max(multiply_adds, loads, tuning.TILE_LATENCY_SLOTS)

    best = min(range(most, 0, -1), key=slots)
    return best if slots(most) > tuning.OWN_HEIGHT_GAIN * slots(best) else most


class RegisterTile(NamedTuple):
    """C[i, j] = sum over k of A[i * a_row + k * a_step] * B[k * b_step + j]."""

    height: int
    width: int
    a_row: Size
    a_step: Size
    b_step: Size
    ragged: bool
    """The rows are no multiple of the height. The last tile then overlaps the one before, and skips its first rows."""
    dot: Dot = Dot.PLAIN
    """What each element of A and B holds."""
    scattered: tuple[int, int] = (1, 0)
    """What is prefetched lies in so many rows, so many bytes apart. It is taken a line from each row in turn."""
    box: tuple[int, ...] = ()
    """For rows that are `Windows`, the taps along each axis, and lastly the length of a run of memory."""
    b_is_padded: bool = False
    """Its rows are whole vectors, so the last needs no mask, nor a register for that."""
    b_panel: int = 0
    """If B is several panels abreast, each `b_step` wide: how far apart they lie."""
    overlaps: bool = False
    """The epilogue of one tile runs during the product of the next. It has no `Sums`, `Windows` or reductions."""

    def b_offset(self, column: int) -> int:
        panel, within = divmod(column, self.b_step) if self.b_panel else (0, column)
        return panel * self.b_panel + within

    def turns(self, rows: Int, depth: Int) -> Int:
        """Of the innermost loop, for a column of tiles."""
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
    """Bytes that a later product reads, which this one prefetches from `start`, so many in each turn."""

    at: Pointer
    start: Int
    per_turn: Int

    @classmethod
    def over(cls, at: Pointer, size: Int, turns: Int, share: Int = 0) -> "Ahead":
        """One of several equal shares, of `size` elements each."""
        size *= at.dtype.itemsize
        return cls(at.view(UINT8), share * size, at_most((size + turns) // (turns + 1), LINE))

    def fetch(self, done: Variable, scattered: tuple[int, int]) -> None:
        rows, stride = scattered
        offset = position = done.value
        if rows > 1:
            line = position >> (LINE.bit_length() - 1)
            offset = line % rows * stride + line // rows * LINE
        (self.at + offset).prefetch()
        done.value = position + self.per_turn


def _terms(
    tile: RegisterTile, depth: Int, windows: Windows | None, warm: Callable[[Int], None] | None
) -> Iterator[tuple[Int, Int]]:
    """Each k, after its offset in a row of A. In between it calls `warm` for each row of the tile."""
    if warm and not windows:  # all at once, the prefetches would fill the processor's queue and hold up the arithmetic
        share = (depth + tile.height - 1) // tile.height
        for i in loop(tile.height):
            warm(i)
            yield from ((k * tile.a_step, k) for k in loop(at_most((i + 1) * share, depth), i * share))
        return
    if warm:
        for i in range(tile.height):
            warm(i)
    if windows is None:
        yield from ((k * tile.a_step, k) for k in loop(depth))
        return
    *box, run = tile.box
    for tap in grid(box):
        offset = sum(t * stride for t, stride in zip(tap, windows.strides, strict=True))
        for k in range(run) if run <= tuning.UNROLLED_DEPTH else loop(run):
            yield offset + k, ravel(tap, box) * run + k


def _accumulate(
    tile: RegisterTile,
    m: Matrices,
    top: Int,
    counts: Mapping[int, Int],
    fetches: Sequence[tuple[Ahead, Variable]],
    warm: Callable[[Int], None] | None,
) -> dict[tuple[int, int], Variable]:
    """The sums of one tile, by row and first column. `counts` has the lanes in use from each first column."""
    lanes = builder().target.lanes(m.b.dtype)
    c = {(i, j): Variable(constant(0, m.b.dtype, lanes)) for i in range(tile.height) for j in counts}
    starts = [
        m.a + ((m.windows.starts + (top + i)).load() if m.windows else (top + i) * tile.a_row)
        for i in range(tile.height)
    ]
    for offset, k in _terms(tile, m.depth, m.windows, warm):
        line = m.b + ((m.b_rows + k).load() if m.b_rows else k * tile.b_step)
        right = {
            j: (line + tile.b_offset(j)).load(lanes, lanes if tile.b_is_padded else count)
            for j, count in counts.items()
        }
        for i, row in enumerate(starts):
            left = (row + offset).splat(lanes)
            for j, b in right.items():
                c[i, j].value = tile.dot.add(c[i, j].value, left, b)
        for ahead, done in fetches:
            ahead.fetch(done, tile.scattered)
    return c


def _warm(epilogue: Epilogue, finish: Finish, is_due: Bool, columns: Iterable[int], top: Int, i: Int) -> None:
    """Prefetch what the epilogue needs for one row of a tile."""
    with when(is_due):
        for j in columns:
            epilogue.prefetch(finish.arrays, [finish.row_of(top + i)], finish.column + j)


def _by_columns(
    c: Mapping[tuple[int, int], Variable], counts: Mapping[int, Int], in_loop: bool
) -> Iterator[tuple[Int, Int, list[Register]]]:
    """Each vector's first column and lanes in use, with its sums in all the rows.

    `in_loop`, the sums wait in memory. That leaves the registers to a long epilogue, and its code is written once.
    """
    rows = range(len(c) // len(counts))
    like = c[0, 0].value
    lanes = like.lanes
    if not in_loop:
        yield from ((j, used, [c[i, j].value for i in rows]) for j, used in counts.items())
        return
    parked = on_stack(like.dtype, len(c) * lanes)
    for (i, j), total in c.items():
        (parked + (j * len(rows) + i * lanes)).store(total.value)
    rest = [(j, used) for j, used in counts.items() if used is not lanes]
    whole = ((j, lanes) for j in loop((len(counts) - len(rest)) * lanes, step=lanes))
    for column, used in chain(whole, rest):
        yield column, used, [(parked + (column * len(rows) + i * lanes)).load(lanes) for i in rows]


def _overlapped(
    tile: RegisterTile,
    epilogue: Epilogue,
    m: Matrices,
    finish: Finish,
    counts: Mapping[int, Int],
    fetches: Sequence[tuple[Ahead, Variable]],
) -> None:
    """Each tile waits in memory, and its rows go through the epilogue between the terms of the next.

    A processor has units that cannot multiply. One after the other, the product or the epilogue would leave some idle.
    """
    lanes = builder().target.lanes(m.b.dtype)
    pitch = len(counts) * lanes
    parked = on_stack(m.b.dtype, tile.height * pitch)

    def finish_row(top: Int, i: Int) -> None:
        for j, used in counts.items():
            result = (parked + i * pitch + j).load(lanes)
            epilogue.apply(finish.arrays, [(finish.row_of(top + i), result, True)], finish.column + j, lanes, used)

    def between(start: Int, top: Int, i: Int) -> None:
        _warm(epilogue, finish, True, counts, top, i)
        with when(start > 0):
            finish_row(start - tile.height, i)

    last_top = m.rows - tile.height
    for start in loop(m.rows, step=tile.height):
        top = at_most(start, last_top)
        for (i, j), total in _accumulate(tile, m, top, counts, fetches, partial(between, start, top)).items():
            (parked + i * pitch + j).store(total.value)
    last_start = (m.rows - 1) // tile.height * tile.height
    for row in loop(tile.height, last_start - last_top):
        finish_row(last_top, row)


def product(
    tile: RegisterTile,
    epilogue: Epilogue | None,
    *,
    m: Matrices,
    finish: Finish | None = None,
    prefetch: Sequence[Ahead] = (),
    count: Int | None = None,
) -> None:
    """A column of tiles. The `count` of columns in its last vector may be known only as it runs."""
    lanes = builder().target.lanes(m.b.dtype)
    counts: dict[int, Int] = {j: min(lanes, tile.width - j) for j in range(0, tile.width, lanes)}
    if count is not None:
        counts[max(counts)] = count
    pitch = round_up(tile.width, lanes)
    sums = m.sums
    fetches = [(ahead, Variable(ahead.start)) for ahead in prefetch]
    if epilogue and finish:
        for j in counts:
            epilogue.prefetch_shared(finish.arrays, finish.column + j)

        if tile.overlaps:
            _overlapped(tile, epilogue, m, finish, counts, fetches)
            return
    for start in loop(m.rows, step=tile.height):
        top = at_most(start, m.rows - tile.height) if tile.ragged else start
        is_new: list[Bool] = [not tile.ragged or i == tile.height - 1 or top + i >= start for i in range(tile.height)]
        warm = None
        if epilogue and finish:
            targets = [finish.row_of(top + i) for i in range(tile.height)]
            warm = partial(_warm, epilogue, finish, sums is None or finish.now > 0, counts, top)
        c = _accumulate(tile, m, top, counts, fetches, warm)
        if sums:  # each block starts from 0, so that rounding errors do not grow with the whole depth
            with when(sums.resume > 0):
                for (i, j), total in c.items():
                    total.value += (sums.at + top * pitch + (i * pitch + j)).load(lanes)
        for is_last in cases(finish is not None and (sums is None or finish.now > 0)):
            if is_last and epilogue and finish:
                for column, used, totals in _by_columns(c, counts, is_long(epilogue.formula)):
                    results = list(zip(targets, totals, is_new, strict=True))
                    epilogue.apply(finish.arrays, results, finish.column + column, lanes, used)
            elif sums:
                for (i, j), total in c.items():
                    (sums.at + top * pitch + (i * pitch + j)).store(total.value, when=is_new[i])


multiply = kernel(product)
"""`product`, compiled apart and shared by its callers."""
