"""A damaged copy of a file that minifw wrote is read, or refused in minifw's own words with the workspace intact."""

import gzip
import shutil
import struct
import traceback
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
from google.protobuf import text_format

import minifw
from helpers import fuzz_models
from helpers.damaged_messages import damaged_bytes, damaged_message
from helpers.endless_loops import with_short_loops
from helpers.fuzz_operators import assert_clear
from minifw import core, workspace
from minifw.io import mobile_exporter
from minifw.io.idx import read_idx
from minifw.io.predictor_exporter import PredictorExportMeta, load_nets, prepare_prediction_net, save_to_db
from minifw.ops.errors import OperatorError
from minifw.ops.io.saved_blobs import save_blobs
from minifw.proto.caffe2_pb2 import BlobProto, NetDef, TensorProtos
from minifw.proto.databases import read_records, write_records
from minifw.proto.tensors import to_tensor
from minifw.runtime.segment import Segment
from minifw.workspace.model import Model

LMDB_PAGE = 4096
X = np.linspace(-1, 1, 72, dtype="f4").reshape(1, 2, 6, 6)
TENSORS = {dtype: np.arange(6).reshape(2, 3).astype(dtype) for dtype in ("f2", "f4", "f8", "i1", "u1", "i8", "?")}
TENSORS |= {"strings": np.array([b"a", b"bc"], object), "empty": np.zeros((0, 2), "f4")}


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


def _load_and_run(sources, feeds, compiled):
    with nullcontext() if compiled else mock.patch.object(Segment, "compiles", return_value=False):
        loaded = minifw.load(*sources)
        assert len(loaded.output_info) == len(loaded.outputs)
        with_short_loops(loaded.run, [feeds.get(name, X) for name in loaded.inputs])


def _pair_of(make, rng, compiled):
    *nets, feeds = make(rng)
    files = [net.SerializeToString() for net in nets]
    i = rng.choice([0, 1, 1, 1])
    files[i] = _written(damaged_message(rng, NetDef, files[i]))
    _load_and_run(files, feeds, compiled)


def _onnx_of(make, rng, compiled):
    model, feeds = make(rng)
    _load_and_run([_written(damaged_message(rng, type(model), model.SerializeToString()))], feeds, compiled)


def onnx_external(rng, compiled):
    model, feeds = rng.choice(list(fuzz_models.ONNX.values()))(rng)
    path, weights = fuzz_models.saved_with_weights_apart(model)
    if rng.random() < 0.3:
        weights.write_bytes(damaged_bytes(rng, weights.read_bytes()))
    else:
        path.write_bytes(damaged_message(rng, type(model), model.SerializeToString()))
    _load_and_run([path], feeds, compiled)


@cache
def _lmdb_pages():
    _model()
    write_records("whole", [(x.key.decode(), x.value) for x in read_records("model.minidb")], "lmdb")
    return Path("whole/data.mdb").read_bytes()


def lmdb(rng, compiled):
    """Its records are damaged, or the pages that hold them."""
    shutil.rmtree(folder := Path("lmdb"), ignore_errors=True)
    pages = _lmdb_pages()
    if rng.random() < 0.5:
        records = {record.key.decode(): record.value for record in read_records("model.minidb")}
        key = rng.choice(list(records))
        records[key] = damaged_message(rng, BlobProto, records[key]) or b"\0"
        write_records(folder, records.items(), "lmdb")
    else:
        folder.mkdir()
        start = rng.randrange(0, len(pages), LMDB_PAGE) + rng.choice([0, 0, LMDB_PAGE - 512, rng.randrange(LMDB_PAGE)])
        stop = start + rng.choice([24, 160, 512])
        changed = damaged_bytes(rng, pages[start:stop]).ljust(stop - start, b"\0")[: stop - start]
        (folder / "data.mdb").write_bytes(pages[:start] + changed + pages[stop:] * (rng.random() < 0.9))
    _load_and_run([folder], {}, compiled)


TOPICS = {f.__name__: f for f in (checkpoint, examples, tensor, idx, binary_net, text_net, predictor, lmdb)}
TOPICS |= {f"net_{name}": partial(_pair_of, make) for name, make in fuzz_models.NETS.items()}
TOPICS |= {f"onnx_{name}": partial(_onnx_of, make) for name, make in fuzz_models.ONNX.items()}
TOPICS |= {"onnx": onnx, "onnx_external": onnx_external}


def check(kind, rng, compiled):
    workspace.FeedBlob("f4", X)
    try:
        TOPICS[kind](rng, compiled)
    except OperatorError as error:
        if not isinstance(error.__cause__, MemoryError):  # under the cap, which no rule can foresee exactly
            assert_clear(error)
    except (RuntimeError, ValueError) as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        if not (last.filename.startswith(minifw.__path__[0]) and last.line.startswith("raise ")):
            raise
    else:
        yield f"{kind} read"
        if compiled and TOPICS[kind] not in (checkpoint, examples, tensor, idx, predictor):
            yield "  ran on kernels"
        return
    np.testing.assert_array_equal(workspace.FetchBlob("f4"), X)
    yield f"{kind} refused"
