"""The Int8 operators give Caffe2's bytes, and beyond what Caffe2 takes, those of the float operators."""

from fractions import Fraction
from math import floor

import numpy as np
import pytest
from helpers import recordings
from helpers.recordings import WAYS, assert_matches, run

from minifw.codegen import target
from minifw.core import CreateOperator, Net
from minifw.ops import OperatorError
from minifw.ops.quantized.int8.fixed_point import scaled
from minifw.ops.schema import REGISTRY
from minifw.workspace import Int8Tensor
from minifw.workspace.explaining import explain

CASES = recordings.load_int8()
RANDOM = np.random.default_rng(0)
every_way = pytest.mark.parametrize("way", WAYS)


def blob(*shape, scale=0.5, zero_point=120, spread=100):
    return Int8Tensor((zero_point + RANDOM.integers(-spread, spread + 1, shape)).astype("u1"), scale, zero_point)


def bias(count, scale=0.25):
    return Int8Tensor(RANDOM.integers(-9, 10, count).astype("i4"), scale, 0)


def compute(kind, *inputs, way="once", **arguments):
    blobs = {f"x{i}": x for i, x in enumerate(inputs)}
    return run([CreateOperator(kind, list(blobs), "y", **arguments)], blobs, way).fetch("y")


def check(case, way="once", device=None):
    ws = run([case.op], case.inputs, way, device=device)
    for name, expected in case.outputs.items():
        got = ws.fetch(name)
        if isinstance(expected, Int8Tensor):
            assert got.quantization == expected.quantization, case.name
            got, expected = got.data, expected.data
        if case.op.type == "Int8RoIAlign":  # Caffe2 rounds the samples' weights to bytes
            assert got.shape == expected.shape and abs(got.astype(int) - expected).max() <= 1, case.name
        else:
            assert_matches(got, expected, case.name, tolerance=0)


def test_every_operator_is_recorded():
    """The recordings' inputs were made by the fills."""
    family = {kind for kind in REGISTRY if kind.startswith("Int8") and not kind.endswith("Fill")}
    assert {case.op.type for case in CASES} == family


@every_way
def test_caffe2s_results(way):
    for case in CASES:
        check(case, way)


@pytest.mark.parametrize("name", ["avx2", "sse4"])
def test_caffe2s_results_on_other_processors(name):
    if not target.runs_here(processor := target.named(name, checked=True)):
        pytest.skip(f"this processor lacks {name}")
    with target.using(processor):
        for case in CASES:
            if any(word in case.op.type for word in ("Conv", "FC", "Add")):
                check(case, "created")


def test_caffe2s_results_on_a_gpu(cuda):
    for case in CASES:
        check(case, device=cuda)


def rounded(total, ratio, twice):
    """In exact arithmetic, with ties outwards. The product with the significand may be rounded first, with ties up."""
    significand, exponent = np.frexp(ratio)
    product = int(total) * Fraction(float(significand))
    steps = Fraction(floor(product + Fraction(1, 2)) if twice else product, 2 ** -int(exponent))
    return floor(abs(steps) + Fraction(1, 2)) * (1 if steps > 0 else -1)


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("exponent", range(14))
@pytest.mark.parametrize("significand", [0.5, 0.7310586, 0.99999994])
def test_scaling_next_to_every_tie_and_at_the_ends_of_int32(significand, exponent, twice):
    ratio = float(np.float32(significand)) / 2**exponent
    ties = (np.arange(-257, 257, 3) + 0.5) / ratio
    sums = np.int32([*(ties[:, None] + [-1, 0, 1]).round().ravel(), -(2**31), 2**31 - 1])
    steps = np.array([rounded(total, ratio, twice) for total in sums])
    for zero_point, least in [(0, 0), (255, 0), (77, 0), (77, 77)]:
        expected = np.clip(steps + zero_point, least, 255)
        np.testing.assert_array_equal(scaled(np, sums, ratio, zero_point, least, twice), expected)


LIKE_FLOATS = {
    "channels first": ("Conv", (2, 4, 5, 6), (6, 2, 3, 2), 6, {"group": 2, "pad": 1}),
    "a volume": ("Conv", (1, 3, 4, 4, 2), (3, 2, 2, 2, 2), 3, {"order": "NHWC"}),
    "no bias": ("Conv", (1, 2, 9), (3, 2, 3), None, {"stride": 2}),
    "transposed groups": ("ConvTranspose", (2, 4, 3, 4), (4, 3, 3, 4), 6, {"group": 2, "strides": [2, 3], "pad": 1}),
    "a transposed line": ("ConvTranspose", (1, 7, 2), (2, 5, 3), None, {"order": "NHWC", "stride": 2, "pad": 4}),
    "a transposed volume": ("ConvTranspose", (1, 2, 2, 3, 2), (2, 1, 3, 2, 1), 1, {"stride": 2, "adj": 2}),
    "rows on two axes": ("FC", (2, 3, 5), (4, 5), 4, {"axis": 2}),
}


@every_way
@pytest.mark.parametrize("name", LIKE_FLOATS)
def test_layers_that_caffe2_does_not_take(name, way):
    """With a ratio of 1 nothing is rounded, so the float operator gives the same numbers."""
    kind, x_shape, w_shape, filters, arguments = LIKE_FLOATS[name]
    inputs = [blob(*x_shape, spread=3), blob(*w_shape, zero_point=9, spread=3), *([bias(filters)] if filters else [])]
    y = compute(f"Int8{kind}", *inputs, way=way, Y_scale=0.25, Y_zero_point=128, **arguments)
    assert_matches(y.real_values(), compute(kind, *(x.real_values() for x in inputs), **arguments), name, tolerance=0)


@pytest.mark.falls_back("float64")
@every_way
def test_a_sum_beyond_int32_is_exact(way):
    full = Int8Tensor(np.full((1, 40_000), 255, "u1"), 1.0, 0)
    y = compute("Int8FC", full, full, Int8Tensor(np.zeros(1, "i4"), 1.0, 0), way=way, Y_scale=2.0**24)
    assert y.data.item() == round(40_000 * 255**2 / 2**24)


@every_way
def test_a_sum_of_many_blobs(way):
    xs = [blob(50, scale=scale, spread=9) for scale in (0.5, 1.0, 1.5, 1.5, 1.5)]
    y = compute("Int8SumRelu", *xs, way=way, Y_scale=0.5, Y_zero_point=60)
    np.testing.assert_array_equal(y.real_values(), np.maximum(sum(x.real_values() for x in xs), 0))


@every_way
def test_resizing_to_sizes_that_are_no_multiples(way):
    x = blob(1, 4, 6, 3)
    y = compute("Int8ResizeNearest", x, way=way, output_size=[6, 3])
    np.testing.assert_array_equal(y.data, x.data[:, [0, 0, 1, 2, 2, 3]][:, :, [0, 2, 4]])


def test_roi_align_is_the_nearest_byte():
    x = blob(1, 6, 7, 5)
    rois = np.float32([[0, 0.3, 1.2, 5.5, 4.1]])
    bins = {"order": "NHWC", "pooled_h": 3, "pooled_w": 2}
    y = compute("Int8RoIAlign", x, rois, Y_scale=0.75, Y_zero_point=128, **bins)
    assert abs(y.real_values() - compute("RoIAlign", x.real_values(), rois, **bins)).max() <= 0.75 / 2


def test_a_residual_block_stores_only_bytes():
    inputs = {"x": blob(1, 14, 14, 32), "w": blob(32, 1, 1, 32), "b": bias(32)}
    net = Net("block")
    net.Int8ConvRelu(["x", "w", "b"], "h", kernel=1, order="NHWC", Y_scale=90.0, Y_zero_point=3)
    net.Int8SumRelu(["h", "x"], "y", Y_scale=99.0, Y_zero_point=7)
    *before, last = explain(run([], inputs), net, created=True)
    assert last.operators == ("Int8ConvRelu", "Int8SumRelu")
    size = inputs["x"].data.size
    as_int16 = 0 if target.current().has_vnni else 2 * size  # the copy of x that the kernel then reads
    assert sum(stage.memory for stage in before) - as_int16 < last.memory == size


X = blob(1, 4, 4, 2)
REFUSED = [
    ("Relu", [X], {}, "'x0' is an Int8 blob, but X takes a plain tensor"),
    ("Unique", [X], {}, "'x0' is an Int8 blob"),
    ("Int8Quantize", [X], {}, "'x0' is an Int8 blob"),
    ("Int8Relu", [X.data], {}, "'x0' is not an Int8 blob, but X takes one"),
    ("Int8Relu", [b"text"], {}, "'x0' is not an Int8 blob"),
    ("Int8Relu", [bias(3)], {}, "X must be uint8; got int32"),
    ("Int8Quantize", [np.zeros(3)], {}, "X must be float32; got float64"),
    ("Int8FC", [X, blob(3, 32), blob(3)], {}, "b must be int32; got uint8"),
    ("Int8FC", [X, blob(3, 31), bias(3)], {}, r"rows of 32 .* takes 31"),
    ("Int8FC", [X, blob(3, 32), bias(3)], {"Y_scale": 1e-9}, r"0.5 \* 0.5 must be from .* times Y_scale=1e-09"),
    ("Int8Add", [X, blob(4)], {}, "inputs of one shape"),
    ("Int8Add", [X, X], {"Y_scale": 1e30}, "times Y_scale=1e"),
    ("Int8Sigmoid", [X], {"Y_scale": 0.0}, "scale must be a normal float32 above 0; got 0.0"),
    ("Int8Sigmoid", [X], {"Y_scale": np.nan}, "got nan"),
    ("Int8Sigmoid", [X], {"Y_zero_point": 256}, "from 0 to 255; got 256"),
    ("Int8Flatten", [X], {"Y_scale": 0.3}, "keeps X's scale 0.5 and zero point 120, but .* scale 0.3 and zero point 0"),
    ("Int8Concat", [X, X._replace(scale=0.1)], {}, "quantised alike; got scale 0.5 .* scale 0.1"),
    ("Int8ConvTranspose", [X, blob(2, 2, 2, 1)], {"order": "NHWC", "dilation": 2}, "no dilation"),
    ("Int8ConvTranspose", [X, blob(2, 2, 2, 1)], {"order": "NHWC", "stride": 100}, "multiply to at most 4096"),
    ("Int8ResizeNearest", [X], {"output_size": [3]}, r"a height and a width above 0; got \(3,\)"),
    ("Int8Slice", [X], {"dim": 2**40}, "dim must be from 0 to 15"),
    ("Int8GivenTensorFill", [], {"shape": [2, 2], "values": b"abc"}, "needs 4 values; got 3"),
    ("Int8GivenIntTensorFill", [], {"shape": [1], "values": [2**31]}, "2147483648, which does not fit int32"),
]


@pytest.mark.parametrize(("kind", "inputs", "arguments", "message"), REFUSED)
def test_refusals(kind, inputs, arguments, message):
    with pytest.raises(OperatorError, match=message):
        compute(kind, *inputs, **arguments)


def test_there_are_no_gradients():
    net = Net("net")
    with pytest.raises(OperatorError, match="it has no gradient"):
        net.AddGradientOperators([net.Int8Conv(["x", "w"], "y")])
