"""The elementwise work that a loop does on its results while they are in registers."""

from collections.abc import Sequence
from typing import NamedTuple

from minifw.codegen.builder import builder
from minifw.codegen.control import loop
from minifw.codegen.evaluate import evaluate, neutral
from minifw.codegen.kernel import Address, Buffer
from minifw.codegen.maths import FUNCTIONS
from minifw.codegen.memory import Pointer, in_all_lanes
from minifw.codegen.values import Bool, Int, Value, constant, where
from minifw.ops.types import FLOAT32, INT64
from minifw.planner.expressions import Dims, strides_along
from minifw.planner.formula import BoundFormula, Formula


class Arrays(NamedTuple):
    """The run-time half of an epilogue."""

    operands: Sequence[Pointer]
    parameters: Sequence[float]
    stores: Sequence[Pointer]
    partials: Sequence[Pointer] = ()
    """For each reduction, a row for each part of the work. Every element belongs to one task."""

    def moved(self, offsets: Sequence[Int]) -> "Arrays":
        """With an offset for each operand, and then each store."""
        pointers = [pointer + offset for pointer, offset in zip([*self.operands, *self.stores], offsets, strict=False)]
        return self._replace(operands=pointers[: len(self.operands)], stores=pointers[len(self.operands) :])

    def at_part(self, part: Int, columns: Int) -> "Arrays":
        return self._replace(partials=[partial + part * columns for partial in self.partials])


Row = tuple[Int, Value | None, Bool]
"""A row's index, the kernel's result there, and whether the row exists."""


class Tail(NamedTuple):
    """The half of an epilogue that its code depends on."""

    formula: Formula
    strides: tuple[tuple[Int, int], ...]
    """Between rows and between columns, for each operand and then each store."""
    columns: Int
    origin: Int = 0
    """The position of an element is `origin + row * columns + column`."""

    def compute(self, arrays: Arrays, rows: Sequence[Row], column: Int, lanes: int, count: Int) -> list[list[Value]]:
        """Evaluate and store one vector of each row. Returns, for each row, its term of each reduction."""
        shared: dict[int, Value] = {}
        terms = []
        for row, head, exists in rows:

            def operand(i: int, row: Int = row, exists: Bool = exists) -> Value:
                row_stride, column_stride = self.strides[i]
                same = isinstance(row_stride, int) and row_stride == 0
                if not same or i not in shared:
                    at, wanted = arrays.operands[i] + column * column_stride + row * row_stride, same or exists
                    shared[i] = at.load(lanes, count, wanted) if column_stride else at.splat(lanes, wanted)
                return shared[i]

            def position(row: Int = row) -> Value:
                return constant(range(lanes), INT64) + (self.origin + row * self.columns + column)

            values = evaluate(self.formula, lanes, head, operand, arrays.parameters, position)
            places = zip(self.formula.stores, arrays.stores, self.strides[len(arrays.operands) :], strict=True)
            for i, pointer, (row_stride, _) in places:
                (pointer + column + row * row_stride).store(values[i], count, exists)
            terms.append([values[i] for _, i in self.formula.reductions])
        return terms

    def apply(self, arrays: Arrays, rows: Sequence[Row], column: Int, lanes: int, count: Int) -> None:
        """`compute`, and reduce over the rows into the partial results."""
        terms = self.compute(arrays, rows, column, lanes, count)
        for i, ((function, _), partial) in enumerate(zip(self.formula.reductions, arrays.partials, strict=True)):
            total = None
            for (_, _, exists), row_terms in zip(rows, terms, strict=True):
                if total is None and exists is True:  # starting from memory would make one long chain of all calls
                    total = row_terms[i]
                    continue
                before = neutral(function, partial.dtype, lanes) if total is None else total
                total = FUNCTIONS[function](before, row_terms[i])
                if isinstance(exists, Value):
                    total = where(in_all_lanes(exists, lanes), total, before)
            (partial + column).store(FUNCTIONS[function]((partial + column).load(lanes, count), total), count)

    def prefetch(self, arrays: Arrays, rows: Sequence[Int], column: Int) -> None:
        """Start on the cache lines that `apply` will need there. Rows lie too far apart for the processor to guess."""
        for pointer, (row_stride, column_stride) in zip([*arrays.operands, *arrays.stores], self.strides, strict=True):
            for row in rows if row_stride != 0 and column_stride else ():
                (pointer + column + row * row_stride).prefetch()

    def prefetch_shared(self, arrays: Arrays, column: Int) -> None:
        """Likewise for the operands that all rows share."""
        for pointer, strides in zip(arrays.operands, self.strides, strict=False):
            if strides == (0, 1):
                (pointer + column).prefetch(1)

    def clear(self, arrays: Arrays, first: Int, stop: Int) -> None:
        """Start the partial results of a task's columns."""
        lanes = builder().target.lanes(FLOAT32)
        for (function, _), partial in zip(self.formula.reductions, arrays.partials, strict=True):
            for column in loop(stop, first, lanes):
                (partial + column).store(neutral(function, partial.dtype, lanes), stop - column)


class Epilogue:
    """A group's formula with the addresses of its arrays, as the plan is made."""

    def __init__(
        self, bound: BoundFormula, operands: Sequence[Pointer], stores: Sequence[Pointer], totals: Sequence[Address]
    ) -> None:
        self.bound, self.totals, self.reduces = bound, totals, bool(totals)
        self.arrays = Arrays(operands, bound.parameters, stores)
        self.partials: list[Buffer] = []

    @property
    def walks(self) -> list[Dims]:
        """Through each operand and each store."""
        return [view.dims for view in self.bound.operands] + list(self.bound.store_walks)

    def tail(self, columns: int) -> Tail:
        strides = (strides_along(dims, (self.bound.size // columns, columns)) for dims in self.walks)
        return Tail(self.bound.formula, tuple((row, column) for row, column in strides), columns)

    def with_partials(self, size: int) -> Arrays:
        """The arrays, with `size` elements for the partial results of each reduction. A single part is the total."""
        single = self.reduces and size == self.bound.reductions[0].size
        partials = [
            total if single else Buffer(size * total.dtype.itemsize).pointer(total.dtype) for total in self.totals
        ]
        self.partials = [partial.buffer for partial in partials]
        return self.arrays._replace(partials=partials)
