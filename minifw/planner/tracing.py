"""Tracing: a definition is run on symbolic arrays, and leaves the expressions of its outputs.

So an operator's formula is written once, and its fused kernels follow from it.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from minifw.ops.errors import OperatorError
from minifw.ops.types import FLOAT32
from minifw.planner import expressions as ex
from minifw.planner.backend import DEFINITION
from minifw.planner.definitions import Definition
from minifw.planner.expressions import Expr
from minifw.planner.graph import Node, Tensor
from minifw.planner.layouts import dense_strides, leading_order
from minifw.planner.symbolic import Symbolic, Untraceable
from minifw.planner.tracer import Lowering, Tracer


class Trace(NamedTuple):
    inputs: dict[Tensor, Expr]
    outputs: dict[Tensor, Expr]
    checks: list[Expr]
    """For each `Context.insist`, a float32 that is 1 if the data is refused. The definitions then say why."""


def trace(nodes: Sequence[Node], wanted: Collection[Tensor], lowering: Lowering) -> Trace:
    """The expressions of the nodes' inputs and of the wanted outputs, whose layouts this chooses."""
    xp = Tracer(lowering)
    weights = {
        x
        for node in nodes
        for x, is_weight in zip(node.inputs, node.call.inputs_in(node.call.op.traits.weights), strict=True)
        if is_weight
    }
    arrays: dict[Tensor, Symbolic] = {}
    inputs: dict[Tensor, Expr] = {}
    for node in nodes:
        xp.node = node
        for x in node.reads:
            if x not in arrays:
                expr = inputs[x] = Expr(ex.INPUT, x, (), x.type.size, x.type.dtype, None)
                expr.steady = expr.weighted = x.steady and x in weights
                arrays[x] = Symbolic(xp, expr, x.type.shape, x.strides)
        arrays.update(zip(node.outputs, _trace_node(xp, node, [arrays[x] for x in node.reads]), strict=True))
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
    return Trace(inputs, outputs, [_fresh(flag, flag.node) for flag in xp.checks])


def _fresh(expr: Expr, node: Node | None) -> Expr:
    """An output is computed anew in every run."""
    if expr.kind == ex.INPUT or expr.steady:
        expr = Expr(ex.ELEMENTWISE, "copy", (expr.whole,), expr.size, expr.dtype, node)
        expr.steady = False
    return expr


def _trace_node(xp: Tracer, node: Node, inputs: list[Symbolic]) -> list[Symbolic]:
    reason = ""
    if DEFINITION not in node.call.engines:
        definition = Definition(node)
        try:
            if not all(x.type.size and xp.lowering.supports(x.type.dtype) for x in (*node.inputs, *node.outputs)):
                raise Untraceable("a blob is empty, or of a type without kernels")
            return [xp.asarray(y) for y in definition(xp, list(inputs))]
        except OperatorError:
            raise
        except Untraceable as refusal:
            reason = str(refusal)
        except Exception as problem:
            if type(node.call.op).__module__.startswith("minifw."):
                definition.fail(problem)
            reason = str(problem)  # a user's definition may use all of NumPy. If this is a fault, running it says so
    layouts = [(x.shape, x.strides, x.offset) for x in inputs]
    call = Expr(ex.CALL, (layouts, reason), tuple(x.expr.whole for x in inputs), 0, FLOAT32, node)
    results = [Expr(ex.RESULT, i, (call.whole,), y.type.size, y.type.dtype, node) for i, y in enumerate(node.outputs)]
    return [Symbolic(xp, expr, y.type.shape) for expr, y in zip(results, node.outputs, strict=True)]
