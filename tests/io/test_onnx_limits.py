"""Small ONNX files that would grow without bound are refused."""

from itertools import pairwise

import numpy as np
import pytest

from minifw.proto.files import FormatError

pytest.importorskip("onnx")
from onnx import helper, numpy_helper

from minifw.io.onnx import ConversionError, folding, from_onnx

OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
SIZE = 1 << 16
node = helper.make_node


def model(nodes, functions=(), size=SIZE):
    x, y = (helper.make_tensor_value_info(name, 1, [SIZE]) for name in "xy")
    graph = helper.make_graph(nodes, "graph", [x], [y], [numpy_helper.from_array(np.int64([size]), "size")])
    return helper.make_model(graph, functions=functions, opset_imports=OPSETS)


def test_one_constant_of_terabytes():
    with pytest.raises(ConversionError, match=r"at 'y': its constants would grow by more than \d+ MiB"):
        from_onnx(model([node("ConstantOfShape", ["size"], ["y"])], size=1 << 40))


@pytest.mark.parametrize("kind", ["Neg", "Identity"])
def test_many_copies_of_a_constant(kind, monkeypatch):
    def copies(count):
        nodes = [node("ConstantOfShape", ["size"], ["c"]), *(node(kind, ["c"], [f"c{i}"]) for i in range(count))]
        return model([*nodes, node("Sum", ["x", *(f"c{i}" for i in range(count))], ["y"])])

    monkeypatch.setattr(folding, "MAX_GROWTH_BYTES", 1 << 20)
    from_onnx(copies(2))
    with pytest.raises(ConversionError, match="would grow by more than 1 MiB"):
        from_onnx(copies(5))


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
    assert [op.type for op in from_onnx(doubling(3))[1].op] == ["Relu"] * 8
    with pytest.raises(FormatError, match="expand to more than 1000000 nodes"):
        from_onnx(doubling(40))
    with pytest.raises(FormatError, match="calls itself"):
        from_onnx(doubling(3, innermost="f2"))
