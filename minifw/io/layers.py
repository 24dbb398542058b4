"""A net's operators with the types of their blobs, as far as those can be told without running it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from minifw.ops.schema import instantiate
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.tensor_types import TensorType
from minifw.workspace.explaining import infer_types


class Layer(NamedTuple):
    op: OperatorDef
    inputs: list[TensorType | None]
    outputs: list[TensorType | None]

    @property
    def work(self) -> int | None:
        """Arithmetic operations, with a multiply-add as two."""
        if None in self.inputs or None in self.outputs or not self.outputs:
            return None
        return instantiate(self.op).work([x for x in self.inputs if x], [y for y in self.outputs if y])


def layers(ops: Iterable[OperatorDef], types: Mapping[str, TensorType]) -> Iterator[Layer]:
    """`types` has what is known of the inputs and the weights."""
    known: dict[str, TensorType | None] = dict(types)
    for op in ops:
        inputs = [known.get(name) for name in op.input]
        inferred = infer_types([op], {name: x for name, x in zip(op.input, inputs, strict=True) if x})
        yield Layer(op, inputs, outputs := [inferred.get(name) for name in op.output])
        known.update(zip(op.output, outputs, strict=True))


def shape_text(x: TensorType | None) -> str:
    return "?" if x is None else "x".join(map(str, x.shape)) or "scalar"
