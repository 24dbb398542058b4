"""NaN, infinity and huge logits, on the definitions and on compiled kernels."""

import numpy as np
import pytest
from helpers.recordings import WAYS, assert_matches, run

from minifw.core import CreateOperator
from minifw.ops.math.unary import Unary
from minifw.ops.schema import REGISTRY

nan, inf = np.nan, np.inf
SPECIAL = np.float32([nan, inf, -inf, 0, -0.0, 1, -1, 0.5, -2.5, 1e4, -1e4, 3e38, -3e38, 1e-38, 88.8, -104, 20])
BINARY = ["Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean", "EQ", "NE", "LT", "GE", "Pow", "Mod"]
UNARY = [kind for kind, op in REGISTRY.items() if issubclass(op, Unary) and "f" in op.kinds and "Int8" not in kind]
every_way = pytest.mark.parametrize("way", WAYS)


def results(kind, inputs, way, outputs=1, **arguments):
    names = {f"x{i}": x for i, x in enumerate(inputs)}
    op = CreateOperator(kind, list(names), [f"y{i}" for i in range(outputs)], **arguments)
    ws = run([op], names, way)
    return [ws.fetch(name) for name in op.output]


def check(kind, inputs, expected, way, **arguments):
    for got, wanted in zip(results(kind, inputs, way, len(expected), **arguments), expected, strict=True):
        assert_matches(got, np.asarray(wanted, got.dtype), kind, 1e-6)


@pytest.mark.parametrize("kind", [*BINARY, *UNARY])
def test_elementwise_kernels_agree_with_definitions(kind):
    count = 2 if kind in BINARY else len(REGISTRY[kind].traits.inputs.split())
    inputs = [x.ravel() for x in np.meshgrid(*[SPECIAL] * count)]
    np.testing.assert_allclose(*(results(kind, inputs, way) for way in WAYS), rtol=2e-5, atol=1e-6)


@every_way
def test_relu_and_clip_keep_nan(way):
    x = np.float32([nan, inf, -inf, -3, 3] * 7)
    check("Relu", [x], [[nan, inf, 0, 0, 3] * 7], way)
    check("Clip", [x], [[nan, 2, -1, -1, 2] * 7], way, min=-1.0, max=2.0)


@every_way
@pytest.mark.parametrize("channels", [1, 17, 33])
def test_max_pool_keeps_nan_and_routes_to_it(way, channels):
    def image(*line):
        return np.tile(np.float32(line), (1, channels, 1, 1))

    x, y = image(1, nan, inf, 2, -inf, -inf, -inf), image(nan, nan, nan, inf, 2, -inf, -inf)
    check("MaxPool", [x], [y], way, kernel=3, pad=1)
    dy, dx = image(1, 2, 4, 8, 16, 32, 64), image(0, 7, 8, 16, 32, 64, 0)
    check("MaxPoolGradient", [x, y, dy], [dx], way, kernel=3, pad=1)


@pytest.mark.parametrize(("engine", "group"), [("NUMPY", 1), ("DIRECT", 1), ("DIRECT", 2), ("DEPTHWISE", 2)])
def test_a_convolution_spreads_a_pixel_no_further_than_its_windows(engine, group):
    x, expected = np.zeros((2, 1, 2, 9, 9), "f4")
    x[..., 0, 0], x[..., 4, 4], x[..., 8, 8] = nan, inf, -inf
    expected[..., :2, :2], expected[..., 3:6, 3:6] = nan, inf
    w = np.ones((2, 2 // group, 3, 3), "f4")
    conv = CreateOperator("Conv", ["x", "w"], "c", kernel=3, pad=1, group=group, engine=engine)
    ws = run([conv, CreateOperator("Relu", "c", "c")], {"x": x, "w": w}, "created")
    np.testing.assert_array_equal(ws.fetch("c"), expected)


@every_way
def test_softmax_at_huge_logits(way):
    x, labels = np.float32([[1e4, -1e4, 0], [-1e4, -1e4, -1e4], [1e4, 1e4, -1e4]]), np.int32([1, 0, 0])
    p, third, half = np.float32([[1, 0, 0], [1 / 3] * 3, [0.5, 0.5, 0]]), np.log(3), np.log(2)
    target, loss = np.eye(3, dtype="f4")[labels], (2e4 + third + half) / 3
    check("Softmax", [x], [p], way)
    check("LogSoftmax", [x], [[[0, -2e4, -1e4], [-third] * 3, [-half, -half, -2e4 - half]]], way)
    check("SoftmaxWithLoss", [x, labels], [p, loss], way)
    check("SoftmaxWithLoss", [x, target], [p, loss], way, label_prob=1)
    check("SoftmaxWithLossGradient", [x, labels, p, np.float32(3)], [p - target], way)
    check("LabelCrossEntropy", [p, labels], [[20 * np.log(10), third, half]], way)


@every_way
def test_logistic_loss_at_huge_logits(way):
    x, t = np.float32([[1e4], [1e4], [-1e4], [-1e4]]), np.float32([[1], [0], [1], [0]])
    for flags, loss, slope in [
        ({}, [0, 1e4, 1e4, 0], [0, 1, -1, 0]),
        ({"log_D_trick": 1}, [0, 0, 1e4, -1e4], [0, 0, -1, 1]),
        ({"unjoined_lr_loss": 1}, [-1e4, 1e4, 1e4, 0], [-1, 1, -1, 0]),
    ]:
        check("SigmoidCrossEntropyWithLogits", [x, t], [loss], way, **flags)
        check("SigmoidCrossEntropyWithLogitsGradient", [np.ones(4, "f4"), x, t], [np.c_[slope]], way, **flags)


@every_way
def test_fractional_powers_of_infinity(way):
    check("Pow", [np.float32([-inf, inf, nan, -1, 0])], [[inf, inf, nan, nan, 0]], way, exponent=1.5)
    check("Pow", [np.float32([-inf, inf, nan, -1, 0])], [[0, 0, nan, nan, inf]], way, exponent=-1.5)


@every_way
def test_the_largest_weighted_pixel_of_a_region_is_nan_where_an_infinity_has_the_weight_zero(way):
    inputs = [np.float32([[[[1, -inf], [2, 3]]]]), np.float32([[0, 0, 0.5, 1, 1.5]])]
    check("RoIAlign", inputs, [np.float32([[[[nan]]]])], way, mode="max", aligned=1, sampling_ratio=1)


@every_way
def test_float64_is_rounded_to_float16_only_once(way):
    x = np.array([1 + 2**-11 + 2**-40, -1 - 3 * 2**-11 + 2**-40, 1 + 2**-11, 1e300, -inf, nan, 1e-300])
    [y] = results("Cast", [x], way, to="float16")
    np.testing.assert_array_equal(y, np.float16([1 + 2**-10, -1 - 2**-10, 1, inf, -inf, nan, 0]), strict=True)
