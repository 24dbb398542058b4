"""The half of a workspace that a running net sees: named blobs, and the random streams."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from minifw.core.reference import blob_name
from minifw.ops.errors import OperatorError
from minifw.ops.quantized.int8.tensors import Int8Tensor
from minifw.ops.random_streams import RandomStreams
from minifw.proto.caffe2_pb2 import DeviceOption
from minifw.proto.devices import device_of
from minifw.refusals import suggest
from minifw.runtime.graph import Call
from minifw.runtime.transfer import to_value
from minifw.workspace.blob import Blob


class BlobMap(Mapping[str, Blob]):
    """The blobs that a workspace sees, by name."""

    def __init__(self, ws: "BlobStore") -> None:
        self._ws = ws

    def __getitem__(self, name: Any) -> Blob:
        if (blob := self._ws.find(blob_name(name))) is None:
            raise KeyError(f"blob {blob_name(name)!r} does not exist")
        return blob

    def __contains__(self, name: object) -> bool:
        return self._ws.has_blob(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._ws.names())

    def __len__(self) -> int:
        return len(self._ws.names())


class BlobStore:
    """It shares the blobs of its `parent`, and keeps new ones to itself."""

    def __init__(self, parent: "BlobStore | None" = None) -> None:
        self.parent = parent
        self.root_folder: str = parent.root_folder if parent else "."
        self.random_streams = RandomStreams()
        self._removals = 0
        self._blobs: dict[str, Blob] = {}

    @property
    def blobs(self) -> BlobMap:
        return BlobMap(self)

    def generation(self) -> int:
        """A number that changes whenever a name stops leading to the blob that it led to."""
        return self._removals + (self.parent.generation() if self.parent else 0)

    def names(self) -> list[str]:
        return sorted({*self._blobs, *(self.parent.names() if self.parent else ())})

    def find(self, name: str) -> Blob | None:
        return self._blobs.get(name) or (self.parent.find(name) if self.parent else None)

    def create_blob(self, name: Any) -> Blob:
        """The blob of that name, which is created empty if there is none."""
        name = blob_name(name)
        return self.find(name) or self._blobs.setdefault(name, Blob(name))

    def feed(self, name: Any, value: Any, device_option: DeviceOption | None = None) -> None:
        name = blob_name(name)
        content = to_value(name, value, device_of(device_option))  # first, so that a refusal creates no blob
        self.create_blob(name).content = content

    def fetch(self, name: Any) -> Any:
        if (blob := self.find(name := blob_name(name))) is None:
            raise RuntimeError(f"blob {name!r} does not exist{suggest(name, self.names())}")
        return blob.fetch()

    def fetch_int8_blob(self, name: Any) -> Int8Tensor:
        if not isinstance(content := self.fetch(name), Int8Tensor):
            raise TypeError(f"blob {blob_name(name)!r} is not an Int8 blob; use FetchBlob")
        return content

    feed_blob = feed
    fetch_blob = fetch

    def has_blob(self, name: Any) -> bool:
        return self.find(blob_name(name)) is not None

    def has_value(self, name: str) -> bool:
        return (blob := self.find(name)) is not None and blob.content is not None

    def remove_blob(self, name: Any) -> bool:
        """Forget a blob of its own, and say whether there was one."""
        if blob := self._blobs.pop(blob_name(name), None):
            blob.content = None  # a net that has looked it up would keep the value alive
        self._removals += 1
        return blob is not None

    def missing_input(self, calls: Iterable[Call], name: str) -> OperatorError:
        """The error for the first of `calls` that reads a blob with no value."""
        call = next(call for call in calls if name in call.inputs)
        if self.has_blob(name):
            return OperatorError.of(call.definition, f"blob {name!r} has no value yet")
        return OperatorError.of(call.definition, f"blob {name!r} does not exist{suggest(name, self.names())}")
