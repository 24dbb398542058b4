"""Quantised ONNX graphs, and onnxruntime's results for them without its optimisations.

Their scales are powers of 2 and their sums are short, so float32 computes a QDQ graph exactly, ties included.
"""

from typing import NamedTuple

import numpy as np
import pytest

onnx, onnxruntime = map(pytest.importorskip, ["onnx", "onnxruntime"])

from onnx import helper, numpy_helper  # noqa: E402

import minifw  # noqa: E402
from minifw.io.onnx import from_onnx  # noqa: E402
from minifw.workspace import Workspace  # noqa: E402

CONTRIB = "com.microsoft"


def in_onnxruntime(model, fed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, fed)


def on_definitions(model, fed):
    init_net, net = from_onnx(model)
    ws = Workspace()
    ws.run(init_net)
    for name, x in fed.items():
        ws.feed(name, x)
    for op in net.op:
        op.engine = "NUMPY"
    ws.run(net)
    return [ws.fetch(name) for name in net.external_output]


def on_kernels(model, fed):
    return minifw.load(model).run(fed)


def assert_same(results, expected):
    for y, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(y, wanted, strict=True)


def kinds_in(model):
    return [op.type for op in from_onnx(model)[1].op if op.type not in ("Alias", "Copy")]


class Coded(NamedTuple):
    """The inputs of a DequantizeLinear."""

    integers: str
    scale: str
    zero: str


class Graph:
    def __init__(self, seed=0, opset=21):
        self.rng = np.random.default_rng(seed)
        self.opset = opset
        self.fed = {}
        self.weights = {}
        self.nodes = []
        self.count = 0

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def name(self):
        self.count += 1
        return f"t{self.count}"

    def input(self, array):
        self.fed[name := self.name()] = np.asarray(array)
        return name

    def weight(self, array, dtype=None):
        self.weights[name := self.name()] = np.asarray(array, dtype)
        return name

    def integers(self, dtype, *shape):
        limits = np.iinfo(dtype)
        return np.asarray(self.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))

    def scales(self, *shape):
        return np.asarray(2.0 ** self.rng.integers(-7, -4, shape), "f4")

    def coded_input(self, dtype, *shape):
        numbers = self.weight(self.scales()), self.weight(self.integers(dtype))
        return Coded(self.input(self.integers(dtype, *shape)), *numbers)

    def coded_weight(self, dtype, shape, numbers=()):
        """`numbers` is the shape of its scales and zero points."""
        zero = self.integers(dtype, *numbers)
        return Coded(*map(self.weight, [self.integers(dtype, *shape), self.scales(*numbers), zero]))

    def node(self, kind, *inputs, outputs=1, **attributes):
        """The output, or a list of them. `kind` may start with a domain."""
        domain, _, kind = kind.rpartition(".")
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, domain=domain, **attributes))
        return names if outputs > 1 else names[0]

    def real(self, x, **attributes):
        return self.node("DequantizeLinear", *x, **attributes)

    def coded(self, x, dtype="u1", like=None):
        """Quantised as another tensor is, or so that a few elements saturate."""
        if like:
            numbers = like[1:]
        else:
            peak = abs(self.value(x)).max() or 1
            zero = np.iinfo(dtype).min + self.rng.integers(64, 192)
            numbers = self.weight(2.0 ** np.ceil(np.log2(peak / 200)), "f4"), self.weight(zero, dtype)
        return Coded(self.node("QuantizeLinear", x, *numbers), *numbers)

    def model(self, *outputs, nodes=None, fixed=False):
        """Its inputs have free sizes, unless they are `fixed`."""
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape if fixed else [None] * x.ndim
            )
            for name, x in self.fed.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        weights = [numpy_helper.from_array(x, name) for name, x in self.weights.items()]
        graph = helper.make_graph(nodes or self.nodes, "quantized", inputs, results, weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(CONTRIB, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def value(self, name):
        return self.fed[name] if name in self.fed else in_onnxruntime(self.model(name), self.fed)[0]

    def check(self, *outputs, run=on_definitions):
        """The results must be onnxruntime's to the bit. Returns the types of the imported operators."""
        model = self.model(*outputs)
        assert_same(run(model, self.fed), in_onnxruntime(model, self.fed))
        return kinds_in(model)


class RandomNet(Graph):
    """A convolutional net in QDQ form, and in `operators` the same in operator form."""

    def __init__(self, seed, keeps_batch=False):
        super().__init__(seed)
        self.dtype = self.pick("u1", "i1")
        self.operators = []
        self.outputs = []
        shape = (self.pick(1, 2), self.pick(3, 8, 16), self.pick(5, 8), 6)
        x = self.coded(self.input(self.rng.standard_normal(shape, "f4")), self.dtype)
        self.operators += self.nodes
        for _ in range(self.pick(2, 3, 4)):
            x = self.pick(self.conv, self.conv, self.residual, self.branches, self.pool, self.move, self.activation)(x)
            if self.pick(0, 0, 0, 1):
                self.outputs.append(self.in_both(self.pick(x.integers, None) or self.real(x)))
        last = self.matmul if keeps_batch else self.pick(self.matmul, self.gemm)
        self.outputs.append(last(x).integers)

    def shape(self, x):
        return self.value(x.integers).shape

    def in_both(self, y):
        """Make the nodes that lead to y part of the operator form too, as far as that lacks them."""
        given = {name for node in self.operators for name in node.output}
        for node in self.nodes:
            if y in node.output and y not in given:
                self.operators.append(node)
                for name in node.input:
                    self.in_both(name)
        return y

    def also(self, y, kind, *inputs, **attributes):
        """In the operator form, y comes from this node."""
        domain, _, kind = kind.rpartition(".")
        self.operators.append(helper.make_node(kind, inputs, [y.integers], domain=domain, **attributes))
        return y

    def real(self, x, **attributes):
        """As exporters do, it mostly shares the result among the readers."""
        earlier = [node for node in self.nodes if node.op_type == "DequantizeLinear" and node.input[0] == x.integers]
        return earlier[0].output[0] if earlier and self.pick(0, 1, 1) else super().real(x, **attributes)

    def layer_weights(self, x, shape, axis):
        """Its weights and its bias in operator form, and both dequantised."""
        count = shape[axis]
        w = self.coded_weight(self.pick("i1", "i1", "u1"), shape, self.pick((), (1,), (count,), (count,)))
        if self.pick(0, 1):
            self.weights[w.zero] = np.zeros_like(self.weights[w.zero])
        units = self.weights[x.scale] * self.weights[w.scale]
        bias = self.weight(self.rng.integers(-9999, 9999, count), "i4")
        stored = w if self.weights[w.zero].any() or self.pick(0, 1) else w._replace(zero="")
        reals = [self.real(stored, axis=axis)]
        if self.pick(0, 0, 1):  # as in training, the graph quantises float weights
            floats = self.weight(self.value(reals[0]))
            reals = [self.real(w._replace(integers=self.node("QuantizeLinear", floats, *w[1:], axis=axis)), axis=axis)]
        if self.pick(0, 0, 1):
            return w, "", reals
        return w, bias, [*reals, self.node("DequantizeLinear", bias, self.weight(units), axis=0)]

    def conv(self, x, keeps_shape=False):
        channels = self.shape(x)[1]
        group = self.pick(1, 1, channels, 2 - channels % 2)
        count = channels if keeps_shape or group == channels else self.pick(8, 20)
        side = self.pick(1, 3) if channels // group < 24 else 1
        stride = 1 if keeps_shape else self.pick(1, 1, 2)
        window = {"group": group, "pads": [side // 2] * 4, "strides": [stride] * 2}
        w, bias, reals = self.layer_weights(x, (count, channels // group, side, side), 0)
        y = self.coded(self.node("Conv", self.real(x), *reals, **window), self.dtype)
        return self.also(y, "QLinearConv", *x, *w, *y[1:], bias, **window)

    def residual(self, x):
        other = self.conv(x, keeps_shape=True)
        kind = self.pick("Add", "Add", "Mul")
        y = self.coded(self.node(kind, self.real(x), self.real(other)), self.dtype)
        return self.also(y, f"{CONTRIB}.QLinear{kind}", *x, *other, *y[1:])

    def branches(self, x):
        parts = [x, self.pick(x, self.conv(x, keeps_shape=True))]
        y = self.coded(self.node("Concat", *map(self.real, parts), axis=1), self.dtype, self.pick(x, None))
        return self.also(y, f"{CONTRIB}.QLinearConcat", *y[1:], *parts[0], *parts[1], axis=1)

    def pool(self, x):
        window = {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1]}
        if self.pick(0, 1):
            y = self.coded(self.node("MaxPool", self.real(x), **window), like=x)
            return self.also(y, "MaxPool", x.integers, **window)
        y = self.coded(self.node("AveragePool", self.real(x), **window), self.dtype, self.pick(x, None))
        return self.also(y, f"{CONTRIB}.QLinearAveragePool", *x, *y[1:], **window)

    def move(self, x):
        kind, settings, attributes = self.pick(
            ("Transpose", [], {"perm": [0, 1, 3, 2]}),
            ("Pad", [self.weight([0, 0, 1, 0, 0, 0, 0, 1], "i8")], {"mode": self.pick("constant", "edge")}),
            ("Resize", ["", self.weight([1, 1, 2, 1], "f4")], {}),
            ("Gather", [self.weight([0, -1, 0], "i8")], {"axis": 2}),
        )
        y = self.coded(self.node(kind, self.real(x), *settings, **attributes), like=x)
        return self.also(y, kind, x.integers, *settings, *[x.zero] * (kind == "Pad"), **attributes)

    def activation(self, x):
        if self.pick(0, 1):
            y = self.coded(self.node("LeakyRelu", self.real(x), alpha=0.25), self.dtype)
            return self.also(y, f"{CONTRIB}.QLinearLeakyRelu", *x, *y[1:], alpha=0.25)
        y = self.coded(self.node("Relu", self.real(x)), self.dtype)
        self.in_both(y.integers)
        return y

    def matmul(self, x):
        w, _, reals = self.layer_weights(x, (self.shape(x)[-1], 70), 1)
        y = self.coded(self.node("MatMul", self.real(x), reals[0]), self.dtype)
        return self.also(y, "QLinearMatMul", *x, *w, *y[1:])

    def gemm(self, x):
        side = self.shape(x)[-1]
        rows = self.coded(self.node("Flatten", self.real(x), axis=3), like=x)
        self.also(rows, "Flatten", x.integers, axis=3)
        transposed = self.pick(0, 1)
        w, bias, reals = self.layer_weights(rows, (70, side) if transposed else (side, 70), 1 - transposed)
        y = self.coded(self.node("Gemm", self.real(rows), *reals, transB=transposed), self.dtype)
        return self.also(y, f"{CONTRIB}.QGemm", *rows, *w, bias, *y[1:], transB=transposed)
