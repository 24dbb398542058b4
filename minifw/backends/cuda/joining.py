"""Small stages, many to a launch: those that only prepare inputs run first, and those that only finish results last.

That covers the filters that change their layout, and a net's updates. Each would take longer to start than to run.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf
from typing import Any

from minifw import tuning
from minifw.backends.cuda.threads import WARP
from minifw.codegen import ptx
from minifw.codegen.control import when
from minifw.codegen.kernel import Buffer, Code, Launch, kernel, task_index
from minifw.codegen.values import within
from minifw.compiler.ir.expressions import Transpose
from minifw.compiler.ir.stage import Stage
from minifw.compiler.rounding import round_up

Wave = list[Stage]
"""Stages that may run at the same time."""


def _is_small(stage: Stage) -> bool:
    is_one_launch = (stage.head is None and not stage.sink.reduces) or isinstance(stage.head, Transpose)
    return is_one_launch and stage.size <= tuning.GPU_ENOUGH_THREADS * tuning.GPU_VECTOR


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


def in_waves(stages: Sequence[Stage]) -> list[Wave]:
    last, rest = _peel(reversed(stages), waits_for=_written, holds_up=_used)
    first, middle = _peel(reversed(rest), waits_for=_used, holds_up=_written)
    return [*first, *([stage] for stage in middle), *(wave[::-1] for wave in reversed(last))]


@kernel
def _together(parts: tuple[tuple[Code, int], ...], *, leaves: Sequence[Sequence[Any]]) -> None:
    first = 0
    for (code, tasks), own in zip(parts, leaves, strict=True):
        with when(within(task := task_index() - first, tasks)):
            Launch(*code, list(own)).inline(task)
        first += round_up(tasks, WARP)


def _as_one(launches: Sequence[Launch]) -> Launch:
    """Each has whole warps to itself."""
    parts = tuple((each.code, each.tasks) for each in launches)
    launch = _together(parts, leaves=[each.leaves for each in launches])
    return launch.over(sum(round_up(each.tasks, WARP) for each in launches))


def joined(launches: Iterable[Launch]) -> Iterator[Launch]:
    """Those of one wave, in as few launches as their arguments allow."""
    group: list[Launch] = []
    for launch in launches:
        arguments = sum(len(each.leaves) for each in (*group, launch))
        if group and (arguments > ptx.MAX_PARAMETERS or len(group) == tuning.GPU_JOINED_LAUNCHES):
            yield _as_one(group)
            group = []
        group.append(launch)
    yield _as_one(group)
