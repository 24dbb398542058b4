"""ONNX files, and the parts of a model in plain Python terms."""

import os
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from onnx import helper, numpy_helper
from onnx.external_data_helper import load_external_data_for_model, uses_external_data

from minifw.io.onnx.function_sizes import check_inlined_size
from minifw.io.onnx.nodes import every_node, graphs_in, nodes_within, opsets_of
from minifw.proto.declarations import BlobInfo, Dims
from minifw.proto.files import FormatError, is_onnx, parse_message, refuse_foreign
from minifw.proto.nets import MAX_OPERATORS, is_path
from minifw.proto.tensors import data_type_of
from minifw.refusals import Refusal
from minifw.tensor_types import STRING, Array, DType

OLDEST_OPSET = 7
"""ONNX's own converter brings an older model up to it."""


def label_of(source: Any) -> str:
    return os.fspath(source) if is_path(source) else "the ONNX model"


def _parse(source: Any) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return source
    if not is_path(source) and not isinstance(source, bytes):
        raise TypeError(f"an ONNX model is a ModelProto, bytes or a path; got {type(source).__name__}")
    if not is_onnx(data := Path(source).read_bytes() if is_path(source) else source):
        refuse_foreign(data[:256], label_of(source))
        raise FormatError(f"{label_of(source)} is not an ONNX model")
    return parse_message(onnx.ModelProto, data, label_of(source))


def _tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    nodes = every_node(model)
    graphs = [model.graph, *(graph for node in nodes for graph in graphs_in(node))]
    return [x for graph in graphs for x in graph.initializer] + [each.t for node in nodes for each in node.attribute]


def read_model(source: Any) -> tuple[onnx.ModelProto, list[str]]:
    """A model with its weights in it and its own functions written out, and the other files that it took."""
    model, label = _parse(source), label_of(source)
    if not model.opset_import or not model.graph.output:
        raise FormatError(f"{label} is truncated or is not a whole model: it has no opset, or no outputs")
    opset = opsets_of(model).get("", OLDEST_OPSET)
    if opset > (newest := onnx.defs.onnx_opset_version()) or opset < 1:
        raise FormatError(f"{label} has opset {opset}; those up to {newest} are supported")
    if model.functions:
        check_inlined_size(model, label)
    files = [entry.value for x in _tensors(model) for entry in x.external_data if entry.key == "location"]
    try:
        if is_path(source) and files:  # ONNX refuses a weight file outside the model's folder
            load_external_data_for_model(model, str(Path(source).absolute().parent))
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
    except (onnx.checker.ValidationError, TypeError, ValueError, OSError, RuntimeError) as problem:
        raise FormatError(f"cannot read {label} with its weight files: {problem}") from None
    if files and any(map(uses_external_data, _tensors(model))):
        raise FormatError(f"{label} keeps its weights in other files, so it must be given by its path")
    if (count := sum(1 for _ in nodes_within(model.graph.node))) > MAX_OPERATORS:
        raise FormatError(f"{label} has {count} nodes; the limit is {MAX_OPERATORS}")
    try:
        if opset < OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as problem:
        raise FormatError(f"{label} has opset {opset}, which ONNX cannot bring up to date: {problem}") from None
    return model, list(dict.fromkeys(files))


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in graph.initializer}
    return [x for x in graph.input if x.name not in weights]


def stated_shape(x: onnx.ValueInfoProto) -> Dims | None:
    if not x.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or None
        for size in x.type.tensor_type.shape.dim
    )


def onnx_inputs(model: Any) -> dict[str, Dims | None]:
    """The inputs that a model, or a file of one, must be fed, with their shapes where it states them."""
    return {x.name: stated_shape(x) for x in fed_inputs(_parse(model).graph)}


def element_type(code: int) -> DType:
    """The NumPy type for one of ONNX's, if blobs can hold it."""
    try:
        data_type_of(dtype := helper.tensor_dtype_to_np_dtype(code))
    except (KeyError, ValueError):
        name = onnx.TensorProto.DataType.Name(code) if code in onnx.TensorProto.DataType.values() else code
        raise ValueError(f"the element type {name} is not supported") from None
    return dtype


def _override(name: str, stated: Dims | None, given: Iterable[Any]) -> Dims:
    dims = tuple(int(size) if isinstance(size, Integral) else size for size in given)
    if not all(size is None or isinstance(size, str) or (isinstance(size, int) and size >= 0) for size in dims):
        raise ValueError(f"the shape of {name!r} must hold sizes, and None or names for free ones; got {dims}")
    if stated is not None and len(stated) != len(dims):
        raise ValueError(f"the model takes {name!r} in the shape {stated}; got {dims}")
    return dims


def read_inputs(graph: onnx.GraphProto, shapes: Mapping[str, Any], label: str) -> list[BlobInfo]:
    """The inputs' shapes, which `shapes` overrides, and their types."""
    inputs = []
    for x in fed_inputs(graph):
        if not x.type.HasField("tensor_type"):
            raise FormatError(f"input {x.name!r} of {label} is not a tensor")
        try:
            dtype = element_type(x.type.tensor_type.elem_type)
        except ValueError as problem:
            raise FormatError(f"input {x.name!r} of {label}: {problem}") from None
        shape = _override(x.name, stated_shape(x), shapes[x.name]) if x.name in shapes else stated_shape(x)
        inputs.append(BlobInfo(x.name, shape, dtype))
    if unknown := shapes.keys() - (names := [x.name for x in inputs]):
        raise ValueError(f"{label} has no input {min(unknown)!r}; its inputs are {', '.join(map(repr, names))}")
    return inputs


def read_array(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
    """Strings become bytes, as in a blob."""
    if isinstance(tensor, onnx.SparseTensorProto):
        raise Refusal("sparse tensors are not supported")
    if tensor.data_type == onnx.TensorProto.STRING:
        return np.fromiter(tensor.string_data, STRING).reshape(tuple(tensor.dims))
    return numpy_helper.to_array(tensor)


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: x.decode(errors="replace") if isinstance(x, bytes) else x for name, x in values.items()}
