"""A trace compiled for a GPU, as a function from values to values. It returns before the GPU has finished."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np

from minifw.backends import verdicts
from minifw.backends.cuda.gpu import Gpu, Placed
from minifw.backends.cuda.graphs import Graphs, Piece, launch_all
from minifw.backends.cuda.inlets import Inlet
from minifw.backends.cuda.joining import Wave, in_waves, joined
from minifw.backends.cuda.loops import loop_launch, transpose_launch
from minifw.backends.cuda.ring import Ring
from minifw.backends.cuda.threads import Threads
from minifw.backends.describing import describe
from minifw.backends.interface import Executable, Trace
from minifw.backends.launching import Basics, launches_of
from minifw.backends.stage_info import StageInfo
from minifw.backends.values import Value
from minifw.backends.verdicts import Verdict
from minifw.codegen import ptx
from minifw.codegen.kernel import ARENA_SLOT, Address, Callback, Launch
from minifw.compiler.ir.expressions import Expr, Fallback, Input, reachable
from minifw.compiler.ir.layouts import memory_order
from minifw.compiler.passes.arena import place_buffers
from minifw.compiler.passes.pipeline import to_stages
from minifw.compiler.rounding import round_up
from minifw.compiler.trace.symbolic import Symbolic
from minifw.compiler.trace.tape import Lowering, Tape
from minifw.compiler.trace.tracer import Tracer
from minifw.system.locks import cached_property
from minifw.tensor_types import FLOAT32, Array, Shape

SPACING = 256
"""A run's results lie in one new block, each at a multiple of this."""


def _view(gpu: Gpu, at: Address, bases: Sequence[int], shape: Shape, strides: Shape | None, _: bool) -> Array:
    memory = gpu.cuda.UnownedMemory(
        at.buffer.pointer(at.dtype).resolve(bases), at.buffer.nbytes, None, gpu.device.number
    )
    return gpu.array(gpu.cuda.MemoryPointer(memory, at.offset * at.dtype.itemsize), shape, at.dtype, strides)


def _inputs_of(roots: Iterable[Expr]) -> set[Expr]:
    return {expr for expr in reachable(roots) if isinstance(expr, Input)}


def _guarded_state(trace: Trace, lowering: Lowering) -> dict[int, Expr]:
    """The outputs that take an input's place, each as that input if a check fails. So a refused run loses nothing."""
    if not trace.checks:
        return {}
    tape = Tape(lowering)
    xp = Tracer(tape)
    passed = reduce(xp.maximum, (Symbolic(tape, check.failed, ()) for check in trace.checks)) == 0
    guarded = {}
    for output, source in trace.state:
        new, old = (
            Symbolic(tape, expr, form.type.shape, form.strides)
            for expr, form in (trace.outputs[output], trace.inputs[source])
        )
        tape.label = new.expr.label
        guarded[output] = xp.where(passed, new, old).dense(memory_order(new.strides)).expr
    return guarded


class GpuExecutable(Executable):
    def __init__(self, gpu: Gpu, trace: Trace, lowering: Lowering) -> None:
        self._gpu = gpu
        self._checks = trace.checks
        state = _guarded_state(trace, lowering)
        outputs = [(state.get(i, expr), form) for i, (expr, form) in enumerate(trace.outputs)]
        flags = [check.failed for check in trace.checks]
        results = list(dict.fromkeys([*flags, *(expr for expr, _ in outputs)]))
        *starts, self._block_bytes = accumulate((round_up(expr.nbytes, SPACING) for expr in results), initial=0)
        self._starts = dict(zip(results, starts, strict=True))
        self._outputs = [(self._starts[expr], form, i in state) for i, (expr, form) in enumerate(outputs)]

        read = _inputs_of(results)
        checked = _inputs_of(flags)
        self._inlets = {i: Inlet(gpu, form) for i, (expr, form) in enumerate(trace.inputs) if expr in read}
        self._evidence = [i for i, (expr, _) in enumerate(trace.inputs) if expr in checked]

        stages, data = to_stages([trace.inputs[i][0] for i in self._inlets], results)
        waves = in_waves(stages)
        self._stages = [stage for wave in waves for stage in wave]
        with gpu.activate():
            self._data = [gpu.xp.asarray(array) for array in data]
        basics = Basics(loop_launch, transpose_launch, partial(_view, gpu))
        self._launches = {stage: launches_of(stage, basics) for stage in self._stages}
        self._arena_bytes = place_buffers(waves)
        self._arena = gpu.arena()
        self._ring = Ring(gpu, self._block_bytes) if trace.state else None
        self._graphs = Graphs(gpu, [self._piece(wave) for wave in waves])

    def _piece(self, wave: Wave) -> Piece:
        launches: Iterable[Launch | Callback] = (x for stage in wave for x in self._launches[stage])
        if len(wave) > 1:
            launches = joined(cast(Iterable[Launch], launches))
        calls = [Threads(self._gpu, x) if isinstance(x, Launch) else x for x in launches]
        return Piece(not isinstance(wave[0].head, Fallback), calls)

    @cached_property
    def _calls(self) -> list[list[Callback]]:
        """Of each stage apart."""
        return [self._piece([stage]).calls for stage in self._stages]

    def _bases(self, inputs: Sequence[Value], block: Any) -> tuple[int, ...]:
        addresses = [inlet.address(inputs[i]) for i, inlet in self._inlets.items()]
        data = [array.data.ptr for array in self._data]
        results = [block.ptr + start for start in self._starts.values()]
        return (*[0] * ARENA_SLOT, self._arena.address(self._arena_bytes), *data, *addresses, *results)

    def _run(self, inputs: Sequence[Value], launch: Callable[[tuple[int, ...]], None]) -> list[Value]:
        verdicts.hear()
        for x in inputs:
            if type(x) is Placed and x.doubtful:  # an update must not use the gradients of a run that was refused
                x.confirm()
        gpu = self._gpu
        with gpu.lock, gpu.activate():
            block = self._ring.take() if self._ring else gpu.cuda.alloc(self._block_bytes or SPACING)
            launch(self._bases(inputs, block))
            verdict = self._verdict(inputs, block) if self._checks else None
        return [Placed(gpu, block, start, form, verdict, is_state) for start, form, is_state in self._outputs]

    def _verdict(self, inputs: Sequence[Value], block: Any) -> Verdict:
        """Start to copy the flags, which come first in the block, to the host."""
        cuda = self._gpu.cuda
        nbytes = len(self._checks) * SPACING
        pinned = cuda.alloc_pinned_memory(nbytes)
        block.copy_to_host_async(pinned.ptr, nbytes)
        flags = np.frombuffer(pinned, FLOAT32, nbytes // FLOAT32.itemsize)[:: SPACING // FLOAT32.itemsize]
        evidence = {i: inputs[i] for i in self._evidence}
        return Verdict(flags, cuda.Stream.null.record(), partial(self._refuse, evidence))

    def _refuse(self, evidence: Mapping[int, Value], check: int) -> None:
        try:
            self._checks[check].refuse(evidence)
        except RuntimeError as error:
            error.add_note(f"{self._gpu.device} found this after that run had returned. The run updated no weights")
            raise

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        return self._run(inputs, self._graphs.launch)

    @cached_property
    def _lines(self) -> list[StageInfo]:
        functions = [[ptx.entry(x) for x in own if isinstance(x, Launch)] for own in self._launches.values()]
        return describe(self._stages, functions)

    def explain(self) -> list[StageInfo]:
        return self._lines

    def profile(self, inputs: Sequence[Value]) -> tuple[list[Value], list[float]]:
        """As plain launches, with an event after each stage."""
        cuda = self._gpu.cuda
        events = []

        def launch(bases: Sequence[int]) -> None:
            events.append(cuda.Stream.null.record())
            for calls in self._calls:
                launch_all(calls, bases)
                events.append(cuda.Stream.null.record())

        outputs = self._run(inputs, launch)
        events[-1].synchronize()
        return outputs, [cuda.get_elapsed_time(*pair) / 1000 for pair in pairwise(events)]
