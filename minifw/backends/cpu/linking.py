"""A table of launches with the addresses of its machine code, ready for the thread pool."""

import struct
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from minifw import tuning
from minifw.backends.cpu import threads
from minifw.backends.cpu.memory import another_arena, arenas_for
from minifw.backends.cpu.table import Entry, Table
from minifw.codegen import compiler
from minifw.compiler.ir.kernel import Callback
from minifw.tensor_types import INT64


class _Rows(NamedTuple):
    """Consecutive entries, which one native call runs."""

    address: int
    count: int  # type: ignore[assignment]
    is_parallel: bool


class LinkedTable:
    def __init__(self, table: Table) -> None:
        self.table = table
        self._words = np.array(table.words, np.int64)
        self._data = [array.ctypes.data for array in table.data]
        self._pack = struct.Struct(f"{table.slots}Q").pack
        self._arenas = 0, arenas_for(0)  # with the number of threads that they have scratch memory for
        self._entries = [entry for of_stage in table.entries for entry in of_stage]
        words = self._words.ctypes.data
        rows = [self._row(entry, words) for entry in self._entries]
        self._rows = np.array(rows, np.int64).reshape(-1, threads.ROW)
        self._calls = list(self._joined(range(len(rows))))

    @staticmethod
    def _row(entry: Entry | Callback, words: int) -> Sequence[int]:
        if not isinstance(entry, Entry):
            return [0] * threads.ROW
        function = compiler.address_of(entry.function)
        return function, words + INT64.itemsize * entry.first_word, entry.tasks.start, entry.tasks.stop

    def _joined(self, numbers: range) -> Iterator[_Rows | Callback]:
        """A range of the entries in as few calls as the callbacks between them, and Ctrl-C, allow."""
        start = self._rows.ctypes.data
        rows = None
        cycles = 0.0
        for number in numbers:
            entry = self._entries[number]
            if rows and (cycles > tuning.MAX_CALL_CYCLES or not isinstance(entry, Entry)):
                yield rows
                rows = None
            if not isinstance(entry, Entry):
                yield entry
            elif rows:
                rows = _Rows(rows.address, rows.count + 1, rows.is_parallel or entry.is_parallel)
                cycles += entry.cycles
            else:
                rows = _Rows(start + number * self._rows.strides[0], 1, entry.is_parallel)
                cycles = entry.cycles
        if rows:
            yield rows

    def _timed(self, seconds: list[float]) -> Iterator[_Rows | Callback]:
        """The calls of each stage apart. Its time is taken when the caller comes back for more."""
        ends = accumulate(map(len, self.table.entries), initial=0)
        for calls in [list(self._joined(range(*pair))) for pair in pairwise(ends)]:
            start = time.perf_counter()
            yield from calls
            seconds.append(time.perf_counter() - start)

    def run(self, addresses: Sequence[int], seconds: list[float] | None = None) -> None:
        """From the address of each input, and then of each output. With a list, append the time of each stage."""
        table = self.table
        pool = threads.pool()
        room, arenas = self._arenas
        if pool.threads > room:
            arenas = arenas_for(table.arena_bytes + table.scratch_bytes * pool.threads)
            self._arenas = pool.threads, arenas
        try:
            arena = arenas.pop()
        except IndexError:
            arenas, arena = another_arena(arenas)
        bases = (arena[0] + table.arena_bytes, table.scratch_bytes, arena[0], *self._data, *addresses)
        packed = self._pack(*bases)
        for call in self._calls if seconds is None else self._timed(seconds):
            if isinstance(call, _Rows):
                pool.run(call.address, call.count, packed, call.is_parallel)
            else:
                call(bases)
        arenas.append(arena)
        if table.target.checked and compiler.fault.value:
            compiler.fault.value = 0
            raise AssertionError("a kernel reached outside its buffers")
