"""A compiled trace that pauses in the middle, as training does between the forward and the backward pass.

The pause is a `Fallback` that is never called. It reads the results of the first half, and its own results are what the
caller gives the second. So the passes need know nothing of it, and both halves share one arena.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from minifw.backends.cpu import threads
from minifw.backends.cpu.compiling import CompiledTrace
from minifw.backends.cpu.executable import CpuExecutable
from minifw.backends.cpu.memory import Lease, address_of, arenas_for, array_address, array_maker, lasting_arena
from minifw.backends.cpu.prepared import Kept
from minifw.backends.cpu.sharing import SCRATCH_SLOT, TableRows
from minifw.backends.interface import Trace
from minifw.backends.values import Value, Writable, form_of
from minifw.codegen.kernel import ARENA_SLOT, Callback
from minifw.compiler.ir.expressions import Fallback
from minifw.compiler.ir.stage import Stage
from minifw.tensor_types import UINT8


class Pause(NamedTuple):
    """A trace's outputs are those of the first half, then what the pause gives, and then those of the second."""

    call: Fallback
    first_results: int
    given: int


class Paused(NamedTuple):
    arrays: list[NDArray[Any]]
    """The bytes of the arena, and of the later results that have been begun. Copies of them serve as well."""
    prepared: Kept


class _Half(NamedTuple):
    calls: list[TableRows | Callback]
    reads: list[int]
    """Positions among the inputs."""
    writes: set[int]
    """Positions among the outputs."""


class Halves(CpuExecutable):
    """No two of its outputs are one expression. It keeps nothing between the halves: the caller does.

    Nor does it keep its expressions, so that there is room for a plan for each length of a text.
    """

    def __init__(self, trace: Trace, pause: Pause) -> None:
        self._input_count = len(trace.inputs)
        self._results = range(pause.first_results)
        self._given = range(self._results.stop, self._results.stop + pause.given)
        self._later_results = range(self._given.stop, len(trace.outputs))
        compiled = CompiledTrace(trace, hosts=self._later_results)
        super().__init__(compiled.code, [check.refuse for check in trace.checks])
        _, stages, _, owners = compiled.assembled
        middle = next(i for i, stage in enumerate(stages) if stage.head is pause.call)
        self._flags = range(len(trace.outputs), len(self._outputs))
        self._first = self._half(stages[:middle], 0, owners.index(middle))
        self._second = self._half(stages[middle + 1 :], owners.index(middle) + 1, len(owners))
        self._begun = [i for i in self._later_results if i in self._first.writes]
        """Later results whose memory the first half writes: with activations, or the zeros of a slice's gradient."""
        pairs = zip(self._outputs, self._blocks, strict=True)
        self._makers = [array_maker(form, alike) for (_, form), (_, alike) in pairs]
        self._scratch = arenas_for(0)

    @property
    def read_later(self) -> list[int]:
        """The inputs that the second half reads, and which may therefore not change until then."""
        return self._second.reads

    def _half(self, stages: Sequence[Stage], first_entry: int, stop_entry: int) -> _Half:
        first_input = self._linked.first_input_slot
        first_output = first_input + self._input_count + len(self.code.preparations)
        read = {buffer.slot - first_input for stage in stages for buffer in stage.buffers_read}
        written = {buffer.slot - first_output for stage in stages for buffer in stage.buffers_written}
        return _Half(
            list(self._linked.joined_calls(first_entry, stop_entry)),
            [i for i in range(self._input_count) if i in read],
            written.intersection(range(len(self._outputs))),
        )

    def _run(
        self, half: _Half, inputs: Mapping[int, Value], arena: NDArray[Any], outputs: Mapping[int, int], prepared: Kept
    ) -> None:
        addresses = [0] * self._input_count
        for i in half.reads:
            addresses[i] = inputs[i].address or address_of(inputs[i])
        addresses += prepared.addresses
        addresses += [outputs.get(i, 0) for i in range(len(self._outputs))]
        company = threads.for_caller()
        if (scratch_bytes := self.code.table.scratch_bytes * company.threads) > self._scratch.nbytes:
            self._scratch = arenas_for(scratch_bytes)
        scratch = Lease(self._scratch)
        bases = self._linked.bases(addresses)
        bases[ARENA_SLOT] = array_address(arena)
        bases[SCRATCH_SLOT] = scratch.block[0]
        self._linked.run_calls(half.calls, bases, company)

    def start(self, inputs: Sequence[Value]) -> tuple[list[NDArray[Any]], Paused]:
        """The first half's results, and what the second needs."""
        nbytes = self.code.table.arena_bytes
        arena = lasting_arena(nbytes).array(form_of((nbytes,), UINT8), writable=True)
        prepared = self._prepared.arrays(inputs)
        arrays = {i: self._makers[i]() for i in self._first.writes}
        outputs = {i: array_address(array) for i, array in arrays.items()}
        self._run(self._first, dict(enumerate(inputs)), arena, outputs, prepared)
        self._checked([Writable(arrays[i], self._outputs[i][1]) for i in self._flags], lambda: inputs)
        begun = [arrays[i].reshape(-1).view(UINT8) for i in self._begun]
        return [arrays[i] for i in self._results], Paused([arena, *begun], prepared)

    def resume(self, inputs: Mapping[int, Value], paused: Paused, given: Sequence[Value]) -> list[NDArray[Any]]:
        """The second half's results, from the inputs that are `read_later`. It overwrites the paused arrays."""
        arena, *begun = paused.arrays
        arrays = {i: self._makers[i]() for i in self._second.writes.difference(self._begun)}
        for i, memory in zip(self._begun, begun, strict=True):
            kind = self._outputs[i][1].type
            arrays[i] = memory.view(kind.dtype).reshape(kind.shape)
        outputs = {i: array_address(array) for i, array in arrays.items()}
        outputs.update((i, x.address or address_of(x)) for i, x in zip(self._given, given, strict=True))
        self._run(self._second, inputs, arena, outputs, paused.prepared)
        return [arrays[i] for i in self._later_results]
