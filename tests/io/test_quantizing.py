"""`minifw.quantize`. Eight bits leave an error of about 1% in a layer, and a mistake leaves far more."""

import weakref
from collections import Counter
from functools import cache

import numpy as np
import pytest
from helpers.extras import needs_onnx
from helpers.float_models import WIDTH, Builder, convnet, images, perceptron, relative_error, rows

import minifw
from minifw.io.mobile_exporter import make_op
from minifw.io.quantizing.examples import MOST_HELD_OUT, Batch, holding_out
from minifw.io.quantizing.movement import movements
from minifw.io.quantizing.ranges import Histogram, best_code
from minifw.proto.caffe2_pb2 import NetDef
from minifw.workspace.explaining import explain
from minifw.workspace.model import Model

CLOSE = 0.04


def run(nets, x):
    return minifw.load(*nets[:2]).run(x)[0]


def by_rows(nets, x):
    predictor = minifw.load(*nets[:2])
    return np.concatenate([predictor.run(row[None])[0] for row in x])


def kinds(result):
    return Counter(op.type for op in result.predict_net.op)


def in_float(result):
    return {layer.name: layer.why_float for layer in result.report.layers if layer.why_float}


def layer_inputs(result, y):
    ws = Model(*result[:2]).load_weights()
    [op] = [op for op in result.predict_net.op if y in op.output]
    return [ws.fetch(name) for name in op.input[1:]]


@cache
def quantized_convnet(order):
    return minifw.quantize(*convnet(order), calibration=images(20, order), validation=images(6, order, seed=2))


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_a_convnet_stays_in_bytes_and_its_movement_is_reported(order):
    result = quantized_convnet(order)
    x = images(6, order, seed=2)
    y, wanted = by_rows(result, x), by_rows(convnet(order), x)
    [movement] = result.report.outputs
    assert movement.error == pytest.approx(relative_error(y, wanted), rel=1e-4) and movement.error < CLOSE
    assert movement.largest_difference == pytest.approx(abs(y - wanted).max())
    assert movement.top1_agreement == np.mean(y.argmax(axis=1) == wanted.argmax(axis=1))
    assert (result.report.calibrated_on, result.report.measured_on) == (20, 6)
    conversions = {"QuantizeLinear": 8, "DequantizeLinear": 4}
    others = {"MaxPool": 1, "Concat": 1, "Sum": 1, "AveragePool": 1, "Clip": 1}
    assert kinds(result) == {"QuantizedConv": 4, "QuantizedFC": 1, **conversions, **others}
    outputs = [op.output[0] for op in result.predict_net.op if op.type in ("MaxPool", "Concat")]
    assert [y.dtype for y in minifw.load(*result[:2], outputs=outputs).run(x[:1])] == [np.uint8] * 2
    assert result.init_net.ByteSize() < 0.35 * convnet(order)[0].ByteSize()


@needs_onnx
def test_onnxruntime_runs_the_export_in_int8_and_the_import_has_the_same_stages(tmp_path):
    import onnx

    from minifw.io.onnx import to_onnx

    onnxruntime = pytest.importorskip("onnxruntime")
    result = quantized_convnet("NCHW")
    x = images(1, seed=2)
    exported = to_onnx(*result[:2], {"x": x.shape}).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(exported, options)
    nodes = Counter(node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node)
    assert (nodes["QLinearConv"], nodes["QGemm"]) == (4, 1)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or its sums can saturate
    [y] = onnxruntime.InferenceSession(exported, options).run(None, {"x": x})
    assert relative_error(y, run(convnet(), x)) < CLOSE

    def stages(*model):
        ws, net = minifw.load(*model).bind(x)
        return [(stage.algorithm, stage.memory) for stage in explain(ws, net.name)]

    assert stages(exported) == stages(*result[:2])
    with pytest.raises(ValueError, match=r"is quantised already: it has .*'QuantizedConv'"):
        minifw.quantize(exported, calibration=x)


def with_an_outlier():
    """One input of the second layer is a thousand times the others, and has no effect."""
    b = perceptron()
    b.weights["w1"][0] = 1000
    b.weights["w2"][:, 0] = 0
    return b.nets()


def test_the_costliest_layer_is_found_and_can_stay_in_float():
    data = {"calibration": rows(40), "validation": rows(10, seed=2)}
    plain = minifw.quantize(*with_an_outlier(), **data)
    worst, *others = plain.report.layers
    assert worst.name == "second" and worst.cost > 10 * max(layer.cost for layer in others)
    assert worst.cost == pytest.approx(plain.report.outputs[0].error, rel=0.05)
    named = minifw.quantize(*with_an_outlier(), **data, keep_float="second")
    bounded = minifw.quantize(*with_an_outlier(), **data, max_error=CLOSE)
    assert (in_float(named), in_float(bounded)) == ({"second": "as asked"}, {"second": "it costs too much"})
    assert named.predict_net == bounded.predict_net and "also chose" in bounded.report.measured_data
    assert relative_error(by_rows(named, rows(5, seed=3)), by_rows(with_an_outlier(), rows(5, seed=3))) < CLOSE
    with pytest.raises(ValueError, match="no int8 model has an error of at most 1e-05; the least was"):
        minifw.quantize(*with_an_outlier(), **data, max_error=1e-5)
    with pytest.raises(ValueError, match=r"no layer 'secnod' \(did you mean 'second'"):
        minifw.quantize(*with_an_outlier(), **data, keep_float=["secnod"])


def test_the_movement_is_measured_on_examples_that_did_not_set_the_ranges():
    x = rows(10)
    x[[4, 9]] *= 10
    report = minifw.quantize(*perceptron().nets(), calibration=x).report
    assert (report.calibrated_on, report.measured_on, report.measured_data) == (8, 2, "held out from calibration")
    assert report.outputs[0].error > 0.5
    report = minifw.quantize(*perceptron().nets(), calibration=x[:4].astype(float)).report
    assert report.measured_on == 4 and "calibration data itself" in report.measured_data


def test_many_examples_are_each_used_once_and_few_are_held():
    held = []
    numbers = [x.inputs["x"] for x in holding_out((Batch("", {"x": np.array(i)}) for i in range(5000)), held)]
    kept = [x.inputs["x"] for x in held]
    assert sorted(numbers + kept) == list(range(5000))
    assert MOST_HELD_OUT // 2 <= len(kept) <= MOST_HELD_OUT and len({*np.diff(kept)}) == 1 and kept[-1] > 4900
    alive = []

    def batches():
        for seed in range(10):
            assert sum(batch() is not None for batch in alive) <= 2
            alive.append(weakref.ref(x := rows(5, seed)))
            yield x

    assert minifw.quantize(*perceptron().nets(), calibration=batches()).report.calibrated_on == 40


def test_dead_filters_and_huge_biases():
    b = perceptron(["y"])
    w, bias = b.weights.values()
    w[:2] = 0
    w[2:4] *= 1e-12
    w[4] *= 1e-40
    bias[:6] = [0, 3, 0, -3, 0, 1e9]
    result = minifw.quantize(*b.nets(), calibration=rows(40))
    x = rows(4)
    y, wanted = by_rows(result, x), x.astype(float) @ w.T + bias
    np.testing.assert_allclose(y[:, [0, 1, 3, 4, 5]], wanted[:, [0, 1, 3, 4, 5]], rtol=1e-6, atol=1e-15)
    assert relative_error(y[:, 2], wanted[:, 2]) < CLOSE
    *_, integers = layer_inputs(result, "y")
    assert abs(integers.astype(float)).max() + WIDTH * 255 * 127 < 2**31


def test_the_bias_takes_back_the_mean_error_of_the_weights():
    b = perceptron(["y"])
    w = b.weights["w0"]
    w[:] = 0.4 / 127  # which rounds to 0
    w[:, 0] = 1
    x = np.random.default_rng(0).uniform(0.9, 1, (20, WIDTH)).astype("f")
    y = by_rows(minifw.quantize(*b.nets(), calibration=x), x)
    np.testing.assert_allclose(y, x @ w.T + b.weights["w1"], atol=0.02)


def test_the_rounding_errors_of_a_kernels_taps_cancel():
    _, _, integers, scales, _ = layer_inputs(quantized_convnet("NCHW"), "depthwise_1")
    ws = Model(*convnet()).load_weights()
    [w] = [ws.fetch(op.input[1]) for op in convnet()[1].op if op.type == "Conv" and op.output[0] == "depthwise"]
    errors = integers - w / scales.reshape(-1, 1, 1, 1)
    assert abs(errors).max() < 1 and abs(errors.sum(axis=(2, 3))).max() < 0.501


@pytest.mark.parametrize("is_rectified", [False, True])
def test_a_range_has_nearly_the_least_squared_error(is_rectified):
    x = np.random.default_rng(0).laplace(size=200_000).astype("f") * 1e-7
    x = np.maximum(x, 0) if is_rectified else x
    histogram = Histogram()
    for part in np.split(x, 4):
        histogram.add(part)

    def error(scale, zero):
        return np.square((np.clip(np.rint(x / scale) + zero, 0, 255) - zero) * scale - x, dtype=float).sum()

    spans = np.linspace(0.5, 1, 26)
    errors = [error(np.ptp(x) * span / 255, round(-255 * x.min() / np.ptp(x))) for span in spans]
    assert error(*best_code([histogram])) < min(1.02 * min(errors), 0.95 * errors[-1])


def test_integer_inputs_shared_and_computed_weights_and_an_exact_residual():
    b = Builder()
    matrix = b.filters(WIDTH, WIDTH)
    b.op("Mul", [b.op("Gather", [b.weight(rows(50)), "ids"], "words"), "mask"], "h")
    b.op("BatchMatMul", ["h", matrix], "first", broadcast=1)
    b.op("FC", ["first", b.op("Transpose", [matrix], "transposed"), b.vector(WIDTH)], "second", axis=2)
    b.op("FCTransposed", ["second", matrix, b.vector(WIDTH)], "third", axis=2)
    b.op("Sub", [b.op("Add", ["third", "h"], "y"), "third"], "rest")
    nets = b.nets(["ids", "mask"], ["y", "rest"])
    data = [{"ids": b.rng.integers(50, size=(2, n)), "mask": np.ones((2, n, 1), "f")} for n in (4, 4, 4, 6)]
    result = minifw.quantize(*nets, calibration=data)
    layers = [op for op in result.predict_net.op if op.type == "QuantizedFC"]
    assert len(layers) == 3 and len({op.input[3] for op in layers}) == 1
    predictor = minifw.load(*result[:2])
    y, rest = predictor.run(data[0])
    assert relative_error(y, run(nets, data[0])) < CLOSE
    np.testing.assert_allclose(rest, rows(50)[data[0]["ids"]], atol=1e-5)
    assert predictor.input_info[0] == ("ids", (None, None), np.int64)


def test_a_sequence_is_not_cut_into_examples_and_an_output_may_overwrite_the_input():
    b = perceptron(["h"])
    b.op("Add", ["h", b.op("ReduceMean", ["x"], "mean", axes=[0])], "x")
    nets = b.nets(outputs=["x"])
    result = minifw.quantize(*nets, calibration=[rows(8), rows(8, seed=2)])
    assert result.report.calibrated_on == 2 and minifw.load(*result[:2]).outputs == ("x",)
    assert relative_error(run(result, rows(8)), run(nets, rows(8))) < CLOSE


def test_a_pool_may_be_padded_with_minus_infinity_and_bytes_are_split_and_resized():
    b = Builder()
    b.op("PadImage", ["x"], "padded", pad=1, value=-np.inf)
    b.op("MaxPool", ["padded"], "pool", kernel=3, stride=2)
    b.op("Swish", [b.conv("pool", "wide", 3, 32)], "wide")
    b.op("Split", ["wide"], "left", "right", axis=1)
    b.op("Concat", ["left", b.conv("right", "mixed", 16, 16)], "both", "sizes")
    b.op("Resize", ["both", b.weight([1, 1, 2, 2])], "large", mode="nearest", given=["scales"])
    b.conv("large", "y", 32, 16)
    result = minifw.quantize(*b.nets(), calibration=images(10))
    assert kinds(result)["QuantizedConv"] == 3 and kinds(result)["DequantizeLinear"] == 1  # for Swish
    assert relative_error(run(result, images(1)), run(b.nets(), images(1))) < CLOSE


def test_layers_that_stay_in_float():
    b = Builder()
    b.conv("x", "grey", 1, 16, kernel=5)
    b.conv("grey", "heavy", 16, 16)
    b.conv("heavy", "up", 16, 16, kind="ConvTranspose")
    b.conv("up", "lonely", 1, 48, group=16)
    b.fc("lonely", "wide", 48 * 8 * 8, WIDTH)
    b.fc(b.op("Scale", ["wide"], "nothing", scale=0.0), "dead", WIDTH, WIDTH)
    inner = NetDef(op=[make_op("FC", ["a", "w", "b"], ["c"])], external_input="awb", external_output="c")
    operands = [b.op("Add", ["wide", "dead"], "sum"), b.filters(8, WIDTH), b.vector(8)]
    b.op("Branch", ["flag", *operands], "chosen", then_net=inner, else_net=inner)
    b.fc("chosen", "y", 8, 4)
    nets = b.nets(["x", "flag"])
    data = [{"x": x[None, :1, :8, :8], "flag": np.array(True)} for x in images(4)]
    result = minifw.quantize(*nets, calibration=data)
    words = {"grey": "few channels", "up": "no int8 form", "lonely": "too light", "dead": "always 0"}
    words |= {"chosen": "within Branch", "y": "too small"}
    reasons = in_float(result)
    assert {name: words[name] for name in reasons if words[name] in reasons[name]} == words, reasons
    assert (kinds(result)["QuantizedConv"], kinds(result)["QuantizedFC"]) == (1, 1)
    assert relative_error(run(result, data[0]), run(nets, data[0])) < CLOSE


def test_a_depthwise_layer_does_not_round_a_stream_that_fcs_add_to():
    b = Builder("NHWC")
    b.conv("x", "stem", 3, WIDTH, kernel=5)
    b.op("Add", ["stem", b.fc("stem", "mixed", WIDTH, WIDTH, axis=3)], "stream")
    b.op("Add", ["stream", b.conv("stream", "depthwise", 1, WIDTH, group=WIDTH)], "y")
    assert list(in_float(minifw.quantize(*b.nets(), calibration=images(1, "NHWC")))) == ["depthwise"]


def test_an_init_net_that_draws_its_weights_runs_once():
    init_net = NetDef(
        op=[make_op("GaussianFill", [], [name], shape=[WIDTH] * rank) for name, rank in [("w", 2), ("b", 1)]]
    )
    net = NetDef(op=[make_op("FC", ["x", "w", "b"], ["y"])])
    assert minifw.quantize(init_net, net, calibration=rows(40)).report.outputs[0].error < CLOSE


def test_nothing_to_quantise():
    b = Builder()
    b.op("Relu", ["x"], "y")
    with pytest.raises(ValueError, match=r"nothing to quantise \(no Conv, FC or MatMul"):
        minifw.quantize(*b.nets(), calibration=rows(1))
    b = perceptron(["y"])
    b.weights = {name: w.astype("f2") for name, w in b.weights.items()}
    with pytest.raises(ValueError, match=r"1 layer\(s\): its weights are float16"):
        minifw.quantize(*b.nets(), calibration=rows(1))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "there are no calibration data"),
        (rows(0), r"the calibration data is empty: 'x' has the shape \(0, 128\)"),
        ([rows(1), rows(1) * np.nan], "input 'x' holds nan in calibration batch 1"),
        (rows(1) + np.inf, "input 'x' holds inf"),
        (rows(1) - np.inf, "blob '.*' holds (nan|-?inf) when the model runs on the calibration data"),
        ([rows(1), rows(1)[:, :5]], r"(?s)cannot run on calibration batch 1: .*\(1, 5\)"),
        ({"z": rows(1)}, "the model's inputs are 'x', but the calibration data has 'z'"),
        (["x.npy"], "must hold arrays; got the path 'x.npy'"),
        (None, "must be an array, a dict of arrays or an iterable"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        minifw.quantize(*perceptron().nets(), calibration=data)


def test_movement_of_outputs_that_are_not_plain():
    boxes = np.array([[3.0], [4.0]])
    outputs = [boxes[:1], np.array([1, 2, 3, 4]), np.array([np.nan, -np.inf, 1]), np.array([np.nan]), np.zeros(2)]
    expected = [boxes, np.array([1, 2, 3, 0]), np.array([np.nan, -np.inf, 2]), np.ones(1), np.zeros(2)]
    found = movements("abcde", [(outputs, expected)])
    assert [y.error for y in found] == pytest.approx([0.8, 0.25, 0.5, np.inf, 0])
    assert [y.reshaped for y in found] == [1, 0, 0, 0, 0]
