from pathlib import Path

import numpy as np
import pytest
from helpers.extras import DB_TYPES
from helpers.recordings import FILES

from minifw import core, load, workspace
from minifw.io import mobile_exporter
from minifw.io.mobile_exporter import add_tensor, make_op
from minifw.io.predictor_exporter import PredictorExportMeta, load_nets, prepare_prediction_net, save_to_db
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.databases import read_records, write_records
from minifw.proto.files import FormatError
from minifw.workspace import Predictor, Workspace, WorkspaceGuard

GOLDEN = Path(__file__).parent / "golden"
"""Written by version 0.1, most from the model below. Never write them again: every release has to read them."""

X = np.float32([[1, -2, 3], [0.5, 0, -1]])
WEIGHTS = {
    "w": np.float32([[0.5, 1, -1], [2, 0.25, 0]]),
    "b": np.float32([1, -1]),
    "scale": np.float32([2, 3]),
    "bias": np.float32([0, 1]),
    "mean": np.float32([0.5, -0.5]),
    "var": np.float32([4, 0.25]),
}
Y = [[-4, 7], [1.75, 4]]


@pytest.fixture
def net():
    net = core.Net("golden")
    net.SpatialBN([net.FC(["x", "w", "b"], "h"), "scale", "bias", "mean", "var"], "y", is_test=1, epsilon=0.0)
    with WorkspaceGuard(Workspace()):
        for name, value in {**WEIGHTS, "x": X * 77}.items():
            workspace.FeedBlob(name, value)
        yield net


def predict(path, db_type="minidb", x=X, name="x", output="y", **options):
    with WorkspaceGuard(Workspace()):
        net = prepare_prediction_net(path, db_type, **options)
        workspace.FeedBlob(name, x, options.get("device_option"))
        workspace.RunNet(net)
        return workspace.FetchBlob(output)


def test_export_takes_the_statistics_and_leaves_the_data(net):
    init_net, predict_net = mobile_exporter.Export(workspace, net, ["w", "b", "scale", "bias"])
    np.testing.assert_allclose(Predictor(init_net, predict_net).run([X]), [Y])
    (ws := Workspace()).run(init_net)
    assert ws.fetch("x").tolist() == [[0]]


def test_export_with_stated_inputs(net):
    nets = mobile_exporter.Export(workspace, net, [], inputs=["b", "x"])
    np.testing.assert_allclose(Predictor(*nets).run([WEIGHTS["b"], X]), [Y])
    with pytest.raises(RuntimeError, match="needs 'w', 'b', 'scale', 'bias', 'mean', 'var'"):
        mobile_exporter.Export(Workspace(), net, [])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "?", "O"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 40)])
def test_an_init_net_holds_every_type_exactly(dtype, shape):
    x = np.asarray(np.random.default_rng(0).uniform(-1, 120, shape))
    x = np.asarray(x.astype("S").astype(object) if dtype == "O" else x.astype(dtype))
    add_tensor(init_net := NetDef(), "x", x)
    (ws := Workspace()).run(init_net)
    np.testing.assert_array_equal(ws.fetch("x"), x, strict=True)


@pytest.mark.parametrize("db_type", DB_TYPES)
def test_predictor_file(net, db_type, tmp_path):
    before = workspace.Blobs()
    save_to_db(db_type, tmp_path / "model", PredictorExportMeta(net, ["w", "b"], ["x"], ["y"], name="named"))
    assert workspace.Blobs() == before
    np.testing.assert_allclose(predict(tmp_path / "model", db_type), Y)
    np.testing.assert_allclose(Predictor(*load_nets(tmp_path / "model", db_type)).run([X]), [Y])


def test_predictor_file_on_a_gpu(cuda):
    np.testing.assert_allclose(predict(GOLDEN / "model.minidb", device_option=cuda), Y)


def test_extra_init_net(net, tmp_path):
    extra = NetDef(op=[make_op("Scale", ["scale"], ["scale"], scale=2.0)])
    save_to_db("minidb", tmp_path / "model", PredictorExportMeta(net, [], ["x"], ["y"], extra_init_net=extra))
    for y in predict(tmp_path / "model"), Predictor(*load_nets(tmp_path / "model")).run([X])[0]:
        np.testing.assert_allclose(y, 2 * np.array(Y) - WEIGHTS["bias"])


def test_a_predictor_file_may_not_reach_other_files(net, tmp_path):
    extra = NetDef(op=[make_op("Save", ["w"], [], db=str(tmp_path / "other"))])
    save_to_db("minidb", tmp_path / "model", PredictorExportMeta(net, [], ["x"], ["y"], global_init_net=extra))
    with pytest.raises(RuntimeError, match="may not read or write files"):
        predict(tmp_path / "model")
    assert not (tmp_path / "other").exists()


def test_incomplete_predictor_files(tmp_path):
    records = [(key.decode(), value) for key, value, _ in read_records(GOLDEN / "model.minidb")]
    write_records(tmp_path / "cut", records[:-1])
    with pytest.raises(FormatError, match="cut is truncated: it lacks the parameters 'var'"):
        predict(tmp_path / "cut")
    with pytest.raises(FormatError, match="it is a checkpoint"):
        predict(GOLDEN / "checkpoint.minidb")


def test_caffe2s_predictor_file():
    path, recorded = FILES / "lenet.minidb", np.load(FILES / "lenet.npz")
    for y in predict(path, "minidb", x := recorded["data"], "data", "softmax"), Predictor(*load_nets(path)).run([x])[0]:
        np.testing.assert_allclose(y, recorded["softmax"], atol=1e-5)


def test_a_net_that_version_0_1_converted_from_onnx_gives_onnxruntimes_result():
    recorded = np.load(GOLDEN / "from_onnx_0_1/onnxruntime.npz")
    [y] = load(GOLDEN / "from_onnx_0_1").run(recorded["x"])
    np.testing.assert_allclose(y, recorded["y"], rtol=1e-5, strict=True)


def test_files_of_version_0_1_still_load():
    np.testing.assert_allclose(predict(GOLDEN / "model.minidb"), Y)
    for name in "predict_net.pb", "predict_net.pbtxt":
        np.testing.assert_allclose(Predictor(GOLDEN / "init_net.pb", GOLDEN / name).run([X]), [Y])
    (ws := Workspace()).run(make_op("Load", [], [], db=str(GOLDEN / "checkpoint.minidb"), load_all=1))
    np.testing.assert_equal({name: ws.fetch(name) for name in WEIGHTS}, WEIGHTS)
    assert ws.random_streams == {"dropped": 2**64 - 3}
    assert (ws.fetch("text"), type(ws.fetch("mutex")).__name__) == (b"words", "Mutex")
    state = ws.fetch("reader").state
    assert (state.source, state.position, state.num_shards, state.shard_id) == ("/data/train.minidb", b"96", 4, 1)
