"""Pooling, Im2Col and Col2Im against loops over their windows."""

import numpy as np
import pytest
from helpers.convolution_reference import in_order
from hypothesis import given, settings
from hypothesis import strategies as st

from minifw import core
from minifw.testing import hypothesis_test_util as hu

kit, CPU = hu.HypothesisTestCase(), hu.cpu_do
orders = st.sampled_from(["NCHW", "NHWC"])
engines = pytest.mark.parametrize(("engine", "examples"), [("NUMPY", 40), ("", 4)])


@st.composite
def windows(draw, dilation=1):
    """Images with many ties, the arguments of a window, and for each output pixel its taps and their positions."""
    rank, axes = draw(st.sampled_from([2, 1, 3])), []
    for _ in range(rank):
        taps, stride, gap = draw(st.integers(1, 4)), draw(st.integers(1, 3)), draw(st.integers(1, dilation))
        head, tail = (draw(st.integers(0, taps - 1 if dilation == 1 else 3)) for _ in range(2))
        span = gap * (taps - 1) + 1
        size = max(span - head - tail, 1) + draw(st.integers(0, 6 // rank))
        axes.append((size, taps, stride, gap, head, tail, (size + head + tail - span) // stride + 1))
    sizes, kernel, strides, gaps, heads, tails, outputs = zip(*axes, strict=True)
    x = np.random.default_rng(sizes).integers(-3, 3, (draw(st.sampled_from([2, 1, 0])), 3, *sizes)).astype(np.float32)
    contents = {}
    for pixel in np.ndindex(outputs):
        places = [np.multiply(pixel, strides) + np.multiply(tap, gaps) - heads for tap in np.ndindex(kernel)]
        contents[pixel] = {t: tuple(p) for t, p in enumerate(places) if all(p >= 0) and all(p < sizes)}
    return x, {"kernels": kernel, "strides": strides, "dilations": gaps, "pads": heads + tails}, outputs, contents


def check(kind, x, y, dx, order, **arguments):
    """`dx` is the gradient when y is its own."""
    op = core.CreateOperator(kind, "X", "Y", order=order, **arguments)
    x, y, dx = (in_order(array, order) for array in (x, y, dx))
    kit.assertReferenceChecks(CPU, op, [x], lambda _: [y], output_to_grad="Y", grad_reference=lambda *_: [dx])


@engines
def test_max_pool_gives_the_gradient_to_the_first_maximum(engine, examples):
    @settings(max_examples=examples)
    @given(windows(), orders, st.sampled_from([2, np.nan, -np.inf]))
    def run(case, order, special):
        x, arguments, outputs, contents = case
        x = np.where(x == 0, np.float32(special), x)
        y, dx = np.zeros(x.shape[:2] + outputs), np.zeros(x.shape)
        for image in np.ndindex(x.shape[:2]):
            for pixel, places in contents.items():
                places = [image + place for place in places.values()]
                first = places[np.argmax([x[place] for place in places])]
                y[image + pixel] = x[first]
                dx[first] += x[first]
        check("MaxPool", x, y, dx, order, engine=engine, **arguments)

    run()


@engines
def test_average_pool(engine, examples):
    @settings(max_examples=examples)
    @given(windows(), orders, st.booleans())
    def run(case, order, with_pad):
        x, arguments, outputs, contents = case
        y, dx = np.zeros(x.shape[:2] + outputs), np.zeros(x.shape)
        for pixel, places in contents.items():
            count = np.prod(arguments["kernels"]) if with_pad else len(places)
            y[..., *pixel] = sum(x[..., *place] for place in places.values()) / count
            for place in places.values():
                dx[..., *place] += y[..., *pixel] / count
        check("AveragePool", x, y, dx, order, engine=engine, count_include_pad=with_pad, **arguments)

    run()


@engines
def test_im2col_and_col2im(engine, examples):
    @settings(max_examples=examples)
    @given(windows(dilation=3), orders)
    def run(case, order):
        x, arguments, outputs, contents = case
        taps = np.prod(arguments["kernels"])
        columns, dx = np.zeros((*x.shape[:2], taps, *outputs)), np.zeros(x.shape)
        for pixel, places in contents.items():
            for tap, place in places.items():
                columns[..., tap, *pixel] = x[..., *place]
                dx[..., *place] += x[..., *place]
        columns = columns if order == "NCHW" else columns.swapaxes(1, 2)
        check("Im2Col", x, columns.reshape(len(x), 3 * taps, *outputs), dx, order, engine=engine, **arguments)

    run()


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_col2im_gradient(order):
    arguments = {"kernel": 2, "stride": 2, "dilation": 2, "pad": 1, "order": order}
    x = np.zeros((2, 3, 5, 4), np.float32)
    [columns] = hu.runOpOnInput(CPU, core.CreateOperator("Im2Col", "X", "columns", **arguments), [x])
    columns = np.random.default_rng(0).normal(size=columns.shape).astype(np.float32)
    kit.assertGradientChecks(
        CPU, core.CreateOperator("Col2Im", ["columns", "X"], "Y", **arguments), [columns, x], 0, [0]
    )


@pytest.mark.parametrize(
    ("kind", "shapes", "arguments", "message"),
    [
        ("MaxPool", [(1, 1, 6, 6)], {"kernel": 1, "stride": 3, "legacy_pad": 3}, "last window would be empty"),
        ("MaxPool", [(1, 1, 6, 6)], {"kernel": 9999, "stride": 9999, "pad": 9998}, "far larger"),
        ("MaxPool", [(1, 1, 6, 6)], {"global_pooling": 1, "stride": 2}, "no stride or pad"),
        ("MaxPoolGradient", [(1, 1, 4, 4), (1, 1, 3, 3), (1, 1, 2, 2)], {"kernel": 2}, "dY must have the shape"),
        ("AveragePoolGradient", [(1, 1, 4, 4), (1, 1, 2, 2), (1, 1, 2, 2)], {"kernel": 2}, "Y must have the shape"),
        ("Col2Im", [(1, 4, 2, 2), (1, 1, 4, 4)], {"kernel": 2}, r"columns must have the shape \(1, 4, 3, 3\)"),
        ("Im2Col", [(1, 1, 4, 4)], {"kernel": 2, "pad": 1 << 22}, "the limit is"),
    ],
)
def test_impossible_windows_are_refused(kind, shapes, arguments, message):
    op = core.CreateOperator(kind, ["a", "b", "c"][: len(shapes)], "out", **arguments)
    inputs = [np.ones(shape, np.float32) for shape in shapes]
    kit.assertRunOpRaises(CPU, op, inputs, exception=RuntimeError, regexp=message)
