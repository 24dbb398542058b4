"""A table of launches with the addresses of its machine code, ready for the thread pool."""

import time
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from minifw import tuning
from minifw.backends.cpu import threads
from minifw.backends.cpu.memory import another_arena, arenas_for
from minifw.backends.cpu.table import Entry, LaunchTable
from minifw.backends.cpu.threads import SCRATCH_SLOT, TableRows
from minifw.codegen import compiler
from minifw.codegen.kernel import ARENA_SLOT
from minifw.compiler.ir.kernel import Callback
from minifw.tensor_types import INT64

_WORD = "Q"


def _row(entry: Entry | Callback, words: int) -> Sequence[int]:
    if not isinstance(entry, Entry):
        return [0] * threads.ROW
    function = compiler.address_of(entry.function)
    return function, words + INT64.itemsize * entry.first_word, entry.tasks.start, entry.tasks.stop


class LinkedTable:
    def __init__(self, table: LaunchTable) -> None:
        self.table = table
        self._arena_bytes = table.arena_bytes
        self._is_checked = table.target.checked
        self._own_bases = [0, table.scratch_bytes, 0, *(data.ctypes.data for data in table.data)]
        self.first_input_slot = len(self._own_bases)
        self._arenas = 0, arenas_for(0)  # with the number of threads that they have scratch memory for
        self._entries = [entry for of_stage in table.entries for entry in of_stage]
        self._words = np.array(table.words, np.int64)
        words = self._words.ctypes.data
        self._rows = np.array([_row(entry, words) for entry in self._entries], np.int64).reshape(-1, threads.ROW)
        self._calls = list(self._joined(0, len(self._entries)))

    def _table_rows(self, first: int, entries: Sequence[Entry]) -> TableRows:
        where = array(_WORD, [self._rows[first].ctypes.data, len(entries)])
        return TableRows(where.tobytes(), any(entry.is_parallel for entry in entries))

    def _joined(self, first: int, stop: int) -> Iterator[TableRows | Callback]:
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

    def _timed(self, seconds: list[float]) -> Iterator[TableRows | Callback]:
        """The calls of each stage apart. Its time is taken when the caller comes back for more."""
        ends = accumulate(map(len, self.table.entries), initial=0)
        for calls in [list(self._joined(*pair)) for pair in pairwise(ends)]:
            start = time.perf_counter()
            yield from calls
            seconds.append(time.perf_counter() - start)

    def bases(self, addresses: list[int]) -> "array[int]":
        """A table of bases for `run`, from the address of each input and then of each output."""
        return array(_WORD, self._own_bases + addresses)

    def run(self, bases: "array[int]", seconds: list[float] | None = None) -> None:
        """It fills in the slots of the working memory. With a list, append the time of each stage."""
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
        for call in self._calls if seconds is None else self._timed(seconds):
            if isinstance(call, TableRows):
                pool.run(call, bases.tobytes())
            else:
                call(bases)
        arenas.append(arena)
        if self._is_checked and compiler.fault.value:
            compiler.fault.value = 0
            raise AssertionError("a kernel reached outside its buffers")
