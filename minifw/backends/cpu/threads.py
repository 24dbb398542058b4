"""The threads on which a caller runs a table: its own alone, the pool's, or another library's."""

import atexit
import ctypes
import os
from contextvars import ContextVar
from functools import cache
from typing import Protocol

from minifw.backends.cpu.memory import bytes_address
from minifw.backends.cpu.pool import FromPool, Pool, native
from minifw.backends.cpu.sharing import (
    APART,
    Company,
    TableRows,
    board_words,
    function_address,
    give_way_address,
    help_at,
    run_rows,
    spin,
    words_at,
    zeroed_words,
)
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, as_long_as, cases
from minifw.codegen.kernel import kernel, task_index
from minifw.codegen.values import Int, Register, equal
from minifw.system.locks import planning
from minifw.system.threads import own_threads, process, process_threads, thread_count
from minifw.tensor_types import INT32, INT64


class Threads(Protocol):
    threads: int
    """For so many the caller gives scratch memory."""

    def run(self, rows: TableRows, bases: bytes) -> None: ...


@kernel
def _run_alone(*, rows: Int, bases: Int) -> None:
    run_rows(rows, bases)


class _Alone:
    threads = 1

    def __init__(self) -> None:
        self._run = native(_run_alone(rows=0, bases=0))

    def run(self, rows: TableRows, bases: bytes) -> None:
        self._run(None, rows.where, bases)


alone = cache(_Alone)

_ROWS, _BASES, _THREADS, _GIVE_WAY, _THREAD_NUMBER, _HAS_ENDED = range(6)
"""The words of a team. Its board follows."""


@kernel
def _take_part() -> None:
    """What each thread of an OpenMP team calls. OpenMP's one argument, the state, comes in the place of the task."""
    state = words_at(task_index())
    board = task_index() + APART * INT64.itemsize
    give_way = (state + _GIVE_WAY).load()
    own = Register(builder().assign(f"call i32 {words_at((state + _THREAD_NUMBER).load()).ref}()"), INT32).astype(INT64)
    for is_caller in cases(equal(own, 0)):
        if is_caller:
            run_rows((state + _ROWS).load(), (state + _BASES).load(), Company(board, (state + _THREADS).load, give_way))
            (state + _HAS_ENDED).atomic_store(1)
        else:
            last_ticket = Variable(0)
            spins = Variable(0)
            with as_long_as(lambda: equal((state + _HAS_ENDED).atomic_load(), 0)):
                help_at(board, own, own, last_ticket)
                spin(give_way, spins)


class Team:
    """Another library's OpenMP threads, for one calling thread. After its work they spin on the cores."""

    def __init__(self, threads: int, openmp: ctypes.CDLL) -> None:
        self.threads = threads
        self._start = openmp.GOMP_parallel
        self._member = native(_take_part())
        self._state = state = zeroed_words(APART + board_words(threads))
        self._address = ctypes.c_void_p(state.ctypes.data)
        state[_THREADS] = threads
        state[_GIVE_WAY] = give_way_address()
        state[_THREAD_NUMBER] = function_address(openmp.omp_get_thread_num)

    def run(self, rows: TableRows, bases: bytes) -> None:
        state = self._state
        state[_HAS_ENDED] = 0
        state[_ROWS] = bytes_address(rows.where)
        state[_BASES] = bytes_address(bases)
        self._start(self._member, self._address, self.threads, 0)


team = ContextVar[Team | None]("team", default=None)
"""While one is set, it takes the place of the pool."""


class _Current:
    pool: Pool | None = None
    process_threads = 0
    """When the pool was made."""
    is_exiting = False


_known: dict[tuple[int, int], Threads] = {}
"""By the caller's own number of threads, and the process's."""


def _forget_workers() -> None:
    _known.clear()
    _Current.pool = None


def _stop_workers() -> None:
    with planning:
        old = _Current.pool
        _forget_workers()
        if old:
            old.close()


def _pool_for(count: int) -> Pool:
    """It has as many threads as the process's number, or as a caller's own if that is more."""
    pool = _Current.pool
    if not pool or pool.threads < count or _Current.process_threads != process_threads():
        _stop_workers()
        _Current.process_threads = process_threads()
        pool = _Current.pool = Pool(max(count, process_threads()))
        if not _Current.is_exiting:
            try:
                pool.start()
            except BaseException:  # after Ctrl-C, the next call starts all the workers anew
                _stop_workers()
                raise
    return pool


def for_caller() -> Threads:
    if threads := team.get() or _known.get((own_threads.get(), process.usable)):
        return threads
    with planning:
        count = thread_count()
        threads = alone() if count == 1 else FromPool(_pool_for(count), count)
        _known[own_threads.get(), process_threads()] = threads
    return threads


@atexit.register
def _stop_for_good() -> None:
    """Workers that are still in native code as the interpreter exits would crash it."""
    _Current.is_exiting = True
    _stop_workers()


if hasattr(os, "register_at_fork"):  # Python warns of a fork beside threads. The next run starts new ones
    os.register_at_fork(before=_stop_workers, after_in_child=_forget_workers)
