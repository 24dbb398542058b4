"""NaN, extreme values, ties, operators that run in place, and operators with side effects."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.recordings import WAYS, assert_matches, run

from minifw.core import CreateOperator, DataType, GradientRegistry
from minifw.proto.caffe2_pb2 import NetDef
from minifw.runtime.cutting import cut_into_segments
from minifw.workspace import Workspace

every_way = pytest.mark.parametrize("way", WAYS)
NAN, INF = math.nan, math.inf


def floats(*elements):
    return np.array(elements, "f4")


def apply(kind, *inputs, way="once", outputs=("y",), dy=None, **arguments):
    """The last output, or with `dy` the inputs' gradients."""
    feeds = {f"x{i}": x for i, x in enumerate(inputs)}
    op = CreateOperator(kind, list(feeds), outputs, **arguments)
    if dy is None:
        return run([op], feeds, way).fetch(outputs[-1])
    ops, gradients = GradientRegistry.GetGradientForOp(op, ["dy"])
    ws = run([op, *ops], feeds | {"dy": dy}, way)
    return [ws.fetch(name).tolist() for name in gradients if name]


@every_way
@pytest.mark.parametrize(
    ("kind", "arguments", "at_infinity"),
    [
        *((kind, {}, INF) for kind in ("Relu", "LeakyRelu", "Elu", "Selu", "Softplus", "Swish", "Gelu", "Clip")),
        *((kind, {}, 1) for kind in ("Sigmoid", "HardSigmoid", "Tanh", "Sign")),
        ("Clip", {"min": 0, "max": 6}, 6),
        ("Clip", {"min": 0}, INF),
    ],
)
def test_nan_and_infinity_pass_through(kind, arguments, at_infinity, way):
    assert_matches(apply(kind, floats(NAN, INF), way=way, **arguments), floats(NAN, at_infinity), kind, 0)


@every_way
@pytest.mark.parametrize("kind", ["Max", "Min"])
def test_nan_wins_a_comparison(kind, way):
    assert np.isnan(apply(kind, floats(NAN, 1), floats(1, NAN), way=way)).all()
    assert np.isnan(apply(f"Reduce{kind}", floats([NAN, 1], [1, NAN]), way=way, axes=[1])).all()


def test_a_row_with_nan_is_never_correct():
    assert apply("Accuracy", floats([NAN, 0], [1, NAN], [NAN, NAN], [1, 0]), np.zeros(4, "i8"), top_k=2) == 0.25


@every_way
def test_large_logits(way):
    x = floats([1e4, -1e4, 0])
    assert apply("Softmax", x, way=way).tolist() == [[1, 0, 0]]
    assert apply("SoftmaxWithLoss", x, [1], way=way, outputs=["p", "loss"]) == 2e4
    assert apply("SoftmaxWithLoss", x, floats([0, 0.5, 0.5]), way=way, outputs=["p", "loss"], label_prob=1) == 1.5e4
    assert apply("SigmoidCrossEntropyWithLogits", x[0, :2], floats(0, 0), way=way) == 5e3
    assert apply("SigmoidCrossEntropyWithLogits", x[0, :2], floats(0, 1), way=way, dy=np.float32(2)) == [[1, -1]]
    assert apply("Softplus", x[0, :2], way=way).tolist() == [1e4, 0]


@every_way
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f8", 1e-12)])
def test_gelu_keeps_its_relative_precision(dtype, tolerance, way):
    x = np.linspace(-8, 8, 513, dtype=dtype)
    exact = [v * math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()]
    np.testing.assert_allclose(apply("Gelu", x, way=way), exact, rtol=tolerance)


@every_way
def test_statistics_survive_a_large_mean(way):
    x, one = floats(999, 1001).repeat(8).reshape(1, 1, 16), floats(1)
    assert_matches(apply("InstanceNorm", x, one, 0 * one, way=way, epsilon=0), x - 1000, "InstanceNorm", 1e-6)
    assert_matches(apply("LayerNorm", x, way=way, outputs=["y", "mean", "std"], epsilon=0), floats([1]), "std", 1e-6)


@every_way
def test_the_first_of_equal_extremes_gets_the_gradient(way):
    assert apply("Max", floats(1, 0), floats(1, 2), floats(1, 2), way=way, dy=floats(5, 7)) == [[5, 0], [0, 7], [0, 0]]
    assert apply("ReduceMin", floats([3, 1], [1, 1]), way=way, dy=floats([5])) == [[[0, 5], [0, 0]]]


@every_way
def test_a_clipped_float16_has_no_gradient(way):
    x = np.array([-2, 0.5, 2], "f2")
    assert apply("Clip", x, way=way, min=-1.1, max=1.1, dy=np.ones(3, "f2")) == [[0, 1, 0]]


@every_way
def test_float16_sums_are_taken_in_float32(way):
    assert apply("ReduceFrontSum", np.ones((4096, 2), "f2"), way=way).tolist() == [4096, 4096]


def test_float16_images_may_have_float32_statistics():
    y = apply("SpatialBN", np.array([[5]], "f2"), *floats([3], [1], [1], [4]), is_test=1, epsilon=0)
    assert_matches(y, np.array([[7]], "f2"), "y", 0)


def test_conversions_to_and_from_float16():
    assert_matches(apply("FloatToHalf", floats(1e6, 0.5), clip=1), np.array([65504, 0.5], "f2"), "clipped", 0)
    assert apply("FloatToHalf", floats(1e6)) == INF
    assert apply("HalfToFloat", np.ones(1, "f2"), dy=floats(1 + 2**-12)) == [[1]]


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments"),
    [
        *((kind, "x", {}) for kind in ("Sqr", "Log", "Abs", "Swish", "Gelu", "Flatten")),
        *((kind, "xa", {}) for kind in ("Mul", "Pow", "Max", "PRelu")),
        ("WeightedSum", "xa", {"grad_on_w": 1}),
        ("InstanceNorm", "xab", {}),
        ("SpatialBN", "xabcd", {"is_test": 1}),
    ],
)
def test_no_gradient_from_an_overwritten_input(kind, inputs, arguments):
    with pytest.raises(RuntimeError, match="needs 'x', which it overwrites"):
        GradientRegistry.GetGradientForOp(CreateOperator(kind, list(inputs), "x", **arguments), ["dy"])


def test_no_gradient_is_silently_dropped():
    with pytest.raises(RuntimeError, match="only 'loss' passes on a gradient, but 'p' has one"):
        GradientRegistry.GetGradientForOp(CreateOperator("SoftmaxWithLoss", ["x", "t"], ["p", "loss"]), ["dp", "dl"])


def test_an_alias_keeps_the_value_as_it_was():
    ws = run([CreateOperator("Alias", "x", "y"), CreateOperator("Negative", "x", "x")], {"x": floats(1)})
    assert (ws.fetch("x"), ws.fetch("y")) == (-1, 1)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "message"),
    [
        ("Div", [np.array([1]), np.array([0])], {}, "B holds a 0"),
        ("Mul", [floats(1), np.ones(1)], {}, "one numeric type; got float32, float64"),
        ("Accuracy", [floats([1, 2]), [-1]], {}, "label must be from 0 to 1; got -1"),
        ("Gather", [floats(1, 2), [-1]], {"wrap_indices": 0}, "from 0 to 1; got -1"),
        ("Gather", [floats(1, 2), np.array([2**64 - 1], "u8")], {}, "from -2 to 1; got 18446744073709551615"),
        ("ReduceBackSum", [floats([1, 2]), [3]], {}, "lengths must be from 0 to 2; got 3"),
        ("ReduceMax", [floats()], {}, "nothing to choose from"),
        ("ConstantFill", [], {"value": 300, "dtype": DataType.UINT8}, "300, which does not fit uint8"),
        ("GivenTensorIntFill", [], {"values": [1.5]}, "1.5, which does not fit int32"),
        ("GaussianFill", [], {"shape": [2**40, 2**10]}, "the limit is"),
        ("Dropout", [floats(1)], {}, "'is_test' is required"),
        ("PadImage", [np.ones((1, 1, 2, 2))], {"pad": 2, "mode": "reflect"}, "need a side of 3"),
        ("ReduceFrontSum", [floats(1)], {"num_reduce_dims": 1}, "did you mean 'num_reduce_dim'"),
    ],
)
def test_refusals(kind, inputs, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        apply(kind, *inputs, **arguments)


def test_labels_must_be_distributions():
    with pytest.raises(RuntimeError, match=r"row 1 adds up to 0\.75"):
        apply("SoftmaxWithLoss", floats([0, 0], [0, 0]), floats([1, 0], [0.5, 0.25]), outputs=["p", "l"], label_prob=1)


def test_known_shapes_do_not_split_a_plan():
    ops = [
        CreateOperator("GivenTensorInt64Fill", [], "shape", shape=[2], values=[3, 2]),
        CreateOperator("Reshape", ["x", "shape"], ["y", "old"]),
        CreateOperator("Shape", "y", "new"),
        CreateOperator("ConstantFill", "new", "halves", value=0.5, input_as_shape=1),
        CreateOperator("ConstantFill", "halves", "ones", value=1.0),
        CreateOperator("Reshape", ["ones", "old"], ["z", "_"]),
    ]
    assert len(cut_into_segments(NetDef(op=ops))) == 1
    assert_matches(run(ops, {"x": np.zeros(6, "f4")}, "created").fetch("z"), np.ones(6, "f4"), "z")


def test_threads_share_an_atomic_counter():
    ws = run([CreateOperator("CreateMutex", [], "mutex")], {"i": [0]})
    net = ws.create_net(CreateOperator("AtomicIter", ["mutex", "i"], "i"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: [net.run() for _ in range(1000)], range(4)))
    assert ws.fetch("i").tolist() == [4000]
    with pytest.raises(RuntimeError, match="must be a mutex"):
        run([CreateOperator("AtomicIter", ["mutex", "i"], "i")], {"mutex": [0], "i": [0]})


def test_print(capsys):
    ws = run([CreateOperator("Print", "x\x1b", [], limit=2, every_n=2)], {"x\x1b": floats(0.1, 2, 3)}, "created")
    for _ in range(2):
        ws.nets["net"].run()
    assert capsys.readouterr().err == "x\\x1b: float32 (3,): 0.1, 2, ...\n" * 2


def test_print_to_a_file_stays_in_the_root_folder(tmp_path):
    ws = Workspace()
    ws.root_folder = str(tmp_path)
    run([CreateOperator("Print", "../x", [], to_file=1)], {"../x": [7]}, ws=ws)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"..%2Fx.log": "../x: int64 (1,): 7\n"}


@pytest.mark.parametrize("way", WAYS)
def test_unsigned_64_bit_labels(way):
    inputs = {"x": floats([1, 1], [1, 1], [0, 2], [3, 0]), "label": np.array([0, 1, 1, 1], "u8")}
    assert run([CreateOperator("Accuracy", ["x", "label"], "y")], inputs, way).fetch("y") == 0.5


@pytest.mark.parametrize("kind", ["InstanceNorm", "GroupNorm", "LayerNorm"])
def test_every_normalisation_refuses_a_negative_epsilon(kind):
    x, one = np.ones((1, 2, 3), "f"), np.ones(2, "f")
    inputs, arguments = (
        ([x], {}) if kind == "LayerNorm" else ([x, one, one], {"group": 1} if kind == "GroupNorm" else {})
    )
    with pytest.raises(RuntimeError, match="epsilon must not be negative; got -5"):
        apply(kind, *inputs, outputs=["y", "mean", "std"], epsilon=-5.0, **arguments)
