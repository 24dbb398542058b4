"""A blob has one value, whether it is stored, fused, recomputed or replayed, and whatever the layouts of its inputs."""

from fractions import Fraction

import numpy as np
import pytest

from minifw import brew, core, model_helper, optimizer, workspace
from minifw.codegen import ptx, target
from minifw.ops.schema import REGISTRY, Operator
from minifw.workspace.explaining import explain


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "f")


def after_a_run(net, feeds, device=None, stored=()):
    net, ws = net.Clone("clone"), workspace.Workspace()
    net.Proto().external_output.extend(stored)
    if device:
        net.Proto().device_option.CopyFrom(device)
    for name, array in feeds.items():
        ws.feed(name, array, device)
    ws.create_net(net).run()
    return ws


def test_each_operator_rounds_its_result(device):
    net, x, t = core.Net("chain"), normal(1000), normal(1000, seed=1)
    u = x * np.float32(0.37) + t
    net.Add([net.Scale("x", "s", scale=0.37), "t"], "u")
    net.Sqrt(net.Sub([net.Sqr("u", "uu"), net.Sqr("same", "ss")], "difference"), "root")
    ws = after_a_run(net, {"x": x, "t": t, "same": u}, device)
    np.testing.assert_array_equal(ws.fetch("root"), np.zeros(1000))
    np.testing.assert_array_equal(ws.fetch("u"), u)


def test_softmax_of_scaled_rows_that_are_all_masked(device):
    (net := core.Net("attention")).Scale("x", "s", scale=0.17677).Softmax([], "y")
    y = after_a_run(net, {"x": np.full((8, 32), -1e30, "f")}, device).fetch("y")
    np.testing.assert_array_equal(y, np.full((8, 32), 1 / 32))


class _ProductsInSums(Operator, inputs="A B", outputs="alone shared pair"):
    def infer(self, a, b):
        return [a] * 3

    def forward(self, ctx, a, b):
        scaled = a * 0.37
        return [b - a * a, scaled - scaled.max(axis=1, keepdims=True), a * b - b * a]


def test_only_a_product_with_one_reader_is_left_unrounded(device, monkeypatch):
    monkeypatch.setitem(REGISTRY, "ProductsInSums", _ProductsInSums)
    a = normal(50, 20)
    (net := core.Net("products")).ProductsInSums(["a", "b"], ["alone", "shared", "pair"])
    ws = after_a_run(net, {"a": a, "b": a * a}, device)
    if target.current().has_fma:
        exact = [float(Fraction(float(x * x)) - Fraction(float(x)) ** 2) for x in a.ravel()]
        np.testing.assert_array_equal(ws.fetch("alone").ravel(), exact)
    np.testing.assert_array_equal(ws.fetch("shared").max(axis=1), np.zeros(50))
    np.testing.assert_array_equal(ws.fetch("pair"), np.zeros_like(a))


@pytest.mark.gpu_emulated
def test_ptx_forbids_its_assembler_to_contract(cuda):
    """The assembler may fuse a `mul` and an `add` unless they name their rounding."""
    (net := core.Net("chain")).Mul(["x", "t"], "product")
    net.Add(["product", "t"], "y")
    ws = after_a_run(net, {"x": normal(64), "t": normal(64)}, cuda)
    [stage] = explain(ws, *ws.nets)
    [text] = (ptx.compiled(function).decode() for function in stage.functions)
    assert "mul.rn.f32" in text and "add.rn.f32" in text and "fma" not in text


def test_max_gives_every_gradient_to_its_winner(device):
    net = core.Net("maxout")
    net.Conv(["x", "w"], "c", kernel=3, pad=1)
    net.SpatialBN(["c", "scale", "bias", "mean", "var"], ["a", "mean", "var", "saved", "inv_std"], is_test=False)
    net.AddGradientOperators([net.Max(["a", "rival"], "y").SumElements([], "loss")])
    feeds = {"x": normal(4, 16, 32, 32), "w": normal(32, 16, 3, 3), "rival": normal(4, 32, 32, 32)}
    feeds |= {name: normal(32, seed=i) for i, name in enumerate(["scale", "bias", "mean", "var"])}
    ws = after_a_run(net, feeds, device, ["w_grad", "bias_grad"])
    np.testing.assert_array_equal(ws.fetch("bias_grad"), (ws.fetch("a") >= feeds["rival"]).sum(axis=(0, 2, 3)))


def test_a_replay_keeps_the_kernel_of_a_product_whose_factor_was_constant():
    net = core.Net("constant gradient")
    net.ConstantFill([], "dy", shape=[4, 6], value=2.0)
    net.FCTransposedGradient(["x", "w", "dy"], ["dw", "db", "dx"])
    net.Sum([net.SumElements(name, f"{name}_total") for name in ("dw", "db", "dx")], "total")
    ws = after_a_run(net, {"x": normal(4, 6), "w": normal(6, 6)}, stored=["total"])
    assert ws.fetch("dy").min() == 2  # the next replay is given it
    np.testing.assert_allclose(ws.fetch("dw"), normal(4, 6).T @ np.full((4, 6), 2), rtol=1e-5)


PRODUCERS = {
    "direct": lambda net: net.Conv(["x", "w"], "c", kernel=3, pad=1, engine="DIRECT"),
    "winograd": lambda net: net.Conv(["x", "w"], "c", kernel=3, pad=1, engine="WINOGRAD"),
    "strided gradient": lambda net: net.ConvTranspose(["x", "w"], "c", kernel=3, stride=2),
    "pool": lambda net: net.AveragePool("x", "c", kernel=3, pad=1),
    "loop": lambda net: net.Tanh("x", "c"),
}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_sum_has_one_order_whatever_is_fused_with_it(producer, device):
    net = core.Net("sums")
    x = PRODUCERS[producer](net)
    chain = [x := x.Scale([], f"scaled{i}", scale=1.1) for i in range(12)]
    net.ReduceSum(x, "channels", axes=[0, 2, 3])
    net.ReduceSum(net.Mul([x, "gate"], "gated"), "gated_channels", axes=[0, 2, 3])
    net.ReduceSum(net.Add([x, "gate"], "shifted"), "images", axes=[1, 2, 3])
    totals = ["channels", "gated_channels", "images"]
    net.Sum([net.SumElements(name, f"{name}_total") for name in totals], "total")
    feeds = {"x": normal(3, 20, 19, 21), "w": normal(20, 20, 3, 3), "gate": normal(3, 20, 1, 1)}
    ways = [[], totals, [*totals, "gated", "shifted"], [*totals, "c", *map(str, chain)]]
    first, *others = (after_a_run(net, feeds, device, stored) for stored in ways)
    wide = first.fetch(chain[-1]).astype("d")
    np.testing.assert_allclose(first.fetch("channels").ravel(), wide.sum((0, 2, 3)), atol=1e-6 * abs(wide).sum() / 20)
    for ws in others:
        for name in [*totals, "total"]:
            np.testing.assert_array_equal(ws.fetch(name), first.fetch(name))


IMAGE, MATRIX = ((2, 9, 8, 1100), [0, 3, 1, 2]), ((1100, 150), [1, 0])
READERS = {
    "sum": (*IMAGE, lambda net: net.ReduceSum("state", "y", axes=[0, 2, 3])),
    "definition": (*IMAGE, lambda net: net.Softmax("state", "y", axis=2, engine="NUMPY")),
    "convolution": (*IMAGE, lambda net: net.Conv(["state", "filter"], "y", kernel=1)),
    "left factor": (*MATRIX, lambda net: net.MatMul(["state", "matrix"], "y")),
    "right factor": (*MATRIX, lambda net: net.MatMul(["matrix", "state"], "y", trans_a=1, trans_b=1)),
}


@pytest.mark.parametrize("created", [False, True])
@pytest.mark.parametrize("reader", READERS)
def test_a_result_does_not_depend_on_the_layout_that_a_fetch_forgets(reader, created, ws):
    (shape, axes, read), writing, reading = READERS[reader], core.Net("writing"), core.Net("reading")
    writing.Transpose("x", "state", axes=axes)
    read(reading)
    for name, array in {"x": normal(*shape), "matrix": normal(1100, 7), "filter": normal(5, 1100, 1, 1)}.items():
        ws.feed(name, array)
    ws.create_net(writing).run()
    assert ws.blobs["state"].value.form.strides
    run, results = ws.create_net(reading).run if created else lambda: ws.run(reading), []
    for _ in range(2):
        run()
        results.append(ws.fetch("y"))
        ws.feed("state", ws.fetch("state"))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("build", [optimizer.build_adam, optimizer.build_sgd])
def test_training_resumes_bit_for_bit(build, device, tmp_path):
    with core.DeviceScope(device):
        model = model_helper.ModelHelper("model")
        x = brew.spatial_bn(model, brew.conv(model, "x", "c1", 3, 16, 3, pad=1), "normal", 16, is_test=False)
        x = brew.dropout(model, brew.conv(model, brew.relu(model, x, "r"), "c2", 16, 24, 3), "dropped", is_test=False)
        scores = brew.fc(model, x, "scores", 24 * 8 * 8, 10)
        model.AddGradientOperators([model.net.SoftmaxWithLoss([scores, "label"], ["softmax", "loss"])[1]])
        optimizer.add_weight_decay(model, 0.01)
        build(model, 0.01, max_gradient_norm=0.5)
    where = {"db": str(tmp_path / "checkpoint"), "absolute_path": 1}

    def started():
        (ws := workspace.Workspace()).run(model.param_init_net)
        return ws

    def train(ws, steps):
        for step in steps:
            ws.feed("x", normal(4, 3, 10, 10, seed=step), device), ws.feed("label", np.int32([0, 9, 4, step]), device)
            (ws.nets.get(model.net.Name()) or ws.create_net(model.net)).run()

    straight, resumed = started(), started()
    state = straight.names()
    train(straight, range(3))
    straight.run(core.CreateOperator("Save", state, [], **where))
    resumed.run(core.CreateOperator("Load", [], [], load_all=1, keep_device=1, **where))
    for ws in (straight, resumed):
        train(ws, range(3, 6))
    for name in state:
        np.testing.assert_array_equal(resumed.fetch(name), straight.fetch(name), name)
