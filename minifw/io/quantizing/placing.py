"""Which blobs are held as bytes, given the layers that are int8.

Other runtimes run an operator in int8 only if its inputs and its result are all bytes. So a convolution's result is
rounded even before it is added to another, which in an epilogue costs little.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from minifw.io.quantizing.dataflow import Dataflow
from minifw.io.quantizing.layers import Layer, is_product
from minifw.ops.schema import instantiate
from minifw.proto.caffe2_pb2 import OperatorDef

_MAX_POOLS = ("MaxPool", "MaxPool1D", "MaxPool2D", "MaxPool3D")
_AVERAGE_POOLS = ("AveragePool", "AveragePool1D", "AveragePool2D", "AveragePool3D")
_GATHERING = (*_MAX_POOLS, "Concat", "Split", "Resize")
"""They have less to move if their inputs are bytes already."""
_SELECTING = (*_GATHERING, "Reshape", "Flatten", "Transpose", "Squeeze", "ExpandDims", "StridedSlice")
"""Their results are elements of their operands."""
_SUMMING = (*_AVERAGE_POOLS, "Add", "Sum")
ACTIVATIONS = ("Relu", "Clip")


def operands(op: OperatorDef) -> Sequence[str]:
    """Its inputs other than shapes, sizes and axes."""
    return op.input if op.type in ("Concat", *_SUMMING) else op.input[:1]


def results(op: OperatorDef) -> Sequence[str]:
    return op.output if op.type == "Split" else op.output[:1]


def _is_selecting(op: OperatorDef) -> bool:
    if op.type == "Resize":
        operator: Any = instantiate(op)
        return bool(operator.mode == "nearest" and operator.coordinates != "tf_crop_and_resize")
    return op.type in _SELECTING and not (op.type in _MAX_POOLS and op.output[1:])


def groups(names: Iterable[str], links: Iterable[Iterable[str]]) -> list[list[str]]:
    """The connected components, in an order that does not vary."""
    group = {name: frozenset([name]) for name in names}
    for link in links:
        joined = frozenset[str]().union(*(group[name] for name in link))
        group |= dict.fromkeys(joined, joined)
    return sorted(map(sorted, set(group.values())))


class Placement:
    def __init__(self, flow: Dataflow, layers: Sequence[Layer]) -> None:
        self.layers = layers
        self._flow = flow
        self._ops = list(filter(flow.may_rewrite, flow.ops))
        self._sole_readers = flow.sole_readers()
        self.stored = {layer.x for layer in layers if layer.is_conv}
        """The blobs that every operator reads from their bytes."""
        self.coded = {layer.x for layer in layers}
        """Those and the others that have bytes. So the input of an FC stays exact for a transformer's residual sum."""
        self.selections: list[OperatorDef] = []
        """The operators that work on the bytes themselves."""
        for op in reversed(self._ops):
            if op.type in _GATHERING and _is_selecting(op) and self.coded.issuperset(results(op)):
                self.coded.update(name for name in operands(op) if name not in flow.weights)
        self._spread_forwards()

    def activated(self, name: str) -> str:
        """The blob after the Relu or the Clip that alone reads this one, or else itself."""
        reader = self._sole_readers.get(name)
        return reader.output[0] if reader and reader.type in ACTIVATIONS else name

    def _inner_blobs(self) -> set[str]:
        """Those that lead to a product or a pool. Rounding any other would only coarsen the outputs."""
        inner = set[str]()
        for op in reversed(self._flow.ops):
            is_layer = is_product(op) or op.type in (*_MAX_POOLS, *_AVERAGE_POOLS)
            if is_layer or (op.type != "Shape" and not inner.isdisjoint(op.output)):
                inner.update(op.input)
        return inner

    def _spread_forwards(self) -> None:
        inner = self._inner_blobs()
        convolved = {layer.y for layer in self.layers if layer.is_conv}
        for op in self._ops:
            made: Sequence[str] = ()
            if _is_selecting(op):
                if self.stored.issuperset(operands(op)) and not inner.isdisjoint(results(op)):
                    made = results(op)
                if made or self.coded.issuperset([*operands(op), *results(op)]):
                    self.selections.append(op)
                    self.coded.update(results(op))
            elif convolved.intersection(op.output) or (op.type in _SUMMING and self.stored.issuperset(op.input)):
                made = [*inner & {self.activated(op.output[0])}]
            self.stored.update(made)
            self.coded.update(made)

    def families(self) -> list[list[str]]:
        """The coded blobs, in groups that share a scale and a zero point because selections link them."""
        return groups(self.coded, ([*operands(op), *results(op)] for op in self.selections))

    def only_pooled(self) -> set[str]:
        """The coded blobs that only MaxPool reads. They may be padded with -inf, for which the least byte serves."""
        return {name for name, op in self._sole_readers.items() if name in self.coded and op.type in _MAX_POOLS}

    def computed_on(self) -> set[str]:
        """The coded blobs that something other than a selection reads. Only their rounding matters."""
        selected = Counter(name for op in self.selections for name in {*operands(op)})
        readers = self._flow.readers()
        return {name for name in self.coded if len(readers[name]) > selected[name] or not selected[name]}
