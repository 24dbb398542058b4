"""The loop for a stage of elementwise expressions and reductions, at any shape."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from minifw import tuning
from minifw.backends.cpu.tasks import LONGEST_SUM, task_count
from minifw.backends.epilogue import Access, Epilogue
from minifw.backends.operations import FUNCTIONS, neutral
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, loop, unravel, vectors
from minifw.codegen.kernel import Launch, kernel, task_index
from minifw.codegen.memory import lanes_below
from minifw.codegen.values import Int, Register, at_most, fold_lanes, where
from minifw.compiler.ir.formula import Formula
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.ir.walks import ReducedAxes, cuts_of, loop_extents, strides_along
from minifw.compiler.rounding import ceil_div, round_up
from minifw.tensor_types import FLOAT32


class _Units(NamedTuple):
    """Loops over (*outer, rows, columns), cut into units of one `box` of rows and columns."""

    strides: Sequence[Sequence[Int]]
    """Along (*outer, rows): for each array of the formula, and lastly for the position."""
    extents: Sequence[Int]
    """The rows and the columns."""
    box: Sequence[Int]
    counts: Sequence[Int]
    """Of the units along each loop."""
    total: Int
    per_task: Int
    partial_strides: Sequence[Int]
    """Between the partial results of the units along each loop."""


@kernel
def _loop(
    formula: Formula, column_strides: tuple[int, ...], along_rows: bool, *, arrays: Arrays, units: _Units
) -> None:
    """Reductions run over the rows of a unit, or if `along_rows` over its columns."""
    only_bytes = not formula.reductions and all(each.dtype.itemsize == 1 for each in formula.instructions)
    lanes = builder().target.vector_bytes if only_bytes else builder().target.lanes(FLOAT32)
    row_strides = [strides[-1] for strides in units.strides]
    accesses = tuple(map(Access.strided, row_strides, column_strides))
    for unit in loop(at_most((task_index() + 1) * units.per_task, units.total), task_index() * units.per_task):
        *outer, i, j = coordinates = unravel(unit, units.counts)
        (top, bottom), (left, right) = (
            (k * n, at_most((k + 1) * n, end)) for k, n, end in zip((i, j), units.box, units.extents, strict=True)
        )
        starts = [_offset(outer, strides) for strides in units.strides]
        first_partial = _offset(coordinates, units.partial_strides)
        here = arrays.moved(starts).at_part(first_partial, 1)
        epilogue = Epilogue(formula, accesses, columns=row_strides[-1], origin=starts[-1])
        if along_rows:
            for row in loop(bottom, top):
                totals = reduce_row(epilogue, here, row, left, right, lanes)
                for parts, total in zip(here.partials, totals, strict=True):
                    (parts + row * units.counts[-1]).store(total)
            continue
        height = tuning.REDUCED_ROWS if formula.reductions else 1
        epilogue.clear(here, left, right)
        for row in loop(bottom, top, height):
            rows = [(row + k, None, k == 0 or row + k < bottom) for k in range(height)]
            for column, count in vectors(right, left, lanes):
                epilogue.apply(here, rows, column, lanes, count)


def _offset(coordinates: Sequence[Int], strides: Sequence[Int]) -> Int:
    return sum(k * stride for k, stride in zip(coordinates, strides, strict=False))


def reduce_row(epilogue: Epilogue, arrays: Arrays, row: Int, left: Int, right: Int, lanes: int) -> list[Register]:
    """Evaluate a range of one row. Returns the total of each reduction."""
    combiners = [combiner for combiner, _ in epilogue.formula.reductions]
    totals = [Variable(neutral(f, parts.dtype, lanes)) for f, parts in zip(combiners, arrays.partials, strict=True)]
    for column, count in vectors(right, left, lanes):
        [terms] = epilogue.compute(arrays, [(row, None, True)], column, lanes, count)
        for combiner, total, term in zip(combiners, totals, terms, strict=True):
            before = total.value
            total.value = where(lanes_below(count, lanes), FUNCTIONS[combiner](before, term), before)
    return [fold_lanes(FUNCTIONS[combiner], total.value) for combiner, total in zip(combiners, totals, strict=True)]


def _cut_of_sum(axes: ReducedAxes) -> tuple[int, int]:
    """The terms of each partial result, and the tasks. They ignore the threads, and whatever else the loop does."""
    rows = axes.outer * (axes.extent if axes.inner > 1 else 1)
    tasks = task_count(prod(axes) * tuning.REDUCED_TERM_CYCLES + rows * tuning.ROW_CYCLES, fixed=True)
    run = ceil_div(axes.extent, ceil_div(tasks, axes.outer))
    run = round_up(run, tuning.LOOP_COLUMNS) if axes.inner == 1 else max(run, tuning.LEAST_PART_ROWS)
    return min(run, LONGEST_SUM), tasks


def sums_at_once(axes: ReducedAxes) -> bool:
    """Whether each sum is made in one part."""
    run, _ = _cut_of_sum(axes)
    return run >= axes.extent


def loop_cycles(sink: Sink, columns: int) -> float:
    arrays = len(sink.walks) + 1  # with the counting of positions
    per_element = arrays * tuning.ARRAY_CYCLES + len(sink.formula.instructions) * tuning.INSTRUCTION_CYCLES
    return sink.size * per_element + sink.size / columns * tuning.ROW_CYCLES


def _extents(sink: Sink) -> list[int]:
    """Of a nest of at least two loops that follows all the sink's walks."""
    cuts = set[int]().union(*map(cuts_of, sink.walks), sink.reduced.cuts if sink.reduced else ())
    extents = loop_extents(sink.size, cuts)
    if any(dims and dims[-1][1] > 1 for dims in sink.walks):  # a store into every n-th element
        extents.append(1)
    return [1] * (2 - len(extents)) + extents


def loop_launch(sink: Sink) -> Launch:
    reduced = sink.reduced
    walks = [*sink.walks, ((sink.size, 1),)]  # the last counts positions
    extents = _extents(sink)
    along_rows = reduced is not None and reduced.inner == 1 and extents[-1] > 1
    across_rows = reduced is not None and not along_rows
    row_axis = len(extents) - 2
    if reduced and across_rows:
        row_axis = max(axis for axis in range(len(extents)) if prod(extents[axis:]) > reduced.inner)
    axes = [*(axis for axis in range(len(extents) - 1) if axis != row_axis), row_axis]
    *outer, rows = (extents[axis] for axis in axes)
    columns = extents[-1]

    cycles = loop_cycles(sink, columns)
    run, tasks = _cut_of_sum(reduced) if reduced else (0, task_count(cycles))
    boxes = ceil_div(tasks, prod(outer))
    height = run if across_rows else ceil_div(rows, boxes)
    boxes_across = ceil_div(boxes, ceil_div(rows, height))
    width = run if along_rows else round_up(ceil_div(columns, boxes_across), tuning.LOOP_COLUMNS)
    counts = [*outer, ceil_div(rows, height), ceil_div(columns, width)]

    # The partial results are (outer, parts, inner): the loops' extents, with a count of units for the reduced one.
    partial_shape = list(extents)
    partial_shape[-1 if along_rows else row_axis] = counts[-1 if along_rows else -2]
    partial_strides = [prod(partial_shape[axis + 1 :]) for axis in axes]
    strides = [strides_along(dims, extents) for dims in walks]
    per_task = ceil_div(prod(counts), tasks)
    units = _Units(
        strides=[[s[axis] for axis in axes] for s in strides],
        extents=(rows, columns),
        box=(height, width),
        counts=counts,
        total=prod(counts),
        per_task=per_task,
        partial_strides=[*partial_strides[:-1], 0, 1] if along_rows else partial_strides,
    )
    column_strides = tuple(s[-1] for s in strides[:-1])
    launch = _loop(
        sink.formula, column_strides, along_rows, arrays=sink.with_partials(prod(partial_shape)), units=units
    )
    return launch.over(ceil_div(prod(counts), per_task), cycles)
