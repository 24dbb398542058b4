"""The definitions of the normalisations are as accurate as their kernels."""

import numpy as np
import pytest
from helpers.recordings import WAYS, run

from minifw.core import CreateOperator

ONES, ZEROS = np.ones(4, "f"), np.zeros(4, "f")
FEEDS = {"scale": ONES, "bias": ZEROS, "mean": ZEROS, "var": ONES}
BATCH_NORM = ["x", "scale", "bias", "mean", "var"], ["y", "mean", "var", "saved_mean", "inv_std"]
NORMS = {
    "SpatialBN": (*BATCH_NORM, {"is_test": False, "order": "NHWC"}, (0, 1, 2)),
    "InstanceNorm": (["x", "scale", "bias"], ["y"], {"order": "NHWC"}, (1, 2)),
    "GroupNorm": (["x", "scale", "bias"], ["y"], {"group": 1, "order": "NHWC"}, (1, 2, 3)),
    "LayerNorm": (["x"], ["y", "saved_mean", "std"], {}, (1, 2, 3)),
}
pytestmark = pytest.mark.parametrize("way", WAYS)


def normalised(kind, x, way):
    inputs, outputs, arguments, _ = NORMS[kind]
    return run([CreateOperator(kind, inputs, outputs, **arguments)], {"x": x, **FEEDS}, way).fetch("y")


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("value", [2345.678, 65432.1])
def test_a_constant_normalises_to_zero(kind, value, way):
    assert not normalised(kind, np.full((5, 9, 7, 4), value, "f"), way).any()


@pytest.mark.parametrize("kind", NORMS)
def test_a_large_mean_costs_no_more_than_its_own_rounding(kind, way):
    x = np.random.default_rng(0).normal(1000, 1, (2, 200, 200, 4)).astype("f")
    wide, axes = x.astype("d"), NORMS[kind][3]
    expected = (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + 1e-5)
    np.testing.assert_allclose(normalised(kind, x, way), expected, rtol=0, atol=np.spacing(np.float32(1000)))


def test_a_long_sum_of_gradients_keeps_its_digits(way):
    dy = np.full((2, 400, 400, 4), 0.1, "f")
    op = CreateOperator("SpatialBNGradient", ["dy", "scale", "dy", "mean", "var"], ["dx", "ds", "db"], order="NHWC")
    np.testing.assert_allclose(run([op], {"dy": dy, **FEEDS}, way).fetch("db"), 32000, rtol=1e-4)
