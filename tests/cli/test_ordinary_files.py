"""Files and shapes as people have them."""

import json
import shlex
import zipfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from helpers.extras import needs_graphviz, needs_onnx

from minifw.cli import main
from minifw.io.mobile_exporter import add_tensor, make_op
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.declarations import FREE, declare_inputs
from minifw.tensor_types import TensorType

RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((2, 3, 1, 1), "f4")
V = RANDOM.standard_normal((4, 2 * 5 * 6), "f4")
B = np.zeros(4, "f4")
X = RANDOM.integers(0, 10, (2, 3, 5, 6)).astype("f4")
Y = np.einsum("nchw,mc->nmhw", X / 2, W[:, :, 0, 0]).reshape(2, -1) @ V.T
MODELS = ["nets", "m.minidb", pytest.param("m.onnx", marks=needs_onnx)]


class Trap:
    """Unpickling it leaves a file."""

    def __reduce__(self):
        return open, ("unpickled", "w")


def save_model(folder, ops, weights, declared=None):
    init_net, net = NetDef(), NetDef(op=ops, external_output=["y"])
    for name, x in weights.items():
        add_tensor(init_net, name, x)
    if declared:
        declare_inputs(net, declared)
    Path(folder).mkdir()
    Path(folder, "init_net.pb").write_bytes(init_net.SerializeToString())
    Path(folder, "predict_net.pb").write_bytes(net.SerializeToString())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ops = [
        make_op("Scale", ["x"], ["half"], scale=0.5),
        make_op("Conv", ["half", "w"], ["h"], kernel=1),
        make_op("FC", ["h", "v", "b"], ["y"]),
    ]
    save_model("nets", ops, {"w": W, "v": V, "b": B})
    np.save("x.npy", X)


@pytest.fixture(params=MODELS)
def model(request):
    """Without a stated shape, and with one."""
    if request.param != "nets":
        minifw(f"convert nets --shape batch,3,5,6 --no-check -o {request.param}")
    return request.param


def minifw(line, fails=False):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result.output


def error_of(line):
    [message] = minifw(line, fails=True).splitlines()
    return message


def assert_gives(line, wanted=Y):
    np.testing.assert_allclose(json.loads(minifw(f"{line} --json"))["y"], wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("name", ["M.MINIDB", pytest.param("M.Onnx", marks=needs_onnx)])
def test_a_model_file_has_its_suffix_in_any_case(name):
    path = Path("lr=0.1 é", name)
    assert "checked on random input" in minifw(f"convert nets --shape n,3,5,6 -o '{path}'")
    assert path.is_file()
    assert path.read_bytes().startswith(b"\x08") == (name == "M.Onnx")
    Path(path.parent, "predictions.txt").write_text("cat")
    assert_gives(f"run '{path.parent}' -i x.npy")


def test_a_pair_of_nets_has_its_names_in_any_case():
    for path in list(Path("nets").iterdir()):
        path.rename(path.with_name(path.name.upper()))
    Path("nets/predictions.txt").write_text("cat")
    assert_gives("run nets -i x.npy")
    assert "folder" in error_of("convert nets -o NET.PB")


def test_outputs_have_their_suffixes_in_any_case():
    minifw("run nets -i x.npy -o Y.NPY")
    minifw("run nets -i x.npy -o Y.Npz")
    np.testing.assert_allclose([np.load("Y.NPY"), np.load("Y.Npz")["y"]], [Y, Y], atol=1e-3)


@pytest.mark.parametrize("option", ["{}", "x={}", "x=~/{}"])
def test_a_path_may_hold_equals_signs(option, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("lr=0.1 é").mkdir()
    Path("x.npy").rename(path := "lr=0.1 é/x=1.NPY")
    assert_gives(f"run nets -i '{option.format(path)}'")


def test_a_missing_file_is_named_whole():
    assert "'lr=1/x.npy'" in error_of("run nets -i x=lr=1/x.npy")


@pytest.mark.parametrize(("key", "option"), [("x", "a.npz"), ("x", "x=a.npz"), ("arr_0", "a.npz")])
def test_an_archive_may_hold_other_things(model, key, option):
    np.savez_compressed("a.npz", **{key: X}, meta=Trap(), labels=[1, 2])
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr("README.txt", "two images")
    assert_gives(f"run {model} -i {option}")
    assert not Path("unpickled").exists()


def test_an_input_is_never_unpickled():
    np.savez("a.npz", x=Trap())
    np.save("a.npy", np.array(Trap()))
    assert "'x' in a.npz" in error_of("run nets -i a.npz")
    assert "a.npy" in error_of("run nets -i a.npy")
    assert not Path("unpickled").exists()


def test_an_archive_without_the_input_says_what_it_holds():
    np.savez("a.npz", images=X)
    assert "a.npz holds 'images'" in error_of("run nets -i a.npz")
    assert_gives("run nets -i x=a.npz")


def test_archives_may_share_what_the_model_does_not_read():
    save_model("two", [make_op("Sub", ["a", "b"], ["y"])], {})
    np.savez("a.npz", a=[5.0], camera=1)
    np.savez("b.npz", b=[2.0], camera=2)
    assert_gives("run two -i b.npz -i a.npz", [3])


@pytest.mark.parametrize("dtype", [">f4", "f8", ">f8", "f2", "u1", ">i8"])
def test_numbers_come_in_any_type_and_order(model, dtype):
    np.save("x.npy", np.asfortranarray(X.astype(dtype)))
    assert_gives(f"run {model} -i x.npy")


def test_a_net_that_needs_integers_or_doubles_gets_them():
    save_model("rows", [make_op("Gather", ["v", "x"], ["y"])], {"v": V})
    np.save("x.npy", np.array([3, 1], ">i4"))
    assert_gives("run rows -i x.npy", V[[3, 1]])
    save_model("doubles", [make_op("Sub", ["x", "c"], ["y"])], {"c": np.ones(1)})
    np.save("x.npy", [1 + 2**-40])
    assert_gives("run doubles -i x.npy", [2**-40])


@pytest.mark.parametrize(("dtype", "element"), [("i4", 0.5), ("i4", 2**40), ("u1", -1), ("f4", 1e300)])
def test_no_number_is_changed_to_fit_a_type(dtype, element):
    save_model("copy", [make_op("Copy", ["x"], ["y"])], {}, {"x": TensorType((FREE,), np.dtype(dtype))})
    np.save("x.npy", [1, element])
    assert f"needs {np.dtype(dtype)}, which cannot hold its element {element}" in error_of("run copy -i x.npy")


@pytest.mark.parametrize(
    ("x", "advice"),
    [
        (X[0], "lacks the batch axis, which x[None] mends"),
        (X.transpose(0, 2, 3, 1), "has its channels last, which x.transpose(0, 3, 1, 2) mends"),
        (X[0].transpose(1, 2, 0).astype("u1"), "x[None].transpose(0, 3, 1, 2)"),
        (X[None], "x[0]"),
    ],
)
def test_a_wrong_rank_or_order_is_told_the_shape(model, x, advice):
    np.save("x.npy", x)
    message = error_of(f"run {model} -i x.npy")
    assert f"3, 5, 6); got {x.shape}" in message
    assert advice in message


@pytest.mark.parametrize("shape", [(2, 90), (2, 4, 5, 6)])
def test_other_wrong_shapes_are_told_what_is_known(model, shape):
    np.save("x.npy", np.ones(shape))
    wanted = "(batch, 3, height, width)" if model == "nets" else "(batch, 3, 5, 6)"
    assert f"input 'x' needs the shape {wanted}; got {shape}" in error_of(f"run {model} -i x.npy")


@pytest.mark.parametrize("command", ["inspect", "bench", "convert -o out", pytest.param("draw", marks=needs_graphviz)])
def test_every_command_explains_a_wrong_shape_option(model, command):
    assert "3, 5, 6); got (1, 5, 6, 3): it has its channels last" in error_of(f"{command} {model} --shape 1,5,6,3")


def test_a_wrong_order_is_found_among_free_sizes():
    assert "needs the shape (batch, 3, height, width)" in error_of("convert nets --shape n,h,w,3 -o out")


def test_a_wrong_order_is_refused_even_if_the_net_would_run():
    save_model(
        "dense", [make_op("FC", ["x", "v", "b"], ["y"])], {"v": V, "b": B}, {"x": TensorType((1, 2, 5, 6), V.dtype)}
    )
    np.save("x.npy", np.ones((7, 5, 6, 2)))
    assert "channels last" in error_of("run dense -i x.npy")
    np.save("x.npy", np.ones((7, 60)))
    assert_gives("run dense -i x.npy", [V.sum(axis=1)] * 7)


@needs_onnx
def test_names_of_free_sizes_reach_an_onnx_file():
    import onnx

    minifw("convert nets --shape 1,3,5,6 --no-check -o a.onnx")
    minifw("convert a.onnx --shape rows,3,5,6 --no-check -o b.onnx")
    assert onnx.load("b.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_param == "rows"
