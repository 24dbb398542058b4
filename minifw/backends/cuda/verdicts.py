"""Checks of data that a GPU makes as it runs. The host hears of them later, so that it need not wait."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minifw.backends.cuda.gpu import Gpu


class _Verdict(NamedTuple):
    arrived: Any
    flags: Any
    refuse: Callable[[int], None]


pending: deque[_Verdict] = deque()
_lock = threading.Lock()


def expect(gpu: Gpu, memory: Any, count: int, spacing: int, refuse: Callable[[int], None]) -> None:
    """Send for float32 flags that lie `spacing` bytes apart. `refuse` will get the number of the first that is set."""
    pinned = gpu.cuda.alloc_pinned_memory(count * spacing)
    memory.copy_to_host_async(pinned.ptr, count * spacing)
    flags = np.frombuffer(pinned, np.float32, count * spacing // 4)[:: spacing // 4]
    pending.append(_Verdict(gpu.cuda.Stream.null.record(), flags, refuse))


def hear(wait: bool = False) -> None:
    """Raise the first refusal that has arrived. Those behind it are dropped, so that one fault gives one error."""
    with _lock:
        while pending:
            if wait:
                pending[0].arrived.synchronize()
            elif not pending[0].arrived.done:
                return
            if (verdict := pending.popleft()).flags.any():
                break
        else:
            return
        while pending:
            pending.popleft().arrived.synchronize()  # its memory must outlive the copy
    verdict.refuse(int(verdict.flags.argmax()))
