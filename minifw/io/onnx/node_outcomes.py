"""What is known of an exported node's outputs: from ONNX's own inference, and from following arithmetic on shapes."""

import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from minifw.io.free_sizes import FreeSize, Outcome, any_integer, exact_quotient, free_size, is_fixed
from minifw.io.onnx.reading import stated_shape
from minifw.ops.shape_rules import MAX_RANK
from minifw.refusals import Refusal
from minifw.tensor_types import INT32, INT64, STRING

OPSET = 21
"""Of exported models."""


def value_info(name: str, x: Outcome, label: Callable[[FreeSize], str | None] = lambda size: size.name) -> Any:
    dims = None if x.shape is None else [label(n) if isinstance(n, FreeSize) else int(n) for n in x.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), dims)


def elements_of(x: Outcome) -> Any:
    """As an array, if every one is known."""
    if x.value is None or x.shape is None or not is_fixed(x.value):
        return None
    return np.array(x.value, x.dtype).reshape(x.shape)


def _inferred(node: onnx.NodeProto, inputs: Mapping[str, Outcome]) -> list[Outcome]:
    types = {name: value_info(name, x, lambda size: size.key).type for name, x in inputs.items()}
    arrays = {name: elements_of(x) for name, x in inputs.items() if x.dtype != STRING}
    data = {name: numpy_helper.from_array(array) for name, array in arrays.items() if array is not None}
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    opsets = [helper.make_opsetid("", OPSET)]
    results = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
    sizes = {n.key: n for x in inputs.values() for n in x.shape or () if isinstance(n, FreeSize)}
    outcomes = []
    for name in node.output:
        y = results[name].tensor_type
        dims = (n.dim_value if n.HasField("dim_value") else sizes.get(n.dim_param, free_size()) for n in y.shape.dim)
        shape = tuple(dims) if y.HasField("shape") else None
        outcomes.append(Outcome(helper.tensor_dtype_to_np_dtype(y.elem_type), shape))
    return outcomes


def _quotient(a: Any, b: Any) -> Any:
    """ONNX's division rounds towards 0."""
    if is_fixed([a, b]):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return any_integer() if (exact := exact_quotient(a, b)) is None else exact


def _elementwise(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    return np.frompyfunc(function, 2, 1)(a, b)


def _slice(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Iterable[int] = (1,)) -> Any:
    [start], [end], [step] = starts, ends, steps
    return x[max(start, -len(x)) : end : step]


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"), lambda x, *settings: x),
    "Concat": lambda *xs: np.concatenate(xs),
    "Gather": lambda x, indices: x[indices.astype(INT64)],
    "Slice": _slice,
    "Add": partial(_elementwise, operator.add),
    "Sub": partial(_elementwise, operator.sub),
    "Mul": partial(_elementwise, operator.mul),
    "Div": partial(_elementwise, _quotient),
}
"""On vectors of Python's integers and free sizes."""
_SELECTIONS = "Gather", "Slice"


def _is_sizes(x: Outcome) -> bool:
    """Whether it is like a shape or one size."""
    is_short = x.shape is not None and len(x.shape) <= 1 and is_fixed(x.shape) and prod(x.shape) <= 2 * MAX_RANK
    return is_short and x.dtype in (INT32, INT64)


def _elements(node: onnx.NodeProto, inputs: Mapping[str, Outcome], y: Outcome) -> tuple[Any, ...] | None:
    xs = [inputs.get(name) for name in node.input]
    if not _is_sizes(y):
        return None
    if node.op_type == "Shape" and xs[0] and xs[0].shape is not None:
        bounds = {attribute.name: attribute.i for attribute in node.attribute}
        return xs[0].shape[bounds.get("start") : bounds.get("end")]
    values = [x.value for x in xs if x and x.value is not None and _is_sizes(x)]
    if node.op_type not in _ARITHMETIC or len(values) < len(xs):
        return None
    if node.op_type in _SELECTIONS and not all(map(is_fixed, values[1:])):
        return None
    with suppress(IndexError, ValueError, ZeroDivisionError):  # the model fails here when it runs
        elements = _ARITHMETIC[node.op_type](*(np.fromiter(value, object) for value in values)).tolist()
        limits = np.iinfo(y.dtype)
        if all(isinstance(n, FreeSize) or limits.min <= n <= limits.max for n in elements):
            return tuple(elements)
    return None


def _with_uncut_sizes(node: onnx.NodeProto, inputs: Mapping[str, Outcome], y: Outcome) -> Outcome:
    """ONNX forgets every size if a slice's bounds are computed."""
    x = inputs[node.input[0]]
    axes = elements_of(inputs[node.input[3]]) if any(node.input[3:4]) else None
    if axes is None or not x.shape or not y.shape:
        return y
    cut = axes % len(x.shape)
    return y._replace(shape=tuple((y.shape if axis in cut else x.shape)[axis] for axis in range(len(x.shape))))


def _with_carried_ranks(node: onnx.NodeProto, outcomes: list[Outcome]) -> list[Outcome]:
    """ONNX forgets the rank of what a loop carries, even if the body keeps it."""
    body = helper.get_node_attr_value(node, "body")
    kept = list(outcomes)
    for i, (x, y) in enumerate(zip(body.input[2:], body.output[1:], strict=False)):
        before, after = stated_shape(x), stated_shape(y)
        if before is not None and after is not None and len(before) == len(after):
            kept[i] = Outcome(outcomes[i].dtype, tuple(free_size() for _ in before))
    return kept


def node_outcomes(node: onnx.NodeProto, inputs: Mapping[str, Outcome]) -> list[Outcome]:
    """ONNX's schema also refuses the element types that a node does not take."""
    try:
        try:
            first, *others = _inferred(node, inputs)
        except onnx.shape_inference.InferenceError:  # which matters only if the node is used
            first, *others = _inferred(node, {name: Outcome(x.dtype) for name, x in inputs.items()})
    except onnx.checker.ValidationError:
        names = ", ".join("string" if x.dtype == STRING else x.dtype.name for x in inputs.values())
        raise Refusal(f"ONNX's {node.op_type} does not take inputs of {names}") from None
    except onnx.shape_inference.InferenceError as problem:
        raise Refusal(f"ONNX refuses its {node.op_type} node: {problem}") from None
    if node.op_type == "Loop":
        return _with_carried_ranks(node, [first, *others])
    if node.op_type == "Slice":
        first = _with_uncut_sizes(node, inputs, first)
    return [first._replace(value=_elements(node, inputs, first)), *others]
