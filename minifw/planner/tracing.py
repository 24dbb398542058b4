"""Tracing: a definition is run on symbolic arrays, and leaves the expressions of its outputs.

So an operator's formula is written once, and its fused kernels follow from it.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

from minifw.ops.errors import OperatorError
from minifw.ops.types import FLOAT32, TensorType
from minifw.planner import expressions as ex
from minifw.planner.backend import DEFINITION
from minifw.planner.definitions import Definition
from minifw.planner.expressions import Expr
from minifw.planner.graph import Node, Tensor
from minifw.planner.layouts import dense_strides, leading_order, memory_order
from minifw.planner.multiply_adds import MultiplyAdds
from minifw.planner.symbolic import Symbolic, Untraceable
from minifw.planner.tracer import Lowering, Tracer


class Trace(NamedTuple):
    inputs: dict[Tensor, Expr]
    outputs: dict[Tensor, Expr]
    checks: list[Expr]
    """For each `Context.insist`, a float32 that is 1 if the data is refused. The definitions then say why."""


def trace(nodes: Sequence[Node], wanted: Collection[Tensor], lowering: Lowering) -> Trace:
    """The expressions of the nodes' inputs and of the wanted outputs, whose layouts this chooses.

    Results must not depend on an input's layout, which a checkpoint or a fetch forgets. So whatever bears on rounding
    is settled for row-major inputs.
    """
    written = {y for node in nodes for y in node.outputs}
    inputs = _inputs(nodes, [x for node in nodes for x in node.reads if x not in written])
    if any(x.strides for x in inputs) and any(node.choices is None for node in nodes):
        xp = Tracer(lowering)
        _trace_nodes(xp, nodes, {x: Symbolic(xp, expr, x.type.shape) for x, expr in inputs.items()})
    xp = Tracer(lowering)
    arrays = {x: Symbolic(xp, expr, x.type.shape, x.strides) for x, expr in inputs.items()}
    checks = _trace_nodes(xp, nodes, arrays)
    outputs = {}
    for node in nodes:
        xp.node = node
        for y in filter(wanted.__contains__, node.outputs):
            array = arrays[y]
            if y.type.size:
                array = array.dense(None if y.row_major else leading_order([array.layout]))
                array.expr = _fresh(array.expr, node)
                y.strides = None if array.strides == dense_strides(array.shape) else array.strides
            outputs[y] = array.expr
    return Trace(inputs, outputs, [_fresh(flag, flag.node) for flag in checks])


def _inputs(nodes: Sequence[Node], tensors: Iterable[Tensor]) -> dict[Tensor, Expr]:
    weights = {x for node in nodes for x in compress(node.inputs, node.call.inputs_in(node.call.op.traits.weights))}
    inputs = {x: Expr(ex.INPUT, x, (), x.type.size, x.type.dtype, None) for x in dict.fromkeys(tensors)}
    for x, expr in inputs.items():
        expr.steady = expr.weighted = x.steady and x in weights
    return inputs


def _fresh(expr: Expr, node: Node | None) -> Expr:
    """An output is computed anew in every run."""
    if expr.kind == ex.INPUT or expr.steady:
        expr = Expr(ex.ELEMENTWISE, "copy", (expr.whole,), expr.size, expr.dtype, node)
        expr.steady = False
    return expr


def _trace_nodes(xp: Tracer, nodes: Sequence[Node], arrays: dict[Tensor, Symbolic]) -> list[Expr]:
    """Add each node's outputs to `arrays`. Returns the checks."""
    checks: dict[Expr, None] = {}
    for node in nodes:
        arrays.update(zip(node.outputs, _trace_node(xp, node, [arrays[x] for x in node.reads]), strict=True))
        checks |= xp.checks
    xp.multiply_adds = MultiplyAdds()  # its arrays and the tracer would keep each other until a collection
    return list(checks)


def _trace_node(xp: Tracer, node: Node, inputs: list[Symbolic]) -> list[Symbolic]:
    xp.start(node)
    if DEFINITION in node.call.engines:
        return _call(xp, node, inputs, "")
    definition = Definition(node)
    try:
        if not all(_has_kernels(xp, x.type) for x in (*node.inputs, *node.outputs)):
            raise Untraceable("a blob is empty, or of a type without kernels")
        return _expand(xp, definition, inputs)
    except OperatorError:
        raise
    except Untraceable as refusal:
        return _call(xp, node, inputs, str(refusal))
    except Exception as problem:
        if type(node.call.op).__module__.startswith("minifw."):
            definition.fail(problem)
        # A user's definition may use all of NumPy. If this is a fault, running it says so.
        return _call(xp, node, inputs, str(problem))


def _has_kernels(xp: Tracer, x: TensorType | Symbolic) -> bool:
    return x.size > 0 and xp.lowering.supports(x.dtype)


def _expand(xp: Tracer, definition: Definition, inputs: list[Symbolic]) -> list[Symbolic]:
    """A definition's results as expressions. Only at its end is it known which of its products have two readers."""
    outputs = [xp.asarray(y) for y in definition(xp, list(inputs))]
    results = [*xp.checks, *(y.expr for y in outputs)]
    if shared := xp.settle(partial(xp.multiply_adds.shared, results, {x.expr for x in inputs})):
        xp.start(definition.node, shared)
        outputs = [xp.asarray(y) for y in definition(xp, list(inputs))]
    return outputs


def _call(xp: Tracer, node: Node, inputs: list[Symbolic], reason: str) -> list[Symbolic]:
    """The definition on real arrays. NumPy's order of sums follows their layouts, so those are settled too."""
    xp.start(node)
    orders = xp.settle(lambda: [memory_order(x.strides) for x in inputs])
    inputs = [x.dense(order) if _has_kernels(xp, x) else x for x, order in zip(inputs, orders, strict=True)]
    layouts = [(x.shape, x.strides, x.offset) for x in inputs]
    call = Expr(ex.CALL, (layouts, reason), tuple(x.expr.whole for x in inputs), 0, FLOAT32, node)
    results = [Expr(ex.RESULT, i, (call.whole,), y.type.size, y.type.dtype, node) for i, y in enumerate(node.outputs)]
    return [Symbolic(xp, expr, y.type.shape) for expr, y in zip(results, node.outputs, strict=True)]
