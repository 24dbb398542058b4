"""The CPU: NumPy for definitions, and kernels compiled for this processor."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minifw.backends.cpu.memory import LARGE_BYTES, Lease, Leased, copied
from minifw.ops.context import Array, ArrayModule
from minifw.planner.backend import Step
from minifw.planner.definitions import DefinitionStep
from minifw.planner.graph import Node, Tensor
from minifw.planner.plan import wanted_outputs
from minifw.planner.values import Value, form_of


def _is_numeric(node: Node) -> bool:
    return all(x.type.dtype.kind in "biuf" for x in (*node.inputs, *node.outputs))


class CpuBackend:
    xp: ArrayModule = np
    algorithms: Collection[str] = ("DIRECT", "DEPTHWISE", "WINOGRAD", "WINDOW", "FUSED")

    def activate(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")

    def adopt(self, array: Array) -> Value:
        array = np.asarray(array.get() if hasattr(array, "get") else array, order="C")
        array.setflags(write=False)
        return Value(array, form_of(array.shape, array.dtype))

    def upload(self, array: Array) -> Value:
        return self.adopt(array.copy()) if array.dtype.hasobject else copied(array)

    def download(self, value: Value) -> NDArray[np.generic]:
        if not isinstance(value, Leased) or len(value.lease.block[1]) < LARGE_BYTES:
            return np.array(value.data, order="C")
        from minifw.backends.cpu.step import row_major

        [copy] = row_major(value.form).run([value]) if value.form.strides else [copied(value.data)]
        assert isinstance(copy, Leased)
        return copy.lease.array(copy.form, writable=True)

    def synchronize(self) -> None:
        """A CPU step has finished when it returns."""

    def tune(self, nodes: Sequence[Node], wanted: Collection[Tensor]) -> list[Step]:
        from minifw.backends.cpu.step import NativeStep  # LLVM is loaded only by programs that need it

        runs = [list(run) for _, run in groupby(nodes, _is_numeric)]
        steps: list[Step] = []
        for run, outputs in zip(runs, wanted_outputs(runs, wanted), strict=True):
            steps += (
                [NativeStep(run, outputs, lambda _: self)]
                if _is_numeric(run[0])
                else [DefinitionStep(n, lambda _: self) for n in run]
            )
        return steps
