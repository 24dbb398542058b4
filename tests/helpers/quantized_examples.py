"""Quantising, and layers of bytes. Scales are powers of 2, so that every result is exact."""

import numpy as np

from helpers.convolution_reference import Convolution
from helpers.operator_examples import example, ints, real, rng

ONLY_FLOAT32 = ("DynamicQuantizeLinear", "QuantizedConv", "QuantizedFC")


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def scales(*shape, dtype="f8"):
    return np.array(2.0 ** rng.integers(-6, -3, shape), dtype)


def rounded(x, scale, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(x / scale) + zero, limits.min, limits.max).astype(zero.dtype)


def less(x, zero):
    return x.astype(int) - zero


def in_blocks(numbers):
    return numbers.repeat(2, axis=1)[:, :5]


TIES = np.arange(-5, 6) / 4
example("QuantizeLinear", [TIES, np.array(0.5)], lambda x, scale: rounded(x, scale, np.uint8(0)))
example("QuantizeLinear", [TIES, np.array([0.5]), np.array(3, "i1")], rounded)
example("DequantizeLinear", [ints(-60_000, 7), scales()], lambda x, scale: x * scale)
for dtype in ("u1", "i1", "u2", "i2"):
    example("QuantizeLinear", [4 * real(4, 3), scales(3), integers(dtype, 3)], rounded)
    example("QuantizeLinear", [real(4, 3), scales(), integers(dtype)], rounded, by_reciprocal=1)
    inputs = [integers(dtype, 3, 4), scales(3), integers(dtype, 3)]
    example("DequantizeLinear", inputs, lambda x, scale, zero: (less(x.T, zero) * scale).T, axis=-2)
blocked = [scales(2, 3), integers("i1", 2, 3)]
example("QuantizeLinear", [real(2, 5), *blocked], lambda x, *xs: rounded(x, *map(in_blocks, xs)), block_size=2)
inputs = [integers("i1", 2, 5), *blocked]
example("DequantizeLinear", inputs, lambda x, s, zero: less(x, in_blocks(zero)) * in_blocks(s), block_size=2)

for elements, scale, zero in [([-10, 3.3, 117.5], 0.5, 20), ([255, 7.5], 1, 0), ([-510, -3], 2, 255), ([0, 0], 1, 0)]:
    numbers = np.float32(scale), np.uint8(zero)
    example(
        "DynamicQuantizeLinear",
        [np.float32(elements)],
        lambda x, numbers=numbers: (rounded(x, *numbers), *numbers),
        outputs=["y", "scale", "zero"],
    )

WINDOW = Convolution([2, 1], [1, 0, 1, 2], [1, 2], group=2)


def window_sums(x, w, x_zero=0, w_zero=0):
    return WINDOW.forward(less(x, x_zero), less(w.T, w_zero).T).astype("i4")


def matrix_sums(a, b, a_zero=0, b_zero=0):
    return (less(a, a_zero) @ less(b, b_zero)).astype("i4")


def scaled_windows(x, x_scale, x_zero, w, w_scale, b, w_zero):
    return ((window_sums(x, w, x_zero, w_zero).T + b[:, None]) * (x_scale * w_scale)[:, None]).T.astype("f4")


def scaled_rows(x, x_scale, x_zero, w, w_scale, b):
    return (matrix_sums(x.reshape(2, 6), w.T, x_zero) * (x_scale * w_scale) + b).astype("f4")


for x_type, w_type in [("u1", "i1"), ("i1", "u1")]:
    x = integers(x_type, 2, 6, 5, 4)
    w = integers(w_type, 4, 3, 3, 2)
    x_zero = integers(x_type)
    w_zero = integers(w_type, 4)
    example("ConvInteger", [x, w], window_sums, **WINDOW.arguments(w))
    example("ConvInteger", [x, w, x_zero, w_zero], window_sums, **WINDOW.arguments(w))
    inputs = [x, scales(dtype="f4"), x_zero, w, scales(4, dtype="f4"), ints(-900, 0, 5, 70_000), w_zero]
    example("QuantizedConv", inputs, scaled_windows, **WINDOW.arguments(w))

    example("MatMulInteger", [x, integers(w_type, 4, 4), x_zero, w_zero], matrix_sums)
    example("MatMulInteger", [x, integers(w_type, 6, 4, 4), integers(x_type, 2, 6, 5, 1), w_zero], matrix_sums)
    example("MatMulInteger", [integers(x_type, 7), integers(w_type, 7)], matrix_sums)
    weights = [integers(w_type, 4, 6), scales(4, dtype="f4"), np.float32([0.5, -3, 0, 9])]
    example("QuantizedFC", [integers(x_type, 2, 3, 2), scales(dtype="f4"), x_zero, *weights], scaled_rows)
    example("MaxPool", [integers(x_type, 1, 2, 2, 2)], lambda x: x, kernel=2, stride=2, pad=1)
