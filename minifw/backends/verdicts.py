"""Checks of data that a device makes while the host goes on. The host hears of them later, so it need not wait."""

import threading
from collections.abc import Callable
from itertools import takewhile
from typing import Any, Protocol

from numpy.typing import NDArray

from minifw import tuning
from minifw.backends.values import next_serial


class Arrival(Protocol):
    """The moment at which a device has written something to the host's memory."""

    @property
    def done(self) -> bool: ...

    def synchronize(self) -> None: ...


class Verdict:
    """On one run, which has a flag for each check. `refuse` gets the number of the first that is set."""

    def __init__(self, flags: NDArray[Any], arrived: Arrival, refuse: Callable[[int], None]) -> None:
        self._flags = flags
        self.arrived = arrived
        self.thread = threading.current_thread()
        self._refuse: Callable[[int], None] | None = refuse
        self.serial = next_serial()
        self.take_back: Callable[[], None] | None = None
        with _lock:
            queue = pending.setdefault(self.thread, [])
            queue.append(self)
            overdue = queue[: -tuning.GPU_MAX_PENDING]
        for verdict in overdue:
            verdict.wait()

    def wait(self) -> None:
        if not self.arrived.done:
            self.arrived.synchronize()

    @property
    def refused(self) -> bool:
        """Once it has arrived."""
        return bool(self._flags.any())

    def enforce(self) -> None:
        """Wait for the flags, and raise the run's error if it has one."""
        if refuse := self._refuse:
            self.wait()
            if self.refused:
                refuse(int(self._flags.argmax()))
            self._refuse = None  # it holds inputs of the run

    def hear(self) -> None:
        """Unless it is known to be clean, wait for all that its thread has not heard yet."""
        if self._refuse:
            hear(True, self.thread)


pending: dict[threading.Thread, list[Verdict]] = {}
"""By the thread that asked for the runs, so that one thread's bad data is not another's error."""
_lock = threading.Lock()


def _take(thread: threading.Thread, wait: bool) -> list[Verdict]:
    """A verdict stays pending until it has arrived, because its memory must outlive the copy."""
    for verdict in list(pending.get(thread, ())) if wait else ():
        verdict.arrived.synchronize()
    with _lock:
        queue = pending.pop(thread, [])
        arrived = list(takewhile(lambda verdict: verdict.arrived.done, queue))
        if rest := queue[len(arrived) :]:
            pending[thread] = rest
    return arrived


def if_refused(since: int, take_back: Callable[[], None]) -> None:
    """Have the run that this thread began at the serial `since` taken back, should one of its checks fail."""
    for verdict in pending.get(threading.current_thread(), ()):
        if verdict.serial > since:
            verdict.take_back = take_back


def hear(wait: bool = False, thread: threading.Thread | None = None) -> None:
    """Raise the first refusal that has arrived, so that one fault gives one error. Every refused run is taken back."""
    if (thread := thread or threading.current_thread()) not in pending:
        return
    heard = _take(thread, wait)
    if any(verdict.refused for verdict in heard):
        heard += _take(thread, wait=True)
    for verdict in reversed(heard):
        take_back = verdict.take_back
        verdict.take_back = None
        if take_back and verdict.refused:
            take_back()
    for verdict in heard:
        verdict.enforce()
