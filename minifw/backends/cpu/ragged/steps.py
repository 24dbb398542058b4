"""A kernel that steps rows of tables where they lie.

A task owns some rows of the tables and takes their steps in order, so the result does not depend on the threads.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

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
    prefetch,
    sum_of_lanes,
)
from minifw.backends.cpu.tasks import scratch, task_count
from minifw.backends.ragged import RuleModule, StepCode
from minifw.codegen.control import Variable, loop, pieces, when
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer, lanes_below
from minifw.codegen.values import Int, Register, as_register, at_most, equal, where, within
from minifw.compiler.rounding import power_of_two_above, power_of_two_below
from minifw.compiler.trace.primitives.ragged import StepRows
from minifw.tensor_types import BOOL, FLOAT32, INT64, TensorType


def _mean(count: int, row: Register) -> Register:
    """Of a row in the first `count` lanes of a vector."""
    own = row if count == row.lanes else where(lanes_below(count, row.lanes), row, 0)
    return sum_of_lanes(own) / count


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


def _step(code: StepCode, inputs: Sequence[Any], outputs: Sequence[Pointer], index: Int, k: Int) -> None:
    """A table's output gets the row as it was."""
    rule, _, tables = code.primitive
    for column, count in pieces(code.width, code.width if code.needs_whole_rows else tuning.STEPPED_COLUMNS):
        arguments = list(inputs)
        places = {i: row + column for i, row in code.rows(inputs, index, k).items()}
        for i, place in places.items():
            own = min(count, code.widths[i])
            arguments[i] = place.load(power_of_two_above(own), own)
        results = rule(RuleModule(partial(_mean, count)), *arguments)
        for output, table, result in zip(outputs, tables, results, strict=False):
            if table is None:
                (output + k * code.width + column).store(result, count)
            else:
                width = code.widths[table]
                (output + k * width + column).store(arguments[table], min(count, width))
                places[table].store(result, min(count, width))


@kernel
def _step_rows(
    code: StepCode, *, state: Pointer, inputs: Sequence[Pointer], outputs: Sequence[Pointer], own: Pointer, tasks: Int
) -> None:
    """It lists its `own` ids among some at a time, without a branch, which the processor could not predict."""
    roles = code.primitive.roles
    indices = inputs[roles.index("indices")]
    given = code.with_numbers(inputs)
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


def _launches(code: StepCode, tasks: int, state: Address, addresses: Sequence[Address]) -> Iterator[Launch]:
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
    code = StepCode.of(primitive, inputs)
    if isinstance(code, str):
        return code
    if code.needs_whole_rows and code.width > tuning.MAX_WHOLE_ROW:
        return f"a mean over more than {tuning.MAX_WHOLE_ROW} columns"
    ids = inputs[primitive.roles.index("indices")].size
    written = [Written(y, IDS) for y in code.written(outputs, ids)]
    cycles = ids * (tuning.INDEX_CYCLES + sum(code.widths) * tuning.STEPPED_ELEMENT_CYCLES)
    tasks = power_of_two_below(task_count(cycles, per_thread=1))  # so that an owner is some bits of an index
    sizes = Sizes(ids, inputs[code.tables[0]].shape[0])
    return CpuRaggedKernel(primitive.detail, _launches, (code, tasks), sizes, inputs, written)
