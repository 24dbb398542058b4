"""The operators that onnxruntime's quantiser writes beside ONNX's own, as the QDQ nodes that they stand for."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import onnx
from onnx import helper

from minifw.io.onnx.nodes import Opsets
from minifw.io.onnx.reading import read_attributes
from minifw.refusals import require

_DOMAIN = "com.microsoft"
_OPSET = 21
"""Of the new nodes. The model's own may be too old for them: a scale for each channel needs 13."""
_OPSET_KEY = "minifw.opset"


class _Expansion:
    """The nodes for one of those operators. Most take each operand as three inputs: integers, scale and zero point."""

    def __init__(self, source: onnx.NodeProto, new_name: Callable[[str], str]) -> None:
        self._prefix = f"{source.output[0]}/{source.op_type}"
        self._new_name = new_name
        self.attributes = read_attributes(source)
        self.nodes: list[onnx.NodeProto] = []

    def node(self, kind: str, inputs: Sequence[str], opset: int = _OPSET, /, **attributes: Any) -> str:
        name = self._new_name(f"{self._prefix}/{kind}")
        node = helper.make_node(kind, inputs, [name])
        node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        node.metadata_props.add(key=_OPSET_KEY, value=f"{opset:d}")
        self.nodes.append(node)
        return name

    def floats(self, x: str) -> str:
        return self.node("Cast", [x], to=onnx.TensorProto.FLOAT)

    def operands(self, inputs: Sequence[str]) -> list[str]:
        return [self.node("DequantizeLinear", inputs[i : i + 3]) for i in range(0, len(inputs), 3)]

    def requantize(self, y: str, like: str, scale: str, zero: str = "") -> None:
        """Without a zero point, the result has the type of the integers `like`."""
        zero = zero or self.node("CastLike", [self.node("Constant", [], value_int=0), like])
        self.node("QuantizeLinear", [y, scale, zero])


def _same(kind: str, e: _Expansion, *inputs: str) -> None:
    e.node(kind, inputs, **e.attributes)


def _linear(kind: str, operands: int, e: _Expansion, *inputs: str) -> None:
    if not e.attributes.get("channels_last"):  # otherwise it stays, and is refused
        e.attributes.pop("channels_last", None)
    y = e.node(kind, e.operands(inputs[: 3 * operands]), **e.attributes)
    e.requantize(y, inputs[0], *inputs[3 * operands :])


def _softmax(e: _Expansion, *inputs: str) -> None:
    """Before opset 13 it takes all the axes from `axis` on together. The default axis is the last in every opset."""
    opset = e.attributes.pop("opset", _OPSET)
    y = e.node("Softmax", e.operands(inputs[:3]), opset, **{"axis": -1} | e.attributes)
    e.requantize(y, inputs[0], *inputs[3:])


def _concat(e: _Expansion, scale: str, zero: str, *parts: str) -> None:
    e.requantize(e.node("Concat", e.operands(parts), **e.attributes), parts[0], scale, zero)


def _where(e: _Expansion, condition: str, *inputs: str) -> None:
    e.requantize(e.node("Where", [condition, *e.operands(inputs[:6])], **e.attributes), inputs[0], *inputs[6:])


def _gemm(e: _Expansion, *inputs: str) -> None:
    """Its C is in the units of the sums, so alpha scales both. Without a zero point for it, the result is real."""
    a, a_scale, a_zero, b, b_scale, b_zero, c, y_scale, y_zero = *inputs, *[""] * (9 - len(inputs))
    factors = e.operands([a, a_scale, a_zero])
    factors.append(e.node("DequantizeLinear", [b, b_scale, b_zero], axis=0 if e.attributes.get("transB") else 1))
    if c:
        factors.append(e.node("Mul", [e.floats(c), e.node("Mul", [a_scale, b_scale])]))
    y = e.node("Gemm", factors, beta=e.attributes.get("alpha", 1.0), **e.attributes)
    if y_zero:
        e.requantize(y, a, y_scale, y_zero)


def _gate_weights(e: _Expansion, integers: str, scale: str, zero: str) -> str:
    """They come as (directions, inputs, gates), with a scale for each direction, and maybe for each gate of that."""
    shape = e.node("Constant", [], value_ints=[0, 1, -1])
    scales = e.node("Reshape", [scale, shape])
    zeros = e.node("Reshape", [e.floats(zero), shape])
    weights = e.node("Mul", [e.node("Sub", [e.floats(integers), zeros]), scales])
    return e.node("Transpose", [weights], perm=[0, 2, 1])


def _lstm(e: _Expansion, x: str, w: str, r: str, *inputs: str) -> None:
    """Only the weights are rounded. How to round the input and the states is left to the runtime."""
    *others, w_scale, w_zero, r_scale, r_zero = inputs
    require(len(others) == 5, "it takes 12 inputs")
    weights = _gate_weights(e, w, w_scale, w_zero), _gate_weights(e, r, r_scale, r_zero)
    e.node("LSTM", [x, *weights, *others], **e.attributes)


_RULES: dict[str, Callable[..., None]] = {
    "DequantizeLinear": partial(_same, "DequantizeLinear"),
    "DynamicQuantizeLSTM": _lstm,
    "QGemm": _gemm,
    "QLinearAdd": partial(_linear, "Add", 2),
    "QLinearAveragePool": partial(_linear, "AveragePool", 1),
    "QLinearConcat": _concat,
    "QLinearGlobalAveragePool": partial(_linear, "GlobalAveragePool", 1),
    "QLinearLeakyRelu": partial(_linear, "LeakyRelu", 1),
    "QLinearMul": partial(_linear, "Mul", 2),
    "QLinearSigmoid": partial(_linear, "Sigmoid", 1),
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
    "QuantizeLinear": partial(_same, "QuantizeLinear"),
}
"""The last node that each adds gives the outputs."""


def _expanded(node: onnx.NodeProto, new_name: Callable[[str], str]) -> list[onnx.NodeProto]:
    if node.domain != _DOMAIN or node.op_type not in _RULES:
        return [node]
    try:
        expansion = _Expansion(node, new_name)
        _RULES[node.op_type](expansion, *node.input)
    except (ValueError, IndexError, TypeError):
        return [node]
    expansion.nodes[-1].output[:] = node.output
    return expansion.nodes


def in_standard_nodes(nodes: Iterable[onnx.NodeProto], new_name: Callable[[str], str]) -> list[onnx.NodeProto]:
    """Other nodes stay as they are, and so do damaged ones, which are refused later."""
    return [standard for node in nodes for standard in _expanded(node, new_name)]


def opsets_for(node: onnx.NodeProto, opsets: Opsets) -> Opsets:
    """Those of its graph, unless it comes from `in_standard_nodes`."""
    own = [int(entry.value) for entry in node.metadata_props if entry.key == _OPSET_KEY]
    return {**opsets, "": own[0]} if own else opsets
