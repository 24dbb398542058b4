"""Input past a limit is refused before it takes memory, and extreme input within the limits runs."""

import gzip
import os
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from helpers.recordings import WAYS, run

from minifw import workspace
from minifw.codegen import target
from minifw.io.idx import read_idx
from minifw.io.mobile_exporter import make_op
from minifw.proto.caffe2_pb2 import BlobProto, NetDef
from minifw.proto.files import FormatError
from minifw.system import capacity

RELU = NetDef(op=[make_op("Relu", ["x"], ["y"])], external_output=["y"])


@pytest.fixture
def frugal(monkeypatch):
    """The process may have 2 GiB, and the test may take no more than 64 MiB of it."""
    monkeypatch.setattr(capacity, "usable_bytes", lambda: 2 << 30)
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20


@pytest.mark.parametrize(
    ("count", "shape", "message"),
    [
        (1, [1 << 20] * 2, "the limit is 256 GiB"),
        (1, [1 << 33], "its results take 32.0 GiB, but this process can have only 2.0 GiB"),
        (512, [1 << 23], "with those of 511 more operators, its results take 16.0 GiB"),
        (1, [1 << 62] * 1000, "1000 dimensions; the limit is 16"),
    ],
)
def test_a_small_init_net_that_asks_for_too_much(frugal, count, shape, message):
    init_net = NetDef(op=[make_op("GaussianFill", [], [f"w{i}"], shape=shape) for i in range(count)])
    with pytest.raises(RuntimeError, match=message):
        workspace.Predictor(init_net.SerializeToString(), RELU)


@pytest.mark.parametrize("op", [("GivenTensorFill", [], ["y"]), ("Reshape", ["x"], ["y", "old"])])
def test_a_shape_whose_product_has_thousands_of_digits(op):
    with pytest.raises(RuntimeError, match="1000 dimensions; the limit is 16"):
        run([make_op(*op, shape=[1 << 62] * 1000)], {"x": np.ones(2)})


@pytest.mark.parametrize(("dims", "message"), [([1 << 62] * 1000, "1000 dimensions"), ([0, 1 << 62], "the shape is")])
def test_a_stored_tensor_of_an_impossible_shape(dims, message):
    with pytest.raises(FormatError, match=message):
        workspace.DeserializeBlob("x", BlobProto(tensor={"dims": dims}).SerializeToString())


def test_a_compressed_idx_file_that_outgrows_the_memory(frugal, tmp_path):
    header = gzip.compress(b"\0\0\x08\x02" + struct.pack(">II", 4, 1 << 30))
    (path := tmp_path / "images.gz").write_bytes(header + gzip.compress(bytes(1 << 22)) * 1024)
    with pytest.raises(ValueError, match=r"takes 4\.0 GiB, but this process can have only 2\.0 GiB"):
        read_idx(path)


OUT_OF_MEMORY = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
import numpy as np, pytest
from minifw import core, workspace
from minifw.system.capacity import usable_bytes

assert usable_bytes() <= 2 << 30
for engine in ("NUMPY", ""):
    net = core.Net("net")
    net.Scale("w", "w", scale=2.0)
    net.SumElements(net.Transpose(net.MatMul(["x", "x"], "p", trans_b=1, engine=engine), "t"), "total")
    workspace.FeedBlob("w", [1.0])
    workspace.FeedBlob("x", np.ones((2, 1), "f4"))
    workspace.CreateNet(net)
    workspace.RunNet(net)
    workspace.FeedBlob("x", np.ones((1 << 15, 1), "f4"))
    with pytest.raises((MemoryError, RuntimeError), match="memory|allocate"):
        workspace.RunNet(net)
    assert (workspace.FetchBlob("w"), workspace.FetchBlob("total")) == (2, 4)
    workspace.FeedBlob("x", np.ones((3, 1), "f4"))
    workspace.RunNet(net)
    assert (workspace.FetchBlob("w"), workspace.FetchBlob("total")) == (4, 9)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_running_out_of_memory_changes_nothing():
    one_thread = {"MINIFW_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # each reserves address space
    subprocess.run([sys.executable, "-c", OUT_OF_MEMORY], check=True, env=os.environ | one_thread)


@pytest.mark.parametrize("engine", ["", "DIRECT", "WINOGRAD", "DEPTHWISE", "PLANAR"])
@pytest.mark.falls_back("padding that is far larger than the images")
def test_windows_that_are_nearly_all_padding(frugal, engine):
    """Only the middle tap is ever inside the image."""
    x, w = np.arange(8, dtype="f4").reshape(1, 2, 2, 2), np.arange(18, dtype="f4").reshape(2, 1, 3, 3)
    for group, filters in ((2, w), (1, w.reshape(1, 2, 3, 3))):
        op = make_op("Conv", ["x", "w"], ["y"], kernel=3, dilation=1 << 20, pad=1 << 20, group=group)
        op.engine, expected = engine, x * np.float32([4, 13])[:, None, None]
        y = run([op], {"x": x, "w": filters}, "created").fetch("y")
        np.testing.assert_array_equal(y, expected if group == 2 else expected.sum(1, keepdims=True))


@pytest.mark.skipif(not os.environ.get("MINIFW_LARGE_TESTS"), reason="takes 9 GiB; set MINIFW_LARGE_TESTS=1")
@pytest.mark.parametrize("way", WAYS)
def test_more_than_2_to_the_31_elements(way):
    rows, width = (1 << 21) + 3, 1024
    x = np.zeros((rows, width), "i1")
    marks = {(0, 1): 1, (rows - 4, 1023): 2, (rows - 3, 0): 3, (rows - 1, 1022): 4}
    for position, mark in marks.items():
        x[position] = mark
    ws = run([], {"x": x, "last": np.int64([rows - 1]), "w": np.int8([[[1]], [[1]]]).repeat(width, 2)})

    def marked(kind, inputs, outputs=("y",), **arguments):
        """The elements of the result that are not 0, by position."""
        op = make_op(kind, inputs, outputs, **arguments)
        op.engine = "NUMPY" if way == "once" else ""
        y = run([op], {}, way, ws).blobs["y"].value.data
        ws.remove_blob("y")
        return {tuple(map(int, position)): int(y[position]) for position in zip(*y.nonzero(), strict=True)}

    assert marked("Negative", ["x"]) == {position: -mark for position, mark in marks.items()}
    assert marked("Transpose", ["x"]) == {(j, i): mark for (i, j), mark in marks.items()}
    assert marked("ReduceMax", ["x"], axes=[1], keepdims=0) == {(i,): mark for (i, _), mark in marks.items()}
    assert marked("ReduceSum", ["x"], axes=[0], keepdims=0) == {(j,): mark for (_, j), mark in marks.items()}
    assert marked("Gather", ["x", "last"]) == {(0, 1022): 4}
    assert marked("Slice", ["x"], starts=[rows - 3, 0], ends=[-1, -1]) == {(0, 0): 3, (2, 1022): 4}
    ws.run(make_op("Reshape", ["x"], ["x", "old"], shape=[-1]))
    flat = {(i * width + j,): mark for (i, j), mark in marks.items()}
    assert marked("Concat", ["x"], ["y", "sizes"], axis=0) == flat
    assert ws.fetch("sizes").tolist() == [rows * width]
    assert marked("ArgMax", ["x"]) == {(0,): rows * width - 2}
    if way == "created":  # the definition would take a copy in float64
        ws.run(make_op("Reshape", ["x"], ["x", "old"], shape=[1, rows, width]))
        sums = {(0, i, k): mark for (i, _), mark in marks.items() for k in (0, 1)}
        assert marked("Conv", ["x", "w"], kernels=[1], order="NHWC") == sums


@pytest.mark.parametrize(
    "op",
    [
        make_op("Save", ["x"], [], db="db", blob_name_overrides=[b"\xff"]),
        make_op("Load", [], [], db="db", load_all=1, add_prefix=b"\xff"),
    ],
)
def test_a_blob_name_that_is_not_utf8(op):
    with pytest.raises(RuntimeError, match="must be UTF-8"):
        run([op], {"x": np.ones(1)})


@pytest.mark.parametrize("stride", [2, 1000])
def test_a_strided_gradient_for_images_of_one_pixel(stride):
    dy, w = np.arange(27, dtype="f4").reshape(9, 3), np.arange(6, dtype="f4").reshape(3, 2)
    inputs = {name: x[..., None, None] for name, x in {"x": np.ones((9, 2), "f4"), "w": w, "dy": dy}.items()}
    with target.using(target.named(checked=True)):
        ws = run([make_op("ConvBackwardData", inputs, ["dx"], kernel=1, stride=stride)], inputs, "created")
    np.testing.assert_array_equal(ws.fetch("dx")[..., 0, 0], dy @ w)


def test_saving_a_type_that_the_format_lacks(tmp_path):
    with pytest.raises(RuntimeError, match="blob 'x' cannot be saved: a tensor of uint32"):
        run([make_op("Save", ["x"], [], db=str(tmp_path / "db"))], {"x": np.ones(1, "u4")})


def test_an_empty_result_of_a_size_that_data_chooses_has_the_limit_too(ws):
    ws.feed("lengths", np.zeros(0, "i4"))
    ws.feed("x", np.zeros((0, 2), "f4"))
    with pytest.raises(RuntimeError, match=rf"would be float32 \(0, {2**63 - 1}, 2\); the limit is 256 GiB"):
        ws.run(make_op("PackSegments", ["lengths", "x"], ["y"], max_length=2**63 - 1))
