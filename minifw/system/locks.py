"""Locks that are held across `fork`, so that a child finds them free and what they guard whole."""

import functools
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

T = TypeVar("T")


class cached_property(functools.cached_property[T]):  # noqa: TID251
    """Python 3.11's holds one lock for all instances, out of order with these. Here racing threads each compute it."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        super().__init__(compute)
        self.lock = nullcontext()


def fork_safe_lock() -> threading.RLock:
    """A lock that lasts as long as the process. A fork takes the newest of these first, and so must any thread."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


limiting = fork_safe_lock()
"""Held while the threads of NumPy's BLAS are set. No other lock is taken meanwhile."""

compiling = fork_safe_lock()
"""Held while LLVM is in use. It comes inside the others, because a GPU compiles a kernel while it holds its own."""

planning = fork_safe_lock()
"""Held while plans and worker threads are made, so that a fork cannot interrupt their lazy imports either."""
