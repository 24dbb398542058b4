"""Kernels on a number of ids that they take as they run. A thread takes one column of one bag, its ids in order.

The host has checked the ids and sorted them into bags. For an update, a bag is all the ids that name one row.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from minifw.backends.cuda.threads import thread
from minifw.backends.ragged import Bag, Columns, RuleModule, Spreading, StepCode, accumulators, reduce_bag, spread_bag
from minifw.codegen.control import Variable, loop
from minifw.codegen.kernel import kernel
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, Register, constant
from minifw.compiler.trace.primitives.ragged import Reduction
from minifw.tensor_types import FLOAT32, INT64, widened


def _looked_up(numbers: Pointer | None, i: Int) -> Int:
    return (numbers + i).load().astype(INT64) if numbers else i


class Bags(NamedTuple):
    total: Int
    starts: Pointer
    """The first place of each, and then the number of ids."""
    order: Pointer | None
    """The id at each place, unless that is the place itself."""

    def own(self, threads: int) -> Iterator[tuple[Bag, Int]]:
        """The running thread's bag, and which of that bag's threads it is."""
        for number, member in thread([self.total, threads]):
            first = (self.starts + number).load()
            stop = (self.starts + number + 1).load()
            yield Bag(number, first, stop - first, lambda place: _looked_up(self.order, place)), member


@kernel
def reduce_bags(
    reduction: Reduction,
    width: int,
    *,
    bags: Bags,
    x: Pointer,
    weights: Pointer | None,
    indices: Pointer | None,
    y: Pointer,
) -> None:
    def row_at(place: Int) -> Int:
        return _looked_up(indices, _looked_up(bags.order, place))

    for bag, column in bags.own(width):
        for accumulator in accumulators(reduction, bag, y):
            reduce_bag(reduction, bag, Columns(column, 1, width), accumulator, x, row_at, weights, y)


@kernel
def spread_bags(reduction: Reduction, width: int, *, bags: Bags, arrays: Spreading) -> None:
    for bag, column in bags.own(width):
        spread_bag(reduction, bag, Columns(column, 1, width), arrays)


@kernel
def weigh_bags(
    width: int, threads: int, *, bags: Bags, dy: Pointer, x: Pointer, indices: Pointer | None, dw: Pointer
) -> None:
    """The threads of a bag take its ids in turn."""
    dtype = widened(dw.dtype)
    for bag, member in bags.own(threads):
        for k in loop(bag.first + bag.length, bag.first + member, threads):
            row = _looked_up(indices, k)
            total = Variable(constant(0, dtype))
            for start in loop(width):
                column = Columns(start, 1, width)
                total.value += column.load(dy, bag.number, dtype) * column.load(x, row, dtype)
            (dw + k).store(total.value.astype(dw.dtype))


def _step(code: StepCode, inputs: Sequence[Any], outputs: Sequence[Pointer], index: Int, k: Int, own: Int) -> None:
    """Of the thread's `own` column. A rule with a mean gets all columns, twice: to find the mean, and to use it."""
    rule, _, tables = code.primitive
    rows = code.rows(inputs, index, k)
    per_row = {i: row.load() for i, row in rows.items() if code.widths[i] < code.width}
    total = Variable(constant(0, FLOAT32))

    def arguments_at(column: Int) -> list[Any]:
        loaded = {i: (row + column).load() for i, row in rows.items() if i not in per_row} | per_row
        return [loaded.get(i, x) for i, x in enumerate(inputs)]

    def add_up(term: Register) -> Register:
        total.value += term
        return term

    def mean(term: Register) -> Register:
        return total.value / code.width if per_row else term

    for column in loop(code.width) if per_row else ():
        rule(RuleModule(add_up), *arguments_at(column))
    for column in loop(code.width) if per_row else [own]:
        arguments = arguments_at(column)
        for output, table, result in zip(outputs, tables, rule(RuleModule(mean), *arguments), strict=False):
            if table is None:
                (output + k * code.width + column).store(result)
            else:
                at = 0 if table in per_row else column
                (output + k * code.widths[table] + at).store(arguments[table])
                (rows[table] + at).store(result)


def threads_for_a_row(code: StepCode) -> int:
    return 1 if code.needs_whole_rows else code.width


@kernel
def step_rows(
    code: StepCode,
    *,
    bags: Bags,
    rows: Pointer,
    has_run: Pointer,
    inputs: Sequence[Pointer],
    outputs: Sequence[Pointer],
) -> None:
    """`rows` has the row of the tables for each bag."""
    for _ in thread([1]):
        has_run.store(constant(1, INT64))
    for bag, column in bags.own(threads_for_a_row(code)):
        given = code.with_numbers(inputs)
        index = (rows + bag.number).load()
        for place in bag.places():
            _step(code, given, outputs, index, bag.id_at(place), column)
