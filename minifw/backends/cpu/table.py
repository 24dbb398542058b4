"""From expressions to a table of launches, with no address of this process in it."""

from array import array
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, cast

from minifw import tuning
from minifw.backends.cpu.code import Entry, Table
from minifw.backends.cpu.loops.fused import loop_launch, sums_at_once
from minifw.backends.cpu.loops.transpose import transpose_launch
from minifw.backends.cpu.memory import LINE, array_at
from minifw.backends.cpu.phases import phases_launch
from minifw.backends.cpu.threads import get_num_threads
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
from minifw.tensor_types import Array, Shape


class Assembled(NamedTuple):
    table: Table
    stages: list[Stage]
    functions: list[list[Function]]
    """Of each stage's launches."""
    ends: list[int]
    """Of each stage's entries."""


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
    step = max(ceil_div(launch.tasks, pieces), get_num_threads())
    cycles = launch.cycles * min(step / launch.tasks, 1)
    for first in range(0, launch.tasks, step):
        yield Entry(function.symbol, first_word, first, min(first + step, launch.tasks), cycles, launch.tasks > 1)


def _in_rounds(turn: Sequence[tuple[Entry, int]], rounds: int) -> Iterator[Entry]:
    """From the entries of the first round, each with its launch's number of tasks."""
    for done in range(rounds):
        for (symbol, word, first, stop, cycles, is_parallel), tasks in turn:
            yield Entry(symbol, word, first + done * tasks, stop + done * tasks, cycles, is_parallel)


def staged(
    inputs: Sequence[Expr], outputs: Sequence[Expr], hosts: Collection[int] = ()
) -> tuple[Addressed, list[list[Launch | Callback]], int]:
    """The stages, the launches of each, and the size of their arena.

    The outputs at `hosts` may hold other arrays until they are written.
    """
    addressed = to_stages(inputs, outputs, Caching(target.current().cache_bytes, get_num_threads(), sums_at_once))
    launches = [launches_of(stage, _BASICS) for stage in addressed.stages]
    if hosts:
        first_output = ARENA_SLOT + 1 + len(addressed.data) + len(inputs)
        lodge_buffers(addressed.stages, {first_output + i for i in hosts})
    return addressed, launches, place_buffers([[stage] for stage in addressed.stages])


def assemble(inputs: Sequence[Expr], outputs: Sequence[Expr], hosts: Collection[int] = ()) -> Assembled:
    (stages, data), launches, arena_bytes = staged(inputs, outputs, hosts)
    table, functions, ends = tabulate(launches, [each.tobytes() for each in data], arena_bytes)
    return Assembled(table, stages, functions, ends)


def tabulate(
    launches: Sequence[Sequence[Launch | Callback]], constants: Sequence[bytes] = (), arena_bytes: int = 0
) -> tuple[Table, list[list[Function]], list[int]]:
    """From the launches of each stage. With the table come each stage's functions, and the end of its entries."""
    processor = target.current()
    scratch_bytes = 0
    words = array("q")
    entries: list[Entry | Callback] = []
    functions: list[list[Function]] = [[] for _ in launches]
    ends = []
    for own, of_stage in zip(functions, launches, strict=True):
        for rounds, group in groupby(of_stage, lambda launch: launch.rounds if isinstance(launch, Launch) else 0):
            if not rounds:  # callbacks
                entries += cast(Iterator[Callback], group)
                continue
            turn = []
            for launch in cast(Iterator[Launch], group):
                scratch_bytes = max(scratch_bytes, _place_scratch(launch))
                own.append(function := launch.entry(processor))
                turn += [(entry, launch.tasks) for entry in _entries(launch, function, len(words))]
                words.extend(launch.words(processor.checked))
            entries += _in_rounds(turn, rounds)
        ends.append(len(entries))
    symbols = dict.fromkeys(symbol for own in functions for function in own for symbol in function.symbols)
    table = Table(entries, [*symbols], words.tobytes(), [*constants], arena_bytes, scratch_bytes, processor.checked)
    return table, functions, ends
