import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from minifw import core, scope, utils
from minifw.proto.caffe2_pb2 import CPU, CUDA
from minifw.workspace import Workspace


def test_name_scopes_prefix_strings_but_not_references():
    net = core.Net("scoped")
    outside = net.Relu("x", "y")
    with core.NameScope("a"), core.NameScope("b"):
        inside = net.Add([outside, "z"], "sum")
        with core.NameScope("c", reset=True):
            assert core.ScopedName("w") == "c/w"
        assert ThreadPoolExecutor(1).submit(scope.CurrentNameScope).result() == ""
    assert list(net.Proto().op[1].input) == ["y", "a/b/z"]
    assert (inside, inside.GetNameScope(), inside.GetUnscopedName()) == ("a/b/sum", "a/b/", "sum")
    assert net.external_inputs == ["x", "a/b/z"]


def test_device_scopes_yield_to_an_explicit_option():
    with core.DeviceScope(core.DeviceOption(CUDA, 2), node_name="far"):
        scoped = core.CreateOperator("Relu", "x", "y", random_seed=7)
        explicit = core.CreateOperator("Relu", "x", "y", device_option=core.DeviceOption(CPU))
        assert not scope.CurrentDeviceScope().HasField("random_seed")
    assert scoped.device_option == core.DeviceOption(CUDA, 2, random_seed=7, node_name="far")
    assert explicit.device_option == core.DeviceOption(CPU)
    assert not core.CreateOperator("Relu", "x", "y").HasField("device_option")


def test_generated_names_are_unique():
    net = core.Net("generated")
    prefix = net.Name()
    assert [net.Relu("x"), net.Relu("x")] == [f"{prefix}/Relu", f"{prefix}/Relu_2"]
    assert net.Split("x", 2) == (f"{prefix}/Split:0", f"{prefix}/Split:1")
    assert net.Split("x", 2) == (f"{prefix}/Split_2:0", f"{prefix}/Split_2:1")
    assert [net.NextBlob("x"), net.NextBlob("q"), net.NextBlob("q")] == ["x_auto_0", "q", "q_auto_0"]
    assert len({prefix, core.Net("generated").Name(), core.Net(net.Proto()).Name()}) == 3


def test_references_add_operators_to_their_net():
    net = core.Net("chained")
    y = net.Relu("x", "r").Add("b", "y")
    assert (list(net.Proto().op[1].input), y.Net()) == (["r", "b"], net)
    assert isinstance("_" + y + "_mask", core.BlobReference)
    assert copy.deepcopy(y) == "y"
    with pytest.raises(AttributeError, match="did you mean 'Relu'"):
        y.ReLu()
    with pytest.raises(AttributeError, match="belongs to no net"):
        core.BlobReference("x").Relu()
    with pytest.raises(TypeError, match="string or a BlobReference; got int"):
        net.Relu([3], "y")


def test_edits_to_the_message_are_seen():
    net = core.Net("edited")
    net.Relu("x", "y")
    assert net.BlobIsDefined("y")
    net.Proto().op[0].output[0] = "z"
    assert (net.BlobIsDefined("y"), net.BlobIsDefined("z")) == (False, True)
    with pytest.raises(KeyError, match="no blob 'y'"):
        net.AddExternalOutput("y")


def test_clone_renames_and_selects():
    net = core.Net("original")
    net.AddExternalOutput(net.Relu("x", "a"), net.Add(["a", "b"], "y"))
    clone = net.Clone("part", blob_remap={"y": "z"}, op_id_mask=[1], update_external_list=True)
    assert (clone.external_inputs, clone.external_outputs) == (["a", "b"], ["a", "z"])
    assert [op.type for op in clone.Proto().op] == ["Add"]
    assert list(net.Proto().op[1].output) == ["y"]


def test_append_keeps_devices_and_joins_external_blobs():
    first, second = core.Net("first"), core.Net("second")
    first.Relu("x", "a")
    second.AddExternalOutput(second.Add(["a", "b"], "y", random_seed=3))
    second.RunAllOnGPU(1)
    first.AppendNet(second)
    assert (first.external_inputs, first.external_outputs) == (["x", "b"], ["y"])
    assert first.Proto().op[1].device_option == core.DeviceOption(CUDA, 1, random_seed=3)


@pytest.mark.parametrize(
    ("value", "dtype", "stored"),
    [(1.5, None, "f4"), ([1.5], "f8", "f8"), ([[1, 2]], None, "i8"), ([1], "i4", "i4"), ([True], None, "?")],
)
def test_constants(value, dtype, stored):
    net, ws = core.Net("constant"), Workspace()
    blob = net.Const(value, dtype=dtype)
    ws.run(net)
    np.testing.assert_array_equal(ws.fetch(blob), np.array(value, stored), strict=True)


def test_an_error_names_the_line_that_created_the_operator():
    net, ws = core.Net("wrong"), Workspace()
    net.FC(["x", "x", "x"], "y")
    ws.feed("x", np.zeros((2, 3), np.float32))
    line = test_an_error_names_the_line_that_created_the_operator.__code__.co_firstlineno + 2
    with pytest.raises(RuntimeError, match=rf"(?s)FC\(x, x, x\) -> y.*\(2, 3\).*test_net_building.py:{line}$"):
        ws.run(net)


def test_conversions():
    x = np.arange(120, dtype=np.int32).reshape(2, 3, 4, 5)
    assert utils.NHWC2NCHW(x)[1, 4, 2, 3] == x[1, 2, 3, 4] == utils.NCHW2NHWC(x)[1, 3, 4, 2]
    np.testing.assert_array_equal(utils.Caffe2TensorToNumpyArray(utils.NumpyArrayToCaffe2Tensor(x)), x, strict=True)
