"""The operators that onnxruntime's quantiser writes beside ONNX's own, as the QDQ nodes that they stand for."""

from collections.abc import Callable, Iterable, Sequence

import onnx
from onnx import helper

_DOMAIN = "com.microsoft"
_UNARY = "AveragePool GlobalAveragePool LeakyRelu Sigmoid Softmax".split()  # noqa: SIM905
_OPERANDS = {f"QLinear{kind}": 1 for kind in _UNARY} | {"QLinearAdd": 2, "QLinearMul": 2}
"""How many each has. An operand is three inputs: integers, a scale and a zero point."""


class _Expansion:
    def __init__(self, node: onnx.NodeProto, new_name: Callable[[str], str]) -> None:
        self._source = node
        self._new_name = new_name
        self._attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        self.nodes: list[onnx.NodeProto] = []

    def _node(self, kind: str, inputs: Sequence[str], **attributes: object) -> str:
        name = self._new_name(f"{self._source.output[0]}/{kind}")
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))  # type: ignore[arg-type]
        return name

    def _operands(self, inputs: Sequence[str]) -> list[str]:
        return [self._node("DequantizeLinear", inputs[i : i + 3]) for i in range(0, len(inputs), 3)]

    def _gemm(self, inputs: Sequence[str]) -> str:
        """Its C is in the units of the sums, so alpha scales both."""
        attributes = self._attributes
        factors = self._operands(inputs[:3])
        factors.append(self._node("DequantizeLinear", inputs[3:6], axis=0 if attributes.get("transB") else 1))
        if any(inputs[6:7]):
            units = self._node("Mul", [inputs[1], inputs[4]])
            factors.append(self._node("Mul", [self._node("Cast", inputs[6:7], to=onnx.TensorProto.FLOAT), units]))
        return self._node("Gemm", factors, beta=attributes.get("alpha", 1.0), **attributes)

    def expand(self) -> None:
        kind = self._source.op_type
        inputs = list(self._source.input)
        if kind == "QGemm":
            y = self._gemm(inputs)
            numbers = inputs[7:]
        elif kind == "QLinearConcat":
            y = self._node("Concat", self._operands(inputs[2:]), **self._attributes)
            numbers = inputs[:2]
        else:
            count = 3 * _OPERANDS[kind]
            self._attributes.pop("opset", None)  # Softmax's, which is the model's
            if not self._attributes.get("channels_last"):
                self._attributes.pop("channels_last", None)
            y = self._node(kind.removeprefix("QLinear"), self._operands(inputs[:count]), **self._attributes)
            numbers = inputs[count:]
        if any(numbers):
            self._node("QuantizeLinear", [y, *numbers])
        self.nodes[-1].output[:] = self._source.output


def in_standard_nodes(nodes: Iterable[onnx.NodeProto], new_name: Callable[[str], str]) -> list[onnx.NodeProto]:
    """Other nodes stay as they are, and so do damaged ones, which are refused later."""
    standard = []
    for node in nodes:
        is_whole = len(node.output) == 1 and len(node.input) >= (6 if node.op_type == "QGemm" else 4)
        if node.domain == _DOMAIN and node.op_type in (*_OPERANDS, "QGemm", "QLinearConcat") and is_whole:
            expansion = _Expansion(node, new_name)
            expansion.expand()
            standard += expansion.nodes
        else:
            standard.append(node)
    return standard
