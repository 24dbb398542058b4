"""Whole nets on a GPU: training, graph replay, and checks that are heard of later."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import recordings
from helpers.gpu import cuda_stand_in, cupy_stand_in

from minifw import brew, core, model_helper, optimizer, tuning, workspace
from minifw.backends.cuda import cublas
from minifw.backends.cuda.ring import Ring
from minifw.backends.cuda.threads import Threads
from minifw.backends.registry import backend_for
from minifw.proto.caffe2_pb2 import CPU, CUDA
from minifw.proto.devices import device_of
from minifw.workspace.current import current


def convnet(model):
    x = brew.conv(model, "data", "conv", dim_in=2, dim_out=4, kernel=3, pad=1)
    x = brew.relu(model, brew.spatial_bn(model, x, "norm", 4, is_test=False), "relu")
    x = brew.conv(model, x, "depthwise", dim_in=4, dim_out=8, kernel=3, pad=1, group=4)
    x = brew.dropout(model, brew.max_pool(model, x, "max", kernel=2, stride=2), "drop", ratio=0.1, is_test=False)
    x = brew.average_pool(model, x, "mean", kernel=3, stride=2, pad=1)
    return brew.fc(model, x, "fc", dim_in=32, dim_out=3)


def branches(model):
    """With a concatenation, and a definition between its graphs."""
    x = brew.fc(model, "data", "first", dim_in=128, dim_out=8)
    both = brew.concat(model, [model.net.Tanh(x, "bounded"), model.net.Relu(x, "relu", engine="NUMPY")], "both")
    return brew.fc(model, both, "fc", dim_in=16, dim_out=3)


def sgd(model):
    optimizer.build_sgd(model, base_learning_rate=0.05, momentum=0.9, policy="step", stepsize=1, gamma=0.98)


def adam(model):
    optimizer.build_adam(model, base_learning_rate=0.01)


def feed(device, step, label=None):
    rng = np.random.default_rng(step % 2)
    workspace.FeedBlob("data", rng.normal(size=(8, 2, 8, 8)).astype(np.float32), device)
    workspace.FeedBlob("label", rng.integers(3, size=8, dtype=np.int32) if label is None else label, device)


def create(device, body=convnet, update=sgd):
    """A training net, with the same weights on any device."""
    workspace.ResetWorkspace()
    with core.DeviceScope(device):
        model = model_helper.ModelHelper("model")
        _, loss = model.SoftmaxWithLoss([body(model), "label"], ["softmax", "loss"])
        model.AddGradientOperators([loss])
        update(model)
    for net in (model.param_init_net, model.net):
        net.set_rand_seed(1)
    feed(device, 0)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    return model.net


def train(device, net, steps=24):
    losses = []
    for step in range(steps):
        feed(device, step)
        workspace.RunNet(net)
        losses.append(float(workspace.FetchBlob("loss")))
    return losses


@pytest.mark.parametrize(("body", "update", "definitions"), [(convnet, sgd, []), (branches, adam, ["Relu"])])
def test_training_follows_the_cpu(body, update, definitions, cuda, caplog):
    losses, hidden = train(cuda, net := create(cuda, body, update)), workspace.FetchBlob("relu")
    on_cupy = {
        stage.operators[0].removesuffix("Gradient") for stage in workspace.Explain(net) if stage.algorithm == "NUMPY"
    }
    assert on_cupy == {"LearningRate", *definitions}
    assert losses[-1] < losses[0] / 2 and "capture failed" not in caplog.text
    cpu = core.DeviceOption(CPU)
    np.testing.assert_allclose(losses, train(cpu, create(cpu, body, update)), rtol=2e-3)
    np.testing.assert_allclose(hidden, workspace.FetchBlob("relu"), atol=2e-3)


def test_a_steady_loop_is_all_graph_replays(cuda, monkeypatch):
    train(cuda, net := create(cuda), 30)
    monkeypatch.setattr("minifw.backends.cuda.graphs.launch_all", lambda *_: pytest.fail("a plain launch"))
    assert np.isfinite(train(cuda, net, 6)).all()


def test_a_loop_that_runs_ahead_is_all_graph_replays(cuda, monkeypatch):
    workspace.RunNet(net := create(cuda), 40)
    monkeypatch.setattr("minifw.backends.cuda.graphs.launch_all", lambda *_: pytest.fail("a plain launch"))
    workspace.RunNet(net, 20)
    assert np.isfinite(workspace.FetchBlob("loss"))


def test_a_ring_lends_no_block_twice_and_goes_with_its_last_loan(cuda):
    ring = Ring(gpu := backend_for(device_of(cuda)), 256)
    with gpu.activate():
        kept = ring.take() + 64
        turns = []
        for _ in range(8):
            block = ring.take()
            turns.append(block.ptr)
    assert turns == turns[:2] * 4 and len({kept.ptr - 64, *turns}) == 3
    del kept, block
    assert ring._blocks() is None


def test_more_updates_take_no_more_launches(cuda, monkeypatch):
    def launches(count):
        (net := core.Net("updates")).Proto().device_option.CopyFrom(cuda)
        weights = {f"w{size}": np.arange(3 * size, dtype="f").reshape(3, size) for size in range(2, 2 + count)}
        for name in weights:
            net.Sqr(net.Transpose(net.Negative(name, f"{name}_minus"), f"{name}_turned"), f"{name}_new")
        calls = []
        monkeypatch.setattr(Threads, "__call__", lambda *arguments: calls.append(queue(*arguments)))
        ws = recordings.run(net.Proto().op, weights, "created", device=cuda)
        for name, w in weights.items():
            np.testing.assert_array_equal(ws.fetch(f"{name}_new"), w.T**2)
        return len(calls)

    queue = Threads.__call__
    assert 0 < launches(20) == launches(2) < launches(2 * tuning.GPU_JOINED_LAUNCHES) < 10


@pytest.fixture
def stand_in(use_cupy):
    use_cupy(cupy_stand_in)
    return core.DeviceOption(CUDA, 1)


@pytest.mark.gpu_emulated
def test_a_run_does_not_wait(stand_in):
    net = create(stand_in)
    waits = cuda_stand_in.counts["waits"]
    workspace.RunNet(net, 12)
    assert cuda_stand_in.counts["waits"] == waits
    assert np.isfinite(workspace.FetchBlob("loss"))


@pytest.mark.gpu_emulated
@pytest.mark.parametrize("update", [sgd, adam])
def test_a_training_step_is_one_graph(update, stand_in):
    train(stand_in, net := create(stand_in, update=update))
    replays = cuda_stand_in.counts["replays"]
    train(stand_in, net, 4)
    assert cuda_stand_in.counts["replays"] == replays + 4


@pytest.mark.gpu_emulated
def test_what_cannot_be_captured_runs_as_plain_launches(stand_in, monkeypatch, caplog):
    expected, multiply = train(stand_in, create(stand_in), 16), cublas.Gemm.__call__
    monkeypatch.setattr(cublas.Gemm, "__call__", lambda *arguments: (cuda_stand_in.wait(), multiply(*arguments)))
    assert train(stand_in, create(stand_in), 16) == expected
    assert "its capture failed" in caplog.text


def test_a_value_that_is_kept_survives_later_replays(cuda):
    train(cuda, net := create(cuda), 16)
    weights = workspace.FetchBlob("fc_w")
    workspace.RunOperatorOnce(core.CreateOperator("Alias", "fc_w", "kept", device_option=cuda))
    train(cuda, net, 8)
    np.testing.assert_array_equal(workspace.FetchBlob("kept"), weights)
    assert not np.array_equal(workspace.FetchBlob("fc_w"), weights)


@pytest.mark.parametrize("later_runs", [0, 1, 8])
def test_a_bad_label_is_the_operators_error_by_the_next_fetch(later_runs, cuda):
    train(cuda, net := create(cuda), 2)
    feed(cuda, 0, np.int32([0, 1, 2, 7, 0, 1, 2, 0]))
    with pytest.raises(RuntimeError, match=r"(?s)SoftmaxWithLoss.*label must be from 0 to 2; got 7"):
        workspace.RunNet(net)
        for step in range(later_runs):
            feed(cuda, step)
            workspace.RunNet(net)
        workspace.FetchBlob("fc_w")
    assert np.isfinite(train(cuda, net, 2)).all()


BAD = np.full(8, -1, np.int32)


def state_of(net):
    """The blobs on the GPU that the net reads, and then overwrites."""
    written, names = set(), set()
    for op in net.Proto().op:
        names |= {*op.input} - written
        written |= {*op.output}
    return {name: workspace.FetchBlob(name) for name in names & written - {"optimizer_iteration"}}


def with_a_python_operator(model):
    """The updates are then in another step than the check."""
    model.net.Python(lambda *_: None)([], [])
    sgd(model)


@pytest.mark.parametrize(("body", "update"), [(convnet, sgd), (branches, adam), (branches, with_a_python_operator)])
def test_a_run_with_a_bad_label_changes_no_state(body, update, cuda):
    train(cuda, net := create(cuda, body, update), 12)
    before = state_of(net)
    feed(cuda, 0, BAD)
    with pytest.raises(RuntimeError, match="got -1"):
        workspace.RunNet(net, 2)
        workspace.FetchBlob("fc_w")
    assert len(before) >= 8
    np.testing.assert_equal(state_of(net), before)
    train(cuda, net, 1)
    assert not np.array_equal(workspace.FetchBlob("fc_w"), before["fc_w"])


@pytest.mark.parametrize("dtype", ["f2", "f8", "i1", "?"])
def test_state_of_any_type_and_layout_is_kept(dtype, cuda):
    net, state = core.Net("turning"), (np.arange(18).reshape(3, 3, 2) % 5).astype(dtype)
    net.Copy(net.Transpose("state", "turned", axes=[1, 0, 2]), "state")
    net.LabelCrossEntropy(["p", "label"], "loss")
    net.RunAllOnGPU()
    for name, array in {"state": state, "p": np.ones((8, 2), "f"), "label": BAD + 1}.items():
        workspace.FeedBlob(name, array, cuda)
    workspace.CreateNet(net)
    workspace.RunNet(net)
    workspace.FeedBlob("label", BAD, cuda)
    workspace.RunNet(net)
    with pytest.raises(RuntimeError, match="got -1"):
        workspace.FetchBlob("state")
    np.testing.assert_array_equal(workspace.FetchBlob("state"), state.swapaxes(0, 1), strict=True)


@pytest.mark.parametrize(("kind", "engine"), [("CopyGPUToCPU", ""), ("Negative", "FUSED"), ("Negative", "NUMPY")])
def test_the_results_of_a_refused_run_are_never_given_out(kind, engine, cuda):
    net = create(cuda)
    feed(cuda, 0, BAD)
    workspace.RunNet(net)
    with pytest.raises(RuntimeError, match="got -1"):
        workspace.RunOperatorOnce(core.CreateOperator(kind, "loss", "copy", device_option=cuda, engine=engine))
    for name in ("loss", "softmax"):
        with pytest.raises(RuntimeError, match="has no value yet"):
            workspace.FetchBlob(name)
    assert not workspace.HasBlob("copy")


@pytest.mark.parametrize("bad_runs", [1, 2, 9])
@pytest.mark.parametrize(("body", "update"), [(convnet, sgd), (branches, adam), (branches, with_a_python_operator)])
def test_refused_runs_leave_every_blob_of_the_last_good_one(body, update, bad_runs, cuda):
    train(cuda, net := create(cuda, body, update), 3)
    names = sorted({name for op in net.Proto().op for name in op.output})
    before = workspace.FetchBlobs(names)
    feed(cuda, 0, BAD)
    with pytest.raises(RuntimeError, match="got -1"):
        workspace.RunNet(net, bad_runs)
        workspace.FetchBlob("loss")
    np.testing.assert_equal(
        dict(zip(names, workspace.FetchBlobs(names), strict=True)), dict(zip(names, before, strict=True))
    )


@pytest.mark.parametrize("kind", ["Save", "Checkpoint"])
def test_a_bad_label_is_heard_of_before_a_file_is_written(kind, cuda, tmp_path):
    net, path = create(cuda), tmp_path / "weights"
    save = core.CreateOperator(
        kind, ["optimizer_iteration", "fc_w"], [], db=str(path), db_type="minidb", absolute_path=1
    )
    feed(cuda, 0, BAD)
    workspace.RunNet(net)
    with pytest.raises(RuntimeError, match="got -1"):
        workspace.RunOperatorOnce(save)
    assert not path.exists()
    workspace.RunOperatorOnce(save)
    assert path.exists()


def test_a_bad_label_reaches_another_thread_only_through_its_results(cuda):
    net = create(cuda)
    ws, other = current.ws, workspace.Workspace()
    other.feed("X", np.float32([3]), cuda)
    feed(cuda, 0, BAD)
    workspace.RunNet(net)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(other.fetch, "X").result() == 3
        with pytest.raises(RuntimeError, match="got -1"):
            pool.submit(ws.fetch, "fc_w").result()


def test_profiling_times_every_step(cuda):
    net = create(cuda)
    stages = []
    current.ws.created_net(net).run(stages)
    assert len(stages) > 10 and all(stage.seconds >= 0 for stage in stages)


def test_threads_share_a_gpu(cuda):
    start = threading.Barrier(4)

    def work(k):
        ws, net = workspace.Workspace(), core.Net("square")
        net.MatMul([net.Negative("X", "minus"), "X"], "Y")
        net.RunAllOnGPU()
        ws.feed("X", x := np.full((8, 8), k, "f"), cuda)
        running = ws.create_net(net)
        start.wait()
        return all(running.run() or np.array_equal(ws.fetch("Y"), -x @ x) for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
