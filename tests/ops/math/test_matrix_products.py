"""FC, MatMul and BatchMatMul against float64 products."""

from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from minifw import core
from minifw.testing import hypothesis_test_util as hu

kit, CPU = hu.HypothesisTestCase(), hu.cpu_do
sides = st.lists(st.integers(1, 3), min_size=1, max_size=2)


def random(*shape, dtype=np.float32):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(dtype)


def check(kind, inputs, y, threshold=1e-4, **arguments):
    op = core.CreateOperator(kind, ["A", "B", "C"][: len(inputs)], "Y", **arguments)
    [out] = kit.assertReferenceChecks(CPU, op, inputs, lambda *_: [y], threshold=threshold)
    assert (out.shape, out.dtype) == (y.shape, inputs[0].dtype)
    for i in range(len(inputs)):
        kit.assertGradientChecks(CPU, op, inputs, i, [0])
    return op


def check_fc(rows, k, n, transposed, dtype, **arguments):
    w_shape, axis_w = ((*k, *n), len(k)) if transposed else ((*n, *k), len(n))
    x, w, b = random(*rows, *k, dtype=dtype), random(*w_shape, dtype=dtype), random(prod(n), dtype=dtype)
    matrix = w.reshape(prod(k), -1) if transposed else w.reshape(-1, prod(k)).T
    y = x.astype(np.float64).reshape(*rows, prod(k)) @ matrix + b
    kind, threshold = "FCTransposed" if transposed else "FC", {2: 1e-3, 4: 1e-5, 8: 1e-13}[x.itemsize]
    return check(kind, [x, w, b], y, threshold, axis=len(rows), axis_w=axis_w, **arguments), [x, w, b]


@given(st.lists(st.integers(0, 3), max_size=2), sides, sides, st.booleans(), st.sampled_from(["f4", "f2", "f8"]))
def test_fc(rows, k, n, transposed, dtype):
    check_fc(rows, k, n, transposed, dtype, engine="NUMPY")


@pytest.mark.parametrize("transposed", [False, True])
def test_fc_runs_on_the_register_tile(transposed):
    op, inputs = check_fc([7], [19, 1, 1], [21], transposed, "f4", engine="DIRECT")
    kit.assertAlgorithm(CPU, op, inputs, "DIRECT")
    gradient = core.CreateOperator(
        f"{op.type}Gradient", ["A", "B", "dY"], ["dB", "dC", "dA"], arg=op.arg, engine="DIRECT"
    )
    kit.assertAlgorithm(CPU, gradient, [*inputs[:2], random(7, 21)], "DIRECT")


@pytest.mark.parametrize("transposed", [False, True])
def test_fc_takes_the_hints_for_tensor_cores(transposed):
    kit.assertAlgorithm(
        CPU, *check_fc([8], [16], [8], transposed, "f2", engine="TENSORCORE", float16_compute=1), "NUMPY"
    )


@given(sides, sides, sides, st.booleans(), st.booleans())
def test_matmul_flattens_at_its_axes(m, k, n, trans_a, trans_b):
    (a_rows, a_columns), (b_rows, b_columns) = (k, m) if trans_a else (m, k), (n, k) if trans_b else (k, n)
    a, b = random(*a_rows, *a_columns), random(*b_rows, *b_columns)
    subscripts = f"{'km' if trans_a else 'mk'},{'nk' if trans_b else 'kn'}->mn"
    y = np.einsum(subscripts, a.reshape(prod(a_rows), -1), b.reshape(prod(b_rows), -1), dtype=np.float64)
    check("MatMul", [a, b], y, trans_a=trans_a, trans_b=trans_b, axis_a=len(a_rows), axis_b=len(b_rows), engine="NUMPY")


@settings(max_examples=40)
@given(
    mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=3), st.booleans(), st.booleans()
)
def test_batch_matmul_broadcasts_as_numpy_does(shapes, trans_a, trans_b):
    a, b = (random(*shape) for shape in shapes.input_shapes)
    inputs = [x.mT if transposed and x.ndim > 1 else x for x, transposed in ((a, trans_a), (b, trans_b))]
    y = np.atleast_1d(a.astype(np.float64) @ b)
    check("BatchMatMul", inputs, y, trans_a=trans_a, trans_b=trans_b, broadcast=1, engine="NUMPY")


def test_batch_matmul_on_every_algorithm():
    a, b = random(2, 3, 4), random(2, 5, 4)
    check("BatchMatMul", [a, b], a.astype(np.float64) @ b.mT, trans_b=1)


def test_a_vector_has_no_gradient_without_broadcast():
    with pytest.raises(RuntimeError, match="with a vector needs broadcast=1"):
        check("BatchMatMul", [random(4), random(4, 4)], random(4) @ random(4, 4), engine="NUMPY")


@pytest.mark.parametrize(
    ("kind", "shapes", "arguments", "message"),
    [
        ("FC", [(2, 3), (4, 3), (1, 4)], {}, r"b must have the shape \(4,\)"),
        ("FC", [(2, 3), (4, 3), (4,)], {"axis": 2}, "axis=2 is out of range"),
        ("FC", [(0, 5), (4, 3), (4,)], {}, "rows of 5"),
        ("FCGradient", [(2, 3), (4, 3), (4, 2)], {}, "dY must have the shape"),
        ("MatMul", [(2, 3), (3, 4), (2, 2, 3)], {}, "cannot take the shape"),
        ("BatchMatMul", [(2, 3, 4), (4, 5)], {}, "needs broadcast=1"),
        ("BatchMatMul", [(2, 3, 4), (3, 4, 5)], {"broadcast": 1}, "do not broadcast"),
        ("BatchMatMul", [(), (3,)], {}, "at least 1 dimension"),
    ],
)
def test_impossible_shapes_are_refused(kind, shapes, arguments, message):
    op = core.CreateOperator(kind, ["A", "B", "C"][: len(shapes)], ["Y", "Z"][: 1 + ("Gradient" in kind)], **arguments)
    kit.assertRunOpRaises(CPU, op, [random(*shape) for shape in shapes], exception=RuntimeError, regexp=message)
