"""An ONNX model as a predict net and its weights."""

from typing import Any, NamedTuple

import onnx

from minifw.io.building.operator_builder import free_symbols
from minifw.io.building.symbols import Symbol
from minifw.io.building.tables import ConversionError
from minifw.io.mobile_exporter import assemble
from minifw.io.onnx.reading import label_of, read_inputs, read_model, stated_shape
from minifw.io.onnx.translating import Translator
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.declarations import (
    FREE,
    BlobInfo,
    InputShapes,
    as_declared,
    declare_inputs,
    declare_interface,
    declare_parameters,
)
from minifw.tensor_types import Array
from minifw.workspace.model import declared_inputs


class Translation(NamedTuple):
    net: NetDef
    weights: dict[str, Array]
    """Those that the model holds are in its order."""
    files: list[str]
    """The model's other files, within its folder."""


def _guarded(translator: Translator, x: BlobInfo) -> Symbol:
    """An input as the nodes see it. Its sizes stay unknown, and only its rank may be relied on."""
    given = Symbol(x.name, None if x.shape is None else (None,) * len(x.shape), x.dtype)
    if x.shape is None:
        return given
    name = translator.g.new_name(f"{x.name}/checked")
    return translator.g.passed_on("Alias", given, name, required_shape=[*as_declared(x.shape)])


def _output(stated: onnx.ValueInfoProto, y: Symbol, is_overridden: bool) -> BlobInfo:
    shape = stated_shape(stated)
    return BlobInfo(y.name, y.shape if shape is None or is_overridden else shape, y.dtype)


def translate(source: Any, input_shapes: InputShapes | None = None) -> Translation:
    label = label_of(source)
    model, files = read_model(source)
    graph = model.graph
    translator = Translator(model, label)
    g = translator.g
    stated = read_inputs(graph, {}, label)
    inputs = read_inputs(graph, input_shapes or {}, label)
    guarded = {x.name: _guarded(translator, x) for x in inputs}
    batched = translator.batch.begin({guarded[x.name]: x.shape for x in stated if x.shape is not None})
    outputs = translator.graph(graph, guarded)
    if translator.problems:
        raise ConversionError(f"import {label}", translator.problems)
    if translator.batch.holds_for(outputs):
        for x in batched:
            assert x.producer
            x.producer.arguments["required_shape"][0] = FREE
    weights = [x for x in free_symbols(g.steps, outputs) if x in g.arrays]
    net = g.net(g.steps, [*(Symbol(x.name) for x in inputs), *weights], outputs)
    net.name = str(graph.name)
    declare_inputs(net, {x.name: x.declared for x in inputs})
    declare_parameters(net, [x.name for x in weights if x in g.parameters])
    results = (_output(*pair, bool(input_shapes)) for pair in zip(graph.output, outputs, strict=True))
    declare_interface(net, [*results, *inputs])
    needed = set(weights)
    arrays = {x.name: array for x, array in g.arrays.items() if x in needed}
    g.arrays.clear()  # the builder is in a cycle, and would hold the weights until a collection
    return Translation(net, arrays, files)


def from_onnx(model: Any, input_shapes: InputShapes | None = None) -> tuple[NetDef, NetDef]:
    """The init net and the predict net for an ONNX model, which is a `ModelProto`, bytes or a path.

    `input_shapes` overrides the shapes that the model states. None or a name in a shape stands for any size.
    """
    net, weights, _ = translate(model, input_shapes)
    return assemble(net, weights, declared_inputs(net))
