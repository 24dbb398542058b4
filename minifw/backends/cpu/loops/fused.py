"""The loop for a stage of elementwise expressions and reductions, at any shape."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from minifw import tuning
from minifw.backends.cpu.tasks import LONGEST_SUM, Cut, sum_parts, task_count
from minifw.backends.epilogue import Access, Epilogue, Row, is_long
from minifw.backends.operations import FUNCTIONS, neutral
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, cases, loop, unravel, vectors
from minifw.codegen.kernel import Launch, kernel, task_index
from minifw.codegen.memory import lanes_below
from minifw.codegen.values import Int, Register, at_most, equal, fold_lanes, where
from minifw.compiler.ir.formula import Formula
from minifw.compiler.ir.kernel import NO_BAND, Band
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.ir.walks import Dims, ReducedAxes, cuts_of, loop_extents, strides_along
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
    cut: Cut
    """Of all the units."""
    partial_strides: Sequence[Int]
    """Between the partial results of the units along each loop."""


@kernel
def _loop(formula: Formula, column_strides: tuple[int, ...], chains: int, *, arrays: Arrays, units: _Units) -> None:
    """Reductions run over the rows of a unit, or in some `chains` over its columns."""
    only_bytes = not formula.reductions and all(each.dtype.itemsize == 1 for each in formula.instructions)
    lanes = builder().target.vector_bytes if only_bytes else builder().target.lanes(FLOAT32)
    row_strides = [strides[-1] for strides in units.strides]
    accesses = tuple(map(Access.strided, row_strides, column_strides))
    first, stop = units.cut.range(task_index())
    for unit in loop(stop, first):
        *outer, i, j = coordinates = unravel(unit, units.counts)
        (top, bottom), (left, right) = (
            (k * n, at_most((k + 1) * n, end)) for k, n, end in zip((i, j), units.box, units.extents, strict=True)
        )
        starts = [_offset(outer, strides) for strides in units.strides]
        first_partial = _offset(coordinates, units.partial_strides)
        here = arrays.moved(starts).at_part(first_partial, 1)
        epilogue = Epilogue(formula, accesses, columns=row_strides[-1], origin=starts[-1])
        if chains:
            _reduce_rows(epilogue, here, (top, bottom), (left, right), units.counts[-1], chains)
            continue
        height = tuning.REDUCED_ROWS if formula.reductions else 1
        epilogue.clear(here, left, right)
        for row in loop(bottom, top, height):
            rows = [(row + k, None, k == 0 or row + k < bottom) for k in range(height)]
            for column, count in vectors(right, left, lanes):
                if formula.reductions:
                    _prefetch(epilogue, here, [k + tuning.REDUCED_ROWS_AHEAD for k, _, _ in rows], column)
                epilogue.apply(here, rows, column, lanes, count)


def _prefetch(epilogue: Epilogue, arrays: Arrays, rows: Sequence[Int], column: Int) -> None:
    """Several short rows that are read in step lie in one page, where the processor finds no stream to follow."""
    for start, access in zip(arrays.operands, epilogue.accesses, strict=False):
        for row in rows if access.column_stride else ():
            access.at(start, row, column).prefetch(level=1)


def _offset(coordinates: Sequence[Int], strides: Sequence[Int]) -> Int:
    return sum(k * stride for k, stride in zip(coordinates, strides, strict=False))


def _in_groups(first: Int, stop: Int, size: int) -> Iterator[list[Int]]:
    """The numbers of a range, so many at a time, and the rest one by one."""
    whole = stop - (stop - first) % size
    for start in loop(whole, first, size):
        yield [start + i for i in range(size)]
    if size > 1:
        yield from ([i] for i in loop(stop, whole))


def _reduce_run(
    epilogue: Epilogue, arrays: Arrays, rows: Sequence[Int], left: Int, right: Int, chains: int
) -> list[list[Register]]:
    """Evaluate a range of some rows. Returns each row's total of each reduction."""
    lanes = builder().target.lanes(FLOAT32)
    combiners = [FUNCTIONS[combiner] for combiner, _ in epilogue.formula.reductions]
    pairs = zip(epilogue.formula.reductions, arrays.partials, strict=True)
    blanks = [neutral(combiner, parts.dtype, lanes) for (combiner, _), parts in pairs]
    totals = [[list(map(Variable, blanks)) for _ in rows] for _ in range(chains)]

    def join(chain: Sequence[Sequence[Variable]], terms: Sequence[Sequence[Register]], count: Int) -> None:
        for of_row, row_terms in zip(chain, terms, strict=True):
            for combine, total, term in zip(combiners, of_row, row_terms, strict=True):
                before = total.value
                total.value = where(lanes_below(count, lanes), combine(before, term), before)

    given: list[Row] = [(row, None, True) for row in rows]
    first, *others = totals
    rest = right - (right - left) % (chains * lanes) if others else left
    if others:
        for column in loop(rest, left, chains * lanes):
            for i, chain in enumerate(totals):
                join(chain, epilogue.compute(arrays, given, column + i * lanes, lanes, lanes), lanes)
        for chain in others:
            join(first, [[total.value for total in of_row] for of_row in chain], lanes)
    for column, count in vectors(right, rest, lanes):
        join(first, epilogue.compute(arrays, given, column, lanes, count), count)
    return [[fold_lanes(f, x.value) for f, x in zip(combiners, of_row, strict=True)] for of_row in first]


def _chains(sink: Sink) -> int:
    """In which each row is reduced, or 0 if the rows are not. It follows from the reduction alone."""
    if not sink.reduced or sink.reduced.inner > 1:
        return 0
    return tuning.RUN_CHAINS if sink.reduced.extent >= tuning.LONG_RUN else 1


def _reduce_rows(
    epilogue: Epilogue, arrays: Arrays, rows: Sequence[Int], columns: Sequence[Int], stride: Int, chains: int
) -> None:
    """Evaluate ranges of the rows and the columns. The totals of the rows go to the partial results, `stride` apart."""
    top, bottom = rows
    left, right = columns
    reductions = epilogue.formula.reductions
    is_one_chain = chains == 1 or (not chains and is_long(epilogue.formula))
    together = tuning.ROWS_IN_STEP[builder().target.registers] if is_one_chain else 1
    for group in _in_groups(top, bottom, together):
        epilogue.locate(arrays, group)
        for start in loop(right, left, LONGEST_SUM):
            totals = _reduce_run(epilogue, arrays, group, start, at_most(start + LONGEST_SUM, right), max(chains, 1))
            for row, of_row in zip(group, totals, strict=True):
                for (combiner, _), parts, total in zip(reductions, arrays.partials, of_row, strict=True):
                    at = parts + row * stride
                    for is_first in cases(equal(start, left)):
                        at.store(total if is_first else FUNCTIONS[combiner](at.load(), total))


@kernel
def _loop_band(
    formula: Formula,
    column_strides: tuple[int, ...],
    chains: int,
    *,
    band: Band,
    arrays: Arrays,
    row_walks: Sequence[tuple[tuple[Int, Int], ...]],
    columns: Int | None,
) -> None:
    """Without `columns` it computes one number for each row, so its vectors run down the rows."""
    epilogue = Epilogue(formula, tuple(map(Access, row_walks, column_strides)), 0 if columns is None else columns)
    if columns is None:
        _reduce_rows(epilogue, arrays, (0, 1), (band.top, band.bottom), 1, chains)
    else:
        _reduce_rows(epilogue, arrays, (band.top, band.bottom), (0, columns), 1, chains)


def _by_rows(dims: Dims, size: int, columns: int) -> Access:
    """A walk as one through the rows' first elements, and a stride along a row."""
    extents = loop_extents(size, {columns, *cuts_of(dims)})
    *row_walk, (_, column_stride) = zip(extents, strides_along(dims, extents), strict=True)
    return Access(tuple(row_walk) or ((1, 0),), column_stride)


def loop_phase(sink: Sink, rows: int) -> Launch:
    """The loop on one band of its rows."""
    is_per_row = sink.size == rows
    columns = sink.size if is_per_row else sink.size // rows
    accesses = [_by_rows(dims, sink.size, columns) for dims in sink.walks]
    launch = _loop_band(
        sink.formula,
        tuple(access.column_stride for access in accesses),
        _chains(sink),
        band=NO_BAND,
        arrays=sink.with_partials(rows),
        row_walks=[access.rows for access in accesses],
        columns=None if is_per_row else columns,
    )
    return launch.over(1, loop_cycles(sink, columns))


def _part_terms(axes: ReducedAxes) -> int:
    """Of each partial result. They ignore the threads, and whatever else the loop does."""
    if axes.inner > 1 and axes.extent <= tuning.UNCUT_SUM_ROWS:
        return axes.extent
    rows = axes.outer * (axes.extent if axes.inner > 1 else 1)
    cycles = prod(axes) * tuning.REDUCED_TERM_CYCLES + rows * tuning.ROW_CYCLES
    parts = sum_parts(cycles, axes.outer * axes.extent, tuning.LEAST_SUM_ROWS)
    run = ceil_div(axes.extent, ceil_div(parts, axes.outer))
    if axes.inner == 1:  # such a part is itself summed in runs
        return min(round_up(run, tuning.LOOP_COLUMNS), LONGEST_SUM**2)
    return min(max(run, tuning.LEAST_PART_ROWS), LONGEST_SUM)


def sums_at_once(axes: ReducedAxes) -> bool:
    """Whether each sum is made in one part."""
    return _part_terms(axes) >= axes.extent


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
    run = _part_terms(reduced) if reduced else 0
    tasks = task_count(cycles)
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
    units = _Units(
        strides=[[s[axis] for axis in axes] for s in strides],
        extents=(rows, columns),
        box=(height, width),
        counts=counts,
        cut=Cut.into(prod(counts), tasks),
        partial_strides=[*partial_strides[:-1], 0, 1] if along_rows else partial_strides,
    )
    column_strides = tuple(s[-1] for s in strides[:-1])
    launch = _loop(
        sink.formula,
        column_strides,
        _chains(sink) if along_rows else 0,
        arrays=sink.with_partials(prod(partial_shape)),
        units=units,
    )
    return launch.over(units.cut.parts, cycles)
