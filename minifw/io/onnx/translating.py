"""From ONNX's nodes to operators. Only their structure is translated, so the result holds at every size."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from math import prod
from typing import Any

import onnx

from minifw.io.building.symbols import Symbol
from minifw.io.onnx.batches import BatchProof
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.nodes import (
    Opsets,
    domain_of,
    function_of,
    graphs_in,
    has_function,
    nodes_within,
    opsets_of,
    output_types,
    schema_of,
    sorted_nodes,
)
from minifw.io.onnx.quantized_fusions import keep_bytes
from minifw.io.onnx.quantized_nodes import in_standard_nodes, opsets_for
from minifw.io.onnx.reading import read_array, read_attributes
from minifw.io.onnx.rules import IMPORTS, unsupported_attributes
from minifw.proto.files import FormatError
from minifw.proto.tensors import data_type_of
from minifw.refusals import Refusal, require
from minifw.tensor_types import Array, DType

COPIES = 16
"""Of a model's own weights and nodes, to which a small file may grow, beside the two allowances below."""
COPIED_BYTES = 1 << 26
"""Of weights that Identity nodes copy. Further ones are shared."""
INNER_NODES = 20_000
"""Of loops' bodies, which are translated again when an iteration turns out to change a shape."""

Scope = ChainMap[str, Symbol | None]
"""The tensor under each name. It is None if its node could not be translated."""


class _Reported(Exception):
    """A node cannot be translated because of a problem that has been noted."""


def _is_supported(dtype: DType) -> bool:
    try:
        data_type_of(dtype)
    except ValueError:
        return False
    return True


class Translator:
    def __init__(self, model: onnx.ModelProto, label: str) -> None:
        graph = model.graph
        self._label = label
        self._opsets = opsets_of(model)
        self._names = {x.name for x in (*graph.input, *graph.output)} | {x.name for x in graph.initializer}
        self._names.update(name for node in graph.node for name in (*node.input, *node.output, node.op_type))
        if not all(isinstance(name, str) for name in self._names):
            raise FormatError(f"{label} is damaged: it has names that are not UTF-8")
        readers = (node for node in nodes_within(graph.node) if node.op_type != "Identity")
        self._readings = Counter(name for node in readers for name in node.input)
        self._has_constant_nodes = any(node.op_type == "Constant" for node in graph.node)
        self._marked = {x.name for x in graph.value_info for entry in x.metadata_props if entry.value == "PARAMETER"}
        self._copied_bytes_left = COPIED_BYTES + COPIES * sum(prod(x.dims) for x in graph.initializer)
        self._inner_nodes_left = INNER_NODES + COPIES * sum(1 for _ in nodes_within(graph.node))
        self._conversions: dict[tuple[Symbol, DType], Symbol] = {}
        self.g = NetBuilder(self._names, keep_bytes)
        self.problems: list[tuple[str, str, object]] = []
        self.batch = BatchProof(self.g)

    def _weight(self, name: str, array: Array, is_parameter: bool) -> Symbol:
        x = self.g.stored(name, array, is_parameter)
        if is_parameter and self._readings[name] == 1:
            self.g.unshared.add(x)
        return x

    def _initializer(self, tensor: onnx.TensorProto, name: str) -> Symbol:
        """An exporter without Constant nodes keeps plain numbers among the weights. PyTorch's marks its parameters."""
        try:
            array = read_array(tensor)
        except (ValueError, TypeError, KeyError) as problem:
            raise FormatError(f"{self._label} has a damaged weight: {problem}") from None
        may_be_trained = array.ndim > 0 or self._has_constant_nodes or tensor.name in self._marked
        return self._weight(name, array, array.dtype.kind == "f" and may_be_trained)

    def graph(self, graph: onnx.GraphProto, inputs: Mapping[str, Symbol]) -> list[Symbol]:
        """The outputs of a model's graph, under its own names. They are incomplete if there are `problems`."""
        scope = Scope({x.name: self._initializer(x, x.name) for x in graph.initializer})
        scope.update(inputs)
        for node in sorted_nodes(in_standard_nodes(graph.node, self.g.new_name)):
            self.g.place = next(filter(None, node.output), "")
            self._node(node, scope, self._opsets, is_outermost=True)
        missing = [y.name for y in graph.output if y.name not in scope]
        self.problems += [("output", name, "nothing gives it") for name in missing]
        outputs = {}
        for name in (y.name for y in graph.output if not self.problems):
            outputs[name] = self._as_output(scope[name], name)
        return [outputs[y.name] for y in graph.output if y.name in outputs]

    def _as_output(self, y: Any, name: str) -> Symbol:
        if y.name == name and y not in self.g.arrays:
            return y  # type: ignore[no-any-return]
        if y.name == name:
            y.name = self.g.new_name(f"{name}/constant")
        copy = self.g.passed_on("Copy", y, name)
        self.batch.pass_on(y, copy)
        return copy

    def _inner(
        self, nodes: Sequence[onnx.NodeProto], scope: Scope, opsets: Opsets, outputs: Iterable[str]
    ) -> list[Symbol]:
        for node in sorted_nodes(in_standard_nodes(nodes, self.g.new_name)):
            self._node(node, scope, opsets)
        results = []
        for name in outputs:
            require(name in scope, f"nothing gives its result {name!r}")
            if (y := scope[name]) is None:
                raise _Reported
            results.append(y)
        return results

    def _subgraph(self, outer: Scope, opsets: Opsets, graph: onnx.GraphProto, inputs: Sequence[Symbol]) -> list[Symbol]:
        require(len(graph.input) == len(inputs), f"its graph must take {len(inputs)} inputs; got {len(graph.input)}")
        self._inner_nodes_left -= len(graph.node)
        if self._inner_nodes_left < 0:
            raise FormatError(f"{self._label} has loops that are nested too deeply")
        scope = outer.new_child({x.name: self._initializer(x, self.g.new_name(x.name)) for x in graph.initializer})
        scope.update(zip((x.name for x in graph.input), inputs, strict=True))
        return self._inner(graph.node, scope, opsets, [y.name for y in graph.output])

    def _expanded(self, schema: Any, node: onnx.NodeProto, inputs: list[Any], opsets: Opsets) -> list[Any]:
        function = function_of(schema, node, inputs, opsets[domain_of(node)])
        require(function.node, "ONNX does not define it for these inputs and attributes")
        absent = {name for name, x in zip_longest(function.input, inputs) if x is None}
        for inner in nodes_within(function.node):
            inner.input[:] = ["" if name in absent else name for name in inner.input]
        scope = Scope({name: x for name, x in zip(function.input, inputs, strict=False) if x})
        wanted = [own for own, name in zip(function.output, node.output, strict=False) if name]
        results = iter(self._inner(function.node, scope, {**opsets, **opsets_of(function)}, wanted))
        return [next(results) if name else None for name in node.output]

    def _by_rule(self, node: onnx.NodeProto, inputs: list[Any], attributes: dict[str, Any]) -> list[Any]:
        rule = IMPORTS[node.op_type]
        if problem := next(unsupported_attributes(rule, attributes), None):
            raise Refusal(problem)
        results = rule(self.g, *inputs, **attributes)
        results = results if isinstance(results, list) else [results]
        if extra := [name for name in node.output[len(results) :] if name]:
            raise Refusal(f"its output {extra[0]!r} is not supported")
        return results

    def _converted(self, x: Symbol, dtype: DType) -> Symbol:
        """A constant of a type that no blob can hold, such as bfloat16, in one that it can."""
        if (x, dtype) not in self._conversions:
            self._conversions[x, dtype] = self.g.constant(self.g.arrays[x], dtype)
        return self._conversions[x, dtype]

    def _outputs(
        self, node: onnx.NodeProto, inputs: list[Any], attributes: dict[str, Any], opsets: Opsets
    ) -> list[Any]:
        schema = schema_of(node, opsets)
        is_typed_by_rule = node.op_type == "Constant" or graphs_in(node)
        types = {} if is_typed_by_rule else output_types(schema, node, inputs, opsets)
        for x in (*filter(None, inputs), *types.values()):
            is_converted = node.op_type == "Cast" and x in self.g.arrays
            require(_is_supported(x.dtype) or is_converted, f"the element type {x.dtype} is not supported")
        if not all(_is_supported(x.dtype) for x in filter(None, inputs)):
            return [self._converted(inputs[0], types[node.output[0]].dtype)]
        try:
            require(node.op_type in IMPORTS and not domain_of(node), "the operator is not supported")
            results = self._by_rule(node, inputs, attributes)
        except Refusal:
            if not has_function(schema):
                raise
            results = self._expanded(schema, node, inputs, opsets)
        for name, y in zip(node.output, results, strict=False):
            if name in types and types[name].shape is not None and {*(y.shape or ())} <= {None}:
                y.shape = types[name].shape
            if name and y.dtype is None:
                y.dtype = (types.get(name) or inputs[0]).dtype
        return results

    def _inputs(self, node: onnx.NodeProto, scope: Scope, opsets: Opsets) -> list[Symbol | None]:
        """It first refuses a node for what is wrong with it whatever its inputs are."""
        schema = schema_of(node, opsets)
        domain = domain_of(node)
        if schema is None or not (has_function(schema) or (node.op_type in IMPORTS and not domain)):
            raise Refusal("the operator is not supported" + (f" (domain {domain})" if domain else ""))
        if not has_function(schema) and (
            found := [*unsupported_attributes(IMPORTS[node.op_type], read_attributes(node))]
        ):
            self.problems += [(node.op_type, self.g.place, problem) for problem in found]
            raise _Reported
        for name in node.input:
            require(not name or name in scope, f"nothing gives its input {name!r}")
        if any(scope[name] is None for name in node.input if name):
            raise _Reported
        return [scope[name] if name else None for name in node.input]

    def _node(self, node: onnx.NodeProto, scope: Scope, opsets: Opsets, is_outermost: bool = False) -> None:
        g = self.g
        results: Sequence[Symbol | None] = [None] * len(node.output)
        try:
            opsets = opsets_for(node, opsets)
            inputs = self._inputs(node, scope, opsets)
            attributes = read_attributes(node)
            g.opset = opsets.get("", 0)
            g.output_count = len(node.output)
            g.inline = partial(self._subgraph, scope, opsets)
            if is_outermost:
                inputs = self.batch.opened(node.op_type, inputs, attributes)
                if len(attributes) < len(node.attribute):  # ONNX's inference must not see the one that was dropped
                    kept = [attribute for attribute in node.attribute if attribute.name in attributes]
                    node = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output, attribute=kept)
            results = self._outputs(node, inputs, attributes, opsets)
            if is_outermost:
                results = [y and self._named(y, name) for name, y in zip(node.output, results, strict=False)]
                self.batch.follow(node, opsets.get("", 0), inputs, attributes, results)
        except _Reported:
            pass
        except FormatError:
            raise
        except Exception as problem:  # a damaged model can break a rule in any way
            self.problems.append((node.op_type, g.place, str(problem) or type(problem).__name__))
        scope.update((name, y) for name, y in zip(node.output, results, strict=False) if name)

    def _named(self, y: Symbol, name: str) -> Symbol:
        """A node's result under ONNX's name for it, unless it is an older tensor that was passed on."""
        if name and y.name not in self._names:
            y.name = name
        elif name and y in self.g.parameters and self._copied_bytes_left > 0:
            # A copy, because exporters spell equal but separate weights as Identity.
            self._copied_bytes_left -= self.g.arrays[y].nbytes
            return self._weight(name, self.g.arrays[y], is_parameter=True)
        return y
