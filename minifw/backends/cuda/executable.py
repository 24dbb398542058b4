"""A trace compiled for a GPU, as a function from values to values. It returns before the GPU has finished.

The stages that check data come first, and a run waits for those alone. The others are queued by then, so the GPU has
work while the host prepares the next run.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from minifw.backends.cuda.gpu import Gpu, Placed
from minifw.backends.cuda.graphs import Graphs, Piece, launch_all
from minifw.backends.cuda.inlets import Inlet
from minifw.backends.cuda.joining import Wave, in_waves, joined
from minifw.backends.cuda.loops import loop_launch, transpose_launch
from minifw.backends.cuda.ring import Ring
from minifw.backends.cuda.threads import COUNTER_SLOT, Threads
from minifw.backends.describing import describe
from minifw.backends.interface import Executable, Trace
from minifw.backends.launching import Basics, launches_of
from minifw.backends.stage_info import StageInfo
from minifw.backends.values import Value
from minifw.codegen import ptx
from minifw.codegen.kernel import Address, Buffer, Callback, Launch
from minifw.compiler.ir.expressions import Expr, Fallback, Input, reachable
from minifw.compiler.ir.stage import Stage
from minifw.compiler.passes.arena import place_buffers
from minifw.compiler.passes.pipeline import to_stages
from minifw.compiler.rounding import round_up
from minifw.system.locks import cached_property
from minifw.tensor_types import FLOAT32, UINT8, Array, Shape

SPACING = 256
"""A run's results lie in one new block, each at a multiple of this."""

_Queue = Callable[[tuple[int, ...]], None]
"""Queues some of the stages, for a table of bases."""


def _view(gpu: Gpu, at: Address, bases: Sequence[int], shape: Shape, strides: Shape | None, _: bool) -> Array:
    memory = gpu.cuda.UnownedMemory(
        at.buffer.pointer(at.dtype).resolve(bases), at.buffer.nbytes, None, gpu.device.number
    )
    return gpu.array(gpu.cuda.MemoryPointer(memory, at.offset * at.dtype.itemsize), shape, at.dtype, strides)


def _inputs_of(roots: Iterable[Expr]) -> set[Expr]:
    return {expr for expr in reachable(roots) if isinstance(expr, Input)}


def _checks_first(stages: Sequence[Stage], flags: Collection[Expr]) -> tuple[list[Stage], list[Stage]]:
    """The stages that lead to the flags, and the others."""
    needed: set[Buffer] = set()
    checking: list[Stage] = []
    others: list[Stage] = []
    for stage in reversed(stages):
        if any(expr in flags for expr in stage.stores) or not needed.isdisjoint(stage.buffers_written):
            needed.update(stage.buffers_read)
            checking.append(stage)
        else:
            others.append(stage)
    return checking[::-1], others[::-1]


def _place_counters(stages: Iterable[Sequence[Launch | Callback]]) -> int:
    """Lay them end to end, and return their size."""
    nbytes = 0
    for x in (x for own in stages for launch in own if isinstance(launch, Launch) for x in launch.leaves):
        if isinstance(x, Address) and x.buffer.slot == COUNTER_SLOT:
            x.buffer.start = nbytes
            nbytes += x.buffer.nbytes
    return nbytes


class _Verdict:
    """A copy of a run's flags that is on its way to the host."""

    def __init__(self, cuda: Any, block: Any, count: int) -> None:
        nbytes = count * SPACING
        pinned = cuda.alloc_pinned_memory(nbytes)
        block.copy_to_host_async(pinned.ptr, nbytes)
        self._arrived = cuda.Stream.null.record()
        self._flags = np.frombuffer(pinned, FLOAT32, nbytes // FLOAT32.itemsize)[:: SPACING // FLOAT32.itemsize]

    def failed_checks(self) -> list[int]:
        self._arrived.synchronize()
        return np.flatnonzero(self._flags).tolist()


class GpuExecutable(Executable):
    def __init__(self, gpu: Gpu, trace: Trace) -> None:
        self._gpu = gpu
        self._checks = trace.checks
        flags = [check.failed for check in trace.checks]
        results = list(dict.fromkeys([*flags, *(expr for expr, _ in trace.outputs)]))
        *starts, self._block_bytes = accumulate((round_up(expr.nbytes, SPACING) for expr in results), initial=0)
        self._starts = dict(zip(results, starts, strict=True))
        self._outputs = [(self._starts[expr], form) for expr, form in trace.outputs]

        read = _inputs_of(results)
        self._inlets = {i: Inlet(gpu, form) for i, (expr, form) in enumerate(trace.inputs) if expr in read}
        stages, data = to_stages([trace.inputs[i][0] for i in self._inlets], results)
        checking, others = map(in_waves, _checks_first(stages, flags))
        self._stages = [stage for wave in checking + others for stage in wave]
        self._checking_stages = sum(map(len, checking))
        basics = Basics(loop_launch, transpose_launch, partial(_view, gpu))
        self._launches = {stage: launches_of(stage, basics) for stage in self._stages}
        with gpu.activate():
            self._data = [gpu.xp.asarray(array) for array in data]
            self._counters = gpu.xp.zeros(_place_counters(self._launches.values()), UINT8)
        self._arena_bytes = place_buffers(checking + others)
        self._arena = gpu.arena()
        self._ring = Ring(gpu, self._block_bytes) if trace.state else None
        self._checking = Graphs(gpu, list(map(self._piece, checking)))
        self._others = Graphs(gpu, list(map(self._piece, others)))

    def _piece(self, wave: Wave) -> Piece:
        calls = [Threads(self._gpu, x) if isinstance(x, Launch) else x for x in joined(wave, self._launches)]
        return Piece(not isinstance(wave[0].head, Fallback), calls)

    @cached_property
    def _calls(self) -> list[list[Callback]]:
        """Of each stage apart."""
        return [self._piece([stage]).calls for stage in self._stages]

    def _bases(self, inputs: Sequence[Value], block: Any) -> tuple[int, ...]:
        addresses = [inlet.address(inputs[i]) for i, inlet in self._inlets.items()]
        data = [array.data.ptr for array in self._data]
        results = [block.ptr + start for start in self._starts.values()]
        return (0, self._counters.data.ptr, self._arena.address(self._arena_bytes), *data, *addresses, *results)

    def _run(self, inputs: Sequence[Value], checking: _Queue, others: _Queue) -> list[Value]:
        gpu = self._gpu
        verdict = None
        try:
            with gpu.lock, gpu.activate():
                block = self._ring.take() if self._ring else gpu.cuda.alloc(self._block_bytes or SPACING)
                bases = self._bases(inputs, block)
                if self._checks:
                    checking(bases)
                    verdict = _Verdict(gpu.cuda, block, len(self._checks))  # the flags come first in the block
                others(bases)
            failed = verdict.failed_checks() if verdict else []
        except BaseException as problem:
            gpu.synchronize()  # so that the copy of the flags does not outlive its memory
            failed = verdict.failed_checks() if verdict and isinstance(problem, Exception) else []
            if not failed:  # otherwise the bad data may be why a later stage failed
                raise
        if failed:
            self._checks[failed[0]].refuse(dict(enumerate(inputs)))
        return [Placed(gpu, block, start, form) for start, form in self._outputs]

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        return self._run(inputs, self._checking.launch, self._others.launch)

    @cached_property
    def _lines(self) -> list[StageInfo]:
        functions = [[ptx.entry(x) for x in own if isinstance(x, Launch)] for own in self._launches.values()]
        return describe(self._stages, functions)

    def explain(self) -> list[StageInfo]:
        return self._lines

    def profile(self, inputs: Sequence[Value]) -> tuple[list[Value], list[float]]:
        """As plain launches, with an event before and after each stage."""
        cuda = self._gpu.cuda
        spans = []

        def timed(stages: Sequence[list[Callback]], bases: Sequence[int]) -> None:
            for calls in stages:
                start = cuda.Stream.null.record()
                launch_all(calls, bases)
                spans.append((start, cuda.Stream.null.record()))

        first = self._checking_stages
        outputs = self._run(inputs, partial(timed, self._calls[:first]), partial(timed, self._calls[first:]))
        self._gpu.synchronize()
        return outputs, [cuda.get_elapsed_time(*span) / 1000 for span in spans]
