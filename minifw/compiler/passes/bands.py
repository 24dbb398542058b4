"""A depthwise layer and the 1x1 layers around it run depth-first, on a band of lines that stays in the cache."""

from collections import Counter
from collections.abc import Collection, Sequence

from minifw import tuning
from minifw.compiler.ir.expressions import Expr, Reduce
from minifw.compiler.ir.stage import Phases, Stage
from minifw.compiler.passes.caching import Caching
from minifw.compiler.rounding import ceil_div


def _reduces(stage: Stage) -> bool:
    return any(isinstance(expr, Reduce) for expr in stage.stores)


def _is_pointwise(stage: Stage, lines: int) -> bool:
    """Whether it can run on any of so many lines of pixels."""
    banding = stage.banding
    if not banding or banding.period or _reduces(stage):
        return False
    return banding.rows % lines == 0 and banding.rows // lines >= banding.step


def _feeds(stage: Stage, reader: Stage, private: Collection[Expr]) -> bool:
    """Whether all that a stage stores is the other's images, which nothing else needs."""
    return reader.head is not None and stage.stores == [reader.head.args[0].expr] and stage.stores[0] in private


def _around(
    before: Sequence[Stage], stage: Stage, after: Sequence[Stage], private: Collection[Expr], caching: Caching
) -> Phases | None:
    """The phases that a stage which slides a window has with its neighbours, if any."""
    banding = stage.banding
    if not banding or not (reach := banding.reach):
        return None
    images = banding.rows // reach.outputs
    if _reduces(stage) and images > 1:
        return None
    least = tuning.BANDED_CACHES * caching.cache_bytes
    # Each thread starts by computing the lines that it shares with its neighbour.
    repeats_little = reach.overlap * (caching.threads - 1) <= tuning.REPEATED_LINE_SHARE * images * reach.inputs
    leading = [x for x in before if repeats_little and _is_pointwise(x, images * reach.inputs)]
    leading = [x for x in leading if _feeds(x, stage, private) and x.stores[0].nbytes >= least]
    following = [x for x in after if _is_pointwise(x, banding.rows)]
    following = [x for x in following if _feeds(stage, x, private) and stage.stores[0].nbytes >= least]
    if not leading and not following:
        return None
    stages = [*leading, stage, *following]
    line_bytes = sum(x.stores[0].nbytes for x in stages[:-1]) // banding.rows
    room = tuning.BAND_CACHE_SHARE * caching.cache_bytes
    period = banding.period if _reduces(stage) else reach.outputs
    share = min(period, ceil_div(banding.rows, caching.threads))
    height = ceil_div(share, ceil_div(share, max(int(room // line_bytes), 1)))
    return Phases(stages, banding.rows, period, height, reach=reach if leading else None)


def join_bands(stages: Sequence[Stage], kept: Collection[Expr], caching: Caching) -> list[Stage]:
    """The arrays that are `kept` must exist as a whole."""
    readings = Counter(view.expr for stage in stages for view in stage.reads)
    private = {expr for expr, count in readings.items() if count == 1 and expr not in kept}
    result: list[Stage] = []
    for i, stage in enumerate(stages):
        if result and stage in result[-1].loops:
            continue
        phases = _around(result[-1:], stage, stages[i + 1 : i + 2], private, caching)
        if phases and phases.reach:
            result.pop()
        result.append(Stage.of_phases(phases) if phases else stage)
    return result
