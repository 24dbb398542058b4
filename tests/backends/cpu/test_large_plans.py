"""What the planner does only with large arrays, and the promises that hold across threads."""

import numpy as np
import pytest
from helpers.convolution_reference import Convolution, in_order
from helpers.random_nets import RandomNet

from minifw import core, tuning, workspace
from minifw.backends import autotune
from minifw.backends.cpu.conv import algorithms
from minifw.backends.problem import Problem
from minifw.backends.registry import backend_for
from minifw.codegen import target
from minifw.compiler.trace.primitives.convolution import convolve, convolve_data_gradient, convolve_filter_gradient
from minifw.compiler.trace.primitives.window import Axis, Window
from minifw.system.devices import CPU
from minifw.workspace.explaining import explain


def filled(**shapes):
    ws, rng = workspace.Workspace(), np.random.default_rng(0)
    for name, shape in shapes.items():
        ws.feed(name, rng.standard_normal(shape, "f") / np.float32(np.prod(shape[1:]) if "w" in name else 1) ** 0.5)
    return ws


def by_definitions(net, ws):
    other, plain = workspace.Workspace(), net.Clone("plain")
    for name in ws.names():
        other.feed(name, ws.fetch(name))
    for op in plain.Proto().op:
        op.engine = "NUMPY"
    other.run(plain)
    return other


def error(got, expected):
    return np.linalg.norm(got.astype("d") - expected) / np.linalg.norm(expected)


def planned(net, ws):
    ws.create_net(net).run()
    return explain(ws, net.Name())


def blocks(count, training, channels=16):
    """Convolution, batch norm and Relu, over and over."""
    net, x, shapes = core.Net("blocks"), "x", {"x": (4, channels, 32, 32)}
    for i in range(count):
        vectors = [f"{name}{i}" for name in ("scale", "bias", "mean", "var")]
        shapes |= {f"w{i}": (channels, channels, 3, 3)} | dict.fromkeys(vectors, (channels,))
        outputs = [f"n{i}", *([*vectors[2:], f"m{i}", f"s{i}"] if training else [])]
        net.SpatialBN([net.Conv([x, f"w{i}"], f"c{i}", kernel=3, pad=1), *vectors], outputs, is_test=not training)
        x = net.Relu(f"n{i}", f"y{i}")
    ws = filled(**shapes)
    for i in range(count):
        ws.feed(f"var{i}", np.ones(channels, "f"))
    if training:
        net.AddGradientOperators([x.Tanh([], "t").AveragedLoss([], "loss")])
    return net, ws


def test_batch_norm_and_relu_run_in_the_epilogue():
    stages = planned(*blocks(3, training=False))
    assert [stage.operators for stage in stages if stage.algorithm != "TRANSPOSE"] == [
        ("Conv", "SpatialBN", "Relu")
    ] * 3


def test_activations_are_computed_again_for_the_backward_pass():
    net, ws = blocks(5, training=True)
    expected = by_definitions(net, ws)
    with target.using(target.named(checked=True)):
        stages = planned(net, ws)
    assert sum(stage.outputs == ("n0", "y0") for stage in stages) == 2
    for name in ("w0_grad", "w4_grad", "scale1_grad", "var2", "y1"):
        assert error(ws.fetch(name), expected.fetch(name)) < 1e-3, name  # a few Relus see the other sign of 0


def test_a_large_batch_is_taken_in_slices():
    ws, net = (
        filled(x=(6, 64, 64, 16), w1=(96, 1, 1, 16), w2=(96, 3, 3, 16), w3=(16, 1, 1, 96), b=(16,)),
        core.Net("net"),
    )
    net.Conv(["x", "w1"], "wide", kernel=1, order="NHWC").Relu([], "wide")
    net.Conv(["wide", "w2"], "mixed", kernel=3, pad=1, group=6, order="NHWC", engine="DIRECT")
    net.Sum([net.Conv(["mixed", "w3", "b"], "narrow", kernel=1, order="NHWC"), "x"], "y")
    expected = by_definitions(net, ws)
    with target.using(target.named(checked=True)):
        assert all("slices" in stage.detail for stage in planned(net, ws))
    assert error(ws.fetch("y"), expected.fetch("y")) < 1e-5


def test_variance_when_the_mean_is_1000_times_the_spread():
    ws, net = filled(x=(8, 16, 20, 20), w=(16, 16, 1, 1), scale=(16,), mean=(16,), var=(16,)), core.Net("net")
    ws.feed("b", np.full(16, 1000, "f"))
    net.Conv(["x", "w", "b"], "c", kernel=1)
    net.SpatialBN(["c", "scale", "b", "mean", "var"], ["y", "mean", "var", "m", "inv_std"], is_test=False, epsilon=0.0)
    net.AddExternalOutput("c", "inv_std")
    planned(net, ws)
    np.testing.assert_allclose(ws.fetch("inv_std"), 1 / ws.fetch("c").astype("d").std((0, 2, 3)), rtol=1e-6)


@pytest.mark.parametrize("seed", [None, 0, 5])
def test_training_repeats_bit_for_bit_at_any_thread_count(seed, set_threads):
    def train(count):
        set_threads(count)
        if seed is None:
            net, ws = blocks(2, training=True, channels=48)
        else:
            model, ws = RandomNet(seed, training=True), workspace.Workspace()
            net = model.net
            for name, array in model.arrays.items():
                ws.feed(name, array)
        running = ws.create_net(net)
        for _ in range(3):
            running.run()
        return {name: ws.fetch(name).tobytes() for name in ws.names()}

    assert train(1) == train(2) == train(5) == train(64)


@pytest.mark.parametrize(
    ("batch", "channels", "size", "filters", "kernel", "stride"),
    [
        (1, 512, 7, 160, 3, 1),
        (2, 64, 30, 64, 3, 1),
        (4, 48, 14, 50, 5, 1),
        (2, 3, 61, 64, 7, 2),
        (1, 24, 21, 40, 4, 1),
        (1, 2048, 10, 16, 4, 1),
        (2, 394, 9, 16, 7, 1),
        (1, 1021, 12, 16, 5, 1),
        (32, 4, 100, 4, 5, 1),
    ],
)
def test_every_option_keeps_the_relative_error_below_1e_5(batch, channels, size, filters, kernel, stride, monkeypatch):
    monkeypatch.setattr(tuning, "SEARCH_RUNS", 1)
    cpu = backend_for(CPU)
    rng, pad = np.random.default_rng(0), kernel // 2
    window = Window([Axis(size, (size + 2 * pad - kernel) // stride + 1, kernel, stride, 1, pad)] * 2)
    forward = Problem(convolve, batch, window, 1, channels, filters, np.dtype("f"), True)
    x, w, dy = (rng.standard_normal(shape, "f") for shape in forward.shapes)
    x = np.maximum(x, 0)  # as after a Relu
    reference, first = Convolution([stride] * 2, [pad] * 4, [1, 1]), [np.moveaxis(a, -1, 1) for a in (x, w, dy)]
    y, dx, dw = (in_order(a, "NHWC") for a in (reference.forward(*first[:2]), *reference.gradients(*first)))
    for primitive, operands, expected in [
        (convolve, (x, w), y),
        (convolve_data_gradient, (dy, w), dx),
        (convolve_filter_gradient, (x, dy), dw),
    ]:
        problem = forward._replace(primitive=primitive, steady=operands[1] is w)
        for option in algorithms.options(problem):
            _, result = autotune.measure(cpu, problem, option, list(map(cpu.upload, operands)))
            assert error(result, expected) < 1e-5, (primitive, option)


def test_exhaustive_search_remembers_the_best_and_refuses_a_wrong_algorithm(monkeypatch, caplog):
    def search(size):
        ws = filled(x=(2, 16, size, size), w=(16, 16, 3, 3))
        ws.create_net(net).run()
        return ws

    net = core.Net("net")
    net.Conv(["x", "w"], "y", kernel=3, exhaustive_search=True)
    timed, measure = [], autotune.measure
    monkeypatch.setattr(autotune, "measure", lambda *args: timed.append(args[2].algorithm) or measure(*args))
    ws = search(11)
    assert error(ws.fetch("y"), by_definitions(net, ws).fetch("y")) < 1e-5
    assert set(timed) == {"DIRECT", "WINOGRAD"}
    timed.clear()
    search(11)
    assert not timed

    def quick_but_wrong(*args):
        seconds, result = measure(*args)
        return (0.0, 2 * result) if args[2].algorithm == "WINOGRAD" else (seconds, result)

    monkeypatch.setattr(autotune, "measure", quick_but_wrong)
    assert "WINOGRAD" not in {stage.algorithm for stage in explain(search(13), net.Name())}
    assert "WINOGRAD is off" in caplog.text

    monkeypatch.setattr(autotune, "measure", lambda *args: (0.0, 2 * measure(*args)[1]))
    with pytest.raises(RuntimeError, match=r"Conv\(x, w\).*DIRECT is off"):
        search(12)
