"""The kernels of the matrix product, for each way in which its factors may lie, against float64 products."""

import numpy as np
import pytest

from minifw import core, workspace
from minifw.codegen import target

SIZES = [(1, 7, 3), (5, 300, 70), (131, 1030, 33), (200, 2053, 17), (70, 9, 1), (260, 40, 530)]
"""Rows, depth and columns: gathered and packed panels, one slab and several, a prime depth, and ragged edges."""


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
@pytest.mark.parametrize("trans_a", [0, 1])
@pytest.mark.parametrize("trans_b", [0, 1])
def test_every_layout_of_the_factors(ws, rows, depth, columns, trans_a, trans_b):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((rows, depth), "f"), rng.standard_normal((depth, columns), "f")
    ws.feed("a", a.T if trans_a else a)
    ws.feed("b", b.T if trans_b else b)
    net = core.Net("product")
    net.MatMul(["a", "b"], "y", trans_a=trans_a, trans_b=trans_b)
    with target.using(target.named(checked=True)):
        ws.create_net(net).run()
        assert any(stage.detail.endswith("matmul") for stage in workspace.Explain(net))
    expected = a.astype("d") @ b
    assert np.linalg.norm(ws.fetch("y") - expected) < 1e-6 * np.linalg.norm(expected)


def test_gelu_is_all_in_the_epilogue_of_fc(ws):
    for name, shape in {"x": (128, 256), "w": (1024, 256), "b": 1024}.items():
        ws.feed(name, np.ones(shape, "f"))
    net = core.Net("layer")
    net.Gelu(net.FC(["x", "w", "b"], "h"), "y")
    [stage] = workspace.Explain(net, created=True)
    assert (stage.operators, stage.memory) == (("FC", "Gelu"), 128 * 1024 * 4)


@pytest.mark.parametrize("stride", [1, 2])
def test_an_image_of_one_pixel_gets_its_gradient_from_the_middle_tap(ws, stride):
    """Its windows are single pixels, as those of a product of matrices are, but its filter is no matrix."""
    rng = np.random.default_rng(0)
    w, dy = rng.standard_normal((4, 5, 3, 3), "f"), rng.standard_normal((2, 4, 1, 1), "f")
    for name, array in {"x": np.zeros((2, 5, 1, 1), "f"), "w": w, "dy": dy}.items():
        ws.feed(name, array)
    ws.run(
        core.CreateOperator("ConvBackwardData", ["x", "w", "dy"], "dx", kernel=3, pad=1, stride=stride, engine="DIRECT")
    )
    np.testing.assert_allclose(ws.fetch("dx")[..., 0, 0], dy[..., 0, 0] @ w[..., 1, 1], rtol=1e-5, atol=1e-6)


def predictor_of(kind, inputs, **arguments):
    net = core.Net("product")
    getattr(net, kind)(["a", "b"], "y", **arguments)
    init = core.Net("init")
    for name, array in inputs.items():
        init.GivenTensorFill([], name, shape=array.shape, values=array)
    return workspace.Predictor(init, net, inputs=[name for name in "ab" if name not in inputs])


@pytest.mark.parametrize("name", ["host", "avx2", "sse4"])
@pytest.mark.parametrize(("depth", "columns"), [(7, 64), (33, 203), (2050, 130)])
def test_a_row_or_two_get_the_bits_that_they_have_in_a_batch(depth, columns, name):
    """They take several panels abreast."""
    if not target.runs_here(chosen := target.named(name, checked=True)):
        pytest.skip(f"this processor cannot run {name}")
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((13, depth), "f"), rng.standard_normal((depth, columns), "f")
    with target.using(chosen):
        predictor = predictor_of("MatMul", {"b": b})
        one, two, every = (predictor.run([a[:rows]])[0] for rows in (1, 2, 13))
    np.testing.assert_allclose(every, a.astype("d") @ b, atol=1e-5 * abs(every).max())
    np.testing.assert_equal((one, two), (every[:1], every[:2]))


@pytest.mark.parametrize(("depth", "rows", "columns"), [(300, 256, 64), (131, 512, 193), (70, 768, 128), (200, 65, 21)])
def test_a_transposed_product_whose_factors_are_copied(depth, rows, columns):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (depth, width)).astype("f") for width in (rows, columns))
    with target.using(target.named(checked=True)):
        np.testing.assert_array_equal(predictor_of("MatMul", {}, trans_a=1).run([a, b])[0], a.T @ b)
