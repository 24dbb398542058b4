"""Caffe2's Int8 nets as QDQ models. ONNX rounds ties to even and once, so a byte may be a step from Caffe2's."""

import numpy as np
import pytest
from helpers import recordings

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnx")

from minifw.io.mobile_exporter import add_tensor, make_op  # noqa: E402
from minifw.io.onnx import from_onnx, to_onnx  # noqa: E402
from minifw.proto.caffe2_pb2 import NetDef  # noqa: E402
from minifw.workspace import Int8Tensor, Predictor  # noqa: E402

CASES = recordings.load_int8()


def run_onnx(model, inputs):
    """As written: without VNNI, the products of bytes that onnxruntime would put in may saturate."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def nets_of(case):
    """The first input comes as floats, and the others are weights."""
    [(first, x), *others] = case.inputs.items()
    init_net = NetDef()
    for name, weight in others:
        add_tensor(init_net, name, weight)
    if not isinstance(x, Int8Tensor):
        return init_net, NetDef(op=[case.op]), {first: x}
    quantize = make_op("Int8Quantize", ["real"], [first], Y_scale=x.scale, Y_zero_point=x.zero_point)
    return init_net, NetDef(op=[quantize, case.op]), {"real": x.real_values()}


@pytest.mark.parametrize("case", CASES, ids=[case.note for case in CASES])
def test_onnxruntime_gives_caffe2s_results(case):
    init_net, net, inputs = nets_of(case)
    [got] = run_onnx(to_onnx(init_net, net, {name: (None, *x.shape[1:]) for name, x in inputs.items()}), inputs)
    expected = case.outputs["Y"]
    if not isinstance(expected, Int8Tensor):
        return np.testing.assert_array_equal(got, expected, strict=True)
    assert (got.shape, got.dtype) == (expected.data.shape, np.uint8)
    rounds = any(word in case.op.type for word in ("Conv", "FC", "Add", "Sum", "Average", "RoI", "Softmax"))
    assert abs(got.astype(int) - expected.data).max() <= rounds


def test_a_layer_lies_between_its_quantisers_and_comes_back_as_bytes():
    case = next(case for case in CASES if case.op.type == "Int8Conv")
    init_net, net, inputs = nets_of(case)
    net.op.insert(0, make_op("Int8GivenTensorFill", [], ["unread"], shape=[1], values=b"a"))
    net.external_output.append("Y")
    model = to_onnx(init_net, net, {"real": inputs["real"].shape})
    writers = {y: node.op_type for node in model.graph.node for y in node.output}
    [conv] = (node for node in model.graph.node if node.op_type == "Conv")
    assert [writers[x] for x in conv.input] == ["DequantizeLinear"] * 3
    assert [node.op_type for node in model.graph.node if conv.output[0] in node.input] == ["QuantizeLinear"]
    init_net, net = from_onnx(model)
    assert "QuantizedConv" in [op.type for op in net.op]
    [y] = Predictor(init_net, net).run(inputs)
    assert abs(y.astype(int) - case.outputs["Y"].data).max() <= 1


def test_an_int8_input_is_refused():
    with pytest.raises(RuntimeError, match="cannot be exported: blob 'x' is not an Int8 blob"):
        to_onnx(NetDef(), NetDef(op=[make_op("Int8Relu", ["x"], ["y"])]), {"x": [3]}, {"x": "u1"})
