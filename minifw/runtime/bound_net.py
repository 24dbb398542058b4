"""A net as a function of a scope: for a `Predictor`, and for the nets within operators such as Loop."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from minifw.backends.registry import backend_for
from minifw.backends.stage_info import DEFINITION
from minifw.backends.values import OPAQUE_FORM, Value
from minifw.ops.context import Blobs, Context, NetRunner, Opaque
from minifw.ops.errors import OperatorError
from minifw.ops.quantized.int8.tensors import Int8Tensor
from minifw.proto.caffe2_pb2 import NetDef
from minifw.refusals import Refusal
from minifw.runtime.bound import BoundSegment, Scope
from minifw.runtime.cutting import cut_into_segments
from minifw.runtime.graph import Call
from minifw.runtime.int8_values import as_content, marked
from minifw.runtime.pieces import BoundRows
from minifw.runtime.random_keys import Draw, KeyedStreams, Streams, draw_seeds, merged
from minifw.runtime.segment import Part, Segment
from minifw.runtime.shared_plans import SharedPlans
from minifw.tensor_types import Array


class BoundPart(Protocol):
    def run(self, scope: Scope, streams: Any, draws: list[Draw]) -> None: ...


EffectBinder = Callable[[Call], BoundPart]
Forward = Callable[..., Sequence[Any]]


class _BoundCall(NamedTuple):
    """An operator whose shapes depend on data."""

    call: Call

    def run(self, scope: Scope, streams: Streams, draws: list[Draw]) -> None:
        results = run_alone(self.call, [scope[name].frozen() for name in self.call.inputs], streams, draws)
        scope.update((name, y) for name, y in zip(self.call.outputs, results, strict=True) if y)


class BoundNet:
    def __init__(
        self,
        parts: Sequence[Part],
        weights: Mapping[str, Value],
        outputs: Sequence[str],
        bind_effect: EffectBinder | None,
    ) -> None:
        alone = [part for part in parts if isinstance(part, Call)]
        is_exposed = any(call.op.reads_workspace for call in alone)
        fixed = {} if is_exposed else dict(weights)
        last_reader = {name: i for i, part in enumerate(parts) for name in part.inputs}
        # Blocks share a plan only if their blobs are laid out alike.
        blocks = [part for part in parts if isinstance(part, Segment) and part.is_repeated]
        row_major = {*outputs, *(name for block in blocks for name in (*block.inputs, *block.outputs))}
        shared: dict[bytes, SharedPlans] = {}
        self.steps: list[tuple[BoundPart, list[str]]] = []
        """Each part, with the blobs that it is the last to read."""
        for i, part in enumerate(parts):
            bound: BoundPart
            if isinstance(part, Segment):
                wanted = [y for y in part.outputs if is_exposed or y in outputs or last_reader.get(y, 0) > i]
                whole = BoundSegment(part, fixed, wanted, row_major, shared)
                bound = BoundRows(whole, fixed, wanted) if part.by_rows else whole
            else:
                bound = bind_effect(part) if bind_effect and part.op.traits.effect else _BoundCall(part)
            spent = [
                x for x in dict.fromkeys(part.inputs) if last_reader[x] == i and x not in fixed and x not in outputs
            ]
            self.steps.append((bound, [] if is_exposed or i == len(parts) - 1 else spent))
            for name in part.writes if isinstance(part, Call) else part.outputs:
                fixed.pop(name, None)
        seen = weights if is_exposed else {*outputs, *(name for call in alone for name in call.inputs)}
        self.weights = {name: value for name, value in weights.items() if name in seen}
        """Those that the scope must hold, because they are not only read by segments that have them fixed."""

    def run(self, scope: Scope, streams: Streams, draws: list[Draw]) -> None:
        for part, spent in self.steps:
            part.run(scope, streams, draws)
            for name in spent:
                del scope[name]


class _Subnet(NamedTuple):
    """With the names of its inputs and outputs, which a message is slow to give."""

    net: BoundNet
    takes: list[str]
    gives: list[str]


_subnets = WeakKeyDictionary[Call, dict[int, _Subnet]]()
_NOT_TENSORS = Opaque, bytes


def _bind_subnet(call: Call, number: int, counted: Collection[str], bind_effect: EffectBinder | None) -> _Subnet:
    net = NetDef()
    net.CopyFrom(call.op.subnets[number])
    net.device_option.CopyFrom(call.option)
    parts = cut_into_segments(net, at_repeats=True, counted=counted)
    for part in parts:
        if isinstance(part, Call) and part.op.reads_workspace:
            raise OperatorError.of(part.definition, "within an operator, it can use only its inputs and outputs")
    gives = list(net.external_output)
    return _Subnet(BoundNet(parts, {}, gives, bind_effect), list(net.external_input), gives)


def _content(value: Value) -> Any:
    return as_content(value.data, value.form)


def _net_runner(
    call: Call, inputs: Sequence[Value], streams: Streams, draws: list[Draw], bind_effect: EffectBinder | None
) -> NetRunner:
    """An input goes to the net as the value that it is, on which what was prepared from a weight is kept."""
    values = {id(x.data): x for x in inputs}
    subnets = _subnets.setdefault(call, {})
    adopt = backend_for(call.device).adopt
    logged = len(draws)

    def value_of(x: Array) -> Value:
        if isinstance(x, Int8Tensor):
            return values.get(id(x.data)) or marked(adopt(x.data), x.quantization)
        return Value(x, OPAQUE_FORM) if isinstance(x, _NOT_TENSORS) else adopt(x)

    def is_counted(x: Array) -> bool:
        data = x.data if isinstance(x, Int8Tensor) else x
        return any(name in call.counted and own.data is data for name, own in zip(call.inputs, inputs, strict=True))

    def run_net(number: int, arrays: Sequence[Array], key: object) -> list[Array]:
        if number not in subnets:
            names = zip(call.op.subnets[number].external_input, arrays, strict=True)
            subnets[number] = _bind_subnet(call, number, [name for name, x in names if is_counted(x)], bind_effect)
        net, takes, gives = subnets[number]
        scope = {name: values.get(id(x)) or value_of(x) for name, x in zip(takes, arrays, strict=True)}
        net.run(scope, *((streams, draws) if key is None else (KeyedStreams(key), [])))
        if len(draws) > logged:  # the log must not grow with a loop's rounds
            draws[logged:] = merged(draws[logged:])
        return [_content(scope[name]) for name in gives]

    return run_net


def _in_private_layout(y: Array, like: Value) -> bool:
    """Whether a result kept its input's private layout, as a gradient does that is averaged over ranks."""
    if like.form.type.quantization:
        return False
    if not (like.form.strides and isinstance(y, np.ndarray) and isinstance(x := like.data, np.ndarray)):
        return False
    return (y.shape, y.dtype) == (x.shape, x.dtype) and y.squeeze().strides == x.squeeze().strides


def _values(call: Call, results: Sequence[Any], inputs: Sequence[Value]) -> Iterator[Value | None]:
    if len(results) < len(call.outputs):
        raise Refusal(f"it gave {len(results)} outputs; {len(call.outputs)} are named")
    for i, (port, y) in enumerate(zip(call.op.output_ports, results, strict=False)):
        if y is None:  # the operator wrote this blob itself
            yield None
        elif isinstance(y, _NOT_TENSORS):
            yield Value(y, OPAQUE_FORM)
        elif isinstance(y, Int8Tensor):
            yield marked(backend_for(call.device_at(port)).adopt(y.data), y.quantization)
        elif i < len(inputs) and _in_private_layout(y, inputs[i]):
            y.setflags(write=False)
            yield Value(y, inputs[i].form)
        else:
            yield backend_for(call.device_at(port)).adopt(y)


def run_alone(
    call: Call,
    inputs: Sequence[Value],
    streams: Streams,
    draws: list[Draw],
    blobs: Blobs | None = None,
    bind_effect: EffectBinder | None = None,
    forward: Forward | None = None,
) -> list[Value | None]:
    """The outputs of an operator that stands between two segments. Their types are whatever its definition gives.

    `forward` takes the place of that, for an operator whose work has been begun.
    """
    try:
        backend = backend_for(call.device)
        if (forms := [x.form for x in inputs]) != call.accepted:
            call.check_inputs(forms)
            call.accepted = forms
        context = Context(backend.xp, call.definition, blobs=blobs)
        if DEFINITION not in call.engines:
            context.backend_call = backend.call
        if call.op.subnets:
            context.run_net = _net_runner(call, inputs, streams, draws, bind_effect)
        elif call.op.traits.effect and call.op.draws:
            context.seeds = draw_seeds(call, streams, draws)
        with backend.activate():
            results = (forward or call.op.forward)(context, *map(_content, inputs))
            return list(_values(call, results, inputs))
    except Refusal as refusal:
        raise OperatorError.of(call.definition, refusal, [x.form.type for x in inputs]) from None
    except Exception as problem:
        if call.op.subnets and isinstance(problem, OperatorError):  # which names the operator within
            raise
        reason = f"{type(problem).__name__}: {problem}"
        raise OperatorError.of(call.definition, reason, [x.form.type for x in inputs]) from problem
