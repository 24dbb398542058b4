"""What a trace has recorded so far, which all its symbolic arrays share."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from minifw.compiler.ir.expressions import Elementwise, Expr, Label
from minifw.compiler.trace.hints import Hints
from minifw.compiler.trace.multiply_adds import MultiplyAdds
from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.tensor_types import DType

T = TypeVar("T")
E = TypeVar("E", bound=Expr)


class Untraceable(Exception):
    """The function does something that only real arrays can. The message completes "no compiled kernel for ..."."""


class Lowering(NamedTuple):
    """A back end's part in tracing."""

    supports: Callable[[DType], bool]
    rules: Mapping[Primitive[...], Callable[..., Any]]
    """For each primitive, a function from its symbolic arguments to its result. It may raise `Untraceable`."""


class Tape:
    def __init__(self, lowering: Lowering) -> None:
        self.lowering = lowering
        self._exprs: dict[tuple[object, ...], Any] = {}
        self.begin(None, Hints(), [])

    def begin(self, label: Label | None, hints: Hints, choices: list[Any]) -> None:
        """Get ready for the next function. `choices` are those of its earlier tracings, and it adds its own."""
        self.label = label
        self.hints = hints
        self._choices = choices
        self._settled = 0
        self.retry()

    def retry(self, shared_products: Collection[int] = ()) -> None:
        """Get ready for another call of the same function."""
        self.checks: dict[Expr, None] = {}
        self.multiply_adds: MultiplyAdds[Any] = MultiplyAdds(shared_products)

    def settle(self, choose: Callable[[], T]) -> T:
        """A choice that bears on rounding. Only a function's first tracing makes it, so that all its plans agree.

        Every tracing must come to the same choices in the same order, so `choose` may not raise `Untraceable`.
        """
        if self._settled == len(self._choices):
            self._choices.append(choose())
        choice: T = self._choices[self._settled]
        self._settled += 1
        return choice

    def labelled(self, expr: E) -> E:
        expr.label = self.label
        return expr

    def add(self, expr: E) -> E:
        """The expression, or an equal one that was recorded before."""
        if expr.size == 0 or not self.lowering.supports(expr.dtype):
            raise Untraceable(f"an array of {expr.size} elements of {expr.dtype}")
        expr.label = self.label
        owner = self.label if self.hints.repeats_terms and type(expr) is Elementwise else None
        first: E = self._exprs.setdefault((type(expr), expr.settings, expr.args, expr.size, expr.dtype, owner), expr)
        return first

    def lower(self, primitive: Primitive[...], *args: Any) -> Any:
        if (rule := self.lowering.rules.get(primitive)) is None:
            raise Untraceable(f"{primitive.name} on this device")
        return rule(*args)
