"""Lookups and updates on a number of ids that changes. The host checks and sorts the ids, and queues one kernel.

Ids that came from the host are still there, so this need not wait for the GPU.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minifw.backends.cuda import ragged_kernels
from minifw.backends.cuda.gpu import Gpu, Placed
from minifw.backends.cuda.ragged_kernels import Bags
from minifw.backends.cuda.threads import WARP, Threads
from minifw.backends.interface import RaggedKernel
from minifw.backends.ragged import Spreading, StepCode, width_of
from minifw.backends.values import Value, form_of
from minifw.codegen.kernel import Address, Buffer, Launch
from minifw.compiler.trace.primitives.ragged import RaggedPrimitive, ReduceBags, SpreadBags
from minifw.tensor_types import INT64, DType, TensorType


class _Declined(Exception):
    """The ids are bad, or the kernel does not cover the data. The definition then runs, and says what is wrong."""


def _at(address: int, nbytes: int, dtype: DType) -> Address:
    """For a table of bases that holds only 0."""
    return Buffer(nbytes, start=address).pointer(dtype)


class _Attempt:
    def __init__(self, kernel: "_Kernel", ids: int) -> None:
        self._kernel = kernel
        self._gpu = gpu = kernel.gpu
        self._uploads: list[Any] = []
        self._has_run: Any = None
        self.ids = ids
        forms = [form_of(y.shape, y.dtype, gpu.device) for y in kernel.written(ids)]
        with gpu.activate():
            self.outputs: list[Value] = [Placed(gpu, gpu.cuda.alloc(form.type.nbytes), 0, form) for form in forms]

    @property
    def succeeded(self) -> bool:
        """An update's kernel says so itself, since Ctrl-C may come just before its launch or just after."""
        return self._has_run is not None and bool(self._has_run.item())

    def flag(self) -> Address:
        self._has_run = self._gpu.xp.zeros(1, INT64)
        return _at(self._has_run.data.ptr, INT64.itemsize, INT64)

    def uploaded(self, array: NDArray[Any]) -> Address:
        self._uploads.append(there := self._gpu.xp.asarray(array))
        return _at(there.data.ptr, array.nbytes, array.dtype)

    def address(self, value: Value) -> Address:
        """An iteration counter may lie on any device."""
        if value.form.device != self._gpu.device:
            self._uploads.append(value := self._gpu.adopt(value.data))
        return _at(value.address, value.form.type.nbytes, value.form.type.dtype)

    def elements(self, value: Value) -> NDArray[Any]:
        return self._gpu.on_host(value).ravel()

    def integers(self, value: Value, least: int, stop: int) -> NDArray[Any]:
        """Its elements as int64, which must lie in that range."""
        numbers = self.elements(value)
        if int(numbers.min()) < least or int(numbers.max()) >= stop:
            raise _Declined
        return numbers.astype(INT64)

    def bags(self, lengths: NDArray[Any], order: NDArray[Any] | None) -> Bags:
        starts = self.uploaded(np.cumulative_sum(lengths, include_initial=True))
        return Bags(len(lengths), starts, None if order is None else self.uploaded(order))

    def run(self, inputs: Sequence[Value]) -> bool:
        with self._gpu.activate():
            try:
                launches = list(self._kernel.launches(self, inputs))
            except _Declined:
                return False
            for launch in launches:
                Threads(self._gpu, launch)([0])
        return True


@dataclass
class _Kernel:
    gpu: Gpu
    detail: str
    written: Callable[[int], Sequence[TensorType]]
    """For a number of ids."""
    launches: Callable[[_Attempt, Sequence[Value]], Iterator[Launch]]

    def attempt(self, ids: int) -> _Attempt:
        return _Attempt(self, ids)

    def serve(self, inputs: Sequence[Value], ids: int) -> None:
        """A caller's arrays are never on this device."""


def _bags_of(attempt: _Attempt, given: dict[str, Value], count: int) -> Bags:
    if "segment_ids" in given:
        segments = attempt.integers(given["segment_ids"], 0, count)
        return attempt.bags(np.bincount(segments, minlength=count), np.argsort(segments, kind="stable"))
    lengths = attempt.integers(given["lengths"], 0, attempt.ids + 1)
    if lengths.sum() != attempt.ids:
        raise _Declined
    return attempt.bags(lengths, None)


def _bag_launches(primitive: ReduceBags | SpreadBags, attempt: _Attempt, inputs: Sequence[Value]) -> Iterator[Launch]:
    given = dict(zip(primitive.roles, inputs, strict=True))
    if "X" in given and "indices" in given:
        attempt.integers(given["indices"], 0, given["X"].form.type.shape[0])
    per_bag = given.get("dY", attempt.outputs[0]).form.type
    count = per_bag.shape[0]
    width = width_of(per_bag)
    bags = _bags_of(attempt, given, count)
    at = {role: attempt.address(x) for role, x in given.items()}
    outputs = list(map(attempt.address, attempt.outputs))
    indices = at.get("indices")
    if isinstance(primitive, ReduceBags):
        yield ragged_kernels.reduce_bags(
            primitive.reduction, width, bags=bags, x=at["X"], weights=at.get("weights"), indices=indices, y=outputs[0]
        ).over(count * width)
        return
    arrays = Spreading.of(primitive.reduction, at, outputs[0])
    yield ragged_kernels.spread_bags(primitive.reduction, width, bags=bags, arrays=arrays).over(count * width)
    if primitive.of_weights:
        launch = ragged_kernels.weigh_bags(
            width, WARP, bags=bags, dy=at["dY"], x=at["X"], indices=indices, dw=outputs[1]
        )
        yield launch.over(count * WARP)


def _step_launches(code: StepCode, attempt: _Attempt, inputs: Sequence[Value]) -> Iterator[Launch]:
    roles = code.primitive.roles
    if any(attempt.elements(x) != 1 for role, x in zip(roles, inputs, strict=True) if role == "one"):
        raise _Declined
    size = inputs[code.tables[0]].form.type.shape[0]
    indices = attempt.integers(inputs[roles.index("indices")], -size, size) % size
    order = np.argsort(indices, kind="stable")
    ordered = indices[order]
    firsts = np.flatnonzero(np.diff(ordered, prepend=-1))
    rows = ordered[firsts]
    bags = attempt.bags(np.diff(firsts, append=len(order)), order)
    yield ragged_kernels.step_rows(
        code,
        bags=bags,
        rows=attempt.uploaded(rows),
        has_run=attempt.flag(),
        inputs=list(map(attempt.address, inputs)),
        outputs=list(map(attempt.address, attempt.outputs)),
    ).over(len(rows) * ragged_kernels.threads_for_a_row(code))


def _for_ids(outputs: Sequence[TensorType], made_for: int, ids: int) -> Sequence[TensorType]:
    """Of outputs with a row for each id."""
    return outputs if ids == made_for else [TensorType((ids, *y.shape[1:]), y.dtype) for y in outputs]


def reducing_kernel(gpu: Gpu, primitive: ReduceBags, y: TensorType) -> RaggedKernel:
    return _Kernel(gpu, primitive.detail, lambda _: [y], partial(_bag_launches, primitive))


def ragged_kernel(
    gpu: Gpu, primitive: RaggedPrimitive, inputs: Sequence[TensorType], outputs: Sequence[TensorType]
) -> RaggedKernel | str:
    if isinstance(primitive, ReduceBags):
        return reducing_kernel(gpu, primitive, outputs[0])
    if isinstance(primitive, SpreadBags):
        written = partial(_for_ids, outputs, outputs[0].shape[0])
        return _Kernel(gpu, primitive.detail, written, partial(_bag_launches, primitive))
    code = StepCode.of(primitive, inputs)
    if isinstance(code, str):
        return code
    ids = inputs[primitive.roles.index("indices")].size
    written = partial(_for_ids, code.written(outputs, ids), ids)
    return _Kernel(gpu, primitive.detail, written, partial(_step_launches, code))
