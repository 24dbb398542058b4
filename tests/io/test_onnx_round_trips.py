"""What exporters write for whole models, imported and exported again."""

import numpy as np
import pytest

onnx, onnxruntime = map(pytest.importorskip, ["onnx", "onnxruntime"])

from test_onnx_export import random, run_onnx  # noqa: E402
from test_onnx_import import check, model_of  # noqa: E402

from minifw.io.onnx import from_onnx, to_onnx  # noqa: E402

SHAPES = [(1, 4, 3, 5), (2, 4, 6, 2)]
STATISTICS = {"g": (4,), "b": (4,), "mean": (4,), "var": np.float32([1, 2, 3, 4])}
MODELS = {
    "the rank of what a loop carries": (
        """h = Loop(count, , x) <body = step (int64 i, bool on, float[] a) => (bool again, float[] b) {
            again = Identity(on)  b = Concat<axis=2>(a, x)
        }>
        top = ReduceMax(h)  y = Sub(h, top)""",
        {"count": 2},
    ),
    "settings within a loop": (
        """y = Loop(count, , x) <body = step (int64 i, bool on, float[] a) => (bool again, float[] b) {
            again = Identity(on)  s = Shape(a)  most = ReduceMax<keepdims=0>(s)  side = Unsqueeze(most, first)
            kept = Slice(s, first, two)  sizes = Concat<axis=0>(kept, side, side)  b = Resize(a, , , sizes)
        }>""",
        {"count": 2, "first": [0], "two": [2]},
    ),
    "statistics of the batch": (
        """z, m, v = BatchNormalization<training_mode=1, momentum=0.25>(x, g, b, mean, var)
        both = Mul(m, v)  total = ReduceSum(both)  y = Add(z, total)""",
        STATISTICS,
    ),
}


@pytest.mark.parametrize(("body", "weights"), MODELS.values(), ids=MODELS)
def test_a_round_trip(body, weights):
    model = model_of(body, "n,4,h,w", opset=17, **weights)
    again = to_onnx(*from_onnx(model), {"x": ("n", 4, "h", "w")})
    for x in (random(*shape) for shape in SHAPES):
        np.testing.assert_allclose(run_onnx(again, {"x": x}), run_onnx(model, {"x": x}), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "cast",
    [
        "c = Constant<value=int64{3}>()  f = Cast<to=1>(c)",
        "c = Constant<value=float{2.7}>()  i = Cast<to=7>(c)  f = CastLike(i, x)",
        "c = Constant<value=float{-3.4e38}>()  half = Cast<to=10>(c)  f = Cast<to=1>(half)",
    ],
)
def test_a_constant_is_cast_on_import(cast):
    assert check(model_of(f"{cast}  y = Max(x, f)", opset=17)) == "Max"
