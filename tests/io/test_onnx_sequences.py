"""Recurrent and control operators give onnxruntime's results, and the slopes of their own."""

import numpy as np
import pytest

onnx, onnxruntime = map(pytest.importorskip, ["onnx", "onnxruntime"])

from test_onnx_export import random, run_onnx  # noqa: E402
from test_onnx_import import model_of  # noqa: E402

import minifw  # noqa: E402
from minifw import core  # noqa: E402
from minifw.io.onnx import from_onnx, to_onnx  # noqa: E402
from minifw.ops import OperatorError  # noqa: E402
from minifw.workspace import Workspace, WorkspaceGuard  # noqa: E402

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
RECURRENT = [
    ("RNN", "B", {}),
    (
        "RNN",
        "lengths h",
        {"activations": ["Relu", "LeakyRelu"], "activation_alpha": [0.3], "direction": "bidirectional"},
    ),
    ("GRU", "", {"direction": "reverse"}),
    ("GRU", "B lengths h", {"direction": "bidirectional", "linear_before_reset": 1}),
    ("GRU", "B h", {"clip": 0.7}),
    ("LSTM", "B", {"direction": "bidirectional"}),
    ("LSTM", "B lengths h c P", {"direction": "bidirectional", "clip": 0.9}),
    ("LSTM", "c P", {"input_forget": 1}),
    (
        "LSTM",
        "h",
        {"activations": ["HardSigmoid", "Tanh", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]},
    ),
]


def recurrent_inputs(kind, optional, attributes, length, batch, hidden=5, features=3):
    count = 1 + (attributes.get("direction") == "bidirectional")
    rows = GATES[kind] * hidden
    shapes = {"X": (length, batch, features), "W": (count, rows, features), "R": (count, rows, hidden)}
    more = {"B": (count, 2 * rows), "h": (count, batch, hidden), "c": (count, batch, hidden), "P": (count, 3 * hidden)}
    rng = np.random.default_rng(length)
    shapes |= {name: shape for name, shape in more.items() if name in optional.split()}
    feed = {name: rng.standard_normal(shape, "f") / hidden**0.5 for name, shape in shapes.items()}
    return feed | ({"lengths": rng.integers(1, length + 1, batch, "i4")} if "lengths" in optional else {})


def recurrent_model(kind, attributes, feed):
    helper = onnx.helper
    ports = ["X", "W", "R", "B", "lengths", "h", "c", "P"][: 8 if kind == "LSTM" else 6]
    outputs = ["Y", "Y_h", "Y_c"][: 3 if kind == "LSTM" else 2]
    hidden = feed["R"].shape[2]
    node = helper.make_node(kind, [x * (x in feed) for x in ports], outputs, hidden_size=hidden, **attributes)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for name, x in feed.items()
    ]
    graph = helper.make_graph([node], "g", inputs, [helper.make_tensor_value_info(y, 1, None) for y in outputs])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def assert_all_close(actual, expected, atol=1e-5):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=atol, strict=True)


@pytest.mark.parametrize(("kind", "optional", "attributes"), RECURRENT)
def test_recurrent_results(kind, optional, attributes):
    for hidden, sizes in [(5, [(1, 1), (7, 3)]), (70, [(20, 1), (3, 9)])]:
        feeds = [recurrent_inputs(kind, optional, attributes, *each, hidden) for each in sizes]
        model = recurrent_model(kind, attributes, feeds[0])
        predictor = minifw.load(model)
        for feed in feeds:
            assert_all_close(predictor.run(feed), run_onnx(model, feed))


def gradients_of(nets, feed, names, compiled=True):
    """The loss, which weighs every element of every output differently, and its gradients."""
    net = core.Net(nets[1])
    (ws := Workspace()).run(nets[0])
    for name, x in feed.items():
        ws.feed(name, x)
    ws.run(net)
    seeds = {y: f"{y}_seed" for y in nets[1].external_output}
    loss = 0
    for y, seed in seeds.items():
        value = ws.fetch(y)
        ws.feed(seed, weights := np.cos(np.arange(value.size, dtype=value.dtype)).reshape(value.shape))
        loss += (weights * value).sum(dtype="f8")
    if not names:
        return loss, []
    found = net.AddGradientOperators(seeds)
    ws.create_net(net).run() if compiled else ws.run(net)
    return loss, [ws.fetch(found[name]) for name in names]


def slope_along(nets, feed, name, direction, step):
    ahead, behind = (gradients_of(nets, feed | {name: feed[name] + s * direction}, [])[0] for s in (step, -step))
    return (ahead - behind) / (2 * step)


@pytest.mark.parametrize(("kind", "optional", "attributes"), RECURRENT)
def test_recurrent_gradients(kind, optional, attributes):
    feed = recurrent_inputs(kind, optional, attributes, 4, 3)
    nets = from_onnx(recurrent_model(kind, attributes, feed))
    names = [name for name in feed if name != "lengths"]
    wide = {name: x.astype("f8") if name in names else x for name, x in feed.items()}
    _, exact = gradients_of(nets, wide, names, compiled=False)
    for name, gradient in zip(names, exact, strict=True):
        direction = np.random.default_rng(1).standard_normal(gradient.shape)
        assert (gradient * direction).sum() == pytest.approx(slope_along(nets, wide, name, direction, 1e-6), abs=1e-7)
    assert_all_close(gradients_of(nets, feed, names)[1], [x.astype("f") for x in exact])


def test_the_time_loop_is_one_native_stage():
    feed = recurrent_inputs("LSTM", "B", {}, 50, 2)
    ws, net = minifw.load(recurrent_model("LSTM", {}, feed)).bind(feed)
    with WorkspaceGuard(ws):
        stages = minifw.workspace.Explain(net.name)
    assert [stage.algorithm for stage in stages if stage.detail == "50 steps"] == ["DIRECT"]
    assert len(stages) < 10


def test_a_forward_rnn_with_the_two_activations_of_onnxs_default():
    feed = recurrent_inputs("RNN", "B", {}, 3, 2)
    model = recurrent_model("RNN", {"activations": ["Relu", "Tanh"]}, feed)
    assert_all_close(minifw.load(model).run(feed), run_onnx(model, feed))


def test_no_steps_and_wrong_lengths():
    feed = recurrent_inputs("GRU", "lengths h", {}, 3, 2)
    predictor = minifw.load(recurrent_model("GRU", {}, feed))
    y, last = predictor.run(feed | {"X": feed["X"][:0], "lengths": np.int32([0, 0])})
    assert y.shape == (0, 1, 2, 5)
    np.testing.assert_array_equal(last, feed["h"])
    with pytest.raises(OperatorError, match="lengths must be from 0 to 3; got 4"):
        predictor.run(feed | {"lengths": np.int32([1, 4])})


NUMBERS = {"zero": 0, "half": 0.5, "three": 3, "w": (4, 4), "yes": True}
CONTROL = {
    "a branch on data": """
        s = ReduceSum<keepdims=0>(x)  c = Greater(s, half)
        y = If<then_branch = a () => (float[] p) { m = MatMul(x, w)  p = Tanh(m) },
               else_branch = b () => (float[] q) { q = Concat<axis=0>(x, x) }>(c)""",
    "a branch on a size": """
        s = Shape(x)  n = Gather(s, zero)  c = Greater(n, three)
        y = If<then_branch = a () => (float[] p) { p = Identity(x) },
               else_branch = b () => (float[] q) { q = Mul(x, half) }>(c)""",
    "a counted loop": """
        s = Shape(x)  n = Gather(s, zero)
        last, rows = Loop<body = b (int64 i, bool c, float[] h) => (bool d, float[] g, float[] r) {
            d = Identity(c)  row = Gather(x, i)  m = MatMul(h, w)  a = Add(m, row)  g = Tanh(a)
            r = Mul(g, h) }>(n, , x)
        y = Add(rows, last)""",
    "a loop that grows until it stops": """
        y = Loop<body = b (int64 i, bool c, float[] h) => (bool d, float[] g) {
            t = Tanh(h)  g = Concat<axis=0>(h, t)  d = Less(i, three) }>("", yes, x)""",
    "values that pass each other": """
        a, y = Loop<body = b (int64 i, bool c, float[] p, float[] q) => (bool d, float[] p2, float[] q2) {
            d = Identity(c)  q2 = Sin(p)  p2 = Mul(q, q) }>(three, yes, x, x)""",
    "a scan from the end": """
        first = ReduceMean<axes=[0], keepdims=0>(x)
        last, rows = Scan<num_scan_inputs=2, scan_input_directions=[1,0], scan_output_axes=[1],
            scan_output_directions=[1],
            body = b (float[4] h, float[4] u, float[4] v) => (float[4] g, float[4] r) {
                m = MatMul(h, w)  p = Mul(u, v)  a = Add(m, p)  g = Tanh(a)  r = Sub(g, u) }>(first, x, x)
        t = Transpose(rows)  y = Mul(t, last)""",
}
SAMPLES = [abs(random(2, 4)), -abs(random(5, 4))]


@pytest.mark.parametrize("body", CONTROL.values(), ids=CONTROL)
def test_control_flow(body):
    model = model_of(body, "n,4", opset=16, **NUMBERS)
    predictor = minifw.load(model)
    nets = from_onnx(model)
    again = to_onnx(*nets, {"x": ("n", 4)})
    for x in SAMPLES:
        expected = run_onnx(model, {"x": x})
        assert_all_close(predictor.run(x), expected)
        assert_all_close(run_onnx(again, {"x": x}), expected)
        feed = {"x": x, "w": random(4, 4) / 2}
        names = ["x", "w"] if "w)" in body else ["x"]
        for name, gradient in zip(names, gradients_of(nets, feed, names)[1], strict=True):
            direction = np.random.default_rng(1).standard_normal(gradient.shape, "f")
            slope = slope_along(nets, feed, name, direction, 1e-3)
            assert (gradient * direction).sum() == pytest.approx(slope, rel=5e-3, abs=5e-3)


def test_a_loop_without_iterations():
    body = """last, y = Loop<body = b (int64 i, bool c, float[] h) => (bool d, float[] g, float[] r) {
        d = Identity(c)  g = Neg(h)  r = Neg(w) }>(zero, yes, x)"""
    assert minifw.load(model_of(body, "n,4", **NUMBERS)).run(SAMPLES[0])[0].shape == (0, 4, 4)


def test_an_error_within_names_its_operator():
    predictor = minifw.load(model_of(CONTROL["a branch on data"], "n,m", **NUMBERS))
    with pytest.raises(OperatorError, match=r"BatchMatMul.*inner sizes differ"):
        predictor.run(np.ones((2, 3), "f"))
