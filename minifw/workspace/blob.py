"""A named place for a value."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from minifw.backends.registry import backend_for
from minifw.backends.values import Value
from minifw.ops.io.saved_blobs import Saved, decode_blob, encode_blob
from minifw.proto.caffe2_pb2 import BlobProto, DeviceOption
from minifw.proto.devices import device_of
from minifw.proto.files import parse_message
from minifw.runtime.graph import Tensor
from minifw.runtime.int8_values import as_content
from minifw.runtime.recipe import Recipe
from minifw.runtime.segment import input_tensor
from minifw.runtime.transfer import to_user, to_value
from minifw.system.devices import CPU
from minifw.tensor_types import OPAQUE

Content: TypeAlias = Value | Recipe | None


def decode_serialized(name: str, content: bytes) -> Saved:
    label = f"the content for blob {name!r}"
    return decode_blob([parse_message(BlobProto, content, label)], label)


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
        return input_tensor(self.name, content, with_elements) if content else None

    def feed(self, value: Any, device_option: DeviceOption | None = None) -> bool:
        """Store a copy of an array, a number, a list or a string."""
        self.content = to_value(self.name, value, device_of(device_option))
        return True

    def fetch(self, on_device: bool = False) -> Any:
        """A NumPy copy of the tensor, or `on_device` a CuPy one if it is on a GPU. Anything else is given as it is."""
        if isinstance(self.content, Recipe) and (value := self.content.value_to_give_away(self.name)):
            cpu = backend_for(CPU)
            return as_content(cpu.writable(value) if cpu.is_unshared(value) else cpu.download(value), value.form)
        return to_user(self.value, on_device)

    def serialize(self, name: str) -> bytes:
        """A serialized `BlobProto` of that name."""
        value = self.value
        return next(encode_blob(name, as_content(value.data, value.form), chunk=-1)).SerializeToString()

    def deserialize(self, content: bytes) -> None:
        """Take what `serialize` gave, on the device where that was."""
        self.feed(*decode_serialized(self.name, content))

    def is_tensor(self) -> bool:
        return (x := self.tensor()) is not None and x.type != OPAQUE


def values_of(blobs: Sequence[Blob]) -> list[Value]:
    """With one replay for each run that did not store some of them."""
    by_recipe: dict[Recipe, list[str]] = {}
    for blob in blobs:
        if isinstance(blob.content, Recipe):
            by_recipe.setdefault(blob.content, []).append(blob.name)
    if not by_recipe:
        return [blob.value for blob in blobs]
    replayed = {
        name: value
        for recipe, names in by_recipe.items()
        for name, value in zip(names, recipe.values(names), strict=True)
    }
    return [replayed.get(blob.name) or blob.value for blob in blobs]
