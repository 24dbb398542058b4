"""Rather than keep an activation for the backward pass, compute it again from an array that is kept anyway."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from minifw import tuning
from minifw.compiler.ir.expressions import (
    Constant,
    Elementwise,
    Expr,
    Input,
    KernelCall,
    Transpose,
    in_serial_order,
    reachable,
)
from minifw.compiler.ir.operations import SLOW
from minifw.compiler.ir.stage import Stage, last_readers
from minifw.compiler.ir.walks import cuts_of

_COSTLY = SLOW | {"position"}


class Cheap(NamedTuple):
    """A way to compute an elementwise expression that costs about as much as reading it."""

    terms: list[Expr]
    sources: list[Expr]
    """The full-size arrays that they read."""


def cheap_terms(expr: Expr, is_inside: Callable[[Expr], bool], is_far: bool = False) -> Cheap | None:
    """`is_inside` says which of the expressions that lead to it would have to be computed again too.

    One that `is_far` would come from main memory, so it may cost as much as an activation function.
    """
    found = reachable([expr], lambda each: each is not expr and not is_inside(each))
    terms = [each for each in found if each is expr or is_inside(each)]
    if len(terms) > (tuning.MAX_RECOMPUTED_TERMS if is_far else tuning.MAX_CHEAP_TERMS):
        return None
    costly = {"position"} if is_far else _COSTLY
    if not all(isinstance(term, Elementwise) and term.operation not in costly for term in terms):
        return None
    arrays = [each for each in found if each not in terms and not isinstance(each, Constant)]
    return Cheap(terms, [array for array in arrays if array.size * 2 > expr.size])


def _cuts(terms: Collection[Expr]) -> set[int]:
    return set[int]().union(*(cuts_of(arg.dims) for expr in terms for arg in expr.args))


def _can_take_in(stage: Stage, expr: Expr, cheap: Cheap) -> bool:
    """Whether the stage's loop reads the source anyway, and could compute `expr` from it in place of reading it."""
    if stage.head and (not isinstance(stage.head, KernelCall) or expr.whole in stage.head.args):
        return False
    reads = stage.reads
    in_step = all(view.is_whole for view in reads if view.expr is expr)
    return in_step and cheap.sources[0].whole in reads and _cuts(cheap.terms) <= _cuts(stage.terms)


def recompute(stages: Sequence[Stage], kept: Collection[Expr]) -> list[Stage]:
    stored = {expr for stage in stages for expr in stage.stores}
    last_reader = last_readers(stages)
    touched: dict[Expr, int] = {}  # by the clock, which counts kernels
    clock = 0
    result = []

    def is_inside(expr: Expr) -> bool:
        return isinstance(expr, Elementwise) and expr not in stored and not expr.is_prepared

    for i, stage in enumerate(stages):
        clock += isinstance(stage.head, KernelCall)
        for expr in dict.fromkeys(view.expr for view in stage.reads):
            if expr.size < tuning.RECOMPUTED_ELEMENTS or expr in kept or expr not in touched:
                continue
            is_stale = clock - touched[expr] > tuning.STALE_KERNELS
            if is_stale and isinstance(expr, Transpose) and isinstance(expr.args[0].expr, Input):
                result.append(Stage.of_one(expr))
            cheap = cheap_terms(expr, is_inside, is_stale)
            if cheap is None or len(cheap.sources) != 1:
                continue
            [source] = cheap.sources
            if source not in stored or last_reader.get(source, -1) < i:
                continue
            if _can_take_in(stage, expr, cheap):
                stage = replace(stage, terms=dict.fromkeys(in_serial_order({*stage.terms, *cheap.terms})))
            elif is_stale:
                result.append(Stage(None, expr.size, dict.fromkeys(cheap.terms), [expr]))
        touched.update(dict.fromkeys([*stage.stores, *(view.expr for view in stage.reads)], clock))
        result.append(stage)
    return result
