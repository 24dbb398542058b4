"""How large a model would be with its own functions written out, found without writing them out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

import onnx

from minifw.io.onnx.nodes import nodes_of, nodes_within
from minifw.proto.files import FormatError
from minifw.proto.nets import MAX_OPERATORS

_NODE_BYTES = 1024
"""A large attribute counts as several nodes."""
_NODES = ""

Key = tuple[str, str, str]
"""A function's domain, name and overload."""
Size = Counter[str]
"""The number of `_NODES`, and for each attribute of the enclosing function, how often its value is copied in."""


def _callee(node: onnx.NodeProto) -> Key:
    return node.domain, node.op_type, node.overload


def _add(total: Size, part: Size, copies: int = 1) -> None:
    for name, count in part.items():
        total[name] = min(total[name] + copies * count, MAX_OPERATORS + 1)


def _attribute_size(attribute: onnx.AttributeProto, functions: Mapping[Key, Size]) -> Size:
    size = _size((node for graph in (attribute.g, *attribute.graphs) for node in graph.node), functions)
    size[_NODES] += attribute.ByteSize() // _NODE_BYTES
    if attribute.ref_attr_name:
        size[attribute.ref_attr_name] += 1
    return size


def _size(nodes: Iterable[onnx.NodeProto], functions: Mapping[Key, Size]) -> Size:
    total = Size()
    for node in nodes:
        callee = functions.get(_callee(node), Size())
        own = 1 + sum(map(len, (*node.input, *node.output, node.name, node.doc_string))) // _NODE_BYTES
        _add(total, Size({_NODES: own + callee[_NODES]}))
        for attribute in node.attribute:
            _add(total, _attribute_size(attribute, functions), max(callee[attribute.name], 1))
    return total


def check_inlined_size(model: onnx.ModelProto, label: str) -> None:
    """Forty functions that each call the last one twice would be a trillion nodes.

    So would a function that uses a graph twice, if it is called on a graph in which it is called again, and so on.
    """
    functions = defaultdict[Key, list[onnx.FunctionProto]](list)
    for function in model.functions:
        functions[function.domain, function.name, function.overload].append(function)
    calls = {
        key: [_callee(x) for each in same for x in nodes_within(nodes_of(each))] for key, same in functions.items()
    }
    try:
        order = list(TopologicalSorter(calls).static_order())
    except CycleError:
        raise FormatError(f"{label} has a function that calls itself") from None
    sizes: dict[Key, Size] = {}
    for key in filter(functions.__contains__, order):
        size = _size((node for each in functions[key] for node in each.node), sizes)
        for default in (attribute for each in functions[key] for attribute in each.attribute_proto):
            _add(size, _attribute_size(default, sizes), size[default.name])
        sizes[key] = size
    if _size(model.graph.node, sizes)[_NODES] > MAX_OPERATORS:
        raise FormatError(f"{label} has functions that expand to more than {MAX_OPERATORS} nodes")
