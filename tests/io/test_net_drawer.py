from xml.etree import ElementTree

import pytest
from helpers.extras import needs_graphviz

from minifw import core
from minifw.io.mobile_exporter import make_op
from minifw.proto.caffe2_pb2 import NetDef
from minifw.tensor_types import FLOAT32, TensorType

net_drawer = pytest.importorskip("minifw.net_drawer")


@pytest.fixture
def net():
    net = core.Net("drawn")
    net.Conv(["x", "w"], "h", kernel=3, pad=1)
    net.Relu("h", "h")
    net.Sum([net.Tanh("h", "t"), "h"], "y")
    return net


def edges(graph):
    labels = {node.get_name(): node.get("label").strip('"') for node in graph.get_nodes()}
    return sorted(f"{labels[edge.get_source()]} > {labels[edge.get_destination()]}" for edge in graph.get_edges())


def texts(svg):
    return [text.text.strip() for text in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_each_value_of_a_blob_has_a_node(net):
    graph = net_drawer.GetPydotGraph(net.Proto().op[:2], rankdir="TB")
    assert edges(graph) == [
        "Conv (op#0) > h",
        "Relu (op#1) > h",
        "h > Relu (op#1)",
        "w > Conv (op#0)",
        "x > Conv (op#0)",
    ]
    assert len(graph.get_nodes()) == 6


def test_minimal_graph(net):
    chain = ["Conv (op#0) > Relu (op#1)", "Relu (op#1) > Tanh (op#2)", "Tanh (op#2) > Sum (op#3)"]
    assert edges(net_drawer.GetPydotGraphMinimal(net.Proto().op, minimal_dependency=True)) == chain
    assert edges(net_drawer.GetPydotGraphMinimal(net)) == sorted([*chain, "Relu (op#1) > Sum (op#3)"])


@needs_graphviz
def test_the_picture_has_shapes_and_no_weights(net):
    types = {"x": TensorType((1, 2, 5, 5), FLOAT32), "w": TensorType((4, 2, 3, 3), FLOAT32)}
    shown = texts(net_drawer.render(net_drawer.picture(net, types)))
    assert {"Conv + Relu", "kernel 3, W 4x2x3x3", "1x2x5x5", "1x4x5x5", "Tanh", "Sum", "x", "y"} <= {*shown}
    assert "w" not in shown
    assert "Conv + Relu" in texts(net._repr_svg_())


@needs_graphviz
@pytest.mark.parametrize(
    "name", ['a"]; x [URL="u', "<b>bold</b>", "<x>", "&lt; & &#65;", "a:b|{c}", "\\N\\", "node", "é"]
)
def test_names_stay_text(name):
    ops = [make_op("Relu", [name], ["y"])]
    for graph in net_drawer.GetPydotGraph(ops, name), net_drawer.picture(core.Net(name).AppendNet(NetDef(op=ops))):
        assert name in texts(net_drawer.render(graph))


def test_without_graphviz(net, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert net._repr_svg_() is None
    with pytest.raises(RuntimeError, match="graphviz"):
        net_drawer.render(net_drawer.picture(net))


def residual_blocks(widths):
    """With arithmetic on shapes in each, and a mask that all of them read."""
    ops, types, x = [], {"x": TensorType((2, widths[0]), FLOAT32)}, "x"
    for i, width in enumerate(widths):
        types |= {f"w{i}": TensorType((width, widths[0]), FLOAT32), f"v{i}": TensorType((width, widths[0]), FLOAT32)}
        ops += [
            make_op("MatMul", [x, f"w{i}"], [f"h{i}"], trans_b=1),
            make_op("Shape", [f"h{i}"], [f"shape{i}"]),
            make_op("Abs", [f"shape{i}"], [f"asked{i}"]),
            make_op("Reshape", [f"h{i}", f"asked{i}"], [f"r{i}", f"old{i}"]),
            make_op("MatMul", [f"r{i}", f"v{i}"], [f"g{i}"]),
            make_op("Sum", [f"g{i}", x, "mask"], [f"s{i}"]),
            make_op("Relu", [f"s{i}"], [x := f"y{i}"]),
        ]
    return net_drawer.picture(NetDef(op=ops, external_output=[x]), types, ["x", "mask"])


def frames(graph):
    return [(frame.get("label").strip('"'), len(frame.get_nodes())) for frame in graph.get_subgraphs()]


@needs_graphviz
def test_repeated_blocks_are_drawn_once_and_without_their_arithmetic_on_shapes():
    graph = residual_blocks([4] * 12)
    shown = texts(net_drawer.render(graph))
    assert frames(graph) == [("12 times", 3)]
    assert {"MatMul + Reshape", "Sum + Relu", "h0", "x", "mask", "y11"} <= {*shown}
    assert not any(word in text for text in shown for word in ("Shape", "Abs", "h1"))
    assert len(graph.get_edges()) == 6


def test_blocks_of_other_sizes_are_folded_together_only_in_a_large_picture():
    assert frames(residual_blocks([4, 4, 4, 8, 8])) == [("3 times", 3), ("2 times", 3)]
    assert frames(residual_blocks(range(4, 34))) == [("30 times, with other sizes", 3)]
