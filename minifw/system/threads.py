"""How many threads kernels run on."""

import os
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

from minifw.system import cores
from minifw.system.locks import planning

MAX_THREADS = 1024

T = TypeVar("T")

own_threads = ContextVar("own_threads", default=0)
"""While it is set, it takes the place of the process's number."""


@dataclass(slots=True)
class _Numbers:
    """Each is 0 until it is first needed."""

    asked: int = 0
    usable: int = 0


process = _Numbers()


def checked(count: object, name: str) -> int:
    if not isinstance(count, Integral) or not 1 <= int(count) <= MAX_THREADS:
        raise ValueError(f"{name} must be an integer from 1 to {MAX_THREADS}; got {count!r}")
    return int(count)


def usable(count: int) -> int:
    """More threads than processors would only wait for each other."""
    return min(count, cores.available_processors())


def set_num_threads(count: int) -> None:
    """Run kernels on this many threads from now on, or on as many as can run at once. Results do not depend on it."""
    count = checked(count, "the number of threads")
    with planning:
        process.usable = usable(count)
        process.asked = count


def get_num_threads() -> int:
    """What `set_num_threads` chose, or else `MINIFW_THREADS`, or else the cores that this process may use."""
    if not process.asked:
        given = os.environ.get("MINIFW_THREADS") or str(min(cores.available_cores(), MAX_THREADS))
        set_num_threads(checked(int(given) if given.isdecimal() else given, "MINIFW_THREADS"))
    return process.asked


def process_threads() -> int:
    """The usable ones among those."""
    if not process.usable:
        process.usable = usable(get_num_threads())
    return process.usable


def thread_count() -> int:
    """For which the caller's work is cut, and on which it runs."""
    return own_threads.get() or process.usable or process_threads()


def on_own_threads(count: int, run: Callable[..., T], *arguments: Any) -> T:
    """In a context of its own, so that no Ctrl-C can leave a variable set."""
    context = copy_context()
    context.run(own_threads.set, count)
    return context.run(run, *arguments)


def _count_again() -> None:
    process.usable = 0


if hasattr(os, "register_at_fork"):  # a child may choose its cores before it runs
    os.register_at_fork(after_in_child=_count_again)
