"""From expressions to a table of launches, with no address of this process in it."""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

from minifw import tuning
from minifw.backends.cpu.code import Entry, Table
from minifw.backends.cpu.loops.fused import loop_launch, sums_at_once
from minifw.backends.cpu.loops.transpose import transpose_launch
from minifw.backends.cpu.memory import LINE, array_at
from minifw.backends.cpu.phases import phases_launch
from minifw.backends.cpu.waves import Member, Wave, in_waves
from minifw.backends.launching import Basics, launches_of
from minifw.codegen import target
from minifw.codegen.kernel import ARENA_SLOT, Address, Callback, Function, Launch
from minifw.compiler.ir.expressions import Expr
from minifw.compiler.ir.stage import Stage
from minifw.compiler.passes.addresses import Addressed
from minifw.compiler.passes.arena import place_buffers
from minifw.compiler.passes.caching import Caching
from minifw.compiler.passes.lodging import lodge_buffers
from minifw.compiler.passes.pipeline import to_stages
from minifw.compiler.rounding import ceil_div, round_up
from minifw.system.threads import thread_count
from minifw.tensor_types import Array, Shape


class Assembled(NamedTuple):
    table: Table
    stages: list[Stage]
    functions: list[list[Function]]
    """Of each stage's launches."""
    owners: list[int]
    """The number of each entry's stage."""


def _view(at: Address, bases: Sequence[int], shape: Shape, strides: Shape | None, writable: bool) -> Array:
    return array_at(at.resolve(bases), shape, at.dtype, strides, writable)


_BASICS = Basics(loop_launch, transpose_launch, _view, phases_launch)


def _place_scratch(launch: Launch) -> int:
    """Lay out a launch's per-thread buffers. Returns their size."""
    end = 0
    for buffer in dict.fromkeys(x.buffer for x in launch.leaves if isinstance(x, Address) and x.buffer.per_thread):
        buffer.start = end
        end += round_up(buffer.nbytes, LINE) + tuning.SCRATCH_GAP_BYTES
    return end


def _entries(launch: Launch, function: Function, first_word: int) -> Iterator[Entry]:
    """Of one round. A long launch is cut into several, so that Python can get a turn between them."""
    pieces = 1 + int(launch.cycles // tuning.MAX_CALL_CYCLES)
    step = round_up(ceil_div(launch.tasks, pieces), thread_count())
    for first in range(0, launch.tasks, step):
        stop = min(first + step, launch.tasks)
        cycles = launch.cycles * (stop - first) / launch.tasks
        yield Entry(function.symbol, first_word, first, stop, cycles, int(stop - first > 1))


def _in_rounds(turn: Sequence[tuple[Entry, int]], rounds: int) -> Iterator[Entry]:
    """From the entries of the first round, each with its launch's number of tasks."""
    for done in range(rounds):
        for (symbol, word, first, stop, cycles, together), tasks in turn:
            yield Entry(symbol, word, first + done * tasks, stop + done * tasks, cycles, together)


def _as_one_wave(entries: Sequence[tuple[Entry, int]]) -> Iterator[tuple[Entry, int]]:
    """Each comes with its stage's number. The longest tasks go first, and the caller runs tiny launches alone."""
    ordered = sorted(entries, key=lambda pair: -pair[0].cycles / (pair[0].stop - pair[0].first))
    of_others = sum(entry.cycles + tuning.LAUNCH_CYCLES for entry, _ in ordered[1:])
    is_shared = of_others >= tuning.MIN_TASK_CYCLES or any(entry.together for entry, _ in ordered)
    for i, (entry, stage) in enumerate(ordered):
        yield entry._replace(together=len(ordered) if is_shared and not i else 0), stage


def staged(
    inputs: Sequence[Expr], outputs: Sequence[Expr], hosts: Collection[int] = ()
) -> tuple[Addressed, list[Wave], int]:
    """The stages, their launches in waves, and the size of their arena.

    The outputs at `hosts` may hold other arrays until they are written.
    """
    threads = thread_count()
    addressed = to_stages(inputs, outputs, Caching(target.current().cache_bytes, threads, sums_at_once))
    waves = in_waves(addressed.stages, [launches_of(stage, _BASICS) for stage in addressed.stages], threads)
    if hosts:
        first_output = ARENA_SLOT + 1 + len(addressed.data) + len(inputs)
        lodge_buffers(waves, {first_output + i for i in hosts})
    return addressed, waves, place_buffers(waves)


def assemble(inputs: Sequence[Expr], outputs: Sequence[Expr], hosts: Collection[int] = ()) -> Assembled:
    (stages, data), waves, arena_bytes = staged(inputs, outputs, hosts)
    writer = _TableWriter()
    for wave in waves:
        writer.add(wave)
    table = writer.table([each.tobytes() for each in data], arena_bytes)
    return Assembled(table, stages, [writer.functions[i] for i in range(len(stages))], writer.owners)


def tabulate(launches: Iterable[Launch]) -> tuple[Table, list[Function]]:
    """Of launches that run one after another."""
    writer = _TableWriter()
    for launch in launches:
        writer.add([Member([launch])])
    return writer.table([], 0), writer.functions[0]


class _TableWriter:
    def __init__(self) -> None:
        self.functions: dict[int, list[Function]] = defaultdict(list)
        """By the number of the stage."""
        self.owners: list[int] = []
        self._processor = target.current()
        self._scratch_bytes = 0
        self._words = array("q")
        self._entries: list[Entry | Callback] = []

    def _entries_of(self, member: Member) -> Sequence[Entry | Callback]:
        first = member.launches[0]
        if not isinstance(first, Launch):
            return [first]
        turn = []
        for launch in cast(Sequence[Launch], member.launches):
            self._scratch_bytes = max(self._scratch_bytes, _place_scratch(launch))
            function = launch.entry(self._processor)
            self.functions[member.stage].append(function)
            turn += [(entry, launch.tasks) for entry in _entries(launch, function, len(self._words))]
            self._words.extend(launch.words(self._processor.checked))
        return list(_in_rounds(turn, first.rounds))

    def add(self, wave: Wave) -> None:
        entries: list[Any] = [(entry, member.stage) for member in wave for entry in self._entries_of(member)]
        for entry, stage in entries if len(entries) < 2 or wave[0].is_solitary else _as_one_wave(entries):
            self._entries.append(entry)
            self.owners.append(stage)

    def table(self, data: list[bytes], arena_bytes: int) -> Table:
        functions = chain.from_iterable(self.functions.values())
        symbols = list(dict.fromkeys(symbol for function in functions for symbol in function.symbols))
        words = self._words.tobytes()
        return Table(self._entries, symbols, words, data, arena_bytes, self._scratch_bytes, self._processor.checked)
