"""Several stages in one launch, because a small one would take longer to start than to run.

Those that only prepare inputs run first, such as the filters that change their layout. Those that only finish results
run last, such as a net's updates. In between, a reduction takes in the loop over its results, as in batch norm, and
neighbouring loops that need nothing of each other run side by side.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import inf
from typing import Any

from minifw import tuning
from minifw.backends.cuda.loops import takes_whole_results
from minifw.backends.cuda.reductions import followed_by
from minifw.backends.cuda.threads import WARP
from minifw.codegen import ptx
from minifw.codegen.control import when
from minifw.codegen.kernel import Buffer, Callback, Code, Launch, kernel, task_index
from minifw.codegen.values import within
from minifw.compiler.ir.expressions import Transpose
from minifw.compiler.ir.stage import Stage
from minifw.compiler.ir.walks import in_order
from minifw.compiler.rounding import round_up

Wave = list[Stage]
"""Stages that may run at the same time, or a reduction and the loop that finishes it."""


def _is_small(stage: Stage) -> bool:
    is_one_launch = stage.head is None or isinstance(stage.head, Transpose)
    return is_one_launch and stage.size <= tuning.GPU_SMALL_STAGE


def _is_elementwise(stage: Stage) -> bool:
    return stage.head is None and not stage.sink.reduces


def _written(stage: Stage) -> list[Buffer]:
    return stage.buffers_written


def _used(stage: Stage) -> list[Buffer]:
    return stage.buffers_read + stage.buffers_written


def _peel(
    stages: Iterable[Stage], waits_for: Callable[[Stage], list[Buffer]], holds_up: Callable[[Stage], list[Buffer]]
) -> tuple[list[Wave], list[Stage]]:
    """The waves of the small stages that wait only for each other, and the remaining stages."""
    free_from: dict[Buffer, float] = defaultdict(float)
    waves: dict[float, Wave] = defaultdict(list)
    for stage in stages:
        number = max(free_from[buffer] for buffer in waits_for(stage)) if _is_small(stage) else inf
        waves[number].append(stage)
        for buffer in holds_up(stage):
            free_from[buffer] = max(free_from[buffer], number + 1)
    rest = waves.pop(inf, [])
    return [waves[number] for number in sorted(waves)], rest


def _needs(stage: Stage, earlier: Sequence[Stage]) -> bool:
    return any(buffer in _used(stage) for other in earlier for buffer in other.buffers_written)


def _finishes(reduction: Stage, stage: Stage) -> bool:
    """Whether each position of a loop needs, of the stage before it, only the totals at that position."""
    totals = reduction.sink.totals
    if reduction.head or not (totals and _is_elementwise(stage) and _needs(stage, [reduction])):
        return False
    sink = stage.sink
    walks = zip((*sink.operands, *sink.stores), sink.walks, strict=True)
    shared = [(x, dims) for x, dims in walks if x.buffer in reduction.buffers_written]
    is_in_step = all(x in totals and dims == in_order(stage.size) for x, dims in shared)
    return is_in_step and takes_whole_results(reduction.sink, sink)


def _with_neighbours(stages: Iterable[Stage]) -> list[Wave]:
    waves: list[Wave] = []
    for stage in stages:
        last = waves[-1] if waves else []
        goes_beside = bool(last) and all(map(_is_elementwise, (*last, stage))) and not _needs(stage, last)
        if goes_beside or (len(last) == 1 and _finishes(last[0], stage)):
            last.append(stage)
        else:
            waves.append([stage])
    return waves


def in_waves(stages: Sequence[Stage]) -> list[Wave]:
    last, rest = _peel(reversed(stages), waits_for=_written, holds_up=_used)
    first, middle = _peel(reversed(rest), waits_for=_used, holds_up=_written)
    return [*first, *_with_neighbours(middle), *(wave[::-1] for wave in reversed(last))]


@kernel
def _together(parts: tuple[tuple[Code, int], ...], *, leaves: Sequence[Sequence[Any]]) -> None:
    first = 0
    for (code, tasks), own in zip(parts, leaves, strict=True):
        with when(within(task := task_index() - first, tasks)):
            Launch(*code, list(own)).inline(task)
        first += round_up(tasks, WARP)


def _as_one(launches: Sequence[Launch]) -> Launch:
    """Each has whole warps to itself, and a reduction whole blocks."""
    if len(launches) == 1:
        return launches[0]
    parts = tuple((each.code, each.tasks) for each in launches)
    launch = _together(parts, leaves=[each.leaves for each in launches])
    return launch.over(sum(round_up(each.tasks, WARP) for each in launches))


def _side_by_side(launches: Iterable[Launch]) -> Iterator[Launch]:
    """In as few launches as their arguments allow."""
    group: list[Launch] = []
    for launch in launches:
        arguments = sum(len(each.leaves) for each in (*group, launch))
        if group and (arguments > ptx.MAX_PARAMETERS or len(group) == tuning.GPU_JOINED_LAUNCHES):
            yield _as_one(group)
            group = []
        group.append(launch)
    if group:
        yield _as_one(group)


def joined(wave: Wave, launches: Mapping[Stage, Sequence[Any]]) -> Sequence[Launch | Callback]:
    """The launches of a wave, from those of each stage."""
    first, *others = wave
    if not others:
        are_pieces = all(isinstance(each, Launch) and each.is_piece for each in launches[first])
        return list(_side_by_side(launches[first])) if are_pieces else launches[first]
    if _needs(others[0], [first]):
        [reduction], [loop] = (launches[stage] for stage in wave)
        return [followed_by(reduction, loop)]
    reductions = [each for stage in wave if stage.sink.reduces for each in launches[stage]]
    loops = [each for stage in wave if not stage.sink.reduces for each in launches[stage]]
    return [*_side_by_side(reductions), *_side_by_side(loops)]
