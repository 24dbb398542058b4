"""One import is right at every size that the model allows, and refuses the others."""

import numpy as np
import pytest

onnx, onnxruntime = map(pytest.importorskip, ["onnx", "onnxruntime"])

from test_onnx_export import random, run_onnx  # noqa: E402
from test_onnx_import import POSITIONS, SHUFFLE, check, model_of  # noqa: E402

import minifw  # noqa: E402
from minifw import core  # noqa: E402
from minifw.io.onnx import from_onnx, to_onnx  # noqa: E402
from minifw.ops import OperatorError  # noqa: E402
from minifw.runtime.cutting import cut_into_segments  # noqa: E402
from minifw.workspace import Workspace  # noqa: E402

END = 2**63 - 1
IMAGES = [(1, 4, 1, 2), (2, 4, 5, 9), (1, 4, 10, 10), (40, 4, 8, 3), (1, 4, 3, 600)]
SIZED = {
    "the first few": ("y = Slice(x, a, b, c)", {"a": [0, 0], "b": [32, 512], "c": [0, -1]}),
    "steps": ("y = Slice(x, a, b, c, d)", {"a": [-1, 1, 0], "b": [-END, END, END], "c": [2, 3, 1], "d": [-2, 3, 2]}),
    "a shuffle": (SHUFFLE, POSITIONS),
    "pads from sizes": (
        "s = Shape(x)  odd = Mod(s, moduli)  pads = Concat<axis=0>(none, odd)  y = Pad(x, pads)",
        {"moduli": [1, 1, 2, 4], "none": [0] * 4},
    ),
    "SAME after a stride": (
        'c = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w)  y = Conv<strides=[2,2], auto_pad="SAME_LOWER">(c, w)',
        {"w": (4, 4, 3, 3)},
    ),
    "back to the size": (
        'p = Conv<strides=[2,2]>(x, w)  s = Shape(x)  y = Resize<mode="linear">(p, , , s)',
        {"w": (4, 4, 1, 1)},
    ),
    "positions": (
        "s = Shape(x)  n = Gather(s, last)  r = Range(zero, n, one)  f = Cast<to=1>(r)  y = Add(x, f)",
        {"last": -1, "zero": 0, "one": 1},
    ),
    "a spectrogram": (
        "f = Flatten(x)  u = Unsqueeze(f, last)  y = STFT(u, step, window)",
        {"last": [-1], "step": 3, "window": (8,)},
    ),
    "a size as a number": ("n = Size(x)  f = Cast<to=1>(n)  r = Sqrt(f)  y = Div(x, r)", {}),
    "broadcasting": (
        "s = Shape(x)  e = Expand(w, s)  t = Tile(e, s2)  y = Concat<axis=1>(t, x)",
        {"w": (4, 1, 1), "s2": [1, 2, 1, 1]},
    ),
}


@pytest.mark.parametrize(("body", "weights"), SIZED.values(), ids=SIZED)
def test_at_every_size(body, weights):
    model = model_of(body, "n,4,h,w", opset=17, **weights)
    check(model, *IMAGES)
    nets = from_onnx(model)
    assert len(cut_into_segments(nets[1])) == 1
    again = to_onnx(*nets, {"x": ("n", 4, "h", "w")})
    for x in (random(*shape) for shape in IMAGES):
        np.testing.assert_allclose(run_onnx(again, {"x": x}), run_onnx(model, {"x": x}), atol=1e-5)


def test_arithmetic_on_shapes_is_no_stage():
    init_net, net = from_onnx(model_of(SHUFFLE, "n,4,h,w", **POSITIONS))
    (ws := Workspace()).run(init_net)
    ws.feed("x", random(2, 4, 5, 6))
    ws.create_net(net).run()
    with minifw.workspace.WorkspaceGuard(ws):
        assert [stage.operators for stage in minifw.workspace.Explain(net)] == [("Reshape",)]
    assert ws.fetch("grid").tolist() == [2, 2, 2, 5, 6]


def test_a_setting_from_data():
    body = "m = ReduceMax<keepdims=0>(x)  n = Cast<to=7>(m)  r = Range(zero, n, one)  y = Cast<to=1>(r)"
    predictor = minifw.load(model_of(body, "n", zero=0, one=1))
    for count in (3, 0, 7, 3):
        np.testing.assert_array_equal(predictor.run(np.float32([-1, count]))[0], np.arange(count))


def test_a_fixed_size_is_enforced_and_can_be_freed():
    model = model_of('y = DepthToSpace<blocksize=2, mode="CRD">(x)', "1,4,3,5")
    x = random(1, 4, 5, 3)
    message = r"'x' in the shape \(None, 4, 3, 5\); got \(1, 4, 5, 3\).*input_shapes=\{'x': \(None, 4, None, None\)\}"
    with pytest.raises(OperatorError, match=message):
        minifw.load(model).run(x)
    with pytest.raises(OperatorError, match=r"got \(4, 3, 5\)\n"):
        minifw.load(model).run(x.reshape(4, 3, 5))
    [y] = minifw.load(model, input_shapes={"x": (None, 4, None, "w")}).run(x)
    np.testing.assert_array_equal(y, x.reshape(2, 2, 5, 3).transpose(2, 0, 3, 1).reshape(1, 1, 10, 6))
    for wrong in [(1, 4, 3), (1, 4, 3, -5), (1, 4, 3, 5.0)]:
        with pytest.raises(ValueError, match="'x'"):
            from_onnx(model, {"x": wrong})


def test_a_model_that_states_no_shape():
    model = model_of("a = Softmax(x)  b = Unsqueeze(a, last)  y = MatMul(b, w)", "", last=[-1], w=(1, 3))
    check(model, (4,), (2, 3, 5))


APART = {
    "a classifier": (
        "c = Conv(x, k)  p = GlobalAveragePool(c)  f = Reshape(p, s)  y = Gemm(f, w)",
        {"k": (3, 4, 1, 1), "s": [1, -1], "w": (3, 2)},
    ),
    "a view by its own size": (
        "s = Shape(x)  n = Gather(s, zero)  u = Unsqueeze(n, front)  t = Concat<axis=0>(u, rest)  y = Reshape(x, t)",
        {"zero": 0, "front": [0], "rest": [-1]},
    ),
    "attention": (
        "t = Transpose<perm=[1,0,2,3]>(x)  q = Gather(t, zero)  k = Transpose<perm=[0,2,1]>(q)"
        "  a = MatMul(q, k)  y = Softmax(a)",
        {"zero": 0},
    ),
    "a view that allows zeros": ("y = Reshape<allowzero=1>(x, s)", {"s": [1, 24, 6]}),
    "parts": ("a, b = Split<axis=1>(x)  m = ReduceMean<axes=[2]>(a)  p = Mul(b, m)  y = Concat<axis=1>(p, a)", {}),
}
MIXED = {
    "a sum of all": ("s = ReduceSum(x)  y = Add(x, s)", {}),
    "a softmax over the examples": ("y = Softmax<axis=0>(x)", {}),
    "an old softmax": ("t = Transpose<perm=[1,0,2,3]>(x)  y = LayerNormalization<axis=1>(t, g)", {"g": (6,)}),
    "the batch size as a number": ("s = Shape<end=1>(x)  f = Cast<to=1>(s)  y = Mul(x, f)", {}),
    "a reshape across examples": ("t = Transpose<perm=[1,0,2,3]>(x)  y = Reshape(t, s)", {"s": [1, -1]}),
    "the first example": ("y = Slice(x, zero, one, zero)", {"zero": [0], "one": [1]}),
    "one after another": ("y = Concat<axis=0>(x, x)", {}),
    "each with each": ("f = Flatten(x)  t = Transpose(f)  y = MatMul(f, t)", {}),
    "a constant for each": ("y = Add(x, w)", {"w": (3, 1, 1, 1)}),
    "a row of the examples": (
        "m = ReduceMax<axes=[1,2,3], keepdims=0>(x)  f = Flatten<axis=0>(m)  y = Softmax(f)",
        {},
    ),
    "a shifted resize": (
        'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="ceil">(x, , s)',
        {"s": np.ones(4, "f")},
    ),
    "the batch size in a matrix": (
        "t = Transpose<perm=[1,0,2,3]>(x)  s = Shape(t)  u = Unsqueeze(s, one)  g = Gather<axis=1>(u, zero)"
        "  f = Cast<to=1>(g)  m = ReduceSum(f)  y = Mul(x, m)",
        {"zero": 0, "one": [1]},
    ),
    "the batch size as a boolean": (
        "s = Shape<end=1>(x)  b = Cast<to=9>(s)  n = Cast<to=7>(b)  t = Concat<axis=0>(n, rest)  y = Reshape(x, t)",
        {"rest": [-1]},
    ),
    "an output without the batch": ("y = ReduceMax<axes=[0]>(x)", {}),
}


@pytest.mark.parametrize(("body", "weights"), APART.values(), ids=APART)
def test_another_batch_size_where_examples_stay_apart(body, weights):
    model = model_of(body, "1,4,6,6", opset=17, **weights)
    x = random(3, 4, 6, 6)
    expected = np.concatenate([run_onnx(model, {"x": one[None]})[0] for one in x])
    np.testing.assert_allclose(minifw.load(model).run(x)[0], expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(("body", "weights"), MIXED.values(), ids=MIXED)
def test_no_other_batch_size_where_they_mix(body, weights):
    model = model_of(body, "1,4,6,6", opset=17, **weights)
    check(model, (1, 4, 6, 6))
    with pytest.raises(OperatorError, match=r"\(1, 4, 6, 6\); got \(3, 4, 6, 6\)"):
        minifw.load(model).run(random(3, 4, 6, 6))


def test_batch_norm_in_training_mode_moves_its_own_statistics():
    weights = {"g": (4,), "b": (4,), "m": np.zeros(4, "f"), "v": np.ones(4, "f")}
    init_net, net = from_onnx(
        model_of("y, m2, v2 = BatchNormalization<training_mode=1>(x, g, b, m, v)", opset=15, **weights)
    )
    net = core.Net(net)
    gradients = net.AddGradientOperators([net.SumElements("y", "loss")])
    (ws := Workspace()).run(init_net)
    ws.feed("x", x := random(3, 4, 6, 6))
    ws.run(net)
    np.testing.assert_allclose(ws.fetch("m"), 0.1 * x.mean((0, 2, 3)), atol=1e-6)
    np.testing.assert_allclose(ws.fetch("v"), 0.9 + 0.1 * x.var((0, 2, 3)), atol=1e-6)
    np.testing.assert_allclose(ws.fetch(gradients["b"]), 3 * 36)


def test_an_empty_key_cache_is_joined_by_kernels():
    model = model_of("y = Concat<axis=1>(x, new)", "1,past,4", new=(1, 2, 4))
    check(model, (1, 0, 4), (1, 3, 4))
    ws, net = minifw.load(model).bind(random(1, 0, 4))
    with minifw.workspace.WorkspaceGuard(ws):
        assert "Concat" in [
            stage.operators[0] for stage in minifw.workspace.Explain(net.name) if stage.algorithm == "FUSED"
        ]
