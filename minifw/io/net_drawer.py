"""Pictures of nets, through pydot and Graphviz."""

import shutil
import subprocess
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from minifw.io.layers import Layer, layers, shape_text
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.proto.nets import read_net
from minifw.refusals import printable
from minifw.tensor_types import TensorType
from minifw.workspace.model import needed_blobs, results, weight_blobs

try:
    import pydot
except ModuleNotFoundError:
    raise ModuleNotFoundError("drawing needs the pydot package: pip install 'minifw[draw]'") from None

OP_STYLE = {"shape": "box", "color": "#0F9D58", "style": "filled", "fontcolor": "#FFFFFF"}
BLOB_STYLE = {"shape": "octagon"}
MAX_LABEL = 80
MAX_DRAWN_OPERATORS = 5000
"""Graphviz takes minutes beyond this."""

_COLOURS = {"Conv": "#D3E3FD", "FC": "#D3E3FD", "MatMul": "#D3E3FD", "Pool": "#D4EDD9"}
_JOIN, _PLAIN, _PORT = "#FDE9C4", "#ECECEC", "#FFFFFF"

OpNodeProducer = Callable[[OperatorDef, int], pydot.Node]
BlobNodeProducer = Callable[[str, str], pydot.Node]


def _quoted(*lines: str) -> str:
    """A label that Graphviz shows as it is: not as HTML, an entity, a record or an escape such as \\N."""
    shown = (line if len(line) <= MAX_LABEL else f"{line[: MAX_LABEL - 3]}..." for line in map(printable, lines))
    return '"' + "\\n".join(x.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for x in shown) + '"'


def _start(operators_or_net: Any, name: str | None, **style: Any) -> tuple[pydot.Dot, Sequence[OperatorDef]]:
    net = NetDef(op=operators_or_net) if isinstance(operators_or_net, list | tuple) else operators_or_net
    net = read_net(net) if isinstance(net, NetDef) or hasattr(type(net), "Proto") else NetDef(op=net)
    return pydot.Dot(_quoted(name or net.name or "unnamed"), graph_type="digraph", **style), net.op


def _sources(ops: Iterable[OperatorDef]) -> Iterator[list[tuple[str, int]]]:
    """For each operator, its inputs and the position of the operator that last wrote each, or -1."""
    writers: dict[str, int] = {}
    for i, op in enumerate(ops):
        yield [(name, writers.get(name, -1)) for name in op.input]
        writers.update(dict.fromkeys(op.output, i))


def GetOpNodeProducer(append_output: bool, **kwargs: Any) -> OpNodeProducer:
    """A maker of operators' nodes in the given style, with or without their outputs' names."""

    def produce(op: OperatorDef, op_id: int) -> pydot.Node:
        title = f"{op.name}/{op.type} (op#{op_id})" if op.name else f"{op.type} (op#{op_id})"
        return pydot.Node(f"op{op_id}", label=_quoted(title, *(op.output if append_output else ())), **kwargs)

    return produce


def GetBlobNodeProducer(**kwargs: Any) -> BlobNodeProducer:
    """A maker of blobs' nodes in the given style. The label that it gets is already quoted."""
    return lambda node_name, label: pydot.Node(node_name, label=label, **kwargs)


def GetPydotGraph(
    operators_or_net: Any,
    name: str | None = None,
    rankdir: str = "LR",
    op_node_producer: OpNodeProducer | None = None,
    blob_node_producer: BlobNodeProducer | None = None,
) -> pydot.Dot:
    """A node for each operator, and one for each value that a blob takes."""
    graph, ops = _start(operators_or_net, name, rankdir=rankdir)
    make_op = op_node_producer or GetOpNodeProducer(False, **OP_STYLE)
    make_blob = blob_node_producer or GetBlobNodeProducer(**BLOB_STYLE)
    blobs: dict[tuple[str, int], pydot.Node] = {}

    def blob(name: str, writer: int) -> pydot.Node:
        if (name, writer) not in blobs:
            graph.add_node(blobs.setdefault((name, writer), make_blob(f"blob{len(blobs)}", _quoted(name))))
        return blobs[name, writer]

    for i, (op, sources) in enumerate(zip(ops, _sources(ops), strict=True)):
        graph.add_node(node := make_op(op, i))
        for source in sources:
            graph.add_edge(pydot.Edge(blob(*source), node))
        for output in op.output:
            graph.add_edge(pydot.Edge(node, blob(output, i)))
    return graph


def GetPydotGraphMinimal(
    operators_or_net: Any,
    name: str | None = None,
    rankdir: str = "LR",
    minimal_dependency: bool = False,
    op_node_producer: OpNodeProducer | None = None,
) -> pydot.Dot:
    """The operators alone. `minimal_dependency` leaves out each edge that a longer path implies."""
    graph, ops = _start(operators_or_net, name, rankdir=rankdir)
    nodes = [(op_node_producer or GetOpNodeProducer(False, **OP_STYLE))(op, i) for i, op in enumerate(ops)]
    ancestors: list[int] = []  # as sets of bits
    for node, sources in zip(nodes, _sources(ops), strict=True):
        graph.add_node(node)
        reached = 0
        for parent in sorted({writer for _, writer in sources} - {-1}, reverse=True):
            if not (minimal_dependency and reached >> parent & 1):
                graph.add_edge(pydot.Edge(nodes[parent], node))
            reached |= ancestors[parent] | 1 << parent
        ancestors.append(reached)
    return graph


def _details(layer: Layer, weights: Collection[str]) -> str:
    """The arguments that tell layers apart, and the shape of the main weight."""
    words = []
    for argument in layer.op.arg:
        sizes = list(dict.fromkeys(argument.ints)) if len({*argument.ints}) == 1 else argument.ints or [argument.i]
        if (word := argument.name.removesuffix("s")) in ("kernel", "stride", "group", "dilation") and max(sizes) > 1:
            words.append(f"{word} {'x'.join(map(str, sizes))}")
        elif argument.name == "global_pooling" and argument.i:
            words.append("global")
    held = [x for name, x in zip(layer.op.input, layer.inputs, strict=True) if name in weights and x and x.ndim > 1]
    return ", ".join(words + [f"W {shape_text(x)}" for x in held[:1]])


def picture(
    net: Any, types: Mapping[str, TensorType] | None = None, inputs: Collection[str] | None = None
) -> pydot.Dot:
    """A net from top to bottom, with the shapes that follow from `types` on its edges and its weights left out.

    An operator that keeps the shape of its one source, such as a normalisation or an activation, joins that one's box.
    """
    net = read_net(net)
    if len(net.op) > MAX_DRAWN_OPERATORS:
        raise ValueError(f"the net has {len(net.op)} operators; a picture shows at most {MAX_DRAWN_OPERATORS}")
    graph, ops = _start(net, None, rankdir="TB", ranksep=0.15, nodesep=0.3)
    graph.set_node_defaults(shape="box", style='"filled,rounded"', color="#999999", fontname="Helvetica", fontsize=11)
    graph.set_edge_defaults(color="#666666", fontcolor="#555555", fontname="Helvetica", fontsize=9, arrowsize=0.7)
    weights = weight_blobs(net) if inputs is None else {*needed_blobs(net)} - {*inputs}
    found, outputs = list(layers(ops, types or {})), results(net)
    flows = [
        {
            source: x
            for source, x in zip(sources, layer.inputs, strict=True)
            if source[1] >= 0 or source[0] not in weights
        }
        for layer, sources in zip(found, _sources(ops), strict=True)
    ]
    readers = Counter(writer for flow in flows for _, writer in flow)
    boxes: dict[int, list[Layer]] = {}
    box_of: dict[int, int] = {}
    ports: dict[str, str] = {}

    def port(name: str) -> str:
        if name not in ports:
            ports[name] = f"port{len(ports)}"
            graph.add_node(pydot.Node(ports[name], label=_quoted(name), shape="ellipse", fillcolor=_PORT))
        return ports[name]

    def connect(tail: str, head: str, x: TensorType | None) -> None:
        graph.add_edge(pydot.Edge(tail, head, label=_quoted(f"  {shape_text(x)}" if x else " ")))

    for i, (layer, flow) in enumerate(zip(found, flows, strict=True)):
        (name, writer), x = next(iter(flow.items()), (("", -1), None))
        alone = len(flow) == 1 and writer >= 0 and readers[writer] == 1 and name not in outputs
        if alone and _colour(layer.op) == _PLAIN and layer.outputs[:1] == [x] and len(boxes[box_of[writer]]) < 4:
            box_of[i] = box_of[writer]
        else:
            box_of[i] = i
            for (name, writer), x in flow.items():
                connect(f"op{box_of[writer]}" if writer >= 0 else port(name), f"op{i}", x)
        boxes.setdefault(box_of[i], []).append(layer)
    for i, box in boxes.items():
        first = box[0]
        lines = " + ".join(layer.op.type for layer in box), "".join(first.op.output[:1]), _details(first, weights)
        colour = _JOIN if len(flows[i]) > 1 else _colour(first.op)
        graph.add_node(pydot.Node(f"op{i}", label=_quoted(*filter(None, lines)), fillcolor=colour))
    last = {name: (i, y) for i, x in enumerate(found) for name, y in zip(x.op.output, x.outputs, strict=True)}
    for name in filter(last.__contains__, outputs):
        connect(f"op{box_of[last[name][0]]}", port(name), last[name][1])
    return graph


def _colour(op: OperatorDef) -> str:
    return next((colour for word, colour in _COLOURS.items() if word in op.type), _PLAIN)


def render(graph: pydot.Dot, kind: str = "svg") -> bytes:
    """The picture in one of Graphviz's formats."""
    if not shutil.which("dot"):
        raise RuntimeError("drawing needs Graphviz's `dot` program, from the package that most systems call graphviz")
    result = subprocess.run(["dot", f"-T{kind}"], input=graph.to_string().encode(), capture_output=True)
    if result.returncode:
        raise RuntimeError(f"Graphviz failed: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout
