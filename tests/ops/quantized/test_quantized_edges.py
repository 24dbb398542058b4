"""The quantised operators at the ends of their ranges, and what they refuse. The examples have their usual results."""

import numpy as np
import pytest
from helpers.recordings import WAYS, run

from minifw.core import CreateOperator
from minifw.ops import OperatorError

every_way = pytest.mark.parametrize("way", WAYS)


def results(kind, *inputs, way="once", outputs=1, **arguments):
    fed = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs)}
    op = CreateOperator(kind, [*fed], [f"y{i}" for i in range(outputs)], **arguments)
    ws = run([op], fed, way)
    return [ws.fetch(name) for name in op.output]


@every_way
@pytest.mark.parametrize("by_reciprocal", [0, 1])
@pytest.mark.parametrize("dtype", ["u1", "i1", "i2"])
def test_what_does_not_fit_saturates_and_nan_is_the_least(way, by_reciprocal, dtype):
    x = np.float32([np.inf, 3e38, 1e10, -np.inf, -1e10, np.nan, -0.0])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    for scale, above, below in [(0.1, high, low), (-0.1, low, high)]:
        [y] = results("QuantizeLinear", x, np.float32(scale), np.array(7, dtype), way=way, by_reciprocal=by_reciprocal)
        assert y.tolist() == [above] * 3 + [below] * 2 + [low, 7]


@every_way
def test_a_scale_of_zero_saturates(way):
    [y] = results("QuantizeLinear", np.float32([1, -1, 0]), np.float32(0), np.int8(7), way=way)
    assert y.tolist() == [127, -128, -128]


@every_way
@pytest.mark.parametrize("shape", [(), (2, 3), (0, 3), (2, 0)])
def test_a_range_of_nothing_but_zero_has_the_scale_one(way, shape):
    y, scale, zero = results("DynamicQuantizeLinear", np.zeros(shape, "f4"), way=way, outputs=3)
    assert (y.shape, y.any(), scale.item(), zero.item()) == (shape, False, 1, 0)


@every_way
@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_dynamic_scale_shows_what_is_not_finite(way, special):
    _, scale, _ = results("DynamicQuantizeLinear", np.float32([[1, -2], [special, 0]]), way=way, outputs=3)
    np.testing.assert_equal(scale, special)


@every_way
@pytest.mark.parametrize(("rows", "terms", "columns"), [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_empty_products(way, batch, rows, terms, columns):
    a = np.ones((*batch, rows, terms), "u1")
    b = np.ones((*batch, terms, columns), "i1")
    [y] = results("MatMulInteger", a, b, np.uint8(3), np.int8(5), way=way)
    np.testing.assert_array_equal(y, np.zeros((*batch, rows, columns), "i4"), strict=True)


@every_way
@pytest.mark.parametrize("terms", [258, 259, 1001])
def test_batched_sums_are_exact_beyond_the_digits_of_float32(way, terms):
    rng = np.random.default_rng(0)
    a = rng.integers(254, 256, (2, 3, terms), "u1")
    b = rng.integers(-128, -126, (2, terms, 5), "i1")
    [y] = results("MatMulInteger", a, b, np.uint8(0), np.int8(127), way=way)
    np.testing.assert_array_equal(y, a.astype(int) @ (b.astype(int) - 127))


@every_way
def test_a_layer_whose_sums_exceed_int32(way):
    terms = 40_000
    x = np.full((1, terms), 255, "u1")
    [y] = results("QuantizedFC", x, np.float32(1), np.uint8(0), x, np.float32(0.5), way=way)
    assert y.item() == np.float32(terms * 255**2 / 2)


REALS = np.ones((2, 3), "f4")
BYTES = np.ones((2, 3), "u1")
SCALE = np.float32(1)
ZERO = np.uint8(0)
LONG = np.ones(33_026, "u1")


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "reason"),
    [
        ("QuantizeLinear", [REALS, np.ones(2, "f4")], {}, r"scale must be one number or \(3,\); got \(2,\)"),
        ("QuantizeLinear", [REALS, REALS], {"block_size": 2}, r"one number or \(2, 2\)"),
        ("QuantizeLinear", [REALS, REALS[0], ZERO], {}, "zero"),
        ("QuantizeLinear", [REALS, SCALE, np.int32(0)], {}, "zero must be uint8 or int8 or uint16 or int16"),
        ("DequantizeLinear", [BYTES, SCALE, np.int8(0)], {}, "zero must be uint8"),
        ("DequantizeLinear", [REALS, SCALE], {}, "X must be uint8"),
        ("MatMulInteger", [LONG, LONG], {}, "33026 products may overflow int32"),
        ("MatMulInteger", [BYTES, BYTES.T, BYTES[0]], {}, r"A_zero must be one number or \(2,\)"),
        ("ConvInteger", [BYTES[None], BYTES[None], BYTES[:, 0]], {}, "X_zero must be one number"),
        ("QuantizedFC", [BYTES, REALS[0], ZERO, BYTES, SCALE], {}, "X_scale must be one number"),
        ("QuantizedFC", [BYTES, SCALE, ZERO, BYTES, SCALE, np.ones(2, "i8")], {}, "b must be float32 or int32"),
    ],
)
def test_refusals(kind, inputs, arguments, reason):
    with pytest.raises(OperatorError, match=reason):
        results(kind, *inputs, **arguments)
