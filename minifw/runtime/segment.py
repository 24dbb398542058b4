"""A stretch of a net that is planned as a whole, once the forms of its inputs are known."""

import gc
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import NamedTuple, TypeVar

from minifw import tuning
from minifw.backends.registry import backend_for
from minifw.backends.values import Value
from minifw.ops.shape_rules import MAX_RANK
from minifw.proto.nets import free_blobs
from minifw.runtime.graph import Call, Node, Tensor
from minifw.runtime.inferring import build_graph
from minifw.runtime.plan import deserves_kernels
from minifw.runtime.replay import SegmentPlan
from minifw.runtime.row_work import keeps_rows
from minifw.system.devices import CPU
from minifw.system.locks import planning
from minifw.system.threads import thread_count
from minifw.tensor_types import INT64, OPAQUE, UINT32, TensorType

MAX_SHAPE_ELEMENTS = 4096 * MAX_RANK
KEY_TYPE = TensorType((2,), UINT32)
_form = attrgetter("form")

T = TypeVar("T")


def input_tensor(name: str, value: Value, with_elements: bool = False) -> Tensor:
    form = value.form
    kind = form.type
    if with_elements and kind != OPAQUE and kind.size <= MAX_SHAPE_ELEMENTS:
        kind = TensorType.holding(backend_for(form.device).download(value), kind.quantization)
    return Tensor(name, kind, form.device, form.strides)


def _elements_key(value: Value) -> Hashable:
    """What tells the values of a setting apart. As bytes, -0.0 differs from 0.0, and NaN equals itself."""
    form = value.form
    if form.type.dtype.kind not in "biuf":
        return input_tensor("", value, with_elements=True).type.value
    if form.type.size > MAX_SHAPE_ELEMENTS:
        return None
    return (value.data if form.device == CPU else backend_for(form.device).download(value)).tobytes()


@contextmanager
def _without_collections() -> Iterator[None]:
    """Planning makes many objects and no garbage in cycles, so the collector would take a third of its time in vain."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _leading_to_state(nodes: Sequence[Node], state: Collection[str]) -> set[Node]:
    """Those that write a state, and the gradients that they follow from."""
    found = set()
    used: set[Tensor] = set()
    for node in reversed(nodes):
        writes_state = any(y.name in state for y in node.outputs)
        if writes_state or not used.isdisjoint(node.outputs):
            used.update(node.inputs)
            if writes_state or node.call.hints.is_gradient:
                found.add(node)
    return found


class PlanCache(dict[Hashable, T]):
    """The newest plans of one segment."""

    def __init__(self, most: int | None = None) -> None:
        self._most = most

    def add(self, key: Hashable, make: Callable[[], T]) -> T:
        """Threads that meet here make one plan between them."""
        with planning, _without_collections():
            plan = self[key] = self.get(key) or make()
            while len(self) > (self._most or tuning.MAX_PLANS):
                del self[next(iter(self))]
        return plan


class Graph(NamedTuple):
    nodes: list[Node]
    inputs: list[Tensor]
    """One for each of the segment's inputs, and then a key for each of its random operators."""
    last: dict[str, Tensor]
    """The final tensor of each blob that the segment writes."""


class Segment:
    """Operators without side effects, whose shapes all follow from the segment's inputs."""

    def __init__(self, calls: list[Call], position: int, one_off: bool) -> None:
        self.calls = calls
        self.position = position
        """Among the parts of its net."""
        self.one_off = one_off
        self.inputs = free_blobs(call.definition for call in calls)
        self.outputs = list(dict.fromkeys(name for call in calls for name in call.outputs))
        self.random = [call for call in calls if call.op.traits.random]
        updated = {name for call in calls for name in call.updated_tables}
        self.tables = [i for i, name in enumerate(self.inputs) if name in updated]
        """The positions of the inputs that it updates row by row."""
        self.needed: Collection[str] = ()
        """Outputs that the rest of the net, its next run or its caller reads."""
        self.net_writes: Collection[str] = self.outputs
        self.constants: Collection[str] = ()
        """Blobs that the net declares to be its weights."""
        self.is_repeated = False
        """It is a block of which the net has several."""
        first_readers = {name: call for call in reversed(calls) for name in call.inputs}
        self.counted = [name for name in self.inputs if name in first_readers[name].counted]
        """Its inputs whose sizes may depend on data, so that they seldom recur."""
        self.by_rows = False
        """Its operators may treat each row of those apart."""
        self.takes_any_sizes = calls[0].is_ragged and not one_off
        """One plan serves inputs of all forms."""
        self._settings = {name for call in calls for name in call.described}
        self.shape_inputs = self._settings.union(*(call.tensors_or_shapes for call in calls))
        """The blobs on whose elements a plan may depend."""
        self._described = [i for i, name in enumerate(self.inputs) if name in self.shape_inputs]
        self._plans = PlanCache[SegmentPlan]()

    def plan(self, values: Sequence[Value], pinned: frozenset[str] = frozenset()) -> SegmentPlan:
        """The plan for these inputs, which stores the `pinned` blobs beside the usual ones."""
        key: tuple[Hashable, ...] = (thread_count(), pinned, *(() if self.takes_any_sizes else map(_form, values)))
        for i in self._described:
            key += (self.setting_key(self.inputs[i], values[i]),)
        return self._plans.get(key) or self._plans.add(key, lambda: self.make_plan(self.input_tensors(values), pinned))

    def input_tensors(self, values: Sequence[Value]) -> list[Tensor]:
        pairs = zip(self.inputs, values, strict=False)
        return [input_tensor(name, value, self.is_setting(name, value.form.type)) for name, value in pairs]

    def is_setting(self, name: str, x: TensorType) -> bool:
        return name in self._settings or (name in self.shape_inputs and x.dtype == INT64)

    def setting_key(self, name: str, value: Value) -> Hashable:
        """The elements of an input, if a plan depends on them."""
        return _elements_key(value) if self.is_setting(name, value.form.type) else None

    def graph(self, inputs: list[Tensor]) -> Graph:
        for x in inputs:
            x.steady = x.name not in self.net_writes
            x.is_constant = x.name in self.constants
        scope = {x.name: x for x in inputs}
        nodes = build_graph(self.calls, scope)
        keys = []
        for node in nodes:
            if node.call.op.traits.random:
                node.key = Tensor("random key", KEY_TYPE, CPU)
                keys.append(node.key)
        return Graph(nodes, inputs + keys, {name: scope[name] for name in self.outputs})

    def compiles(self, graph: Graph) -> bool:
        """Small work that will not recur stays on the definitions."""
        if self.calls[0].sees_ids:
            return self.calls[0].is_ragged and (not self.one_off or deserves_kernels(graph.nodes))
        recurs = not self.counted or (self.by_rows and keeps_rows(graph.nodes))
        return (recurs and not self.one_off) or deserves_kernels(graph.nodes)

    def make_plan(self, inputs: list[Tensor], pinned: Collection[str] = ()) -> SegmentPlan:
        graph = self.graph(inputs)
        compiled = self.compiles(graph)
        may_replay = compiled and not self.calls[0].is_ragged
        stored = {*pinned, *(self._worth_storing(graph) if may_replay else self.outputs)}
        with planning:
            return SegmentPlan(graph.nodes, graph.inputs, graph.last, stored, pinned, compiled)

    def _worth_storing(self, graph: Graph) -> Iterator[str]:
        read = {x for node in graph.nodes for x in node.inputs}
        updating = _leading_to_state(graph.nodes, set(self.inputs))
        for node in graph.nodes:
            # What an operator gives beside its main result or a state, such as the gradient of the images or
            # a dropout mask, is rarely fetched.
            main = node.outputs[0]
            by_products = main in read or main.name in self.needed or node in updating
            for y in node.outputs:
                is_result = y not in read and not by_products
                if graph.last[y.name] is y and (is_result or y.name in self.needed or y.type.size <= 1):
                    yield y.name


Part = Segment | Call
"""Of a net: a segment, or between two of them an operator that runs alone."""


def calls_of(parts: Iterable[Part]) -> list[Call]:
    return [call for part in parts for call in (part.calls if isinstance(part, Segment) else [part])]
