"""What building operators on import and building nodes on export have in common."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minifw.core.reference import UniqueNames
from minifw.io.onnx.rules import Step, Symbol


class Builder:
    def __init__(self, taken: Iterable[str]) -> None:
        self.steps: list[Step] = []
        self.place = ""
        """The output that is being converted, after which new tensors are named."""
        self._taken, self._names = set(taken), UniqueNames()
        self._derived: dict[tuple[Symbol, str], Symbol] = {}

    def new_name(self, wish: str) -> str:
        self._taken.add(name := self._names.free(wish, self._taken.__contains__))
        return name

    def constant(self, value: Any, dtype: Any = None, name: str = "") -> Symbol:
        array = np.asarray(value, dtype)
        return Symbol(self.new_name(name or f"{self.place}/constant"), array.shape, array.dtype, array)

    def derived(self, x: Symbol, how: str, array: Any) -> Symbol:
        """A constant made from another. It is made once, so that a shared weight stays shared."""
        if (key := (x, how + str(array.shape))) not in self._derived:
            self._derived[key] = self.constant(array, name=f"{x.name}/{how}")
        return self._derived[key]

    def _append(self, kind: str, inputs: Sequence[Any], count: int, arguments: dict[str, Any]) -> Step:
        step = Step(kind, inputs, {name: value for name, value in arguments.items() if value is not None})
        step.outputs = [Symbol(self.new_name(f"{self.place}/{kind}"), producer=step) for _ in range(count)]
        self.steps.append(step)
        return step

    def transpose(self, x: Symbol, axes: Iterable[int]) -> Symbol:
        if (order := list(axes)) == sorted(order):
            return x
        if x.constant is not None:
            return self.derived(x, "axes_" + "_".join(map(str, order)), x.constant.transpose(order))
        return self._transpose(x, order)

    def _transpose(self, x: Symbol, axes: list[int]) -> Symbol:
        raise NotImplementedError
