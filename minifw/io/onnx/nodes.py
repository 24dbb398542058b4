"""What ONNX itself says about nodes: their order, their outputs' types, and the functions that they stand for."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import onnx
from onnx import helper, numpy_helper

from minifw import tuning
from minifw.io.building.symbols import Symbol
from minifw.tensor_types import DType

Opsets = Mapping[str, int]
"""The version of each domain. ONNX's own is under the empty name."""


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> Opsets:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


def domain_of(message: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if message.domain == "ai.onnx" else message.domain


def graphs_in(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]


def nodes_within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in graphs_in(node):
            yield from nodes_within(graph.node)


def nodes_of(function: onnx.FunctionProto) -> list[onnx.NodeProto]:
    """With one that holds the defaults of its attributes, which may be graphs."""
    return [*function.node, onnx.NodeProto(attribute=function.attribute_proto)]


def every_node(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return list(nodes_within([*model.graph.node, *(node for each in model.functions for node in nodes_of(each))]))


def names_read(node: onnx.NodeProto) -> set[str]:
    """Its inputs, and what its graphs take from outside."""
    names = {*node.input}
    for graph in graphs_in(node):
        own = {x.name for x in graph.input} | {x.name for x in graph.initializer}
        own.update(*(inner.output for inner in graph.node))
        names |= {y.name for y in graph.output}.union(*map(names_read, graph.node)) - own
    return names - {""}


def sorted_nodes(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Each after those that it reads from, and otherwise in the given order. Those in a circle come last."""
    writers = {name: i for i, node in enumerate(nodes) for name in node.output}
    awaited = [{writers[name] for name in names_read(node) if name in writers} for node in nodes]
    readers = defaultdict(list)
    for i, sources in enumerate(awaited):
        for source in sources:
            readers[source].append(i)
    ready = [i for i, sources in enumerate(awaited) if not sources]
    order = []
    while ready:
        order.append(i := heapq.heappop(ready))
        for reader in readers[i]:
            awaited[reader].remove(i)
            if not awaited[reader]:
                heapq.heappush(ready, reader)
    return [nodes[i] for i in (*order, *(i for i, sources in enumerate(awaited) if sources))]


def schema_of(node: onnx.NodeProto, opsets: Opsets) -> Any:
    """None if ONNX does not know the operator."""
    domain = domain_of(node)
    if (domain, node.op_type) == ("", "LayerNormalization"):  # onnxruntime's optimiser writes it in any opset
        return onnx.defs.get_schema(node.op_type, max(opsets.get("", 0), 17))
    if domain not in opsets or not onnx.defs.has(node.op_type, opsets[domain], domain):
        return None
    return onnx.defs.get_schema(node.op_type, opsets[domain], domain)


@lru_cache(maxsize=tuning.REMEMBERED_LAYERS)
def _type_message(dtype: DType, shape: tuple[int | None, ...] | None) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)


def output_types(
    schema: Any, node: onnx.NodeProto, inputs: Sequence[Symbol | None], opsets: Opsets
) -> dict[str, Symbol]:
    """By ONNX's inference, which also checks the node. It leaves out the outputs of which it knows nothing."""
    named = {name: x for name, x in zip(node.input, inputs, strict=True) if x}
    if node.op_type == "Resize" and any(x and x.shape in (None, (None,)) for x in inputs[2:]):
        x = named[node.input[0]]  # the inference would take a setting of unknown length for an empty one, and refuse
        return {name: Symbol(name, x.shape and (None,) * x.ndim, x.dtype) for name in node.output}
    types = {name: _type_message(x.dtype, x.shape) for name, x in named.items()}
    settings = {name: x.constant for name, x in named.items() if x.constant is not None and x.dtype.kind == "i"}
    data = {name: numpy_helper.from_array(array) for name, array in settings.items()}
    versions = [helper.make_opsetid(*entry) for entry in opsets.items()]
    infer = partial(onnx.shape_inference.infer_node_outputs, schema, node, opset_imports=versions)
    try:
        inferred = infer(types, data)
    except onnx.shape_inference.InferenceError:  # runtimes take some shapes that it does not. The operator will judge
        inferred = infer({name: _type_message(x.dtype, None) for name, x in named.items()})
    found = {}
    for name, kind in inferred.items():
        if (tensor := kind.tensor_type).elem_type:
            sizes = tuple(size.dim_value if size.HasField("dim_value") else None for size in tensor.shape.dim)
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            found[name] = Symbol(name, sizes if tensor.HasField("shape") else None, dtype)
    return found


def has_function(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def _version_for(opset: int, versions: Sequence[int]) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def function_of(schema: Any, node: onnx.NodeProto, inputs: Sequence[Symbol | None], opset: int) -> onnx.FunctionProto:
    """The nodes that ONNX defines a node as, with its attributes filled in. There may be none."""
    if schema.has_context_dependent_function:
        types = [(_type_message(x.dtype, x.shape) if x else onnx.TypeProto()).SerializeToString() for x in inputs]
        version = _version_for(opset, schema.context_dependent_function_opset_versions)
        body = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    else:
        body = schema.get_function_with_opset_version(_version_for(opset, schema.function_opset_versions))
    function = onnx.FunctionProto.FromString(body)
    values = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    values |= {attribute.name: attribute for attribute in node.attribute}
    for inner in nodes_within(function.node):
        for attribute in [attribute for attribute in inner.attribute if attribute.ref_attr_name]:
            if (value := values.get(attribute.ref_attr_name)) is None:
                inner.attribute.remove(attribute)
            else:
                name = attribute.name
                attribute.CopyFrom(value)
                attribute.name = name
    return function
