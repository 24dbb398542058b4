"""An NVIDIA GPU: CuPy holds the memory and runs the definitions."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minifw.backends import backend_for
from minifw.ops.context import Array, ArrayModule
from minifw.ops.errors import require
from minifw.ops.types import STRING
from minifw.planner.backend import Step
from minifw.planner.definitions import DefinitionStep
from minifw.planner.graph import Node, Tensor
from minifw.planner.values import Value, form_of
from minifw.proto.devices import Device


def _load_cupy() -> tuple[ArrayModule, int]:
    """CuPy and the number of GPUs, or a `RuntimeError` that says what is missing."""
    try:
        import cupy
        from cupy import cuda
    except ImportError as problem:
        raise RuntimeError(f"CuPy cannot be imported ({problem}); install minifw[cuda12] or minifw[cuda13]") from None
    try:
        return cupy, cuda.runtime.getDeviceCount()
    except cuda.runtime.CUDARuntimeError as problem:
        raise RuntimeError(f"CUDA finds no GPU ({problem})") from None


def gpu_count() -> int:
    """How many GPUs can be used."""
    try:
        return _load_cupy()[1]
    except RuntimeError:
        return 0


class CudaBackend:
    algorithms: Collection[str] = ()

    def __init__(self, device: Device) -> None:
        self.device = device
        try:
            self.xp, count = _load_cupy()
        except RuntimeError as problem:
            raise RuntimeError(f"cannot use {device}: {problem}") from None
        if not 0 <= device.number < count:
            raise RuntimeError(f"cannot use {device}: CUDA finds {count}, numbered from 0")

    def activate(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self.xp.cuda.Device(self.device.number)
        return context

    def adopt(self, array: Array) -> Value:
        return self._hold(array, copy=False)

    def upload(self, array: Array) -> Value:
        return self._hold(array, copy=True)

    def _hold(self, array: Array, copy: bool) -> Value:
        require(array.dtype != STRING, "strings cannot be on a GPU")
        with self.activate():
            # Blocking, because the caller may change or free a host array as soon as this returns.
            array = (self.xp.array if copy else self.xp.asarray)(array, order="C", blocking=True)
        return Value(array, form_of(array.shape, array.dtype, self.device))

    def download(self, value: Value) -> NDArray[np.generic]:
        with self.activate():
            return np.asarray(value.data.get(order="C"))

    def synchronize(self) -> None:
        self.xp.cuda.Device(self.device.number).synchronize()

    def tune(self, nodes: Sequence[Node], wanted: Collection[Tensor]) -> list[Step]:
        return [DefinitionStep(node, backend_for) for node in nodes]
