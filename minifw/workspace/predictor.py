"""Running a trained model on new inputs."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minifw.backends.registry import backend_for
from minifw.backends.values import OPAQUE_FORM, Value, Writable, form_of
from minifw.core.reference import blob_name
from minifw.ops.random_streams import RandomStreams
from minifw.proto.caffe2_pb2 import DeviceOption
from minifw.proto.devices import device_of, device_option
from minifw.runtime.bound import BoundSegment, Scope
from minifw.runtime.cutting import cut_into_segments
from minifw.runtime.graph import Call
from minifw.runtime.random_keys import Draw, take_back
from minifw.runtime.segment import PlanCache, Segment, calls_of
from minifw.runtime.transfer import to_user, to_value
from minifw.system.devices import CPU, Device
from minifw.tensor_types import STRING
from minifw.workspace.effects import run_effect
from minifw.workspace.model import Model, listed, on_device
from minifw.workspace.running import RunningNet
from minifw.workspace.workspace import Workspace, as_net

Inputs = Sequence[Any] | Mapping[Any, Any]

_NUMBERS = {np.dtype(code) for code in "?bBhHiIlLqQefd"}


def _moved(value: Value, device: Device) -> Value:
    stays = value.form.device == device or value.form is OPAQUE_FORM or value.form.type.dtype == STRING
    return value if stays else backend_for(device).upload(value.data)


def _workspace_of(scope: Scope, streams: RandomStreams) -> Workspace:
    ws = Workspace()
    ws.random_streams = streams
    for name, value in scope.items():
        ws.create_blob(name).content = value.frozen()
    return ws


class _BoundEffect(NamedTuple):
    """An operator with side effects, which sees the values of one call as a workspace."""

    call: Call

    def run(self, scope: Scope, streams: RandomStreams, draws: list[Draw]) -> None:
        ws = _workspace_of(scope, streams)
        run_effect(self.call, ws)
        scope.update((name, blob.value) for name, blob in ws.blobs.items() if blob.content is not None)


class _BoundNet(NamedTuple):
    """The net for one choice of the blobs that a caller gives."""

    given: list[tuple[int, str, bool]]
    """The position and name of each, and whether its array may be read where it lies."""
    weights: Scope
    """Those that the scope must hold, because they are not only read by segments that have them fixed."""
    parts: list[BoundSegment | _BoundEffect]


class Predictor:
    """A model with its weights loaded. Any number of threads may call `run` at once.

    The nets are messages, `Net`s, bytes or paths. `device` ("cpu", "cuda", "cuda:1" or a `DeviceOption`) overrides the
    devices that they name. `inputs` and `outputs` override the blobs that `run` takes and returns.
    """

    def __init__(
        self,
        init_net: Any,
        predict_net: Any,
        device: str | DeviceOption | None = None,
        inputs: Iterable[Any] | None = None,
        outputs: Iterable[Any] | None = None,
    ) -> None:
        model = Model(init_net, predict_net, inputs, outputs)
        model.refuse_incomplete()
        self.inputs = tuple(model.inputs)
        self.outputs = tuple(model.outputs)
        net = as_net(model.predict_net) if device is None else on_device(model.predict_net, device_option(device))
        net.external_output[:] = self.outputs
        self._name = net.name
        self._parts = cut_into_segments(net)
        homes = dict.fromkeys(model.needs, device_of(net.device_option))
        for call in reversed(calls_of(self._parts)):
            homes.update(zip(call.inputs, map(call.device_at, call.op.input_ports), strict=True))
        for home in set(homes.values()) - {CPU}:
            try:
                backend_for(home)
            except RuntimeError as problem:
                raise RuntimeError(f"{model.label}: {problem}. To run it on the CPU, pass device='cpu'") from None
        self._homes = {name: homes[name] for name in model.needs}
        blobs = model.load_weights().blobs
        weights = [name for name in model.needs if name not in self.inputs]
        self._weights = {name: _moved(blobs[name].value, homes[name]) for name in weights}
        self._random_streams = RandomStreams()
        self._usual = self._bound_net(self.inputs)
        self._others = PlanCache[_BoundNet]()

    def _bound_net(self, given: Sequence[str]) -> _BoundNet:
        weights = {name: value for name, value in self._weights.items() if name not in given}
        effects = [part for part in self._parts if isinstance(part, Call)]
        is_exposed = any(call.op.reads_workspace for call in effects)
        fixed = {} if is_exposed else dict(weights)
        last_reader = {name: i for i, part in enumerate(self._parts) for name in part.inputs}
        parts: list[BoundSegment | _BoundEffect] = []
        for i, part in enumerate(self._parts):
            if isinstance(part, Segment):
                wanted = [y for y in part.outputs if is_exposed or y in self.outputs or last_reader.get(y, 0) > i]
                parts.append(BoundSegment(part, fixed, wanted, self.outputs))
            else:
                parts.append(_BoundEffect(part))
            for name in part.outputs:
                fixed.pop(name, None)
        seen = weights if is_exposed else {*self.outputs, *(name for call in effects for name in call.inputs)}
        in_scope = {name: value for name, value in weights.items() if name in seen}
        may_be_kept = bool(effects)  # beyond the call, when the caller is free to change the array
        slots = [(i, name, self._homes[name] == CPU and not may_be_kept) for i, name in enumerate(given)]
        return _BoundNet(slots, in_scope, parts)

    def _arranged(self, inputs: Inputs) -> tuple[_BoundNet, Sequence[Any]]:
        """The net for these inputs, and an array for each blob that it is given."""
        if type(inputs) is dict and tuple(inputs) == self.inputs:
            return self._usual, list(inputs.values())
        if isinstance(inputs, (list, tuple)):
            if len(inputs) != len(self.inputs):
                raise ValueError(f"the model's inputs are {listed(self.inputs)}; got a list of {len(inputs)}")
            return self._usual, inputs
        if not isinstance(inputs, Mapping):
            raise TypeError(f"run takes a list or a dict of {listed(self.inputs)}; got {type(inputs).__name__}")
        named = {blob_name(name): given for name, given in inputs.items()}
        if not {*self.inputs} <= named.keys() <= self._homes.keys():
            raise ValueError(f"the model's inputs are {listed(self.inputs)}; got {listed(named)}")
        if len(named) == len(self.inputs):
            return self._usual, [named[name] for name in self.inputs]
        names = tuple(sorted(named))
        net = self._others.get(names) or self._others.add(names, partial(self._bound_net, names))
        return net, [named[name] for name in names]

    def run(self, inputs: Any) -> list[Any]:
        """An array for each of `outputs`, from a list in the order of `inputs` or a dict by name.

        A dict may also replace weights. No call sees what another was given or wrote.
        """
        net, arrays = self._arranged(inputs)
        scope = net.weights.copy()
        for i, name, in_place in net.given:
            x = arrays[i]
            if in_place and type(x) is np.ndarray and x.flags.c_contiguous and x.dtype in _NUMBERS:
                scope[name] = Writable(x, form_of(x.shape, x.dtype))
            else:
                scope[name] = to_value(name, x, self._homes[name])
        draws: list[Draw] = []
        try:
            for part in net.parts:
                part.run(scope, self._random_streams, draws)
            results = []
            for name in self.outputs:
                y = scope[name]
                is_unshared = type(y) is Writable and sys.getrefcount(y.data) == 2  # the value, and the argument
                results.append(y.data if is_unshared else to_user(y))
        except BaseException:
            take_back(self._random_streams, draws)
            raise
        return results

    def bind(self, inputs: Inputs) -> tuple[Workspace, RunningNet]:
        """A new workspace with the weights and these inputs, and the net in it, for explaining or profiling."""
        net, arrays = self._arranged(inputs)
        given = {name: to_value(name, arrays[i], self._homes[name]) for i, name, _ in net.given}
        ws = _workspace_of(self._weights | given, RandomStreams())
        running = RunningNet(self._name, self._parts, ws)
        ws.nets[running.name] = running.for_keeping()
        return ws, running
