"""A segment with its weights fixed, for serving: it stores only what is asked for, and keeps no recipe."""

import hashlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from minifw import tuning
from minifw.backends.interface import Run
from minifw.backends.values import Value
from minifw.ops.errors import OperatorError
from minifw.runtime.definitions import known_value
from minifw.runtime.random_keys import Draw, Streams, draw_keys, key_value
from minifw.runtime.repeats import kind_of, wiring
from minifw.runtime.segment import PlanCache, Segment
from minifw.runtime.shared_plans import SharedPlan, SharedPlans, make_plan
from minifw.system.threads import thread_count

Scope = dict[str, Value]
"""The values of one call, by blob."""


def _described(segment: Segment, name: str, value: Value) -> Hashable:
    """All that a plan depends on, in terms that are the same in every process."""
    form = value.form
    kind = form.type
    elements = segment.setting_key(name, value)
    return kind.shape, kind.dtype.str, kind.quantization, form.device.kind, form.strides, elements


class _Binding(NamedTuple):
    run: Run
    computed: list[tuple[int, str]]
    """The position among its results, and the name, of each wanted blob that a run gives."""
    known: Scope


class BoundSegment:
    def __init__(
        self,
        segment: Segment,
        fixed: Mapping[str, Value],
        wanted: Sequence[str],
        row_major: Collection[str],
        shared: dict[bytes, SharedPlans],
    ) -> None:
        """Inputs that are not `fixed` come from the scope. `wanted` blobs that are `row_major` get no private layout.

        `shared` has the plans of the net's segments, by their structure.
        """
        self.segment = segment
        self._fixed = {name: fixed[name] for name in segment.inputs if name in fixed}
        self._reads = [name for name in segment.inputs if name not in fixed]
        self._settings = [name for name in self._reads if name in segment.shape_inputs]
        self._wanted = wanted
        self._row_major = row_major
        self._draws = any(call.op.draws for call in segment.random)
        self._bindings = PlanCache[_Binding](tuning.MAX_SHARED_PLANS)
        structure = self._structure()
        self._plans = shared.setdefault(structure, SharedPlans(structure, segment.calls))

    def _structure(self) -> bytes:
        """A digest of all that its plans depend on, but for the varying inputs."""
        segment = self.segment
        ops = [call.definition for call in segment.calls]
        calls = [(kind_of(call.definition), call.is_evaluated, call.sees_ids, call.device) for call in segment.calls]
        roles = segment.shape_inputs, segment.net_writes, segment.constants
        inputs = [[name in role for role in roles] for name in segment.inputs]
        fixed = [
            (i, _described(segment, name, self._fixed[name]))
            for i, name in enumerate(segment.inputs)
            if name in self._fixed
        ]
        positions = {name: i for i, name in enumerate(segment.outputs)}
        outputs = [(positions[name], name in self._row_major) for name in self._wanted]
        described = (
            calls,
            wiring(ops),
            inputs,
            fixed,
            outputs,
            bool(segment.counted),
            segment.by_rows,
            segment.takes_any_sizes,
        )
        return hashlib.sha256(repr(described).encode()).digest()

    def run(self, scope: Scope, streams: Streams, draws: list[Draw]) -> None:
        """A small net takes microseconds, so this loops where a comprehension or a `zip` would cost a tenth of one."""
        given = []
        key: tuple[Hashable, ...] = (thread_count(),)
        for name in self._reads:
            given.append(value := scope[name])
            key += (value.form,)
        for name in self._settings:
            key += (self.segment.setting_key(name, scope[name]),)
        if self.segment.takes_any_sizes:
            key = key[:1]
        run, computed, known = self._bindings.get(key) or self._bindings.add(key, partial(self._bind, scope))
        if self._draws:
            given += draw_keys(self.segment, streams, draws)
        try:
            results = run(given)
        except OperatorError:
            self._say_why(scope, given)
            raise
        for i, name in computed:
            scope[name] = results[i]
        if known:
            scope.update(known)

    def _inputs(self, scope: Scope) -> list[Value]:
        return [self._fixed.get(name) or scope[name].frozen() for name in self.segment.inputs]

    def _plan(self, values: Sequence[Value], on_definitions: bool = False) -> SharedPlan:
        graph = self.segment.graph(self.segment.input_tensors(values))
        for name in self._wanted:
            graph.last[name].row_major = name in self._row_major
        outputs = [graph.last[name] for name in self._wanted]
        return make_plan(graph, outputs, self.segment.compiles(graph) and not on_definitions)

    def _bound(self, plan: SharedPlan, values: list[Value]) -> Run:
        keys = [key_value(0)] * len(self.segment.random)
        varying = [i for i, name in enumerate(self.segment.inputs) if name not in self._fixed]
        if self._draws:
            varying += range(len(values), len(values) + len(keys))
        return plan.bind(values + keys, varying)

    def _bind(self, scope: Scope) -> _Binding:
        values = self._inputs(scope)
        sizes = tuple(_described(self.segment, name, scope[name]) for name in self._reads)
        plan = self._plans.get(sizes, partial(self._plan, values))
        computed = [name for i, name in enumerate(self._wanted) if i not in plan.known]
        known = {self._wanted[i]: known_value(y) for i, y in plan.known.items()}
        return _Binding(self._bound(plan, values), list(enumerate(computed)), known)

    def _say_why(self, scope: Scope, given: Sequence[Value]) -> None:
        """A shared plan has another segment's names, or none. This one's definitions raise the error with its own."""
        values = self._inputs(scope)
        try:
            self._bound(self._plan(values, on_definitions=True), values)(given)
        except OperatorError as error:
            raise error from error.__cause__
