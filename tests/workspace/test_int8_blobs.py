"""Int8 blobs keep their scale and zero point wherever they go."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import minifw
from minifw import core, mobile_exporter, predictor_exporter, workspace
from minifw.cli import main
from minifw.io.fine_tuning import trainable
from minifw.proto.caffe2_pb2 import BlobProto, NetDef, TensorProto
from minifw.proto.files import FormatError
from minifw.workspace import Int8Tensor, Predictor

pytestmark = pytest.mark.usefixtures("ws")

CHECKPOINT = Path(__file__).parents[1] / "io" / "golden" / "int8.minidb"
"""Caffe2's Save wrote it, from W and B."""
W = Int8Tensor(np.uint8([[0, 3, 255], [130, 128, 126]]), 0.25, 128)
B = Int8Tensor(np.int32([-70000, 4]), 0.125, 0)
X = np.float32([[1, -2, 0.5], [3, 0, -1]])
Y = Int8Tensor(np.uint8([[0, 103], [0, 110]]), 0.25, 100)
"""Of the layer. Its first column saturates, and its second is X @ (0.5, 0, -0.5) + 0.5."""


def assert_same(got, expected):
    assert type(got) is Int8Tensor and got.quantization == expected.quantization
    np.testing.assert_array_equal(got.data, expected.data, strict=True)


def run(kind, inputs, outputs, **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **arguments))


def layer():
    """Feeds the weights, and gives the net from the floats x through q to the Int8 blob y."""
    workspace.blobs.update(w=W, b=B)
    net = core.Net("layer")
    net.Int8Quantize("x", "q", Y_scale=0.5, Y_zero_point=10)
    net.AddExternalOutput(net.Int8FC(["q", "w", "b"], "y", Y_scale=Y.scale, Y_zero_point=Y.zero_point))
    return net


def test_fetching():
    run("Int8GivenTensorFill", [], "w", shape=[2, 3], values=W.data.tobytes(), Y_scale=0.25, Y_zero_point=128)
    assert_same(workspace.FetchInt8Blob("w"), W)
    real = np.float32([[-32, -31.25, 31.75], [0.5, 0, -0.5]])
    np.testing.assert_array_equal(workspace.FetchInt8BlobRealVal("w"), real, strict=True)
    with pytest.raises(TypeError, match="'w' is an Int8 blob; use FetchInt8Blob"):
        workspace.FetchBlob("w")
    workspace.FeedBlob("w", W.data)
    with pytest.raises(TypeError, match="'w' is not an Int8 blob; use FetchBlob"):
        workspace.FetchInt8Blob("w")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (Int8Tensor(X, 1.0, 0), "uint8 or int32; got float32"),
        (Int8Tensor(W, 1.0, 0), "data must be an array; got Int8Tensor"),
        (W._replace(scale=-1), "above 0; got -1"),
        (W._replace(scale="1"), "above 0; got '1'"),
        (W._replace(zero_point=1.5), "integer from 0 to 255; got 1.5"),
    ],
)
def test_what_cannot_be_fed(given, message):
    with pytest.raises(TypeError, match=f"cannot feed blob 'w': .*{message}"):
        workspace.FeedBlob("w", given)
    assert not workspace.HasBlob("w")


def test_a_created_net_follows_a_new_scale_and_replays_what_it_did_not_store():
    workspace.FeedBlob("x", X)
    workspace.CreateNet(net := layer())
    workspace.RunNet(net)
    assert_same(workspace.FetchInt8Blob("y"), Y)
    assert_same(workspace.FetchInt8Blob("q"), Int8Tensor(np.uint8(X * 2 + 10), 0.5, 10))
    workspace.FeedBlob("w", W._replace(scale=0.5))
    workspace.RunNet(net)
    assert workspace.FetchInt8Blob("y").data[:, 1].tolist() == [106, 120]


def test_checkpoints_are_caffe2s(tmp_path):
    run("Load", [], ["w", "b"], db=str(CHECKPOINT), absolute_path=1)
    assert_same(workspace.FetchInt8Blob("w"), W)
    assert_same(workspace.FetchInt8Blob("b"), B)
    run("Save", ["w", "b"], [], db=str(tmp_path / "ours"), absolute_path=1)
    assert (tmp_path / "ours").read_bytes() == CHECKPOINT.read_bytes()


@pytest.mark.parametrize("x", [W, B, W._replace(data=np.zeros((0, 2), "u1")), B._replace(data=np.array(7, "i4"))])
def test_serialising(x):
    workspace.FeedBlob("x", x)
    workspace.DeserializeBlob("y", workspace.SerializeBlob("x"))
    assert_same(workspace.FetchInt8Blob("y"), x)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("data", [0, 1, 2, 3, 4, 256], "holds 256, which does not fit uint8"),
        ("dims", [2**40, 3], "but there are 6 elements"),
        ("bias", float("inf"), "integer from 0 to 255; got inf"),
        ("scale", 1e300, "normal float32 above 0; got 1e"),
        ("data_type", TensorProto.FLOAT, "uint8 or int32; got float32"),
    ],
)
def test_a_damaged_blob(field, value, message):
    workspace.FeedBlob("w", W)
    saved = BlobProto.FromString(workspace.SerializeBlob("w"))
    saved.qtensor.ClearField(field)
    saved.qtensor.MergeFrom(type(saved.qtensor)(**{field: value}))
    with pytest.raises(FormatError, match=message):
        workspace.DeserializeBlob("w", saved.SerializeToString())


def test_a_predictor_takes_and_gives_them():
    net = NetDef(op=[core.CreateOperator("Int8Transpose", "x", "y")])
    predictor = Predictor(NetDef(), net)
    for x in (W, W._replace(scale=2.0), W._replace(zero_point=1)):
        assert_same(predictor.run(x)[0], x._replace(data=x.data.T))
    with pytest.raises(RuntimeError, match="'x' is not an Int8 blob"):
        predictor.run(W.data)


def test_a_plan_from_the_cache_gives_them(monkeypatch):
    nets = mobile_exporter.Export(workspace, layer(), ["w", "b"])
    assert_same(Predictor(*nets).run(X)[0], Y)
    monkeypatch.setattr("minifw.runtime.bound.make_plan", None)
    assert_same(Predictor(*nets).run(X)[0], Y)


def test_a_predictor_on_a_gpu(cuda):
    nets = mobile_exporter.Export(workspace, layer(), ["w", "b"])
    assert_same(Predictor(*nets, device=cuda).run(X)[0], Y)


def test_a_model_in_one_file(tmp_path):
    meta = predictor_exporter.PredictorExportMeta(layer(), ["w", "b"], ["x"], ["y"])
    predictor_exporter.save_to_db("minidb", str(tmp_path / "model.minidb"), meta)
    assert_same(minifw.load(tmp_path / "model.minidb").run(X)[0], Y)
    with pytest.raises(ValueError, match="cannot be trained, since it has Int8 weights: 'w', 'b'"):
        trainable(tmp_path / "model.minidb")


@pytest.mark.parametrize("condition", [True, False])
def test_they_pass_through_a_branch(condition):
    workspace.blobs.update(c=np.array(condition), y=W)
    then_net = NetDef(op=[core.CreateOperator("Int8Relu", "y", "y")])
    run("If", ["c", "y"], ["y"], then_net=then_net)
    assert_same(workspace.FetchInt8Blob("y"), W._replace(data=np.maximum(W.data, 128 * condition).astype("u1")))


def test_printing(capsys):
    workspace.FeedBlob("b", B)
    run("Print", "b", [])
    assert capsys.readouterr().err == "b: scale 0.125 and zero point 0, int32 (2,): -70000, 4\n"


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, net in zip(("init", "predict"), mobile_exporter.Export(workspace, layer(), ["w", "b"]), strict=True):
        Path(f"{name}_net.pb").write_bytes(net.SerializeToString())
    np.save("x.npy", X)

    def command(line):
        return json.loads(CliRunner().invoke(main, [*line.split(), "--json"], catch_exceptions=False).stdout)

    assert command("run . -i x.npy") == {"y": Y.real_values().tolist()}
    report = command("inspect . --shape x=2,3 --plan")
    assert report["outputs"] == [{"name": "y", "shape": [2, 2], "dtype": "uint8"}]
    assert report["parameters"] == 8 and report["plan"] and not report["obstacles"]
