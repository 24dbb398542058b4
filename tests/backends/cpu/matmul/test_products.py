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
