"""What import rules build operators with."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minifw.io.mobile_exporter import make_op
from minifw.io.onnx.builders import Builder
from minifw.io.onnx.rules import Step, Symbol
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.tensor_types import TensorType
from minifw.workspace.explaining import infer_types

_SPARE_OUTPUTS = {"Concat": 1, "Reshape": 1, "LayerNorm": 2}

Fusion = Callable[["NetBuilder", Symbol], Symbol | None]


def definition(step: Step) -> OperatorDef:
    return make_op(step.kind, [x.name for x in step.inputs], [y.name for y in step.outputs], **step.arguments)


class NetBuilder(Builder):
    """Every symbol has a full shape, from the operators' own shape rules."""

    def __init__(self, taken: Iterable[str], opset: int, fuse: Fusion) -> None:
        super().__init__(taken)
        self.opset, self._fuse = opset, fuse
        self.output_count = 1
        """Of the node that is being converted."""

    def ops(self, kind: str, inputs: Sequence[Symbol], count: int, **arguments: Any) -> list[Symbol]:
        step = self._append(kind, inputs, count, arguments)
        types = infer_types([definition(step)], {x.name: TensorType(x.shape, x.dtype) for x in inputs})
        for y in step.outputs:
            y.shape, y.dtype = types[y.name].shape, types[y.name].dtype
        return step.outputs

    def op(self, kind: str, *inputs: Symbol, **arguments: Any) -> Symbol:
        """An operator's main output. It may come from one operator that does the work of several."""
        y = self.ops(kind, inputs, 1 + _SPARE_OUTPUTS.get(kind, 0), **arguments)[0]
        return self._fuse(self, y) or y

    def _transpose(self, x: Symbol, axes: list[int]) -> Symbol:
        return self.op("Transpose", x, axes=axes)

    def reshape(self, x: Symbol, shape: Sequence[int]) -> Symbol:
        if x.shape == tuple(shape):
            return x
        if x.constant is not None:
            return self.derived(x, "reshaped", x.constant.reshape(shape))
        return self.op("Reshape", x, shape=shape)

    def scale(self, x: Symbol, factor: float) -> Symbol:
        if factor == 1:
            return x
        if x.constant is not None:
            return self.derived(x, f"times_{factor}", x.constant * factor)
        return self.op("Scale", x, scale=float(factor))

    def expand(self, x: Symbol, shape: Sequence[int]) -> Symbol:
        """x broadcast to a shape."""
        x = self.reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
        for axis, size in enumerate(shape):
            if x.shape[axis] != size:
                x = self.op("Tile", x, axis=axis, tiles=size)
        return x
