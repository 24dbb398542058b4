import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from helpers.extras import needs_onnx
from helpers.float_models import WIDTH, Builder, convnet, perceptron, relative_error, rows

from minifw import core, load
from minifw.cli import main

HOSTILE = "layer\x1b[2J"


def save(folder, nets):
    Path(folder).mkdir()
    for name, net in zip(("init_net.pb", "predict_net.pb"), nets, strict=True):
        Path(folder, name).write_bytes(net.SerializeToString())


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("model", perceptron([HOSTILE, "second", "y"]).nets())
    np.save("a.npy", rows(20).astype(float))
    np.savez("b.npz", x=rows(10, seed=2), labels=np.arange(10))


def minifw(line, fails=False):
    result = CliRunner().invoke(main, ["quantize", *line.split()], catch_exceptions=False, color=True)
    assert bool(result.exit_code) == fails, result.output
    assert "\x1b" not in result.output
    return json.loads(result.stdout) if "--json" in line else result.output


def test_the_report_and_the_default_output():
    text = minifw("model --calibration a.npy b.npz --keep-float second")
    assert "2 of 3 layers are int8, calibrated on 24 example(s)" in text and "in float (as asked): 'second'" in text
    assert "movement on 6 example(s), held out from calibration" in text and r"layer\x1b[2J" in text
    before = Path("model_int8/init_net.pb").read_bytes()
    assert "add --force" in minifw("model -c a.npy", fails=True)
    assert Path("model_int8/init_net.pb").read_bytes() == before


@pytest.mark.parametrize("output", ["folder", "int8.minidb", pytest.param("int8.onnx", marks=needs_onnx)])
def test_the_written_model_moves_as_far_as_is_reported(output):
    report = minifw(f"model --calibration=a.npy --validation b.npz -o {output} --json")
    assert (report["calibrated_on"], report["measured_on"], report["measured_data"]) == (20, 10, "the validation data")
    x = rows(10, seed=2)
    error = relative_error(load(output).run(x)[0], load("model").run(x)[0])
    assert 0 < error == pytest.approx(report["outputs"][0]["error"], rel=0.01)
    assert "is quantised already" in minifw(f"{output} -c a.npy -o again", fails=True)


def test_a_folder_of_images():
    image = pytest.importorskip("PIL.Image")
    save("convnet", convnet())
    Path("photos/cats").mkdir(parents=True)
    Path("photos/notes.txt").write_text("not an image")
    assert "photos holds no .npy" in minifw("convnet -c photos", fails=True)
    for i, pixels in enumerate(np.random.default_rng(0).integers(256, size=(3, 16, 24, 3), dtype="B")):
        image.fromarray(pixels).save(f"photos/cats/{i}.PNG")
    report = minifw("convnet -c photos --size 16 --mean 100 --scale 1/10 --json")
    assert report["calibrated_on"] == 3 and report["outputs"][0]["error"] < 0.04
    [x] = load("convnet_int8", outputs=["x/bytes"]).run(np.full((1, 3, 16, 16), 7.75, "f"))
    assert abs(int(x.flat[0]) - 177.5) < 3  # the pixel for which the model gets that number


def test_several_inputs():
    b = Builder()
    b.fc(b.op("Add", ["left", "right"], "sum"), "y", WIDTH, WIDTH)
    save("pair", b.nets(["left", "right"]))
    np.savez("both.npz", left=rows(5), right=rows(5))
    assert minifw("pair -c left=a.npy right=a.npy both.npz --json")["calibrated_on"] == 20
    assert "got 2 for 'left', 1 for 'right'" in minifw("pair -c left=a.npy both.npz --force", fails=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-c a.npy nan.npy", "input 'x' holds nan in nan.npy"),
        ("-c a.npy narrow.npy", "narrow.npy: input 'x' needs the shape (batch, 128); got (2, 5)"),
        ("-c a.npy --validation narrow.npy", "narrow.npy: input 'x' needs"),
        ("-c none.npy", "none.npy is empty"),
        ("-c blank.npy", "blank.npy is not an .npy"),
        ("-c other.npz", "other.npz holds 'z', but the model's inputs are 'x'"),
        ("-c absent.npy", "there is no file 'absent.npy'"),
        ("-c a.npy --imagenet", "are for PNG and JPEG files"),
        ("-c a.npy --max-error 0", "must be above 0; got 0"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(arguments, message):
    np.save("nan.npy", rows(2) * np.nan)
    np.save("narrow.npy", rows(2)[:, :5])
    np.save("none.npy", rows(0))
    np.savez("other.npz", z=rows(2))
    Path("blank.npy").touch()
    assert message in minifw(f"model {arguments}", fails=True)
    assert not Path("model_int8").exists()


def command(line):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@needs_onnx
def test_a_quantised_model_is_converted_and_compared_as_a_rounded_one():
    pytest.importorskip("onnxruntime")
    minifw("model -c a.npy -o int8")
    assert "checked on random input" in command("convert int8 -o int8.minidb")
    assert "round a quantised model differently" in command("convert int8 -o int8.onnx")
    report = json.loads(command("bench int8.onnx --seconds 0 --against onnxruntime --json"))["onnxruntime"]
    assert report["is_rounded"] and report["difference"] < 0.05


def test_a_net_that_gives_an_int8_blob_is_checked():
    net = core.Net("net")
    net.AddExternalOutput(net.Int8Quantize("x", "y", Y_scale=0.01))
    save("bytes", [core.Net("init").Proto(), net.Proto()])
    assert "checked on random input" in command("convert bytes --shape 2,3 -o bytes.minidb")


def test_precision_reaches_the_products():
    stages = json.loads(command(f"bench model --shape 20,{WIDTH} --seconds 0 --precision bfloat16 --json"))["steps"]
    products = [stage["detail"] for stage in stages if "matmul" in stage["detail"]]
    assert products and all(detail.endswith(("bfloat16 pairs", "float32")) for detail in products)
