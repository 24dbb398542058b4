"""One import of a mathematical operator is right at several sizes, and a random one draws as it should."""

import numpy as np
import pytest
from helpers.recordings import assert_matches, run

onnx = pytest.importorskip("onnx")

from onnx import helper, numpy_helper  # noqa: E402
from onnx.reference import ReferenceEvaluator  # noqa: E402

from minifw import core  # noqa: E402
from minifw.io.onnx import from_onnx, to_onnx  # noqa: E402
from minifw.workspace import Predictor  # noqa: E402

rng = np.random.default_rng(0)


def one_node(kind, inputs, outputs=("y",), opset=24, **attributes):
    """An input is a shape of float32 such as "n 3", a pair of a shape and a type, a constant array, or None."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    fed = []
    nodes = []
    for name, x in zip(names, inputs, strict=True):
        if isinstance(x, np.ndarray | np.generic):
            nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(x))))
        elif x is not None:
            shape, dtype = (x, "f4") if isinstance(x, str) else x
            dims = [int(n) if n.isdigit() else n for n in shape.split()]
            fed.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims))
    nodes.append(helper.make_node(kind, names, outputs, **attributes))
    graph = helper.make_graph(nodes, kind, fed, [helper.make_empty_tensor_value_info(y) for y in outputs])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def feeds_for(model, sizes):
    feeds = {}
    for x in model.graph.input:
        tensor = x.type.tensor_type
        numbers = np.asarray(rng.standard_normal([sizes.get(n.dim_param, n.dim_value) for n in tensor.shape.dim]))
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        feeds[x.name] = np.asarray(numbers > -0.5 if dtype == "?" else numbers * 2, dtype)
    return feeds


HEADED = "n 4 s 8", "n 2 s 8", "n 2 s 6"
PAST = "n 2 p 8", "n 2 p 6"


@pytest.mark.parametrize(
    "model",
    [
        *(one_node(kind, ["n 1", "s", "p 1 1"]) for kind in ("Sum", "Max", "Min")),
        one_node("Where", [("s 1", "?"), "n 1 p", ""]),
        one_node("Clip", ["n s", None, ""]),
        one_node("Clip", [("n s", "i8"), np.array(-1), np.array(1)]),
        one_node("Mod", [("n s", "i8"), np.array(-3)]),
        one_node("Softmax", ["n s p"], axis=1),
        one_node("Hardmax", ["n s p"], axis=0),
        one_node("ReduceLogSumExp", ["n s p", np.array([0, -1])]),
        one_node("CumSum", ["n s p", np.array(-2)], exclusive=1, reverse=1),
        one_node("Trilu", ["n s p", ("", "i8")]),
        one_node("Einsum", ["n s 3", "n p 3"], equation="bsd,bpd->bps"),
        one_node("RMSNormalization", ["n s 4", "4"]),
        one_node("RotaryEmbedding", ["n 2 s 4", "n s 2", "n s 2"]),
        one_node("Attention", [*HEADED, ("n 1 s s", "?")]),
        one_node("Attention", [*HEADED, "s s"], opset=23, scale=0.5),
        one_node("Attention", [*HEADED, None, *PAST], ["y", "keys", "values"], is_causal=1),
        one_node("Attention", ["n s 8", "n p 4", "n p 4"], q_num_heads=2, kv_num_heads=1, softcap=2.0),
    ],
    ids=lambda model: model.graph.name,
)
def test_one_import_is_right_at_every_size(model):
    init_net, net = from_onnx(model)
    assert {"RMSNorm": "RMSNormalization"}.get(net.op[-1].type, net.op[-1].type) == model.graph.name
    predictor = Predictor(init_net, net)
    for sizes in ({"n": 2, "s": 5, "p": 3}, {"n": 1, "s": 1, "p": 19}, {"n": 3, "s": 3, "p": 1}):
        feeds = feeds_for(model, sizes)
        for y, expected in zip(predictor.run(feeds), ReferenceEvaluator(model).run(None, feeds), strict=True):
            assert_matches(y, expected, str(sizes), 1e-5)


def test_attention_may_start_from_an_empty_past():
    model = one_node("Attention", [*HEADED, None, *PAST], ["y", "keys", "values"], is_causal=1)
    feeds = feeds_for(model, {"n": 1, "s": 4, "p": 0})
    results = Predictor(*from_onnx(model)).run(feeds)
    for y, expected in zip(results, ReferenceEvaluator(model).run(None, feeds), strict=True):
        assert_matches(y, expected, "Attention", 1e-5)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (one_node("Div", ["n", np.float32(49)]), lambda x: x / np.float32(49)),
        (one_node("Reciprocal", ["n"]), lambda x: 1 / x),
        (one_node("Pow", [np.float32(3), "n"]), lambda x: 3 ** x.astype("f8")),
    ],
)
def test_an_import_rounds_as_the_model_says(model, expected):
    x = np.arange(1, 16, dtype="f4") * np.float32(49 if model.graph.name == "Div" else 1)
    assert np.array_equal(Predictor(*from_onnx(model)).run([x])[0], expected(x))


COUNT = 40_000
ODDS = np.float32([0.1, 0, 0.6, 0.3])
RANDOM = [
    ("RandomNormal", [], {"shape": [COUNT], "mean": 1.0, "scale": 2.0}, [], 1, 4),
    ("RandomNormalLike", [("n", "f8")], {}, [np.zeros(COUNT)], 0, 1),
    ("RandomUniform", [], {"shape": [COUNT], "low": -1.0, "high": 5.0}, [], 2, 3),
    ("RandomUniformLike", [("n", "i8")], {"dtype": 1}, [np.zeros(COUNT, "i8")], 0.5, 1 / 12),
    ("Bernoulli", ["n"], {}, [np.full(COUNT, 0.2, "f4")], 0.2, 0.16),
    ("Multinomial", ["n 4"], {"sample_size": COUNT}, [np.log(ODDS + 1e-30)[None]], 2.1, 0.69),
    ("Dropout", ["n", "", ("", "?")], {}, [np.ones(COUNT, "f4"), np.float32(0.2), np.True_], 1, 0.25),
]
every_random_operator = pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "arrays", "mean", "variance"), RANDOM, ids=[row[0] for row in RANDOM]
)


def assert_moments(y, mean, variance):
    assert abs(y.mean() - mean) < 5 * (variance / COUNT) ** 0.5
    assert y.var() == pytest.approx(variance, rel=0.05)


def seeded(kind, inputs, seed, attributes):
    return one_node(kind, inputs, seed=seed if kind == "Dropout" else float(seed), **attributes)


@every_random_operator
def test_a_seed_repeats_a_sequence_of_runs(kind, inputs, attributes, arrays, mean, variance):
    def two_runs(model):
        predictor = Predictor(*from_onnx(model))
        return [predictor.run(list(map(np.asarray, arrays)))[0] for _ in range(2)]

    first, second = two_runs(seeded(kind, inputs, 0, attributes))
    assert_moments(first, mean, variance)
    assert not np.array_equal(first, second)
    assert np.array_equal([first, second], two_runs(seeded(kind, inputs, 0, attributes)))
    assert not np.array_equal(first, two_runs(seeded(kind, inputs, 1, attributes))[0])
    assert not np.array_equal(*(two_runs(one_node(kind, inputs, **attributes))[0] for _ in range(2)))


@every_random_operator
def test_an_export_keeps_the_distribution_and_the_seed(kind, inputs, attributes, arrays, mean, variance):
    onnxruntime = pytest.importorskip("onnxruntime")
    feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(arrays)}
    model = to_onnx(*from_onnx(seeded(kind, inputs, 7, attributes)), {name: x.shape for name, x in feeds.items()})
    first, again = (onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0] for _ in range(2))
    assert_moments(first, mean, variance)
    assert np.array_equal(first, again)


def test_a_draw_from_a_constant_is_not_a_constant():
    predictor = Predictor(*from_onnx(one_node("Bernoulli", [np.full(60, 0.5, "f4")])))
    assert not np.array_equal(predictor.run([])[0], predictor.run([])[0])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("is_fed", [False, True])
def test_dropout_and_its_gradient_follow_the_training_mode(is_fed, training):
    settings = {"x1": np.array(0.75, "f4"), "x2": np.array(training)}
    _, predict_net = from_onnx(one_node("Dropout", ["n", *(["", ("", "?")] if is_fed else settings.values())]))
    net = core.Net(predict_net)
    gradients = net.AddGradientOperators({"y": "dy"})
    ones = np.ones(COUNT, "f4")
    ws = run(net.Proto().op, {"x0": ones, "dy": ones * 2, **settings}, "created")
    y = ws.fetch("y")
    assert set(y) == ({0, 4} if training else {1})
    assert y.mean() == pytest.approx(1, abs=0.05)
    assert np.array_equal(ws.fetch(str(gradients["x0"])), y * 2)
