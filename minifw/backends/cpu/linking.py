"""A table of launches with the addresses of its machine code, ready for the thread pool."""

import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from minifw import tuning
from minifw.backends.cpu import threads
from minifw.backends.cpu.code import Entry, Table
from minifw.backends.cpu.memory import another_arena, arenas_for, bytes_address
from minifw.backends.cpu.threads import SCRATCH_SLOT, TableRows
from minifw.codegen import compiler
from minifw.codegen.kernel import ARENA_SLOT, Callback
from minifw.tensor_types import INT64

_WORD = "Q"


class Timing(NamedTuple):
    ends: Sequence[int]
    """Of each stage's entries."""
    seconds: list[float]
    """To which a run appends the time of each."""


def _row(entry: Entry | Callback, words: int) -> Sequence[int]:
    if not isinstance(entry, Entry):
        return [0] * threads.ROW
    return compiler.addresses[entry.symbol], words + INT64.itemsize * entry.first_word, entry.first, entry.stop


def raise_fault() -> None:
    """If code in checked mode has noted one."""
    if compiler.fault.value:
        compiler.fault.value = 0
        raise AssertionError("a kernel reached outside its buffers")


class LinkedTable:
    def __init__(self, table: Table) -> None:
        """Its functions have been loaded."""
        self.table = table
        self._arena_bytes = table.arena_bytes
        self._is_checked = table.is_checked
        self._own_bases = [0, table.scratch_bytes, 0, *map(bytes_address, table.data)]
        self.first_input_slot = len(self._own_bases)
        self._arenas = 0, arenas_for(0)  # with the number of threads that they have scratch memory for
        self._entries = table.entries
        words = bytes_address(table.words)
        self._rows = array(_WORD, [word for entry in self._entries for word in _row(entry, words)])
        self._calls = list(self.joined_calls(0, len(self._entries)))

    def _table_rows(self, first: int, entries: Sequence[Entry]) -> TableRows:
        start, _ = self._rows.buffer_info()
        where = array(_WORD, [start + first * threads.ROW * INT64.itemsize, len(entries)])
        return TableRows(where.tobytes(), any(entry.is_parallel for entry in entries))

    def joined_calls(self, first: int, stop: int) -> Iterator[TableRows | Callback]:
        """A range of the entries in as few native calls as the callbacks between them, and Ctrl-C, allow."""
        joined: list[Entry] = []
        cycles = 0.0
        for number in range(first, stop):
            entry = self._entries[number]
            if joined and (cycles > tuning.MAX_CALL_CYCLES or not isinstance(entry, Entry)):
                yield self._table_rows(number - len(joined), joined)
                joined = []
                cycles = 0
            if isinstance(entry, Entry):
                joined.append(entry)
                cycles += entry.cycles
            else:
                yield entry
        if joined:
            yield self._table_rows(stop - len(joined), joined)

    def _timed(self, ends: Sequence[int], seconds: list[float]) -> Iterator[TableRows | Callback]:
        """The calls of each stage apart. Its time is taken when the caller comes back for more."""
        for calls in [list(self.joined_calls(*pair)) for pair in pairwise([0, *ends])]:
            start = time.perf_counter()
            yield from calls
            seconds.append(time.perf_counter() - start)

    def bases(self, addresses: list[int]) -> "array[int]":
        """A table of bases for `run`, from the address of each input and then of each output."""
        return array(_WORD, self._own_bases + addresses)

    def run(self, bases: "array[int]", timing: Timing | None = None) -> None:
        """It fills in the slots of the working memory."""
        pool = threads.pool()
        room, arenas = self._arenas
        if pool.threads > room:
            arenas = arenas_for(self._arena_bytes + self.table.scratch_bytes * pool.threads)
            self._arenas = pool.threads, arenas
        try:
            arena = arenas.pop()
        except IndexError:
            arenas, arena = another_arena(arenas)
        bases[ARENA_SLOT] = arena[0]
        bases[SCRATCH_SLOT] = arena[0] + self._arena_bytes
        self.run_calls(self._calls if timing is None else self._timed(*timing), bases, pool)
        arenas.append(arena)

    def run_calls(
        self, calls: Iterable[TableRows | Callback], bases: "array[int]", pool: threads.Pool | threads.Team
    ) -> None:
        for call in calls:
            if isinstance(call, TableRows):
                pool.run(call, bases.tobytes())
            else:
                call(bases)
        if self._is_checked:
            raise_fault()
