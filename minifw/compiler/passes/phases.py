"""Stages that each go through the same rows become the phases of one stage, as in softmax, layer norm and attention.

A band of rows then goes through all the phases while it is in the cache, and what lies between them never leaves it.
So the scores of attention take memory for one band, whichever operators spell it.
"""

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from math import lcm
from typing import NamedTuple

from minifw import tuning
from minifw.compiler.ir.expressions import Expr, Place, Reduce, View
from minifw.compiler.ir.kernel import Banding
from minifw.compiler.ir.stage import Phases, Stage
from minifw.compiler.ir.walks import Dims, cuts_of
from minifw.compiler.passes.caching import Caching
from minifw.compiler.rounding import ceil_div, round_up


class _Source(NamedTuple):
    """The phases that lead to an array."""

    rows: int
    stages: list[Stage]


def _walks(stage: Stage) -> list[Dims]:
    return [view.dims for view in stage.reads] + [expr.dims for expr in stage.stores if isinstance(expr, Place)]


def _rows_of_first(stage: Stage) -> int:
    """Of a stage with which phases may begin: a product of many matrices, or a loop that reduces each row. Else 0."""
    if banding := stage.banding:
        return banding.rows if banding.period and not banding.reach else 0
    return next((x.axes.outer for x in stage.stores if isinstance(x, Reduce) and x.axes.inner == 1), 0)


def _is_loop_over(stage: Stage, rows: int, caching: Caching) -> bool:
    """Whether it is a loop over these rows, or over one number for each."""
    columns, rest = divmod(stage.size, rows)
    if stage.head or rest or any(dims and dims[-1][1] not in (0, 1) for dims in _walks(stage)):
        return False
    sums = [expr.axes for expr in stage.stores if isinstance(expr, Reduce)]
    if not all(axes == (rows, columns, 1) and caching.sums_at_once(axes) for axes in sums):
        return False
    cuts = set[int]().union(*map(cuts_of, _walks(stage)))
    return all(columns > 1 and cut % columns == 0 for cut in cuts)


def _stays_in_its_row(view: View, rows: int) -> bool:
    one_for_each_row = ((rows, 1), (view.size // rows, 0))
    return view.is_whole or (view.expr.size == rows and view.dims == one_for_each_row)


class _Run:
    """The phases so far. `sources` has the arrays that it may compute again, rather than read."""

    def __init__(self, rows: int, caching: Caching, sources: Mapping[Expr, _Source]) -> None:
        self.rows = rows
        self.stages: list[Stage] = []
        self._caching = caching
        self._sources = sources

    @property
    def bandings(self) -> list[Banding]:
        return [stage.banding for stage in self.stages if stage.banding]

    def _is_kernel_over_rows(self, stage: Stage, stored: Collection[Expr]) -> bool:
        banding = stage.banding
        if not (banding and stage.head and _rows_of_first(stage) == self.rows):
            return False
        first, *others = (arg.expr for arg in stage.head.args)
        if any(expr in stored for expr in others) or (first in stored and not banding.reads_in_order):
            return False
        if banding.sums_rows:
            leaves_threads_idle = self.rows // banding.period < self._caching.threads
            if leaves_threads_idle and first not in self._sources:
                return False
            if sum(view.expr in stored for view in stage.reads) > 1:
                return False
        return all(each.period == banding.period for each in self.bandings)

    def admit(self, stage: Stage) -> bool:
        """Take in a stage if it goes on with the rows of those so far."""
        again = [self._sources[view.expr] for view in stage.reads if view.expr in self._sources]
        needed = [phase for source in again if source.rows == self.rows for phase in source.stages]
        if any(x.banding and x.banding.period != each.period for x in needed for each in self.bandings):
            needed = []
        before = list(dict.fromkeys(self.stages + needed))
        stored = {expr for phase in before for expr in phase.stores}
        unfinished = {expr for phase in before if phase.banding and phase.banding.sums_rows for expr in phase.stores}
        links = [view for view in stage.reads if view.expr in stored]
        if (self.stages and not links) or any(view.expr in unfinished for view in links):
            return False
        if not all(_stays_in_its_row(view, self.rows) for view in links):
            return False
        if not (self._is_kernel_over_rows(stage, stored) or _is_loop_over(stage, self.rows, self._caching)):
            return False
        self.stages = [*before, stage]
        return True

    def phases(self) -> Phases:
        bandings = self.bandings
        step = lcm(*(each.step for each in bandings))
        columns = max(expr.size for stage in self.stages for expr in stage.stores if not _sums_rows(stage)) // self.rows
        height = tuning.PHASE_ELEMENTS // max(columns, 1)
        period = bandings[0].period if bandings else self.rows
        if bandings:
            height = ceil_div(period, max(period // max(height, tuning.LEAST_BAND_ROWS), 1))
        height = round_up(min(max(height, 1), ceil_div(self.rows, self._caching.threads)), step)
        return Phases(self.stages, self.rows, period, height, step)


def _sources_among(stages: Sequence[Stage], kept: Collection[Expr]) -> Iterator[tuple[Expr, _Source]]:
    """Of some phases, the arrays that are far larger than their factors, as the scores of a long text are."""
    rows = _rows_of_first(stages[0])
    for i, stage in enumerate(stages if rows else ()):
        for expr in stage.stores:
            is_wide = expr.size >= rows * tuning.RECOMPUTED_COLUMNS and not _sums_rows(stage)
            if is_wide and expr not in kept and _is_cheap(leading := _leading_to(stages[: i + 1])):
                yield expr, _Source(rows, leading)


def _sums_rows(stage: Stage) -> bool:
    return bool(stage.banding and stage.banding.sums_rows)


def _leading_to(stages: Sequence[Stage]) -> list[Stage]:
    """The last stage, and those of the others that it needs."""
    found = [stages[-1]]
    for stage in reversed(stages[:-1]):
        if any(view.expr in stage.stores for later in found for view in later.reads):
            found.append(stage)
    return found[::-1]


def _is_cheap(stages: Sequence[Stage]) -> bool:
    """Whether they have products, and only shallow ones."""
    depths = [stage.kernel.summary.work // (2 * stage.size) for stage in stages if stage.kernel]
    return bool(depths) and max(depths) <= tuning.RECOMPUTED_DEPTH


def _gather(run: _Run, pending: deque[Stage], sources: dict[Expr, _Source], kept: Collection[Expr]) -> list[Stage]:
    """Move stages into the run. Of those in between, it returns the ones that can go before it. The rest wait."""
    passed: list[Stage] = []
    between = 0
    while pending and len(passed) - between < tuning.PHASE_LOOKAHEAD:
        stage = pending.popleft()
        _, waiting = _parted(passed, run.stages)
        if not _reads_from(stage, waiting) and run.admit(stage):
            between = len(passed)
        else:
            passed.append(stage)
            sources.update(_sources_among([stage], kept))
    early, waiting = _parted(passed[:between], run.stages)
    pending.extendleft(reversed(waiting + passed[between:]))
    return early


def _reads_from(stage: Stage, others: Sequence[Stage]) -> bool:
    read = {view.expr for view in stage.reads}
    return any(expr in read for other in others for expr in other.stores)


def _parted(stages: Sequence[Stage], run: Sequence[Stage]) -> tuple[list[Stage], list[Stage]]:
    """Those that need nothing of the run, and the others."""
    free: list[Stage] = []
    waiting: list[Stage] = []
    for stage in stages:
        (waiting if _reads_from(stage, [*run, *waiting]) else free).append(stage)
    return free, waiting


def with_only_live_stores(stages: Sequence[Stage], kept: Collection[Expr]) -> list[Stage]:
    """A stage with phases stores only what is `kept`, or is read by a later stage that does not compute it again.

    A product is left out if all its readers compute it again.
    """
    live: set[Expr] = set()
    result = []
    for stage in reversed(stages):
        read = {view.expr for view in stage.reads}
        written = [expr for loop in stage.loops for expr in loop.stores]
        needed = [expr for expr in written if expr in kept or expr in live]
        if stage.banding and not needed:
            continue
        if stage.phases:
            stage = replace(stage, stores=needed)
        live |= read
        live.difference_update(written)
        result.append(stage)
    return result[::-1]


def join_phases(stages: Sequence[Stage], kept: Collection[Expr], caching: Caching) -> list[Stage]:
    """The arrays that are `kept` must exist as a whole."""
    pending = deque(stages)
    sources: dict[Expr, _Source] = {}
    result = []
    while pending:
        first = pending.popleft()
        run = _Run(_rows_of_first(first), caching, sources)
        if run.rows < 2 or not run.admit(first):
            result.append(first)
            continue
        result += _gather(run, pending, sources, kept)
        sources.update(_sources_among(run.stages, kept))
        if sum(stage.size > run.rows for stage in run.stages) < 2:
            result += run.stages
            continue
        result.append(Stage.of_phases(run.phases()))
    return with_only_live_stores(result, kept)
