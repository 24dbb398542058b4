"""A workspace: named blobs, and the nets that run on them."""

import itertools
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from minifw.backends import backend_for
from minifw.ops.errors import suggest
from minifw.planner.segment import Program
from minifw.proto.caffe2_pb2 import DeviceOption, NetDef, OperatorDef
from minifw.workspace.blob import Blob
from minifw.workspace.running import RunningNet, missing_input

MAX_CACHED_BYTES = 1 << 18
"""A one-off net that is larger holds weights, which should not outlive it."""
MAX_ONE_OFF_NETS = 128

_generations = itertools.count()


def blob_name(blob: Any) -> str:
    """The name in a string, bytes or a `BlobReference`."""
    if isinstance(blob, str):
        return blob
    if isinstance(blob, bytes):
        return blob.decode()
    if hasattr(type(blob), "Net"):
        return str(blob)
    raise TypeError(f"a blob is named by a string or a BlobReference; got {type(blob).__name__}")


def as_message(given: Any, kind: type[NetDef] | type[OperatorDef] = NetDef) -> NetDef | OperatorDef:
    """The message in a `Net`, in serialized bytes, or `given` itself."""
    if isinstance(given, bytes):
        return kind.FromString(given)
    message = given.Proto() if hasattr(type(given), "Proto") else given
    if not isinstance(message, NetDef | OperatorDef):
        raise TypeError(f"expected a net or an operator; got {type(given).__name__}")
    return message


def as_net(given: Any) -> NetDef:
    """A private copy of a net, or a net of one operator."""
    message, net = as_message(given), NetDef()
    if isinstance(message, OperatorDef):
        net.op.append(message)
    else:
        net.CopyFrom(message)
    return net


@lru_cache(maxsize=MAX_ONE_OFF_NETS)
def _one_off_program(kind: type[NetDef] | type[OperatorDef], serialized: bytes) -> Program:
    return Program(as_net(kind.FromString(serialized)), backend_for, one_off=True)


class BlobMap(Mapping[str, Blob]):
    """The blobs that a workspace sees, by name."""

    def __init__(self, ws: "Workspace") -> None:
        self._ws = ws

    def __getitem__(self, name: Any) -> Blob:
        if (blob := self._ws.find(blob_name(name))) is None:
            raise KeyError(name)
        return blob

    def __iter__(self) -> Iterator[str]:
        return iter(self._ws.names())

    def __len__(self) -> int:
        return len(self._ws.names())


class Workspace:
    """Named blobs. A child workspace shares the blobs of its `parent`, and keeps new ones to itself."""

    def __init__(self, parent: "Workspace | None" = None) -> None:
        self.parent = parent
        self.nets: dict[str, RunningNet] = {}
        self.random_streams: dict[str, int] = {}
        self.generation = next(_generations)
        """Changes whenever a name stops leading to the blob that it led to."""
        self._blobs: dict[str, Blob] = {}
        self._one_off: dict[Program, RunningNet] = {}

    @property
    def blobs(self) -> BlobMap:
        return BlobMap(self)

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
        blob = self.find(name) or Blob(name)
        blob.feed(value, device_option)
        self.create_blob(name).content = blob.content

    def fetch(self, name: Any) -> Any:
        if (blob := self.find(name := blob_name(name))) is None:
            raise RuntimeError(f"blob {name!r} does not exist{suggest(name, self.names())}")
        return blob.fetch()

    fetch_blob = fetch

    def reset(self) -> None:
        """Forget every net, and every blob of its own."""
        for table in (self._blobs, self.nets, self._one_off, self.random_streams):
            table.clear()
        self.generation = next(_generations)

    def create_net(self, net: Any, overwrite: bool = False) -> RunningNet:
        """Check a net and keep it under its name, for running many times on tuned kernels."""
        program = Program(as_net(net), backend_for)
        if program.name in self.nets and not overwrite:
            raise RuntimeError(f"net {program.name!r} already exists; pass overwrite=True to replace it")
        for name in program.inputs:
            if self.find(name) is None:
                raise missing_input(next(call for call in program.calls if name in call.inputs), name, self)
        for call in program.calls:
            for name in call.outputs:
                self.create_blob(name)
            if call.op.traits.random and program.name in self.nets:
                self.random_streams.pop(call.outputs[0], None)
        self.nets[program.name] = running = RunningNet(program, self)
        return running

    def run(self, net: Any) -> None:
        """Run an operator or a net once."""
        self.one_off(net).run()

    def one_off(self, net: Any) -> RunningNet:
        message = as_message(net)
        if len(serialized := message.SerializeToString()) > MAX_CACHED_BYTES:
            return RunningNet(Program(as_net(message), backend_for, one_off=True), self)
        program = _one_off_program(type(message), serialized)
        if (running := self._one_off.get(program)) is None:
            if len(self._one_off) >= MAX_ONE_OFF_NETS:
                self._one_off.clear()
            running = self._one_off[program] = RunningNet(program, self)
        return running
