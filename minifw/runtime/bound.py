"""A segment with its weights fixed, for serving: it stores only what is asked for, and keeps no recipe."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial

from minifw.backends.interface import Run
from minifw.backends.values import Value
from minifw.runtime.plan import Plan
from minifw.runtime.random_keys import Draw, Streams, draw_keys, key_value
from minifw.runtime.segment import PlanCache, Segment, input_tensor

Scope = dict[str, Value]
"""The values of one call, by blob."""


class BoundSegment:
    def __init__(
        self, segment: Segment, fixed: Mapping[str, Value], wanted: Sequence[str], for_user: Collection[str]
    ) -> None:
        """Inputs that are not `fixed` come from the scope. `for_user` are the `wanted` blobs that leave the net."""
        self.segment = segment
        self._fixed = {name: fixed[name] for name in segment.inputs if name in fixed}
        self._reads = [name for name in segment.inputs if name not in fixed]
        self._described = [name for name in self._reads if name in segment.shape_inputs]
        self._writes = list(enumerate(wanted))
        self._for_user = for_user
        self._draws = any(call.op.draws for call in segment.random)
        self._plans = PlanCache[Run]()

    def run(self, scope: Scope, streams: Streams, draws: list[Draw]) -> None:
        """A small net takes microseconds, so this loops where a comprehension or a `zip` would cost a tenth of one."""
        given = []
        key: tuple[Hashable, ...] = ()
        for name in self._reads:
            given.append(value := scope[name])
            key += (value.form,)
        for name in self._described:
            key += (input_tensor(name, scope[name], with_elements=True).type,)
        plan = self._plans.get(key) or self._plans.add(key, partial(self._bind, scope))
        if self._draws:
            given += draw_keys(self.segment, streams, draws)
        results = plan(given)
        for i, name in self._writes:
            scope[name] = results[i]

    def _bind(self, scope: Scope) -> Run:
        segment = self.segment
        values = [self._fixed.get(name) or scope[name].frozen() for name in segment.inputs]
        nodes, inputs, last = segment.graph(segment.input_tensors(values))
        for _, name in self._writes:
            last[name].row_major = name in self._for_user
        plan = Plan(nodes, inputs, [last[name] for _, name in self._writes], compiled=True)
        varying = [i for i, name in enumerate(segment.inputs) if name not in self._fixed]
        if self._draws:
            varying += range(len(values), len(inputs))
        return plan.bind(values + [key_value(0)] * len(segment.random), varying)
