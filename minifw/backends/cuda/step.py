"""The plan step that runs a stretch of a net on a GPU's kernels."""

from collections.abc import Collection, Sequence
from functools import partial, reduce
from itertools import groupby
from typing import Any

import numpy as np

from minifw.backends.cuda import verdicts
from minifw.backends.cuda.executable import SPACING, Executable
from minifw.backends.cuda.gpu import Gpu, Placed
from minifw.backends.cuda.lowering import GpuLowering
from minifw.ops.errors import OperatorError
from minifw.planner import expressions as ex
from minifw.planner.backend import Step, StepInfo
from minifw.planner.definitions import DefinitionStep
from minifw.planner.expressions import Expr
from minifw.planner.graph import Node, Tensor
from minifw.planner.layouts import memory_order
from minifw.planner.plan import Plan, put_off, wanted_outputs
from minifw.planner.symbolic import Symbolic
from minifw.planner.tracer import Tracer
from minifw.planner.tracing import Trace, trace
from minifw.planner.values import Value
from minifw.proto.devices import CPU

MOVES = 3
"""An input that has been fed this often gets a fixed place, so that the graphs do not depend on its address."""


def _stays_on_gpu(node: Node) -> bool:
    """It needs nothing of the host as it runs, other than inputs that can be copied over beforehand."""
    call = node.call
    return (
        all(x.type.dtype.kind in "biuf" and x.device in (call.device, CPU) for x in (*node.inputs, *node.outputs))
        and all(y.device != CPU or y.type.value is not None for y in node.outputs)
        and not any(call.inputs_in(call.op.traits.host))
    )


def steps_for(gpu: Gpu, nodes: Sequence[Node], wanted: Collection[Tensor]) -> list[Step]:
    runs = [list(run) for _, run in groupby(put_off(nodes, _stays_on_gpu), _stays_on_gpu)]
    steps: list[Step] = []
    for run, outputs in zip(runs, wanted_outputs(runs, wanted), strict=True):
        steps += (
            [GpuStep(gpu, run, outputs)] if _stays_on_gpu(run[0]) else [DefinitionStep(n, gpu.backends) for n in run]
        )
    return steps


def _sources(roots: Collection[Expr]) -> set[Expr]:
    return {expr for expr in ex.reachable(roots, lambda _: False) if expr.kind == ex.INPUT}


def _guarded_state(xp: Tracer, traced: Trace, nodes: Sequence[Node]) -> dict[Tensor, Expr]:
    """The outputs that take an input's place, each as that input if a check fails. So a refused run loses nothing."""
    if not traced.checks:
        return {}
    passed = reduce(xp.maximum, (Symbolic(xp, flag, ()) for flag in traced.checks)) == 0
    before, guarded = {(x.name, x.type, x.device): x for x in traced.inputs if x.type.size}, {}
    for node in nodes:
        xp.node = node
        for y in filter(traced.outputs.__contains__, node.outputs):
            if x := before.get((y.name, y.type, y.device)):
                old = Symbolic(xp, traced.inputs[x], x.type.shape, x.strides)
                new = Symbolic(xp, traced.outputs[y], y.type.shape, y.strides)
                guarded[y] = xp.where(passed, new, old).dense(memory_order(new.strides)).expr
    return guarded


class _Inlet:
    """Where one input comes in. A value from the CPU, or one that is fed for every run, is copied to a fixed place."""

    def __init__(self, gpu: Gpu, x: Tensor) -> None:
        self.gpu, self.nbytes = gpu, x.type.size * x.type.dtype.itemsize
        self.on_host, self.serial, self.moves = x.device == CPU, -1, 0
        self.place: Any = None
        self.last_address = 0

    def address(self, value: Value) -> int:
        if not self.on_host and value.address == self.last_address:  # such as a table whose rows were updated
            return value.address
        new, self.last_address = value.serial != self.serial, value.address
        self.moves += new
        if self.nbytes and (self.on_host or self.moves > MOVES):
            if self.place is None:
                self.place = self.gpu.cuda.alloc(self.nbytes)
            if new:
                source = self.gpu.xp.asarray(value.data.ravel("K")) if self.on_host else value.data
                self.place.copy_from_device_async(source.data, self.nbytes)
        self.serial = value.serial
        return value.address if self.place is None else int(self.place.ptr)


class GpuStep:
    def __init__(self, gpu: Gpu, nodes: Sequence[Node], wanted: Collection[Tensor]) -> None:
        traced = trace(nodes, {y for y in wanted if y.device != CPU}, lowering := GpuLowering(gpu))
        state = _guarded_state(Tracer(lowering), traced, nodes)
        inputs, outputs, self._checks = traced.inputs, traced.outputs | state, traced.checks
        known = [y for y in wanted if y.device == CPU]
        self.gpu, self.inputs, self.outputs = gpu, list(inputs), [*outputs, *known]
        self._known = [
            gpu.backends(CPU).adopt(np.array(y.type.value, y.type.dtype).reshape(y.type.shape)) for y in known
        ]
        self._position = {node: i for i, node in enumerate(nodes)}
        results, exprs = list(dict.fromkeys([*self._checks, *outputs.values()])), list(inputs.values())
        read, checked = _sources(results), _sources(self._checks)
        self._inlets = [(i, _Inlet(gpu, x)) for i, x in enumerate(self.inputs) if exprs[i] in read]
        self._evidence = [i for i, expr in enumerate(exprs) if expr in checked]
        self.executable = Executable(gpu, [exprs[i] for i, _ in self._inlets], results)
        self._results = [(self.executable.starts[expr], y.form, y in state) for y, expr in outputs.items()]

    def run(self, inputs: Sequence[Value], seconds: list[float] | None = None) -> list[Value]:
        verdicts.hear()
        for x in inputs:
            if type(x) is Placed and x.doubtful:  # an update must not use the gradients of a run that was refused
                x.confirm()
        gpu, verdict = self.gpu, None
        with gpu.lock, gpu.activate():
            addresses = [x.address if type(x := inputs[i]) is Placed else inlet.address(x) for i, inlet in self._inlets]
            if seconds is None:
                block = self.executable.run(addresses)
            else:
                block, seconds[:] = self.executable.profile(addresses)
            if self._checks:
                evidence = {i: inputs[i] for i in self._evidence}
                verdict = verdicts.Verdict(gpu.cuda, block, len(self._checks), SPACING, partial(self._refuse, evidence))
        placed = (Placed(gpu, block, start, form, verdict, is_state) for start, form, is_state in self._results)
        return [*placed, *self._known]

    def _refuse(self, evidence: dict[int, Value], check: int) -> None:
        """Let the definitions say what is wrong. Zeros do for the inputs that no check reads."""
        node = self._checks[check].node
        assert node
        inputs = [
            evidence.get(i) or self.gpu.backends(x.device).adopt(np.zeros(x.type.shape, x.type.dtype))
            for i, x in enumerate(self.inputs)
        ]
        nodes = list(self._position)[: self._position[node] + 1]
        try:
            Plan(nodes, self.inputs, [], self.gpu.backends, tuned=False).run(inputs)
            raise node.error("its data was refused")
        except OperatorError as error:
            error.add_note(f"{self.gpu.device} found this after that run had returned. The run updated no weights")
            raise

    def explain(self) -> list[StepInfo]:
        return [stage.describe(self._position) for stage in self.executable.stages]

    def profile(self, inputs: Sequence[Value]) -> tuple[list[Value], list[float]]:
        seconds: list[float] = []
        return self.run(inputs, seconds), seconds
