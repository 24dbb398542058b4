"""A plan: the steps that take a graph's inputs to the tensors that a run stores."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from minifw.planner.backend import Backends, Bound, Step, StepInfo
from minifw.planner.definitions import DefinitionStep
from minifw.planner.graph import Node, Tensor
from minifw.planner.row_updates import RowLog, RowUpdateStep
from minifw.planner.values import Value
from minifw.proto.devices import CPU

LARGE_WORK = 4_000_000
"""Operations from which work that is run only once repays compiling kernels for it."""


def deserves_kernels(nodes: Sequence[Node], backends: Backends) -> bool:
    """Whether one-off work is large, or asks for a tuned algorithm."""
    return sum(node.work for node in nodes) >= LARGE_WORK or any(
        getattr(node.call.op, "exhaustive_search", False)
        or any(engine and engine in backends(node.call.device).algorithms for engine in node.call.engines)
        for node in nodes
    )


def wanted_outputs(runs: Sequence[Sequence[Node]], outputs: Iterable[Tensor]) -> list[Collection[Tensor]]:
    """For each run of nodes, the tensors that outlive it."""
    last_reader = {x: i for i, run in enumerate(runs) for node in run for x in node.reads}
    last_reader.update(dict.fromkeys(outputs, len(runs)))
    return [
        dict.fromkeys(y for node in run for y in node.outputs if last_reader.get(y, i) > i)
        for i, run in enumerate(runs)
    ]


def put_off(nodes: Sequence[Node], is_late: Callable[[Node], bool]) -> list[Node]:
    """Some nodes, with all that needs their results, behind the others. Neither kind then cuts the other's work."""
    late: set[Tensor] = set()
    for node in nodes:
        if is_late(node) or not late.isdisjoint(node.inputs):
            late.update(node.outputs)
    return sorted(nodes, key=lambda node: not late.isdisjoint(node.outputs))


def _definition_step(node: Node, backends: Backends) -> Step:
    return RowUpdateStep(node, backends) if node.updates_rows else DefinitionStep(node, backends)


def _choose_steps(nodes: Sequence[Node], outputs: Sequence[Tensor], backends: Backends) -> list[Step]:
    """Offer each run of nodes on one device to its back end. Tables change last, when the rest has been checked."""
    ordered = put_off(put_off(nodes, lambda node: node.call.device != CPU), lambda node: node.updates_rows)
    runs = [list(run) for _, run in groupby(ordered, lambda node: (node.call.device, node.updates_rows))]
    steps: list[Step] = []
    for run, wanted in zip(runs, wanted_outputs(runs, outputs), strict=True):
        if run[0].updates_rows:
            steps += [RowUpdateStep(node, backends) for node in run]
        else:
            steps += backends(run[0].call.device).tune(run, wanted)
    return steps


class Plan:
    def __init__(
        self, nodes: Sequence[Node], inputs: list[Tensor], outputs: list[Tensor], backends: Backends, tuned: bool
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.steps: list[Step] = (
            _choose_steps(nodes, outputs, backends) if tuned else [_definition_step(node, backends) for node in nodes]
        )
        slots = {x: i for i, x in enumerate([*inputs, *(y for step in self.steps for y in step.outputs)])}
        last_use = {x: i for i, step in enumerate(self.steps) for x in (*step.inputs, *step.outputs)}
        self._reads = [[slots[x] for x in step.inputs] for step in self.steps]
        self._frees: list[list[int]] = [[] for _ in self.steps]
        for x in last_use.keys() - set(outputs):
            self._frees[last_use[x]].append(slots[x])
        self._results = [slots[y] for y in outputs]
        self.updates_rows = any(isinstance(step, RowUpdateStep) for step in self.steps)
        lone = len(self.steps) == 1 and not self.updates_rows
        if lone and (self.steps[0].inputs, self.steps[0].outputs) == (inputs, outputs):
            self.run = self.steps[0].run  # type: ignore[method-assign, assignment]

    def run(
        self, inputs: Sequence[Value], seconds: list[float] | None = None, rows: RowLog | None = None
    ) -> Sequence[Value]:
        """With a list, append the time of each line of `explain`. With a log, tables may be overwritten."""
        slots = dict(enumerate(inputs))
        filled = len(inputs)
        for step, reads, frees in zip(self.steps, self._reads, self._frees, strict=True):
            values = [slots[i] for i in reads]
            if isinstance(step, RowUpdateStep):
                step = step.in_a_run(rows, last_uses=[slot in frees for slot in reads])
            if seconds is None:
                results = step.run(values)
            else:
                results, times = step.profile(values)
                seconds += times
            slots.update(enumerate(results, filled))
            filled += len(results)
            for i in frees:
                del slots[i]
        return [slots[i] for i in self._results]

    def bind(self, inputs: Sequence[Value], varying: Sequence[int]) -> Bound | None:
        """The quickest way to run on these inputs again and again, with other elements in those at `varying`."""
        bind = getattr(self.steps[0], "bind", None) if len(self.steps) == 1 else None
        if bind is None or self.steps[0].outputs != self.outputs:
            return None
        bound: Bound | None = bind([inputs[i] for i in self._reads[0]], [self._reads[0].index(i) for i in varying])
        return bound

    def explain(self) -> list[StepInfo]:
        return [line for step in self.steps for line in step.explain()]

    def profile(self, inputs: Sequence[Value], rows: RowLog | None = None) -> tuple[Sequence[Value], list[StepInfo]]:
        seconds: list[float] = []
        outputs = Plan.run(self, inputs, seconds, rows)
        return outputs, [replace(line, seconds=time) for line, time in zip(self.explain(), seconds, strict=True)]
