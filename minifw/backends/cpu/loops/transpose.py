"""The kernel that changes a layout: it copies a strided view in square blocks, each turned in registers."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from minifw import tuning
from minifw.backends.cpu.tasks import Cut, task_count
from minifw.codegen import target
from minifw.codegen.builder import builder
from minifw.codegen.control import loop, unravel
from minifw.codegen.kernel import Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, Register, at_most, constant, shuffle, transposed
from minifw.compiler.ir.walks import Dims
from minifw.compiler.rounding import ceil_div


def transpose_block(
    source: Pointer, pitch: Int, to: Pointer, to_pitch: Int, rows: Int, columns: Int, pads: bool = False
) -> None:
    """`to[j, i] = source[i, j]`, for at most a vector's worth of rows and of columns.

    If it `pads`, it stores whole vectors, which end in zeros.
    """
    lanes = builder().target.lanes(source.dtype)
    blank = constant(0, source.dtype, lanes)
    loaded = [
        blank if (i < rows) is False else (source + i * pitch).load(lanes, columns, i < rows) for i in range(lanes)
    ]
    # A few packed rows, such as the colours of an image, are interleaved.
    if isinstance(rows, int) and rows <= tuning.INTERLEAVED_ROWS and to_pitch is rows and not pads:
        for start in range(0, rows * lanes, lanes):
            (to + start).store(_interleaved(loaded[:rows], start), columns * rows - start)
        return
    for j, column in enumerate(transposed(loaded)):
        if (j < columns) is not False:
            (to + j * to_pitch).store(column, lanes if pads else rows, j < columns)


def _interleaved(rows: Sequence[Register], start: int) -> Register:
    """One vector of the sequence that takes an element from each row in turn."""
    result = rows[0]
    lanes = rows[0].lanes
    for i, row in enumerate(rows):
        picks = (divmod(start + lane, len(rows)) for lane in range(lanes))
        result = shuffle([lanes + j if k == i else lane for lane, (j, k) in enumerate(picks)], result, row)
    return result


class _Side(NamedTuple):
    """One of the two dimensions that change places, cut into boxes."""

    extent: Int
    box: Int

    def vectors(self, short: int, box: Int, lanes: int) -> Iterator[Int]:
        """The start of each vector in one box.

        The last overlaps the one before it. Masks would be slow, where what they leave out is on a page never touched.
        """
        if short:
            yield 0
        else:
            for start in loop(at_most((box + 1) * self.box, self.extent), box * self.box, lanes):
                yield at_most(start, self.extent - lanes)


class Stack(NamedTuple):
    """Matrices along some outer axes."""

    at: Pointer
    outer: Sequence[Int]
    """The strides of those."""
    pitch: Int
    """The stride of the one of a matrix's two axes along which its elements are no neighbours."""

    def matrix(self, coordinates: Sequence[Int]) -> Pointer:
        return self.at + sum(i * stride for i, stride in zip(coordinates, self.outer, strict=True))

    def element(self, coordinates: Sequence[Int], row: Int, column: Int, is_transposed: bool) -> Pointer:
        return self.matrix(coordinates) + (column * self.pitch + row if is_transposed else row * self.pitch + column)


@kernel
def _transpose(
    short: tuple[int, int],
    packed: bool,
    *,
    source: Stack,
    to: Stack,
    sides: Sequence[_Side],
    counts: Sequence[Int],
    cut: Cut,
) -> None:
    """`short` gives the sides that are below a vector's length, and 0 for others. `packed` rows leave no gaps."""
    lanes = builder().target.lanes(to.at.dtype)
    first, stop = cut.range(task_index())
    to_pitch = short[1] if packed else to.pitch
    for unit in loop(stop, first):
        *outer, box_j, box_i = unravel(unit, counts)
        a = source.matrix(outer)
        b = to.matrix(outer)
        for i in sides[1].vectors(short[1], box_i, lanes):
            for j in sides[0].vectors(short[0], box_j, lanes):
                block = a + i * source.pitch + j
                rows = short[1] or lanes
                transpose_block(block, source.pitch, b + j * to_pitch + i, to_pitch, rows, short[0] or lanes)


class _Dim(NamedTuple):
    extent: int
    source_stride: int
    to_stride: int


def transpose_launch(source: Pointer, dims: Dims, to: Pointer) -> Launch:
    lanes = target.current().lanes(source.dtype)
    *others, down = (_Dim(n, stride, prod(n for n, _ in dims[axis + 1 :])) for axis, (n, stride) in enumerate(dims))
    across = next((dim for dim in others if dim.source_stride == 1), _Dim(1, 1, 0))
    outer = [dim for dim in others if dim is not across]
    rows, columns = down.extent, across.extent  # of the source
    box = tuning.LONG_ROW_BOX if min(rows, columns) > tuning.LONG_ROWS else tuning.SHORT_ROW_BOX
    counts = [*(dim.extent for dim in outer), ceil_div(columns, box[0]), ceil_div(rows, box[1])]
    blocks = prod(counts[:-2]) * ceil_div(columns, lanes) * ceil_div(rows, lanes)
    cycles = blocks * (tuning.TURN_CYCLES + tuning.TURNED_VECTOR_CYCLES * min(columns, rows, lanes))
    cut = Cut.into(prod(counts), task_count(cycles))
    launch = _transpose(
        (columns if columns < lanes else 0, rows if rows < lanes else 0),
        rows == across.to_stride < lanes,
        source=Stack(source, [dim.source_stride for dim in outer], down.source_stride),
        to=Stack(to, [dim.to_stride for dim in outer], across.to_stride),
        sides=(_Side(columns, box[0]), _Side(rows, box[1])),
        counts=counts,
        cut=cut,
    )
    return launch.over(cut.parts, cycles)
