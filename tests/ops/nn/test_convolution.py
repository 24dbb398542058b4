"""Convolutions against a naive reference, on the definitions and on every tuned algorithm."""

from itertools import product

import numpy as np
import pytest
from helpers.convolution_reference import Convolution, algorithms, in_order
from hypothesis import given, settings
from hypothesis import strategies as st

from minifw import core, tuning, workspace
from minifw.testing import hypothesis_test_util as hu

kit, CPU = hu.HypothesisTestCase(), hu.cpu_do
orders = st.sampled_from(["NCHW", "NHWC"])


def random(*shape, dtype=np.float32):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(dtype)


@st.composite
def convolutions(draw, most=5, dtype=np.float32):
    """A reference of 1 to 3 dimensions, with X, W and b for it."""
    rank = draw(st.sampled_from([2, 2, 1, 3]))

    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    kernel, dilations, pads = each(1, 3 if rank == 3 else most), each(1, 2), each(0, 3) + each(0, 3)
    least = np.multiply(dilations, np.subtract(kernel, 1)) + 1 - pads[:rank] - pads[rank:]
    sizes = (np.maximum(least, 1) + each(0, 2 if rank == 3 else most)).tolist()
    group, inputs, outputs = draw(st.integers(1, min(most, 4))), draw(st.integers(1, most)), draw(st.integers(1, most))
    batch = draw(st.sampled_from([2, 1, 3, 0]))
    shapes = (batch, group * inputs, *sizes), (group * outputs, inputs, *kernel), (group * outputs,)
    return Convolution(each(1, 3), pads, dilations, group), *(random(*shape, dtype=dtype) for shape in shapes)


def check_passes(reference, x, w, b=None, *, engines, order="NCHW", kind="Conv", threshold=1e-4, **arguments):
    """Run the forward pass and each gradient alone on each engine, and see that the engine's algorithm did it."""
    fused = arguments.get("fuse_relu_before_depthwise_conv")
    seen = np.maximum(x, 0) if fused else x
    y = reference.forward(seen, w, b)
    dy = random(*y.shape, dtype=x.dtype)
    dx, dw = reference.gradients(seen, w, dy)
    passes = [
        (kind, {"X": x, "W": w} | ({} if b is None else {"b": b}), y),
        ("ConvBackwardData", {"X": x, "W": w, "dY": dy}, dx * (x > 0) if fused else dx),
        ("ConvBackwardFilter", {"X": x, "W": w, "dY": dy}, dw),
    ]
    for engine, (name, inputs, wanted) in product(engines, passes):
        op = core.CreateOperator(
            name, [*inputs], "out", engine=engine, order=order, **reference.arguments(w), **arguments
        )
        arrays, wanted = [in_order(array, order) for array in inputs.values()], in_order(wanted, order)
        atol = threshold * np.abs(wanted).max(initial=1) / 10
        [out] = kit.assertReferenceChecks(CPU, op, arrays, lambda *_, y=wanted: [y], threshold=threshold, atol=atol)
        assert out.dtype == x.dtype
        if len(x) and engine in algorithms(reference, w):
            kit.assertAlgorithm(CPU, op, arrays, engine)


@settings(max_examples=60)
@given(convolutions(), orders, st.booleans())
def test_definitions_match_the_reference(case, order, bias):
    reference, x, w, b = case
    check_passes(reference, x, w, b if bias else None, engines=["NUMPY"], order=order)


@settings(max_examples=12)
@given(convolutions(), orders)
def test_tuned_kernels_match_the_reference(case, order):
    check_passes(*case, engines=algorithms(case[0], case[2])[1:], order=order)


@pytest.mark.parametrize("limit", [1, 100, 700, 3000])
def test_a_definition_in_many_blocks_gives_the_same(limit, monkeypatch):
    monkeypatch.setattr(tuning, "DEFINITION_COLUMN_ELEMENTS", limit)
    reference = Convolution([2, 1], [3, 1, 0, 2], [1, 2], group=2)
    check_passes(reference, random(5, 4, 9, 8), random(6, 2, 3, 2), engines=["NUMPY"])


@pytest.mark.parametrize(("dtype", "threshold"), [(np.float16, 1e-3), (np.float64, 1e-12)])
@pytest.mark.parametrize("group", [1, 2, 4])
def test_other_float_types(dtype, threshold, group):
    x, w, b = random(2, 4, 6, 5, dtype=dtype), random(8, 4 // group, 3, 3, dtype=dtype), random(8, dtype=dtype)
    check_passes(Convolution([1, 1], [1] * 4, [1, 1], group), x, w, b, engines=[""], threshold=threshold)


def test_float16_is_summed_in_float32():
    ones = np.ones((1, 4096, 1, 1), np.float16)  # a float16 sum would stop growing at 2048
    op = core.CreateOperator("Conv", ["X", "W"], "Y", kernel=1)
    kit.assertReferenceChecks(CPU, op, [ones, ones], lambda *_: [4096.0])


@pytest.mark.parametrize("engine", ["", "CUDNN", "EIGEN", "NO_SUCH_ENGINE"])
def test_small_work_runs_on_the_definition_whatever_other_engine_it_names(engine):
    reference, x, w = Convolution([2, 2], [1] * 4, [1, 1], 2), random(2, 4, 7, 7), random(6, 2, 3, 3)
    op = core.CreateOperator("Conv", ["X", "W"], "Y", engine=engine, **reference.arguments(w))
    kit.assertAlgorithm(CPU, op, [x, w], "NUMPY")
    np.testing.assert_allclose(hu.runOpOnInput(CPU, op, [x, w])[0], reference.forward(x, w), atol=1e-5)


@settings(max_examples=12)
@given(convolutions(most=2), orders, st.booleans(), st.sampled_from(["Conv", "ConvBackwardData", "ConvBackwardFilter"]))
def test_gradients_match_finite_differences(case, order, fused, kind):
    reference, x, w, b = case
    inputs = [in_order(a, order) for a in (x, w, b if kind == "Conv" else random(*reference.output_shape(x, w)))]
    arguments = reference.arguments(w) | {"order": order, "fuse_relu_before_depthwise_conv": fused}
    op = core.CreateOperator(kind, ["X", "W", "third"], "out", engine="NUMPY", **arguments)
    for i in {"Conv": [0, 1, 2], "ConvBackwardData": [1, 2], "ConvBackwardFilter": [0, 2]}[kind]:
        kit.assertGradientChecks(CPU, op, inputs, i, [0])


@given(convolutions(), orders)
def test_conv_transpose_is_the_data_gradient_of_conv(case, order):
    reference, y, w, _ = case
    x, b, rank = random(*reference.output_shape(y, w)), random(y.shape[1]), y.ndim - 2
    spans = np.multiply(reference.dilations, np.subtract(w.shape[2:], 1)) + 1
    adjs = (np.add(y.shape[2:], reference.pads[:rank]) + reference.pads[rank:] - spans) % reference.strides
    arguments = reference.arguments(w) | {"adjs": adjs, "order": order}
    op = core.CreateOperator("ConvTranspose", ["X", "W", "b"], "Y", engine="NUMPY", **arguments)
    y = reference.gradients(y, w, x)[0] + b.reshape(-1, *[1] * rank)
    gradients = (
        reference.forward(y, w),
        reference.gradients(y, w, x)[1],
        np.einsum("nc...->c...", y).reshape(len(b), -1).sum(1),
    )
    kit.assertReferenceChecks(
        CPU,
        op,
        [in_order(array, order) for array in (x, w, b)],
        lambda *_: [in_order(y, order)],
        output_to_grad="Y",
        grad_reference=lambda *_: [in_order(array, order) for array in gradients],
    )


def planar(stride=1, pad=0, dilation=1, group=1):
    return Convolution([stride] * 2, [pad] * 4, [dilation] * 2, group)


# Paddle's conv2d cases, on 2 images of 3 channels: side, filters, kernel, geometry.
PADDLE = {
    "plain": (5, 6, 3, planar()),
    "pad": (5, 6, 3, planar(pad=1)),
    "stride": (6, 6, 3, planar(stride=2, pad=1)),
    "group": (5, 6, 3, planar(group=3)),
    "1x1": (5, 6, 1, planar(group=3)),
    "dilation": (10, 6, 3, planar(dilation=2, group=3)),
    "one pixel": (1, 6, 1, planar(group=3)),
}
PADDLE_DEPTHWISE = {
    "stride": (5, 3, 3, planar(2, 1, group=3)),
    "plain": (5, 3, 3, planar(1, 1, group=3)),
    "multiplier": (5, 6, 3, planar(1, 1, group=3)),
    "dilation and stride": (5, 6, 3, planar(2, 1, 2, group=3)),
    "dilation": (5, 6, 3, planar(1, 1, 2, group=3)),
}


def paddle(side, filters, kernel, reference, dtype=np.float32):
    return (
        reference,
        random(2, 3, side, side, dtype=dtype),
        random(filters, 3 // reference.group, kernel, kernel, dtype=dtype),
    )


@pytest.mark.parametrize("name", PADDLE)
def test_paddle_convolution(name):
    reference, x, w = paddle(*PADDLE[name])
    check_passes(reference, x, w, engines=[*algorithms(reference, w), "CUDNN"])
    check_passes(*paddle(*PADDLE[name], np.float16), engines=["CUDNN"], threshold=1e-3)


def test_paddle_exhaustive_search():
    reference, x, w = paddle(*PADDLE["plain"])
    check_passes(reference, x, w, engines=["CUDNN"], exhaustive_search=True)
    workspace.FeedBlob("X", x)
    workspace.FeedBlob("W", w)
    stages = workspace.Explain(core.CreateOperator("Conv", ["X", "W"], "Y", kernel=3, exhaustive_search=True))
    assert {stage.algorithm for stage in stages} & {"DIRECT", "WINOGRAD"}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", PADDLE_DEPTHWISE)
def test_paddle_depthwise(name, fused):
    reference, x, w = paddle(*PADDLE_DEPTHWISE[name])
    engines = algorithms(reference, w)
    check_passes(reference, x, w, engines=engines, kind="DepthwiseConv", fuse_relu_before_depthwise_conv=fused)
    arguments = reference.arguments(w) | {"group": None, "fuse_relu_before_depthwise_conv": fused}
    op = core.CreateOperator("DepthwiseConv", ["X", "W"], "Y", engine="DEPTHWISE", **arguments)
    for i in (0, 1):
        kit.assertGradientChecks(CPU, op, [x, w], i, [0])


# MegEngine's grouped 3x3 cases, on 2 images of 7x7: channels, filters, geometry.
MEGENGINE = {
    "plain": (64, 32, planar(group=2)),
    "pad": (32, 64, planar(pad=1, group=4)),
    "stride": (32, 64, planar(stride=2, group=8)),
    "dilation": (32, 64, planar(dilation=2, group=8)),
}


@pytest.mark.parametrize("name", MEGENGINE)
def test_megengine_groups(name):
    channels, filters, reference = MEGENGINE[name]
    x, w = random(2, channels, 7, 7), random(filters, channels // reference.group, 3, 3)
    check_passes(reference, x, w, engines=[*algorithms(reference, w), "CUDNN"])


@pytest.mark.parametrize("side", [8, 9, 32, 33, 128, 129])
@pytest.mark.parametrize("group", [2, 3])
def test_megengine_pointwise_groups(group, side):
    x, w = random(2, 192, side, side), random(192 // group, 192 // group, 1, 1)
    if len(w) % group:  # 64 filters in 3 groups: MegEngine rounds down to 21 in each
        w = w[: len(w) // group * group]
    parts = zip(np.split(x.astype(np.float64), group, axis=1), np.split(w[:, :, 0, 0], group), strict=True)
    y = np.concatenate([np.einsum("nchw,mc->nmhw", *part, optimize=True) for part in parts], axis=1)
    for engine in ("NUMPY", "DIRECT"):
        op = core.CreateOperator("Conv", ["X", "W"], "Y", kernel=1, group=group, engine=engine)
        kit.assertReferenceChecks(CPU, op, [x, w], lambda *_: [y])
        kit.assertAlgorithm(CPU, op, [x, w], engine)


@pytest.mark.parametrize("order", ["NHWC", "NCHW"])
@pytest.mark.parametrize("name", [*MEGENGINE, "depthwise"])
def test_int8_is_exact(name, order):
    channels, filters, reference = MEGENGINE.get(name, (8, 16, planar(pad=1, group=8)))
    rng = np.random.default_rng(0)
    x = rng.integers(-128, 128, (2, channels, 7, 7), np.int8)
    w = rng.integers(-128, 128, (filters, channels // reference.group, 3, 3), np.int8)
    x[0], w[0], w[1] = -128, -128, 127
    b = rng.integers(-(2**30), 2**30, filters, np.int32)
    y = in_order(reference.forward(x, w, b).astype(np.int32), order)
    op = core.CreateOperator("Conv", ["X", "W", "b"], "Y", order=order, **reference.arguments(w))
    [out] = kit.assertReferenceChecks(CPU, op, [in_order(array, order) for array in (x, w, b)], lambda *_: [y])
    assert out.dtype == np.int32


def test_int8_is_exact_up_to_the_longest_sum_that_fits():
    op = core.CreateOperator("Conv", ["X", "W"], "Y", kernel=1)
    x = np.full((1, 131072, 1, 1), -128, np.int8)
    kit.assertRunOpRaises(CPU, op, [x, x], exception=RuntimeError, regexp="may overflow int32")
    x[0, 1] = -127
    kit.assertReferenceChecks(CPU, op, [x[:, 1:]] * 2, lambda *_: [131070 * 128**2 + 127**2])


@pytest.mark.parametrize(
    ("kind", "shapes", "arguments", "message"),
    [
        ("Conv", [(1, 4, 5, 5), (4, 4, 3, 3)], {"group": 0}, "group=0 must divide"),
        ("Conv", [(1, 4, 5, 5), (0, 4, 3, 3)], {}, "W is empty"),
        ("Conv", [(1, 4, 5, 5), (4, 4, 3)], {}, r"the kernel \(3,\), not \(3, 3\)"),
        ("Conv", [(4, 5), (4, 4, 3, 3)], {}, "at least 3 dimensions"),
        ("Conv", [(1, 4, 0, 5), (4, 4, 3, 3)], {"pad": 2}, "spatial size of 0"),
        ("DepthwiseConv", [(1, 4, 5, 5), (4, 2, 3, 3)], {"group": 2}, "equal the 4 channels"),
        ("DepthwiseConv", [(1, 4, 5, 5), (6, 1, 3, 3)], {}, "must divide the 6 filters"),
        ("ConvBackwardData", [(1, 4, 5, 5), (2, 4, 3, 3), (1, 2, 4, 4)], {}, r"dY must have the shape \(1, 2, 3, 3\)"),
        ("ConvGradient", [(1, 4, 5, 5), (2, 4, 3, 3), (2, 2, 3, 3)], {}, "dY must have the shape"),
        ("ConvTranspose", [(1, 4, 2, 2), (4, 2, 3, 3)], {"pad": 2}, "leave nothing"),
        ("ConvTranspose", [(1, 4, 2, 2), (2, 4, 3, 3)], {}, "filters for 2"),
    ],
)
def test_impossible_shapes_are_refused(kind, shapes, arguments, message):
    op = core.CreateOperator(kind, ["X", "W", "dY"][: len(shapes)], "out", kernel=3, **arguments)
    kit.assertRunOpRaises(CPU, op, [random(*shape) for shape in shapes], exception=RuntimeError, regexp=message)


@pytest.mark.parametrize("dtypes", ["f4 f8 f4", "i1 f4 f4", "i1 i1 i1", "i4 i4 i4"])
def test_mixed_types_are_refused(dtypes):
    inputs = map(np.ones, [(1, 1, 3, 3), (1, 1, 3, 3), 1], dtypes.split())
    op = core.CreateOperator("Conv", ["X", "W", "b"], "Y", kernel=3)
    kit.assertRunOpRaises(CPU, op, [*inputs], exception=RuntimeError, regexp="one floating-point type|an int32 b")
