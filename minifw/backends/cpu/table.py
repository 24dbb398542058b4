"""Expressions compiled to a table of launches. It is plain data, with no address of this process in it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from minifw import tuning
from minifw.backends.cpu.loops.fused import loop_launch, sums_at_once
from minifw.backends.cpu.loops.phases import phases_launch
from minifw.backends.cpu.loops.transpose import transpose_launch
from minifw.backends.cpu.memory import LINE, array_at
from minifw.backends.cpu.threads import get_num_threads
from minifw.backends.launching import Basics, launches_of
from minifw.codegen import target
from minifw.codegen.kernel import Address, Function, Launch
from minifw.codegen.target import Target
from minifw.compiler.ir.expressions import Expr
from minifw.compiler.ir.kernel import Callback
from minifw.compiler.ir.stage import Stage
from minifw.compiler.passes.arena import place_buffers
from minifw.compiler.passes.pipeline import Caching, to_stages
from minifw.compiler.rounding import ceil_div, round_up
from minifw.tensor_types import Array, Shape


class Entry(NamedTuple):
    """Some tasks of one launch."""

    function: Function
    first_word: int
    """Where its arguments start among the table's words."""
    tasks: range
    cycles: float
    is_parallel: bool


class LaunchTable(NamedTuple):
    target: Target
    stages: list[Stage]
    entries: list[list[Entry | Callback]]
    """For each stage."""
    words: list[int]
    data: list[NDArray[Any]]
    arena_bytes: int
    scratch_bytes: int
    """For each thread."""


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
    """A long launch is cut into several, so that Python can get a turn between them."""
    pieces = 1 + int(launch.cycles // tuning.MAX_CALL_CYCLES)
    step = max(ceil_div(launch.tasks, pieces), get_num_threads())
    cycles = launch.cycles * min(step / launch.tasks, 1)
    for first in range(0, launch.tasks, step):
        yield Entry(function, first_word, range(first, min(first + step, launch.tasks)), cycles, launch.tasks > 1)


def assemble(inputs: Sequence[Expr], outputs: Sequence[Expr]) -> LaunchTable:
    processor = target.current()
    stages, data = to_stages(inputs, outputs, Caching(processor.cache_bytes, sums_at_once))
    launches = [launches_of(stage, _BASICS) for stage in stages]
    arena_bytes = place_buffers(stages)
    scratch_bytes = 0
    words: list[int] = []
    entries: list[list[Entry | Callback]] = [[] for _ in stages]
    for own, of_stage in zip(entries, launches, strict=True):
        for launch in of_stage:
            if isinstance(launch, Launch):
                scratch_bytes = max(scratch_bytes, _place_scratch(launch))
                own += _entries(launch, launch.entry(processor), len(words))
                words += launch.words(processor.checked)
            else:
                own.append(launch)
    return LaunchTable(processor, stages, entries, words, data, arena_bytes, scratch_bytes)
