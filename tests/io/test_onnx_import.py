"""Models spelt as PyTorch's exporters spell them become plain nets, with onnxruntime's results."""

import numpy as np
import pytest

onnx, onnxruntime = map(pytest.importorskip, ["onnx", "onnxruntime"])

from test_onnx_export import random, run_onnx  # noqa: E402

from minifw import core  # noqa: E402
from minifw.io.onnx import ConversionError, from_onnx  # noqa: E402
from minifw.io.onnx.rules import IMPORTS  # noqa: E402
from minifw.ops import OperatorError  # noqa: E402
from minifw.proto.files import FormatError  # noqa: E402
from minifw.workspace import Predictor, Workspace  # noqa: E402


def model_of(body, shape="n,4,6,6", opset=13, **weights):
    """A model from x to y in ONNX's own text syntax. A weight is an array, or a tuple for a random one."""
    header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
    model = onnx.parser.parse_model(f"{header} g (float[{shape}] x) => (float[] y) {{ {body} }}")
    for name, x in weights.items():
        array = random(*x) if isinstance(x, tuple) else np.float32(x) if isinstance(x, float) else np.array(x)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def check(model, *shapes, **options):
    """The types of the imported operators, after the one that checks the input."""
    predictor = Predictor(*(nets := from_onnx(model, **options)))
    for shape in shapes or [(1, 4, 6, 6), (3, 4, 6, 6)]:
        x = random(*shape)
        np.testing.assert_allclose(predictor.run([x]), run_onnx(model, {"x": x}), rtol=1e-4, atol=1e-5, strict=True)
    return " ".join(op.type for op in nets[1].op[1:])


SHUFFLE = """
    s = Shape(x)  n = Slice(s, zero, one)  c = Slice(s, one, two)  hw = Slice(s, two, four)  half = Div(c, two)
    grid = Concat<axis=0>(n, two, half, hw)  a = Reshape(x, grid)  b = Transpose<perm=[0,2,1,3,4]>(a)  y = Reshape(b, s)
"""
LAYER_NORM = """
    m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean<axes=[-1]>(p)  e = Add(v, eps)
    s = Sqrt(e)  z = Div(d, s)  t = Mul(z, gamma)  y = Add(t, beta)
"""
POSITIONS = {"zero": [0], "one": [1], "two": [2], "four": [4]}


@pytest.mark.parametrize(
    ("expected", "body", "weights"),
    [
        ("LayerNorm", LAYER_NORM, {"two": 2.0, "eps": 1e-6, "gamma": (6,), "beta": (6,)}),
        ("LayerNorm Mul Add", LAYER_NORM, {"two": 2.0, "eps": 1e-6, "gamma": (6, 1), "beta": (6,)}),
        ("Swish", "s = Sigmoid(x)  y = Mul(s, x)", {}),
        ("Relu Sigmoid Mul", "r = Relu(x)  s = Sigmoid(x)  y = Mul(s, r)", {}),
        (
            "Gelu",
            "a = Div(x, r)  e = Erf(a)  b = Add(e, i)  c = Mul(x, b)  y = Mul(c, h)",
            {"r": 2**0.5, "i": 1.0, "h": 0.5},
        ),
        ("FCTransposed", "p = MatMul(x, w)  y = Add(b, p)", {"w": (6, 5), "b": (5,)}),
        ("Conv Add", "c = Conv<pads=[1,1,1,1]>(x, w)  y = Add(c, x)", {"w": (4, 4, 3, 3)}),
        (
            "AveragePool Reshape FC",
            "m = ReduceMean<axes=[-1,-2]>(x)  f = Reshape(m, s)  y = Gemm<transB=1>(f, w, b)",
            {"s": [-1, 4], "w": (5, 4), "b": (5,)},
        ),
        ("Relu", "p = Pad(x, none)  c = Concat<axis=1>(p)  d = Dropout(c)  y = Relu(d)", {"none": [0] * 8}),
        ("", "y = Identity(x)", {}),
    ],
)
def test_plain_operators(expected, body, weights):
    assert check(model_of(body, **weights)) == expected


@pytest.mark.parametrize("body", ["y = Gemm<transA=1>(x, w, b)", "p = Gemm<transA=1, transB=1>(x, w)  y = Add(p, b)"])
def test_a_fusion_drops_no_argument(body):
    check(model_of(body, "4,4", w=(4, 4), b=(4,)), (4, 4))


def test_one_scale_for_a_layer_norm_of_everything():
    check(model_of("n = LayerNormalization<axis=0>(x, g)  y = Add(n, b)", "", opset=17, g=1.5, b=2.0), (3, 4))


def test_a_layer_norm_as_onnxruntime_writes_it_before_opset_17():
    assert check(model_of("y = LayerNormalization(x, g, b)", opset=11, g=(6,), b=(6,))) == "LayerNorm"


@pytest.mark.parametrize(("a", "b"), [((2, 3, 4), (4, 5)), ((4,), (2, 4, 5)), ((3, 1, 2, 4), (5, 4, 2)), ((4,), (4,))])
def test_products_of_integers(a, b):
    w = np.random.default_rng(0).integers(-(2**40), 2**40, b)
    model = model_of("y = MatMul(x, w)", ",".join(map(str, a)), w=w)
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    x = np.random.default_rng(1).integers(-99, 99, a)
    init_net, net = from_onnx(model)
    (ws := Workspace()).run(init_net)
    ws.feed("x", x)
    ws.run(net)
    np.testing.assert_array_equal(ws.fetch("y"), x @ w, strict=True)


def test_an_input_without_axes_is_guarded_too():
    model = model_of("y = Relu(x)", "1")
    model.graph.input[0].type.tensor_type.shape.ClearField("dim")
    predictor = Predictor(*(net.SerializeToString() for net in from_onnx(model)))
    assert predictor.run([np.array(2, "f")]) == [2]
    with pytest.raises(OperatorError, match=r"in the shape \(\); got \(1,\)"):
        predictor.run([random(1)])


def test_nodes_in_any_order():
    model = model_of(SHUFFLE, "n,4,h,w", **POSITIONS)
    x = random(2, 4, 3, 5)
    expected = run_onnx(model, {"x": x})
    for seed in range(5):
        nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in model.graph.node]
        model.graph.ClearField("node")
        model.graph.node.extend(nodes[i] for i in np.random.default_rng(seed).permutation(len(nodes)))
        np.testing.assert_array_equal(Predictor(*from_onnx(model)).run([x]), expected)
    with pytest.raises(ConversionError, match="Relu at 'a': nothing gives its input 'y'"):
        from_onnx(model_of("a = Relu(y)  y = Relu(a)"))


def test_an_operator_without_a_rule_comes_from_its_function_body():
    assert "Shrink" not in IMPORTS
    check(model_of("y = Shrink<lambd=0.3, bias=0.1>(x)", opset=18))
    check(model_of("y = MeanVarianceNormalization(x)", opset=18))


def test_a_division_stays_one():
    x = np.arange(41, 41 * 200, 41, dtype="f")
    [y] = Predictor(*from_onnx(model_of("y = Div(x, d)", "n", d=41.0))).run(x)
    np.testing.assert_array_equal(y, np.arange(1, 200))


def test_weights_of_a_type_that_blobs_lack_may_be_cast():
    model = model_of("v = Cast<to=1>(w)  y = Mul(x, v)", "n,2")
    model.graph.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.BFLOAT16, [2], [1.5, -2]))
    np.testing.assert_array_equal(Predictor(*from_onnx(model)).run(np.ones((1, 2), "f")), [[[1.5, -2]]])


def test_a_fixed_batch_is_left_open_and_equal_weights_stay_apart():
    body = "w2 = Identity(w)  a = Reshape(x, s)  b = MatMul(a, w)  y = MatMul(b, w2)"
    init_net, predict_net = from_onnx(model_of(body, "1,4,6", s=[1, 8, 3], w=(3, 3)))
    net = core.Net(predict_net)
    gradients = net.AddGradientOperators([net.SumElements("y", "loss")])
    (ws := Workspace()).run(init_net)
    ws.feed("x", x := random(5, 4, 6))
    ws.run(net)
    first, second = (op.input[1] for op in predict_net.op if op.type == "BatchMatMul")
    hidden = x.reshape(-1, 3) @ ws.fetch(first)
    np.testing.assert_allclose(ws.fetch(gradients[second]).T, [hidden.sum(axis=0)] * 3, atol=1e-4)


def test_everything_unsupported_is_listed_at_once():
    body = 'a = Det(x)  b = Det(a)  c = Resize<mode="best">(b, , s)  d = Exp<base=2>(c)  y = custom.Thing(d)'
    with pytest.raises(ConversionError) as error:
        from_onnx(model_of(body, s=(4,)))
    assert str(error.value).splitlines()[1:] == [
        "  Det at 'a' and 1 more: the operator is not supported",
        "  Resize at 'c': mode='best' is not supported",
        "  Exp at 'd': the attribute 'base' is not supported",
        "  Thing at 'y': the operator is not supported (domain custom)",
    ]


def test_external_weights(tmp_path):
    model, x = model_of("y = Conv(x, w)", w=(8, 4, 3, 3)), random(1, 4, 6, 6)
    expected = run_onnx(model, {"x": x})
    (folder := tmp_path / "model").mkdir()
    onnx.save(model, path := folder / "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    np.testing.assert_allclose(Predictor(*from_onnx(path)).run([x]), expected, atol=1e-4)
    with pytest.raises(FormatError, match="must be given by its path"):
        from_onnx(path.read_bytes())
    (folder / "weights").rename(tmp_path / "eigh")
    with pytest.raises(FormatError, match=r"m\.onnx with its weight files"):
        from_onnx(path)
    path.write_bytes(path.read_bytes().replace(b"weights", b"../eigh"))
    with pytest.raises(FormatError, match="outside"):
        from_onnx(path)


@pytest.mark.parametrize("node", ["ConstantOfShape(s)", "Expand(f, s)", "Range(f, big, f)", "Tile(unit, s)"])
def test_a_tiny_file_cannot_ask_for_terabytes(node):
    model = model_of(f"c = {node}  y = Add(x, c)", s=[1 << 20] * 2, f=1.0, big=1e12, unit=(1, 1))
    with pytest.raises((ConversionError, OperatorError), match="the limit is 256 GiB"):
        Predictor(*from_onnx(model)).run(random(1, 4, 6, 6))


def test_damaged_files_get_a_clear_error():
    whole, generator, refused = (
        model_of(SHUFFLE, "1,4,6,6", **POSITIONS).SerializeToString(),
        np.random.default_rng(0),
        0,
    )
    for position, byte in zip(generator.integers(len(whole), size=150), generator.bytes(150), strict=True):
        try:
            from_onnx(whole[:position] + bytes([byte]) + whole[position + 1 :] * (byte > 30))
        except (FormatError, ConversionError):
            refused += 1
    assert refused > 75
    with pytest.raises(FormatError, match="opset 1000"):
        from_onnx(model_of("y = Relu(x)", opset=1000))
