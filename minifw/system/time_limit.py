"""A limit on the time of loops, for work that must end whatever a model holds, such as loading it."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from minifw.refusals import require

MAX_LOOP_SECONDS = 5.0
"""Of processor time, from the start of the first loop. So a busy machine refuses no more than an idle one."""

T = TypeVar("T")

_current = ContextVar["TimeLimit | None"]("time_limit", default=None)


class TimeLimit:
    def __init__(self, occasion: str) -> None:
        self._rule = f"{occasion}, loops must end within {MAX_LOOP_SECONDS:g} s"
        self._end: float | None = None
        self.is_exceeded = False

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """In a context of its own, so that no Ctrl-C can leave the limit in force."""
        context = copy_context()
        context.run(_current.set, self)
        return context.run(work, *arguments)

    def watch(self, rounds: Iterable[T]) -> Iterator[T]:
        self._end = end = self._end or time.thread_time() + MAX_LOOP_SECONDS
        for done, each in enumerate(rounds):
            self.is_exceeded = time.thread_time() > end
            require(not self.is_exceeded, f"{self._rule}; this one goes on after {done} rounds")
            yield each


def in_time(rounds: Iterable[T]) -> Iterable[T]:
    """The rounds of a loop. Under a `TimeLimit`, one that would start too late is refused."""
    return limit.watch(rounds) if (limit := _current.get()) else rounds
