"""Sums of bytes are exact, with VNNI and without."""

import numpy as np
import pytest
from helpers.convolution_reference import Convolution, in_order
from helpers.narrow import TARGETS, checked, planned, random_layer
from hypothesis import given
from hypothesis import strategies as st

from minifw import core


def random_bytes(rng, shape, dtype):
    """Half of them are at the ends of the range, where saturating instructions go wrong."""
    limits = np.iinfo(dtype)
    ends = rng.choice([limits.min, limits.max], shape)
    return np.where(rng.random(shape) < 0.5, ends, rng.integers(limits.min, limits.max + 1, shape)).astype(dtype)


@pytest.mark.parametrize("name", TARGETS)
@given(seed=st.integers(0, 2**32))
def test_a_convolution_of_bytes_is_exact(name, seed):
    rng = np.random.default_rng(seed)
    reference, x_shape, w_shape = random_layer(rng)
    x, w = (random_bytes(rng, shape, rng.choice(["u1", "i1"])) for shape in (x_shape, w_shape))
    zeros = {"X_zero": random_bytes(rng, (), x.dtype), "W_zero": random_bytes(rng, rng.choice([1, len(w)]), w.dtype)}
    zeros = {port: zero for port, zero in zeros.items() if rng.random() < 0.6}
    w_zero = np.reshape(zeros.get("W_zero", 0), (-1, *[1] * (w.ndim - 1)))
    expected = reference.forward(x.astype(int) - zeros.get("X_zero", 0), w.astype(int) - w_zero)

    order = rng.choice(["NCHW", "NHWC"])
    net = core.Net("net")
    arguments = reference.arguments(w) | ({"given": [*zeros]} if zeros else {})
    net.ConvInteger(["x", "w", *zeros], "y", order=order, engine=rng.choice(["", "DIRECT", "WINOGRAD"]), **arguments)
    with checked(name):
        ws, _ = planned(net, x=in_order(x, order), w=in_order(w, order), **zeros)
    np.testing.assert_array_equal(ws.fetch("y"), in_order(expected, order).astype("i4"), strict=True)


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(("dtype", "zero"), [("u1", 0), ("u1", 255), ("i1", 127)])
def test_the_longest_sum_of_the_largest_products_is_exact(name, dtype, zero):
    terms = 33025
    b = np.full((terms, 3), np.iinfo(dtype).max if zero == 0 else np.iinfo(dtype).min, dtype)
    net = core.Net("net")
    net.MatMulInteger(["a", "b", "a_zero", "b_zero"], "y")
    with checked(name):
        ws, _ = planned(net, a=np.full((2, terms), 255, "u1"), b=b, a_zero=np.uint8(0), b_zero=np.array(zero, dtype))
    np.testing.assert_array_equal(ws.fetch("y"), np.full((2, 3), terms * 255 * (255 if zero == 0 else -255)))


@pytest.mark.parametrize(
    ("channels", "size", "weight", "algorithm"),
    [
        (18, 21, np.uint8(255), "WINOGRAD"),
        (916, 4, np.uint8(255), "WINOGRAD"),
        (918, 4, np.uint8(255), "DIRECT"),
        (1826, 3, np.int8(-128), "WINOGRAD"),
        (1828, 3, np.int8(-128), "DIRECT"),
    ],
)
def test_winograd_takes_the_sums_that_it_holds_exactly(channels, size, weight, algorithm):
    x = np.full((1, channels, size, size), 255, "u1")
    w = np.full((100, channels, 3, 3), weight)
    net = core.Net("net")
    net.ConvInteger(["x", "w"], "y", pad=1, engine="WINOGRAD")
    with checked("avx2"):
        ws, stages = planned(net, x=x, w=w)
    assert [stage.algorithm for stage in stages if "int16 pairs" in stage.detail] == [algorithm]
    np.testing.assert_array_equal(ws.fetch("y"), Convolution([1, 1], [1] * 4, [1, 1]).forward(x, w))


def test_a_tap_that_meets_only_padding_adds_nothing():
    net = core.Net("net")
    net.ConvInteger(["x", "w", "zero", "zero"], "y", pads=[1, 0], strides=[2])
    ws, _ = planned(net, x=np.uint8([[[2]]]), w=np.uint8([[[9]]]), zero=np.uint8(120))
    assert ws.fetch("y").tolist() == [[[0]]]
