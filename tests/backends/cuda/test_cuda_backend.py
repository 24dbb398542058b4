"""The GPU path: on the stand-in for CuPy, and on a real GPU where there is one."""

from types import SimpleNamespace

import cupy_stand_in
import numpy as np
import pytest
import recordings

from minifw import brew, core, model_helper, optimizer, workspace
from minifw.proto.caffe2_pb2 import CPU, CUDA
from minifw.testing.case import Case

X = np.array([[-1, 2], [3, -4]], np.float32)


def differs_on_purpose(case):
    return "asymmetric pads are ignored" in case.note or (case.op.type == "MaxPool" and "ties" in case.note)


@pytest.mark.parametrize("name", recordings.operator_files())
def test_recordings(name, cuda):
    for case in recordings.load(name):
        if differs_on_purpose(case):
            continue
        wanted = [(f"{case.name}, {blob}", blob, y) for blob, y in case.outputs.items()]
        passes = [([case.op], case.inputs, wanted)]
        if case.grad_ops:
            inputs = case.inputs | {f"{y}_grad": dy for y, dy in case.dout.items()}
            wanted = [(f"{case.name}, gradient of {x}", case.grad_names[x][0], dx) for x, dx in case.din.items()]
            passes.append(([case.op, *case.grad_ops], inputs, wanted))
        for ops, inputs, wanted in passes:
            outputs = Case(ops, inputs, [blob for _, blob, _ in wanted], cuda).run()
            for actual, (label, _, expected) in zip(outputs, wanted, strict=True):
                recordings.assert_matches(actual, expected, label)


def test_invalid_recordings_are_refused(shared, cuda):
    def refusal(case, device):
        try:
            Case([case.op], case.inputs, [], device).run()
        except RuntimeError as problem:
            return str(problem)

    cases = recordings.load("invalid")
    refusals = [refusal(case, cuda) for case in cases]
    assert refusals == [refusal(case, core.DeviceOption(CPU)) for case in cases]
    assert sum(map(bool, refusals)) > len(cases) / 2


def train(device):
    """The losses of a small convnet, from the same weights and batch on any device."""
    workspace.ResetWorkspace()
    rng = np.random.default_rng(0)
    with core.DeviceScope(device):
        workspace.FeedBlob("data", rng.normal(size=(8, 2, 8, 8)).astype(np.float32))
        workspace.FeedBlob("label", rng.integers(3, size=8, dtype=np.int32))
        model = model_helper.ModelHelper("convnet")
        x = brew.conv(model, "data", "conv", dim_in=2, dim_out=4, kernel=3, pad=1)
        x = brew.relu(model, brew.spatial_bn(model, x, "norm", 4, is_test=False), "relu")
        x = brew.conv(model, x, "depthwise", dim_in=4, dim_out=8, kernel=3, pad=1, group=4)
        x = brew.dropout(model, brew.max_pool(model, x, "max", kernel=2, stride=2), "drop", ratio=0.1, is_test=False)
        x = brew.average_pool(model, x, "mean", kernel=3, stride=2, pad=1)
        _, loss = model.SoftmaxWithLoss([brew.fc(model, x, "fc", dim_in=32, dim_out=3), "label"], ["softmax", "loss"])
        model.AddGradientOperators([loss])
        optimizer.build_sgd(model, base_learning_rate=0.05, momentum=0.9, policy="step", stepsize=1, gamma=0.99)
    for net in (model.param_init_net, model.net):
        net.set_rand_seed(1)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    return [float(workspace.FetchBlob(loss)) for _ in range(15) if workspace.RunNet(model.net)], model.net


def test_training_follows_the_cpu(cuda):
    losses, net = train(cuda)
    assert {step.detail for step in workspace.Explain(net) if "Conv" in step.operators} == {"CuPy on GPU 0"}
    assert losses[-1] < losses[0] / 2
    np.testing.assert_allclose(losses, train(core.DeviceOption(CPU))[0], rtol=1e-3)


@pytest.mark.parametrize("created", [False, True])
def test_a_net_moves_between_devices(created, cuda):
    net = core.Net("both")
    with core.DeviceScope(cuda):
        y = net.CopyGPUToCPU(net.CopyCPUToGPU("X", "there").Relu([], "positive"), "back")
    net.Negative(y, "Y")
    ws = recordings.run(net.Proto().op, {"X": X}, "created" if created else "once")
    assert [str(ws.blobs[name].value.form.device) for name in ("positive", "back")] == ["GPU 0", "the CPU"]
    np.testing.assert_array_equal(ws.fetch("Y"), [[0, -2], [-3, 0]])


@pytest.mark.parametrize("given", [X.T, X[::-1].astype(">f4"), np.float64(3), np.zeros((0, 2), np.int8), X > 0])
def test_feeding_and_fetching_copy(given, cuda):
    given, kept = np.array(given), np.array(given)
    workspace.FeedBlob("X", given, cuda)
    given[...] = 0
    workspace.FetchBlob("X")[...] = 0
    fetched = workspace.FetchBlob("X")
    np.testing.assert_array_equal(fetched, kept.astype(kept.dtype.newbyteorder("=")), strict=True)
    assert fetched.flags.c_contiguous


def test_a_blob_on_the_other_device_is_refused(cuda):
    workspace.FeedBlob("host", X)
    workspace.FeedBlob("device", X, cuda)
    with pytest.raises(RuntimeError, match="'host' is on the CPU but is needed on GPU 0; use CopyCPUToGPU"):
        workspace.RunOperatorOnce(core.CreateOperator("Relu", "host", "Y", device_option=cuda))
    with pytest.raises(RuntimeError, match="'device' is on GPU 0 but is needed on the CPU; use CopyGPUToCPU"):
        workspace.RunOperatorOnce(core.CreateOperator("Relu", "device", "Y"))


def test_each_gpu_does_its_own_work(use_cupy):
    use_cupy(cupy_stand_in)
    first, second = core.DeviceOption(CUDA, 0), core.DeviceOption(CUDA, 1)
    ws = workspace.Workspace()
    ws.feed("X", X, first)
    with pytest.raises(RuntimeError, match="on GPU 0 but is needed on GPU 1; use Copy"):
        ws.run(core.CreateOperator("Relu", "X", "Y", device_option=second))
    ws.run(core.CreateOperator("Copy", "X", "moved", device_option=second))
    ws.run(core.CreateOperator("Relu", "moved", "Y", device_option=second))
    assert ws.blobs["Y"].value.data.device.id == 1
    np.testing.assert_array_equal(ws.fetch("Y"), [[0, 2], [3, 0]])


def _no_driver():
    raise OSError("cudaErrorInsufficientDriver")


NO_DRIVER = SimpleNamespace(
    cuda=SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=_no_driver, CUDARuntimeError=OSError))
)


@pytest.mark.parametrize(
    ("cupy", "number", "count", "message"),
    [
        (None, 0, 0, r"cannot use GPU 0: CuPy cannot be imported .* install minifw\[cuda12\]"),
        (NO_DRIVER, 0, 0, r"cannot use GPU 0: CUDA finds no GPU \(cudaErrorInsufficientDriver\)"),
        (cupy_stand_in, 2, 2, "cannot use GPU 2: CUDA finds 2"),
    ],
)
def test_a_missing_gpu_is_an_error_and_nothing_runs(cupy, number, count, message, use_cupy):
    use_cupy(cupy)
    device = core.DeviceOption(CUDA, number)
    fill = core.CreateOperator("ConstantFill", [], "Y", shape=[2], device_option=device)
    assert workspace.NumCudaDevices() == count
    for attempt in (
        lambda ws: ws.feed("Y", X, device),
        lambda ws: ws.run(fill),
        lambda ws: recordings.run([fill], {}, "created", ws),
    ):
        with pytest.raises(RuntimeError, match=message):
            attempt(ws := workspace.Workspace())
        assert not any(blob.content for blob in ws.blobs.values())
