"""What the planner asks of a back end, and what it gets back."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from minifw.ops.context import Array, ArrayModule
from minifw.planner.graph import Node, Tensor
from minifw.planner.values import Value
from minifw.proto.devices import Device

DEFINITION = "NUMPY"
"""The engine that forces an operator's definition, and the algorithm that such a step reports."""


@dataclass(frozen=True)
class StepInfo:
    """One line of `workspace.Explain`."""

    operators: tuple[str, ...]
    """The types of the operators whose work it does, in whole or in part."""
    outputs: tuple[str, ...]
    """The first output of each of those operators."""
    algorithm: str
    detail: str = ""
    layout: str = ""
    memory: int = 0
    """Bytes written."""
    work: int = 0
    """Arithmetic operations by the definition, with a multiply-add as two."""
    seconds: float | None = None
    """Filled in by profiling."""


Bound = Callable[[Sequence[NDArray[Any]]], list[NDArray[Any]]]
"""A plan with most inputs fixed, from the user's own row-major arrays to new ones. A step may offer `bind` for it."""


class Step(Protocol):
    """A part of a plan. It keeps nothing from one run to the next, and may run in several threads at once."""

    inputs: list[Tensor]
    outputs: list[Tensor]

    @property
    def run(self) -> Callable[[Sequence[Value]], Sequence[Value]]: ...

    def explain(self) -> list[StepInfo]: ...

    def profile(self, inputs: Sequence[Value]) -> tuple[Sequence[Value], list[float]]:
        """Run, and time each line of `explain`."""


class Backend(Protocol):
    """One device."""

    xp: ArrayModule
    algorithms: Collection[str]
    """The engine names that force a tuned kernel."""

    def activate(self) -> AbstractContextManager[Any]:
        """The context in which definitions run."""

    def adopt(self, array: Array) -> Value:
        """A row-major value on this device, which may share the memory of an array that nobody will change."""

    def upload(self, array: Array) -> Value:
        """A copy of a user's array."""

    def download(self, value: Value) -> NDArray[np.generic]:
        """A row-major copy for a user."""

    def is_unshared(self, value: Value) -> bool:
        """Whether it is row-major, in memory that no other value and no array is known or suspected to use."""

    def writable(self, value: Value) -> Array:
        """The memory of a value that is unshared, or that `upload` made, as an array that can be written."""

    def synchronize(self) -> None:
        """Wait for the work that has been started."""

    def tune(self, nodes: Sequence[Node], wanted: Collection[Tensor]) -> list[Step]:
        """Steps that compute the `wanted` outputs of consecutive nodes, on tuned kernels where there are any."""


Backends = Callable[[Device], Backend]
