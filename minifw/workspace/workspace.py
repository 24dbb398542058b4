"""A workspace: named blobs, and the nets that run on them."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from minifw.backends import backend_for
from minifw.backends.cpu.memory import release_spares
from minifw.core.net import Net
from minifw.core.plans import ExecutionStep, Plan
from minifw.core.reference import blob_name
from minifw.ops import python_functions
from minifw.ops.errors import suggest
from minifw.ops.random_streams import RandomStreams
from minifw.planner.segment import Program
from minifw.proto.caffe2_pb2 import DeviceOption, NetDef, OperatorDef, PlanDef
from minifw.proto.devices import device_of
from minifw.workspace.blob import Blob
from minifw.workspace.feeding import to_value
from minifw.workspace.plans import run_plan
from minifw.workspace.running import RunningNet, missing_input

MAX_CACHED_BYTES = 1 << 18
"""A one-off net that is larger holds weights, which should not outlive it."""
MAX_ONE_OFF_NETS = 128


def as_message(given: Any, kind: type[NetDef] | type[OperatorDef] = NetDef) -> NetDef | OperatorDef:
    """The message in a `Net`, in serialized bytes, or `given` itself."""
    if isinstance(given, (OperatorDef, NetDef)):
        return given
    if isinstance(given, bytes):
        return kind.FromString(given)
    if not isinstance(given, Net):
        raise TypeError(f"expected a net or an operator; got {type(given).__name__}")
    return given.Proto()


def as_net(given: Any) -> NetDef:
    """A private copy of a net, or a net of one operator."""
    message, net = as_message(given), NetDef()
    if isinstance(message, OperatorDef):
        net.op.append(message)
    else:
        net.CopyFrom(message)
    return net


@lru_cache(maxsize=MAX_ONE_OFF_NETS)
def _one_off_program(is_net: bool, serialized: bytes) -> Program:
    net = as_net((NetDef if is_net else OperatorDef).FromString(serialized))
    python_functions.borrow_functions(net)
    return Program(net, backend_for, one_off=True)


class BlobMap(Mapping[str, Blob]):
    """The blobs that a workspace sees, by name."""

    def __init__(self, ws: "Workspace") -> None:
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


class Workspace:
    """Named blobs. A child workspace shares the blobs of its `parent`, and keeps new ones to itself."""

    def __init__(self, parent: "Workspace | None" = None) -> None:
        self.parent = parent
        self.root_folder: str = parent.root_folder if parent else "."
        self.nets: dict[str, RunningNet] = {}
        self.random_streams = RandomStreams()
        self._removals = 0
        self._blobs: dict[str, Blob] = {}
        self._one_off: dict[Program, RunningNet] = {}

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

    feed_blob, fetch_blob = feed, fetch

    def has_blob(self, name: Any) -> bool:
        return self.find(blob_name(name)) is not None

    def remove_blob(self, name: Any) -> bool:
        """Forget a blob of its own, and say whether there was one."""
        if blob := self._blobs.pop(blob_name(name), None):
            blob.content = None  # a net that has looked it up would keep the value alive
        self._removals += 1
        return blob is not None

    def reset(self) -> None:
        """Forget every net, and every blob of its own, and free their memory."""
        for table in (self.nets, self._one_off, self.random_streams):
            table.clear()
        for name in list(self._blobs):
            self.remove_blob(name)
        python_functions.sweep()
        release_spares()

    def prepare(self, net: Any) -> RunningNet:
        """A net for running many times here, which the workspace does not keep."""
        program = Program(as_net(net), backend_for)
        self.random_streams.note_net([call.op for call in program.calls])
        return RunningNet(program, self)

    def create_net(self, net: Any, overwrite: bool = False) -> RunningNet:
        """Check a net and keep it under its name, for running many times on tuned kernels."""
        program = (running := self.prepare(net)).program
        if program.name in self.nets and not overwrite:
            raise RuntimeError(f"net {program.name!r} already exists; pass overwrite=True to replace it")
        for name in program.inputs:
            if self.find(name) is None:
                raise missing_input(program.calls, name, self)
        for call in program.calls:
            for name in call.outputs:
                self.create_blob(name)
        self.nets[program.name] = running.for_keeping()
        return running

    def created_net(self, net: Any) -> RunningNet:
        """The net that `create_net` keeps under this name, or under this net's name."""
        name = blob_name(net) if isinstance(net, str | bytes) else as_message(net).name
        if (running := self.nets.get(name)) is None:
            raise RuntimeError(f"net {name!r} does not exist{suggest(name, self.nets)}; create it with CreateNet first")
        return running

    def run(self, net: Any) -> None:
        """Run an operator, a net or a plan once."""
        if isinstance(net, Plan | ExecutionStep | PlanDef):
            run_plan(self, net)
        else:
            self.one_off(net).run()

    def one_off(self, net: Any) -> RunningNet:
        message = as_message(net)
        serialized = message.SerializePartialToString()  # `SerializeToString` would keep its Python functions for good
        if len(serialized) > MAX_CACHED_BYTES:
            return RunningNet(Program(as_net(message), backend_for, one_off=True), self)
        program = _one_off_program(type(message) is NetDef, serialized)
        if (running := self._one_off.get(program)) is None:
            if len(self._one_off) >= MAX_ONE_OFF_NETS:
                self._one_off.clear()
            running = self._one_off[program] = RunningNet(program, self).for_keeping()
        return running
