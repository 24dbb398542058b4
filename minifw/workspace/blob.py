"""Blobs, and the recipes that stand in for the values that a run did not store."""

import threading
from collections.abc import Sequence
from typing import Any

from minifw.backends import backend_for
from minifw.planner.segment import Segment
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

    def next_run(self) -> frozenset[str]:
        self.runs += 1
        if self.names:
            self.names = frozenset(name for name in self.names if self.runs - self._last_read[name] <= PIN_LIFETIME)
        return self.names

    def note_read(self, name: str, run: int) -> None:
        previous, self._last_read[name] = self._last_read.get(name), run
        if previous == run - 1:
            self.names |= {name}


class Recipe:
    """One run of a segment: its inputs, from which any of its outputs can be computed again."""

    __slots__ = ("inputs", "pins", "run", "segment", "values")
    _replaying = threading.RLock()

    def __init__(self, segment: Segment, inputs: Sequence[Value], pins: Pins) -> None:
        self.segment, self.pins, self.run = segment, pins, pins.runs
        self.inputs: Sequence[Value] | None = inputs
        self.values: dict[str, Value] = {}

    def value(self, name: str) -> Value:
        self.pins.note_read(name, self.run)
        with self._replaying:
            if name not in self.values:
                if (inputs := self.inputs) is None:
                    raise RuntimeError(f"blob {name!r} has no value: the last run of its net did not finish")
                plan = self.segment.plan(inputs, frozenset(self.segment.outputs))
                self.values, self.inputs = dict(zip(plan.names, plan.run(inputs), strict=True)) | self.values, None
            return self.values[name]

    def drop(self) -> None:
        self.inputs, self.values = None, {}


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

    def feed(self, value: Any, device_option: DeviceOption | None = None) -> bool:
        """Store a copy of an array, a number, a list or a string."""
        self.content = to_value(self.name, value, device_of(device_option))
        return True

    def fetch(self) -> Any:
        """A NumPy copy of the tensor. Anything else is returned as it is."""
        value = self.value
        return value.data if value.form is OPAQUE_FORM else backend_for(value.form.device).download(value)

    def is_tensor(self) -> bool:
        return self.content is not None and self.value.form is not OPAQUE_FORM
