"""A kernel that steps rows of tables where they lie. The rule itself writes its code, by running on registers.

A task owns some rows of the tables and takes their steps in order, so the result does not depend on the threads.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from minifw import tuning
from minifw.backends.cpu.ragged.calling import (
    ACCEPTED,
    DECLINED,
    IDS,
    ROWS,
    VERDICT,
    CpuRaggedKernel,
    Sizes,
    Written,
    ids_ahead,
    lanes_for,
    prefetch,
    sum_of_lanes,
    width_of,
)
from minifw.backends.cpu.tasks import scratch, task_count
from minifw.backends.operations import FUNCTIONS
from minifw.codegen.control import Variable, loop, pieces, when
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer, lanes_below
from minifw.codegen.values import Int, Register, as_register, at_most, equal, where, within
from minifw.compiler.rounding import power_of_two_below
from minifw.compiler.trace.primitives.ragged import StepRows
from minifw.tensor_types import BOOL, FLOAT32, INT64, TensorType


class _RowModule:
    """The `xp` of a rule, for a row in the first `count` lanes of a vector."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __getattr__(self, name: Any) -> Any:
        return FUNCTIONS[name]

    def mean(self, row: Register, **_: Any) -> Register:
        own = row if self._count == row.lanes else where(lanes_below(self._count, row.lanes), row, 0)
        return sum_of_lanes(own) / self._count


class _Code(NamedTuple):
    """What is compiled in."""

    primitive: StepRows
    widths: tuple[int, ...]
    """Of a row of each input. A table may have one number for each row."""

    @property
    def width(self) -> int:
        return max(self.widths)

    @property
    def tables(self) -> list[int]:
        return [i for i in self.primitive.tables if i is not None]

    @property
    def needs_whole_rows(self) -> bool:
        return any(self.widths[i] < self.width for i in self.tables)


def _index(indices: Pointer, k: Int, rows: Int) -> Register:
    index = (indices + k).load().astype(INT64)
    return where(index < 0, index + rows, index) if indices.dtype.kind == "i" else index


@kernel
def _check_steps(*, state: Pointer, indices: Pointer, ones: Sequence[Pointer]) -> None:
    rows = (state + ROWS).load()
    is_good = Variable(as_register(True, BOOL))
    for k in loop((state + IDS).load()):
        is_good.value &= within(_index(indices, k, rows), rows)
    for number in ones:
        is_good.value &= equal(number.load(), 1)
    (state + VERDICT).store(where(is_good.value, ACCEPTED, DECLINED))


def _step(code: _Code, inputs: Sequence[Any], outputs: Sequence[Pointer], index: Int, k: Int) -> None:
    """A table's output gets the row as it was."""
    rule, roles, tables = code.primitive
    for column, count in pieces(code.width, code.width if code.needs_whole_rows else tuning.STEPPED_COLUMNS):
        arguments = list(inputs)
        places = {}
        for i, (role, width) in enumerate(zip(roles, code.widths, strict=True)):
            if role in ("table", "rows"):
                places[i] = inputs[i] + (index if role == "table" else k) * width + column
                arguments[i] = places[i].load(lanes_for(min(count, width)), min(count, width))
        results = rule(_RowModule(count), *arguments)
        for output, table, result in zip(outputs, tables, results, strict=False):
            if table is None:
                (output + k * code.width + column).store(result, count)
            else:
                width = code.widths[table]
                (output + k * width + column).store(arguments[table], min(count, width))
                places[table].store(result, min(count, width))


@kernel
def _step_rows(
    code: _Code, *, state: Pointer, inputs: Sequence[Pointer], outputs: Sequence[Pointer], own: Pointer, tasks: Int
) -> None:
    """It lists its `own` ids among some at a time, without a branch, which the processor could not predict."""
    roles = code.primitive.roles
    indices = inputs[roles.index("indices")]
    given = [
        x.load().astype(FLOAT32) if role in ("number", "one") else x for role, x in zip(roles, inputs, strict=True)
    ]
    rows = (state + ROWS).load()
    ids = where(equal((state + VERDICT).load(), ACCEPTED), (state + IDS).load(), 0)
    distance = ids_ahead(sum(code.widths[table] for table in code.tables) * FLOAT32.itemsize)
    for first in loop(ids, step=tuning.LISTED_IDS):
        listed = Variable(0)
        for k in loop(at_most(first + tuning.LISTED_IDS, ids), first):
            (own + listed.value).store(as_register(k))
            owner = (_index(indices, k, rows) >> tuning.OWNED_ROW_BITS) & (tasks - 1)
            listed.value += equal(owner, task_index()).astype(INT64)
        count = listed.value
        for i in loop(count):
            ahead = _index(indices, (own + at_most(i + distance, count - 1)).load(), rows)
            for table in code.tables:
                width = code.widths[table]
                prefetch(inputs[table] + ahead * width, min(width, tuning.PREFETCHED_COLUMNS), width)
            k = (own + i).load()
            index = _index(indices, k, rows)
            with when(within(index, rows)):  # even if a Predictor's caller changes its indices meanwhile
                _step(code, given, outputs, index, k)


def _launches(code: _Code, tasks: int, state: Address, addresses: Sequence[Address]) -> Iterator[Launch]:
    """They state no cycles, so they are one native call, which Ctrl-C cannot leave half done."""
    roles = code.primitive.roles
    inputs = addresses[: len(roles)]
    ones = [x for role, x in zip(roles, inputs, strict=True) if role == "one"]
    yield _check_steps(state=state, indices=inputs[roles.index("indices")], ones=ones)
    own = scratch(INT64, tuning.LISTED_IDS)
    yield _step_rows(code, state=state, inputs=inputs, outputs=addresses[len(roles) :], own=own, tasks=tasks).over(
        tasks
    )


def step_kernel(
    primitive: StepRows, inputs: Sequence[TensorType], outputs: Sequence[TensorType]
) -> CpuRaggedKernel | str:
    roles = primitive.roles
    indices = inputs[roles.index("indices")]
    widths = [
        width_of(x) if role == "table" else x.size // indices.size if role == "rows" else 0
        for role, x in zip(roles, inputs, strict=True)
    ]
    code = _Code(primitive, tuple(widths))
    if others := [x.dtype for x, width in zip(inputs, widths, strict=True) if width and x.dtype != FLOAT32]:
        return f"rows of {others[0]}"
    if code.needs_whole_rows and code.width > tuning.MAX_WHOLE_ROW:
        return f"a mean over more than {tuning.MAX_WHOLE_ROW} columns"
    written = [
        Written(y if table is None else TensorType((indices.size, *y.shape[1:]), FLOAT32), IDS)
        for y, table in zip(outputs, primitive.tables, strict=True)
    ]
    cycles = indices.size * (tuning.INDEX_CYCLES + sum(widths) * tuning.STEPPED_ELEMENT_CYCLES)
    tasks = power_of_two_below(task_count(cycles, per_thread=1))  # so that an owner is some bits of an index
    sizes = Sizes(indices.size, inputs[code.tables[0]].shape[0])
    return CpuRaggedKernel("steps of rows, in place", _launches, (code, tasks), sizes, inputs, written)
