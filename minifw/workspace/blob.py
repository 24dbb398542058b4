"""A named place for a value."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from minifw.backends import backend_for
from minifw.backends.cuda import CudaBackend, verdicts
from minifw.ops.types import OPAQUE
from minifw.planner.graph import Tensor
from minifw.planner.segment import input_tensor
from minifw.planner.values import OPAQUE_FORM, Value
from minifw.proto.caffe2_pb2 import DeviceOption
from minifw.proto.devices import CPU, device_of
from minifw.workspace.feeding import to_value
from minifw.workspace.recipe import Recipe

Content: TypeAlias = Value | Recipe | None


class Blob:
    __slots__ = ("content", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.content: Content = None

    @property
    def value(self) -> Value:
        content = self.content
        if isinstance(content, Value):
            return content
        if content is None:
            raise RuntimeError(f"blob {self.name!r} has no value yet: feed it, or run the net that writes it")
        return content.values([self.name])[0]

    def tensor(self, with_elements: bool = False) -> Tensor | None:
        """What is known of the value without computing it, if there is one."""
        content = self.content
        if isinstance(content, Recipe):
            y = content.plan.last[self.name]
            if (content := content.known().get(y)) is None:
                return Tensor(self.name, y.type, y.device)
        return input_tensor(self.name, content, backend_for, with_elements) if content else None

    def feed(self, value: Any, device_option: DeviceOption | None = None) -> bool:
        """Store a copy of an array, a number, a list or a string."""
        self.content = to_value(self.name, value, device_of(device_option))
        return True

    def fetch(self, on_device: bool = False) -> Any:
        """A NumPy copy of the tensor, or `on_device` a CuPy one if it is on a GPU. Anything else is given as it is."""
        if isinstance(self.content, Recipe) and (value := self.content.value_to_give_away(self.name)):
            cpu = backend_for(CPU)
            return cpu.writable(value) if cpu.is_unshared(value) else cpu.download(value)
        value = self.value
        if verdicts.pending:  # a value on the CPU may have come from a GPU
            verdicts.hear()
        if value.form is OPAQUE_FORM:
            return value.data
        backend = backend_for(value.form.device)
        return backend.export(value) if on_device and isinstance(backend, CudaBackend) else backend.download(value)

    def is_tensor(self) -> bool:
        return (x := self.tensor()) is not None and x.type != OPAQUE


def values_of(blobs: Sequence[Blob]) -> list[Value]:
    """With one replay for each run that did not store some of them."""
    by_recipe: dict[Recipe, list[str]] = {}
    for blob in blobs:
        if isinstance(blob.content, Recipe):
            by_recipe.setdefault(blob.content, []).append(blob.name)
    replayed = {
        name: value
        for recipe, names in by_recipe.items()
        for name, value in zip(names, recipe.values(names), strict=True)
    }
    return [replayed.get(blob.name) or blob.value for blob in blobs]
