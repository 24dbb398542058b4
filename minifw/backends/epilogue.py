"""Evaluating a stage's formula while the numbers are in registers. Every kernel and loop of every device does it so.

The positions are rows of columns, and a vector lies along a row. A GPU's thread sees each position as a row.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self, cast

from minifw import tuning
from minifw.backends.operations import FUNCTIONS, neutral
from minifw.codegen.builder import builder
from minifw.codegen.control import loop, unravel
from minifw.codegen.memory import Pointer, in_all_lanes
from minifw.codegen.values import Bool, Int, Register, as_register, constant, where
from minifw.compiler.ir.formula import Formula
from minifw.compiler.ir.operations import SLOW
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.ir.walks import strides_along
from minifw.compiler.rounding import ceil_div
from minifw.tensor_types import FLOAT32, INT64


class Access(NamedTuple):
    """Where one array has the element for each position."""

    rows: tuple[tuple[Int, Int], ...]
    """The walk through the rows' first elements."""
    column_stride: int
    """1, or 0 where a row repeats one element."""

    @classmethod
    def strided(cls, row_stride: Int, column_stride: int) -> Self:
        return cls(((0, row_stride),), column_stride)  # a walk's outermost extent is never needed

    @property
    def is_shared(self) -> bool:
        """All rows have the same elements."""
        return all(isinstance(stride, int) and stride == 0 for _, stride in self.rows)

    def at(self, start: Pointer, row: Int, column: Int) -> Pointer:
        coordinates = unravel(row, [extent for extent, _ in self.rows])
        for i, (_, stride) in zip(coordinates, self.rows, strict=True):
            start += i * stride
        return start + column * self.column_stride


Row = tuple[Int, Register | None, Bool]
"""A row's index, the kernel's result there, and whether the row exists."""


def is_long(formula: Formula) -> bool:
    return any(each.operation in SLOW for each in formula.instructions)


def rows_in_step(formula: Formula) -> int:
    """How many vectors to take through a formula together. The processor overlaps those of a short one by itself."""
    return tuning.VECTORS_IN_STEP[builder().target.registers] if is_long(formula) else 1


class Epilogue(NamedTuple):
    """All of a sink that code depends on. The rest comes as `Arrays`, when the code runs."""

    formula: Formula
    accesses: tuple[Access, ...]
    """For each operand, and then each store."""
    columns: Int
    origin: Int = 0
    """The position of an element is `origin + row * columns + column`."""

    @classmethod
    def by_rows(cls, sink: Sink, columns: int) -> Self:
        """For a sink whose walks turn only at the ends of the rows."""
        extents = (sink.size // columns, columns)
        return cls(sink.formula, tuple(Access.strided(*strides_along(dims, extents)) for dims in sink.walks), columns)

    @classmethod
    def by_elements(cls, sink: Sink) -> Self:
        """For any sink. A vector then goes on into the following rows, so it must stay within each innermost run."""
        return cls(sink.formula, tuple(Access(dims, 1 if dims and dims[-1][1] else 0) for dims in sink.walks), 1)

    def _evaluate(
        self, arrays: Arrays, rows: Sequence[Row], column: Int, lanes: int, count: Int, shared: dict[int, Register]
    ) -> list[list[Register]]:
        """The value of each instruction in each row. `shared` keeps the operands that are the same for all rows."""

        def operand(i: int, index: Int, exists: Bool) -> Register:
            access = self.accesses[i]
            if i in shared:
                return shared[i]
            at = access.at(arrays.operands[i], index, column)
            wanted = access.is_shared or exists
            x = at.load(lanes, count, wanted) if access.column_stride else at.splat(lanes, wanted)
            return shared.setdefault(i, x) if access.is_shared else x

        def positions(index: Int) -> Register:
            return constant(range(lanes) if lanes > 1 else 0, INT64) + (self.origin + index * self.columns + column)

        values: list[list[Register]] = []
        for operation, args, dtype, number in self.formula.instructions:
            if operation == "kernel":
                found = [cast(Register, result).astype(dtype) for _, result, _ in rows]
            elif operation == "operand":
                found = [operand(args[0], index, exists) for index, _, exists in rows]
            elif operation == "parameter":
                found = [as_register(arrays.parameters[args[0]]).astype(dtype)] * len(rows)
            elif operation == "constant":
                found = [constant(number, dtype, lanes)] * len(rows)
            elif operation == "position":
                found = [positions(index).astype(dtype) for index, _, _ in rows]
            elif operation == "astype":
                found = [x.astype(dtype) for x in values[args[0]]]
            else:
                found = builder().in_step(FUNCTIONS[operation], zip(*(values[i] for i in args), strict=True))
            values.append([as_register(x, lanes=lanes) for x in found])
        return values

    def compute(self, arrays: Arrays, rows: Sequence[Row], column: Int, lanes: int, count: Int) -> list[list[Register]]:
        """Evaluate and store `count` lanes of each row. Returns, for each row, its term of each reduction."""
        stores = list(zip(self.formula.stores, arrays.stores, self.accesses[len(arrays.operands) :], strict=True))
        shared: dict[int, Register] = {}
        terms = []
        together = ceil_div(len(rows), ceil_div(len(rows), rows_in_step(self.formula)))
        for first in range(0, len(rows), together):
            some = rows[first : first + together]
            values = self._evaluate(arrays, some, column, lanes, count, shared)
            for k, (index, _, exists) in enumerate(some):
                for i, start, access in stores:
                    access.at(start, index, column).store(values[i][k], count, exists)
                terms.append([values[i][k] for _, i in self.formula.reductions])
        return terms

    def locate(self, arrays: Arrays, rows: Sequence[Int]) -> None:
        """Find where these rows start, so that a loop along them does not divide."""
        for start, access in zip([*arrays.operands, *arrays.stores], self.accesses, strict=True):
            for row in rows:
                access.at(start, row, 0)

    def compute_one(self, arrays: Arrays, row: Int, lanes: int = 1, result: Register | None = None) -> list[Register]:
        """`compute` for one whole vector, at the start of a row."""
        [terms] = self.compute(arrays, [(row, result, True)], 0, lanes, lanes)
        return terms

    def apply(self, arrays: Arrays, rows: Sequence[Row], column: Int, lanes: int, count: Int) -> None:
        """`compute`, and reduce over the rows into the partial results."""
        terms = self.compute(arrays, rows, column, lanes, count)
        for i, ((combiner, _), parts) in enumerate(zip(self.formula.reductions, arrays.partials, strict=True)):
            combine = FUNCTIONS[combiner]
            total = None
            for (_, _, exists), row_terms in zip(rows, terms, strict=True):
                if total is None and exists is True:  # starting from memory would make one long chain of all calls
                    total = row_terms[i]
                    continue
                before = neutral(combiner, parts.dtype, lanes) if total is None else total
                total = combine(before, row_terms[i])
                if isinstance(exists, Register):
                    total = where(in_all_lanes(exists, lanes), total, before)
            (parts + column).store(combine((parts + column).load(lanes, count), total), count)

    def clear(self, arrays: Arrays, first: Int, stop: Int) -> None:
        """Start the partial results of a task's columns."""
        lanes = builder().target.lanes(FLOAT32)
        for (combiner, _), parts in zip(self.formula.reductions, arrays.partials, strict=True):
            for column in loop(stop, first, lanes):
                (parts + column).store(neutral(combiner, parts.dtype, lanes), stop - column)

    def prefetch(self, arrays: Arrays, rows: Sequence[Int], column: Int) -> None:
        """Start on the cache lines that `apply` will need there. Rows lie too far apart for the processor to guess."""
        for i, (start, access) in enumerate(zip([*arrays.operands, *arrays.stores], self.accesses, strict=True)):
            if access.column_stride and not access.is_shared:
                for row in rows:
                    access.at(start, row, column).prefetch(to_write=i >= len(arrays.operands))

    def prefetch_shared(self, arrays: Arrays, column: Int) -> None:
        """Likewise for the operands that all rows share."""
        for start, access in zip(arrays.operands, self.accesses, strict=False):
            if access.column_stride and access.is_shared:
                (start + column).prefetch(1)
