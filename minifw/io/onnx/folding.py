"""Computing, at import, the nodes whose inputs are all constants. It is mostly arithmetic on shapes."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from minifw.io.onnx.rules import ConversionError, Symbol
from minifw.ops.shape_rules import MAX_RANK
from minifw.system.capacity import usable_bytes

MAX_GROWTH_BYTES = 1 << 30
"""By how much, in all, the constants that an import makes may exceed a few copies of the model's own."""
COPIES = 8

FOLDED = {
    *("Constant", "ConstantOfShape", "Range", "Cast", "CastLike"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Pow", "Sqrt", "Reciprocal", "Floor", "Ceil", "Round"),
    *("Clip", "Min", "Max", "ReduceProd", "Equal", "Less", "Greater", "Not", "And", "Or", "Where"),
    *(
        "Concat",
        "Expand",
        "Flatten",
        "Gather",
        "Reshape",
        "Slice",
        "Split",
        "Squeeze",
        "Tile",
        "Transpose",
        "Unsqueeze",
    ),
}


class OverBudget(ConversionError):
    """It ends an import at once, with no more nodes or sizes tried."""


class Budget:
    """For constants that are out of all proportion to the file. A net of them takes several times their memory."""

    def __init__(self, label: str, model_bytes: int) -> None:
        self.label, self.growth = label, min(MAX_GROWTH_BYTES, usable_bytes() // 8)
        self.left: float = self.growth + COPIES * model_bytes

    def spend(self, nbytes: float, blob: str) -> None:
        self.left -= nbytes
        if self.left < 0:
            problem = "a constant", blob, f"its constants would grow by more than {self.growth >> 20} MiB"
            raise OverBudget(f"import {self.label}", [problem])


class Folder:
    def __init__(self, opset: int, budget: Budget) -> None:
        self.opset, self.budget = opset, budget

    def _charge(self, node: onnx.NodeProto, arrays: dict[str, Any]) -> None:
        """Pay for a result before computing it."""
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        }
        data = {name: numpy_helper.from_array(x) for name, x in arrays.items() if x.size <= MAX_RANK}
        schema, opsets = onnx.defs.get_schema(node.op_type, self.opset), [helper.make_opsetid("", self.opset)]
        [kind] = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets).values()
        size = prod(size.dim_value for size in kind.tensor_type.shape.dim)
        if node.op_type == "Range":  # whose size ONNX infers for some types only
            start, limit, step = (arrays[name].item() for name in node.input)
            size = (limit - start) / step
        self.budget.spend(
            max(size, 0) * helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type).itemsize, node.output[0]
        )

    def fold(self, node: onnx.NodeProto, inputs: Sequence[Symbol | None]) -> list[Any]:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return [numpy_helper.to_array(node.attribute[0].t)]
        from onnx.reference import ReferenceEvaluator  # slow to import

        arrays = {name: x.constant for name, x in zip(node.input, inputs, strict=True) if x}
        if node.op_type == "Split":
            self.budget.spend(arrays[node.input[0]].nbytes, node.output[0])
        elif node.op_type != "Constant":
            self._charge(node, arrays)
        # In a graph, because the evaluator takes a lone node to be of the newest opset.
        graph = helper.make_graph([node], "", [], list(map(helper.make_empty_tensor_value_info, node.output)))
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={node.domain: self.opset}).run(None, arrays)
        return [np.asarray(y) for y in results]
