"""The kernel that changes a layout: it copies a strided view in square blocks, each turned in registers."""

from collections.abc import Sequence
from math import prod

from minifw.backends.cpu.jobs import Job, task_count
from minifw.backends.rounding import ceil_div
from minifw.codegen import target
from minifw.codegen.builder import builder
from minifw.codegen.control import cases, loop, unravel
from minifw.codegen.kernel import kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, Value, at_most, constant, shuffle, transposed
from minifw.planner.expressions import Dims

BOX = (256, 64)  # elements along the source's rows and along the result's, in one unit of work


def transpose_block(source: Pointer, pitch: Int, to: Pointer, to_pitch: Int, rows: Int, columns: Int) -> None:
    """`to[j, i] = source[i, j]`, for at most a vector's worth of rows and of columns."""
    lanes = builder().target.lanes(source.dtype)
    blank = constant(0, source.dtype, lanes)
    loaded = [
        blank if (i < rows) is False else (source + i * pitch).load(lanes, columns, i < rows) for i in range(lanes)
    ]
    if isinstance(rows, int) and rows <= 4 and to_pitch is rows:  # such as the colours of an image
        for start in range(0, rows * lanes, lanes):
            (to + start).store(_interleaved(loaded[:rows], start), columns * rows - start)
        return
    for j, column in enumerate(transposed(loaded)):
        if (j < columns) is not False:
            (to + j * to_pitch).store(column, rows, j < columns)


def _interleaved(rows: Sequence[Value], start: int) -> Value:
    """One vector of the sequence that takes an element from each row in turn."""
    result, lanes = rows[0], rows[0].lanes
    for i, row in enumerate(rows):
        picks = (divmod(start + lane, len(rows)) for lane in range(lanes))
        result = shuffle([lanes + j if k == i else lane for lane, (j, k) in enumerate(picks)], result, row)
    return result


@kernel
def _transpose(
    short: tuple[int, int],
    packed: bool,
    *,
    source: Pointer,
    to: Pointer,
    extents: Sequence[Int],
    strides: Sequence[Sequence[Int]],
    counts: Sequence[Int],
    units: Sequence[Int],
) -> None:
    """`short` gives the extents that are below a vector's, and 0 for others."""
    lanes, (total, each) = builder().target.lanes(source.dtype), units
    (*source_steps, pitch), (*to_steps, to_pitch) = strides
    for unit in loop(at_most((task_index() + 1) * each, total), task_index() * each):
        *outer, box_j, box_i = unravel(unit, counts)
        a, b = (
            p + sum(k * s for k, s in zip(outer, steps, strict=True))
            for p, steps in ((source, source_steps), (to, to_steps))
        )
        for i in loop(
            (short[1] and 1) or at_most((box_i + 1) * BOX[1], extents[1]), 0 if short[1] else box_i * BOX[1], lanes
        ):
            for j in loop(
                (short[0] and 1) or at_most((box_j + 1) * BOX[0], extents[0]), 0 if short[0] else box_j * BOX[0], lanes
            ):
                columns, rows = short[0] or extents[0] - j, short[1] or extents[1] - i
                for whole in cases((bool(short[0]) or columns >= lanes) & (bool(short[1]) or rows >= lanes)):
                    height, width = (
                        (short[1] or lanes, short[0] or lanes) if whole else (rows, short[0] or at_most(columns, lanes))
                    )
                    step = short[1] if packed else to_pitch
                    transpose_block(a + i * pitch + j, pitch, b + j * step + i, step, height, width)


def transpose_job(source: Pointer, dims: Dims, to: Pointer) -> Job:
    walk = [(extent, stride, prod(n for n, _ in dims[axis + 1 :])) for axis, (extent, stride) in enumerate(dims)]
    last = walk.pop()
    along = next((dim for dim in walk if dim[1] == 1), (1, 1, 0))
    outer = [dim for dim in walk if dim is not along]
    extents = along[0], last[0]
    counts = [*(dim[0] for dim in outer), *map(ceil_div, extents, BOX)]
    lanes = target.current().lanes(source.dtype)
    cycles = prod(dim[0] for dim in outer) * prod(ceil_div(n, lanes) for n in extents) * (20 + 5 * min(*extents, lanes))
    each = ceil_div(prod(counts), task_count(cycles))
    launch = _transpose(
        (along[0] if along[0] < lanes else 0, last[0] if last[0] < lanes else 0),
        last[0] == along[2] < lanes,
        source=source,
        to=to,
        extents=extents,
        strides=([*(dim[1] for dim in outer), last[1]], [*(dim[2] for dim in outer), along[2]]),
        counts=counts,
        units=(prod(counts), each),
    )
    return Job(launch, ceil_div(prod(counts), each), cycles)
