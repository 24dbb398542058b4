import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from helpers.extras import needs_graphviz, needs_onnx

from minifw.backends.cpu import roofline
from minifw.cli import main
from minifw.io.mobile_exporter import add_tensor, make_op
from minifw.proto.caffe2_pb2 import NetDef

RANDOM = np.random.default_rng(0)
W, B, X = (RANDOM.standard_normal(shape, "f4") for shape in [(3, 4), (3,), (2, 4)])
Y = np.maximum(X @ W.T + B, 0)
HOSTILE = 'out\x1b[2J"<b>'


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    init_net = NetDef()
    add_tensor(init_net, "w", W)
    add_tensor(init_net, "b", B)
    ops = [make_op("FC", ["x", "w", "b"], ["h"], use_cudnn=1), make_op("Relu", ["h"], [HOSTILE])]
    Path("model").mkdir()
    Path("model/init_net.pb").write_bytes(init_net.SerializeToString())
    Path("model/predict_net.pbtxt").write_text(str(NetDef(op=ops, external_output=[HOSTILE])))
    np.save("x.npy", X.astype("f8"))


def minifw(line, fails=False):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False, color=True)
    assert bool(result.exit_code) == fails, result.output
    assert "\x1b" not in result.output
    return json.loads(result.stdout) if "--json" in line else result.output


@pytest.mark.parametrize("command", main.commands)
def test_help_has_an_example(command):
    assert f"Example: minifw {command}" in minifw(f"{command} --help")


def test_inspect():
    report = minifw("inspect model --shape 5,4 --plan --json")
    assert report["layers"][0] == {
        "type": "FC", "name": "h", "shape": [5, 3], "dtype": "float32", "parameters": 15, "operations": 120,
    }  # fmt: skip
    assert report["ignored_arguments"] == {"FC": ["use_cudnn"]}
    assert {kind for step in report["plan"] for kind in step["operators"]} == {"FC", "Relu"}
    assert r'output: out\x1b[2J"<b>  float32 (1, 3)' in minifw("inspect model --shape x=n,4 --plan")


def test_inspect_without_weights_and_with_unknown_operators():
    with open("model/predict_net.pbtxt", "a") as file:
        file.write('op { type: "NoSuchLayer" input: "h" output: "boxes" }')
    report = minifw("inspect model/predict_net.pbtxt --json")
    assert [x["name"] for x in report["inputs"]] == ["x"]
    assert (report["missing_weights"], report["unsupported_operators"]) == (["w", "b"], ["NoSuchLayer"])
    assert "unsupported operators: NoSuchLayer" in minifw("inspect model/predict_net.pbtxt")


def test_run():
    np.savez("both.npz", x=X, label=[1, 2])
    assert "float32 (2, 3)" in minifw("run model/init_net.pb model/predict_net.pbtxt -i x=x.npy")
    minifw("run model -i x.npy -o y.npy")
    printed = minifw("run model -i both.npz -o y.npz --json")
    np.testing.assert_allclose([np.load("y.npy"), np.load("y.npz")[HOSTILE], printed[HOSTILE]], [Y] * 3, atol=1e-5)
    np.save("x.npy", np.full((1, 4), np.nan))
    assert minifw("run model -i x.npy --json") == {HOSTILE: [["NaN"] * 3]}


def test_run_on_a_gpu(cuda):
    np.testing.assert_allclose(minifw("run model -i x.npy --device cuda --json")[HOSTILE], Y, atol=1e-5)


def test_bench():
    report = minifw("bench model --shape 8,4 --seconds 0 --trace trace.json --json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert (report["runs"], report["batch"]) == (1, 8)
    assert report["examples_per_second"] == pytest.approx(8000 / report["latency_ms"]["median"])
    assert [event["dur"] for event in events] == pytest.approx([1e6 * step["seconds"] for step in report["steps"]])
    assert "FC" in minifw("bench model --shape 8,4 --seconds 0")


def test_bench_gives_each_stage_its_roofline(monkeypatch):
    assert minifw("bench model --shape 8,4 --seconds 0 --json")["roofline"]["operations_per_second"] > 0
    monkeypatch.setattr(roofline, "operations_per_second", lambda: 1e3)
    monkeypatch.setattr(roofline, "bytes_per_second", lambda nbytes=0: 1e9)
    product = next(x for x in minifw("bench model --shape 8,4 --seconds 0 --json")["steps"] if "FC" in x["operators"])
    assert product["least_seconds"] == pytest.approx(2 * 8 * W.size / 1e3)
    assert product["traffic"] >= W.nbytes + B.nbytes + 8 * (4 + 3) * 4
    assert "of roofline" in minifw("bench model --shape 8,4 --seconds 0")


@pytest.mark.parametrize("form", ["m.minidb", pytest.param("m.onnx", marks=needs_onnx)])
def test_convert_there_and_back(form):
    assert minifw(f"convert model --shape batch,4 -o {form} --json")["check"] == "checked on random input"
    assert "checked on random input" in minifw(f"convert {form} -o back --text")
    for model in form, "back":
        np.testing.assert_allclose(minifw(f"run {model} -i x.npy --json")[HOSTILE], Y, atol=1e-5)


def test_convert_says_when_it_could_not_check():
    assert "not checked" in minifw("convert model -o copy")


def test_convert_writes_nothing_that_differs():
    with open("model/predict_net.pbtxt", "a") as file:
        file.write('op { type: "GaussianFill" input: "h" output: "noise" } external_output: "noise"')
    assert "'noise' of the converted model differs" in minifw("convert model --shape 1,4 -o m.minidb", fails=True)
    assert not Path("m.minidb").exists()


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("convert model -o", "old.minidb"),
        ("run model -i x.npy -o", "old.npy"),
        ("bench model --shape 1,4 --seconds 0 --trace", "old.json"),
        pytest.param("draw model -o", "old.svg", marks=needs_graphviz),
    ],
)
def test_nothing_is_overwritten_unasked(line, path):
    Path(path).write_bytes(b"old")
    assert "--force" in minifw(f"{line} {path}", fails=True)
    assert Path(path).read_bytes() == b"old"
    minifw(f"{line} {path} --force")
    assert Path(path).read_bytes() != b"old"


@needs_graphviz
def test_draw():
    minifw("draw model --shape 5,4")
    minifw("draw model/predict_net.pbtxt -o net.png")
    assert "5x3" in Path("net.svg").read_text() and "<b>" not in Path("net.svg").read_text()
    assert Path("net.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("inspect absent", "absent"),
        ("inspect .", "holds no model"),
        ("inspect x.npy", "x.npy is a NumPy array"),
        ("inspect model/predict_net.pbtxt model/init_net.pb", "swapped"),
        ("inspect model --shape y=1,4", "no input 'y'"),
        ("inspect model --shape -1,4", "--shape takes"),
        ("inspect model --shape 1,5", "rows of 5"),
        ("run model", "input 'x'"),
        ("run model -i model/init_net.pb", "not an .npy"),
        ("run model -i objects.npy", "objects.npy"),
        ("run model -i x.npy -i x.npy", "two files"),
        ("run model -i x.npy --device tpu", "'tpu'"),
        ("run model -i x.npy -o y.txt", ".npz"),
        ("run model/predict_net.pbtxt -i x.npy", "without weights"),
        ("bench model", "--shape x="),
        ("bench model --shape 4000000000,4", "too large"),
        ("bench model --seconds soon", "--seconds"),
        ("convert model -o net.pb", "folder"),
        ("convert model", "--output"),
    ],
)
def test_bad_input_gets_one_line(line, cause):
    np.save("objects.npy", np.array([{}]))
    [message] = minifw(line, fails=True).splitlines()
    assert cause in message
