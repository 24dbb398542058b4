"""Computing, at import, the nodes whose inputs are all constants. It is mostly arithmetic on shapes."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from minifw.io.onnx.rules import Symbol
from minifw.ops.errors import require
from minifw.planner.graph import MAX_RANK

MAX_FOLDED_ELEMENTS = 1 << 28
"""By how many elements, in all, the results may exceed the constants that they are made from."""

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


class Folder:
    def __init__(self, opset: int) -> None:
        self.opset, self.budget = opset, MAX_FOLDED_ELEMENTS

    def _charge(self, node: onnx.NodeProto, arrays: dict[str, Any]) -> None:
        """Refuse, before computing it, a result that is out of all proportion to the file."""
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
        self.budget -= max(size - max((x.size for x in arrays.values()), default=0), 0)
        require(self.budget >= 0, f"its constants would grow by more than {MAX_FOLDED_ELEMENTS} elements")

    def fold(self, node: onnx.NodeProto, inputs: Sequence[Symbol | None]) -> list[Any]:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return [numpy_helper.to_array(node.attribute[0].t)]
        from onnx.reference import ReferenceEvaluator  # slow to import

        arrays = {name: x.constant for name, x in zip(node.input, inputs, strict=True) if x}
        if node.op_type not in ("Constant", "Split"):
            self._charge(node, arrays)
        # In a graph, because the evaluator takes a lone node to be of the newest opset.
        graph = helper.make_graph([node], "", [], list(map(helper.make_empty_tensor_value_info, node.output)))
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={node.domain: self.opset}).run(None, arrays)
        return [np.asarray(y) for y in results]
