"""A workspace: named blobs, and the nets that run on them."""

from functools import lru_cache
from typing import Any, ClassVar

from minifw import tuning
from minifw.backends.cpu.memory import release_spares
from minifw.core.execution_steps import ExecutionStep, Plan
from minifw.core.net import Net
from minifw.core.reference import blob_name
from minifw.ops.io import python_functions
from minifw.ops.train.roles import roles_of
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef, PlanDef
from minifw.proto.nets import free_blobs
from minifw.proto.precision import Precision, set_precision
from minifw.refusals import suggest
from minifw.runtime.cutting import cut_into_segments
from minifw.runtime.segment import Part
from minifw.workspace.execution_steps import run_plan
from minifw.workspace.running import RunningNet
from minifw.workspace.store import BlobStore


def as_message(given: Any, kind: type[NetDef] | type[OperatorDef] = NetDef) -> NetDef | OperatorDef:
    """The message in a `Net`, in serialized bytes, or `given` itself."""
    if isinstance(given, (OperatorDef, NetDef)):
        return given
    if isinstance(given, bytes):
        return kind.FromString(given)
    if not isinstance(given, Net):
        raise TypeError(f"expected a net or an operator; got {type(given).__name__}")
    return given.Proto()


def GetNetName(net: Any) -> str:
    """Of a `Net` or a `NetDef`. A name stands for itself."""
    return blob_name(net) if isinstance(net, str | bytes) else as_message(net).name


def as_net(given: Any) -> NetDef:
    """A private copy of a net, or a net of one operator."""
    message = as_message(given)
    net = NetDef()
    if isinstance(message, OperatorDef):
        net.op.append(message)
    else:
        net.CopyFrom(message)
    return net


@lru_cache(maxsize=tuning.MAX_ONE_OFF_NETS)
def _one_off_parts(is_net: bool, serialized: bytes) -> list[Part]:
    """Shared by all workspaces, so that a new one finds the plans."""
    net = as_net((NetDef if is_net else OperatorDef).FromString(serialized))
    python_functions.borrow_functions(net)
    return cut_into_segments(net, one_off=True)


class Workspace(BlobStore):
    """Named blobs, and nets. A child workspace shares the blobs of its `parent`, and keeps new ones to itself."""

    current: ClassVar[Any]
    """The calling thread's workspace."""

    def __init__(self, parent: "Workspace | None" = None) -> None:
        super().__init__(parent)
        self.nets: dict[str, RunningNet] = {}
        self._one_off: dict[tuple[bool, bytes], RunningNet] = {}

    def child(self) -> "Workspace":
        return type(self)(self)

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
        message = as_net(net)
        running = RunningNet(message.name, cut_into_segments(message), self)
        self.random_streams.note_net(roles_of([call.op for call in running.calls]))
        return running

    def create_net(self, net: Any, overwrite: bool = False, precision: Precision | None = None) -> RunningNet:
        """Check a net and keep it under its name, for running many times on compiled kernels."""
        if precision is not None:
            set_precision(net := as_net(net), precision)
        running = self.prepare(net)
        if running.name in self.nets and not overwrite:
            raise RuntimeError(f"net {running.name!r} already exists; pass overwrite=True to replace it")
        for name in free_blobs(call.definition for call in running.calls):
            if self.find(name) is None:
                raise self.missing_input(running.calls, name)
        for call in running.calls:
            for name in call.outputs:
                self.create_blob(name)
        self.nets[running.name] = running.for_keeping()
        return running

    def created_net(self, net: Any) -> RunningNet:
        """The net that `create_net` keeps under this name, or under this net's name."""
        name = GetNetName(net)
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
        is_net = type(message) is NetDef
        if len(serialized) > tuning.MAX_ONE_OFF_BYTES:
            return self._once(message, cut_into_segments(as_net(message), one_off=True))
        if (running := self._one_off.get((is_net, serialized))) is None:
            if len(self._one_off) >= tuning.MAX_ONE_OFF_NETS:
                self._one_off.clear()
            running = self._once(message, _one_off_parts(is_net, serialized)).for_keeping()
            self._one_off[is_net, serialized] = running
        return running

    def _once(self, message: NetDef | OperatorDef, parts: list[Part]) -> RunningNet:
        return RunningNet(message.name if isinstance(message, NetDef) else "", parts, self, one_off=True)
