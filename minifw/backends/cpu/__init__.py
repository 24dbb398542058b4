"""The CPU: NumPy for definitions, and kernels compiled for this processor."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minifw.ops.context import Array, ArrayModule
from minifw.planner.backend import Step
from minifw.planner.definitions import DefinitionStep
from minifw.planner.graph import Node, Tensor
from minifw.planner.values import Value, form_of


class CpuBackend:
    xp: ArrayModule = np
    algorithms: Collection[str] = ()

    def activate(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")

    def adopt(self, array: Array) -> Value:
        array = np.asarray(array.get() if hasattr(array, "get") else array, order="C")
        array.setflags(write=False)
        return Value(array, form_of(array.shape, array.dtype))

    def upload(self, array: Array) -> Value:
        return self.adopt(np.array(array, order="C"))

    def download(self, value: Value) -> NDArray[np.generic]:
        return np.array(value.data, order="C")

    def synchronize(self) -> None:
        """A CPU step has finished when it returns."""

    def tune(self, nodes: Sequence[Node], wanted: Collection[Tensor]) -> list[Step]:
        return [DefinitionStep(node, lambda _: self) for node in nodes]
