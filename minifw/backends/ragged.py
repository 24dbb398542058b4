"""The arithmetic of the ragged kernels, which the back ends share. Each deals out the bags and the columns itself."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple, Self

from minifw.backends.operations import FUNCTIONS, neutral
from minifw.codegen.control import Variable, cases, loop
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, Register, at_least, constant, equal, where
from minifw.compiler.ir.operations import Combiner
from minifw.compiler.rounding import power_of_two_above
from minifw.compiler.trace.primitives.ragged import LONGEST_NARROW_SUM, Reduction, StepRows
from minifw.tensor_types import FLOAT32, FLOAT64, DType, TensorType, widened


def width_of(x: TensorType) -> int:
    return prod(x.shape[1:])


class Bag(NamedTuple):
    """A run of places, at each of which lies an id."""

    number: Int
    first: Register
    length: Register
    id_at: Callable[[Int], Int]

    def places(self) -> Iterator[Int]:
        return loop(self.first + self.length, self.first)


class Columns(NamedTuple):
    """Some of a row's, as one vector."""

    start: Int
    count: int  # type: ignore[assignment]
    width: int
    """Of the whole row."""

    @property
    def lanes(self) -> int:
        return power_of_two_above(self.count)

    def load(self, matrix: Pointer, row: Int, dtype: DType) -> Register:
        return (matrix + row * self.width + self.start).load(self.lanes, self.count).astype(dtype)

    def store(self, matrix: Pointer, row: Int, x: Register) -> None:
        (matrix + row * self.width + self.start).store(x.astype(matrix.dtype), self.count)


def accumulators(reduction: Reduction, bag: Bag, y: Pointer) -> Iterator[DType]:
    """A body for each type in which the bag may be reduced."""
    dtype = widened(y.dtype)
    may_widen = reduction != "max" and dtype == FLOAT32
    for is_long in cases(may_widen and bag.length > LONGEST_NARROW_SUM):
        yield FLOAT64 if is_long else dtype


def reduce_bag(
    reduction: Reduction,
    bag: Bag,
    columns: Columns,
    accumulator: DType,
    x: Pointer,
    row_at: Callable[[Int], Int],
    weights: Pointer | None,
    y: Pointer,
) -> None:
    """`row_at` gives the row of x for a place."""
    dtype = widened(y.dtype)
    combiner: Combiner = "maximum" if reduction == "max" else "add"
    total = Variable(neutral(combiner, accumulator, columns.lanes))
    for place in bag.places():
        term = columns.load(x, row_at(place), dtype)
        if weights:
            term = term * (weights + bag.id_at(place)).load().astype(dtype)
        total.value = FUNCTIONS[combiner](total.value, term.astype(accumulator))
    result = total.value.astype(dtype)
    if reduction == "mean":
        result = result / at_least(bag.length, 1).astype(dtype)
    elif reduction == "max":
        result = where(bag.length > 0, result, constant(0, dtype, columns.lanes))
    columns.store(y, bag.number, result)


class Spreading(NamedTuple):
    """The arrays of `SpreadBags`. Only a maximum is given x and y."""

    dy: Pointer
    weights: Pointer | None
    x: Pointer | None
    y: Pointer | None
    dx: Pointer

    @classmethod
    def of(cls, reduction: Reduction, given: dict[str, Any], dx: Pointer) -> Self:
        x, y = (given["X"], given["Y"]) if reduction == "max" else (None, None)
        return cls(given["dY"], given.get("weights"), x, y, dx)


def spread_bag(reduction: Reduction, bag: Bag, columns: Columns, arrays: Spreading) -> None:
    dy, weights, x, y, dx = arrays
    dtype = widened(dx.dtype)
    share = Variable(columns.load(dy, bag.number, dtype))
    if reduction == "mean":
        share.value = share.value / at_least(bag.length, 1).astype(dtype)
    for place in bag.places():
        k = bag.id_at(place)
        row = share.value * (weights + k).load().astype(dtype) if weights else share.value
        if x and y:
            is_largest = equal(columns.load(x, k, dtype), columns.load(y, bag.number, dtype))
            share.value = where(is_largest, 0, row)
            row = where(is_largest, row, 0)
        columns.store(dx, k, row)


class RuleModule:
    """The `xp` of an update's rule, which writes its code by running on registers."""

    def __init__(self, mean: Callable[[Register], Register]) -> None:
        self._mean = mean

    def __getattr__(self, name: Any) -> Any:
        return FUNCTIONS[name]

    def mean(self, row: Register, **_: Any) -> Register:
        return self._mean(row)


class StepCode(NamedTuple):
    """What is compiled in to a kernel that steps rows."""

    primitive: StepRows
    widths: tuple[int, ...]
    """Of a row of each input, or 0 if it has none. A table may have one number for each row."""

    @classmethod
    def of(cls, primitive: StepRows, inputs: Sequence[TensorType]) -> Self | str:
        """Or else what there is no kernel for."""
        ids = inputs[primitive.roles.index("indices")].size
        widths = [
            width_of(x) if role == "table" else x.size // ids if role == "rows" else 0
            for role, x in zip(primitive.roles, inputs, strict=True)
        ]
        if others := [x.dtype for x, width in zip(inputs, widths, strict=True) if width and x.dtype != FLOAT32]:
            return f"rows of {others[0]}"
        return cls(primitive, tuple(widths))

    @property
    def width(self) -> int:
        return max(self.widths)

    @property
    def tables(self) -> list[int]:
        return [i for i in self.primitive.tables if i is not None]

    @property
    def needs_whole_rows(self) -> bool:
        return any(self.widths[i] < self.width for i in self.tables)

    def written(self, outputs: Sequence[TensorType], ids: int) -> list[TensorType]:
        """In the place of a table the kernel writes, for each id, its row as it was."""
        pairs = zip(outputs, self.primitive.tables, strict=True)
        return [y if table is None else TensorType((ids, *y.shape[1:]), FLOAT32) for y, table in pairs]

    def with_numbers(self, inputs: Sequence[Pointer]) -> list[Any]:
        """The inputs, of which the single numbers are loaded."""
        pairs = zip(self.primitive.roles, inputs, strict=True)
        return [x.load().astype(FLOAT32) if role in ("number", "one") else x for role, x in pairs]

    def rows(self, inputs: Sequence[Any], index: Int, k: Int) -> dict[int, Pointer]:
        """Where the step for id `k` finds its row of each input that has rows."""
        roles = self.primitive.roles
        return {
            i: inputs[i] + (index if roles[i] == "table" else k) * width for i, width in enumerate(self.widths) if width
        }
