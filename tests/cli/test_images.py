"""`minifw run` on PNG and JPEG files, and its best classes."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import ExifTags, Image

from minifw.cli import main
from minifw.io.mobile_exporter import assemble, make_op
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.declarations import FREE
from minifw.tensor_types import TensorType

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREY = PIXELS[..., 0]


def save_model(folder, shape, ops=None, dtype="f4"):
    net = NetDef(op=ops or [make_op("Copy", ["x"], ["y"])], external_output=["y"])
    Path(folder).mkdir()
    nets = assemble(net, {}, {"x": shape and TensorType(shape, np.dtype(dtype))})
    for name, each in zip(("init_net.pb", "predict_net.pb"), nets, strict=True):
        Path(folder, name).write_bytes(each.SerializeToString())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("copy", (1, 3, FREE, FREE))
    save_model("colour", (FREE, 3, 2, 2), [make_op("AveragePool", ["x"], ["y"], global_pooling=1)])
    Image.fromarray(PIXELS).save("a.png")
    Image.new("RGB", (9, 7), (51, 255, 102)).save("green.png")


def minifw(line, fails=False):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result.output


def result_of(line):
    return np.array(json.loads(minifw(f"{line} --json"))["y"])


def seen(path, options=""):
    """What the model is given, with its channels last."""
    return result_of(f"run copy -i {path} --scale 1 {options}")[0].transpose(1, 2, 0)


def test_mean_and_scale():
    np.testing.assert_allclose(result_of("run copy -i a.png")[0], PIXELS.transpose(2, 0, 1) / 255, rtol=1e-6)
    given = result_of("run copy -i a.png --mean 1,2,3 --scale 1/2,1,2 --bgr")[0].transpose(1, 2, 0)
    np.testing.assert_array_equal(given, ((PIXELS - [1, 2, 3]) * [0.5, 1, 2])[..., ::-1])
    as_in_pytorch = (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(
        result_of("run copy -i a.png --imagenet")[0].transpose(1, 2, 0), as_in_pytorch, atol=1e-6
    )


def test_a_size_keeps_the_middle_and_its_proportions():
    np.testing.assert_array_equal(seen("a.png", "--size 4"), PIXELS[:, 1:5])
    assert seen("a.png", "--size 10,3").shape == (10, 3, 3)


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        (None, "f4", PIXELS.transpose(2, 0, 1) / 255),
        ((1, 4, 6, 3), "u1", PIXELS),
        ((FREE, 1, 4, 6), "f4", np.rint(PIXELS @ [0.299, 0.587, 0.114])[None] / 255),
    ],
)
def test_the_model_chooses_the_channels_their_place_and_the_type(shape, dtype, expected):
    save_model("other", shape, dtype=dtype)
    np.testing.assert_allclose(result_of("run other -i a.png"), [expected], rtol=1e-6)


def test_a_detector_takes_an_image_without_a_batch_axis_and_its_boxes_are_not_classes():
    save_model("detector", (3, FREE, FREE), [make_op("Reshape", ["x"], ["y", "old"], shape=[-1, 4])])
    boxes = PIXELS.transpose(2, 0, 1).reshape(-1, 4)
    np.testing.assert_array_equal(result_of("run detector -i a.png --scale 1"), boxes)
    assert "probability" not in minifw("run detector -i a.png")
    assert "add --shape x=3,224,224" in minifw("inspect detector")


def test_grey_palette_and_16_bit_files():
    Image.fromarray(GREY).save("grey.png")
    Image.fromarray(GREY.astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(PIXELS).quantize(24).save("palette.png")
    for path in "grey.png", "deep.png":
        np.testing.assert_array_equal(seen(path), np.dstack([GREY] * 3))
    np.testing.assert_array_equal(seen("palette.png"), PIXELS)


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_what_is_transparent_is_white(mode):
    alpha = np.uint8(255) * (GREY > 99)
    image = Image.fromarray(np.dstack([PIXELS // 128 * 255, alpha]))
    (image if mode == "RGBA" else image.quantize()).save("clear.png")
    np.testing.assert_array_equal(seen("clear.png"), np.where(alpha[..., None], PIXELS // 128 * 255, 255))


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_photograph_is_turned_upright(mode):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16, :, 0] = 250
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # the stored rows run up the picture
    Image.fromarray(np.rot90(upright)).convert(mode).save("PHOTO.JPG", exif=exif, quality=100, subsampling=0)
    np.testing.assert_allclose(seen("PHOTO.JPG"), upright, atol=2)


def test_the_best_classes():
    Path("labels.txt").write_bytes("\ufeffred\r\ngrün\r\nblue\r\n\r\n".encode())
    lines = minifw("run colour -i green.png --labels labels.txt --top 2").splitlines()
    powers = np.exp([0.2, 1, 0.4])
    assert [line.split() for line in lines[2:]] == [
        ["1", "1", f"{powers[1] / powers.sum():.1%}", "grün"],
        ["2", "0.4", f"{powers[2] / powers.sum():.1%}", "blue"],
    ]
    assert "probability" in minifw("run colour -i green.png")


def test_probabilities_are_not_normalised_again():
    save_model("scores", (FREE, 3))
    np.save("x.npy", [[0.25, 0.25, 0.5], [1, 0, 0]])
    assert json.loads(minifw("run scores -i x.npy --top 1 --json"))["y"] == [
        [{"number": 2, "label": None, "score": 0.5, "probability": 0.5}],
        [{"number": 0, "label": None, "score": 1, "probability": 1}],
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("copy -i cut.png", "cannot read the image cut.png"),
        ("copy -i a.gif", "not an .npy, .npz, PNG or JPEG"),
        ("copy -i a.png --mean 0.485,0.456,0.406", "give 123.675,116.28,103.53"),
        ("copy -i a.png --mean 1,2", "each of the 3 channels"),
        ("copy -i a.png --scale 1/0", "numbers between commas"),
        ("copy -i a.png --size 0", "from 1 to"),
        ("copy -i a.png --imagenet --scale 2", "leave out"),
        ("copy -i a.png --top 3", "(batch, classes)"),
        ("copy -i x.npy --imagenet", "none is given"),
        ("rows -i a.png", "(1, 5), which is not that of images"),
        ("colour -i a.png --labels two.txt", "2 lines, but the model has 3 classes"),
        ("colour -i a.png --labels gap.txt", "4 lines (line 2 is blank)"),
        ("colour -i a.png --labels empty.txt", "is empty"),
        ("copy -i phone.jpg", "HEIC; convert it"),
        ("copy -i web.jpg", "WebP; convert it"),
        ("colour -i a.png --labels a.png", "not UTF-8"),
    ],
)
def test_bad_input_gets_one_line(line, cause):
    save_model("rows", (1, 5))
    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:60])
    Path("two.txt").write_text("cat\ndog\n")
    Path("gap.txt").write_text("red\n\ngreen\nblue\n")
    Path("empty.txt").touch()
    Path("phone.jpg").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    Image.fromarray(PIXELS).save("web.jpg", "WEBP")
    Image.fromarray(PIXELS).save("a.gif")
    np.save("x.npy", np.ones((1, 3, 2, 2)))
    [message] = minifw(f"run {line}", fails=True).splitlines()
    assert cause in message
