"""Writing the int8 net. Each blob is offered in every form that it has, and what nothing reads is dropped."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from minifw.io.mobile_exporter import make_op
from minifw.io.quantizing.calibrating import Calibration
from minifw.io.quantizing.dataflow import Dataflow
from minifw.io.quantizing.layers import Layer
from minifw.io.quantizing.placing import ACTIVATIONS, Placement, operands, results
from minifw.io.quantizing.ranges import Code
from minifw.ops.schema import REGISTRY, instantiate
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.tensor_types import FLOAT32, UINT8

_FLOAT_HINTS = ("exhaustive_search", "float16_compute")


def add_code(flow: Dataflow, name: str, code: Code) -> list[str]:
    """The blobs of the scale and the zero point."""
    scale = flow.add_weight(f"{name}/scale", np.array(code.scale, FLOAT32))
    return [scale, flow.add_weight(f"{name}/zero", np.array(code.zero, UINT8))]


def _saturation_does(op: OperatorDef, code: Code) -> bool:
    """Whether an activation changes no byte of this code."""
    if op.input[1:]:
        return False
    operator: Any = instantiate(op)
    floor, ceiling = (0, None) if op.type == "Relu" else (operator.min, operator.max)
    low, high = code.bounds
    slack = code.scale / 4
    return (floor is None or floor < low + slack) and (ceiling is None or ceiling > high - slack)


class _Writer:
    def __init__(self, flow: Dataflow, placement: Placement, calibration: Calibration) -> None:
        self.flow = flow.copy()
        self.flow.ops = []
        self._stored = placement.stored
        self._calibration = calibration
        self._codes = calibration.codes(placement)
        self._numbers: dict[str, list[str]] = {}
        for family in placement.families():
            self._numbers |= dict.fromkeys(family, add_code(self.flow, family[0], self._codes[family[0]]))
        self._bytes: dict[str, str] = {}
        self._rounded: dict[str, str] = {}

    def _offer(self, name: str) -> str:
        """The name for a blob's bytes. Whoever writes them then calls `_dequantize`."""
        self._bytes[name] = self.flow.new_name(f"{name}/bytes")
        return self._bytes[name]

    def _dequantize(self, name: str) -> None:
        if name in self._stored:
            self._rounded[name] = self.flow.new_name(f"{name}/rounded")
            inputs = [self._bytes[name], *self._numbers[name]]
            self.flow.ops.append(make_op("DequantizeLinear", inputs, [self._rounded[name]]))

    def _before_rounding(self, name: str, activation: OperatorDef) -> str:
        """A blob that has the same bytes as the result of an activation.

        Other runtimes want a layer's result rounded at once. That changes no byte, since an activation keeps the order.
        """
        x, *bounds = activation.input
        if _saturation_does(activation, self._codes[name]):
            return x
        integers, rounded, y = (self.flow.new_name(f"{name}/early") for _ in range(3))
        self.flow.ops += [
            make_op("QuantizeLinear", [x, *self._numbers[name]], [integers], by_reciprocal=1),
            make_op("DequantizeLinear", [integers, *self._numbers[name]], [rounded]),
            OperatorDef(type=activation.type, input=[rounded, *bounds], output=[y], arg=activation.arg),
        ]
        return y

    def quantize(self, name: str, producer: OperatorDef | None = None) -> None:
        """If the blob is coded."""
        if name not in self._codes:
            return
        source = name
        if producer and producer.type in ACTIVATIONS and self.flow.may_rewrite(producer):
            source = self._before_rounding(name, producer)
        is_computed = producer is not None and producer.type != "Alias"  # as on import from ONNX
        inputs = [source, *self._numbers[name]]
        self.flow.ops.append(make_op("QuantizeLinear", inputs, [self._offer(name)], by_reciprocal=is_computed or None))
        self._dequantize(name)

    def in_float(self, op: OperatorDef, is_exact: bool) -> OperatorDef:
        copy = OperatorDef()
        copy.CopyFrom(op)
        if not is_exact:
            copy.input[:] = [self._rounded.get(name, name) for name in op.input]
        self.flow.ops.append(copy)
        return copy

    def on_bytes(self, op: OperatorDef) -> None:
        inputs = [*(self._bytes[name] for name in operands(op)), *op.input[len(operands(op)) :]]
        spare = [self.flow.new_name(name) for name in op.output[len(results(op)) :]]
        outputs = [*map(self._offer, results(op)), *spare]
        self.flow.ops.append(OperatorDef(type=op.type, input=inputs, output=outputs, arg=op.arg))
        for name in results(op):
            self._dequantize(name)

    def in_int8(self, layer: Layer) -> OperatorDef:
        filters = self._calibration.filters(layer, self._codes[layer.x])
        inputs = [
            self._bytes[layer.x],
            *self._numbers[layer.x],
            self.flow.share_weight(f"{layer.name}/W_int8", filters.w),
            self.flow.add_weight(f"{layer.name}/W_scale", filters.scales),
            self.flow.add_weight(f"{layer.name}/b_int32", filters.b),
        ]
        op = make_op("QuantizedConv" if layer.is_conv else "QuantizedFC", inputs, [layer.y])
        known = REGISTRY[op.type].schema.arguments.keys() - _FLOAT_HINTS
        op.arg.extend(argument for argument in layer.op.arg if argument.name in known)
        self.flow.ops.append(op)
        return op


def rewritten(flow: Dataflow, placement: Placement, calibration: Calibration, exact: Collection[Layer]) -> Dataflow:
    """The `exact` layers stay in float, and read their inputs as those are before rounding."""
    writer = _Writer(flow, placement, calibration)
    layers: Mapping[str, Layer] = {layer.y: layer for layer in placement.layers}
    exact_results = {layer.y for layer in exact}
    selected = {op.output[0] for op in placement.selections}
    for name in (*flow.inputs, *flow.weights):
        writer.quantize(name)
    for op in flow.ops:
        y = op.output[0]
        if y in layers:
            written = writer.in_int8(layers[y])
        else:
            written = writer.in_float(op, is_exact=y in exact_results or not flow.may_rewrite(op))
        if y in selected:
            writer.on_bytes(op)
            continue
        for name in op.output:
            writer.quantize(name, written)
    return writer.flow
