"""A table of launches with the addresses of its machine code, ready for the thread pool."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from minifw import tuning
from minifw.backends.cpu import threads
from minifw.backends.cpu.code import Entry, Table
from minifw.backends.cpu.memory import another_arena, arenas_for, bytes_address
from minifw.backends.cpu.sharing import ROW, SCRATCH_SLOT, TableRows
from minifw.codegen import compiler
from minifw.codegen.kernel import ARENA_SLOT, Callback
from minifw.tensor_types import INT64

_WORD = "Q"


def _row(entry: Entry | Callback, words: int) -> Sequence[int]:
    if not isinstance(entry, Entry):
        return [0] * ROW
    arguments = words + INT64.itemsize * entry.first_word
    return compiler.addresses[entry.symbol], arguments, entry.first, entry.stop, entry.together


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
        self._alone = threads.alone()
        self._is_parallel = any(isinstance(call, TableRows) and call.is_parallel for call in self._calls)

    def _table_rows(self, first: int, stop: int) -> TableRows:
        start, _ = self._rows.buffer_info()
        where = array(_WORD, [start + number * ROW * INT64.itemsize for number in (first, stop)])
        return TableRows(where.tobytes(), any(entry.together for entry in cast(list[Entry], self._entries[first:stop])))

    def joined_calls(self, first: int, stop: int) -> Iterator[TableRows | Callback]:
        """A range of whole waves in as few native calls as the callbacks between them, and Ctrl-C, allow."""
        cycles = 0.0
        wave_end = first
        for number in range(first, stop):
            entry = self._entries[number]
            is_due = cycles > tuning.MAX_CALL_CYCLES and number >= wave_end
            if first < number and (is_due or not isinstance(entry, Entry)):
                yield self._table_rows(first, number)
                first = number
                cycles = 0
            if isinstance(entry, Entry):
                cycles += entry.cycles
                wave_end = max(wave_end, number + entry.together)
            else:
                yield entry
                first = number + 1
        if first < stop:
            yield self._table_rows(first, stop)

    def bases(self, addresses: list[int]) -> "array[int]":
        """A table of bases for `run`, from the address of each input and then of each output."""
        return array(_WORD, self._own_bases + addresses)

    def run(self, bases: "array[int]", calls: Iterable[TableRows | Callback] | None = None) -> None:
        """It fills in the slots of the working memory. `calls` are all of them, joined in another way."""
        company = threads.for_caller() if self._is_parallel else self._alone
        room, arenas = self._arenas
        if company.threads > room:
            arenas = arenas_for(self._arena_bytes + self.table.scratch_bytes * company.threads)
            self._arenas = company.threads, arenas
        try:
            arena = arenas.pop()
        except IndexError:
            arenas, arena = another_arena(arenas)
        bases[ARENA_SLOT] = arena[0]
        bases[SCRATCH_SLOT] = arena[0] + self._arena_bytes
        self.run_calls(self._calls if calls is None else calls, bases, company)
        arenas.append(arena)

    def run_calls(self, calls: Iterable[TableRows | Callback], bases: "array[int]", company: threads.Threads) -> None:
        for call in calls:
            if isinstance(call, TableRows):
                (company if call.is_parallel else self._alone).run(call, bases.tobytes())
            else:
                call(bases)
        if self._is_checked:
            raise_fault()
