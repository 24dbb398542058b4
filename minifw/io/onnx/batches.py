"""Whether a model with a fixed batch size treats each example apart, and so is right for any number of them.

The proof follows the batch from node to node. A tensor has it as one of its axes, or has its size among its elements,
or owes nothing to it. A node that is not known to keep the examples apart ends the proof.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import onnx

from minifw.io.building.symbols import Symbol
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.nodes import graphs_in
from minifw.proto.declarations import Dims
from minifw.refusals import require
from minifw.tensor_types import FLOAT32, FLOAT64, INT32, INT64, Array

_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish
    Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish
    Tan Tanh ThresholdedRelu Where Xor
""".split()  # noqa: SIM905
_ON_IMAGES = """
    AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalMaxPool GroupNormalization
    ConvInteger InstanceNormalization LRN MaxPool QLinearConv SpaceToDepth
""".split()  # noqa: SIM905
_FROM_AN_AXIS_ON = {"LayerNormalization": -1, "RMSNormalization": -1, "Softmax": 1, "LogSoftmax": 1}
_ALONG_AN_AXIS = {"Concat": 0, "Split": 0, "LpNormalization": -1, "TopK": -1, "Softmax": -1, "LogSoftmax": -1}
"""These two tables have the default of the attribute `axis`. Softmax moved from the first to the second in opset 13."""
_SHIFTING = ("tf_crop_and_resize", "tf_half_pixel_for_nn")
"""The ways to resize that move the elements even at a scale of 1."""
_PRODUCTS_OF_BYTES = {"MatMulInteger": (1, [3]), "QLinearMatMul": (3, [4, 5])}
"""The position among the inputs of the second factor, and those of the numbers that it may have for each column."""


def _is_single(numbers: Symbol) -> bool:
    return numbers.shape in ((), (1,))


def _listed(inputs: Sequence[Any], position: int, attribute: Any) -> Any:
    """A setting, which older opsets have as an attribute."""
    return inputs[position].known() if inputs[position:] and inputs[position] else attribute


def _without(axis: int, removed: Iterable[int], ndim: int, keepdims: bool) -> int:
    axes = {other % ndim for other in removed}
    require(axes and axis not in axes, "it mixes the examples")
    return axis if keepdims else axis - sum(other < axis for other in axes)


class BatchProof:
    def __init__(self, g: NetBuilder) -> None:
        self._g = g
        self._size = 0
        self._axes: dict[Symbol, int] = {}
        self._marks: dict[Symbol, Array] = {}
        """For a tensor of sizes, which of them are the batch's."""
        self._is_broken = False

    def begin(self, shapes: Mapping[Symbol, Dims]) -> list[Symbol]:
        """From the shapes that the model states for its inputs. Returns those that hold the batch."""
        sizes = {x: shape[0] for x, shape in shapes.items() if len(shape) > 1}
        if len({*sizes.values()}) == 1 and isinstance(size := next(iter(sizes.values())), int) and size:
            self._size = size
            self._axes = dict.fromkeys(sizes, 0)
        return list(self._axes)

    def holds_for(self, outputs: Iterable[Symbol]) -> bool:
        return not self._is_broken and all(y in self._axes for y in outputs)

    def pass_on(self, x: Symbol, y: Symbol) -> None:
        if x in self._axes:
            self._axes[y] = self._axes[x]

    def opened(self, kind: str, inputs: list[Any], attributes: dict[str, Any]) -> list[Any]:
        """A node's inputs. Where a Reshape spells out the batch size of its input, it copies that size instead."""
        if kind != "Reshape" or self._axes.get(inputs[0]) != 0 or inputs[1].constant is None:
            return inputs
        shape = inputs[1].known()
        if shape[:1] != [self._size] or (0 in shape and attributes.get("allowzero")):
            return inputs
        attributes.pop("allowzero", None)
        return [inputs[0], self._g.constant([0, *shape[1:]], INT64)]

    def follow(
        self, node: onnx.NodeProto, opset: int, inputs: list[Any], attributes: dict[str, Any], outputs: Sequence[Any]
    ) -> None:
        kind = node.op_type
        has_batch = any(x in self._axes for x in inputs)
        try:
            require(not graphs_in(node), "its graphs are not followed")
            if kind == "Shape" and has_batch:
                is_batch = np.arange(inputs[0].ndim) == self._axes[inputs[0]]
                self._mark(outputs[0], is_batch[attributes.get("start") : attributes.get("end")])
            elif has_batch:
                require(kind == "Reshape" or not any(x in self._marks for x in inputs), "it depends on the batch size")
                axis = self._axis_after(kind, opset, inputs, attributes, outputs[0])
                self._axes.update((y, axis) for y in (outputs if kind in ("Split", "TopK") else outputs[:1]) if y)
                require(kind in ("Split", "TopK") or not any(outputs[1:]), "its other outputs are not followed")
            elif any(x in self._marks for x in inputs):
                self._mark(outputs[0], self._marks_after(kind, inputs, attributes, outputs[0]))
        except (ValueError, IndexError, KeyError, TypeError):
            self._is_broken = True

    def _mark(self, y: Symbol, marks: Array) -> None:
        if marks.any():
            self._marks[y] = marks

    def _marks_after(self, kind: str, inputs: list[Any], attributes: dict[str, Any], y: Symbol) -> Array:
        require(all(x.ndim <= 1 for x in (inputs[0], y)), "it has the batch size in a matrix")
        require(y.dtype in (INT32, INT64, FLOAT32, FLOAT64), "it narrows the batch size")
        if kind == "Concat":
            return np.concatenate([self._marks[x] if x in self._marks else np.zeros(x.shape, bool) for x in inputs])
        marks = self._marks[inputs[0]]
        if kind == "Gather":
            return marks[inputs[1].known()]
        if kind == "Slice":
            [start], [end] = (_listed(inputs, i, attributes.get(name)) for i, name in [(1, "starts"), (2, "ends")])
            require(_listed(inputs, 4, [1]) == [1], "it steps")
            return marks[start:end]
        require(kind in ("Cast", "Identity", "Squeeze", "Unsqueeze"), "it computes with the batch size")
        return marks.reshape(y.shape)

    def _broadcast(self, inputs: Sequence[Symbol]) -> int:
        """The batch's axis, counted from the end. Along it, what does not have the batch must have the size 1."""
        [axis] = {self._axes[x] - x.ndim for x in inputs if x in self._axes}
        others = [x for x in inputs if x not in self._axes and x.ndim >= -axis]
        require(all(x.shape[axis] == 1 for x in others), "a constant is laid against the examples")
        return axis

    def _reshaped(self, x: Symbol, shape: Symbol, allowzero: int) -> int:
        if shape in self._marks:
            is_first = self._marks[shape][0] and not self._marks[shape][1:].any()
        else:
            first, *rest = shape.known()
            fills = first == -1 and None not in x.shape[1:] and prod(rest) == prod(x.shape[1:]) and min(rest) > 0
            is_first = fills or (first == 0 and not allowzero)
        require(is_first and self._axes[x] == 0, "it does not keep the batch as the first axis")
        return 0

    def _axis_after(self, kind: str, opset: int, inputs: list[Any], attributes: dict[str, Any], y: Symbol) -> int:
        x = inputs[0]
        if kind in _PRODUCTS_OF_BYTES:
            position, for_columns = _PRODUCTS_OF_BYTES[kind]
            for i, numbers in enumerate(inputs):
                if numbers and i not in (0, position):
                    is_shared = _is_single(numbers) or (i in for_columns and numbers.ndim == 1)
                    require(is_shared and numbers not in self._axes, "its scales may differ among the examples")
            return self._axis_after("MatMul", opset, [x, inputs[position]], attributes, y)
        if kind in _ELEMENTWISE:
            return y.ndim + self._broadcast([*filter(None, inputs)])
        if kind == "MatMul" and inputs[1] in self._axes:
            require((axis := self._broadcast(inputs)) < -2 and min(x.ndim, inputs[1].ndim) > 1, "it mixes the examples")
            return y.ndim + axis
        if kind == "Gather" and x not in self._axes:
            return int(attributes.get("axis", 0) % x.ndim) + self._axes[inputs[1]]
        axis = self._axes[x]
        if kind == "Concat":
            require(all(self._axes[part] == axis for part in inputs), "its parts hold the batch differently")
        else:
            require(not any(other in self._axes for other in inputs[1:]), "another input holds the batch")
        return self._first_input_rule(kind, opset, axis, inputs, attributes, y)

    def _first_input_rule(
        self, kind: str, opset: int, axis: int, inputs: list[Any], attributes: dict[str, Any], y: Symbol
    ) -> int:
        x: Symbol = inputs[0]
        keepdims = bool(attributes.get("keepdims", 1))
        if kind in _ON_IMAGES:
            keeps = axis == 0 and not attributes.get("training_mode")
        elif kind in _ALONG_AN_AXIS and (opset >= 13 or kind not in _FROM_AN_AXIS_ON):
            keeps = axis != attributes.get("axis", _ALONG_AN_AXIS[kind]) % x.ndim
        elif kind in _FROM_AN_AXIS_ON:
            keeps = axis < attributes.get("axis", _FROM_AN_AXIS_ON[kind]) % x.ndim
            keeps &= all(other.ndim < x.ndim - axis for other in filter(None, inputs[1:]))
        elif kind == "Flatten":
            keeps = axis == 0 and attributes.get("axis", 1) in (1, 1 - x.ndim) and x.ndim > 1
        elif kind == "Gemm":
            keeps = axis == 0 and not attributes.get("transA") and self._broadcast([x, *filter(None, inputs[2:])]) == -2
        elif kind == "MatMul":
            keeps = axis < x.ndim - 1 and inputs[1].ndim == 2
        elif kind in ("QuantizeLinear", "DequantizeLinear"):
            scale = inputs[1]
            keeps = _is_single(scale) or (scale.ndim == 1 and axis != attributes.get("axis", 1) % x.ndim)
        elif kind == "Slice":
            keeps = axis not in [n % x.ndim for n in _listed(inputs, 3, attributes.get("axes", [0]))]
            keeps &= "axes" in attributes or any(inputs[3:4])
        elif kind == "Pad":
            keeps = not inputs[3:] and not any(_listed(inputs, 1, attributes.get("pads"))[axis :: x.ndim])
        elif kind in ("Resize", "Upsample"):
            scales = inputs[1 if opset <= 10 else 2] if inputs[1:] else None
            factors = attributes["scales"] if scales is None else self._g.arrays[scales]
            keeps = factors[axis] == 1 and not inputs[3:] and "axes" not in attributes
            keeps &= attributes.get("coordinate_transformation_mode") not in _SHIFTING
        elif kind == "Reshape":
            return self._reshaped(x, inputs[1], attributes.get("allowzero", 0))
        elif kind == "Transpose":
            return [*attributes.get("perm", range(x.ndim)[::-1])].index(axis)
        elif kind == "Unsqueeze":
            added = {n % y.ndim for n in _listed(inputs, 1, attributes.get("axes"))}
            return [n for n in range(y.ndim) if n not in added][axis]
        elif kind == "Gather":
            gathered: int = attributes.get("axis", 0) % x.ndim
            require(axis != gathered, "it chooses among the examples")
            return axis if axis < gathered else axis + y.ndim - x.ndim
        elif kind in ("ArgMax", "ArgMin"):
            return _without(axis, [attributes.get("axis", 0)], x.ndim, keepdims)
        else:
            require(kind == "Squeeze" or kind.startswith("Reduce"), "it is not known to keep the examples apart")
            return _without(axis, _listed(inputs, 1, attributes.get("axes")), x.ndim, keepdims and kind != "Squeeze")
        require(keeps, "it mixes the examples")
        return axis
