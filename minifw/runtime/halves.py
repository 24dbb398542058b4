"""A net that pauses between its forward and its backward pass, for a caller that computes the loss by itself.

It is planned as a whole, so it fuses, recomputes and shares memory as any training net does.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from minifw import tuning
from minifw.backends.cpu.halves import Halves, Pause
from minifw.backends.interface import Check, Trace
from minifw.backends.registry import backend_for
from minifw.backends.values import Value
from minifw.compiler.ir.expressions import ArrayView, Expr, Fallback, Label, Result
from minifw.proto.caffe2_pb2 import NetDef
from minifw.runtime.compiling import Tracing, own_copy
from minifw.runtime.cutting import cut_into_segments
from minifw.runtime.graph import Tensor
from minifw.runtime.segment import PlanCache, Segment
from minifw.runtime.shared_plans import refuse_data
from minifw.system.devices import CPU
from minifw.system.threads import thread_count


class HalvedPlan(NamedTuple):
    halves: Halves
    inputs: list[str]


def _pause(results: Sequence[Expr], label: Label) -> Fallback:
    """Its work keeps it in its place, behind all that the first half has traced."""
    layouts = [ArrayView((expr.size,), (1,), 0) for expr in results]
    call = Fallback(lambda _: [], tuple(expr.whole for expr in results), layouts, "it pauses", tuning.SMALL_WORK)
    call.label = label
    return call


class HalvedNet:
    """For one segment on the CPU, without random operators.

    The operators at `given` only stand in for what the caller gives the second half, by having outputs of those types.
    All results are row-major. No stage reads those of the first half, so the caller may change them. Data that is
    refused gets an error that names nothing.
    """

    def __init__(
        self, net: NetDef, given: range, results: Sequence[str], later_results: Sequence[str], changing: Collection[str]
    ) -> None:
        [segment] = cut_into_segments(net, changing=changing)
        assert isinstance(segment, Segment) and not segment.random
        self._segment = segment
        self._given = given
        self._results = results
        self._later_results = later_results
        self._settings = [name for name in segment.inputs if name in segment.shape_inputs and name in changing]
        self._plans = PlanCache[HalvedPlan](tuning.MAX_SHARED_PLANS)

    def plan(self, scope: Mapping[str, Value]) -> HalvedPlan:
        segment = self._segment
        values = [scope[name] for name in segment.inputs]
        key: list[Hashable] = [thread_count(), *(value.form for value in values)]
        key += [segment.setting_key(name, scope[name]) for name in self._settings]
        return self._plans.get(whole := tuple(key)) or self._plans.add(whole, partial(self._make_plan, values))

    def _make_plan(self, values: Sequence[Value]) -> HalvedPlan:
        nodes, _, last = self._segment.graph(self._segment.input_tensors(values))
        tracing = Tracing(nodes, backend_for(CPU))
        inputs = tracing.inputs
        labels = {y: label for node, label in zip(nodes, tracing.labels, strict=True) for y in node.outputs}

        def stored(y: Tensor) -> Expr:
            y.row_major = True
            return tracing.output(y, labels[y])

        tracing.run(range(self._given.start))
        outputs = [(own_copy(stored(last[name]), labels[last[name]]), last[name].form) for name in self._results]
        checks = [Check(failed, refuse_data) for failed, _ in tracing.checks()]
        label = tracing.labels[self._given.start]
        pause = _pause([*(expr for expr, _ in outputs), *(check.failed for check in checks)], label)
        for i, position in enumerate(self._given):
            [x] = nodes[position].outputs
            given = Result(pause, i, x.type.shape, x.type.dtype)
            given.label = label
            tracing.give(x, given)
            outputs.append((given, x.form))

        later: dict[Tensor, Any] = dict.fromkeys(last[name] for name in self._later_results)
        for position in range(self._given.stop, len(nodes)):
            tracing.run(range(position, position + 1))
            later.update((y, stored(y)) for y in nodes[position].outputs if y in later)  # now, to keep its place
        taken = {expr for expr, _ in outputs} | {check.failed for check in checks}
        for y, expr in later.items():
            outputs.append((own_copy(expr, labels[y]) if expr in taken else expr, y.form))
            taken.add(expr)
        trace = Trace([(expr, x.form) for x, expr in inputs.items()], outputs, checks)
        return HalvedPlan(Halves(trace, Pause(pause, len(self._results), len(self._given))), [x.name for x in inputs])
