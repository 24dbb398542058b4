"""Nets to ONNX."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from numbers import Integral
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from minifw.core.reference import blob_name
from minifw.io.building.symbols import Symbol, needed_steps
from minifw.io.building.tables import ConversionError
from minifw.io.free_sizes import FreeSize, Outcome, free_size
from minifw.io.mobile_exporter import fetch_all
from minifw.io.onnx.graph_builder import GraphBuilder, Problem
from minifw.io.onnx.int8_nets import in_qdq_form
from minifw.io.onnx.node_outcomes import OPSET, value_info
from minifw.ops.quantized.int8.tensors import Int8Tensor
from minifw.proto.nets import written_blobs
from minifw.refusals import listed
from minifw.tensor_types import FLOAT32
from minifw.workspace.model import Model

IR_VERSION = 10
MAX_BYTES = 2**31 - 2**24


def _read_inputs(model: Model, shapes: Mapping[Any, Iterable[Any]], dtypes: Mapping[Any, Any]) -> dict[str, Outcome]:
    stated = {name: x.dtype for name, x in model.input_types.items()}
    stated |= {blob_name(name): np.dtype(dtype) for name, dtype in dtypes.items()}
    inputs = {}
    for name, shape in zip(map(blob_name, shapes), shapes.values(), strict=True):
        dims = tuple(f"{name}_axis_{axis}" if n is None else n for axis, n in enumerate(shape))
        if not all(int(n) >= 0 if isinstance(n, Integral) else isinstance(n, str) and n for n in dims):
            raise ValueError(f"the shape of {name!r} must hold sizes, names and None; got {shape}")
        sizes = tuple(free_size(n) if isinstance(n, str) else int(n) for n in dims)
        inputs[name] = Outcome(stated.get(name, FLOAT32), sizes)
    if lacking := [name for name in Model(model.init_net, model.predict_net).inputs if name not in inputs]:
        raise ValueError(f"input_shapes has no shape for {listed(lacking)}")
    return inputs


def _read_weights(model: Model) -> dict[str, Any]:
    model.refuse_incomplete()
    weights = fetch_all(model.load_weights(), [name for name in model.needs if name not in model.inputs])
    if others := [name for name, x in weights.items() if not isinstance(x, np.ndarray | Int8Tensor)]:
        raise RuntimeError(f"ONNX cannot hold {listed(others)}, which is not a tensor")
    return weights


def _sizes_that_are_not_free(asked: Mapping[str, Outcome], fed: Mapping[str, Symbol]) -> Iterator[Problem]:
    for name, x in asked.items():
        for axis, (size, demanded) in enumerate(zip(x.shape or (), fed[name].shape, strict=True)):
            if isinstance(size, FreeSize) and demanded is not None:
                yield "input", name, f"axis {axis} cannot be free, because the net takes only the size {demanded} there"


def to_onnx(
    init_net: Any,
    predict_net: Any,
    input_shapes: Mapping[Any, Sequence[int | str | None]],
    input_types: Mapping[Any, Any] | None = None,
) -> onnx.ModelProto:
    """A checked ONNX model with the same inputs and outputs. A name or None in a shape stands for any size.

    The nets are as for `Predictor`. An input is float32 unless the net or `input_types` gives another NumPy type. Int8
    operators are exported in the QDQ form, and an output that is an Int8 blob as its bytes.
    """
    model = Model(init_net, predict_net, input_shapes)
    inputs = _read_inputs(model, input_shapes, input_types or {})
    ops, weights = in_qdq_form(model.predict_net.op, _read_weights(model))
    known = {name: Symbol(name, x.shape, x.dtype, x) for name, x in weights.items()}
    g = GraphBuilder({*inputs, *known, *written_blobs(ops)})
    fed = {name: g.describe(Symbol(name), x) for name, x in inputs.items()}
    known |= fed
    problems = [*g.convert(ops, known), *_sizes_that_are_not_free(inputs, fed)]
    if problems := problems or [("output", x, "it cannot be exported") for x in model.outputs if x not in known]:
        raise ConversionError(f"export {model.label} to ONNX", problems)
    captured = {x for symbols in g.captured.values() for x in symbols}
    outputs: list[Symbol] = []
    for name in model.outputs:
        y = known[name]
        outputs.append(y if y.producer and y not in outputs and y not in captured else g.copy(y))
        # ONNX writes each name once, so an output that overwrites an input or a weight gets a suffix.
        outputs[-1].name = g.new_name(f"{name}_out") if name in model.needs else name
    return _checked_model(g, model, inputs, outputs)


def _check(result: onnx.ModelProto) -> None:
    """ONNX's checker wants every output's rank, which may depend on the data. Runtimes do without it."""
    unranked = [y.type.tensor_type for y in result.graph.output if not y.type.tensor_type.HasField("shape")]
    for y in unranked:
        y.shape.SetInParent()
    onnx.checker.check_model(result)
    for y in unranked:
        y.ClearField("shape")
    onnx.shape_inference.infer_shapes(result, check_type=True, strict_mode=True)


def _checked_model(
    g: GraphBuilder, model: Model, inputs: Mapping[str, Outcome], outputs: Sequence[Symbol]
) -> onnx.ModelProto:
    steps = needed_steps(g.steps, outputs)
    arrays = {x.name: x.constant for step in steps for x in step.inputs if x and x.constant is not None}
    if sum(array.nbytes for array in arrays.values()) > MAX_BYTES:
        raise RuntimeError(f"{model.label} has more than 2 GiB of weights, which one ONNX file cannot hold")
    nodes = [*map(g.node_of, steps)]
    fed = [value_info(name, x) for name, x in inputs.items()]
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    result = helper.make_model(
        helper.make_graph(nodes, model.predict_net.name or "net", fed, g.ports(outputs), weights),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="minifw",
        producer_version=version("minifw"),
    )
    try:
        _check(result)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as problem:
        raise RuntimeError(f"ONNX cannot express {model.label}: {problem}") from None
    return result
