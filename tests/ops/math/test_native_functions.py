"""Compiled functions over the whole range of their types, against float64 and Python's integers."""

import math
import operator

import numpy as np
import pytest
from helpers.recordings import WAYS, run

from minifw.codegen import target
from minifw.core import CreateOperator

every_way = pytest.mark.parametrize("way", WAYS)
SPECIAL = [0, np.inf, np.nan, 1, 0.5, 2, 3, 2.5, 1e-45, 3.4e38, 89.2, 1 - 2**-24, 1 + 2**-23, 2**24 + 2]
NEAR_QUARTER_TURNS = [*(np.arange(1, 2000) * math.pi / 2), 16367173 * 2.0**72]
"""The last is the float32 that comes closest to a multiple of pi / 2."""


@pytest.fixture(params=["host", "avx2", "sse4"])
def processor(request):
    chosen = target.named(request.param)
    if not target.runs_here(chosen):
        pytest.skip(f"this processor cannot run {request.param}")
    with target.using(chosen):
        yield


def apply(kind, *inputs, way="created", **arguments):
    feeds = {f"x{i}": x for i, x in enumerate(inputs)}
    return run([CreateOperator(kind, list(feeds), "y", **arguments)], feeds, way).fetch("y")


def signed(numbers):
    return np.concatenate([np.float32(numbers), -np.float32(numbers)])


def any_floats(seed, count=30_000):
    """Half with any bits, and half of ordinary size."""
    rng = np.random.default_rng(seed)
    with np.errstate(invalid="ignore"):
        bits = rng.integers(0, 2**32, count, "u4").view("f4") * 1
    return np.concatenate([bits, rng.standard_normal(count, "f4") * np.float32(10) ** rng.integers(-1, 3, count, "i1")])


def any_pairs():
    grid = [x.ravel() for x in np.meshgrid(signed(SPECIAL), signed(SPECIAL))]
    return [np.concatenate([x, any_floats(seed)]) for seed, x in enumerate(grid)]


def assert_within(y, function, inputs, ulps):
    """NaNs, infinities and the signs of zeros must be right."""
    with np.errstate(all="ignore"):
        exact = function(*(x.astype("f8") for x in inputs))
        rounded = exact.astype("f4")
        is_near = abs(y - exact) <= ulps * np.spacing(abs(rounded)).astype("f8")
    is_right = (is_near | (y == rounded)) & (np.signbit(y) == np.signbit(exact))
    wrong = ~np.where(np.isnan(exact), np.isnan(y), is_right)
    assert not wrong.any(), f"{[x[wrong][:3] for x in inputs]} give {y[wrong][:3]}, not {exact[wrong][:3]}"


@pytest.mark.parametrize(
    ("kind", "function", "ulps"),
    [
        ("Sin", np.sin, 1),
        ("Cos", np.cos, 1),
        ("Tan", np.tan, 3),
        ("Asin", np.arcsin, 4),
        ("Acos", np.arccos, 4),
        ("Atan", np.arctan, 3),
        ("Sinh", np.sinh, 4),
        ("Cosh", np.cosh, 4),
        ("Asinh", np.arcsinh, 5),
        ("Acosh", np.arccosh, 5),
        ("Atanh", np.arctanh, 5),
        ("Floor", np.floor, 0),
        ("Ceil", np.ceil, 0),
        ("Round", np.rint, 0),
        ("Reciprocal", np.reciprocal, 0.5),
    ],
)
def test_functions_of_any_float32(processor, kind, function, ulps):
    x = np.concatenate([any_floats(0), signed(SPECIAL), signed(NEAR_QUARTER_TURNS)])
    assert_within(apply(kind, x), function, [x], ulps)


def test_powers_are_rounded_almost_exactly(processor):
    a, b = any_pairs()
    assert_within(apply("Pow", a, b), np.power, [a, b], 0.51)
    assert_within(apply("Pow", abs(a), b), np.power, [abs(a), b], 0.51)


def test_remainders_are_exact_however_large_the_quotient(processor):
    a, b = any_pairs()
    assert_within(apply("Mod", a, b), np.fmod, [a, b], 0)
    assert_within(apply("Mod", a, b, sign_follow_divisor=1), np.remainder, [a, b], 0)


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def extreme_pairs(dtype):
    limits = np.iinfo(dtype)
    numbers = [limits.min, limits.min + 1, limits.max, limits.max - 1, limits.max // 3, -7, -2, -1, 0, 1, 2, 7]
    values = np.array([n for n in numbers if n >= limits.min], dtype)
    return [x.ravel() for x in np.meshgrid(values, values[values != 0])]


def by_python(function, a, b):
    return np.array([function(p, q) % 2**64 for p, q in zip(a.tolist(), b.tolist(), strict=True)], "u8").astype(a.dtype)


@every_way
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "i4", "i8", "u8"])
def test_integer_division_is_exact(dtype, way):
    a, b = extreme_pairs(dtype)
    assert np.array_equal(apply("Div", a, b, way=way), by_python(truncated, a, b))
    assert np.array_equal(apply("Mod", a, b, way=way), by_python(lambda p, q: p - truncated(p, q) * q, a, b))
    assert np.array_equal(apply("Mod", a, b, way=way, sign_follow_divisor=1), by_python(operator.mod, a, b))


@every_way
def test_integer_powers_wrap_around(way):
    a, b = extreme_pairs("i8")
    a, b = a[b > 0], b[b > 0]
    assert np.array_equal(apply("Pow", a, b, way=way), by_python(lambda p, q: pow(p, q, 2**64), a, b))


@every_way
@pytest.mark.parametrize(
    ("kind", "a", "b", "message"),
    [
        ("Div", [-(2**63), 1], [-1, 0], "B holds a 0"),
        ("Mod", np.uint8([5]), np.uint8([0]), "B holds a 0"),
        ("Pow", [0], [-1], "no negative power"),
        ("Pow", np.int8([2]), np.float32([7]), "does not fit int8"),
    ],
)
def test_integers_without_a_result_are_refused(kind, a, b, message, way):
    with pytest.raises(RuntimeError, match=message):
        apply(kind, np.array(a), np.array(b), way=way)


@pytest.mark.parametrize("shape", [(700, 301), (3, 5000, 21), (1, 100_000)])
def test_running_sums_add_in_order(shape):
    x = np.random.default_rng(0).standard_normal(shape, "f4")
    assert np.array_equal(apply("CumSum", x, axis=1), np.add.accumulate(x, 1))


@every_way
def test_the_logarithm_of_a_sum_rises_from_either_zero(way):
    op = CreateOperator("ReduceLogSumGradient", ["dy", "x", "y"], "dx", axes=[1])
    inputs = {"dy": np.ones((2, 1), "f"), "x": np.float32([[0.0], [-0.0]]), "y": np.full((2, 1), -np.inf, "f")}
    assert run([op], inputs, way).fetch("dx").tolist() == [[np.inf], [np.inf]]
