"""Running a trained model on new inputs."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from minifw import tuning
from minifw.backends.registry import backend_for
from minifw.backends.values import OPAQUE_FORM, Releasable, Value, Writable, form_of
from minifw.core.reference import blob_name
from minifw.ops.quantized.int8.tensors import Int8Tensor
from minifw.ops.random_streams import RandomStreams
from minifw.proto.caffe2_pb2 import DeviceOption
from minifw.proto.declarations import BlobInfo
from minifw.proto.devices import device_of, device_option
from minifw.proto.precision import Precision, set_precision
from minifw.refusals import leniency, listed
from minifw.runtime.bound_net import BoundNet
from minifw.runtime.cutting import cut_into_segments
from minifw.runtime.graph import Call
from minifw.runtime.int8_values import as_content, marked
from minifw.runtime.random_keys import Draw, take_back
from minifw.runtime.segment import PlanCache, calls_of
from minifw.runtime.transfer import to_user, to_value
from minifw.system.devices import CPU, Device
from minifw.system.locks import cached_property
from minifw.system.threads import checked, on_own_threads, own_threads, usable
from minifw.tensor_types import STRING
from minifw.workspace.effects import BoundEffect, filled
from minifw.workspace.kept_inputs import KeptInputs
from minifw.workspace.model import Model, blob_info, on_device
from minifw.workspace.running import RunningNet
from minifw.workspace.workspace import Workspace, as_net

Inputs = Sequence[Any] | Mapping[Any, Any]

_NUMBERS = {np.dtype(code) for code in "?bBhHiIlLqQefd"}


def _moved(value: Value, device: Device) -> Value:
    if value.form.device == device == CPU and value.form.type.nbytes >= tuning.RELEASED_BYTES:
        return Releasable(value)
    stays = value.form.device == device or value.form is OPAQUE_FORM or value.form.type.dtype == STRING
    return value if stays else marked(backend_for(device).upload(value.data), value.form.type.quantization)


class _Arrangement(NamedTuple):
    """The net for one choice of the blobs that a caller gives."""

    given: list[tuple[int, str, bool]]
    """The position and name of each, and whether its array may be read where it lies."""
    net: BoundNet


class Predictor:
    """A model with its weights loaded. Any number of threads may call `run` at once.

    The nets are messages, `Net`s, bytes or paths. `device` ("cpu", "cuda", "cuda:1" or a `DeviceOption`) overrides the
    devices that they name. `inputs` and `outputs` override the blobs that `run` takes and returns. With `precision`
    "bfloat16", products may round their factors to that. Each call runs on at most `threads`, by default the
    process's number.
    """

    def __init__(
        self,
        init_net: Any,
        predict_net: Any,
        device: str | DeviceOption | None = None,
        inputs: Iterable[Any] | None = None,
        outputs: Iterable[Any] | None = None,
        precision: Precision | None = None,
        threads: int | None = None,
    ) -> None:
        self._load(Model(init_net, predict_net, inputs, outputs), device, precision, threads)

    @classmethod
    def of(
        cls,
        model: Model,
        device: str | DeviceOption | None = None,
        precision: Precision | None = None,
        threads: int | None = None,
    ) -> Self:
        predictor = cls.__new__(cls)
        predictor._load(model, device, precision, threads)
        return predictor

    def _load(
        self, model: Model, device: str | DeviceOption | None, precision: Precision | None, threads: int | None
    ) -> None:
        self._threads = 0 if threads is None else usable(checked(threads, "threads"))
        model.refuse_incomplete()
        self.inputs = tuple(model.inputs)
        self.outputs = tuple(model.outputs)
        net = as_net(model.predict_net) if device is None else on_device(model.predict_net, device_option(device))
        set_precision(net, precision)
        net.external_output[:] = self.outputs
        self._name = net.name
        self._parts = cut_into_segments(net, at_repeats=True)
        homes = dict.fromkeys(model.needs, device_of(net.device_option))
        for call in reversed(calls_of(self._parts)):
            homes.update(zip(call.inputs, map(call.device_at, call.op.input_ports), strict=True))
        for home in set(homes.values()) - {CPU}:
            try:
                backend_for(home)
            except RuntimeError as problem:
                raise RuntimeError(f"{model.label}: {problem}. To run it on the CPU, pass device='cpu'") from None
        self._homes = {name: homes[name] for name in model.needs}
        loaded = on_own_threads(self._threads, model.load_weights)
        self._kept = KeptInputs(model, loaded) if leniency.is_on else None
        blobs = loaded.blobs
        weights = [name for name in model.needs if name not in self.inputs]
        self._weights = {name: _moved(blobs[name].value, homes[name]) for name in weights}
        self._net = net
        self._random_streams = RandomStreams()
        self._usual = self._arrangement(self.inputs)
        self._others = PlanCache[_Arrangement]()

    @cached_property
    def _blob_info(self) -> dict[str, BlobInfo]:
        return blob_info(self._net, {name: value.form.type for name, value in self._weights.items()})

    @property
    def input_info(self) -> list[BlobInfo]:
        """The name, shape and element type of each input. A free size is a name or None."""
        return [self._blob_info.get(name, BlobInfo(name, None, None)) for name in self.inputs]

    @property
    def output_info(self) -> list[BlobInfo]:
        """Likewise for each output, as far as that can be told without running the model."""
        return [self._blob_info.get(name, BlobInfo(name, None, None)) for name in self.outputs]

    def _arrangement(self, given: Sequence[str]) -> _Arrangement:
        weights = {name: value for name, value in self._weights.items() if name not in given}
        # Beyond the call, when the caller is free to change the array.
        may_be_kept = any(isinstance(part, Call) and part.op.traits.effect for part in self._parts)
        slots = [(i, name, self._homes[name] == CPU and not may_be_kept) for i, name in enumerate(given)]
        return _Arrangement(slots, BoundNet(self._parts, weights, self.outputs, partial(BoundEffect, Workspace())))

    def _arranged(self, inputs: Inputs) -> tuple[_Arrangement, Sequence[Any]]:
        """The net for these inputs, and an array for each blob that it is given."""
        if type(inputs) is Int8Tensor:
            inputs = [inputs]
        if self._kept:
            inputs = self._kept.completed(inputs)
        if type(inputs) is dict and tuple(inputs) == self.inputs:
            return self._usual, list(inputs.values())
        if isinstance(inputs, (list, tuple)):
            if len(inputs) != len(self.inputs):
                raise ValueError(f"the model's inputs are {listed(self.inputs)}; got a list of {len(inputs)}")
            return self._usual, inputs
        if hasattr(inputs, "shape") and len(self.inputs) == 1:
            return self._usual, [inputs]
        if not isinstance(inputs, Mapping):
            raise TypeError(f"run takes a list or a dict of {listed(self.inputs)}; got {type(inputs).__name__}")
        named = {blob_name(name): given for name, given in inputs.items()}
        if not {*self.inputs} <= named.keys() <= self._homes.keys():
            raise ValueError(f"the model's inputs are {listed(self.inputs)}; got {listed(named)}")
        if len(named) == len(self.inputs):
            return self._usual, [named[name] for name in self.inputs]
        names = tuple(sorted(named))
        net = self._others.get(names) or self._others.add(names, partial(self._arrangement, names))
        return net, [named[name] for name in names]

    def run(self, inputs: Any) -> list[Any]:
        """An array for each of `outputs`, from a list in the order of `inputs`, a dict by name, or the one input.

        A dict may also replace weights. No call sees what another was given or wrote. An Int8 blob goes in and comes
        out as an `Int8Tensor`.
        """
        if self._threads and self._threads != own_threads.get():
            return on_own_threads(self._threads, self.run, inputs)
        (given, net), arrays = self._arranged(inputs)
        scope = net.weights.copy()
        for i, name, in_place in given:
            x = arrays[i]
            if in_place and type(x) is np.ndarray and x.flags.c_contiguous and x.dtype in _NUMBERS:
                scope[name] = Writable(x, form_of(x.shape, x.dtype))
            else:
                scope[name] = to_value(name, x, self._homes[name])
        draws: list[Draw] = []
        try:
            net.run(scope, self._random_streams, draws)
            results = []
            for name in self.outputs:
                y = scope[name]
                # The references are the value's and the argument's.
                is_unshared = type(y) is Writable and not y.form.strides and sys.getrefcount(y.data) == 2
                results.append(as_content(y.data, y.form) if is_unshared else to_user(y))
        except BaseException:
            take_back(self._random_streams, draws)
            raise
        return results

    def bind(self, inputs: Inputs) -> tuple[Workspace, RunningNet]:
        """A new workspace with the weights and these inputs, and the net in it, for explaining or profiling."""
        net, arrays = self._arranged(inputs)
        given = {name: to_value(name, arrays[i], self._homes[name]) for i, name, _ in net.given}
        ws = filled(Workspace(), self._weights | given)
        running = RunningNet(self._name, self._parts, ws)
        ws.nets[running.name] = running.for_keeping()
        return ws, running
