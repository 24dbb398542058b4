"""The workers, which all callers share.

A caller takes a board by writing how many threads it wants. From those numbers each thread works out the same *seats*:
which workers help which caller. Callers count among the threads, so no more are busy than the pool has.

A worker stays in one native call, and sleeps there on one of Python's own locks, which need no GIL. The caller wakes a
few workers, and each of those wakes a few more.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from minifw import tuning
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
from minifw.codegen import target
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, as_long_as, cases, loop, when
from minifw.codegen.kernel import Launch, kernel
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, Register, at_least, at_most, equal, where
from minifw.tensor_types import INT64

MAX_BOARDS = 64
"""Callers beyond so many run alone."""

_THREADS, _BOARDS, _FIRST_BOARD, _BOARD_BYTES, _GIVE_WAY, _ACQUIRE, _RELEASE, _STOP = range(8)
_CHANGES = APART  # counts the callers' comings and goings
_USED_BOARDS = 2 * APART  # the most so far
_WANTED = _USED_BOARDS + 1  # for each board, or 0 if it is free
_ALARMS = _WANTED + MAX_BOARDS + APART
_LOCK, _IS_RUNG = range(2)
"""The words of a worker's alarm. Its lock is held unless it is rung."""


def _board(state: Pointer, number: Int) -> Register:
    return (state + _FIRST_BOARD).load() + number * (state + _BOARD_BYTES).load()


def _alarm(state: Pointer, worker: Int) -> Pointer:
    return state + _ALARMS + worker * APART


def _ring(state: Pointer, worker: Int) -> None:
    """It stays rung while the worker is awake, so ringing again costs one load."""
    alarm = _alarm(state, worker)
    with when(equal((alarm + _IS_RUNG).atomic_load(), 0)), when((alarm + _IS_RUNG).atomic_replace(0, 1)):
        builder().do(f"call void {words_at((state + _RELEASE).load()).ref}(ptr {words_at((alarm + _LOCK).load()).ref})")


def _sleep(state: Pointer, worker: Int) -> None:
    alarm = _alarm(state, worker)
    lock = words_at((alarm + _LOCK).load())
    builder().assign(f"call i32 {words_at((state + _ACQUIRE).load()).ref}(ptr {lock.ref}, i32 1)")
    (alarm + _IS_RUNG).atomic_replace(1, 0)


def _wake_next(state: Pointer, thread: Int, seated: Int) -> None:
    """A thread's children in a tree over the workers that have seats. Every caller is its root, thread 0."""
    first = thread * tuning.WOKEN_WORKERS + 1
    for worker in loop(at_most(first + tuning.WOKEN_WORKERS, seated + 1), first):
        _ring(state, worker)


class _Seats(NamedTuple):
    callers: Register
    workers: Register
    """Those from 1 up to this have seats."""


def _sum_over_boards(state: Pointer, term: Callable[[Register], Int]) -> Register:
    total = Variable(0)
    for board in loop((state + _USED_BOARDS).atomic_load()):
        total.value += term((state + _WANTED + board).atomic_load())
    return total.value


def _deal_seats(state: Pointer, note: Callable[[Int, Register, Register], None]) -> _Seats:
    """All callers get equally many threads, but none more than it wants.

    `note` is told of each board, the workers before its own, and the number of its own. Callers may come and go
    meanwhile. The seats are then uneven until the next deal, which costs only time.
    """
    threads = (state + _THREADS).load()
    callers = _sum_over_boards(state, lambda wanted: at_most(wanted, 1))
    level = Variable(at_least(threads // at_least(callers, 1), 1))

    def seated_at(level: Register) -> Register:
        return _sum_over_boards(state, lambda wanted: at_most(wanted, level))

    used = Variable(seated_at(level.value))
    more = Variable(0)

    def has_room() -> Register:
        more.value = seated_at(level.value + 1)
        return (more.value > used.value) & (more.value <= threads)

    with when(used.value < threads), as_long_as(has_room):
        level.value += 1
        used.value = more.value
    workers = Variable(0)
    for board in loop((state + _USED_BOARDS).atomic_load()):
        wanted = (state + _WANTED + board).atomic_load()
        extra = where((wanted > level.value) & (used.value < threads), 1, 0)
        used.value += extra
        own = at_least(at_most(wanted, level.value) + extra - 1, 0)
        note(board, workers.value, own)
        workers.value += own
    return _Seats(callers, at_most(workers.value, threads - 1))


@kernel
def _lead(*, rows: Int, bases: Int, address: Int, wanted: Int) -> None:
    state = words_at(address)
    boards = (state + _BOARDS).load()
    number = Variable(0)

    def is_taken() -> Register:
        taken = Variable(0)
        with when(number.value < boards):
            with when(equal((state + _USED_BOARDS).atomic_load(), number.value)):
                (state + _USED_BOARDS).atomic_replace(number.value, number.value + 1)
            taken.value = where((state + _WANTED + number.value).atomic_replace(0, wanted), 0, 1)
        return taken.value > 0

    with as_long_as(is_taken):
        number.value += 1
    has_board = number.value < boards
    dealt_at = Variable(-1)
    helpers = Variable(0)
    seated = Variable(0)

    def note(board: Int, _: Register, own: Register) -> None:
        helpers.value = where(equal(board, number.value), own, helpers.value)

    def threads() -> Register:
        changes = (state + _CHANGES).atomic_load()
        with when(changes > dealt_at.value):
            dealt_at.value = changes
            seated.value = _deal_seats(state, note).workers
        _wake_next(state, 0, seated.value)
        return helpers.value + 1

    with when(has_board):
        (state + _CHANGES).atomic_add(1)
    run_rows(rows, bases, Company(_board(state, number.value), threads, (state + _GIVE_WAY).load()))
    with when(has_board):
        (state + _WANTED + number.value).atomic_store(0)
        (state + _CHANGES).atomic_add(1)


@kernel
def _serve(*, address: Int, worker: Int) -> None:
    """Without a seat it spins for a while, unless a caller needs its core, and then sleeps."""
    state = words_at(address)
    give_way = (state + _GIVE_WAY).load()
    idle = Variable(0)
    board = Variable(0)
    seat = Variable(0)

    def note(number: Int, before: Register, own: Register) -> None:
        with when((worker > before) & (worker <= before + own)):
            board.value = _board(state, number)
            seat.value = worker - before

    changes = Variable(0)

    def goes_on() -> Register:
        changes.value = (state + _CHANGES).atomic_load()
        return equal((state + _STOP).atomic_load(), 0)

    def is_unchanged() -> Register:
        return equal((state + _CHANGES).atomic_load(), changes.value)

    with as_long_as(goes_on):
        seat.value = 0
        seats = _deal_seats(state, note)
        for has_seat in cases(seat.value > 0):
            if has_seat:
                _wake_next(state, worker, seats.workers)
                last_ticket = Variable(0)
                with as_long_as(is_unchanged):
                    help_at(board.value, seat.value, worker, last_ticket)
                    spin(give_way, idle)
                idle.value = 0
                continue
            patience = where(worker + seats.callers > (state + _THREADS).load(), 0, tuning.IDLE_SPINS)
            with as_long_as(lambda: is_unchanged() & (idle.value < patience)):  # noqa: B023
                spin(give_way, idle)
            with when(is_unchanged()):
                _sleep(state, worker)
                idle.value = where(is_unchanged(), idle.value, 0)  # an old ring is no reason to spin again


@kernel
def _dismiss(*, address: Int) -> None:
    state = words_at(address)
    (state + _STOP).atomic_store(1)
    (state + _CHANGES).atomic_add(1)
    for worker in loop((state + _THREADS).load(), 1):
        (_alarm(state, worker) + _IS_RUNG).atomic_add(0)  # which orders this with the end of its last sleep
        _ring(state, worker)


def native(launch: Launch) -> Any:
    """Its function, for words and bytes. It releases the GIL."""
    from minifw.codegen.compiler import address_of

    function = ctypes.CFUNCTYPE(None)(address_of(launch.function(target.named())))
    function.argtypes = None  # type: ignore[assignment]  # checks would double a call's cost
    return function


@cache
def _functions() -> tuple[Any, Any, Any]:
    lead = _lead(rows=0, bases=0, address=0, wanted=0)
    return native(lead), native(_serve(address=0, worker=0)), native(_dismiss(address=0))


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
        boards = min(threads, MAX_BOARDS)
        self._boards = zeroed_words(boards * board_words(threads))
        self._state = state = zeroed_words(_ALARMS + threads * APART)
        self.address = ctypes.c_void_p(state.ctypes.data)
        state[_THREADS] = threads
        state[_BOARDS] = boards
        state[_FIRST_BOARD] = self._boards.ctypes.data
        state[_BOARD_BYTES] = board_words(threads) * INT64.itemsize
        state[_GIVE_WAY] = give_way_address()
        state[_ACQUIRE] = function_address(_acquire)
        state[_RELEASE] = function_address(_release)
        locks = [_held_lock() for _ in range(threads)]
        state[_ALARMS + _LOCK :: APART][:threads] = locks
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
