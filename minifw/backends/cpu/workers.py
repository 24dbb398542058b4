"""Native code by which all callers share the pool's workers.

A caller takes a board by writing how many threads it wants. From those numbers each thread works out the same *seats*:
which workers help which caller. Callers count among the threads, so no more are busy than the pool has.

A worker stays in one native call, and sleeps there on one of Python's own locks, which need no GIL. The caller wakes a
few workers, and each of those wakes a few more.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from minifw import tuning
from minifw.backends.cpu.sharing import (
    APART,
    Company,
    help_at,
    run_rows,
    spin,
    words_at,
)
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, as_long_as, loop, when
from minifw.codegen.kernel import kernel
from minifw.codegen.memory import Pointer, on_stack
from minifw.codegen.values import Int, Register, at_least, at_most, equal, where
from minifw.system.threads import MAX_THREADS
from minifw.tensor_types import INT64

MAX_BOARDS = 64
"""Callers beyond so many run alone."""

THREADS, BOARDS, FIRST_BOARD, BOARD_BYTES, GIVE_WAY, ACQUIRE, RELEASE, _STOP = range(8)
_SIGNATURE = APART  # of the callers at hand, or 0 if there are none
_USED_BOARDS = 2 * APART  # the most so far
_WANTED = _USED_BOARDS + 1  # for each board, or 0 if it is free
ALARMS = _WANTED + MAX_BOARDS + APART
LOCK, _IS_RUNG = range(2)
"""The words of a worker's alarm. Its lock is held unless it is rung."""


def _board(state: Pointer, number: Int) -> Register:
    return (state + FIRST_BOARD).load() + number * (state + BOARD_BYTES).load()


def _alarm(state: Pointer, worker: Int) -> Pointer:
    return state + ALARMS + worker * APART


def _ring(state: Pointer, worker: Int) -> None:
    """It stays rung while the worker is awake, so ringing again costs one load."""
    alarm = _alarm(state, worker)
    with when(equal((alarm + _IS_RUNG).atomic_load(), 0)), when((alarm + _IS_RUNG).atomic_replace(0, 1)):
        builder().do(f"call void {words_at((state + RELEASE).load()).ref}(ptr {words_at((alarm + LOCK).load()).ref})")


def _sleep(state: Pointer, worker: Int) -> None:
    alarm = _alarm(state, worker)
    lock = words_at((alarm + LOCK).load())
    builder().assign(f"call i32 {words_at((state + ACQUIRE).load()).ref}(ptr {lock.ref}, i32 1)")
    (alarm + _IS_RUNG).atomic_replace(1, 0)


def _wake_next(state: Pointer, thread: Int, seated: Int) -> None:
    """A thread's children in a tree over the workers that have seats. Every caller is its root, thread 0."""
    first = thread * tuning.WOKEN_WORKERS + 1
    for worker in loop(at_most(first + tuning.WOKEN_WORKERS, seated + 1), first):
        _ring(state, worker)


def _mark(board: Int, wanted: Int) -> Any:
    """A caller's term in the signature. Should two sets of callers have one sum, that only costs time."""
    return wanted * (board * board * (MAX_THREADS + 1) + 1)


class _Seats(NamedTuple):
    signature: Register
    """Of the callers for which they were dealt."""
    callers: Register
    workers: Register
    """Those from 1 up to this have seats."""


def _deal_seats(state: Pointer, note: Callable[[Int, Register, Register], None]) -> _Seats:
    """All callers get equally many threads, but none more than it wants.

    `note` is told of each board, the workers before its own, and the number of its own.
    """
    threads = (state + THREADS).load()
    boards = (state + _USED_BOARDS).atomic_load()
    wishes = on_stack(INT64, MAX_BOARDS)  # as they were, for callers come and go meanwhile
    signature = Variable(0)
    for board in loop(boards):
        (wishes + board).store(wanted := (state + _WANTED + board).atomic_load())
        signature.value += _mark(board, wanted)

    def seated_at(level: Int) -> Register:
        total = Variable(0)
        for board in loop(boards):
            total.value += at_most((wishes + board).load(), level)
        return total.value

    def has_room() -> Register:
        more = seated_at(level.value + 1)
        return (more > seated_at(level.value)) & (more <= threads)

    callers = seated_at(1)
    level = Variable(at_least(threads // at_least(callers, 1), 1))
    with as_long_as(has_room):
        level.value += 1
    spare = Variable(threads - seated_at(level.value))
    workers = Variable(0)
    for board in loop(boards):
        wanted = (wishes + board).load()
        extra = where((wanted > level.value) & (spare.value > 0), 1, 0)
        spare.value -= extra
        own = at_least(at_most(wanted, level.value) + extra - 1, 0)
        note(board, workers.value, own)
        workers.value += own
    return _Seats(signature.value, callers, workers.value)


def _take_board(state: Pointer, wanted: Int) -> Register:
    """The number of the first that was free. If none was, it is the number of boards."""
    number = Variable(0)

    def was_taken() -> Register:
        taken = Variable(0)
        with when(number.value < (state + BOARDS).load()):
            with when(equal((state + _USED_BOARDS).atomic_load(), number.value)):
                (state + _USED_BOARDS).atomic_replace(number.value, number.value + 1)
            taken.value = where((state + _WANTED + number.value).atomic_replace(0, wanted), 0, 1)
        return taken.value > 0

    with as_long_as(was_taken):
        number.value += 1
    return number.value


@kernel
def lead(*, rows: Int, bases: Int, address: Int, wanted: Int) -> None:
    state = words_at(address)
    number = _take_board(state, wanted)
    has_board = number < (state + BOARDS).load()
    signature = Variable(-1)
    helpers = Variable(0)
    seated = Variable(0)

    def note(board: Int, _: Register, own: Register) -> None:
        helpers.value = where(equal(board, number), own, helpers.value)

    def threads() -> Register:
        with when(~equal((state + _SIGNATURE).atomic_load(), signature.value)):
            seats = _deal_seats(state, note)
            signature.value = seats.signature
            seated.value = seats.workers
        _wake_next(state, 0, seated.value)
        return helpers.value + 1

    with when(has_board):
        (state + _SIGNATURE).atomic_add(_mark(number, wanted))
    run_rows(rows, bases, Company(_board(state, number), threads, (state + GIVE_WAY).load()))
    with when(has_board):
        (state + _SIGNATURE).atomic_add(0 - _mark(number, wanted))
        (state + _WANTED + number).atomic_store(0)


@kernel
def serve(*, address: Int, worker: Int) -> None:
    """It keeps its seat while there is no caller, since the last ones are likely to come back. After a while of that,
    or without a seat, it sleeps: at once, if a caller needs its core."""
    state = words_at(address)
    board = Variable(0)
    seat = Variable(0)

    def note(number: Int, before: Register, own: Register) -> None:
        with when((worker > before) & (worker <= before + own)):
            board.value = _board(state, number)
            seat.value = worker - before

    def is_needed() -> Register:
        return equal((state + _STOP).atomic_load(), 0)

    with as_long_as(is_needed):
        seat.value = 0
        seats = _deal_seats(state, note)
        patience = where(worker + seats.callers > (state + THREADS).load(), 0, tuning.IDLE_SPINS)
        idle = Variable(0)
        spins = Variable(0)
        last_ticket = Variable(0)

        def holds() -> Register:
            signature = (state + _SIGNATURE).atomic_load()
            idle.value = where((signature > 0) & (seat.value > 0), 0, idle.value + 1)
            return is_needed() & (equal(signature, seats.signature) | equal(signature, 0))

        with as_long_as(lambda: holds() & (idle.value <= patience)):
            with when(equal(idle.value, 0)):  # it has a seat, and its caller is there
                _wake_next(state, worker, seats.workers)
                help_at(board.value, seat.value, worker, last_ticket)
            spin((state + GIVE_WAY).load(), spins)
        with when(idle.value > patience):
            with when((_alarm(state, worker) + _IS_RUNG).atomic_load() > 0):  # while it was awake
                _sleep(state, worker)
            with when(holds() & (idle.value > 0)):
                _sleep(state, worker)


@kernel
def dismiss(*, address: Int) -> None:
    state = words_at(address)
    (state + _STOP).atomic_store(1)
    for worker in loop((state + THREADS).load(), 1):
        (_alarm(state, worker) + _IS_RUNG).atomic_add(0)  # which orders this with the end of its last sleep
        _ring(state, worker)
