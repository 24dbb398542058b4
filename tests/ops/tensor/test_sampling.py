"""Random fills and dropout have the right distributions, and repeat from a seed."""

import math

import numpy as np
import pytest
from helpers.recordings import WAYS, assert_matches, run

from minifw.core import CreateOperator, DataType, GradientRegistry

SHAPE = (200, 50, 4)


def draw(kind, way="once", seed=1, inputs=None, device=None, **arguments):
    op = CreateOperator(kind, list(inputs or ()), "y", random_seed=seed, **arguments)
    return run([op], inputs or {}, way, device=device).fetch("y")


def uniform(low, high):
    return lambda x: (x - low) / (high - low)


def normal(mean, std):
    return np.vectorize(lambda x: math.erfc((mean - x) / std / math.sqrt(2)) / 2)


FILLS = [
    ("UniformFill", {}, uniform(0, 1)),
    ("UniformFill", {"min": -3, "max": 5}, uniform(-3, 5)),
    ("XavierFill", {}, uniform(-math.sqrt(3 / 200), math.sqrt(3 / 200))),
    ("GaussianFill", {}, normal(0, 1)),
    ("GaussianFill", {"mean": 2, "std": 0.5}, normal(2, 0.5)),
    ("MSRAFill", {}, normal(0, math.sqrt(2 / 800))),
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("kind", "arguments", "distribution"), FILLS)
def test_distribution(kind, arguments, distribution, way):
    y = draw(kind, way, shape=SHAPE, **arguments)
    assert (y.shape, y.dtype) == (SHAPE, np.float32)
    ranks = distribution(np.sort(y, axis=None).astype("f8"))
    assert np.abs(ranks - np.linspace(0, 1, y.size)).max() < 1.95 / math.sqrt(y.size)  # Kolmogorov's test at 0.1%
    assert abs(np.corrcoef(y.flat[1:], y.flat[:-1])[0, 1]) < 4 / math.sqrt(y.size)


@pytest.mark.parametrize("kind", ["UniformFill", "XavierFill", "GaussianFill", "MSRAFill", "UniformIntFill"])
def test_a_seed_gives_the_same_numbers_everywhere(kind, cuda):
    y = draw(kind, shape=(8, 8))
    assert_matches(draw(kind, "created", shape=(8, 8)), y, "created", 1e-6)
    assert_matches(draw(kind, shape=(8, 8), device=cuda), y, "GPU", 1e-6)
    assert (draw(kind, seed=2, shape=(8, 8)) != y).any()
    assert (draw(kind, seed=None, shape=(8, 8)) != draw(kind, seed=None, shape=(8, 8))).any()


@pytest.mark.parametrize(("code", "dtype"), [(DataType.FLOAT16, "f2"), (DataType.DOUBLE, "f8")])
def test_other_float_types(code, dtype):
    assert_matches(draw("GaussianFill", shape=[9], dtype=code), draw("GaussianFill", shape=[9]).astype(dtype), "", 0)


@pytest.mark.parametrize("way", WAYS)
def test_integers_are_even_and_include_both_bounds(way):
    values, counts = np.unique(draw("UniformIntFill", way, shape=[40000], min=-1, max=2), return_counts=True)
    assert_matches(values, np.array([-1, 0, 1, 2], "i4"), "values")
    assert np.abs(counts - 10000).max() < 400
    wide = draw("UniformIntFill", way, shape=[40000], min=-(2**31), max=2**30 - 1)
    assert np.abs(np.bincount(wide % 3) - 40000 / 3).max() < 400
    assert wide.min() < -0.99 * 2**31 and 0.99 * 2**30 < wide.max() < 2**30


def test_bounds_from_inputs():
    inputs = {"shape": np.array([50, 2]), "min": np.int32(4), "max": np.int32(5)}
    assert set(draw("UniformIntFill", inputs=inputs, input_as_shape=1).flat) == {4, 5}
    assert draw("UniformIntFill", inputs=inputs | {"max": np.int32(3)}, input_as_shape=1).shape == (0, 2)


@pytest.mark.parametrize("way", WAYS)
def test_dropout_and_its_gradient_share_a_mask(way):
    x, dy = np.random.default_rng(0).standard_normal((2, 40000), "f4")
    op = CreateOperator("Dropout", "x", ["y", "mask"], ratio=0.25, is_test=0, random_seed=1)
    ws = run([op, *GradientRegistry.GetGradientForOp(op, ["dy"])[0]], {"x": x, "dy": dy}, way)
    mask = ws.fetch("mask")
    assert mask.mean() == pytest.approx(0.75, abs=0.01)
    assert_matches(ws.fetch("y"), np.where(mask, x / 0.75, 0), "y", 1e-6)
    assert_matches(ws.fetch("x_grad"), np.where(mask, dy / 0.75, 0), "dx", 1e-6)
