"""Beginnings of nets that are large enough for what the planner does only then."""

from helpers.whole_nets.layers import Image, batch_norm


def convolve(b, x, count, kernel, order):
    image = Image(b, x=x, order=order)
    w = b.weight(*image.filters(count, image.channels, kernel))
    return b.add("Conv", [x, w], kernel=kernel, pad=kernel // 2, order=order)


def winograd(b):
    order = b.pick("NCHW", "NHWC")
    x = b.start(*(1, 32, 24, 24) if order == "NCHW" else (1, 24, 24, 32))
    return convolve(b, b.add("Relu", [x]) if b.chance(0.5) else x, 32, 3, order)


def recomputation(b):
    """The backward pass computes an activation again, and compares it with what the forward pass made of it."""
    x = b.start(4, 4, 32, 32)
    for _ in range(b.pick(1, 3)):  # an activation from long ago gets a loop of its own
        x = batch_norm(b, Image(b, x=convolve(b, x, 16, 1, "NCHW"), order="NCHW"))
        kind = b.pick("Relu", "Relu", "LeakyRelu", "Max")
        x = b.add(kind, [x, b.floats(*b.shape(x))] if kind == "Max" else [x])
    return convolve(b, x, 4, 1, "NCHW")


def slicing(b):
    """After a 1x1 layer the pooling goes by bands, and after another by slices."""
    x = b.add("Relu", [convolve(b, b.start(4, 128, 96, 1), 48, b.pick(1, 2), "NHWC")])
    y = b.add("MaxPool", [x], kernel=4, stride=4, order="NHWC")
    b.pool = [y]
    return y


def long_reduction(b):
    """Several tasks share one sum."""
    x = b.add(b.pick("Sqr", "Negative"), [b.start(*b.pick((3, 30_000), (4_500, 20)))])
    axes = b.pick([0], [1], [0, 1])
    return b.add("Sub", [x, b.add(b.pick("ReduceSum", "ReduceMean", "ReduceMax"), [x], axes=axes)])
