"""What export rules build ONNX nodes with."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from minifw.io.onnx.builders import Builder
from minifw.io.onnx.rules import Step, Symbol
from minifw.refusals import Refusal
from minifw.tensor_types import FLOAT16, FLOAT32, INT32, INT64, STRING, DType

OPSET = 21
"""Of exported models."""
END = 2**63 - 1
"""How ONNX's Slice spells the end of an axis."""


def node_of(step: Step) -> onnx.NodeProto:
    inputs = [x.name if x else "" for x in step.inputs]
    return helper.make_node(step.kind, inputs, [y.name for y in step.outputs], **step.arguments)


def _output_dtypes(step: Step) -> list[DType]:
    """By ONNX's own schema, which also refuses the element types that a node does not take."""
    given = {x.name: x.dtype for x in step.inputs if x}
    types = {name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x), None) for name, x in given.items()}
    try:
        results = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(step.kind, OPSET), node_of(step), types)
    except onnx.checker.ValidationError:
        names = ", ".join("string" if x == STRING else x.name for x in given.values())
        raise Refusal(f"ONNX's {step.kind} does not take inputs of {names}") from None
    return [helper.tensor_dtype_to_np_dtype(results[y.name].tensor_type.elem_type) for y in step.outputs]


class GraphBuilder(Builder):
    """Every symbol has an element type."""

    def __init__(self, taken: Iterable[str]) -> None:
        super().__init__(taken)
        self.result = Symbol("")
        """The shape and type of the first output of the operator that is being converted."""

    def nodes(self, kind: str, inputs: Sequence[Any], count: int, **attributes: Any) -> list[Symbol]:
        """An input may be a symbol, None, an array, or a list of integers."""
        symbols = [
            x if x is None or isinstance(x, Symbol) else self.constant(x, getattr(x, "dtype", np.int64)) for x in inputs
        ]
        step = self._append(kind, symbols, count, attributes)
        for y, dtype in zip(step.outputs, _output_dtypes(step), strict=True):
            y.dtype = dtype
        return step.outputs

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> Symbol:
        return self.nodes(kind, inputs, 1, **attributes)[0]

    def _transpose(self, x: Symbol, axes: list[int]) -> Symbol:
        return self.node("Transpose", x, perm=axes)

    def reshape(self, x: Symbol, shape: Sequence[int]) -> Symbol:
        """As in ONNX, a 0 keeps a size and -1 takes what is left."""
        if x.constant is not None and 0 not in shape:
            return self.derived(x, "reshaped", x.constant.reshape(shape))
        return self.node("Reshape", x, list(shape))

    def cast(self, x: Symbol, dtype: DType) -> Symbol:
        if x.dtype == dtype:
            return x
        y = self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))
        y.shape = x.shape
        return y

    def widened(self, x: Symbol) -> Symbol:
        """x in at least 32 bits. Definitions round float16 only at the end, and some nodes take no small integers."""
        if x.dtype.itemsize >= INT32.itemsize:
            return x
        return self.cast(x, FLOAT32 if x.dtype == FLOAT16 else INT32)

    def integers(self, x: Symbol) -> Symbol:
        """An input that holds sizes or positions, as the vector of int64 that ONNX takes."""
        if x.constant is not None:
            return self.constant(x.constant.ravel(), INT64)
        return self.cast(x if x.ndim == 1 else self.reshape(x, [-1]), INT64)

    def cropped(self, x: Symbol, pads: Sequence[int], axes: Sequence[int]) -> Symbol:
        """x without what the negative pads cut off. The leading pads of all the axes come first."""
        if min(pads) >= 0:
            return x
        starts = [max(-head, 0) for head in pads[: len(axes)]]
        ends = [tail if tail < 0 else END for tail in pads[len(axes) :]]
        return self.node("Slice", x, starts, ends, axes)

    def padded(self, x: Symbol, pads: Sequence[int], axes: Sequence[int], value: float = 0, mode: str = "") -> Symbol:
        """Negative pads crop afterwards, so a reflection may repeat what they remove."""
        if max(pads) > 0:
            with np.errstate(over="ignore"):
                fill = np.array(value, x.dtype)
            x = self.node("Pad", x, [max(pad, 0) for pad in pads], fill, axes, mode=mode or None)
        return self.cropped(x, pads, axes)

    def reshape_like(self, x: Symbol, like: Symbol) -> Symbol:
        return self.node("Reshape", x, self.node("Shape", like), allowzero=1)

    def unsqueeze(self, x: Symbol, axes: Iterable[int]) -> Symbol:
        return self.node("Unsqueeze", x, added) if (added := list(axes)) else x

    def channels_first(self, op: Any, x: Symbol) -> Symbol:
        return self.transpose(x, [0, x.ndim - 1, *range(1, x.ndim - 1)]) if op.order == "NHWC" else x

    def in_order(self, op: Any, y: Symbol) -> Symbol:
        """The inverse of `channels_first`, for the operator's result."""
        return self.transpose(y, [0, *range(2, self.result.ndim), 1]) if op.order == "NHWC" else y
