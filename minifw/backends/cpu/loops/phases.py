"""The loop for a stage with phases. A task takes its rows a block at a time through all of them."""

from collections.abc import Sequence
from typing import NamedTuple

from minifw.backends.cpu.loops.fused import loop_cycles, reduce_row
from minifw.backends.cpu.tasks import Cut, task_count
from minifw.backends.epilogue import Access, Epilogue
from minifw.codegen.builder import builder
from minifw.codegen.control import loop, vectors
from minifw.codegen.kernel import Launch, kernel, task_index
from minifw.codegen.values import Int, at_most
from minifw.compiler.ir.formula import Formula
from minifw.compiler.ir.sink import Arrays
from minifw.compiler.ir.stage import Phases
from minifw.compiler.ir.walks import Dims, cuts_of, loop_extents, strides_along
from minifw.tensor_types import FLOAT32


class _Design(NamedTuple):
    """Of one phase."""

    formula: Formula
    is_per_row: bool
    """It computes one number for each row, so its vectors run down the rows."""
    column_strides: tuple[int, ...]
    are_inner: tuple[bool, ...]
    """For each operand, store and total: whether it is scratch memory, which holds only the present block."""


class _Arguments(NamedTuple):
    arrays: Arrays
    row_walks: Sequence[tuple[tuple[Int, Int], ...]]


def _at_block(design: _Design, arrays: Arrays, row_sizes: Sequence[Int], top: Int) -> Arrays:
    """With the inner arrays moved so that the block's first row, by its true number, is at their start."""
    offsets = [-top * size if is_inner else 0 for size, is_inner in zip(row_sizes, design.are_inner, strict=True)]
    totals = offsets[len(design.column_strides) :]
    return arrays.moved(offsets)._replace(
        partials=[at + offset for at, offset in zip(arrays.partials, totals, strict=True)]
    )


def _run_phase(design: _Design, given: _Arguments, columns: Int, top: Int, bottom: Int) -> None:
    lanes = builder().target.lanes(FLOAT32)
    row_sizes = [1 if design.is_per_row else walk[0][1] for walk in given.row_walks] + [1] * len(given.arrays.partials)
    arrays = _at_block(design, given.arrays, row_sizes, top)
    epilogue = Epilogue(design.formula, tuple(map(Access, given.row_walks, design.column_strides)), columns)
    if design.is_per_row:
        for row, count in vectors(bottom, top, lanes):
            epilogue.compute(arrays, [(0, None, True)], row, lanes, count)
        return
    for row in loop(bottom, top):
        for at, total in zip(arrays.partials, reduce_row(epilogue, arrays, row, 0, columns, lanes), strict=True):
            (at + row).store(total)


@kernel
def _phases(designs: tuple[_Design, ...], *, phases: Sequence[_Arguments], columns: Int, block: int, cut: Cut) -> None:
    first, stop = cut.range(task_index())
    for top in loop(stop, first, block):
        for design, given in zip(designs, phases, strict=True):
            _run_phase(design, given, columns, top, at_most(top + block, stop))


def _by_rows(dims: Dims, size: int, columns: int) -> Access:
    """A walk as one through the rows' first elements, and a stride along a row."""
    extents = loop_extents(size, {columns, *cuts_of(dims)})
    *row_walk, (_, column_stride) = zip(extents, strides_along(dims, extents), strict=True)
    return Access(tuple(row_walk) or ((1, 0),), column_stride)


def phases_launch(phases: Phases) -> Launch:
    designs = []
    arguments = []
    cycles = 0.0
    for stage in phases.stages:
        sink = stage.sink
        is_per_row = sink.size == phases.rows
        columns = sink.size if is_per_row else phases.columns
        accesses = [_by_rows(dims, sink.size, columns) for dims in sink.walks]
        column_strides = tuple(access.column_stride for access in accesses)
        are_inner = tuple(x.buffer.per_thread for x in (*sink.operands, *sink.stores, *sink.totals))
        designs.append(_Design(sink.formula, is_per_row, column_strides, are_inner))
        arguments.append(_Arguments(sink.arrays._replace(partials=sink.totals), [access.rows for access in accesses]))
        cycles += loop_cycles(sink, columns)
    cut = Cut.into(phases.rows, task_count(cycles))
    launch = _phases(tuple(designs), phases=arguments, columns=phases.columns, block=phases.block, cut=cut)
    return launch.over(cut.parts, cycles)
