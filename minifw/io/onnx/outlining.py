"""An ONNX model as its file has it, for showing one that cannot be imported."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import onnx
from onnx import helper

from minifw.io.layers import Layer, Outline
from minifw.io.onnx.nodes import names_read, sorted_nodes
from minifw.io.onnx.reading import fed_inputs, stated_shape
from minifw.proto.caffe2_pb2 import Argument, OperatorDef
from minifw.proto.declarations import BlobInfo
from minifw.proto.files import FormatError, parse_message
from minifw.tensor_types import DType, TensorType


def read_structure(path: Path) -> onnx.ModelProto:
    """Without the weights that it keeps in other files."""
    model = parse_message(onnx.ModelProto, path.read_bytes(), path)
    graph = model.graph
    names = [graph.name, *(x.name for x in (*graph.input, *graph.output)), *(x.name for x in graph.initializer)]
    for node in graph.node:
        names += [node.op_type, *names_read(node), *node.output, *(attribute.name for attribute in node.attribute)]
    if not all(isinstance(name, str) for name in names):
        raise FormatError(f"{path} is damaged: it has names that are not UTF-8")
    return model


def restate_shapes(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int | str]]) -> None:
    """Give some inputs other shapes, and forget those that followed from the old ones."""
    for x in model.graph.input:
        if x.name in shapes:
            x.type.CopyFrom(helper.make_tensor_type_proto(x.type.tensor_type.elem_type, shapes[x.name]))
    for y in model.graph.output:
        if y.type.HasField("tensor_type"):
            y.type.tensor_type.ClearField("shape")
    model.graph.ClearField("value_info")


def _dtype(code: int) -> DType | None:
    return helper.tensor_dtype_to_np_dtype(code) if code in helper.get_all_tensor_dtypes() else None


def _blob(x: onnx.ValueInfoProto) -> BlobInfo:
    return BlobInfo(x.name, stated_shape(x), _dtype(x.type.tensor_type.elem_type))


def interface_of(model: onnx.ModelProto) -> tuple[list[BlobInfo], list[BlobInfo]]:
    """The inputs and the outputs."""
    return [*map(_blob, fed_inputs(model.graph))], [*map(_blob, model.graph.output)]


def _types(blobs: Iterable[BlobInfo]) -> dict[str, TensorType]:
    return {x.name: declared for x in blobs if (declared := x.declared)}


def _operator(node: onnx.NodeProto) -> OperatorDef:
    """With what its graphs read among the inputs, and with the attributes that are integers."""
    inputs = [*filter(None, node.input), *sorted(names_read(node) - {*node.input})]
    op = OperatorDef(type=node.op_type, input=inputs, output=filter(None, node.output))
    op.arg.extend(Argument(name=x.name, i=x.i, ints=x.ints) for x in node.attribute if x.type in (x.INT, x.INTS))
    return op


def outline_of(model: onnx.ModelProto, problems: Mapping[str, str]) -> Outline:
    """With the shapes that ONNX infers. `problems` is by a node's first output."""
    nodes = sorted_nodes(model.graph.node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    graph = model.graph
    stored = [BlobInfo(x.name, tuple(x.dims), _dtype(x.data_type)) for x in graph.initializer]
    types = _types([*map(_blob, (*graph.input, *graph.value_info, *graph.output)), *stored])
    layers = []
    for op in map(_operator, graph.node):
        problem = problems.get("".join(op.output[:1]), "")
        if op.type != "Constant" or problem:
            layers.append(Layer(op, [*map(types.get, op.input)], [*map(types.get, op.output)], problem=problem))
    inputs, outputs = ([x.name for x in blobs] for blobs in interface_of(model))
    return Outline(graph.name, layers, inputs, outputs, {x.name: types.get(x.name) for x in stored})
