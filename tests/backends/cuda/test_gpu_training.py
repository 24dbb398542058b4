"""Whole nets on a GPU: training, graph replay, and checks of data."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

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

HOST = core.DeviceOption(CPU)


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
    np.testing.assert_allclose(losses, train(HOST, create(HOST, body, update)), rtol=2e-3)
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


def inverted_residuals(count):
    """MobileNetV2's blocks, of which it has 17."""

    def body(model):
        def layer(x, name, dim_in, dim_out, **window):
            x = brew.conv(model, x, name, dim_in, dim_out, no_bias=True, **window)
            return brew.spatial_bn(model, x, f"{name}_norm", dim_out, is_test=False)

        x = layer("data", "stem", 2, 8, kernel=1)
        for i in range(count):
            wide = model.net.Clip(layer(x, f"wide{i}", 8, 32, kernel=1), f"a{i}", min=0.0, max=6.0)
            wide = layer(wide, f"depthwise{i}", 32, 32, kernel=3, pad=1, group=32)
            wide = model.net.Clip(wide, f"b{i}", min=0.0, max=6.0)
            x = model.net.Add([x, layer(wide, f"narrow{i}", 32, 8, kernel=1)], f"sum{i}")
        return brew.fc(model, brew.average_pool(model, x, "mean", global_pooling=True), "fc", 8, 3)

    return body


@pytest.mark.gpu_emulated
def test_a_block_of_mobilenet_trains_in_few_launches(stand_in):
    """Each of its three layers has three products, and two launches for batch norm in each direction."""

    def step(count, device):
        net = create(device, inverted_residuals(count))
        workspace.FeedBlob("data", np.random.default_rng(0).normal(size=(8, 2, 16, 16)).astype("f"), device)
        workspace.RunNet(net, 2)
        before = cuda_stand_in.counts["launches"]
        workspace.RunNet(net)
        return cuda_stand_in.counts["launches"] - before, workspace.FetchBlob("wide0_w")

    (fewer, _), (more, weights) = step(1, stand_in), step(2, stand_in)
    assert 0 < more - fewer <= 3 * (3 + 4)
    np.testing.assert_allclose(weights, step(2, HOST)[1], atol=1e-5)


@pytest.fixture
def stand_in(use_cupy):
    use_cupy(cupy_stand_in)
    return core.DeviceOption(CUDA, 1)


@pytest.mark.gpu_emulated
def test_a_run_never_leaves_the_gpu_without_work(stand_in):
    net = create(stand_in)
    waits = cuda_stand_in.counts["waits"]
    workspace.RunNet(net, 12)
    assert cuda_stand_in.counts["waits"] == waits
    assert np.isfinite(workspace.FetchBlob("loss"))


def looked_up(model):
    return model.net.Gather(["table", "indices"], "rows")


def in_bags(model):
    return model.net.SparseLengthsSum(["table", "indices", "lengths"], "rows")


@pytest.mark.gpu_emulated
@pytest.mark.parametrize("rows", [20, 1 << 19])
@pytest.mark.parametrize("lookup", [looked_up, in_bags])
@pytest.mark.parametrize("build", [optimizer.build_sgd, optimizer.build_adam, optimizer.build_adagrad])
def test_nor_does_a_sparse_update(build, lookup, rows, stand_in):
    def body(model):
        model.AddParameter(model.param_init_net.UniformFill([], "table", shape=[rows, 4]))
        workspace.FeedBlob("indices", [3, 7, 3, 19, 0, 3, 1, 2])
        workspace.FeedBlob("lengths", [2, 0, 1, 1, 1, 1, 1, 1])
        return brew.fc(model, lookup(model), "fc", dim_in=4, dim_out=3)

    tables = []
    for device in (HOST, stand_in):
        workspace.RunNet(net := create(device, body, partial(build, base_learning_rate=0.1)), 2)
        waits = cuda_stand_in.counts["waits"]
        workspace.RunNet(net, 3)
        assert cuda_stand_in.counts["waits"] == waits
        tables.append(workspace.FetchBlob("table"))
    np.testing.assert_allclose(*tables, atol=1e-5)


@pytest.mark.gpu_emulated
@pytest.mark.parametrize("update", [sgd, adam])
def test_a_training_step_is_a_graph_for_its_labels_and_one_for_the_rest(update, stand_in):
    train(stand_in, net := create(stand_in, update=update))
    replays = cuda_stand_in.counts["replays"]
    train(stand_in, net, 4)
    assert cuda_stand_in.counts["replays"] == replays + 2 * 4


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


def test_a_bad_label_is_the_error_of_its_own_run(cuda):
    train(cuda, net := create(cuda), 2)
    feed(cuda, 0, np.int32([0, 1, 2, 7, 0, 1, 2, 0]))
    with pytest.raises(RuntimeError, match=r"(?s)SoftmaxWithLoss.*label must be from 0 to 2; got 7"):
        workspace.RunNet(net)
    assert np.isfinite(train(cuda, net, 2)).all()


BAD = np.full(8, -1, np.int32)


def with_a_python_operator(model):
    """The updates are then in another segment than the check."""
    model.net.Python(lambda *_: None)([], [])
    sgd(model)


def counting_first(model):
    """The counter is then in an earlier segment than the check."""
    model.param_init_net.ConstantFill([], "steps", shape=[1], value=0, dtype=core.DataType.INT64, device_option=HOST)
    model.net.Iter("steps", "steps")
    model.net.Python(lambda *_: None)([], [])
    return branches(model)


@pytest.mark.parametrize(
    ("body", "update"), [(convnet, sgd), (branches, with_a_python_operator), (counting_first, adam)]
)
def test_refused_runs_leave_no_trace(body, update, cuda):
    def every_blob():
        return [workspace.FetchBlob(name) for op in net.Proto().op for name in op.output]

    def step(number):
        feed(cuda, number)
        workspace.RunNet(net)

    net = create(cuda, body, update)
    for number in range(4):
        step(number)
    expected = every_blob()
    net = create(cuda, body, update)
    for number in range(4):
        step(number)
        feed(cuda, number, BAD)
        with pytest.raises(RuntimeError, match="got -1"):
            workspace.RunNet(net, 2)
    assert workspace.FetchBlob("optimizer_iteration") == 4
    np.testing.assert_equal(every_blob(), expected)


def test_bad_data_is_the_error_although_a_later_definition_fails_too(cuda):
    ops = [
        core.CreateOperator("LabelCrossEntropy", ["p", "label"], "loss"),
        core.CreateOperator("Gather", ["p", "label"], "rows", engine="NUMPY"),
    ]
    with pytest.raises(RuntimeError, match=r"^LabelCrossEntropy.*got 8"):
        recordings.run(ops, {"p": np.ones((8, 2), "f"), "label": BAD + 9}, "created", device=cuda)


def test_ctrl_c_is_not_taken_for_bad_data(cuda, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    net = create(cuda)
    feed(cuda, 0, BAD)
    monkeypatch.setattr(cublas.Gemm, "__call__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        workspace.RunNet(net)


@pytest.mark.gpu_emulated
def test_a_sparse_update_takes_its_counter_from_another_gpu(stand_in):
    def step(device, home):
        ws = workspace.Workspace()
        ws.feed("iter", [3], home)
        ones = np.ones((2, 2), "f")
        inputs = {"param": ones, "m1": ones, "m2": ones, "indices": [1, 1], "grad": ones, "lr": [-0.1]}
        op = core.CreateOperator("SparseAdam", [*inputs, "iter"], ["param", "m1", "m2"])
        return recordings.run([op], inputs, "created", ws, device).fetch("param")

    np.testing.assert_allclose(step(stand_in, core.DeviceOption(CUDA, 0)), step(HOST, HOST), rtol=1e-6)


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
