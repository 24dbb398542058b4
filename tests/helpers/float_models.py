"""Small float models to quantise."""

import numpy as np

from minifw.io.mobile_exporter import assemble, make_op
from minifw.proto.caffe2_pb2 import NetDef


class Builder:
    """A net with seeded weights. Each method returns the name of its result."""

    def __init__(self, order="NCHW"):
        self.order = order
        self.ops = []
        self.weights = {}
        self.rng = np.random.default_rng(0)

    def weight(self, array):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(array, "f")
        return name

    def op(self, kind, inputs, *outputs, **arguments):
        self.ops.append(make_op(kind, inputs, outputs, **arguments))
        return outputs[0]

    def filters(self, *shape):
        return self.weight(self.rng.standard_normal(shape) * np.prod(shape[1:]) ** -0.5)

    def vector(self, size, low=-0.5, high=0.5):
        return self.weight(self.rng.uniform(low, high, size))

    def conv(self, x, y, depth, filters, kernel=3, group=1, kind="Conv"):
        shape = (depth, kernel, kernel) if self.order == "NCHW" else (kernel, kernel, depth)
        inputs = [x, self.filters(filters, *shape)]
        return self.op(kind, inputs, y, kernel=kernel, pad=kernel // 2, group=group, order=self.order)

    def batch_norm(self, x, channels):
        numbers = [self.vector(channels, *bounds) for bounds in [(-1.5, 1.5), (0, 0.5), (-0.5, 0.5), (0.5, 2)]]
        return self.op("SpatialBN", [x, *numbers], x, is_test=1, order=self.order)

    def fc(self, x, y, inputs, outputs, **arguments):
        return self.op("FC", [x, self.filters(outputs, inputs), self.vector(outputs)], y, **arguments)

    def nets(self, inputs=("x",), outputs=("y",)):
        return assemble(NetDef(op=self.ops, external_output=outputs), self.weights, dict.fromkeys(inputs))


def convnet(order="NCHW"):
    """For 3x16x16 images, with every kind of layer that works on bytes. Its operators overwrite their inputs."""
    b = Builder(order)
    b.op("Relu", [b.batch_norm(b.conv("x", "stem", 3, 16), 16)], "stem")
    b.op("MaxPool", ["stem"], "pool", kernel=2, stride=2, order=order)
    b.conv("pool", "branch", 16, 16)
    b.op("AffineChannel", ["branch", b.vector(16, 0.5, 2), b.vector(16)], "branch", order=order)
    b.op("Relu", [b.op("Sum", ["branch", "pool"], "branch")], "branch")
    b.op("Clip", [b.conv("branch", "depthwise", 1, 48, group=16)], "depthwise", min=0.0, max=3.0)
    b.conv("branch", "side", 16, 16, kernel=1)
    b.op("Mul", ["side", b.vector(16, 0.5, 2)], "side", broadcast=1, axis_str="C", order=order)
    b.op("Relu", [b.op("Add", ["side", b.vector(16)], "side", broadcast=1, axis_str="C", order=order)], "side")
    b.op("Concat", ["depthwise", "side"], "both", "sizes", order=order)
    b.op("AveragePool", ["both"], "mean", kernel=2, stride=2, order=order)
    b.op("Dropout", ["mean"], "mean", is_test=1)
    b.fc("mean", "y", 64 * 4 * 4, 20)
    return b.nets()


def images(count, order="NCHW", seed=1):
    x = np.random.default_rng(seed).standard_normal((count, 3, 16, 16), "f")
    return x if order == "NCHW" else np.ascontiguousarray(x.transpose(0, 2, 3, 1))


WIDTH = 128


def perceptron(names=("first", "second", "y")):
    """For rows of WIDTH. It is still a builder, so that its weights can be changed."""
    b = Builder()
    x = "x"
    for name in names:
        x = b.fc(x, name, WIDTH, WIDTH)
    return b


def rows(count, seed=1):
    return np.random.default_rng(seed).standard_normal((count, WIDTH), "f")


def relative_error(y, wanted):
    return np.linalg.norm(y - wanted) / np.linalg.norm(wanted)
