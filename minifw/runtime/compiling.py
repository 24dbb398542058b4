"""From nodes to a trace. Each definition is run on symbolic arrays, and leaves the expressions of its outputs.

So an operator's formula is written once, and its fused kernels follow from it. This is the one place where nets meet
the compiler.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple, NoReturn

import numpy as np

from minifw.backends.interface import Backend, Check, Trace
from minifw.backends.registry import backend_for
from minifw.backends.stage_info import DEFINITION
from minifw.backends.values import Value
from minifw.compiler.ir.expressions import ArrayView, Expr, Fallback, Input, Label, Result, copy_of
from minifw.compiler.ir.layouts import dense_strides, leading_order, memory_order, suits_vectors
from minifw.compiler.trace.symbolic import Symbolic
from minifw.compiler.trace.tape import Tape, Untraceable
from minifw.compiler.trace.tracer import Tracer
from minifw.ops.definition import known_elements
from minifw.ops.errors import OperatorError
from minifw.runtime.definitions import Definition, Interpreted
from minifw.runtime.graph import Call, Node, Tensor
from minifw.tensor_types import FLOAT16, Array, TensorType


class Traced(NamedTuple):
    trace: Trace
    inputs: list[Tensor]
    outputs: list[Tensor]


def trace_nodes(nodes: Sequence[Node], wanted: Collection[Tensor], backend: Backend) -> Traced:
    """Trace consecutive nodes of one device. It chooses the layouts of the wanted outputs.

    Results must not depend on an input's layout, which a checkpoint or a fetch forgets. So whatever bears on rounding
    is settled for row-major inputs.
    """
    tracing = Tracing(nodes, backend)
    inputs = tracing.inputs
    tracing.run(range(len(nodes)))
    outputs = {
        y: tracing.output(y, label)
        for node, label in zip(nodes, tracing.labels, strict=True)
        for y in node.outputs
        if y in wanted
    }
    checks = [
        Check(failed, partial(_refuse, nodes[: position + 1], list(inputs))) for failed, position in tracing.checks()
    ]
    before = {(x.name, x.type, x.device): i for i, x in enumerate(inputs) if x.type.size}
    state = [(i, before[key]) for i, y in enumerate(outputs) if (key := (y.name, y.type, y.device)) in before]
    trace = Trace(
        [(expr, x.form) for x, expr in inputs.items()], [(expr, y.form) for y, expr in outputs.items()], checks, state
    )
    return Traced(trace, list(inputs), list(outputs))


def _declared_weights(nodes: Sequence[Node]) -> set[Tensor]:
    """The net's constants, but for those that only meet sizes. What follows from these would be kept for every size."""
    sizes: set[Tensor] = set()  # with all that follows from sizes and constants alone
    weights: set[Tensor] = set()
    for node in nodes:
        varying = [x for x in node.inputs if not x.is_constant]
        if varying and (node.is_known or sizes.issuperset(varying)):
            sizes.update(node.outputs)
        else:
            weights.update(x for x in node.inputs if x.is_constant)
    return weights


def _inputs(nodes: Sequence[Node]) -> dict[Tensor, Input]:
    written = {y for node in nodes for y in node.outputs}
    read = dict.fromkeys(x for node in nodes if not node.is_known for x in node.reads if x not in written)
    weights = {x for node in nodes for x in compress(node.inputs, node.call.inputs_in(node.call.op.traits.weights))}
    weights |= _declared_weights(nodes)
    return {x: Input(x.type.size, x.type.dtype, is_weight=x.steady and x in weights) for x in read}


def _has_lone_window(nodes: Sequence[Node]) -> bool:
    """Whether one operator slides a window, and no other has more work, which would favour another layout."""
    windowed = [node for node in nodes if node.call.hints.image_layout is not None]
    others = (node for node in nodes if node not in windowed)
    return len(windowed) == 1 and all(node.work <= windowed[0].work for node in others)


def _enlarges_for_user(node: Node, results: Sequence[Symbolic]) -> bool:
    """Whether it is better to turn its images to row-major order than its result, as for a mask that is resized."""
    y = node.outputs[0]
    if not (y.row_major and node.inputs and 0 < node.inputs[0].type.size < y.type.size):
        return False
    follows_layout = not node.choices and node.call.hints.image_layout is None
    return follows_layout and not suits_vectors(results[0].walk(range(y.type.ndim)).dims)


def own_copy(expr: Expr, label: Label | None) -> Expr:
    """One that is made in every run, and that no other output shares."""
    copy = copy_of(expr.whole, label)
    copy.steady = False
    return copy


def _fresh(expr: Expr, label: Label | None) -> Expr:
    """An output is computed anew in every run."""
    return own_copy(expr, label) if isinstance(expr, Input) or expr.steady else expr


def _refuse(nodes: Sequence[Node], inputs: Sequence[Tensor], evidence: Mapping[int, Value]) -> NoReturn:
    """Let the definitions say what is wrong with the data. Zeros do for the inputs that the check does not read."""
    values = {
        x: evidence.get(i) or backend_for(x.device).adopt(np.zeros(x.type.shape, x.type.dtype))
        for i, x in enumerate(inputs)
    }
    for node in nodes:
        if node.is_known:
            values.update((y, backend_for(y.device).adopt(known_elements(y.type))) for y in node.outputs)
        else:
            values.update(zip(node.outputs, Interpreted(node).run([values[x] for x in node.reads]), strict=True))
    raise nodes[-1].error("its data was refused")


def _on_real_arrays(definition: Definition, backend: Backend) -> Callable[[list[Array]], list[Array]]:
    xp = backend.xp

    @backend.activate()
    def call(arrays: list[Array]) -> list[Array]:
        try:
            return list(map(xp.asarray, definition.evaluate(backend, arrays)))
        except Exception as problem:
            definition.fail(problem)

    return call


def _label(position: int, call: Call) -> Label:
    return Label(position, call.definition.type, call.outputs[0], call.hints.allows_bfloat16)


class Tracing:
    def __init__(self, nodes: Sequence[Node], backend: Backend) -> None:
        self._nodes = nodes
        self._backend = backend
        self.inputs = inputs = _inputs(nodes)
        self._tape = tape = Tape(backend.lowering())
        self._xp = Tracer(tape)
        self._arrays = {x: Symbolic(tape, expr, x.type.shape, x.strides) for x, expr in inputs.items()}
        self._has_lone_window = _has_lone_window(nodes)
        settles = any(node.choices is None for node in nodes)
        self._plain = {x: Symbolic(tape, expr, x.type.shape) for x, expr in inputs.items() if x.strides and settles}
        self.labels = [_label(i, node.call) for i, node in enumerate(nodes)]
        self._checks: dict[Expr, int] = {}
        """With the position of the first node that makes each."""

    def give(self, x: Tensor, expr: Expr) -> None:
        """Let a row-major expression stand for a tensor, in place of tracing its node."""
        self._arrays[x] = Symbolic(self._tape, expr, x.type.shape)

    def checks(self) -> list[tuple[Expr, int]]:
        """The expression to store for each check so far, with the position of its node."""
        return [(_fresh(failed, failed.label), position) for failed, position in self._checks.items()]

    def run(self, positions: range) -> None:
        """A node is first traced on `plain` arrays, which are as they would be if all inputs were row-major.

        Those are needed only up to a convolution, whose kernel gives the same layout from any.
        """
        tape = self._tape
        plain = self._plain
        is_alone = self._has_lone_window
        for position in positions:
            node = self._nodes[position]
            label = self.labels[position]
            node.choices = node.choices or []
            if node.is_known:
                continue
            from_halves = bool(node.inputs) and node.inputs[0].type.dtype == FLOAT16
            hints = node.call.hints
            if is_alone or from_halves:
                hints = hints._replace(is_alone=is_alone, from_halves=from_halves)
            is_convolution = hints.image_layout and node.call.op.traits.weights
            arrays = [self._array(x) for x in node.reads]
            if plain and any(x in plain for x in node.reads):
                tape.begin(label, hints, node.choices)
                twins = self.trace_node(node, list(map(plain.get, node.reads, arrays)))
                plain.update(zip(node.outputs, twins, strict=True))
            tape.begin(label, hints, node.choices)
            results = self.trace_node(node, arrays)
            if _enlarges_for_user(node, results):
                tape.begin(label, hints, node.choices)
                results = self.trace_node(node, [arrays[0].dense(), *arrays[1:]])
            for y, result in zip(node.outputs, results, strict=True):
                self._arrays[y] = result
                if is_convolution and y in plain and plain[y].layout == result.layout:
                    del plain[y]
            for failed in tape.checks:
                self._checks.setdefault(failed, label.position)
        tape.retry()  # the last node's products and the tape would keep each other until a collection

    def _array(self, x: Tensor) -> Symbolic:
        """Most tensors that planning has evaluated are only settings, so they are made when something reads them."""
        if x not in self._arrays:
            self._arrays[x] = self._xp.asarray(known_elements(x.type))
        return self._arrays[x]

    def output(self, y: Tensor, label: Label) -> Expr:
        """The expression to store for a tensor, whose layout this sets."""
        self._tape.label = label
        array = self._array(y)
        if y.type.size == 0:
            return array.expr
        array = array.dense(None if y.row_major else leading_order([array.layout]))
        y.strides = None if array.strides == dense_strides(array.shape) else array.strides
        return _fresh(array.expr, label)

    def trace_node(self, node: Node, inputs: list[Symbolic]) -> list[Symbolic]:
        definition = Definition(node)
        if DEFINITION in node.call.engines:
            return self._fallback(definition, inputs, "")
        try:
            traits = node.call.op.traits
            spare = node.call.inputs_in(f"{traits.joined} {traits.shape_inputs}")
            needed = [x for x, is_spare in zip(node.inputs, spare, strict=True) if x.type.size or not is_spare]
            for x in (*needed, *node.outputs):
                if not self._has_kernels(x.type):
                    raise Untraceable(f"blobs of {x.type.dtype}" if x.type.size else "an empty blob")
            return self._expand(definition, inputs)
        except OperatorError:
            raise
        except Untraceable as what:
            return self._fallback(definition, inputs, f"{node.call.definition.type} has no compiled kernel for {what}")
        except Exception as problem:
            if node.call.op.is_built_in:
                definition.fail(problem)
            # A user's definition may use all of NumPy. If this is a fault, running it says so.
            return self._fallback(definition, inputs, str(problem))

    def _has_kernels(self, x: TensorType | Symbolic) -> bool:
        return x.size > 0 and self._tape.lowering.supports(x.dtype)

    def _expand(self, definition: Definition, inputs: list[Symbolic]) -> list[Symbolic]:
        """A definition's results. Only at its end is it known which of its products have two readers."""
        tape = self._tape
        xp = self._xp
        outputs = [xp.asarray(y) for y in definition(xp, list(inputs))]
        results = [*tape.checks, *(y.expr for y in outputs)]
        if shared := tape.settle(partial(tape.multiply_adds.shared, results, {x.expr for x in inputs})):
            tape.retry(shared)
            outputs = [xp.asarray(y) for y in definition(xp, list(inputs))]
        return outputs

    def _fallback(self, definition: Definition, inputs: list[Symbolic], reason: str) -> list[Symbolic]:
        """The definition on real arrays. NumPy's order of sums follows their layouts, so those are settled too."""
        tape = self._tape
        tape.retry()
        orders = tape.settle(lambda: [memory_order(x.strides) for x in inputs])
        inputs = [x.dense(order) if self._has_kernels(x) else x for x, order in zip(inputs, orders, strict=True)]
        call = Fallback(
            _on_real_arrays(definition, self._backend),
            tuple(x.expr.whole for x in inputs),
            [ArrayView(x.shape, x.strides, x.offset) for x in inputs],
            reason,
            definition.node.work,
        )
        tape.labelled(call)
        results = [tape.labelled(Result(call, i, y.shape, y.dtype)) for i, y in enumerate(definition.types)]
        return [Symbolic(tape, result, result.shape) for result in results]
