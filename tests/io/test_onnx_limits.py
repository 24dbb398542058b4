"""Small ONNX files that would grow without bound are refused."""

from itertools import pairwise

import numpy as np
import pytest

from minifw.proto.files import FormatError

pytest.importorskip("onnx")
from onnx import helper, numpy_helper

from minifw.io.onnx import ConversionError, from_onnx, translating
from minifw.workspace import Predictor

OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
SIZE = 1 << 16
node = helper.make_node


def model(nodes, functions=(), size=SIZE):
    x, y = (helper.make_tensor_value_info(name, 1, [SIZE]) for name in "xy")
    graph = helper.make_graph(nodes, "graph", [x], [y], [numpy_helper.from_array(np.int64([size]), "size")])
    return helper.make_model(graph, functions=functions, opset_imports=OPSETS)


def test_one_constant_of_terabytes():
    with pytest.raises(ConversionError, match=r"would be float32 \(1099511627776,\); the limit is"):
        from_onnx(model([node("ConstantOfShape", ["size"], ["y"])], size=1 << 40))


def test_many_copies_of_a_weight(monkeypatch):
    copies = [f"c{i}" for i in range(100)]
    many = model([*(node("Identity", ["w"], [name]) for name in copies), node("Sum", ["x", *copies], ["y"])])
    many.graph.initializer.append(numpy_helper.from_array(np.ones(SIZE, "f"), "w"))
    monkeypatch.setattr(translating, "COPIED_BYTES", 0)
    init_net, predict_net = from_onnx(many)
    assert init_net.ByteSize() < 8 * many.ByteSize()
    assert (Predictor(init_net, predict_net).run(np.ones(SIZE, "f"))[0] == 101).all()


def test_loops_in_loops(monkeypatch):
    """Each body lengthens what it carries, so its first translation, at a fixed length, has to be done again."""
    inner = []
    for level in range(25):
        ports = [helper.make_empty_tensor_value_info(f"{name}{level}") for name in "icvw"]
        longer = node("Concat", [f"v{level}"] * 2, [f"w{level}"], axis=0)
        body = helper.make_graph([*inner, longer], "body", ports[:3], ports[1::2])
        inner = [node("Loop", ["size", "", "size"], [f"r{level}"], body=body)]
    monkeypatch.setattr(translating, "INNER_NODES", 100)
    with pytest.raises(FormatError, match="nested too deeply"):
        from_onnx(model([*inner, node("Relu", ["x"], ["y"])]))


def doubling(depth, innermost="Relu"):
    """Each function calls the one before it twice."""

    def call(name, x, y):
        return node(name, [x], [y], domain="" if name == "Relu" else "local")

    names = [innermost, *(f"f{i}" for i in range(depth))]
    functions = [
        helper.make_function("local", name, ["a"], ["c"], [call(inner, "a", "b"), call(inner, "b", "c")], OPSETS)
        for inner, name in pairwise(names)
    ]
    return model([call(names[-1], "x", "y")], functions)


def test_functions_that_call_functions():
    assert [op.type for op in from_onnx(doubling(3))[1].op] == ["Alias"] + ["Relu"] * 8
    with pytest.raises(FormatError, match="expand to more than 1000000 nodes"):
        from_onnx(doubling(40))
    with pytest.raises(FormatError, match="calls itself"):
        from_onnx(doubling(3, innermost="f2"))
