"""Keeping the threads of NumPy's BLAS asleep.

After a product they spin for tens of milliseconds, on the cores that the compiled kernels need next.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

from minifw.system.locks import limiting

_limit = ExitStack()
_callers = 0


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def on_one_thread() -> Iterator[None]:
    """The setting is the process's, so the first caller makes it and the last one takes it back."""
    global _callers
    with limiting:
        if not _callers:
            _limit.enter_context(_libraries().limit(limits=1))
        _callers += 1
    try:
        yield
    finally:
        with limiting:
            _callers -= 1
            if not _callers:
                _limit.close()
