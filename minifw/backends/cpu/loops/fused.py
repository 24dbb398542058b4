"""The kernel for fused elementwise expressions and reductions, at any shape."""

from collections.abc import Iterator, Sequence
from math import prod

from minifw.backends.cpu.tasks import task_count
from minifw.backends.epilogue import Access, Epilogue
from minifw.backends.operations import FUNCTIONS, neutral
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, loop, unravel, when
from minifw.codegen.kernel import Launch, kernel, task_index
from minifw.codegen.memory import lanes_below
from minifw.codegen.values import Int, Register, at_most, fold_lanes, where
from minifw.compiler.ir.formula import Formula
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.ir.walks import ReducedAxes, cuts_of, loop_extents, strides_along
from minifw.compiler.rounding import ceil_div, round_up
from minifw.tensor_types import FLOAT32

REDUCED_ROWS = 4  # summed in registers between two updates of the partial results
MAX_RUN = 1 << 14  # terms that are added one after another, which bounds the rounding error
TERM_CYCLES = 0.5  # for each term of a typical reduction, with the loads and arithmetic that give it


def vectors(stop: Int, start: Int, lanes: int) -> Iterator[tuple[Int, Int]]:
    """The position and the number of lanes of each vector."""
    whole = stop - (stop - start) % lanes
    for column in loop(whole, start, lanes):
        yield column, lanes
    with when(whole < stop):
        yield whole, stop - whole


@kernel
def _loop(
    formula: Formula,
    column_strides: tuple[int, ...],
    along_rows: bool,
    *,
    arrays: Arrays,
    strides: Sequence[Sequence[Int]],
    extents: Sequence[Int],
    box: Sequence[Int],
    counts: Sequence[Int],
    units: Sequence[Int],
    partial_strides: Sequence[Int],
) -> None:
    """Loops over (*outer, rows, columns), cut into units of one `box` of rows and columns.

    Reductions run over the rows of a unit, or if `along_rows` over its columns.
    """
    only_bytes = not formula.reductions and all(step.dtype.itemsize == 1 for step in formula.instructions)
    lanes = builder().target.lanes(FLOAT32) * (4 if only_bytes else 1)
    total, each = units
    for unit in loop(at_most((task_index() + 1) * each, total), task_index() * each):
        *outer, i, j = coordinates = unravel(unit, counts)
        (top, bottom), (left, right) = (
            (k * n, at_most((k + 1) * n, end)) for k, n, end in zip((i, j), box, extents, strict=True)
        )
        starts = [sum(k * stride for k, stride in zip(outer, steps, strict=False)) for steps in strides]
        first = sum(k * stride for k, stride in zip(coordinates, partial_strides, strict=False))
        here = arrays.moved(starts).at_part(first, 1)
        epilogue = Epilogue(
            formula,
            tuple(Access.strided(steps[-1], s) for steps, s in zip(strides, column_strides, strict=False)),
            strides[-1][-1],
            starts[-1],
        )
        if along_rows:
            for row in loop(bottom, top):
                totals = _reduce_row(epilogue, here, row, left, right, lanes)
                for partial, total_of_row in zip(here.partials, totals, strict=True):
                    (partial + row * counts[-1]).store(total_of_row)
            continue
        height = REDUCED_ROWS if formula.reductions else 1
        epilogue.clear(here, left, right)
        for row in loop(bottom, top, height):
            rows = [(row + k, None, k == 0 or row + k < bottom) for k in range(height)]
            for column, count in vectors(right, left, lanes):
                epilogue.apply(here, rows, column, lanes, count)


def _reduce_row(epilogue: Epilogue, arrays: Arrays, row: Int, left: Int, right: Int, lanes: int) -> list[Register]:
    functions = [function for function, _ in epilogue.formula.reductions]
    totals = [Variable(neutral(f, p.dtype, lanes)) for f, p in zip(functions, arrays.partials, strict=True)]
    for column, count in vectors(right, left, lanes):
        [terms] = epilogue.compute(arrays, [(row, None, True)], column, lanes, count)
        for function, total, term in zip(functions, totals, terms, strict=True):
            before = total.value
            total.value = where(lanes_below(count, lanes), FUNCTIONS[function](before, term), before)
    return [fold_lanes(FUNCTIONS[function], total.value) for function, total in zip(functions, totals, strict=True)]


def _cut_of_sum(reduction: ReducedAxes) -> tuple[int, int]:
    """The terms of each partial result, and the tasks. They ignore the threads, and whatever else the loop does."""
    rows = reduction.outer * (reduction.extent if reduction.inner > 1 else 1)
    tasks = task_count(reduction.outer * reduction.extent * reduction.inner * TERM_CYCLES + 4 * rows, fixed=True)
    run = ceil_div(reduction.extent, ceil_div(tasks, reduction.outer))
    run = round_up(run, 64) if reduction.inner == 1 else max(run, 4 * REDUCED_ROWS)  # partial results should be few
    return min(run, MAX_RUN), tasks


def loop_launch(sink: Sink) -> Launch:
    """The reductions' partial results are (outer, parts, inner) arrays."""
    size = sink.size
    reduction = sink.reduced
    walks = [*sink.walks, ((size, 1),)]  # the last walk counts positions
    cuts = set[int]().union(*map(cuts_of, walks))
    if reduction:
        cuts |= {reduction.inner, reduction.inner * reduction.extent}
    extents = loop_extents(size, cuts)
    if any(dims and dims[-1][1] > 1 for dims in walks):  # a store into every n-th element
        extents.append(1)
    extents = [1, 1, *extents][-max(len(extents), 2) :]
    row_axis = len(extents) - 2
    along_rows = reduction is not None and reduction.inner == 1 and extents[-1] > 1
    if reduction and not along_rows:
        row_axis = max(axis for axis in range(len(extents)) if prod(extents[axis:]) > reduction.inner)
    axes = [*(axis for axis in range(len(extents) - 1) if axis != row_axis), row_axis]
    *outer, rows = (extents[axis] for axis in axes)
    columns = extents[-1]

    cycles = size / 16 * (2 * len(walks) + len(sink.formula.instructions) / 2) + size / columns * 4
    run, tasks = _cut_of_sum(reduction) if reduction else (0, task_count(cycles))
    cuts_wanted = ceil_div(tasks, prod(outer))
    height = run if reduction and not along_rows else ceil_div(rows, cuts_wanted)
    width = run if along_rows else round_up(ceil_div(columns, ceil_div(cuts_wanted, ceil_div(rows, height))), 64)
    counts = [*outer, ceil_div(rows, height), ceil_div(columns, width)]

    partial_shape = list(extents)
    partial_shape[-1 if along_rows else row_axis] = counts[-1 if along_rows else -2]
    steps = [prod(partial_shape[axis + 1 :]) for axis in axes]
    strides = [strides_along(dims, extents) for dims in walks]
    each = ceil_div(prod(counts), tasks)
    launch = _loop(
        sink.formula,
        tuple(s[-1] for s in strides[:-1]),
        along_rows,
        arrays=sink.with_partials(prod(partial_shape)),
        strides=[[s[axis] for axis in axes] for s in strides],
        extents=(rows, columns),
        box=(height, width),
        counts=counts,
        units=(prod(counts), each),
        partial_strides=[*steps[:-1], 0, 1] if along_rows else steps,
    )
    return launch.over(ceil_div(prod(counts), each), cycles)
