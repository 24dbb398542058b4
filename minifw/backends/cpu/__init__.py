"""The CPU: NumPy for definitions, and kernels compiled for this processor."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minifw.backends.cpu.memory import LARGE_BYTES, Leased, copied
from minifw.ops.context import Array, ArrayModule
from minifw.planner.backend import Step
from minifw.planner.definitions import DefinitionStep
from minifw.planner.graph import Node, Tensor
from minifw.planner.plan import wanted_outputs
from minifw.planner.values import Value, form_of

SHARED_COPY_BYTES = 1 << 19


def _is_numeric(node: Node) -> bool:
    return all(x.type.dtype.kind in "biuf" for x in (*node.inputs, *node.outputs))


class CpuBackend:
    xp: ArrayModule = np
    algorithms: Collection[str] = ("DIRECT", "DEPTHWISE", "WINOGRAD", "PLANAR", "WINDOW", "FUSED")
    _has_kernels = False

    def activate(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")

    def adopt(self, array: Array) -> Value:
        array = np.asarray(array.get() if hasattr(array, "get") else array, order="C")
        array.setflags(write=False)
        return Value(array, form_of(array.shape, array.dtype))

    def upload(self, array: Array) -> Value:
        if array.dtype.hasobject:
            return self.adopt(array.copy())
        if array.nbytes >= SHARED_COPY_BYTES and array.flags.c_contiguous:
            return self._copy(Value(array, form_of(array.shape, array.dtype)))
        return copied(array)

    def download(self, value: Value) -> NDArray[np.generic]:
        if not isinstance(value, Leased):
            return np.array(value.data, order="C")
        if len(value.lease.block[1]) < LARGE_BYTES:
            return value.view().copy()
        return self._copy(value).lease.array(form_of(value.form.type.shape, value.form.type.dtype), writable=True)

    def _copy(self, value: Value) -> Leased:
        """In row-major order, by all threads once a plan has started them."""
        if self._has_kernels and (value.form.strides or value.data.nbytes >= SHARED_COPY_BYTES):
            from minifw.backends.cpu.step import row_major

            return row_major(value)
        return copied(value.data)

    def is_unshared(self, value: Value) -> bool:
        return isinstance(value, Leased) and value.form.strides is None and value.is_sole_user()

    def writable(self, value: Value) -> Array:
        assert isinstance(value, Leased)
        return value.lease.array(value.form, writable=True)

    def synchronize(self) -> None:
        """A CPU step has finished when it returns."""

    def tune(self, nodes: Sequence[Node], wanted: Collection[Tensor]) -> list[Step]:
        from minifw.backends.cpu.step import NativeStep  # LLVM is loaded only by programs that need it

        self._has_kernels = True
        runs = [list(run) for _, run in groupby(nodes, _is_numeric)]
        steps: list[Step] = []
        for run, outputs in zip(runs, wanted_outputs(runs, wanted), strict=True):
            steps += (
                [NativeStep(run, outputs, lambda _: self)]
                if _is_numeric(run[0])
                else [DefinitionStep(n, lambda _: self) for n in run]
            )
        return steps
