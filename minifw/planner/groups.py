"""A group of expressions that one loop computes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from minifw.planner import expressions as ex
from minifw.planner.expressions import Expr, View

MAX_CHEAP_TERMS = 8
_COSTLY = {"exp", "expm1", "log", "log1p", "tanh", "sqrt", "divide", "arange"}


@dataclass(eq=False)
class Group:
    """One loop over `size` positions, or one step of another kind."""

    head: Expr | None
    """What is not a plain loop: a kernel, a transpose, a call, and so on."""
    size: int
    terms: dict[Expr, None] = field(default_factory=dict)
    """The expressions that it evaluates, each after its arguments."""
    stores: list[Expr] = field(default_factory=list)

    def reads(self) -> Iterator[View]:
        return (arg for term in self.terms for arg in term.args if arg.expr not in self.terms or not arg.is_whole)


def cheap_terms(expr: Expr, is_inside: Callable[[Expr], bool]) -> tuple[list[Expr], list[Expr]] | None:
    """The steps of an elementwise expression and the full-size arrays that it reads, if the steps are few and quick."""
    found = ex.reachable([expr], lambda e: e is not expr and not is_inside(e))
    terms = [e for e in found if e is expr or is_inside(e)]
    if len(terms) > MAX_CHEAP_TERMS or any(e.kind != ex.ELEMENTWISE or e.detail in _COSTLY for e in terms):
        return None
    return terms, [e for e in found if e not in terms and e.kind != ex.CONSTANT and e.size * 2 > expr.size]
