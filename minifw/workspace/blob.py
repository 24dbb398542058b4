"""Blobs, and the recipes that stand in for the values that a run did not store."""

from collections.abc import Sequence
from typing import Any

from minifw.backends import backend_for
from minifw.backends.cuda import CudaBackend, verdicts
from minifw.ops.types import OPAQUE
from minifw.planner.graph import Tensor, build_graph
from minifw.planner.segment import Segment, input_tensor
from minifw.planner.values import OPAQUE_FORM, Value
from minifw.proto.caffe2_pb2 import DeviceOption
from minifw.proto.devices import device_of
from minifw.workspace.feeding import to_value

PIN_LIFETIME = 16
"""Runs for which a pinned blob may go unread."""


class Pins:
    """The outputs of one segment that are read so regularly that storing them beats replaying."""

    def __init__(self) -> None:
        self.runs = 0
        self.names: frozenset[str] = frozenset()
        self._last_read: dict[str, int] = {}

    def count_run(self) -> None:
        self.runs += 1
        if self.names:
            self.names = frozenset(name for name in self.names if self.runs - self._last_read[name] < PIN_LIFETIME)

    def note_read(self, name: str, run: int) -> None:
        previous, self._last_read[name] = self._last_read.get(name), run
        if previous == run - 1:
            self.names |= {name}


class Recipe:
    """One run of a segment: its inputs, from which any of its outputs can be computed again."""

    __slots__ = ("__weakref__", "_tensors", "inputs", "pins", "run", "segment", "values")

    def __init__(self, segment: Segment, inputs: Sequence[Value], pins: Pins) -> None:
        self.segment, self.pins, self.run = segment, pins, pins.runs
        self.inputs: Sequence[Value] | None = inputs
        self.values: dict[str, Value] = {}
        self._tensors: dict[str, Tensor] | None = None

    def value(self, name: str) -> Value:
        self.pins.note_read(name, self.run)
        # In this order no lock is needed: threads that meet here both replay, and get equal values.
        inputs, values = self.inputs, self.values
        if name not in values:
            if inputs is None:
                raise RuntimeError(f"blob {name!r} has no value: the last run of its net has not finished")
            plan = self.segment.plan(inputs, frozenset(self.segment.outputs))
            self.values = values = dict(zip(plan.names, plan.run(inputs), strict=True)) | values
            self.inputs = None
        return values[name]

    def tensor(self, name: str) -> Tensor | None:
        """The type of an output that is not in `values`, by the shape rules alone."""
        if self._tensors is None and (inputs := self.inputs) is not None:
            build_graph(self.segment.calls, scope := {x.name: x for x in self.segment.input_tensors(inputs)})
            self._tensors = scope
        return self._tensors[name] if self._tensors else None

    def drop(self) -> None:
        self.inputs, self.values, self._tensors = None, {}, None


class Blob:
    """A named place for a value."""

    __slots__ = ("content", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.content: Value | Recipe | None = None

    @property
    def value(self) -> Value:
        content = self.content
        if isinstance(content, Value):
            return content
        if content is None:
            raise RuntimeError(f"blob {self.name!r} has no value yet: feed it, or run the net that writes it")
        return content.value(self.name)

    def tensor(self, with_elements: bool = False) -> Tensor | None:
        """What is known of the value without computing it, if there is one."""
        content = self.content
        if isinstance(content, Recipe):
            if (value := content.values.get(self.name)) is None:
                return content.tensor(self.name)
            content = value
        return input_tensor(self.name, content, backend_for, with_elements) if content else None

    def feed(self, value: Any, device_option: DeviceOption | None = None) -> bool:
        """Store a copy of an array, a number, a list or a string."""
        self.content = to_value(self.name, value, device_of(device_option))
        return True

    def fetch(self, on_device: bool = False) -> Any:
        """A NumPy copy of the tensor, or `on_device` a CuPy one if it is on a GPU. Anything else is given as it is."""
        value = self.value
        if verdicts.pending:  # a value on the CPU may have come from a GPU
            verdicts.hear()
        if value.form is OPAQUE_FORM:
            return value.data
        backend = backend_for(value.form.device)
        return backend.export(value) if on_device and isinstance(backend, CudaBackend) else backend.download(value)

    def is_tensor(self) -> bool:
        return (x := self.tensor()) is not None and x.type != OPAQUE
