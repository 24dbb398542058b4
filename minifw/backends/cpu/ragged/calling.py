"""What the ragged kernels share: their arguments, a verdict on the data, and a call that no plan stands behind."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from minifw import tuning
from minifw.backends.cpu.linking import LinkedTable
from minifw.backends.cpu.memory import (
    LINE,
    Lease,
    Leased,
    Shelf,
    address_of,
    array_address,
    array_maker,
    shelf_for,
    size_class,
)
from minifw.backends.cpu.table import tabulate
from minifw.backends.interface import room_for
from minifw.backends.values import Form, Value, Writable, form_of
from minifw.codegen import compiler, target
from minifw.codegen.builder import builder
from minifw.codegen.kernel import ARENA_SLOT, Buffer, Launch
from minifw.codegen.memory import Pointer
from minifw.codegen.target import Target
from minifw.codegen.values import Register, fold_lanes, shuffle
from minifw.compiler.rounding import ceil_div
from minifw.system.locks import cached_property, planning
from minifw.tensor_types import INT64, Array, DType, TensorType

VERDICT, IDS, ROWS, BAGS, OWN = range(5)
"""The words of a call's state: the verdict, its sizes, and from `OWN` on those that a kernel keeps there."""
NOT_RUN, ACCEPTED, DECLINED = range(3)


def sum_of_lanes(x: Register) -> Register:
    """By halves, so in the same order for every processor."""
    while x.lanes > builder().target.lanes(x.dtype):
        half = x.lanes // 2
        x = shuffle(range(half), x) + shuffle(range(half, x.lanes), x)
    return fold_lanes(Register.__add__, x) if x.lanes > 1 else x


def ids_ahead(nbytes: int) -> int:
    """From the current id to the one whose row is prefetched, if so much is read for each."""
    return max(tuning.PREFETCHED_LINES // ceil_div(nbytes, LINE), tuning.PREFETCHED_IDS)


def prefetch(start: Pointer, count: int, width: int) -> None:
    """So many columns of a row of that width."""
    step = LINE // start.dtype.itemsize
    columns = range(0, count, step)
    may_straddle = width % step and step % width
    for column in [*columns, count - 1] if may_straddle else columns:
        (start + column).prefetch(level=1)


Launches = Callable[..., Iterable[Launch]]
"""From what is compiled in, and then the state and the addresses of the inputs, outputs and temporaries."""


@lru_cache(maxsize=tuning.REMEMBERED_LAYERS)
def _linked(
    launches: Launches, static: tuple[Any, ...], buffers: tuple[tuple[DType, int], ...], processor: Target
) -> LinkedTable:
    slots = enumerate(buffers, ARENA_SLOT + 1)
    state, *addresses = (Buffer(nbytes, slot).pointer(dtype) for slot, (dtype, nbytes) in slots)
    with planning, target.using(processor):
        table, functions = tabulate(launches(*static, state, addresses))
        for function in functions:
            compiler.address_of(function)
        return LinkedTable(table)


class Sizes(NamedTuple):
    ids: int
    rows: int
    bags: int = 0


class Written(NamedTuple):
    """An output or a temporary."""

    type: TensorType
    word: int
    """`IDS` or `BAGS`: that of which it has a row for each."""


class CpuAttempt:
    __slots__ = ("_kernel", "_state", "_written", "outputs")

    def __init__(self, kernel: "CpuRaggedKernel", state: "array[int]", written: list[Value]) -> None:
        self._kernel = kernel
        self._state = state
        self._written = written
        self.outputs = written[: kernel.outputs]

    @property
    def succeeded(self) -> bool:
        return self._state[VERDICT] == ACCEPTED

    def run(self, inputs: Sequence[Value]) -> bool:
        values = (*inputs, *self._written)
        addresses = [self._state.buffer_info()[0]]
        for x in values:
            addresses.append(x.address or address_of(x))
        linked = self._kernel.unchecked or self._kernel.linked_for([x.form.type for x in values])
        linked.run(linked.bases(addresses))
        return self._state[VERDICT] == ACCEPTED


class CpuRaggedKernel:
    """Its machine code depends on none of the `sizes`, and its memory only on the room for them."""

    def __init__(
        self,
        detail: str,
        launches: Launches,
        static: tuple[Any, ...],
        sizes: Sizes,
        inputs: Sequence[TensorType],
        outputs: Sequence[Written],
        temporaries: Sequence[Written] = (),
        own_words: int = 0,
    ) -> None:
        self.detail = detail
        self.outputs = len(outputs)
        self._state = array("q", [NOT_RUN, *sizes, *[0] * own_words])
        self._written: list[tuple[Shelf, Form, int]] = []
        for y, word in (*outputs, *temporaries):
            most = y.nbytes // self._state[word] * room_for(self._state[word])
            self._written.append((shelf_for(size_class(most), tuning.RAGGED_SPARES), form_of(y.shape, y.dtype), word))
        self._processor = target.current()
        self._link = partial(_linked, launches, static)
        types = [*inputs, *(form.type for _, form, _ in self._written)]
        self.unchecked = None if self._processor.checked else self.linked_for(types)

    def linked_for(self, blobs: Sequence[TensorType | Array]) -> LinkedTable:
        """Only checked code knows their sizes, so it is linked for each call."""
        buffers = [(x.dtype, x.nbytes if self._processor.checked else 0) for x in blobs]
        return self._link(((INT64, len(self._state) * INT64.itemsize), *buffers), self._processor)

    def attempt(self, ids: int) -> CpuAttempt:
        state = self._state[:]
        state[IDS] = ids
        written: list[Value] = []
        for shelf, form, word in self._written:
            if state[word] != self._state[word]:
                form = form_of((ids, *form.type.shape[1:]), form.type.dtype)
            written.append(Leased(Lease(shelf), form))
        return CpuAttempt(self, state, written)

    def on_arrays(self, inputs: Sequence[Array], *sizes: int) -> tuple[list[Array], int] | None:
        """The outputs and the number of bags, unless it declines. The last of the `Sizes` may be left as they are."""
        state = self._state[:]
        for word, size in enumerate(sizes, IDS):
            state[word] = size
        arrays = list(map(np.ascontiguousarray, inputs))
        for shelf, form, word in self._written:
            y = form.type
            shape = (state[word], *y.shape[1:])
            is_small = shelf.nbytes < tuning.LEASED_BYTES
            arrays.append(np.empty(shape, y.dtype) if is_small else Lease(shelf).array(form_of(shape, y.dtype), True))
        linked = self.unchecked or self.linked_for(arrays)
        linked.run(linked.bases([state.buffer_info()[0], *map(array_address, arrays)]))
        return (arrays[len(inputs) :][: self.outputs], state[BAGS]) if state[VERDICT] == ACCEPTED else None

    def serve(self, inputs: Sequence[Value], ids: int) -> list[Value] | None:
        state = self._state[:]
        state[IDS] = ids
        make, form = self._maker
        y: Value = Writable(make(), form)
        values = (*inputs, y)
        addresses = [state.buffer_info()[0]]
        for x in values:
            if x.form.strides:
                return None
            addresses.append(array_address(x.data))
        linked = self.unchecked or self.linked_for([x.form.type for x in values])
        linked.run(linked.bases(addresses))
        return [y] if state[VERDICT] == ACCEPTED else None

    @cached_property
    def _maker(self) -> tuple[Callable[[], Array], Form]:
        [(_, form, _)] = self._written
        return array_maker(form, tuning.RAGGED_SPARES), form
