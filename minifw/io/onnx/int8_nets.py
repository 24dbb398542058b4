"""A net of Caffe2's Int8 operators in the QDQ form, in which ONNX spells a quantised model.

Each becomes its float operator, with a DequantizeLinear before each Int8 input and a QuantizeLinear after it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minifw.io.mobile_exporter import make_op
from minifw.ops.errors import OperatorError
from minifw.ops.quantized.int8.conversions import Int8Dequantize, Int8Fill, Int8Quantize
from minifw.ops.quantized.int8.family import Int8Operator, quantization_of
from minifw.ops.quantized.int8.tensors import Int8Tensor
from minifw.proto.arguments import make_argument
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import Refusal, require
from minifw.runtime.graph import Call
from minifw.tensor_types import FLOAT32, INT32, UINT8, Array, Quantization, TensorType

_PLAIN = TensorType((), FLOAT32)
_OWN_DEFAULTS = ("order", "axis", "count_include_pad", "starts", "ends")
"""Arguments that an Int8 operator settles otherwise than its float operator."""


def _float_definition(op: Int8Operator) -> OperatorDef:
    """Without its blobs, and for channels-first images if it slides a window over them."""
    kind = op.definition.type.removeprefix("Int8").removesuffix("Relu" if op.rectifies else "")
    arguments = {x.name: x for x in op.definition.arg}
    settled = {name: getattr(op, name, None) for name in _OWN_DEFAULTS}
    if op.hints.image_layout:
        settled["order"] = "NCHW"
    if sizes := getattr(op, "output_size", ()):
        kind = "Resize"
        axes = (1, 2) if settled["order"] == "NHWC" else (2, 3)
        settled |= {"sizes": sizes, "axes": axes, "mode": "nearest", "coordinates": "asymmetric", "rounding": "floor"}
    arguments |= {name: make_argument(name, value) for name, value in settled.items() if value not in (None, ())}
    return OperatorDef(type="Sum" if kind == "Add" else kind, arg=arguments.values())


class _Rewriting:
    def __init__(self, weights: Mapping[str, Any]) -> None:
        self.ops: list[OperatorDef] = []
        self.arrays = {name: x.data if isinstance(x, Int8Tensor) else x for name, x in weights.items()}
        self._types = {
            name: TensorType((), x.data.dtype, quantization=x.quantization)
            for name, x in weights.items()
            if isinstance(x, Int8Tensor)
        }
        """Of the Int8 blobs, without their shapes."""
        self._place = ""

    def _name(self) -> str:
        return f"{self._place}/{len(self.ops) + len(self.arrays)}"

    def _weight(self, array: Array) -> str:
        self.arrays[name := self._name()] = array
        return name

    def _add(self, kind: str, *inputs: str, output: str = "") -> str:
        self.ops.append(make_op(kind, inputs, [output := output or self._name()]))
        return output

    def _numbers(self, x: TensorType) -> list[str]:
        """The blobs of its scale and its zero point."""
        scale, zero_point = quantization_of(x)
        return [self._weight(np.array(scale, FLOAT32)), self._weight(np.array(zero_point, x.dtype))]

    def add(self, definition: OperatorDef) -> None:
        call = Call(definition, anywhere=True)
        op = call.op
        inputs = [self._types.get(name, _PLAIN) for name in call.inputs]
        self._place = "".join(call.outputs[:1])
        for name in call.outputs:
            self._types.pop(name, None)
        for name, port, x in zip(call.inputs, op.input_ports, inputs, strict=True):
            call.check_int8(name, port, x)
        if isinstance(op, Int8Fill):
            [y] = op.infer()
            self._add("Alias", self._weight(op.vector.reshape(y.shape)), output=self._place)
            self._types[self._place] = y
        elif isinstance(op, Int8Dequantize):
            self._add("DequantizeLinear", *call.inputs, *self._numbers(inputs[0]), output=self._place)
        elif isinstance(op, Int8Operator):
            self._add_quantised(op, inputs)
        else:
            require(not any(x.quantization for x in inputs), "in ONNX it cannot take an Int8 blob")
            self.ops.append(definition)

    def _add_quantised(self, op: Int8Operator, inputs: Sequence[TensorType]) -> None:
        """The bytes are what changes its order, since runtimes look for DequantizeLinear right next to a layer."""
        first, *others = op.definition.output
        for port, x in zip(op.input_ports, inputs, strict=True):
            op.check_input(port, x)
        self._types[first] = y = TensorType((), UINT8, quantization=op.output_quantization(inputs))
        is_turned = op.hints.image_layout == "channels-last"
        reads = []
        for name, port, x in zip(op.definition.input, op.input_ports, inputs, strict=True):
            if port == "b":
                scale = quantization_of(inputs[0]).scale * quantization_of(inputs[1]).scale
                x = TensorType((), INT32, quantization=Quantization(scale, 0))
            elif is_turned:
                name = self._add("NHWC2NCHW", name)
            reads.append(self._add("DequantizeLinear", name, *self._numbers(x)) if x.quantization else name)
        real = reads[0] if isinstance(op, Int8Quantize) else self._add_float(op, reads, others)
        result = self._add("QuantizeLinear", real, *self._numbers(y), output="" if is_turned else first)
        if is_turned:
            self._add("NCHW2NHWC", result, output=first)

    def _add_float(self, op: Int8Operator, reads: Sequence[str], side_outputs: Sequence[str]) -> str:
        definition = _float_definition(op)
        real = self._name()
        if definition.type == "Concat":
            side_outputs = side_outputs or [f"{real}/split_info"]
        definition.input.extend(reads)
        definition.output.extend([real, *side_outputs])
        self.ops.append(definition)
        return self._add("Relu", real) if op.rectifies and op.Y_zero_point else real


def in_qdq_form(
    ops: Sequence[OperatorDef], weights: Mapping[str, Any]
) -> tuple[Sequence[OperatorDef], dict[str, Array]]:
    """Operators and weights in which each Int8 blob is a plain tensor of its integers."""
    rewriting = _Rewriting(weights)
    if not any(op.type.startswith("Int8") for op in ops) and not any(
        isinstance(x, Int8Tensor) for x in weights.values()
    ):
        return ops, rewriting.arrays
    for op in ops:
        try:
            rewriting.add(op)
        except Refusal as refusal:
            raise OperatorError.of(op, f"it cannot be exported: {refusal}") from None
    return rewriting.ops, rewriting.arrays
