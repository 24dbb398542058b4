"""A model: an init net that fills the weights, a predict net, and which of its blobs are inputs and outputs."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from minifw.backends.registry import backend_for
from minifw.backends.stage_info import DEFINITION
from minifw.core.reference import blob_name
from minifw.ops.control.by_name import expanded_net
from minifw.ops.errors import OperatorError
from minifw.ops.io.queues import Waiting
from minifw.ops.missing import listed_missing
from minifw.ops.schema import REGISTRY, instantiate
from minifw.proto.arguments import argument_value
from minifw.proto.caffe2_pb2 import DeviceOption, NetDef, OperatorDef
from minifw.proto.declarations import FREE, INPUTS, BlobInfo, as_dims, declared_interface, declared_types
from minifw.proto.files import FormatError
from minifw.proto.nets import free_blobs, is_path, read_net, with_nested, written_blobs
from minifw.refusals import Refusal, listed, suggest
from minifw.runtime.cutting import cut_into_segments
from minifw.system.capacity import shortage
from minifw.system.devices import CPU
from minifw.system.time_limit import TimeLimit
from minifw.tensor_types import Array, TensorType
from minifw.workspace.explaining import infer_types
from minifw.workspace.running import RunningNet
from minifw.workspace.workspace import Workspace, as_net

_PLACEHOLDERS = [("ConstantFill", {"shape": [1]}), ("GivenTensorFill", {"shape": [1, 1], "values": [0]})]


def needed_blobs(net: NetDef) -> list[str]:
    """What must exist before a net runs, in the order of `external_input` and then of use."""
    written = set(written_blobs(net.op))
    passed_on = [name for name in net.external_output if name in net.external_input and name not in written]
    needed = dict.fromkeys([*free_blobs(net.op), *passed_on])
    return list(dict.fromkeys([*(name for name in net.external_input if name in needed), *needed]))


def weight_blobs(net: NetDef) -> set[str]:
    """The blobs that an operator takes as a filter, a bias, statistics or the like."""
    weights = set[str]()
    for op in net.op:
        with suppress(KeyError, Refusal):
            ports = (operator := REGISTRY[op.type]).schema.inputs.names(len(op.input))
            weights.update(
                x for x, port in zip(op.input, ports, strict=True) if port in operator.traits.weights.split()
            )
    return weights


def results(net: NetDef) -> list[str]:
    """The net's external outputs, or if it names none, the main outputs that no later operator reads."""
    unread = dict[str, None]()
    for op in net.op:
        for name in (*op.input, *op.output):
            unread.pop(name, None)
        unread.update(dict.fromkeys(op.output[:1]))
    return list(net.external_output or unread)


def declared_inputs(net: NetDef) -> dict[str, TensorType | None]:
    known = {*net.external_input, *needed_blobs(net)}
    return {name: x for name, x in declared_types(net, INPUTS).items() if name in known}


def blob_info(net: NetDef, weights: Mapping[str, TensorType]) -> dict[str, BlobInfo]:
    """What the net states of its inputs and outputs, and what follows from that at every size."""
    inputs = {name: x for name, x in declared_inputs(net).items() if x}
    fixed = {name: x for name, x in inputs.items() if FREE not in x.shape}
    types = {} if (stated := declared_interface(net)) else infer_types(net.op, {**weights, **fixed})
    return {name: BlobInfo(name, as_dims(x.shape), x.dtype) for name, x in (types | inputs).items()} | stated


def _is_placeholder(op: OperatorDef) -> bool:
    """Whether it is the dummy with which Caffe2's exporters make an input exist."""
    if len(op.arg) > 2 or any(len(argument.floats) > 1 for argument in op.arg):
        return False
    return (op.type, {argument.name: argument_value(argument) for argument in op.arg}) in _PLACEHOLDERS


def on_device(net: NetDef, option: DeviceOption) -> NetDef:
    """A copy of a net with every operator on one device."""
    net = as_net(net)
    net.device_option.device_type = option.device_type
    net.device_option.device_id = option.device_id
    for op in with_nested(net.op):
        if op.HasField("device_option"):
            op.device_option.ClearField("device_type")
            op.device_option.ClearField("device_id")
        if op.type in ("CopyCPUToGPU", "CopyGPUToCPU"):
            op.type = "Copy"
    return net


def refuse_unsupported(ops: Sequence[OperatorDef], label: str) -> None:
    """Refuse, all at once, the operators that do not exist, and those that would reach other files."""
    ops = list(with_nested(ops))
    if unknown := sorted({op.type for op in ops} - REGISTRY.keys()):
        raise OperatorError(f"{label} uses operators that are not supported: {listed_missing(unknown, REGISTRY)}")
    effects = [op for op in ops if REGISTRY[op.type].traits.effect]
    if reaching := sorted({op.type for op in effects if instantiate(op).traits.files}):
        raise OperatorError(f"{label} uses {listed(reaching)}, but a model may not read or write files")


def _refuse_queues(ops: Sequence[OperatorDef], label: str) -> None:
    if any(op.type == "CreateBlobsQueue" for op in with_nested(ops)):
        raise OperatorError(f"{label} makes a queue, for which it would wait for ever; give its batches as inputs")


def _loops_in(net: NetDef) -> list[OperatorDef]:
    return [op for op in with_nested(net.op) if op.type in REGISTRY and REGISTRY[op.type].traits.loops]


def run_init_net(net: NetDef, label: str, ws: Workspace) -> None:
    """Run a net from a model's file, unless it could reach other files, exhaust the memory or fail to end."""
    refuse_unsupported(net.op, label)
    if waiting := sorted({op.type for op in with_nested(net.op) if issubclass(REGISTRY[op.type], Waiting)}):
        raise OperatorError(f"{label} uses {listed(waiting)} as it is loaded, and could wait for ever")
    net = as_net(net) if _loops_in(net) else net  # copying is costly
    for op in _loops_in(net):
        op.engine = DEFINITION  # a kernel's loop does not look at the time
    parts = cut_into_segments(net, one_off=True)
    if len(parts) > 1:  # each segment checks only its own share
        types = infer_types(net.op, {}).values()
        if problem := shortage(sum(x.nbytes for x in types)):
            raise FormatError(f"{label} fills {problem}")
    TimeLimit(f"as {label} is loaded").run(RunningNet(net.name, parts, ws, one_off=True).run)


class Model:
    """Two nets, each a message, a `Net`, bytes or a path. Reading them runs nothing.

    Unless they are given or declared, the inputs are the blobs that the predict net needs and the init net does not
    fill, or else those that it fills with a placeholder, or else the first operator's first input. `arrays` are further
    weights, which nobody will change.
    """

    def __init__(
        self,
        init_net: Any,
        predict_net: Any,
        inputs: Iterable[Any] | None = None,
        outputs: Iterable[Any] | None = None,
        arrays: Mapping[str, Array] | None = None,
    ) -> None:
        self._arrays = arrays or {}
        self.init_label = os.fspath(init_net) if is_path(init_net) else "the init net"
        self.label = os.fspath(predict_net) if is_path(predict_net) else "the predict net"
        self.init_net = read_net(init_net, self.init_label)
        fills = {name: op for op in self.init_net.op for name in op.output}
        fills |= dict.fromkeys(self._arrays, OperatorDef())
        net = read_net(predict_net, self.label)
        named = list(net.external_output) if outputs is None else [*map(blob_name, outputs)]
        self.predict_net = net = expanded_net(net, [*fills, *net.external_input], named or None)
        self.needs = needed_blobs(net)
        self._refuse_mix_ups(fills, is_path(predict_net) and outputs is None)
        self.outputs = results(net) if outputs is None else named
        self.input_types = {name: x for name, x in declared_inputs(net).items() if x}
        self.inputs = self._find_inputs(fills) if inputs is None else [*map(blob_name, inputs)]
        self.missing = [name for name in self.needs if name not in fills and name not in self.inputs]
        """Weights that the init net does not fill."""
        readable = {*self.needs, *net.external_input}
        self._require("input", self.inputs, readable)
        self._require("output", self.outputs, {*self.needs, *written_blobs(net.op)})
        self.needs += [name for name in self.inputs if name not in self.needs]

    def _refuse_mix_ups(self, fills: Collection[str], from_file: bool) -> None:
        net = self.predict_net
        if not self.needs and net.op and {*needed_blobs(self.init_net)} & {*written_blobs(net.op)}:
            raise FormatError(f"the nets are swapped: {self.label} fills the weights that {self.init_label} reads")
        if not net.op and not net.external_output:
            raise FormatError(f"{self.label} has no operators")
        # The external blobs come last in a file, so one that was cut between two operators has none.
        if from_file and not net.external_input and not net.external_output and (unused := {*fills} - {*self.needs}):
            raise FormatError(
                f"{self.label} seems to be truncated: it names no external blobs, and never reads "
                f"{listed(sorted(unused))}. If it is whole, name its outputs"
            )

    def _require(self, kind: str, names: Sequence[str], known: Collection[str]) -> None:
        if absent := [name for name in names if name not in known]:
            raise FormatError(f"{self.label} has no {kind} {listed(absent)}{suggest(absent[0], known)}")

    def _find_inputs(self, fills: Mapping[str, OperatorDef]) -> list[str]:
        if any(argument.name == INPUTS and not argument.tensors for argument in self.predict_net.arg):
            return []
        weights = weight_blobs(self.predict_net)
        candidates = [name for name in self.needs if name not in weights]
        unfilled = [name for name in candidates if name not in fills]
        return (
            list(declared_inputs(self.predict_net))
            or unfilled
            or [name for name in candidates if _is_placeholder(fills[name])]
            or [name for op in self.predict_net.op[:1] for name in op.input[:1]]
        )

    def quantized_operators(self) -> list[str]:
        """The types of those in the predict net."""
        kinds = {op.type for op in with_nested(self.predict_net.op)} & REGISTRY.keys()
        return sorted(kind for kind in kinds if REGISTRY[kind].__module__.startswith("minifw.ops.quantized."))

    def refuse_incomplete(self) -> None:
        """Refuse a model that cannot run."""
        refuse_unsupported([*self.init_net.op, *self.predict_net.op], self.label)
        _refuse_queues(self.predict_net.op, self.label)
        if self.missing:
            raise FormatError(
                f"{self.init_label} does not fill {listed(self.missing)}, which {self.label} needs: it is truncated "
                "or from another model. If these are inputs, name the inputs"
            )

    def load_weights(self) -> Workspace:
        """A new workspace in which the init net has run, on the CPU."""
        _refuse_queues(self.init_net.op, self.init_label)
        net = self.init_net
        if net.device_option.device_type or any(op.device_option.device_type for op in net.op):  # copying is costly
            net = on_device(net, DeviceOption())
        run_init_net(net, self.init_label, ws := Workspace())
        for name, array in self._arrays.items():
            ws.create_blob(name).content = backend_for(CPU).adopt(array)
        return ws
