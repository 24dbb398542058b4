"""Rather than keep an activation for the backward pass, compute it again from an array that is kept anyway."""

from collections.abc import Collection, Iterator, Sequence

from minifw.planner import expressions as ex
from minifw.planner.expressions import Expr
from minifw.planner.groups import Group, cheap_terms

STALE = 6  # kernels after which an array has left the cache, so computing it again is as quick as reading it
LARGE = 1 << 16


def _cuts(terms: Collection[Expr]) -> set[int]:
    return set[int]().union(*(ex.cuts_of(arg.dims) for expr in terms for arg in expr.args))


def _can_take_in(group: Group, expr: Expr, terms: Sequence[Expr], source: Expr) -> bool:
    """Whether the group's loop reads the source anyway, and could compute `expr` from it in place of reading it."""
    reads = list(group.reads())
    if group.head and (group.head.kind != ex.KERNEL or expr.whole in group.head.args):
        return False
    in_step = all(view.is_whole for view in reads if view.expr is expr)
    return in_step and source.whole in reads and _cuts(terms) <= _cuts(group.terms)


def recompute(groups: Sequence[Group], outputs: Collection[Expr]) -> Iterator[Group]:
    stored = {expr for group in groups for expr in group.stores}
    last_read = {view.expr: i for i, group in enumerate(groups) for view in group.reads()}
    touched: dict[Expr, int] = {}
    clock = 0

    def is_inside(expr: Expr) -> bool:
        return expr.kind == ex.ELEMENTWISE and expr not in stored and not (expr.steady and expr.weighted)

    for i, group in enumerate(groups):
        clock += group.head is not None and group.head.kind == ex.KERNEL
        for expr in dict.fromkeys(view.expr for view in group.reads()):
            if expr.size < LARGE or expr in outputs or expr not in touched:
                continue
            if expr.kind == ex.TRANSPOSE and expr.args[0].expr.kind == ex.INPUT and clock - touched[expr] > STALE:
                yield Group(expr, expr.size, {expr: None}, [expr])
            terms, sources = cheap_terms(expr, is_inside) or ([], [])
            if len(sources) != 1 or sources[0] not in stored or last_read.get(sources[0], -1) < i:
                continue
            if _can_take_in(group, expr, terms, sources[0]):
                group.terms = dict.fromkeys(sorted({*group.terms, *terms}, key=lambda e: e.serial))
            elif clock - touched[expr] > STALE:
                yield Group(None, expr.size, dict.fromkeys(terms), [expr])
        touched.update((expr, clock) for expr in (*group.stores, *(view.expr for view in group.reads())))
        yield group
