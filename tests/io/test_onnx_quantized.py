"""Quantised models give ONNX's results, and keep their tensors in bytes."""

import copy

import numpy as np
import pytest
from helpers.quantized_graphs import (
    CONTRIB,
    Coded,
    Graph,
    RandomNet,
    assert_same,
    in_onnxruntime,
    kinds_in,
    on_definitions,
    on_kernels,
    onnx,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import minifw
from minifw.io.onnx import ConversionError, from_onnx, to_onnx
from minifw.ops import OperatorError
from minifw.workspace import Predictor
from minifw.workspace.explaining import explain

seeds = st.integers(0, 2**32)
fewer = settings(max_examples=settings().max_examples // 4)


def by_reference(model, fed):
    return ReferenceEvaluator(model).run(None, fed)


def both_forms(net):
    return net.model(*net.outputs), net.model(*net.outputs, nodes=net.operators)


# Random nets


@given(seeds)
def test_random_nets_are_exact_in_both_forms_and_after_export(seed):
    net = RandomNet(seed)
    expected = in_onnxruntime(net.model(*net.outputs), net.fed)
    for model in both_forms(net):
        assert_same(on_definitions(model, net.fed), expected)
        exported = to_onnx(*from_onnx(model), {name: ("n", *x.shape[1:]) for name, x in net.fed.items()})
        assert_same(on_definitions(exported, net.fed), expected)
        if "MatMulInteger" not in kinds_in(model):  # onnxruntime's saturates on processors without VNNI
            assert_same(in_onnxruntime(exported, net.fed), expected)


@fewer
@given(seeds)
def test_random_nets_are_exact_on_kernels(seed):
    net = RandomNet(seed)
    expected = in_onnxruntime(net.model(*net.outputs), net.fed)
    assert_same(on_kernels(net.pick(*both_forms(net)), net.fed), expected)


def test_a_random_net_is_exact_on_a_gpu(cuda):
    net = RandomNet(1)
    model = net.model(*net.outputs)
    results = Predictor(*from_onnx(model), device=cuda).run(net.fed)
    assert_same(results, in_onnxruntime(model, net.fed))


@fewer
@given(seeds)
def test_a_fixed_batch_is_freed_and_may_be_empty(seed):
    net = RandomNet(seed, keeps_batch=True)
    [(name, x)] = net.fed.items()
    fed = {name: np.concatenate([x, -x, x])}
    expected = in_onnxruntime(net.model(*net.outputs), fed)
    for nodes in (net.nodes, net.operators):
        model = net.model(*net.outputs, nodes=nodes, fixed=True)
        assert_same(on_definitions(model, fed), expected)
        assert_same(on_kernels(model, {name: x[:0]}), [y[:0] for y in expected])


def test_a_batch_that_shares_its_scale_stays_fixed():
    g = Graph()
    name = g.input(np.ones((2, 3), "f4"))
    model = g.model(g.real(g.node("DynamicQuantizeLinear", name, outputs=3)), fixed=True)
    with pytest.raises((OperatorError, ValueError), match="input_shapes"):
        minifw.load(model).run({name: np.ones((4, 3), "f4")})


# Bytes


def conv(g, x, filters, channels, side=3, **attributes):
    w = g.real(g.coded_weight("i1", (filters, channels, side, side), (filters,))._replace(zero=""), axis=0)
    return g.node("Conv", g.real(x), w, pads=[side // 2] * 4, **attributes)


def test_a_qdq_net_requantises_in_epilogues_and_stores_no_floats():
    g = Graph()
    x = g.coded(g.node("Relu", conv(g, g.coded_input("u1", 1, 16, 12, 12), 16, 16)))
    x = g.coded(g.node("MaxPool", g.real(x), kernel_shape=[3, 3], pads=[1] * 4), like=x)
    depthwise = g.coded(conv(g, x, 16, 1, group=16))
    x = g.coded(g.node("Add", g.real(x), g.real(g.coded(conv(g, depthwise, 16, 16, side=1)))))
    y = g.coded(g.node("Concat", conv(g, x, 16, 16), conv(g, x, 16, 16, side=1), axis=1))
    assert "Conv" not in g.check(y.integers, run=on_kernels)

    ws, net = minifw.load(g.model(y.integers)).bind(g.fed)
    stages = explain(ws, net.name)
    for stage in stages:
        if {"Add", "Concat", "QuantizeLinear", "DequantizeLinear", "Relu"} & {*stage.operators}:
            assert stage.algorithm in ("DIRECT", "DEPTHWISE", "WINOGRAD"), stages
    written = [stage.memory for stage in stages if "QuantizeLinear" in stage.operators]
    assert len(written) == 5
    assert max(written) < 16 * 12 * 12 * np.float32().itemsize, stages


def with_settings(g, settings):
    return [g.weight(x, "f4" if np.asarray(x).dtype.kind == "f" else "i8") if x != "" else x for x in settings]


PADS = [0, 0, 1, 2, 0, 0, 2, -1]
SELECTIONS = [
    ("Reshape", [[0, -1]], {}),
    ("Unsqueeze", [[1]], {}),
    ("Squeeze", [[0]], {}),
    ("Transpose", [], {}),
    ("Slice", [[-1], [0], [3], [-2]], {}),
    ("Gather", [2], {"axis": 1}),
    ("Split", [[1, 3]], {"axis": 1, "outputs": 2}),
    ("Expand", [[2, 1, 1, 1]], {}),
    ("Tile", [[1, 2, 1, 1]], {}),
    ("DepthToSpace", [], {"blocksize": 2}),
    ("SpaceToDepth", [], {"blocksize": 2}),
    ("Resize", ["", [1.0, 1.0, 2.0, 1.5]], {}),
    ("Pad", [PADS], {}),
    ("Pad", [PADS, 0.0], {}),
    ("Pad", [PADS], {"mode": "reflect"}),
    ("GlobalMaxPool", [], {}),
    ("MaxPool", [], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "strides": [2, 2], "ceil_mode": 1}),
]


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize(("kind", "settings", "attributes"), SELECTIONS, ids=[row[0] for row in SELECTIONS])
def test_what_only_selects_runs_on_bytes(kind, settings, attributes, dtype):
    g = Graph()
    x = g.coded_input(dtype, 1, 4, 4, 6)
    reals = np.ravel(g.node(kind, g.real(x), *with_settings(g, settings), **attributes)).tolist()
    assert g.check(*reals)[-1] == "DequantizeLinear"
    assert not [kind for kind in g.check(*(g.coded(y, like=x).integers for y in reals)) if "uantize" in kind]


@pytest.mark.parametrize(
    ("kind", "settings", "attributes"),
    [
        ("Pad", [PADS, 0.3], {}),
        ("Resize", ["", [1.0, 1.0, 2.0, 2.0]], {"mode": "linear"}),
        (
            "Resize",
            [[0.0, 0.0, -1.0, 0.0, 1.0, 1.0, 1.0, 1.0], "", [1, 4, 7, 6]],
            {"coordinate_transformation_mode": "tf_crop_and_resize"},
        ),
    ],
)
def test_what_makes_new_numbers_stays_in_floats(kind, settings, attributes):
    g = Graph()
    g.check(g.node(kind, g.real(g.coded_input("u1", 1, 4, 4, 6)), *with_settings(g, settings), **attributes))


def test_a_pad_whose_value_is_fed_stays_in_floats():
    g = Graph()
    g.check(g.node("Pad", g.real(g.coded_input("u1", 1, 4, 4, 6)), g.weight(PADS), g.input(np.float32(0.3))))


@pytest.mark.parametrize("scale", [0.5, -0.5, 0, 1e37, np.inf, np.nan])
@pytest.mark.parametrize("is_fed", [False, True])
def test_no_scale_misleads_a_rewrite(scale, is_fed):
    """A negative one reverses the order, and the others make different integers the same number."""
    g = Graph()
    x = g.coded_input("i1", 1, 2, 4, 4)._replace(scale=(g.input if is_fed else g.weight)(np.float32(scale)))
    real = g.real(x)
    outputs = [g.node("Transpose", real), g.node("Pad", real, g.weight(PADS)), g.node("Concat", real, real, axis=1)]
    if np.isfinite(scale):
        outputs += g.node("MaxPool", real, outputs=2, kernel_shape=[2, 2])[: 1 if scale > 1 else 2]
    if np.isfinite(scale) and scale:
        outputs.append(g.coded(real, like=x).integers)
    g.check(*outputs)


def test_scales_for_each_channel_follow_their_axis():
    g = Graph()
    x = g.real(Coded(g.input(g.integers("u1", 2, 3, 3)), g.weight([0.5, 0.25, -2], "f4"), ""), axis=-2)
    moved = [g.node("Transpose", x, perm=[1, 2, 0]), g.node("Transpose", x), g.node("Flatten", x)]
    g.check(*moved, g.node("MaxPool", x, kernel_shape=[2]), g.node("Concat", x, x, axis=1))


@pytest.mark.parametrize("change", ["scale", "zero", "type", "no zero"])
def test_another_code_is_requantised(change):
    g = Graph()
    x = Coded(g.input(g.integers("i1", 40)), g.weight(0.5, "f4"), g.weight(0, "i1"))
    other = {
        "scale": x._replace(scale=g.weight(0.75, "f4")),
        "zero": x._replace(zero=g.weight(1, "i1")),
        "type": x._replace(zero=g.weight(0, "u1")),
        "no zero": x._replace(zero=""),
    }[change]
    y = g.coded(g.real(x), like=other)
    g.check(y.integers, g.node("Concat", g.real(x), g.real(y), axis=0))


def test_a_tensor_that_is_passed_on_has_every_name_that_the_model_gives_it():
    g = Graph()
    x = g.coded_input("u1", 2, 3)
    turned = g.node("Transpose", g.real(x))
    again = [g.coded(real, like=x).integers for real in (g.real(x), turned, turned)]
    g.check(*again, turned)
    assert [y.name for y in minifw.load(g.model(*again, turned)).output_info] == [*again, turned]


@pytest.mark.parametrize("condition", [True, False])
def test_a_subgraph_reads_the_bytes_outside_it(condition):
    g = Graph()
    x = g.coded_input("u1", 1, 8, 4, 4)
    pooled = g.node("MaxPool", g.real(x), kernel_shape=[1, 1])
    first = len(g.nodes)
    branches = {}
    for name in ("then_branch", "else_branch"):
        y = g.coded(pooled, like=x)
        if name == "then_branch":
            y = g.coded(conv(g, y, 8, 8), like=x)
            y = y._replace(integers=g.node(f"{CONTRIB}.QLinearAdd", *y, *x, *y[1:]))
        result = onnx.helper.make_tensor_value_info(y.integers, onnx.TensorProto.UINT8, None)
        branches[name] = onnx.helper.make_graph(g.nodes[first:], name, [], [result])
        del g.nodes[first:]
    chosen = g.node("If", g.input(condition), **branches)
    g.check(chosen, g.coded(pooled, like=x).integers)


# Products


@pytest.mark.parametrize("trans_a", [0, 1])
@pytest.mark.parametrize("trans_b", [0, 1])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gemm_with_scales_along_any_axis(trans_a, trans_b, axis):
    g = Graph()
    w = g.real(g.coded_weight("i1", (9, 9), (9,)), axis=axis)
    x = g.real(g.coded_input("u1", 9, 9))
    bias = g.weight(g.scales(9))
    plain = g.node("Gemm", x, w, bias, transA=trans_a, transB=trans_b)
    scaled = g.node("Gemm", x, w, bias, transA=trans_a, transB=trans_b, alpha=0.5, beta=-2.0)
    is_per_output = axis % 2 != trans_b
    assert g.check(plain, scaled).count("QuantizedFC") == 2 * is_per_output


@pytest.mark.parametrize("shape", [(9,), (2, 3, 9)])
def test_a_linear_layer_as_pytorch_exports_it_from_training(shape):
    g = Graph()
    numbers = g.weight(g.scales(8)), g.weight(np.zeros(8, "i1"))
    w = g.node("QuantizeLinear", g.weight(g.rng.standard_normal((8, 9), "f4")), *numbers, axis=0)
    columns = g.node("Transpose", g.real([w, *numbers], axis=0), perm=[1, 0])
    assert "QuantizedFC" in g.check(g.node("MatMul", g.real(g.coded_input("u1", *shape)), columns))


def test_a_bias_in_other_units_is_not_added_to_the_sums():
    g = Graph()
    x = g.coded_input("u1", 2, 9)
    w = g.coded_weight("i1", (9, 80))
    units = g.weights[x.scale] * g.weights[w.scale]
    integers = g.weight(g.integers("i2", 80), "i4")
    biases = [g.real([integers, g.weight(factor * units, "f4")]) for factor in (1, 2)]
    biases.append(g.real(g.coded_weight("i1", (80,))))
    g.check(*(g.node("Gemm", g.real(x), g.real(w), bias) for bias in biases))


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize(
    ("a_shape", "a_numbers", "b_shape", "b_numbers"),
    [
        ((3, 4), (3,), (4, 3), (3,)),
        ((2, 3, 4), (2, 3, 1), (2, 4, 5), (2, 1, 5)),
        ((2, 1, 3, 4), (2, 1, 3, 1), (4,), (1,)),
        ((3, 4), (3,), (4,), ()),
        ((4,), (1,), (2, 1, 4, 5), (2, 1, 1, 5)),
        ((4,), (1,), (4, 5), (5,)),
        ((4,), (1,), (4,), (1,)),
        ((2, 3, 700), (), (2, 700, 5), (1,)),
    ],
)
def test_qlinear_matmul_with_numbers_for_each_row_and_column(a_shape, a_numbers, b_shape, b_numbers, is_fed):
    g = Graph()
    arrays = []
    reals = []
    for dtype, shape, numbers in [("u1", a_shape, a_numbers), ("i1", b_shape, b_numbers)]:
        x, scale, zero = g.integers(dtype, *shape), g.scales(*numbers), g.integers(dtype, *numbers)
        arrays += [x, scale, zero]
        is_per_row = dtype == "u1" and len(shape) > len(numbers) == 1
        laid = (-1, 1) if is_per_row and len(shape) > 1 else numbers
        reals.append((x - zero.astype("f8").reshape(laid)) * scale.reshape(laid))
    product = reals[0] @ reals[1]
    scale = 2.0 ** np.ceil(np.log2(abs(product).max() / 127))
    y = g.node("QLinearMatMul", *map(g.input if is_fed else g.weight, arrays), g.weight(scale, "f4"), g.weight(0, "i1"))
    assert_same(on_definitions(g.model(y), g.fed), [np.rint(product / scale).astype("i1")])


def test_zero_points_that_onnxruntime_lacks_are_exported():
    g = Graph()
    x = g.coded_input("u1", 1, 3, 4, 4)
    w = g.coded_weight("u1", (3, 3, 2, 2), (3,))
    model = g.model(g.node("ConvInteger", x.integers, w.integers, x.zero, w.zero))
    exported = to_onnx(*from_onnx(model), {x.integers: (1, 3, 4, 4)})
    assert_same(by_reference(exported, g.fed), by_reference(model, g.fed))
    assert_same(on_definitions(model, g.fed), by_reference(model, g.fed))


def test_a_dynamically_quantised_layer():
    g = Graph()
    x, scale, zero = g.node("DynamicQuantizeLinear", g.input(g.rng.standard_normal((2, 5, 40), "f4")), outputs=3)
    w = g.coded_weight("u1", (40, 24), (24,))
    sums = g.node("Cast", g.node("MatMulInteger", x, w.integers, zero, w.zero), to=onnx.TensorProto.FLOAT)
    g.check(g.node("Mul", sums, g.node("Mul", scale, w.scale)), run=on_kernels)


# Rounding


@pytest.mark.parametrize("zero", [0, 1, 127, 128])
def test_ties_go_to_even_before_the_zero_point_is_added(zero):
    g = Graph()
    x = g.node("Neg", g.input(np.arange(-9, 9, dtype="f4") / 4))
    g.check(g.node("QuantizeLinear", x, g.weight(0.5, "f4"), g.weight(zero, "u1")))


def test_an_input_is_divided_by_its_scale():
    g = Graph()
    scale = np.float32(0.0123)
    x = g.input((np.arange(-128, 128, dtype="f4") + 0.5) * scale)
    g.check(g.node("QuantizeLinear", x, g.weight(scale), g.weight(3, "i1")), run=on_kernels)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
@pytest.mark.parametrize("floats", ["f2", "f4"])
def test_types_and_blocks(dtype, floats):
    g = Graph()
    x = g.input(4 * g.rng.standard_normal((3, 7)).astype(floats))
    scale = g.weight(g.scales(3, 2), floats)
    blocks = {"axis": -1, "block_size": 4}
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    zero = g.weight(g.integers(dtype, 3, 2))
    y = g.node("QuantizeLinear", x, scale, zero, **blocks)
    model = g.model(
        y, g.real([y, scale, zero], **blocks), g.node("QuantizeLinear", x, scale, output_dtype=code, **blocks)
    )
    assert_same(on_definitions(model, g.fed), by_reference(model, g.fed))


def test_a_float16_model_keeps_its_types():
    g = Graph()
    x = Coded(g.input(g.integers("u1", 2, 9) // 16), g.weight(0.5, "f2"), g.weight(3, "u1"))
    w = Coded(g.weight(g.integers("i1", 9, 9) // 16), g.weight(0.25, "f2"), "")
    y = g.node("MatMul", g.node("Transpose", g.real(x), perm=[0, 1]), g.real(w))
    g.check(y, g.coded(y, like=x).integers)


# onnxruntime's own operators


def assert_within_a_step(g, y, ours=None):
    """Of onnxruntime's kernels, which round in ways of their own. `ours` is another spelling of y."""
    [expected] = in_onnxruntime(g.model(y), g.fed)
    [result] = on_definitions(g.model(y, nodes=ours), g.fed)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert len(np.unique(expected)) > 4
    assert abs(result.astype(int) - expected).max() <= 1


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize("has_zero", [True, False])
@pytest.mark.parametrize(
    ("kind", "operands", "attributes"),
    [
        ("Add", 2, {}),
        ("Mul", 2, {}),
        ("LeakyRelu", 1, {"alpha": 0.3}),
        ("Sigmoid", 1, {}),
        ("AveragePool", 1, {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "count_include_pad": 1, "channels_last": 0}),
    ],
)
def test_zero_points_are_optional(kind, operands, attributes, has_zero, dtype):
    g = Graph(opset=11)
    zero = g.weight(21 * has_zero, dtype)
    inputs = [(g.input(g.integers(dtype, 2, 3, 4, 5)), g.weight(0.013, "f4"), zero) for _ in range(operands)]
    y = g.node(f"{CONTRIB}.QLinear{kind}", *np.ravel(inputs), g.weight(0.021, "f4"), zero, **attributes)
    node = copy.deepcopy(g.nodes[0])
    node.input[:] = [name if has_zero or name != zero else "" for name in node.input]
    assert_within_a_step(g, y, [node])


@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize(("own", "models"), [(11, 11), (11, 17), (13, 11)])
def test_qlinear_softmax_has_its_own_opset(own, models, axis):
    g = Graph(opset=models)
    numbers = g.weight(1 / 256, "f4"), g.weight(0, "u1")
    assert_within_a_step(
        g, g.node(f"{CONTRIB}.QLinearSoftmax", *g.coded_input("u1", 2, 3, 4), *numbers, opset=own, axis=axis)
    )


@pytest.mark.parametrize("attributes", [{}, {"transA": 1, "alpha": 0.5}, {"transB": 1}])
def test_qgemm_in_an_opset_without_scales_for_each_channel(attributes):
    g = Graph(opset=12)
    inputs = [*g.coded_input("u1", 9, 9), *g.coded_weight("u1", (9, 9), (9,)), g.weight(g.integers("i2", 9), "i4")]
    g.check(g.node(f"{CONTRIB}.QGemm", *inputs, **attributes), g.node(f"{CONTRIB}.QGemm", *inputs[:6], **attributes))
    assert_within_a_step(g, g.node(f"{CONTRIB}.QGemm", *inputs, g.weight(0.7, "f4"), g.weight(99, "u1"), **attributes))


def test_qlinear_where_and_global_pooling():
    g = Graph(opset=12)
    x, other = (g.coded_input("u1", 2, 9, 2, 3) for _ in range(2))
    assert_within_a_step(g, g.node(f"{CONTRIB}.QLinearWhere", g.input(g.rng.random((2, 3)) < 0.5), *x, *other, *x[1:]))
    assert_within_a_step(g, g.node(f"{CONTRIB}.QLinearGlobalAveragePool", *x, *x[1:], channels_last=0))


def test_sixteen_bits_in_an_opset_without_them():
    g = Graph(opset=13)
    numbers = g.weight(g.scales(3)), g.weight(g.integers("u2", 3))
    y = g.node(f"{CONTRIB}.QuantizeLinear", g.input(g.rng.standard_normal((2, 3), "f4")), *numbers, axis=1)
    g.check(y, g.node(f"{CONTRIB}.DequantizeLinear", y, *numbers, axis=1))


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_bytes_are_interpolated_and_rounded(dtype):
    g = Graph()
    x = g.input(g.integers(dtype, 1, 2, 4, 5))
    model = g.model(*(g.node("Resize", x, "", g.weight([1, 1, 2, 2], "f4"), mode=mode) for mode in ("linear", "cubic")))
    assert_same(on_definitions(model, g.fed), by_reference(model, g.fed))


@pytest.mark.parametrize("numbers", [(2,), (2, 12)])
def test_an_lstm_with_quantised_weights(numbers):
    g = Graph()
    x = g.input(g.rng.standard_normal((4, 2, 5), "f4"))
    bias = g.weight(g.rng.standard_normal((2, 24), "f4"))
    w, r = (g.coded_weight("u1", (2, size, 12), numbers) for size in (5, 3))
    reals = []
    for integers, scale, zero in ([g.weights[name] for name in each] for each in (w, r)):
        zero[...] = 120
        scale /= 8
        reals.append(g.weight((integers.transpose(0, 2, 1) - np.float32(120)) * scale.reshape(2, -1, 1)))
    attributes = {"hidden_size": 3, "direction": "bidirectional", "outputs": 3}
    in_floats = g.node("LSTM", x, *reals, bias, **attributes)
    inputs = [x, w.integers, r.integers, bias, "", "", "", "", *w[1:], *r[1:]]
    model = g.model(*g.node(f"{CONTRIB}.DynamicQuantizeLSTM", *inputs, **attributes))
    expected = zip(in_onnxruntime(g.model(*in_floats), g.fed), in_onnxruntime(model, g.fed), strict=True)
    for y, (exact, with_rounded_states) in zip(on_definitions(model, g.fed), expected, strict=True):
        np.testing.assert_allclose(y, exact, atol=1e-6)
        np.testing.assert_allclose(y, with_rounded_states, atol=0.02)


# Refusals


def test_what_cannot_be_imported_is_listed():
    g = Graph()
    x = g.coded_input("u1", 1, 2, 3, 3)
    nibbles = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    outputs = [
        g.node(f"{CONTRIB}.QLinearGlobalAveragePool", *x, *x[1:], channels_last=1),
        g.node(f"{CONTRIB}.QLinearAdd", *x, *x),
        g.node(f"{CONTRIB}.QLinearConv", *x, *x, *x[1:]),
        g.real([g.weight([1, -2], nibbles), x.scale]),
    ]
    with pytest.raises(ConversionError) as refusal:
        from_onnx(g.model(*outputs))
    reasons = ["'channels_last' is not supported", "QLinearAdd at", "QLinearConv at", "int4 is not supported"]
    assert all(reason in str(refusal.value) for reason in reasons), refusal.value
