"""What import rules build operators with."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from minifw.io.building.builder import Builder
from minifw.io.building.symbols import Step, Symbol, needed_steps
from minifw.io.mobile_exporter import make_op
from minifw.ops.definition import known_elements
from minifw.ops.schema import REGISTRY, instantiate
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.proto.declarations import declare_constants
from minifw.runtime.cutting import MAX_SMALL_CONSTANT
from minifw.tensor_types import INT64, Array, TensorType
from minifw.workspace.explaining import infer_types

_SPARE_OUTPUTS = {"Concat": 1, "Reshape": 1, "LayerNorm": 2}

Fusion = Callable[["OperatorBuilder", Symbol], Symbol | None]
Rewrite = Callable[[Any, Step], list[Symbol] | None]


def definition(step: Step) -> OperatorDef:
    """The arguments `random_seed` and `engine` go into their own fields."""
    arguments = dict(step.arguments)
    seed = arguments.pop("random_seed", None)
    engine = arguments.pop("engine", None)
    op = make_op(step.kind, [x.name for x in step.inputs], [y.name for y in step.outputs], **arguments)
    if seed is not None:
        op.device_option.random_seed = seed
    if engine:
        op.engine = engine
    return op


class OperatorBuilder(Builder):
    def __init__(self, taken: Iterable[str], fuse: Fusion, rewrite: Rewrite = lambda g, step: None) -> None:
        super().__init__(taken)
        self._fuse = fuse
        self._rewrite = rewrite
        self.arrays: dict[Symbol, Array] = {}
        """Of every constant and parameter."""
        self.parameters: set[Symbol] = set()
        self.unshared: set[Symbol] = set()
        """The parameters that only one node reads."""

    def stored(self, name: str, array: Array, is_parameter: bool = False) -> Symbol:
        x = Symbol(name, array.shape, array.dtype)
        self.arrays[x] = array
        if is_parameter:
            self.parameters.add(x)
        elif array.size <= MAX_SMALL_CONSTANT:
            x.constant = array
        return x

    def constant(self, value: Any, dtype: Any = None, name: str = "") -> Symbol:
        return self.stored(self.new_name(name or f"{self.place}/constant"), np.asarray(value, dtype))

    def _folded(self, step: Step) -> list[Symbol] | None:
        """The outputs as constants, if they are small and follow from small constants."""
        if any(x.constant is None for x in step.inputs) or not all(x.dtype.kind in "biuf" for x in step.inputs):
            return None
        types = infer_types([definition(step)], {x.name: TensorType.holding(x.constant) for x in step.inputs})
        results = [types.get(y.name) for y in step.outputs]
        arrays = [known_elements(y) for y in results if y and y.value is not None]
        if len(arrays) < len(results):
            return None
        return [self.stored(y.name, array) for y, array in zip(step.outputs, arrays, strict=True)]

    def ops(self, kind: str, inputs: Sequence[Symbol], count: int, **arguments: Any) -> list[Symbol]:
        step = self._append(kind, inputs, count, arguments)
        for y in step.outputs:
            y.shape = None
        instantiate(definition(step))  # which refuses wrong arguments
        return self._folded(step) or self._rewrite(self, step) or step.outputs

    def op(self, kind: str, *inputs: Symbol, **arguments: Any) -> Symbol:
        """An operator's main output. It may come from one operator that does the work of several."""
        y = self.ops(kind, inputs, 1 + _SPARE_OUTPUTS.get(kind, 0), **arguments)[0]
        return self._fuse(self, y) or y

    def passed_on(self, kind: str, x: Symbol, name: str, **arguments: Any) -> Symbol:
        """x under another name, from an operator that is never folded."""
        [y] = self._append(kind, [x], 1, arguments).outputs
        y.name = name
        y.shape = x.shape
        y.dtype = x.dtype
        return y

    def in_place(
        self, kind: str, inputs: Sequence[Symbol], overwritten: Sequence[Symbol | None], **arguments: Any
    ) -> list[Symbol]:
        """With an item for each output, which is the input whose blob it takes, or None."""
        step = self._append(kind, inputs, len(overwritten), arguments)
        for y, x in zip(step.outputs, overwritten, strict=True):
            y.name = x.name if x else y.name
            y.shape = None
        return step.outputs

    def gapped(self, kind: str, inputs: Mapping[str, Symbol | None], count: int, **arguments: Any) -> list[Symbol]:
        """For a `Gapped` operator, from its inputs by port, of which those that are None are left out."""
        ports = REGISTRY[kind].schema.inputs
        present = {port: x for port in ports.single if (x := inputs.get(port))}
        given = [port for port in ports.optional if port in present]
        has_gaps = given != ports.optional[: len(given)]
        return self.ops(kind, [*present.values()], count, given=given if has_gaps else None, **arguments)

    def transpose(self, x: Symbol, axes: Iterable[int]) -> Symbol:
        order = list(axes)
        return x if order == sorted(order) else self.op("Transpose", x, axes=order)

    def reshape(self, x: Symbol, shape: Sequence[int]) -> Symbol:
        """As in ONNX, a 0 keeps a size and -1 takes what is left."""
        if x.shape == tuple(shape):
            return x
        return self.op("Reshape", x, shape=shape, allowzero=0 if 0 in shape else None)

    def scale(self, x: Symbol, factor: float) -> Symbol:
        return x if factor == 1 else self.op("Scale", x, scale=float(factor))

    def sliced(self, x: Symbol, axis: int, start: int, end: int, step: int = 1) -> Symbol:
        return self.op("StridedSlice", x, *(self.constant([n], INT64) for n in (start, end, axis, step)))

    @contextmanager
    def apart(self) -> Iterator[list[Step]]:
        """Build the steps of a net within an operator."""
        outer = self.steps
        self.steps = []
        try:
            yield self.steps
        finally:
            self.steps = outer

    def net(self, steps: Sequence[Step], inputs: Sequence[Symbol], outputs: Sequence[Symbol]) -> NetDef:
        """Of the steps that are needed. It declares the constants among its inputs."""
        net = NetDef(op=map(definition, needed_steps(steps, outputs)))
        net.external_input.extend(x.name for x in inputs)
        net.external_output.extend(y.name for y in outputs)
        declare_constants(net, {x.name: TensorType(x.shape, x.dtype) for x in inputs if x in self.arrays})
        return net


def free_symbols(steps: Sequence[Step], outputs: Sequence[Symbol]) -> list[Symbol]:
    """What the steps that lead to the outputs take from elsewhere, in the order of use."""
    steps = needed_steps(steps, outputs)
    made = {y for step in steps for y in step.outputs}
    read = [*(x for step in steps for x in step.inputs), *outputs]
    return [x for x in dict.fromkeys(read) if x not in made]
