"""The tensors and the steps of a graph that is being built."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from minifw.refusals import Refusal
from minifw.tensor_types import DType


@dataclass(eq=False)
class Symbol:
    """A tensor of the graph that is being built."""

    name: str
    shape: Any = ()
    """A size is None unless it is the same for all inputs. On import the whole is None if the rank is not known."""
    dtype: DType | Any = None
    constant: Any = None
    """Its elements. On import only a small constant has them, and no parameter."""
    producer: "Step | None" = None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def ndim(self) -> int:
        if self.shape is None:
            raise Refusal(f"it needs the number of axes of {self.name!r}, which the model does not settle")
        return len(self.shape)

    def known(self) -> Any:
        """The elements, as Python numbers, of a tensor that holds a shape or a setting."""
        if self.constant is None:
            raise Refusal(f"it needs a constant for {self.name!r}")
        return self.constant.tolist()


@dataclass(eq=False)
class Step:
    """An operator or a node. An input that is left out is None."""

    kind: str
    inputs: Sequence[Any]
    arguments: dict[str, Any]
    outputs: list[Symbol] = field(default_factory=list)


def needed_steps(steps: Sequence[Step], outputs: Iterable[Symbol]) -> list[Step]:
    """The steps that lead to `outputs`. A rule may therefore build more than is used."""
    needed = {y.producer for y in outputs}
    for step in reversed(steps):
        if step in needed:
            needed.update(x.producer for x in step.inputs if x)
    return [step for step in steps if step in needed]
