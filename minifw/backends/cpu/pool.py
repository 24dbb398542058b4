"""The pool: its threads, and the memory and locks with which they run the code of `workers.py`."""

import ctypes
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

from minifw.backends.cpu import workers
from minifw.backends.cpu.sharing import (
    APART,
    TableRows,
    board_words,
    function_address,
    give_way_address,
    zeroed_words,
)
from minifw.codegen import target
from minifw.codegen.kernel import Launch
from minifw.tensor_types import INT64


def native(launch: Launch) -> Any:
    """Its function, for words and bytes. It releases the GIL."""
    from minifw.codegen.compiler import address_of

    function = ctypes.CFUNCTYPE(None)(address_of(launch.function(target.named())))
    function.argtypes = None  # type: ignore[assignment]  # checks would double a call's cost
    return function


@cache
def _functions() -> tuple[Any, Any, Any]:
    lead = workers.lead(rows=0, bases=0, address=0, wanted=0)
    return native(lead), native(workers.serve(address=0, worker=0)), native(workers.dismiss(address=0))


def _of_python(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new_lock = _of_python("PyThread_allocate_lock", ctypes.c_void_p)
_free_lock = _of_python("PyThread_free_lock", None, ctypes.c_void_p)
_acquire = _of_python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release = _of_python("PyThread_release_lock", None, ctypes.c_void_p)


def _held_lock() -> int:
    if not (lock := _new_lock()):
        raise MemoryError("there is no room for a worker's lock")
    _acquire(lock, 0)
    return int(lock)


def _free(locks: Iterable[int]) -> None:
    for lock in locks:
        _free_lock(lock)


class Pool:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        _, self._serve, self._dismiss = _functions()
        boards = min(threads, workers.MAX_BOARDS)
        self._boards = zeroed_words(boards * board_words(threads))
        self._state = state = zeroed_words(workers.ALARMS + threads * APART)
        self.address = ctypes.c_void_p(state.ctypes.data)
        state[workers.THREADS] = threads
        state[workers.BOARDS] = boards
        state[workers.FIRST_BOARD] = self._boards.ctypes.data
        state[workers.BOARD_BYTES] = board_words(threads) * INT64.itemsize
        state[workers.GIVE_WAY] = give_way_address()
        state[workers.ACQUIRE] = function_address(_acquire)
        state[workers.RELEASE] = function_address(_release)
        locks = [_held_lock() for _ in range(threads)]
        state[workers.ALARMS + workers.LOCK :: APART][:threads] = locks
        weakref.finalize(self, _free, locks).atexit = False
        self._workers: list[threading.Thread] = []

    def start(self) -> None:
        """If the system refuses a thread, the others take its tasks."""
        with suppress(RuntimeError):
            for i in range(1, self.threads):
                worker = threading.Thread(target=self._work, args=(i,), name=f"minifw-{i}", daemon=True)
                worker.start()
                self._workers.append(worker)

    def _work(self, worker: int) -> None:
        self._serve(None, self.address, ctypes.c_void_p(worker))

    def close(self) -> None:
        """Stop the workers. A run that is under way, or that comes later, finishes without them."""
        self._dismiss(None, self.address)
        for worker in self._workers:
            worker.join()


class FromPool:
    """For callers that each want so many of a pool's threads."""

    def __init__(self, pool: Pool, wanted: int) -> None:
        self.threads = pool.threads
        self._pool = pool  # which keeps the memory at the address
        self._address = pool.address
        self._lead, _, _ = _functions()
        self._wanted = ctypes.c_void_p(wanted)

    def run(self, rows: TableRows, bases: bytes) -> None:
        self._lead(None, rows.where, bases, self._address, self._wanted)
