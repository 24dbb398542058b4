"""A net's operators with the types of their blobs, as far as those can be told without running it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from minifw.ops.errors import OperatorError
from minifw.ops.schema import instantiate
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.tensor_types import TensorType
from minifw.workspace.explaining import infer_types


class Layer(NamedTuple):
    op: OperatorDef
    inputs: list[TensorType | None]
    outputs: list[TensorType | None]
    work: int | None = None
    """Arithmetic operations, with a multiply-add as two."""
    problem: str = ""
    """Why the operator refuses its arguments or its inputs."""


class Outline(NamedTuple):
    """What can be shown of a model, whether or not it runs."""

    name: str
    layers: Sequence[Layer]
    inputs: Sequence[str]
    outputs: Sequence[str]
    weights: Mapping[str, TensorType | None]


def _layer(op: OperatorDef, inputs: list[TensorType | None]) -> Layer:
    try:
        inferred = infer_types([op], {name: x for name, x in zip(op.input, inputs, strict=True) if x})
    except OperatorError as error:
        return Layer(op, inputs, [None] * len(op.output), problem=str(error).partition("\n")[0])
    outputs = [inferred.get(name) for name in op.output]
    if None in inputs or None in outputs or not outputs:
        return Layer(op, inputs, outputs)
    return Layer(op, inputs, outputs, instantiate(op).work([x for x in inputs if x], [y for y in outputs if y]))


def layers(ops: Iterable[OperatorDef], types: Mapping[str, TensorType]) -> Iterator[Layer]:
    """`types` has what is known of the inputs and the weights."""
    known: dict[str, TensorType | None] = dict(types)
    for op in ops:
        yield (layer := _layer(op, [known.get(name) for name in op.input]))
        known.update(zip(op.output, layer.outputs, strict=True))


def sources(ops: Iterable[OperatorDef]) -> Iterator[list[tuple[str, int]]]:
    """For each operator, its inputs and the position of the operator that last wrote each, or -1."""
    writers: dict[str, int] = {}
    for i, op in enumerate(ops):
        yield [(name, writers.get(name, -1)) for name in op.input]
        writers.update(dict.fromkeys(op.output, i))
