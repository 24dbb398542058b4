"""A net as segments, each of which is planned as a whole once the forms of its inputs are known."""

import gc
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter
from typing import Any

from minifw.ops.errors import OperatorError
from minifw.ops.schema import REGISTRY
from minifw.ops.types import MAX_RANK, OPAQUE, UINT32, TensorType
from minifw.planner.backend import Backends
from minifw.planner.graph import Call, Node, Tensor, build_graph
from minifw.planner.locks import planning
from minifw.planner.plan import deserves_kernels
from minifw.planner.replay import SegmentPlan
from minifw.planner.values import Value
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.devices import CPU

MAX_PLANS = 32
MAX_SHAPE_ELEMENTS = 4096 * MAX_RANK
KEY_TYPE = TensorType((2,), UINT32)
_form = attrgetter("form")


def free_names(calls: Sequence[Call]) -> list[str]:
    """The blobs that `calls` read before writing them, in order."""
    written: set[str] = set()
    free: dict[str, None] = {}
    for call in calls:
        free.update((name, None) for name in call.inputs if name not in written)
        written.update(call.outputs)
    return list(free)


def input_tensor(name: str, value: Value, backends: Backends, with_elements: bool = False) -> Tensor:
    kind = value.form.type
    if with_elements and kind != OPAQUE and kind.size <= MAX_SHAPE_ELEMENTS:
        kind = replace(kind, value=tuple(backends(value.form.device).download(value).ravel().tolist()))
    return Tensor(name, kind, value.form.device, value.form.strides)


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


class Segment:
    """Operators without side effects whose shapes all follow from the segment's inputs.

    A plan takes one value for each of `inputs`, then a key for each of `random`.
    """

    def __init__(self, calls: list[Call], backends: Backends, one_off: bool) -> None:
        self.calls, self.backends, self.one_off = calls, backends, one_off
        self.inputs = free_names(calls)
        self.outputs = list(dict.fromkeys(name for call in calls for name in call.outputs))
        self.random = [call for call in calls if call.op.traits.random]
        updated = {name for call in calls for name in call.updated_tables}
        self.tables = [i for i, name in enumerate(self.inputs) if name in updated]
        """The positions of the inputs that it updates row by row."""
        self.needed: Collection[str] = ()
        """Outputs that the rest of the net, its next run or its caller reads."""
        self.net_writes: Collection[str] = self.outputs
        self.shape_inputs = {name for call in calls for name in call.shape_inputs}
        self._described = [i for i, name in enumerate(self.inputs) if name in self.shape_inputs]
        self._plans: dict[tuple[Any, ...], SegmentPlan] = {}

    def plan(self, values: Sequence[Value], also: frozenset[str] = frozenset(), only: bool = False) -> SegmentPlan:
        """The plan for these inputs. It stores `also` beside the usual outputs, or `only` those."""
        key = (also, only, *map(_form, values))
        for i in self._described:
            key += (input_tensor("", values[i], self.backends, with_elements=True).type,)
        if (plan := self._plans.get(key)) is None:
            with planning, _without_collections():  # threads that meet here make one plan between them
                plan = self._plans.get(key) or self.make_plan(self.input_tensors(values), also, only)
                self._plans[key] = plan
                while len(self._plans) > MAX_PLANS:
                    del self._plans[next(iter(self._plans))]
        return plan

    def input_tensors(self, values: Sequence[Value]) -> list[Tensor]:
        pairs = enumerate(zip(self.inputs, values, strict=False))
        return [input_tensor(name, value, self.backends, i in self._described) for i, (name, value) in pairs]

    def make_plan(self, inputs: list[Tensor], also: Collection[str] = (), only: bool = False) -> SegmentPlan:
        for x in inputs:
            x.steady = x.name not in self.net_writes
        scope = {x.name: x for x in inputs}
        nodes = build_graph(self.calls, scope)
        keys = []
        for node in nodes:
            if node.call.op.traits.random:
                node.key = Tensor("random key", KEY_TYPE, CPU)
                keys.append(node.key)
        tuned = not self.one_off or deserves_kernels(nodes, self.backends)
        stored = set(also) if only else {*also, *(self._worth_storing(nodes, scope) if tuned else self.outputs)}
        last = {name: scope[name] for name in self.outputs}
        for y in last.values():
            y.row_major = only and y.name in stored
        with planning:
            return SegmentPlan(nodes, inputs + keys, last, stored, also, self.backends, tuned=tuned, replays=not only)

    def _worth_storing(self, nodes: Sequence[Node], last: dict[str, Tensor]) -> Iterator[str]:
        read = {x for node in nodes for x in node.inputs}
        state = set(self.inputs)
        for node in nodes:
            # What an operator gives beside its main result or a state, such as the gradient of the images or
            # a dropout mask, is rarely fetched.
            main = node.outputs[0]
            by_products = main in read or main.name in self.needed or any(y.name in state for y in node.outputs)
            for y in node.outputs:
                result = y not in read and not by_products
                if last[y.name] is y and (result or y.name in self.needed or y.type.size <= 1):
                    yield y.name


def _split(calls: Sequence[Call]) -> Iterator[list[Call] | Call]:
    """Runs of plannable calls, and between them the calls with side effects."""
    run: list[Call] = []
    computed: set[str] = set()  # written in this run, with elements that no shape rule knows
    for call in calls:
        traits = call.op.traits
        if run and (traits.effect or computed.intersection(call.shape_inputs)):
            yield run
            run, computed = [], set()
        if traits.effect:
            yield call
            continue
        run.append(call)
        for name, port in zip(call.outputs, call.op.output_ports, strict=True):
            (computed.discard if port in traits.constant_outputs.split() else computed.add)(name)
    if run:
        yield run


def read_calls(net: NetDef) -> list[Call]:
    """The net's operators, checked. Those that do not exist are all reported at once."""
    if len(unknown := sorted({op.type for op in net.op} - REGISTRY.keys())) > 1:
        raise OperatorError(f"net {net.name!r} uses operators that do not exist: {', '.join(map(repr, unknown))}")
    return [Call(op, net.device_option) for op in net.op]


class Program:
    """A net, independent of any workspace. `one_off` keeps small work on the definitions."""

    def __init__(self, net: NetDef, backends: Backends, one_off: bool = False) -> None:
        self.name, self.one_off = net.name, one_off
        self.calls = read_calls(net)
        self.inputs = free_names(self.calls)
        self.parts = [
            part if isinstance(part, Call) else Segment(part, backends, one_off) for part in _split(self.calls)
        ]
        writes = {name for call in self.calls for name in call.outputs}
        needed = {*net.external_output, *self.inputs}
        for part in reversed(self.parts):
            if isinstance(part, Segment):
                part.needed, part.net_writes = needed.intersection(part.outputs), writes
            needed.difference_update(part.outputs)
            needed.update(part.inputs)
