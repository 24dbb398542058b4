"""The tables of conversion rules, and the tensors that rules handle.

An import rule takes a `NetBuilder`, a node's inputs, and its attributes as keywords. It supports the attributes that it
names and no others, and where one is annotated with a `Literal`, only those values. An export rule takes a
`GraphBuilder`, the operator and its inputs. Both return the output, or a list of outputs. An export rule gives every
output, and may give it in a wider element type.

An import rule never sees the sizes of the model's inputs, and what it builds has no known type until it returns. If it
refuses a node, or there is none, ONNX's own function body for the operator is imported in its place.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin

from minifw.refusals import Refusal, printable
from minifw.tensor_types import DType

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

IMPORTS: dict[str, Rule] = {}
EXPORTS: dict[str, Rule] = {}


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


def _registering(table: dict[str, Rule]) -> Callable[[str], Callable[[R], R]]:
    def for_names(names: str) -> Callable[[R], R]:
        def register(rule: R) -> R:
            table.update(dict.fromkeys(names.split(), rule))
            return rule

        return register

    return for_names


imports, exports = _registering(IMPORTS), _registering(EXPORTS)


def with_attributes_of(reader: Rule) -> Callable[[R], R]:
    """For an import rule that passes all its attributes on to that function, and so supports the same."""

    def decorate(rule: R) -> R:
        vars(rule)["__signature__"] = inspect.signature(reader)
        return rule

    return decorate


@cache
def _attributes(rule: Rule) -> dict[str, Any]:
    parameters = inspect.signature(rule).parameters.values()
    return {
        parameter.name: parameter.annotation for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY
    }


def unsupported_attributes(rule: Rule, given: Mapping[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        if name not in (known := _attributes(rule)):
            yield f"the attribute {name!r} is not supported"
        elif get_origin(known[name]) is Literal and value not in get_args(known[name]):
            yield f"{name}={value!r:.80} is not supported"


class ConversionError(RuntimeError):
    """What cannot be converted, all at once."""

    def __init__(self, task: str, problems: Iterable[tuple[str, str, object]]) -> None:
        """A problem is an operator's type, its first output and a reason."""
        self.problems = list(problems)
        places: dict[tuple[str, str], list[str]] = {}
        for kind, place, reason in self.problems:
            places.setdefault((kind, str(reason).partition("\n")[0]), []).append(place)
        lines = [
            f"  {kind} at {first!r}{f' and {len(others)} more' if others else ''}: {reason}"
            for (kind, reason), (first, *others) in places.items()
        ]
        super().__init__("\n".join(map(printable, [f"cannot {task}", *lines])))
