"""Locks that are held across `fork`, so that a child finds them free and what they guard whole."""

import os
import threading


def fork_safe_lock() -> threading.RLock:
    """For the life of the process. A thread that holds one of these must not wait for another."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


planning = fork_safe_lock()
"""Held while plans, kernels and worker threads are made, which covers LLVM and the imports that they put off."""
