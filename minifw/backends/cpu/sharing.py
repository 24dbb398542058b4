"""Native code by which a caller goes through the rows of a table, and shares each wave's tasks with other threads.

The caller announces a wave on its *board*, in one cache line. The wave's tasks are dealt into *shares*, one for each
thread. A thread takes its own share first, so that the same rows stay in the same core's cache from layer to layer, and
then what is left of the others. The caller takes tasks too, so it can finish alone.

No word is written by all threads, and no thread reads all words: shares come in *groups*, each with a count of its
finished tasks, and a mark that tells latecomers that it has none left.

A wave has a *ticket*, which exceeds the last one's by that wave's tasks. A share's counter is the ticket plus the tasks
that are taken, and anything lower means none. So it is never reset, and a thread that comes late finds
its wave used up. Whoever gets a task may read the wave's rows, because the wave cannot end before the task does.
"""

import ctypes
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minifw import tuning
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, as_long_as, cases, loop, when
from minifw.codegen.kernel import kernel
from minifw.codegen.memory import Pointer, pointer_to
from minifw.codegen.values import Int, Register, as_register, at_least, at_most, equal, where
from minifw.tensor_types import INT64

ROW = 5
_FUNCTION, _ARGUMENTS, _FIRST, _STOP, _TOGETHER = range(ROW)
"""The words of a row. They are those of an `Entry`."""

# In the table of bases.
SCRATCH_SLOT = 0
SCRATCH_STRIDE_SLOT = 1

APART = 16
"""Words that different threads write are two cache lines apart, because processors fetch lines in pairs."""

_TICKET, _TASKS, _SHARES, _FIRST_ROW, _BASES = range(5)
_NEXT_TICKET = APART  # which only the caller uses
_HEADER = 2 * APART
_COUNTER, _FINISHED, _USED_UP, _SHARE_WORDS = range(0, 4 * APART, APART)
"""The words of a share. Only a group's first share uses those for the finished tasks and the mark."""


class TableRows(NamedTuple):
    """Consecutive rows of a table, which one native call runs."""

    where: bytes
    """Two words: the address of the first, and of their end."""
    is_parallel: bool


def board_words(threads: int) -> int:
    return _HEADER + threads * _SHARE_WORDS


def zeroed_words(count: int) -> NDArray[np.int64]:
    """Aligned to the words that are `APART`."""
    words = np.zeros(count + APART, np.int64)
    return words[-words.ctypes.data // INT64.itemsize % APART :]


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def give_way_address() -> int:
    """Of the system's function by which a thread offers its core to another."""
    is_windows = os.name == "nt"
    return function_address(ctypes.windll.kernel32.SwitchToThread if is_windows else ctypes.CDLL(None).sched_yield)  # type: ignore[attr-defined]


def words_at(address: Int) -> Pointer:
    return pointer_to(as_register(address), INT64)


def spin(give_way: Int, spins: Variable) -> None:
    """One turn of a wait."""
    b = builder()
    b.do(
        b.call("void", "llvm.x86.sse2.pause") if b.target.is_x86 else b.call("void", "llvm.aarch64.hint", ("i32", "1"))
    )
    spins.value += 1
    with when(equal(spins.value % tuning.YIELD_SPINS, 0)):
        b.do(f"call void {words_at(give_way).ref}()")


def run_task(row: Pointer, bases: Pointer, task: Int, thread: Int) -> None:
    scratch = (bases + SCRATCH_SLOT).load() + (bases + SCRATCH_STRIDE_SLOT).load() * thread
    function = words_at((row + _FUNCTION).load()).ref
    arguments = words_at((row + _ARGUMENTS).load()).ref
    own = words_at(scratch).ref
    builder().do(f"call void {function}({as_register(task)}, ptr {arguments}, ptr {bases.ref}, ptr {own})")


def _tasks_of(row: Pointer) -> Register:
    return (row + _STOP).load() - (row + _FIRST).load()


class _Wave(NamedTuple):
    """Its tasks are counted through all its rows, and dealt to the shares in turn."""

    ticket: Int
    tasks: Int
    shares: Int

    def below(self, share: Int, dealt: Int | None = None) -> Any:
        """How many of the first so many tasks, or of all, go to the shares before this one."""
        dealt = self.tasks if dealt is None else dealt
        return dealt // self.shares * share + at_most(dealt % self.shares, share)

    def group_size(self, first: Int) -> Any:
        return at_most(self.shares - first, tuning.GROUP_SHARES)


def _share_at(board: Pointer, share: Int) -> Pointer:
    return board + _HEADER + share * _SHARE_WORDS


def _run_dealt(
    board: Pointer, wave: _Wave, share: Int, turn: Int, thread: Int, place: tuple[Variable, Variable]
) -> None:
    """Of each row, a share gets tasks that are neighbours. `place` is a row so far, and the tasks before it."""
    offset, before = place
    number = turn * wave.shares + share
    rows = words_at((board + _FIRST_ROW).load())
    with as_long_as(lambda: before.value + _tasks_of(rows + offset.value) <= number):
        before.value += _tasks_of(rows + offset.value)
        offset.value += ROW
    row = rows + offset.value
    of_earlier_shares = wave.below(share, before.value + _tasks_of(row)) - wave.below(share, before.value)
    task = (row + _FIRST).load() + of_earlier_shares + (number - before.value) // wave.shares
    run_task(row, words_at((board + _BASES).load()), task, thread)


def _use_up(board: Pointer, wave: _Wave, share: Int, thread: Int, finished: Variable) -> None:
    counter = _share_at(board, share) + _COUNTER
    size = wave.below(share + 1) - wave.below(share)
    place = Variable(0), Variable(0)
    seen = Variable(counter.atomic_load())
    with as_long_as(lambda: seen.value < wave.ticket + size):
        turn = at_least(seen.value - wave.ticket, 0)
        with when(counter.atomic_replace(seen.value, wave.ticket + turn + 1)):
            _run_dealt(board, wave, share, turn, thread, place)
            finished.value += 1
        seen.value = counter.atomic_load()


@kernel
def _take_tasks(*, address: Int, wave: _Wave, own: Int, thread: Int) -> None:
    """Until the wave has none left. `thread` numbers the scratch memory."""
    board = words_at(address)
    groups = (wave.shares + tuning.GROUP_SHARES - 1) // tuning.GROUP_SHARES
    for i in loop(groups):
        first = (own // tuning.GROUP_SHARES + i) % groups * tuning.GROUP_SHARES
        group = _share_at(board, first)
        with when((group + _USED_UP).atomic_load() < wave.ticket):
            finished = Variable(0)
            size = wave.group_size(first)
            for k in loop(size):
                _use_up(board, wave, first + (own % tuning.GROUP_SHARES + k) % size, thread, finished)
            with when((groups > 1) & ((group + _USED_UP).atomic_load() < wave.ticket)):
                (group + _USED_UP).atomic_store(wave.ticket)
            with when(finished.value > 0):
                (group + _FINISHED).atomic_add(finished.value)


def _share(address: Int, row: Int, bases: Int, threads: Int, give_way: Int) -> None:
    """Announce the wave that begins at a row, take part, and wait for its end."""
    board = words_at(address)
    tasks = Variable(0)
    for i in loop((words_at(row) + _TOGETHER).load()):
        tasks.value += _tasks_of(words_at(row) + i * ROW)
    wave = _Wave((board + _NEXT_TICKET).load() + 1, tasks.value, at_most(tasks.value, threads))
    (board + _NEXT_TICKET).atomic_store(wave.ticket + wave.tasks)
    (board + _TICKET).atomic_store(0)
    (board + _TASKS).atomic_store(wave.tasks)
    (board + _SHARES).atomic_store(wave.shares)
    (board + _FIRST_ROW).atomic_store(row)
    (board + _BASES).atomic_store(bases)
    (board + _TICKET).atomic_store(wave.ticket)
    _take_tasks(address=address, wave=wave, own=0, thread=0).call()
    spins = Variable(0)
    for first in loop(wave.shares, step=tuning.GROUP_SHARES):
        finished = _share_at(board, first) + _FINISHED
        due = wave.below(first + wave.group_size(first)) - wave.below(first)
        with as_long_as(lambda: finished.atomic_load() < due):  # noqa: B023
            spin(give_way, spins)
        finished.atomic_store(0)


def help_at(address: Int, own: Int, thread: Int, last_ticket: Variable) -> None:
    """Take part in the board's wave, if that is new."""
    board = words_at(address)
    wave = _Wave(*((board + word).atomic_load() for word in (_TICKET, _TASKS, _SHARES)))
    is_whole = equal((board + _TICKET).atomic_load(), wave.ticket)  # the ticket is 0 while the others are written
    with when(is_whole & (wave.ticket > last_ticket.value)):
        last_ticket.value = wave.ticket
        with when(own < wave.shares):
            _take_tasks(address=address, wave=wave, own=own, thread=thread).call()


class Company(NamedTuple):
    """Those with whom a caller shares."""

    board: Int
    threads: Callable[[], Int]
    """Writes the code that finds their number, with the caller, for the next wave."""
    give_way: Int


def run_rows(rows: Int, bases: Int, company: Company | None = None) -> None:
    """`rows` is the address of `TableRows.where`."""
    at = Variable(words_at(rows).load())
    end = (words_at(rows) + 1).load()
    with as_long_as(lambda: at.value < end):
        row = words_at(at.value)
        together = (row + _TOGETHER).load()
        threads = Variable(1)
        if company:
            with when(together > 0):
                threads.value = company.threads()
        for is_shared in cases(company is not None and threads.value > 1):
            if company and is_shared:
                _share(company.board, at.value, bases, threads.value, company.give_way)
            else:
                for task in loop((row + _STOP).load(), (row + _FIRST).load()):
                    run_task(row, words_at(bases), task, 0)
        at.value += where(threads.value > 1, together, 1) * (ROW * INT64.itemsize)
