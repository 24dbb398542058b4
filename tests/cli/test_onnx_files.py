"""The commands on ONNX files, of which some cannot run, and on files that are mistaken for models."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from helpers.extras import needs_graphviz

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")


import minifw as package  # noqa: E402
from minifw import workspace  # noqa: E402
from minifw.cli import main  # noqa: E402
from minifw.cli.peer import agree, difference  # noqa: E402
from minifw.io.onnx import from_onnx  # noqa: E402
from minifw.proto.databases import read_records  # noqa: E402
from minifw.proto.files import FormatError  # noqa: E402
from minifw.proto.nets import read_net  # noqa: E402

MODELS = {
    "fixed": """(float[1, 2, 3] x) => (float[1, 2, 2] y) <float[3, 2] w = {1, 2, 3, 4, 5, 6}> {
        h = MatMul(x, w)
        y = Relu(h)
    }""",
    "text": """(float[batch, length] a, float[batch, length] b) => (float[batch, length] y) { y = Add(a, b) }""",
    "foreign": """(float[n, 3] x) => (float[n, 2] y) <float[3, 2] w = {1, 2, 3, 4, 5, 6}> {
        h = MatMul(x, w)
        y = vendor.Quantised(h)
    }""",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in MODELS.items():
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "vendor": 1]> {name} {text}')
        onnx.save(model, f"{name}.onnx")


def minifw(line, fails=False):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return json.loads(result.stdout) if "--json" in line else result.output


def test_the_help_says_that_onnx_models_run():
    assert "ONNX" in minifw("--help").splitlines()[2]


def test_only_the_shape_option_frees_a_fixed_size():
    np.save("x.npy", np.ones((1, 5, 3)))
    message = minifw("run fixed.onnx -i x.npy", fails=True)
    assert "(1, 2, 3); got (1, 5, 3)" in message and "--shape x=1,5,3" in message
    for shape in "1,5,3", "x=1,rows,3":
        assert minifw(f"run fixed.onnx -i x.npy --shape {shape} --json") == {"y": [[[9, 12]] * 5]}


def test_a_free_size_is_given_by_its_name():
    shown = minifw("inspect text.onnx")
    assert "input: a  float32 (batch, length)" in shown and "add --shape length=128" in shown
    assert minifw("inspect text.onnx --shape length=7 --json")["outputs"][0]["shape"] == [1, 7]


def test_inputs_that_disagree_on_a_named_size_are_blamed_only_if_the_model_fails():
    np.savez("short.npz", a=np.ones((1, 3)), b=np.ones((1, 2)))
    assert "length is 3 in input 'a' but 2 in input 'b'" in minifw("run text.onnx -i short.npz", fails=True)
    np.savez("one.npz", a=np.ones((1, 3)), b=np.ones((1, 1)))
    assert minifw("run text.onnx -i one.npz --json") == {"y": [[2, 2, 2]]}


def test_a_model_that_cannot_be_imported_is_shown_as_its_file_has_it():
    report = minifw("inspect foreign.onnx --shape 4,3 --plan --json")
    assert [(x["type"], x["shape"], x["parameters"]) for x in report["layers"]] == [
        ("MatMul", [4, 2], 6),
        ("Quantised", None, 0),
    ]
    assert report["unsupported_operators"] == ["Quantised"]
    assert "Quantised at 'y': the operator is not supported" in minifw("inspect foreign.onnx")
    assert "Quantised at 'y'" in minifw("run foreign.onnx", fails=True)


def test_a_model_without_its_weight_file_is_shown():
    model = onnx.load("fixed.onnx")
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.ones((3, 2), "f4"), "w"))
    onnx.save(model, "apart.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    Path("weights").unlink()
    shown = minifw("inspect apart.onnx")
    assert "MatMul" in shown and "weight files" in shown


def test_the_layer_that_refuses_a_size_is_named():
    report = minifw("inspect fixed.onnx --shape 1,2,5 --json")
    assert report["layers"][-1] == {"type": "Relu", "name": "y", "shape": None, "dtype": None} | {
        "parameters": 0,
        "operations": None,
    }
    [obstacle] = report["obstacles"]
    assert "-> h" in obstacle and "5" in obstacle


@needs_graphviz
@pytest.mark.parametrize(("model", "reason"), [("foreign.onnx", "not supported"), ("fixed.onnx --shape 1,2,5", "5")])
def test_a_picture_marks_what_stops_a_model(model, reason):
    assert reason in minifw(f"draw {model}")
    picture = Path("net.svg").read_text()
    assert "MatMul" in picture and picture.count('fill="#f6c1bd"') == 1


def test_a_truncated_file_is_still_an_error():
    Path("cut.onnx").write_bytes(Path("fixed.onnx").read_bytes()[:60])
    assert "truncated" in minifw("inspect cut.onnx", fails=True)


@pytest.fixture
def threads():
    usual = workspace.get_num_threads()
    yield
    workspace.set_num_threads(usual)


@pytest.mark.parametrize("model", ["fixed.onnx", "fixed.onnx --shape 2,5,3", "nets"])
def test_bench_against_onnxruntime(model, threads):
    minifw("convert fixed.onnx -o nets")
    report = minifw(f"bench {model} --threads 1 --seconds 0 --against onnxruntime --json")
    assert report["threads"] == workspace.get_num_threads() == 1
    assert report["onnxruntime"]["results_agree"] and report["onnxruntime"]["latency_ms"]["median"] > 0
    assert "BatchMatMul" in [x["operator"] for x in report["operators"]]
    assert sum(x["ms"] for x in report["operators"]) == pytest.approx(1000 * sum(x["seconds"] for x in report["steps"]))
    assert "the results agree" in minifw(f"bench {model} --seconds 0 --against onnxruntime")


def test_differences():
    wanted = np.float32([4, -np.inf, np.nan, 0])
    assert difference(np.float32([4, -np.inf, np.nan, 1]), wanted) == 0.25
    assert agree(wanted * np.float32(1.0001), wanted)
    assert not any(agree(y, wanted) for y in (np.float32([4, 0, np.nan, 0]), wanted[:2]))
    assert not agree(np.array([10**9 + 1]), np.array([10**9]))


@pytest.mark.parametrize("length", [72, 0x10108], ids=["like a minidb", "like ONNX"])
def test_a_safetensors_file_is_named(length):
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).ljust(length)
    Path("hub").mkdir()
    (path := Path("hub/model.safetensors")).write_bytes(length.to_bytes(8, "little") + header.encode() + bytes(4))
    for line in f"inspect {path}", f"run {path}", "bench hub", f"convert {path} {path} -o out":
        assert "model.safetensors is a safetensors file" in minifw(line, fails=True)
    for read in package.load, from_onnx, read_net, lambda path: list(read_records(path, "minidb")):
        with pytest.raises(FormatError, match="is a safetensors file"):
            read(path)
