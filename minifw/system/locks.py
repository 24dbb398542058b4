"""Locks that are held across `fork`, so that a child finds them free and what they guard whole."""

import os
import threading


def fork_safe_lock() -> threading.RLock:
    """A lock that lasts as long as the process. A fork takes the newest of these first, and so must any thread."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


compiling = fork_safe_lock()
"""Held while LLVM is in use. It is the innermost lock, because a GPU compiles a kernel while it holds its own."""

planning = fork_safe_lock()
"""Held while plans and worker threads are made, so that a fork cannot interrupt their lazy imports either."""
