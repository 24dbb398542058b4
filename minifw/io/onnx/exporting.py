"""Nets to ONNX."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from numbers import Integral
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from minifw.core.reference import blob_name
from minifw.io.layers import Layer, layers
from minifw.io.mobile_exporter import fetch_all
from minifw.io.onnx.graph_builder import OPSET, GraphBuilder, node_of
from minifw.io.onnx.reading import Inputs
from minifw.io.onnx.rules import EXPORTS, ConversionError, Step, Symbol, needed_steps
from minifw.ops.errors import OperatorError
from minifw.ops.schema import instantiate
from minifw.refusals import Refusal, require
from minifw.tensor_types import FLOAT32, DType, TensorType
from minifw.workspace.model import Model, listed

IR_VERSION = 10
MAX_BYTES = 2**31 - 2**24
MAX_SETTING = 4096
"""The most elements of a weight that a shape rule may read."""
_STAND_INS = 256, 384
"""For a free dimension. The shapes are inferred with each, and a size that differs between the two is open."""

Problem = tuple[str, str, object]


def _symbol(name: str, trials: Sequence[TensorType]) -> Symbol:
    """What the types of one tensor in all trials have in common."""
    first = trials[0]
    shape = tuple(sizes[0] if len({*sizes}) == 1 else None for sizes in zip(*(x.shape for x in trials), strict=True))
    fixed = first.value is not None and all(x.value == first.value for x in trials)
    return Symbol(name, shape, first.dtype, np.array(first.value, first.dtype).reshape(first.shape) if fixed else None)


def _convert(g: GraphBuilder, trials: Sequence[Layer], known: dict[str, Symbol]) -> list[Symbol]:
    """An operator's outputs."""
    op, types = trials[0].op, list(zip(*(layer.outputs for layer in trials), strict=True))
    require(None not in (y for each in types for y in each), "its shapes depend on the data")
    outputs = [_symbol(g.new_name(f"{name}/{op.type}"), each) for name, each in zip(op.output, types, strict=True)]
    if all(y.constant is not None for y in outputs):
        return outputs
    g.place, g.result = op.output[0], outputs[0]
    given = EXPORTS[op.type](g, instantiate(op), *(known[name] for name in op.input))
    results = given if isinstance(given, list) else [given]
    for i, inferred in enumerate(outputs):
        if inferred.constant is None:
            outputs[i] = g.cast(results[i], inferred.dtype)
            outputs[i].shape = inferred.shape
    return outputs


def _build(g: GraphBuilder, trials: Iterable[Sequence[Layer]], known: dict[str, Symbol]) -> Iterator[Problem]:
    """Convert every operator, leaving each name's last tensor in `known`, and give what could not be converted."""
    for same in trials:
        op, outputs = same[0].op, list[Symbol]()
        try:
            require(op.type in EXPORTS, "ONNX has no equivalent, or it is not for inference")
            if all(name in known for name in op.input):
                outputs = _convert(g, same, known)
        except Refusal as refusal:
            yield op.type, "".join(op.output[:1]), refusal
        for name in op.output:
            known.pop(name, None)
        known.update(zip(op.output, outputs, strict=False))


def _infer(model: Model, weights: Iterable[Symbol], inputs: Inputs, free: Sequence[str]) -> list[list[Layer]]:
    """The layers with every free dimension at the first stand-in, and then with each in turn at the second."""
    types = {
        x.name: TensorType(
            x.shape, x.dtype, tuple(x.constant.ravel().tolist()) if x.constant.size <= MAX_SETTING else None
        )
        for x in weights
    }
    trials = []
    for changed in [None, *free]:
        for name, (dims, dtype) in inputs.items():
            types[name] = TensorType(tuple(_STAND_INS[n == changed] if isinstance(n, str) else n for n in dims), dtype)
        try:
            trials.append(list(layers(model.predict_net.op, types)))
        except OperatorError as error:
            raise OperatorError(f"with free sizes for {listed(free)}: {error}") if free else error from None
    return trials


def _output_dims(name: str, y: Symbol, trials: Sequence[Sequence[Layer]], free: Sequence[str]) -> list[Any]:
    """An open size that follows one free dimension in every trial gets its name."""
    last = [{n: x for layer in trial for n, x in zip(layer.op.output, layer.outputs, strict=True)} for trial in trials]
    shapes = [x.shape for types in last if (x := types.get(name))]
    named = {tuple(_STAND_INS[n == changed] for changed in [None, *free]): n for n in free}
    return [named.get(tuple(shape[axis] for shape in shapes), size) for axis, size in enumerate(y.shape)]


def _value_info(name: str, dims: Sequence[Any], dtype: DType) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), dims)


def _read_inputs(model: Model, shapes: Mapping[Any, Iterable[Any]], dtypes: Mapping[Any, Any]) -> Inputs:
    stated = {name: x.dtype for name, x in model.input_types.items()}
    stated |= {blob_name(name): np.dtype(dtype) for name, dtype in dtypes.items()}
    inputs = {}
    for name, shape in zip(map(blob_name, shapes), shapes.values(), strict=True):
        dims = tuple(int(n) if isinstance(n, Integral) else n for n in shape)
        if not all(n >= 0 if isinstance(n, int) else isinstance(n, str) and n for n in dims):
            raise ValueError(f"the shape of {name!r} must hold sizes and names; got {dims}")
        inputs[name] = dims, stated.get(name, FLOAT32)
    if lacking := [name for name in Model(model.init_net, model.predict_net).inputs if name not in inputs]:
        raise ValueError(f"input_shapes has no shape for {listed(lacking)}")
    return inputs


def _read_weights(model: Model) -> dict[str, Symbol]:
    model.refuse_incomplete()
    arrays = fetch_all(model.load_weights(), [name for name in model.needs if name not in model.inputs])
    if others := [name for name, x in arrays.items() if not isinstance(x, np.ndarray)]:
        raise RuntimeError(f"ONNX cannot hold {listed(others)}, which is not a tensor")
    return {name: Symbol(name, x.shape, x.dtype, x) for name, x in arrays.items()}


def to_onnx(
    init_net: Any,
    predict_net: Any,
    input_shapes: Mapping[Any, Sequence[int | str]],
    input_types: Mapping[Any, Any] | None = None,
) -> onnx.ModelProto:
    """A checked ONNX model with the same inputs and outputs. A name in a shape stands for any size.

    The nets are as for `Predictor`. An input is float32 unless the net or `input_types` gives another NumPy type.
    """
    model = Model(init_net, predict_net, input_shapes)
    inputs, known = _read_inputs(model, input_shapes, input_types or {}), _read_weights(model)
    free = list(dict.fromkeys(n for dims, _ in inputs.values() for n in dims if isinstance(n, str)))
    trials = _infer(model, known.values(), inputs, free)
    for name, (dims, dtype) in inputs.items():
        known[name] = Symbol(name, tuple(None if isinstance(n, str) else n for n in dims), dtype)
    g = GraphBuilder({*known, *(name for op in model.predict_net.op for name in op.output)})
    problems = list(_build(g, zip(*trials, strict=True), known))
    if problems := problems or [("output", x, "it cannot be exported") for x in model.outputs if x not in known]:
        raise ConversionError(f"export {model.label} to ONNX", problems)
    outputs: dict[Symbol, onnx.ValueInfoProto] = {}
    for name in model.outputs:
        y = known[name]
        result = y if y.producer and y not in outputs else g.node("Identity", y)
        # ONNX writes each name once, so an output that overwrites an input or a weight gets a suffix.
        result.name = g.new_name(f"{name}_out") if name in model.needs else name
        outputs[result] = _value_info(result.name, _output_dims(name, y, trials, free), y.dtype)
    fed = [_value_info(name, *kind) for name, kind in inputs.items()]
    return _checked_model(needed_steps(g.steps, outputs), model, fed, list(outputs.values()))


def _checked_model(steps: Sequence[Step], model: Model, inputs: list[Any], outputs: list[Any]) -> onnx.ModelProto:
    arrays = {x.name: x.constant for step in steps for x in step.inputs if x and x.constant is not None}
    if sum(array.nbytes for array in arrays.values()) > MAX_BYTES:
        raise RuntimeError(f"{model.label} has more than 2 GiB of weights, which one ONNX file cannot hold")
    nodes = [*map(node_of, steps)]
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    result = helper.make_model(
        helper.make_graph(nodes, model.predict_net.name or "net", inputs, outputs, weights),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="minifw",
        producer_version=version("minifw"),
    )
    try:
        onnx.checker.check_model(result, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as problem:
        raise RuntimeError(f"ONNX cannot express {model.label}: {problem}") from None
    return result
