"""Loops that each go through the same rows, as those of softmax and layer norm do, become the phases of one stage.

A few rows then go through all the phases while they are in the cache, and what lies between the phases never leaves it.
"""

from collections.abc import Callable, Collection, Sequence
from math import prod

from minifw import tuning
from minifw.compiler.ir.expressions import Expr, Place, Reduce, View
from minifw.compiler.ir.stage import Phases, Stage, last_readers
from minifw.compiler.ir.walks import Dims, ReducedAxes, cuts_of

SumsAtOnce = Callable[[ReducedAxes], bool]
"""Whether the back end sums each row in one part. Only then do phases keep the order of such a sum."""


def _row_sums(stage: Stage) -> ReducedAxes | None:
    """The axes of a loop that reduces each of its rows to a number."""
    axes = next((expr.axes for expr in stage.stores if isinstance(expr, Reduce)), None)
    return axes if axes and axes.inner == 1 < axes.outer else None


def _walks(stage: Stage) -> list[Dims]:
    return [view.dims for view in stage.reads] + [expr.dims for expr in stage.stores if isinstance(expr, Place)]


def _goes_by_rows(stage: Stage, axes: ReducedAxes) -> bool:
    """Whether it is a loop over these rows, or over one number for each."""
    if stage.head or any(dims and dims[-1][1] not in (0, 1) for dims in _walks(stage)):
        return False
    if any(isinstance(expr, Reduce) and expr.axes != axes for expr in stage.stores):
        return False
    cuts = set[int]().union(*map(cuts_of, _walks(stage)))
    if stage.size == axes.outer:
        return not cuts
    return stage.size == prod(axes) and all(cut % axes.extent == 0 for cut in cuts)


def _stays_in_its_row(view: View, axes: ReducedAxes) -> bool:
    one_for_each_row = ((axes.outer, 1), (axes.extent, 0))
    return view.is_whole or (view.expr.size == axes.outer and view.dims == one_for_each_row)


def _run_from(stages: Sequence[Stage], first: int, axes: ReducedAxes) -> list[Stage]:
    """The stages from the first on, for as long as each goes on with the rows of those before it."""
    run: list[Stage] = []
    stored: set[Expr] = set()
    for i in range(first, len(stages)):
        stage = stages[i]
        links = [view for view in stage.reads if view.expr in stored]
        if (run and not links) or not all(_stays_in_its_row(view, axes) for view in links):
            break
        if not _goes_by_rows(stage, axes):
            break
        run.append(stage)
        stored.update(stage.stores)
    return run


def join_phases(stages: Sequence[Stage], kept: Collection[Expr], sums_at_once: SumsAtOnce) -> list[Stage]:
    """The arrays that are `kept` must exist as a whole."""
    last_reader = last_readers(stages)
    result = []
    done = 0
    while done < len(stages):
        axes = _row_sums(stages[done])
        run = _run_from(stages, done, axes) if axes and sums_at_once(axes) else []
        if axes is None or sum(stage.size == prod(axes) for stage in run) < 2:
            result.append(stages[done])
            done += 1
            continue
        done += len(run)
        terms = {term: None for stage in run for term in stage.terms}
        written = [expr for stage in run for expr in stage.stores]
        stores = [expr for expr in written if expr in kept or last_reader.get(expr, 0) >= done]
        block = min(max(tuning.PHASE_ELEMENTS // axes.extent, 1), axes.outer)
        result.append(Stage(None, prod(axes), terms, stores, phases=Phases(run, axes.outer, axes.extent, block)))
    return result
