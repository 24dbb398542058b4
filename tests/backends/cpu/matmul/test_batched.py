"""The batched product, at ragged sizes and in every layout."""

import numpy as np
import pytest

from minifw import core
from minifw.workspace import Predictor


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_random_products(dtype):
    rng = np.random.default_rng(0)
    for _ in range(40):
        rows, depth, columns = (int(rng.choice([1, 2, 5, 6, 7, 16, 33, 70, 131])) for _ in range(3))
        net = core.Net("product")
        arrays = []
        factors = []
        for name, sides in [("a", (rows, depth)), ("b", (depth, columns))]:
            shape = (*(int(rng.choice([1, n])) for n in (2, 3)), *sides)
            order = rng.permutation(4)
            factors.append(rng.integers(-3, 4, shape).astype(dtype))
            arrays.append(factors[-1].transpose(order).copy())
            net.Transpose(name, f"{name}_t", axes=np.argsort(order).tolist())
        net.BatchMatMul(["a_t", "b_t"], "y", broadcast=1)
        [y] = Predictor(core.Net("init"), net, inputs=["a", "b"]).run(arrays)
        np.testing.assert_array_equal(y, factors[0] @ factors[1], strict=True)


def test_a_long_sum_is_cut():
    net = core.Net("product")
    net.BatchMatMul(["a", "b"], "y")
    depth = 300_001
    [y] = Predictor(core.Net("init"), net, inputs=["a", "b"]).run(
        [np.full((2, 1, depth), 0.1, "f"), np.ones((2, depth, 1), "f")]
    )
    np.testing.assert_allclose(y, 0.1 * depth, rtol=2e-4)
