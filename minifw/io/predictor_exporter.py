"""A trained model as one database: its parameters, and a table of contents that holds its nets."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partialmethod
from types import SimpleNamespace
from typing import Any

from minifw.core import Net
from minifw.core.reference import blob_name
from minifw.core.scope import CurrentDeviceScope
from minifw.io.mobile_exporter import any_batch, assemble, current_type, fetch_all, make_op
from minifw.ops.io.db_input import DBReader
from minifw.ops.io.saved_blobs import Saved, load_blobs, save_blobs
from minifw.ops.schema import instantiate
from minifw.proto.caffe2_pb2 import DeviceOption, NetDef, OperatorDef
from minifw.proto.declarations import declare_inputs
from minifw.proto.files import FilePath, FormatError, parse_message
from minifw.proto.metanet_pb2 import BlobsMap, MetaNetDef, NetsMap
from minifw.proto.nets import check_net, read_net, with_nested, written_blobs
from minifw.refusals import leniency, listed, refuse_or_ignore
from minifw.tensor_types import FLOAT32, TensorType
from minifw.workspace.current import current
from minifw.workspace.model import (
    declared_inputs,
    needed_blobs,
    on_device,
    refuse_unsupported,
    run_init_net,
    weight_blobs,
)
from minifw.workspace.workspace import Workspace, as_net

_CONTENTS, _READER = "!!META_NET_DEF", "!!PREDICTOR_DBREADER"
_BLOB_KEYS = "PARAMETERS_BLOB_TYPE", "INPUTS_BLOB_TYPE", "OUTPUTS_BLOB_TYPE"
_NET_KEYS = "GLOBAL_INIT_NET_TYPE", "PREDICT_INIT_NET_TYPE", "PREDICT_NET_TYPE"
_OTHER_KEYS = "TRAIN_INIT_PLAN_TYPE", "TRAIN_PLAN_TYPE", "SINGLE_PREDICTOR", "MULTI_PREDICTOR", "SHAPE_INFO_BLOB"

predictor_constants = SimpleNamespace(
    META_NET_DEF=_CONTENTS, PREDICTOR_DBREADER=_READER, **{key: key for key in _BLOB_KEYS + _NET_KEYS + _OTHER_KEYS}
)
"""The names of a predictor file's own blobs, and the keys of its table of contents."""


def get_comp_name(string: str, name: str) -> str:
    """A key of the table of contents, for the model that is called `name`."""
    return f"{string}_{name}" if name else string


@dataclass
class PredictorExportMeta:
    """What to export. Blobs that the net needs are saved even if `parameters` leaves them out.

    `shapes` gives inputs and outputs other shapes than they have in the workspace. `global_init_net` and
    `extra_init_net` run after the parameters are loaded.
    """

    predict_net: Any
    parameters: Iterable[Any]
    inputs: Iterable[Any]
    outputs: Iterable[Any]
    shapes: Mapping[Any, Sequence[int]] | None = None
    name: str = ""
    extra_init_net: Any = None
    global_init_net: Any = None
    net_type: str | None = None
    num_workers: int | None = None

    def __post_init__(self) -> None:
        self.parameters, self.inputs, self.outputs = (
            list(dict.fromkeys(map(blob_name, names))) for names in (self.parameters, self.inputs, self.outputs)
        )
        if both := [name for name in self.parameters if name in {*self.inputs, *self.outputs}]:
            raise ValueError(f"a parameter cannot also be an input or an output: {listed(both)}")

    def _key(self, kind: str) -> str:
        return get_comp_name(kind, self.name)

    parameters_name = partialmethod(_key, predictor_constants.PARAMETERS_BLOB_TYPE)
    inputs_name = partialmethod(_key, predictor_constants.INPUTS_BLOB_TYPE)
    outputs_name = partialmethod(_key, predictor_constants.OUTPUTS_BLOB_TYPE)
    global_init_name = partialmethod(_key, predictor_constants.GLOBAL_INIT_NET_TYPE)
    predict_init_name = partialmethod(_key, predictor_constants.PREDICT_INIT_NET_TYPE)
    predict_net_name = partialmethod(_key, predictor_constants.PREDICT_NET_TYPE)


def _reads_batches(op: OperatorDef) -> bool:
    return op.type in ("TensorProtosDBInput", "ImageInput") and len(op.input) == 1


def _ops_of(net: Any) -> Sequence[OperatorDef]:
    return [] if net is None else read_net(net).op


def _gather(ws: Workspace, meta: PredictorExportMeta) -> tuple[MetaNetDef, dict[str, Any]]:
    """A model's table of contents, and its parameters."""
    net = as_net(read_net(meta.predict_net))
    inputs = list(meta.inputs)
    outputs = list(meta.outputs)
    needs = needed_blobs(net)
    known = {*needs, *net.external_input, *written_blobs(net.op)}
    if absent := [name for name in inputs + outputs if name not in known]:
        refuse_or_ignore(f"net {net.name!r} has no blob {listed(absent)}")
        inputs, outputs = ([name for name in side if name in known] for side in (inputs, outputs))
    global_ops = _ops_of(meta.global_init_net)
    extra_ops = _ops_of(meta.extra_init_net)
    setup = NetDef(op=[*global_ops, *extra_ops])
    provided = {*inputs, *written_blobs(setup.op)}
    provided.update(op.input[0] for op in net.op if _reads_batches(op))  # a reader stays the script's own
    constants = set[str]()
    if leniency.is_on and any(op.is_gradient_op for op in net.op):  # an old trainer's checkpoint
        provided.update(name for name in needs if not current_type(ws, name))
        constants = {*needs} - {*meta.parameters, *written_blobs(net.op), *weight_blobs(net), *needed_blobs(setup)}
    for_setup = [name for name in needed_blobs(setup) if name not in inputs + outputs]  # those are filled with zeros
    parameters = fetch_all(ws, [*meta.parameters, *for_setup, *(name for name in needs if name not in provided)])
    types = {name: x for name in inputs + outputs if (x := current_type(ws, name))}
    shapes = {name: x.shape for name, x in types.items()}
    shapes |= {blob_name(name): tuple(shape) for name, shape in (meta.shapes or {}).items()}
    zeros = [make_op("ConstantFill", [], [name], shape=shapes.get(name, [1]), value=0.0) for name in inputs + outputs]
    net.external_input[:], net.external_output[:] = dict.fromkeys(inputs + needs), outputs
    if not declared_inputs(net).keys() >= {*inputs}:
        declare_inputs(net, {x: any_batch(replace(types[x], shape=shapes[x])) if x in types else None for x in inputs})
    net.MergeFrom(NetDef(type=meta.net_type, num_workers=meta.num_workers))
    loaded = [name for name in parameters if name not in constants]  # a resumed trainer keeps its own settings
    load = [make_op("Load", [_READER], loaded)] if loaded else []
    nets = (
        NetDef(name="global-init", op=[*load, *global_ops], external_input=[_READER], external_output=loaded),
        NetDef(name="predict-init", op=[*zeros, *extra_ops]),
        net,
    )
    names = list(parameters), inputs, outputs
    contents = MetaNetDef(
        blobs=[BlobsMap(key=meta._key(kind), value=value) for kind, value in zip(_BLOB_KEYS, names, strict=True)],
        nets=[NetsMap(key=meta._key(kind), value=value) for kind, value in zip(_NET_KEYS, nets, strict=True)],
    )
    return contents, parameters


def get_meta_net_def(predictor_export_meta: PredictorExportMeta, ws: Workspace | None = None) -> MetaNetDef:
    """The table of contents that `save_to_db` would write."""
    return _gather(ws or current.ws, predictor_export_meta)[0]


def write_predictor(ws: Workspace, path: FilePath, db_type: str, meta: PredictorExportMeta) -> None:
    """`save_to_db` from a given workspace."""
    contents, parameters = _gather(ws, meta)
    # Caffe2 looks for the table of contents from the start of the file.
    save_blobs(path, db_type, [(_CONTENTS, contents.SerializeToString()), *parameters.items()])


def save_to_db(
    db_type: str, db_destination: FilePath, predictor_export_meta: PredictorExportMeta, use_ideep: bool = False
) -> None:
    """Write a model with the current workspace's parameters, all or nothing. IDEEP's blobs are the CPU's."""
    write_predictor(current.ws, db_destination, db_type, predictor_export_meta)


def _table_of_contents(blobs: Mapping[str, Saved], path: FilePath) -> MetaNetDef:
    if _CONTENTS not in blobs or not isinstance(data := blobs[_CONTENTS].content, bytes):
        raise FormatError(f"{path} has no {_CONTENTS}: it is a checkpoint and not a model, or is truncated")
    return parse_message(MetaNetDef, data, f"the table of contents of {path}")


def _holds_a_reader(path: FilePath, db_type: str) -> bool:
    """A saved reader could name any other file."""
    return any(isinstance(saved.content, DBReader) for saved in load_blobs(path, db_type).values())


def _loads_parameters(op: OperatorDef) -> bool:
    """From the model's own file, and only into its outputs."""
    return (op.type, list(op.input)) == ("Load", [_READER]) and not instantiate(op).reads_workspace


def load_from_db(filename: FilePath, db_type: str, device_option: DeviceOption | None = None) -> MetaNetDef:
    """A model's table of contents. Its global init net then loads the parameters into the current workspace.

    `device_option`, or else the open device scope, moves its nets to that device.
    """
    contents = _table_of_contents(load_blobs(filename, db_type, lambda name: name == _CONTENTS), filename)
    option = device_option or CurrentDeviceScope()
    for entry in contents.nets:
        net = check_net(entry.value, str(filename))
        ops = [op for op in net.op if not _loads_parameters(op)]
        if any(_READER in (*op.input, *op.output) for op in with_nested(ops)):  # it could put a saved reader there
            raise FormatError(f"{filename} uses {_READER} for more than to load its parameters")
        if any(map(_reads_batches, ops)) and not _holds_a_reader(filename, db_type):
            ops = [op for op in ops if not _reads_batches(op)]  # a training net, which reads what the script opens
        refuse_unsupported(ops, str(filename))
        if option is not None:
            net.CopyFrom(on_device(net, option))
            for op in net.op:  # scripts move operators into nets of their own
                op.device_option.MergeFrom(net.device_option)
    current.ws.run(make_op("CreateDB", [], [_READER], db=os.fspath(filename), db_type=db_type))
    return contents


class _PredictorFile:
    """The parameters are read here and not by the file's own Load operator, which could name any other file."""

    def __init__(self, path: FilePath, db_type: str) -> None:
        blobs = load_blobs(path, db_type)
        contents = _table_of_contents(blobs, path)

        def entry(entries: Iterable[Any], key: str) -> Any:
            if (value := next((x.value for x in entries if str(x.key).startswith(key)), None)) is None:
                raise FormatError(f"the table of contents of {path} has no {key}")
            return value

        parameters, self.inputs, outputs = ([*map(str, entry(contents.blobs, key))] for key in _BLOB_KEYS)
        global_init, predict_init, self.net = (check_net(entry(contents.nets, key), str(path)) for key in _NET_KEYS)
        if missing := [name for name in parameters if name not in blobs]:
            raise FormatError(f"{path} is truncated: it lacks the parameters {listed(missing)}")
        self.parameters = {name: blobs[name].content for name in parameters}
        self.setup = [op for op in (*global_init.op, *predict_init.op) if _READER not in op.input]
        self.net.external_output[:] = outputs


def prepare_prediction_net(filename: FilePath, db_type: str, device_option: DeviceOption | None = None) -> Net:
    """Load a model's parameters into the current workspace, and create its predict net there.

    `device_option`, or else the open device scope, moves the model to that device.
    """
    file, ws = _PredictorFile(filename, db_type), current.ws
    refuse_unsupported([*file.setup, *file.net.op], str(filename))
    if (option := device_option or CurrentDeviceScope()) is not None:
        file.net = on_device(file.net, option)
    home = next((op.device_option for op in file.net.op if op.device_option.device_type), file.net.device_option)
    for name, content in file.parameters.items():
        ws.feed(name, content, home)
    run_init_net(on_device(NetDef(op=file.setup), home), str(filename), ws)
    ws.create_net(net := Net(file.net))
    return net


def load_nets(filename: FilePath, db_type: str = "minidb") -> tuple[NetDef, NetDef]:
    """A model's init net and predict net, as `Predictor` and `to_onnx` take them."""
    file = _PredictorFile(filename, db_type)
    dummies = {op.output[0]: op for op in file.setup if op.type == "ConstantFill" and op.output}
    shapes = {name: tuple(x.ints) for name, op in dummies.items() for x in op.arg if x.name == "shape"}
    types = {name: any_batch(TensorType(shape, FLOAT32)) for name, shape in shapes.items() if shape != (1,)}
    declared = declared_inputs(file.net)
    init_net, net = assemble(file.net, file.parameters, {x: declared.get(x) or types.get(x) for x in file.inputs})
    ports = {*file.inputs, *net.external_output}
    init_net.op.extend(op for op in file.setup if not ports.issuperset(written_blobs(with_nested([op]))))
    return init_net, net
