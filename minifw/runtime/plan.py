"""A plan: the executables that take a graph's inputs to the tensors that a run stores."""

from collections.abc import Sequence
from dataclasses import replace

from minifw import tuning
from minifw.backends.interface import Report, Runner
from minifw.backends.registry import backend_for
from minifw.backends.stage_info import StageInfo
from minifw.backends.values import Value
from minifw.runtime.graph import Call, Node, Tensor
from minifw.runtime.partition import interpreted, partition
from minifw.runtime.ragged import Ragged
from minifw.runtime.row_updates import Permit, RowLog


def deserves_kernels(nodes: Sequence[Node]) -> bool:
    """Whether one-off work is large, or asks for one of a back end's algorithms."""

    def asks(call: Call) -> bool:
        return call.hints.searches or any(name and name in backend_for(call.device).algorithms for name in call.engines)

    return sum(node.work for node in nodes) >= tuning.LARGE_WORK or any(asks(node.call) for node in nodes)


class Plan(Runner):
    """Unless it is `compiled`, each operator runs its definition."""

    def __init__(self, nodes: Sequence[Node], inputs: list[Tensor], outputs: list[Tensor], compiled: bool) -> None:
        self.inputs = inputs
        self.outputs = outputs
        wired = list(partition(nodes, outputs) if compiled else map(interpreted, nodes))
        self.executables = [each.executable for each in wired]
        self.updates_rows = any(
            node.updates_rows or (node.call.is_ragged and node.call.updated_tables) for node in nodes
        )
        # A run keeps its values in numbered slots: the inputs, and then each executable's outputs.
        slots = {x: i for i, x in enumerate([*inputs, *(y for each in wired for y in each.outputs)])}
        self._reads = [[slots[x] for x in each.inputs] for each in wired]
        self._results = [slots[y] for y in outputs]
        self._first_count = len(wired[0].outputs) if wired else 0
        last_use = {x: i for i, each in enumerate(wired) for x in (*each.inputs, *each.outputs)}
        self._frees: list[list[int]] = [[] for _ in wired]
        for x in last_use.keys() - set(outputs):
            self._frees[last_use[x]].append(slots[x])
        self._spent = [
            [slots[x] in frees and not x.remembered for x in each.inputs]
            for each, frees in zip(wired, self._frees, strict=True)
        ]
        is_lone = len(wired) == 1 and wired[0].outputs == outputs
        if is_lone and wired[0].inputs == inputs:  # which saves a small net a tenth of its time
            lone = self.executables[0]
            spent = self._spent[0]
            if not self.updates_rows:
                self.run = lone.run  # type: ignore[method-assign, assignment]
            elif type(lone) is Ragged:
                self.run = lambda inputs, rows=None: lone.run(inputs, Permit(rows, spent))  # type: ignore[method-assign, assignment, misc]
        self.runner: tuple[Runner, list[int]] | None = None
        """The one executable that does all its work, if there is one, and the inputs that it reads, once each."""
        if is_lone and not self.updates_rows and len({*self._reads[0]}) == len(self._reads[0]):
            self.runner = self.executables[0], self._reads[0]

    def run(
        self, inputs: Sequence[Value], rows: RowLog | None = None, seconds: list[float] | None = None
    ) -> Sequence[Value]:
        """With a log of rows, tables may be overwritten. With a list, append the time of each stage of `explain`."""
        slots = dict(enumerate(inputs))
        filled = len(inputs)
        for executable, reads, frees, spent in zip(
            self.executables, self._reads, self._frees, self._spent, strict=True
        ):
            values = [slots[i] for i in reads]
            permit = [Permit(rows, spent)] if type(executable) is Ragged else []
            if seconds is None:
                results = executable.run(values, *permit)
            else:
                results, times = executable.profile(values, *permit)
                seconds += times
            slots.update(enumerate(results, filled))
            filled += len(results)
            for i in frees:
                del slots[i]
        return [slots[i] for i in self._results]

    def run_in_steps(self, inputs: Sequence[Value], steps: Sequence[Sequence[int]], report: Report) -> Sequence[Value]:
        """As an executable's, if the first does all the work, and any others only give what planning found."""
        if not self._reads or any(self._reads[1:]):
            return self.run(inputs)
        first, *others = self.executables
        known = [y for executable in others for y in executable.run([])]

        def in_order(results: Sequence[Value]) -> list[Value]:
            slots = [*inputs, *results[: self._first_count], *known]
            return [slots[i] for i in self._results]

        positions = [[self._results[i] - len(inputs) for i in step] for step in steps]
        own = [[i for i in step if 0 <= i < self._first_count] for step in positions]
        return in_order(first.run_in_steps([inputs[i] for i in self._reads[0]], own, lambda ys: report(in_order(ys))))

    def explain(self) -> list[StageInfo]:
        return [line for executable in self.executables for line in executable.explain()]

    def profile(self, inputs: Sequence[Value], rows: RowLog | None) -> tuple[Sequence[Value], list[StageInfo]]:
        seconds: list[float] = []
        outputs = Plan.run(self, inputs, rows, seconds)
        return outputs, [replace(line, seconds=time) for line, time in zip(self.explain(), seconds, strict=True)]
