"""Pictures of nets, through pydot and Graphviz."""

import itertools
import re
import shutil
import subprocess
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from minifw.io.layers import Outline, layers, sources
from minifw.io.sketch import TELLING_ARGUMENTS, Group, Step, main_word, sketch
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.proto.declarations import FREE, declared_constants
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
BOX_WIDTH = 56
MAX_BOXES = 5000
"""Graphviz takes minutes beyond this."""

_COLOURS = {
    "layer": "#D3E3FD",
    "pool": "#D4EDD9",
    "join": "#FDE9C4",
    "plain": "#ECECEC",
    "port": "#FFFFFF",
    "problem": "#F6C1BD",
}
_EXPORTERS_SUFFIX = re.compile(r"(/\w+)?_output_0$")
_FRAME_STYLE: dict[str, Any] = {"style": '"rounded,dashed"', "fontname": "Helvetica-Bold", "labeljust": "l"}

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

    for i, (op, origins) in enumerate(zip(ops, sources(ops), strict=True)):
        graph.add_node(node := make_op(op, i))
        for origin in origins:
            graph.add_edge(pydot.Edge(blob(*origin), node))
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
    for node, origins in zip(nodes, sources(ops), strict=True):
        graph.add_node(node)
        reached = 0
        for parent in sorted({writer for _, writer in origins} - {-1}, reverse=True):
            if not (minimal_dependency and reached >> parent & 1):
                graph.add_edge(pydot.Edge(nodes[parent], node))
            reached |= ancestors[parent] | 1 << parent
        ancestors.append(reached)
    return graph


def _sizes(x: TensorType) -> str:
    return "x".join("?" if size == FREE else str(size) for size in x.shape) or "scalar"


def _details(step: Step) -> str:
    """The arguments that tell layers apart, and the shape of the main weight."""
    words = []
    for argument in (x for x in step.layer.op.arg if x.name.startswith(TELLING_ARGUMENTS)):
        sizes = list(dict.fromkeys(argument.ints)) if len({*argument.ints}) == 1 else argument.ints or [argument.i]
        if argument.name == "global_pooling" and argument.i:
            words.append("global")
        elif max(sizes) > 1:
            words.append(f"{argument.name.removesuffix('_shape').removesuffix('s')} {'x'.join(map(str, sizes))}")
    return ", ".join(words + ([f"W {_sizes(step.weight)}"] if step.weight else []))


def _role(step: Step) -> str:
    word = main_word(step.layer.op)
    if step.layer.problem:
        return "problem"
    if word:
        return "pool" if word == "Pool" else "layer"
    return "join" if len(step.arrows) > 1 else "plain"


def _add_group(graph: pydot.Graph, group: Group, numbers: Iterator[int]) -> None:
    for position, box in group.boxes.items():
        first = box[0]
        kinds = textwrap.wrap(" + ".join(dict.fromkeys(step.layer.op.type for step in box)), BOX_WIDTH)
        name = _EXPORTERS_SUFFIX.sub("", "".join(first.layer.op.output[:1]))
        lines = *kinds, name, _details(first)
        label = _quoted(*filter(None, lines), *textwrap.wrap(first.layer.problem, MAX_LABEL, max_lines=4))
        graph.add_node(pydot.Node(f"op{position}", label=label, fillcolor=_COLOURS[_role(first)]))
    for inner in group.groups:
        title = f"{inner.count} times" + (", with other sizes" if inner.varies else "")
        frame = pydot.Subgraph(f"cluster{next(numbers)}", label=_quoted(title), **_FRAME_STYLE)
        graph.add_subgraph(frame)
        _add_group(frame, inner, numbers)


def picture_of(outline: Outline, folds: bool = True, caption: Sequence[str] = ()) -> pydot.Dot:
    """A model from top to bottom, with shapes on its edges, and without its weights and its arithmetic on shapes.

    If it `folds`, equal blocks in a row are shown by the first, in a frame.
    """
    whole, arrows = sketch(outline, folds)
    if whole.size > MAX_BOXES:
        raise ValueError(f"the picture would have {whole.size} boxes; the limit is {MAX_BOXES}")
    graph = pydot.Dot(_quoted(outline.name or "unnamed"), graph_type="digraph", ranksep=0.15, nodesep=0.3)
    if caption:
        graph.obj_dict["attributes"] |= {"label": _quoted(*caption), "labelloc": "t", "fontname": "Helvetica"}
    graph.set_node_defaults(shape="box", style='"filled,rounded"', color="#999999", fontname="Helvetica", fontsize=11)
    graph.set_edge_defaults(color="#666666", fontcolor="#555555", fontname="Helvetica", fontsize=9, arrowsize=0.7)
    _add_group(graph, whole, itertools.count())
    names = dict.fromkeys(end for arrow in arrows for end in (arrow.tail, arrow.head) if isinstance(end, str))
    ports = {name: f"port{i}" for i, name in enumerate(names)}
    for name, port in ports.items():
        graph.add_node(pydot.Node(port, label=_quoted(name), shape="ellipse", fillcolor=_COLOURS["port"]))
    for tail, head, x in arrows:
        start, end = (ports[end] if isinstance(end, str) else f"op{end}" for end in (tail, head))
        graph.add_edge(pydot.Edge(start, end, label=_quoted(f"  {_sizes(x)}" if x else " ")))
    return graph


def picture(
    net: Any, types: Mapping[str, TensorType] | None = None, inputs: Collection[str] | None = None
) -> pydot.Dot:
    """`picture_of` a net, with the shapes that follow from `types`."""
    net = read_net(net)
    needs = needed_blobs(net)
    if inputs is None:
        constants = {*weight_blobs(net), *declared_constants(net)}
        inputs = [name for name in needs if name not in constants]
    weights = dict.fromkeys(name for name in needs if name not in inputs)
    return picture_of(Outline(net.name, [*layers(net.op, types or {})], [*inputs], results(net), weights))


def render(graph: pydot.Dot, kind: str = "svg") -> bytes:
    """The picture in one of Graphviz's formats."""
    if not shutil.which("dot"):
        raise RuntimeError("drawing needs Graphviz's `dot` program, from the package that most systems call graphviz")
    result = subprocess.run(["dot", f"-T{kind}"], input=graph.to_string().encode(), capture_output=True)
    if result.returncode:
        raise RuntimeError(f"Graphviz failed: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout
