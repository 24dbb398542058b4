import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from minifw import core, workspace
from minifw.proto.caffe2_pb2 import CUDA
from minifw.workspace.current import current

pytestmark = pytest.mark.usefixtures("ws")
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (X.T[::-1], X.T[::-1]),
        (np.broadcast_to(np.int8(3), (2, 2)), np.full((2, 2), 3, np.int8)),
        (X.astype(">f4"), X),
        (np.zeros((0, 4)), np.zeros((0, 4))),
        (np.float64(2), np.array(2.0)),
        (2.5, np.array(2.5, np.float32)),
        ([[1, 2]], np.array([[1, 2]])),
        (["é", b"a\0"], np.array(["é".encode(), b"a\0"], object)),
    ],
)
def test_feeding(given, expected):
    workspace.FeedBlob("x", given)
    np.testing.assert_array_equal(workspace.FetchBlob("x"), expected, strict=True)


@pytest.mark.parametrize("given", [None, [[1], [1, 2]], np.zeros(1, complex), {"a": 1}])
def test_a_refused_feed_creates_no_blob(given):
    with pytest.raises(TypeError, match="cannot feed blob 'x'"):
        workspace.FeedBlob("x", given)
    assert workspace.Blobs() == []


def test_feeding_and_fetching_copy():
    workspace.blobs["x"] = x = X.copy()
    x += 1
    workspace.FetchBlob("x")[:] = 9
    np.testing.assert_array_equal(workspace.blobs["x"], X)


def test_blobs_is_a_mapping():
    workspace.FeedBlob(core.BlobReference("text"), "é")
    assert dict(workspace.blobs) == {"text": "é".encode()}
    del workspace.blobs["text"]
    assert "text" not in workspace.blobs
    with pytest.raises(KeyError, match="does not exist"):
        workspace.blobs["text"]


def test_feeding_follows_the_device_scope(cuda):
    with core.DeviceScope(cuda):
        workspace.FeedBlob("x", X)
    with pytest.raises(RuntimeError, match="'x' is on GPU 0 but is needed on the CPU"):
        workspace.RunOperatorOnce(core.CreateOperator("Relu", "x", "y"))


def test_threads_follow_the_main_threads_switch(monkeypatch):
    monkeypatch.delattr(current, "ws")  # the guard that this test runs in
    workspace.SwitchWorkspace("for all", True)
    seen = in_thread(workspace.CurrentWorkspace)
    workspace.SwitchWorkspace("default")
    assert seen == "for all"


def test_missing_blobs_and_nets_are_named():
    workspace.FeedBlob("data", X)
    net = core.Net("typo")
    net.Relu("date", "y")
    for call in (workspace.CreateNet, workspace.RunNetOnce, workspace.Explain, lambda _: workspace.FetchBlob("date")):
        with pytest.raises(RuntimeError, match=r"'date' does not exist \(did you mean 'data'"):
            call(net)
    with pytest.raises(RuntimeError, match="create it with CreateNet"):
        workspace.RunNet(net)


def test_a_created_net_is_a_copy_that_runs_many_times(caplog):
    net = core.Net("doubling")
    net.Scale("x", "x", scale=2.0)
    workspace.CreateNet(net, input_blobs=["x"])
    assert not workspace.RunNet(net, allow_fail=True)
    assert "'x' has no value yet" in caplog.text
    net.Negative("x", "x")
    workspace.FeedBlob("x", [1.0])
    workspace.RunNet(net.Name(), 3)
    assert workspace.FetchBlob("x") == [8]
    with pytest.raises(RuntimeError, match="overwrite=True"):
        workspace.CreateNet(net)
    workspace.CreateNet(net.Proto().SerializeToString(), overwrite=True)
    workspace.RunNet(net.Proto())
    assert workspace.FetchBlob("x") == [-16]


def test_a_repeated_operator_sees_edits_resets_and_new_shapes():
    op = core.CreateOperator("Scale", "x", "y", scale=2.0)
    for x, scale in [([1.0], 2), ([1.0], 3), ([1.0, 2.0], 3)]:
        workspace.ResetWorkspace()
        workspace.FeedBlob("x", x)
        op.arg[0].f = scale
        workspace.RunOperatorOnce(op)
        assert workspace.FetchBlob("y").tolist() == [scale * item for item in x]


def test_switching_inside_a_guard_ends_with_it(ws):
    with workspace.WorkspaceGuard("guarded"):
        with pytest.raises(RuntimeError, match="create_if_missing"):
            workspace.SwitchWorkspace("switched to")
        workspace.SwitchWorkspace("switched to", True)
        assert (workspace.CurrentWorkspace(), in_thread(workspace.CurrentWorkspace)) == ("switched to", "default")
    workspace.FeedBlob("x", X)
    assert ws.has_blob("x")


def test_threads_switch_to_workspaces_of_their_own():
    barrier = threading.Barrier(4, timeout=60)

    def work(i):
        workspace.SwitchWorkspace(f"thread {i}", True)
        workspace.FeedBlob("x", [i])
        barrier.wait()
        return workspace.FetchBlob("x").item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [0, 1, 2, 3]


def test_a_child_writes_through_to_the_blobs_it_shares(ws):
    ws.create_blob("x").feed([1.0])
    child = workspace.C.Workspace(ws)
    child.run(core.CreateOperator("Negative", "x", "x"))
    child.run(core.CreateOperator("Negative", "x", "y"))
    assert (list(ws.blobs), list(child.blobs), ws.blobs["x"].fetch()) == (["x"], ["x", "y"], [-1])


def test_shapes_and_types_are_inferred_on_any_device_without_running():
    net = core.Net("shapes")
    net.RunAllOnGPU()
    net.Concat(["x", "x"], ["joined", "widths"], axis=1, device_option=core.DeviceOption(CUDA))
    net.Split(["joined", "widths"], ["left", "right"], axis=1)
    net.Python(print)("left", "right").Relu([], "unknowable")
    shapes, types = workspace.InferShapesAndTypes([net], {"x": (4, 5)}, blob_types={"x": core.DataType.DOUBLE})
    assert shapes == {"x": [4, 5], "joined": [4, 10], "widths": [2], "left": [4, 5]}
    assert (types["left"], types["widths"]) == (core.DataType.DOUBLE, core.DataType.INT32)
    workspace.FeedBlob("x", X)
    assert workspace.InferShapesAndTypes([net])[0]["joined"] == [2, 6]
    assert workspace.Blobs() == ["x"]


def test_explain_runs_nothing_and_marks_what_only_a_run_settles(ws):
    calls = []
    net = core.Net("explained")
    net.Relu("x", "a\x1b[2J")
    net.Python(lambda x, y: calls.append(y[0].feed(x[0].data)))("a\x1b[2J", "b").Tanh([], "y")
    workspace.FeedBlob("x", X)
    stages = workspace.Explain(net)
    assert [(stage.operators, stage.algorithm) for stage in stages] == [
        (("Relu",), "NUMPY"),
        (("Python",), "NUMPY"),
        (("Tanh",), "?"),
    ]
    assert (calls, workspace.Blobs(), ws.nets) == ([], ["x"], {})
    header, first, *_ = str(stages).splitlines()
    assert header.split()[:4] == ["stage", "operators", "outputs", "algorithm"]
    assert first.split()[:6] == ["0", "Relu", r"a\x1b[2J", "NUMPY", "24", "B"]
    workspace.CreateNet(net)
    workspace.RunNet(net)
    assert workspace.Explain(net.Name())[-1].algorithm != "?"


def test_explain_replays_nothing(ws):
    net = core.Net("lazy")
    net.Relu("x", "a").Tanh([], "y")
    workspace.FeedBlob("x", X)
    ws.create_net(net).run()
    assert workspace.Explain(core.CreateOperator("Relu", "a", "b"))[0].memory == X.nbytes
    assert [x.name for x in ws.blobs["a"].content.known()] == ["x"]


@pytest.mark.parametrize("individual", [False, True])
def test_benchmark_gives_a_time_for_the_net_and_for_each_operator(individual, capsys):
    net = core.Net("timed")
    net.Iter("count", "count")
    net.Relu("x", "y")
    workspace.blobs.update(count=[0], x=X)
    workspace.CreateNet(net)
    total, *parts = workspace.BenchmarkNet(net.Name(), 2, 3, individual)
    assert [time > 0 for time in (total, *parts)] == [True, individual, individual]
    assert workspace.FetchBlob("count") == [8 if individual else 5]
    assert ("Relu" in capsys.readouterr().out) == individual
