"""What export rules build ONNX nodes with."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from minifw.io.building.builder import END, Builder
from minifw.io.building.symbols import Step, Symbol, needed_steps
from minifw.io.free_sizes import MAX_SETTING, FreeSize, Outcome, free_size, infer_outcomes, vagueness
from minifw.io.onnx.node_outcomes import elements_of, node_outcomes, value_info
from minifw.io.onnx.rules import EXPORTS
from minifw.ops.schema import instantiate
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.refusals import Refusal, require
from minifw.tensor_types import FLOAT16, FLOAT32, INT32, INT64, DType, TensorType
from minifw.workspace.explaining import infer_types

Problem = tuple[str, str, object]
"""An operator's type, its first output and a reason."""


def _plain_shape(x: Outcome) -> Any:
    """As rules see it, with None for a free size."""
    return None if x.shape is None else tuple(None if isinstance(n, FreeSize) else int(n) for n in x.shape)


def _combined(ours: Outcome, theirs: Outcome) -> Outcome:
    """The most that is known of an output, from its operator's shape rule and from its nodes."""
    if ours.shape is None or theirs.shape is None or len(ours.shape) != len(theirs.shape):
        return ours._replace(shape=theirs.shape, value=theirs.value) if ours.shape is None else ours
    shape = tuple(min(sizes, key=vagueness) for sizes in zip(ours.shape, theirs.shape, strict=True))
    return Outcome(ours.dtype, shape, ours.value or theirs.value)


def _evaluated(op: OperatorDef, inputs: Sequence[Outcome]) -> list[Outcome] | None:
    """The outputs with their elements, if they are small and every element of the inputs is known."""
    arrays = [*map(elements_of, inputs)]
    if any(array is None for array in arrays):
        return None
    types = infer_types([op], dict(zip(op.input, map(TensorType.holding, arrays), strict=True)))
    outputs = [Outcome(y.dtype, y.shape, y.value) for y in map(types.get, op.output) if y]
    return outputs if len(outputs) == len(op.output) else None


class GraphBuilder(Builder):
    """Every symbol has an element type. A size in its shape is None unless it is the same for all inputs."""

    def __init__(self, taken: Iterable[str]) -> None:
        super().__init__(taken)
        self.result = Symbol("")
        """The shape and type of the first output of the operator that is being converted, as its shape rule gives them.

        An operator that is sized by data has neither.
        """
        self.captured: dict[str, list[Symbol]] = {}
        """For the name of each sub-graph, what it reads from outside."""
        self._derived: dict[tuple[Symbol, str], Symbol] = {}
        self._outcomes: dict[Symbol, Outcome] = {}
        self._fixed_sizes: set[Symbol] = set()
        """The constants that follow from fixed sizes. Arithmetic on them is done at once."""
        self._narrow_types: dict[DType, DType] = {}
        """What the current operator's rule has widened each type from."""

    def outcome(self, x: Symbol) -> Outcome:
        """All that is known of x. A rule may have stated a shape that ONNX cannot infer."""
        if x not in self._outcomes or _plain_shape(self._outcomes[x]) != x.shape:
            shape = None if x.shape is None else tuple(free_size() if n is None else n for n in x.shape)
            is_small = x.constant is not None and x.constant.size <= MAX_SETTING
            self._outcomes[x] = Outcome(x.dtype, shape, tuple(x.constant.ravel().tolist()) if is_small else None)
        return self._outcomes[x]

    def describe(self, x: Symbol, outcome: Outcome) -> Symbol:
        self._outcomes[x] = outcome
        x.shape = _plain_shape(outcome)
        x.dtype = outcome.dtype
        return x

    def _captures(self, attributes: Mapping[str, Any]) -> list[Symbol]:
        graphs = [graph for graph in attributes.values() if isinstance(graph, onnx.GraphProto)]
        return [x for graph in graphs for x in self.captured[graph.name]]

    def node_of(self, step: Step) -> onnx.NodeProto:
        """What a step's sub-graphs read comes last in its inputs, and is not among the node's."""
        inputs = step.inputs[: len(step.inputs) - len(self._captures(step.arguments))]
        names = [x.name if x else "" for x in inputs]
        return helper.make_node(step.kind, names, [y.name for y in step.outputs], **step.arguments)

    def convert(self, ops: Iterable[OperatorDef], known: dict[str, Symbol]) -> Iterator[Problem]:
        """Convert operators, leaving each name's last tensor in `known`, and give what could not be converted."""
        for op in ops:
            outputs = []
            try:
                require(op.type in EXPORTS, "ONNX has no equivalent, or it is not for inference")
                if all(name in known for name in op.input):
                    outputs = self._converted(op, [known[name] for name in op.input])
            except Refusal as refusal:
                yield op.type, "".join(op.output[:1]), refusal
            for name in op.output:
                known.pop(name, None)
            known.update(zip(op.output, outputs, strict=False))

    def _converted(self, definition: OperatorDef, inputs: Sequence[Symbol]) -> list[Symbol]:
        op = instantiate(definition)
        self.place = "".join(definition.output[:1])
        narrowed, outcomes = infer_outcomes(op, [*map(self.outcome, inputs)])
        for x, outcome in zip(inputs, narrowed, strict=True):
            self.describe(x, outcome)
        if not self._fixed_sizes.isdisjoint(inputs):
            outcomes = _evaluated(definition, narrowed) or outcomes
        if outcomes and all(elements_of(y) is not None for y in outcomes):
            return [*map(self._fixed, outcomes)]
        self.result = self.describe(Symbol(""), outcomes[0]) if outcomes else Symbol("", None)
        self._narrow_types = {}
        try:
            given = EXPORTS[definition.type](self, op, *inputs)
        except TypeError:
            unranked = [name for name, x in zip(definition.input, inputs, strict=True) if x.shape is None]
            require(not unranked, f"it needs the number of axes of {unranked}")
            raise
        results = (given if isinstance(given, list) else [given])[: op.n_outputs]
        outcomes = outcomes or [Outcome(self._narrow_types.get(y.dtype, y.dtype)) for y in results]
        return [self._finished(y, outcome) for y, outcome in zip(results, outcomes, strict=True)]

    def _fixed(self, outcome: Outcome) -> Symbol:
        self._fixed_sizes.add(y := self.constant(elements_of(outcome)))
        return y

    def _finished(self, y: Symbol, inferred: Outcome) -> Symbol:
        """A rule's result as an operator's output."""
        y = self.cast(y, inferred.dtype)
        if y.constant is not None:
            return y
        outcome = _combined(inferred, self.outcome(y))
        return self.describe(y, outcome) if elements_of(outcome) is None else self._fixed(outcome)

    def graph(self, net: NetDef, inputs: Mapping[str, Symbol], outer: Mapping[str, Symbol]) -> onnx.GraphProto:
        """A sub-net, for an attribute of a node such as If or Loop. Its outputs are the net's external outputs.

        `inputs` has a blob's name for each of the graph's inputs, in order, and a symbol that gives only its type and
        the sizes that hold every time that it runs. `outer` has the other blobs that the net may read.
        """
        suspended = self.steps, self.place, self.result, self._narrow_types
        outside = {x: self.outcome(x) for x in outer.values()}
        self.steps = []
        try:
            own = {name: Symbol(self.new_name(f"{self.place}/{name}"), x.shape, x.dtype) for name, x in inputs.items()}
            given = self.ports(own.values())
            outputs = self._graph_outputs(net, {**outer, **own})
            steps = needed_steps(self.steps, outputs)
        finally:
            self.steps, self.place, self.result, self._narrow_types = suspended
        settings = self._own_settings(steps)
        inside = {*own.values(), *settings, *(y for step in steps for y in step.outputs)}
        name = self.new_name(f"{self.place}/{net.name or 'graph'}")
        self.captured[name] = [*dict.fromkeys(x for step in steps for x in step.inputs if x and x not in inside)]
        for x, outcome in outside.items():  # what a branch demands of a size need not hold where it is not taken
            self.describe(x, outcome)
        stored = [numpy_helper.from_array(x.constant, x.name) for x in settings]
        return helper.make_graph([*map(self.node_of, steps)], name, given, self.ports(outputs), stored)

    def _own_settings(self, steps: Sequence[Step]) -> list[Symbol]:
        """Give a sub-graph's steps copies of their axes, bounds and so on. ONNX's inference does not see outer ones."""
        read = dict.fromkeys(x for step in steps for x in step.inputs if x and x.constant is not None)
        copies = {x: self.constant(x.constant) for x in read if x.dtype == np.int64 and x.constant.size <= MAX_SETTING}
        for step in steps:
            step.inputs = [copies.get(x, x) for x in step.inputs]
        return [*copies.values()]

    def ports(self, symbols: Iterable[Symbol]) -> list[onnx.ValueInfoProto]:
        """As a graph declares its inputs or outputs."""
        return [value_info(x.name, self.outcome(x)) for x in symbols]

    def _graph_outputs(self, net: NetDef, known: dict[str, Symbol]) -> list[Symbol]:
        for kind, place, reason in self.convert(net.op, known):
            raise Refusal(f"{kind} at {place!r} in its sub-net: {reason}")
        absent = [name for name in net.external_output if name not in known]
        require(not absent, f"its sub-net does not give {absent}")
        return [self.copy(known[name]) for name in net.external_output]

    def copy(self, x: Symbol) -> Symbol:
        """x under a name of its own, as a graph's output needs."""
        return self.describe(self.node("Identity", x), self.outcome(x))

    def nodes(self, kind: str, inputs: Sequence[Any], count: int, **attributes: Any) -> list[Symbol]:
        """An input may be a symbol, None, an array, or a list of integers."""
        symbols = [
            x if x is None or isinstance(x, Symbol) else self.constant(x, getattr(x, "dtype", np.int64)) for x in inputs
        ]
        step = self._append(kind, symbols + self._captures(attributes), count, attributes)
        outcomes = node_outcomes(self.node_of(step), {x.name: self.outcome(x) for x in step.inputs if x})
        return [*map(self.describe, step.outputs, outcomes)]

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> Symbol:
        return self.nodes(kind, inputs, 1, **attributes)[0]

    def constant(self, value: Any, dtype: Any = None, name: str = "") -> Symbol:
        array = np.asarray(value, dtype)
        return Symbol(self.new_name(name or f"{self.place}/constant"), array.shape, array.dtype, array)

    def derived(self, x: Symbol, how: str, array: Any) -> Symbol:
        """A constant made from another. It is made once, so that a shared weight stays shared."""
        if (key := (x, how + str(array.shape))) not in self._derived:
            self._derived[key] = self.constant(array, name=f"{x.name}/{how}")
        return self._derived[key]

    def transpose(self, x: Symbol, axes: Iterable[int]) -> Symbol:
        if (order := list(axes)) == sorted(order):
            return x
        if x.constant is not None:
            return self.derived(x, "axes_" + "_".join(map(str, order)), x.constant.transpose(order))
        return self.node("Transpose", x, perm=order)

    def reshape(self, x: Symbol, shape: Sequence[int]) -> Symbol:
        """As in ONNX, a 0 keeps a size and -1 takes what is left."""
        if x.constant is not None and 0 not in shape:
            return self.derived(x, "reshaped", x.constant.reshape(shape))
        return self.node("Reshape", x, list(shape))

    def cast(self, x: Symbol, dtype: DType) -> Symbol:
        if x.dtype == dtype:
            return x
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def widened(self, x: Symbol) -> Symbol:
        """x in at least 32 bits. Definitions round float16 only at the end, and some nodes take no small integers."""
        if x.dtype.itemsize >= INT32.itemsize:
            return x
        wide = FLOAT32 if x.dtype == FLOAT16 else INT32
        self._narrow_types[wide] = x.dtype
        return self.cast(x, wide)

    def integers(self, x: Symbol) -> Symbol:
        """An input that holds sizes or positions, as the vector of int64 that ONNX takes."""
        if x.constant is not None:
            return self.constant(x.constant.ravel(), INT64)
        return self.cast(x if x.rank == 1 else self.reshape(x, [-1]), INT64)

    def counting(self, count: Symbol) -> Symbol:
        """The integers from 0 up to a scalar."""
        return self.node("Range", 0, count, 1)

    def cropped(self, x: Symbol, pads: Sequence[int], axes: Sequence[int]) -> Symbol:
        """x without what the negative pads cut off. The leading pads of all the axes come first."""
        if min(pads) >= 0:
            return x
        starts = [max(-head, 0) for head in pads[: len(axes)]]
        ends = [tail if tail < 0 else END for tail in pads[len(axes) :]]
        return self.node("Slice", x, starts, ends, axes)

    def padded(self, x: Symbol, pads: Sequence[int], axes: Sequence[int], value: float = 0, mode: str = "") -> Symbol:
        """Negative pads crop afterwards, so a reflection may repeat what they remove."""
        if max(pads) > 0:
            with np.errstate(over="ignore"):
                fill = np.array(value, x.dtype)
            x = self.node("Pad", x, [max(pad, 0) for pad in pads], fill, axes, mode=mode or None)
        return self.cropped(x, pads, axes)

    def reshape_like(self, x: Symbol, like: Symbol) -> Symbol:
        return self.node("Reshape", x, self.node("Shape", like), allowzero=1)

    def unsqueeze(self, x: Symbol, axes: Iterable[int]) -> Symbol:
        return self.node("Unsqueeze", x, added) if (added := list(axes)) else x

    def channels_first(self, op: Any, x: Symbol) -> Symbol:
        return self.transpose(x, [0, x.ndim - 1, *range(1, x.ndim - 1)]) if op.order == "NHWC" else x

    def in_order(self, op: Any, y: Symbol) -> Symbol:
        """The inverse of `channels_first`, for the operator's result."""
        return self.transpose(y, [0, *range(2, self.result.ndim), 1]) if op.order == "NHWC" else y
