"""Kernels that reduce bags of rows, and that spread a gradient back over them. A task takes whole bags.

Bags that `segment_ids` describe are first sorted into runs of places.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from minifw import tuning
from minifw.backends.cpu.ragged.calling import (
    ACCEPTED,
    BAGS,
    DECLINED,
    IDS,
    OWN,
    ROWS,
    VERDICT,
    CpuRaggedKernel,
    Sizes,
    Written,
    ids_ahead,
    prefetch,
    sum_of_lanes,
)
from minifw.backends.cpu.ragged.sorting import id_at, sort_into_bags
from minifw.backends.cpu.tasks import task_count
from minifw.backends.ragged import Bag, Columns, Spreading, accumulators, reduce_bag, spread_bag, width_of
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, loop, pieces, when
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, Register, as_register, at_most, constant, equal, where, within
from minifw.compiler.rounding import power_of_two_above
from minifw.compiler.trace.primitives.ragged import ReduceBags, Reduction, SpreadBags
from minifw.tensor_types import INT64, DType, TensorType, widened


class _Code(NamedTuple):
    """What is compiled in."""

    reduction: Reduction
    width: int
    is_far: bool
    """X is too large for a cache, so its rows are prefetched."""


def _first_bag(state: Pointer, task: Int, tasks: Int) -> Register:
    return (state + BAGS).load() * task // tasks


def _length(lengths: Pointer, bag: Int, room: Int) -> Register:
    """No more than there is room for. A negative one takes it all."""
    length = (lengths + bag).load().astype(INT64)
    return where(within(length, room), length, room)


@kernel
def _find_starts(*, state: Pointer, lengths: Pointer, tasks: Int) -> None:
    """Note each task's first place, and decline lengths that do not add up to the number of ids."""
    ids = (state + IDS).load()
    total = Variable(0)
    for task in loop(tasks):
        (state + OWN + task).store(at_most(total.value, ids))
        for bag in loop(_first_bag(state, task + 1, tasks), _first_bag(state, task, tasks)):
            total.value = at_most(total.value + _length(lengths, bag, ids + 1), ids + 1)
    (state + VERDICT).store(where(equal(total.value, ids), ACCEPTED, DECLINED))


def _bags(state: Pointer, lengths: Pointer, order: Pointer | None, tasks: Int) -> Iterator[Bag]:
    """Those of this task."""
    task = task_index()
    ids = (state + IDS).load()
    position = Variable((state + OWN + task).load())
    for bag in loop(_first_bag(state, task + 1, tasks), _first_bag(state, task, tasks)):
        first = position.value
        length = _length(lengths, bag, ids - first)
        position.value = first + length
        yield Bag(bag, first, length, lambda place: id_at(order, place, ids))


class _Lookup:
    """Finds each place's row of X. The first row stands in for a bad index, for which the call is declined."""

    def __init__(self, code: _Code, state: Pointer, x: Pointer, indices: Pointer | None, order: Pointer | None) -> None:
        self._code = code
        self._state = state
        self._x = x
        self._indices = indices
        self._order = order
        self._rows = (state + ROWS).load()
        self._ids = (state + IDS).load()

    def _index(self, place: Int) -> Int:
        k = id_at(self._order, place, self._ids)
        return (self._indices + k).load().astype(INT64) if self._indices else k

    def row(self, columns: Columns, place: Int) -> Int:
        """It prefetches those columns of a later row."""
        if not (stream := self._order or self._indices):
            return place
        (stream + place + tuning.STREAMED_IDS).prefetch(level=1)
        if self._code.is_far:
            start, count, width = columns
            x = self._x + start
            ahead = at_most(place + ids_ahead(count * x.dtype.itemsize), self._ids - 1)
            prefetch(x + self._index(ahead) * width, count, width)
        index = Variable(self._index(place))
        with when(~as_register(within(index.value, self._rows))):
            index.value = 0
            (self._state + VERDICT).atomic_store(DECLINED)
        return index.value


def _columns(width: int, dtype: DType) -> Iterator[Columns]:
    """Pieces of a row that stay in registers."""
    processor = builder().target
    for column, count in pieces(width, int(processor.registers * tuning.BAG_REGISTER_SHARE) * processor.lanes(dtype)):
        yield Columns(column, count, width)


@kernel
def _reduce_bags(
    code: _Code,
    *,
    state: Pointer,
    x: Pointer,
    weights: Pointer | None,
    indices: Pointer | None,
    lengths: Pointer,
    order: Pointer | None,
    y: Pointer,
    tasks: Int,
) -> None:
    lookup = _Lookup(code, state, x, indices, order)
    for bag in _bags(state, lengths, order, tasks):
        for accumulator in accumulators(code.reduction, bag, y):
            for columns in _columns(code.width, widened(y.dtype)):
                reduce_bag(code.reduction, bag, columns, accumulator, x, partial(lookup.row, columns), weights, y)


@kernel
def _spread_bags(
    code: _Code, *, state: Pointer, arrays: Spreading, lengths: Pointer, order: Pointer | None, tasks: Int
) -> None:
    for bag in _bags(state, lengths, order, tasks):
        for columns in _columns(code.width, widened(arrays.dx.dtype)):
            spread_bag(code.reduction, bag, columns, arrays)


@kernel
def _weigh_bags(
    code: _Code,
    *,
    state: Pointer,
    dy: Pointer,
    x: Pointer,
    indices: Pointer | None,
    lengths: Pointer,
    dw: Pointer,
    tasks: Int,
) -> None:
    lookup = _Lookup(code, state, x, indices, None)
    dtype = widened(dw.dtype)
    lanes = min(power_of_two_above(code.width), tuning.PRODUCT_LANES)
    prefetched = Columns(0, min(code.width, tuning.PREFETCHED_COLUMNS), code.width)
    for bag in _bags(state, lengths, None, tasks):
        for k in bag.places():
            row = x + lookup.row(prefetched, k) * code.width
            total = Variable(constant(0, dtype, lanes))
            for column, count in pieces(code.width, lanes):
                share = (dy + bag.number * code.width + column).load(lanes, count).astype(dtype)
                total.value += share * (row + column).load(lanes, count).astype(dtype)
            (dw + k).store(sum_of_lanes(total.value).astype(dw.dtype))


def _launches(
    primitive: ReduceBags | SpreadBags, code: _Code, tasks: int, state: Address, addresses: Sequence[Address]
) -> Iterator[Launch]:
    roles = primitive.roles
    outputs = addresses[len(roles) :]
    given = dict(zip(roles, addresses, strict=False))
    if "segment_ids" in roles:
        *outputs, lengths, order = outputs
        yield sort_into_bags(state=state, lengths=lengths, order=order, segment_ids=given["segment_ids"])
    else:
        lengths = given["lengths"]
        order = None
    shared: dict[str, Any] = {"state": state, "tasks": tasks, "lengths": lengths}
    yield _find_starts(**shared)
    indices = given.get("indices")
    if isinstance(primitive, ReduceBags):
        weights = given.get("weights")
        launch = _reduce_bags(code, x=given["X"], weights=weights, indices=indices, order=order, y=outputs[0], **shared)
        yield launch.over(tasks)
        return
    yield _spread_bags(code, arrays=Spreading.of(code.reduction, given, outputs[0]), order=order, **shared).over(tasks)
    if primitive.of_weights:
        yield _weigh_bags(code, dy=given["dY"], x=given["X"], indices=indices, dw=outputs[1], **shared).over(tasks)


def bag_kernel(
    primitive: ReduceBags | SpreadBags, inputs: Sequence[TensorType], outputs: Sequence[TensorType]
) -> CpuRaggedKernel:
    given = dict(zip(primitive.roles, inputs, strict=True))
    is_reduction = isinstance(primitive, ReduceBags)
    ids = (given.get("indices", given["X"]) if is_reduction else outputs[0]).shape[0]
    x = given.get("X")
    width = width_of(outputs[0])
    code = _Code(primitive.reduction, width, is_far=x is not None and x.nbytes > tuning.NEAR_TABLE_BYTES)
    tasks = task_count(ids * (tuning.INDEX_CYCLES + width * tuning.BAG_ELEMENT_CYCLES))
    bags = (outputs[0] if is_reduction else given["dY"]).shape[0]
    sizes = Sizes(ids, x.shape[0] if x else 0, bags)
    written = [Written(y, BAGS if is_reduction else IDS) for y in outputs]
    lengths = Written(TensorType((bags,), INT64), BAGS)
    order = Written(TensorType((ids,), INT64), IDS)
    temporaries = [lengths, order] if "segment_ids" in given else []
    return CpuRaggedKernel(
        primitive.detail, _launches, (primitive, code, tasks), sizes, inputs, written, temporaries, tasks
    )
