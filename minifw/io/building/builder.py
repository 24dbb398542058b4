"""What building operators on import and building nodes on export have in common."""

from collections.abc import Iterable, Sequence
from typing import Any

from minifw.core.reference import UniqueNames
from minifw.io.building.symbols import Step, Symbol

END = 2**63 - 1
"""How StridedSlice and ONNX's Slice spell the end of an axis."""


class Builder:
    def __init__(self, taken: Iterable[str]) -> None:
        self.steps: list[Step] = []
        self.place = ""
        """The output that is being converted, after which new tensors are named."""
        self._taken = set(taken)
        self._names = UniqueNames()

    def new_name(self, wish: str) -> str:
        self._taken.add(name := self._names.free(wish, self._taken.__contains__))
        return name

    def _append(self, kind: str, inputs: Sequence[Any], count: int, arguments: dict[str, Any]) -> Step:
        step = Step(kind, inputs, {name: value for name, value in arguments.items() if value is not None})
        step.outputs = [Symbol(self.new_name(f"{self.place}/{kind}"), producer=step) for _ in range(count)]
        self.steps.append(step)
        return step
