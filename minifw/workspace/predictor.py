"""Running a trained model on new inputs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from minifw.backends import backend_for
from minifw.core.reference import blob_name
from minifw.ops.random_streams import RandomStreams
from minifw.ops.types import STRING, DType, Shape
from minifw.planner.backend import Bound
from minifw.planner.plan import Plan
from minifw.planner.segment import KEY_TYPE, MAX_PLANS, Program, Segment
from minifw.planner.values import OPAQUE_FORM, Value
from minifw.proto.caffe2_pb2 import DeviceOption
from minifw.proto.devices import CPU, Device, device_of, device_option
from minifw.workspace.feeding import to_value
from minifw.workspace.model import Model, listed, on_device
from minifw.workspace.running import RunningNet
from minifw.workspace.workspace import Workspace, as_net

Signature = tuple[tuple[Shape, DType], ...]
Inputs = Sequence[Any] | Mapping[Any, Any]


def _moved(value: Value, device: Device) -> Value:
    stays = value.form.device == device or value.form is OPAQUE_FORM or value.form.type.dtype == STRING
    return value if stays else backend_for(device).upload(value.data)


def _signature(inputs: Any) -> Signature:
    """The types of a list of arrays that native code can read where they are. Otherwise nothing."""
    key: Signature = ()
    for x in inputs if type(inputs) is list else ():
        if type(x) is not np.ndarray or not x.flags.c_contiguous:
            return ()
        key += ((x.shape, x.dtype),)
    return key


def _fetch(value: Value) -> Any:
    return value.data if value.form is OPAQUE_FORM else backend_for(value.form.device).download(value)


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
        self.inputs, self.outputs = tuple(model.inputs), tuple(model.outputs)
        net = as_net(model.predict_net) if device is None else on_device(model.predict_net, device_option(device))
        net.external_output[:] = self.outputs
        self._program = program = Program(net, backend_for)
        homes = dict.fromkeys(model.needs, device_of(net.device_option))
        for call in reversed(program.calls):
            homes.update(zip(call.inputs, map(call.device_at, call.op.input_ports), strict=True))
        for home in set(homes.values()) - {CPU}:
            try:
                backend_for(home)
            except RuntimeError as problem:
                raise RuntimeError(f"{model.label}: {problem}. To run it on the CPU, pass device='cpu'") from None

        # A run's values are in the order of the program's inputs, so that a lone segment takes them as they are.
        self._names = list(dict.fromkeys([*program.inputs, *model.needs]))
        self._slots = {name: (i, name, homes[name]) for i, name in enumerate(self._names)}
        self._input_slots = [self._slots[name] for name in self.inputs]
        blobs = model.load_weights().blobs
        self._weights: list[Any] = [
            None if name in self.inputs else _moved(blobs[name].value, homes[name]) for name in self._names
        ]
        self._random_streams = RandomStreams()
        self._wanted = frozenset(self.outputs)
        self._segment: Segment | None = None
        self._bound: dict[Signature, Bound] = {}
        if len(program.parts) == 1 and isinstance(part := program.parts[0], Segment):
            stored = [name for name in part.outputs if name in self._wanted]
            draws = any(call.op.draws for call in part.random)
            if not draws and part.inputs == self._names and len(stored) == len(self._wanted):
                self._segment, self._order = part, [stored.index(name) for name in self.outputs]
                self._bindable = part.shape_inputs.isdisjoint(self.inputs) and len(stored) == len(self.outputs)
                self._weights += [backend_for(CPU).adopt(np.zeros(KEY_TYPE.shape, KEY_TYPE.dtype))] * len(part.random)

    def _values(self, inputs: Inputs) -> list[Value]:
        if isinstance(inputs, list | tuple):
            slots = self._input_slots
            if len(inputs) != len(slots):
                raise ValueError(f"the model's inputs are {listed(self.inputs)}; got a list of {len(inputs)}")
        elif isinstance(inputs, Mapping):
            names = [blob_name(name) for name in inputs]
            if not {*self.inputs} <= {*names} <= self._slots.keys():
                raise ValueError(f"the model's inputs are {listed(self.inputs)}; got {listed(names)}")
            slots, inputs = [self._slots[name] for name in names], list(inputs.values())
        else:
            raise TypeError(f"run takes a list or a dict of {listed(self.inputs)}; got {type(inputs).__name__}")
        values = self._weights.copy()
        for (i, name, device), given in zip(slots, inputs, strict=True):
            values[i] = to_value(name, given, device)
        return values

    def run(self, inputs: Any) -> list[Any]:
        """An array for each of `outputs`, from a list in the order of `inputs` or a dict by name.

        A dict may also replace weights. No call sees what another was given or wrote.
        """
        if type(inputs) is dict and tuple(inputs) == self.inputs:
            inputs = list(inputs.values())
        key = _signature(inputs)
        if bound := self._bound.get(key):
            return bound(inputs)
        values = self._values(inputs)
        if segment := self._segment:
            plan = segment.plan(values, self._wanted, only=True)
            if key and (bound := self._bind(key, plan, values)):
                return bound(inputs)
            results = plan.run(values)
            return [_fetch(results[i]) for i in self._order]
        ws, net = self._start(values)
        net.run()
        return [ws.fetch(name) for name in self.outputs]

    def _bind(self, key: Signature, plan: Plan, values: list[Value]) -> Bound | None:
        """Let later calls with arrays like these go straight to native code, without a copy."""
        varying = [i for i, _, _ in self._input_slots]
        unconverted = key == tuple((values[i].form.type.shape, values[i].form.type.dtype) for i in varying)
        if not unconverted or not self._bindable or not (run := plan.bind(values, varying)):
            return None
        order = self._order
        bound = run if order == sorted(order) else lambda arrays: [*map(run(arrays).__getitem__, order)]
        self._bound = dict(list(self._bound.items())[1 - MAX_PLANS :]) | {key: bound}
        return bound

    def _start(self, values: list[Value]) -> tuple[Workspace, RunningNet]:
        ws = Workspace()
        for name, value in zip(self._names, values, strict=False):
            ws.create_blob(name).content = value
        net = RunningNet(self._program, ws)
        ws.random_streams = self._random_streams  # only now, or the new net would restart them from their seeds
        return ws, net

    def bind(self, inputs: Inputs) -> tuple[Workspace, RunningNet]:
        """A new workspace with the weights and these inputs, and the net in it, for explaining or profiling."""
        ws, net = self._start(self._values(inputs))
        ws.nets[net.name] = net.for_keeping()
        return ws, net
