"""Quantising, and layers of bytes."""

from math import prod

import numpy as np

from helpers.whole_nets.families import adds
from helpers.whole_nets.layers import Image, window
from helpers.whole_nets.movement import any_axis

BYTES = ("u1", "i1")


def integers(b, dtype, *shape):
    limits = np.iinfo(dtype)
    return b.drawn(lambda: b.rng.integers(limits.min, limits.max + 1, shape), dtype)


def scales(b, dtype, *shape):
    return b.drawn(lambda: b.rng.uniform(0.01, 0.05, shape), dtype)


def in_float32(b, x):
    return b.add("Cast", [x], pooled=False, to=b.type_code("f4"))


def as_bytes(b, x):
    """The bytes, their float32 scale and their zero point."""
    x = in_float32(b, x)
    if b.chance(0.2):
        return dynamically(b, x)
    numbers = [scales(b, "f4"), integers(b, b.pick(*BYTES))]
    return [b.add("QuantizeLinear", [x, *numbers], by_reciprocal=b.pick(0, 1)), *numbers]


def dynamically(b, x):
    outputs = [b.name() for _ in range(3)]
    b.add("DynamicQuantizeLinear", [x], outputs, pooled=False)
    return outputs


def real_result(b, y):
    return b.add("StopGradient", [b.add("Cast", [y], pooled=False, to=b.type_code())])


@adds("QuantizeLinear DequantizeLinear")
def rounding(b, kind):
    x = b.x(1, 2, 3, 4)
    axis = any_axis(b, x)
    blocks = list(b.shape(x))
    blocks[axis] = (blocks[axis] + 2) // 3
    shape, block_size = b.pick(((), 0), ((1,), 0), ((b.shape(x)[axis],), 0), (blocks, 3))
    numbers = [scales(b, b.dtype, *shape)]
    if b.chance(0.8):
        numbers.append(integers(b, b.pick(*BYTES, *BYTES, "u2", "i2"), *shape))
    placement = {"axis": axis, "block_size": block_size}
    y = b.add("QuantizeLinear", [x, *numbers], by_reciprocal=b.pick(0, 1), **placement)
    return real_result(b, b.add("DequantizeLinear", [y, *numbers], pooled=False, **placement))


@adds("DynamicQuantizeLinear")
def dynamic_rounding(b, kind):
    return real_result(b, b.add("DequantizeLinear", dynamically(b, in_float32(b, b.x())), pooled=False))


def layer(b, kind, coded, w_shape, filters, **arguments):
    """An operator on bytes and new weights, with some of its optional inputs."""
    x, x_scale, x_zero = coded
    dtype = b.pick(*BYTES)
    w = integers(b, dtype, *w_shape)
    w_zero = integers(b, dtype, b.pick(1, filters))
    if kind.endswith("Integer"):
        inputs = [x, w]
        ports = ("X_zero", "W_zero") if kind == "ConvInteger" else ("A_zero", "B_zero")
        optional = zip(ports, (x_zero, w_zero), strict=True)
    else:
        inputs = [x, x_scale, x_zero, w, scales(b, "f4", b.pick(1, filters))]
        bias = b.pick(scales(b, "f4", filters), b.constant(b.rng.integers(-9999, 9999, filters), "i4"))
        optional = [("b", bias), ("W_zero", w_zero)]
    given = {port: name for port, name in optional if b.chance(0.6)}
    return real_result(b, b.add(kind, [*inputs, *given.values()], pooled=False, given=[*given] or None, **arguments))


@adds("ConvInteger QuantizedConv")
def convolution(b, kind):
    image = Image(b)
    x, *numbers = as_bytes(b, image.x)
    if b.chance(0.3):
        x = b.add("MaxPool", [x], **window(b, image, 3))
    group = b.pick(1, 1, image.groups(), image.channels)
    count = group * b.pick(1, 2) if group == image.channels > 1 else b.pick(4, 16)
    kernel = b.pick(1, 3, 3, 2)
    filters = image.filters(count, image.channels // group, kernel)
    return layer(b, kind, [x, *numbers], filters, count, group=group, **window(b, image, kernel))


@adds("MatMulInteger QuantizedFC")
def product(b, kind):
    x = b.x(2, 3, 4)
    shape = b.shape(x)
    count = b.pick(6, 20)
    batch = b.pick((), shape[:-2])
    w_shape = (count, prod(shape[1:])) if kind == "QuantizedFC" else (*batch, shape[-1], count)
    return layer(b, kind, as_bytes(b, x), w_shape, count)
