"""A damaged copy of a file that minifw wrote is read, or refused in minifw's own words with the workspace intact."""

import gzip
import struct
import traceback
from functools import cache
from pathlib import Path

import numpy as np
from google.protobuf import text_format

import minifw
from helpers.damaged_operators import FLOATS, INTEGERS
from helpers.fuzz_operators import assert_clear
from minifw import core, workspace
from minifw.io import mobile_exporter
from minifw.io.idx import read_idx
from minifw.io.predictor_exporter import PredictorExportMeta, load_nets, prepare_prediction_net, save_to_db
from minifw.ops.errors import OperatorError
from minifw.ops.io.saved_blobs import save_blobs
from minifw.ops.schema import REGISTRY
from minifw.proto.caffe2_pb2 import BlobProto, NetDef, TensorProtos
from minifw.proto.databases import read_records, write_records
from minifw.proto.metanet_pb2 import MetaNetDef
from minifw.proto.tensors import to_tensor
from minifw.workspace.model import Model

X = np.linspace(-1, 1, 72, dtype="f4").reshape(1, 2, 6, 6)
TENSORS = {dtype: np.arange(6).reshape(2, 3).astype(dtype) for dtype in ("f2", "f4", "f8", "i1", "u1", "i8", "?")}
TENSORS |= {"strings": np.array([b"a", b"bc"], object), "empty": np.zeros((0, 2), "f4")}
WORDS = [
    b"",
    b"x",
    b"y",
    b"w",
    b"\xff",
    b"NHWC",
    b"Tensor",
    b"DBReader",
    b"Add",
    b"Expand",
    b"ConstantOfShape",
    b"Tile",
]


@cache
def _model():
    """Its files, written to the current folder, and its two nets."""
    net = core.Net("model")
    y = net.Conv(["x", "w", "b"], "c", kernel=3, pad=1).Relu([], "r").MaxPool([], "p", kernel=2, stride=2)
    y = net.SpatialBN([y, "b", "b", "b", "b"], "n", is_test=1)
    y = net.Concat([y, net.Transpose(y, "t", axes=[0, 1, 3, 2])], ["j", "sizes"], axis=1)[0]
    y = net.Reshape(y.AveragePool([], "a", kernel=3), ["flat", "old"], shape=[0, -1])[0]
    net.FC([y, "v", "b"], "f").Softmax([], "y")
    weights = {"w": X.reshape(4, 2, 3, 3)[:2], "b": np.float32([1, 2]), "v": X.ravel()[:8].reshape(2, 4)}
    with workspace.WorkspaceGuard(workspace.Workspace()):
        for name, value in (weights | {"x": X}).items():
            workspace.FeedBlob(name, value)
        save_to_db("minidb", "model.minidb", PredictorExportMeta(net, weights, ["x"], ["y"]))
        return mobile_exporter.Export(workspace, net, weights)


def damaged_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = (rng.randrange(len(data) + 1) for _ in range(2))
        new = rng.choice([rng.randbytes(1), rng.randbytes(4), b"\xff\xff\xff\x7f", b"\0", b"9" * 12, data[other:][:30]])
        data[at : at + rng.choice([len(new)] * 6 + [0, 0, 20, len(data)])] = new
    return bytes(data)


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _messages(child)


def _scalar(rng, field):
    if field.enum_type:
        return rng.choice(list(field.enum_type.values_by_number))
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE, field.TYPE_BOOL):
        return rng.choice([False, True] if field.type == field.TYPE_BOOL else FLOATS)
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
        word = rng.choice([rng.choice(WORDS), rng.choice(sorted(REGISTRY)).encode()])
        return word if field.type == field.TYPE_BYTES else word.decode(errors="replace")
    return rng.choice(INTEGERS) if field.type == field.TYPE_INT64 else rng.choice(INTEGERS) % 2**31


def _damage_field(rng, message):
    """Set, drop or repeat one field, so that the message still parses."""
    part = rng.choice(list(_messages(message)))
    field = rng.choice([field for field, _ in part.ListFields()] * 8 + list(part.DESCRIPTOR.fields))
    value = getattr(part, field.name)
    if field.is_repeated and value and rng.random() < 0.9:
        at = rng.randrange(len(value))
        if rng.random() < 0.2:
            value.extend([value[at]] * rng.choice([1, 70]))
        elif field.message_type or rng.random() < 0.2:
            del value[at]
        else:
            value[at] = _scalar(rng, field)
    elif field.message_type or field.is_repeated or rng.random() < 0.2:
        part.ClearField(field.name)
    elif field.name == "content" and part.name == "!!META_NET_DEF":
        part.content = damaged_message(rng, MetaNetDef, part.content)
    else:
        setattr(part, field.name, _scalar(rng, field))


def damaged_message(rng, kind, data):
    if rng.random() < 0.3:
        return damaged_bytes(rng, data)
    _damage_field(rng, message := kind.FromString(data))
    return message.SerializePartialToString()


def _damaged_database(rng, source, kind):
    if rng.random() < 0.25:
        return _written(damaged_bytes(rng, Path(source).read_bytes()))
    records = [(record.key.decode(), record.value) for record in read_records(source)]
    key, value = records[at := rng.choice([0, rng.randrange(len(records))])]
    records[at : at + 1] = [(key, damaged_message(rng, kind, value) or b"\0")] * rng.choice([1] * 10 + [0, 2])
    return _written(b"".join(struct.pack("<ii", len(k), len(v)) + k.encode() + v for k, v in records))


def _written(data):
    (path := Path("damaged")).write_bytes(data)
    return path


def _predict(init_net, predict_net, compiled):
    if compiled:
        predictor = workspace.Predictor(init_net, predict_net)
        predictor.run([X] * len(predictor.inputs))
    else:
        (model := Model(init_net, predict_net)).refuse_incomplete()
        (ws := model.load_weights()).feed("x", X)
        ws.run(model.predict_net)


@cache
def _databases():
    save_blobs("checkpoint", "minidb", [*TENSORS.items(), ("text", b"text")], chunk=4)
    example = TensorProtos(protos=[to_tensor(TENSORS["u1"]), to_tensor(TENSORS["f4"])]).SerializeToString()
    write_records("examples", [(key, example) for key in "abc"])
    return "checkpoint", "examples"


def checkpoint(rng, compiled):
    path = _damaged_database(rng, _databases()[0], BlobProto)
    workspace.RunOperatorOnce(core.CreateOperator("Load", [], [], db=str(path), load_all=1))


def examples(rng, compiled):
    path, net = _damaged_database(rng, _databases()[1], TensorProtos), core.Net("examples")
    net.TensorProtosDBInput(net.CreateDB([], "reader", db=str(path), db_type="minidb"), ["a", "b"], batch_size=4)
    workspace.RunNetOnce(net)


def tensor(rng, compiled):
    workspace.FeedBlob("tensor", rng.choice(list(TENSORS.values())))
    workspace.DeserializeBlob("f4", damaged_message(rng, BlobProto, workspace.SerializeBlob("tensor")))


def idx(rng, compiled):
    data = b"\0\0\x08\x03" + struct.pack(">3I", 2, 3, 2) + bytes(range(12))
    forms = [damaged_bytes(rng, data), damaged_bytes(rng, gzip.compress(data, mtime=0))]
    read_idx(_written(rng.choice([*forms, gzip.compress(forms[0])])))


def binary_net(rng, compiled):
    nets, i = list(_model()), rng.randrange(2)
    nets[i] = _written(damaged_message(rng, NetDef, nets[i].SerializeToString()))
    _predict(*nets, compiled)


def text_net(rng, compiled):
    nets, i = list(_model()), rng.randrange(2)
    nets[i] = _written(damaged_bytes(rng, text_format.MessageToBytes(nets[i])))
    _predict(*nets, compiled)


def predictor(rng, compiled):
    _model()
    path = _damaged_database(rng, "model.minidb", BlobProto)
    if rng.random() < 0.3:
        with workspace.WorkspaceGuard(workspace.Workspace()):
            prepare_prediction_net(path, "minidb")
    else:
        _predict(*load_nets(path), compiled)


@cache
def _onnx_model():
    from minifw.io.onnx import to_onnx

    return to_onnx(*_model(), {"x": X.shape})


def onnx(rng, compiled):
    from minifw.io.onnx import from_onnx

    model = _onnx_model()
    _predict(*from_onnx(_written(damaged_message(rng, type(model), model.SerializeToString()))), compiled)


TOPICS = {f.__name__: f for f in (checkpoint, examples, tensor, idx, binary_net, text_net, predictor, onnx)}


def check(kind, rng, compiled):
    workspace.FeedBlob("f4", X)
    try:
        TOPICS[kind](rng, compiled)
    except OperatorError as error:
        assert_clear(error)
    except (RuntimeError, ValueError) as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        if not (last.filename.startswith(minifw.__path__[0]) and last.line.startswith("raise ")):
            raise
    else:
        yield f"{kind} read"
        if compiled and kind in ("binary_net", "text_net", "onnx"):
            yield "  ran on kernels"
        return
    np.testing.assert_array_equal(workspace.FetchBlob("f4"), X)
    yield f"{kind} refused"
