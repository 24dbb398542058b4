"""Reductions, and softmax."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import IMPORTS, Symbol, exports, imports
from minifw.ops.shape_rules import resolve_axis
from minifw.tensor_types import INT64


def _import_reduction(
    kind: str,
    g: NetBuilder,
    x: Symbol,
    given: Symbol | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Symbol:
    if not (axes := given.known() if given else axes) and noop_with_empty_axes:
        return x
    axes = sorted({resolve_axis(axis, x.ndim) for axis in axes})
    if kind == "ReduceMean" and x.ndim == 4 and axes == [2, 3]:
        y = g.op("AveragePool", x, global_pooling=1)
        return y if keepdims else g.op("Flatten", y)
    return g.op(kind, x, axes=axes or None, keepdims=keepdims)


def _import_extreme(
    kind: str, g: NetBuilder, x: Symbol, *, axis: int = 0, keepdims: int = 1, select_last_index: Literal[0] = 0
) -> Symbol:
    return g.op(kind, x, axis=axis, keepdims=keepdims)


for _kind in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"):
    IMPORTS[_kind] = partial(_import_reduction, _kind)
for _kind in ("ArgMax", "ArgMin"):
    IMPORTS[_kind] = partial(_import_extreme, _kind)


@imports("ReduceL2")
def _import_norm(
    g: NetBuilder, x: Symbol, *given: Symbol, axes: Any = (), keepdims: int = 1, noop_with_empty_axes: Literal[0] = 0
) -> Symbol:
    return g.op("Sqrt", _import_reduction("ReduceSum", g, g.op("Sqr", x), *given, axes=axes, keepdims=keepdims))


def _reduce_leading(g: GraphBuilder, op: Any, x: Symbol, lengths: Symbol) -> Symbol:
    """The sum or mean of as many leading elements as `lengths` has for each result."""
    boundary = op.num_reduce_dim if op.front else x.ndim - op.num_reduce_dim
    matrix = g.node("Flatten", x, axis=boundary)
    rows = g.transpose(matrix, (1, 0)) if op.front else matrix
    width = g.node("Gather", g.node("Shape", rows), np.array(1, INT64))
    positions = g.node("Range", np.array(0, INT64), width, np.array(1, INT64))
    counts = g.cast(g.reshape(lengths, [-1, 1]), INT64)
    terms = g.node("Where", g.node("Less", positions, counts), rows, np.array(0, x.dtype))
    y = g.node("ReduceSum", terms, [1])
    if op.is_mean():
        y = g.node("Div", y, g.cast(g.node("Max", counts, [1]), x.dtype))
    kept = g.node("Shape", x, start=boundary) if op.front else g.node("Shape", x, end=boundary)
    return g.node("Reshape", y, kept, allowzero=1)


@exports("ReduceSum ReduceMean ReduceMax ReduceMin SumElements SumSqrElements AveragedLoss")
@exports("ReduceFrontSum ReduceFrontMean ReduceBackSum ReduceBackMean")
def _export_reduction(g: GraphBuilder, op: Any, x: Symbol, lengths: Symbol | None = None) -> Symbol:
    x = g.widened(x)
    if lengths:
        return _reduce_leading(g, op, x, lengths)
    kind, axes = op.definition.type, op.reduced_axes(x.ndim)
    terms = g.node("Mul", x, x) if kind == "SumSqrElements" else x
    if kind not in ("ReduceMax", "ReduceMin"):
        empty = any(x.shape[axis] == 0 for axis in axes)  # whose mean is 0 here, and undefined in ONNX
        kind = "ReduceMean" if op.is_mean() and not empty else "ReduceSum"
    return g.node(kind, terms, axes, keepdims=int(getattr(op, "keepdims", 0))) if axes else terms


@exports("ArgMax ArgMin")
def _export_extreme(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    return g.node(op.definition.type, x, axis=op.axis, keepdims=int(op.keepdims))


@exports("SquaredL2Distance")
def _export_distance(g: GraphBuilder, op: Any, a: Symbol, b: Symbol) -> Symbol:
    rows = g.node("Flatten", g.node("Sub", g.widened(a), g.widened(b)), axis=min(a.ndim, 1))
    return g.node("Mul", g.node("ReduceSumSquare", rows, [1], keepdims=0), np.array(0.5, rows.dtype))


def _import_softmax(kind: str, g: NetBuilder, x: Symbol, *, axis: int | None = None) -> Symbol:
    old = g.opset < 13  # when ONNX too took all the axes from `axis` on
    first = resolve_axis((1 if old else -1) if axis is None else axis, x.ndim)
    axes = range(first, x.ndim if old or set(x.shape[first + 1 :]) <= {1} else first + 1)
    order = [*(i for i in range(x.ndim) if i not in axes), *axes]
    return g.transpose(g.op(kind, g.transpose(x, order), axis=x.ndim - len(axes)), np.argsort(order).tolist())


for _kind in ("Softmax", "LogSoftmax"):
    IMPORTS[_kind] = partial(_import_softmax, _kind)


@exports("Softmax LogSoftmax")
def _export_softmax(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    if set(x.shape[(axis := op.axis % x.ndim) + 1 :]) <= {1}:
        return g.node(op.definition.type, x, axis=axis)
    return g.reshape_like(g.node(op.definition.type, g.node("Flatten", x, axis=axis)), x)
