"""Reductions, softmax, and dividing by a norm."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from minifw.io.building.symbols import Symbol
from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import IMPORTS, exports, imports
from minifw.ops.math.broadcasting import broadcasts_to
from minifw.ops.nn.norms import LEAST_NORM
from minifw.ops.shape_rules import resolve_axis
from minifw.refusals import require
from minifw.tensor_types import INT64, limits_of

_ALONG_AXES = "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare"
_ALONG_AXES += " ReduceLogSum ReduceLogSumExp"
_EXTREMES = ("ReduceMax", "ReduceMin")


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
    arguments = {"keepdims": keepdims, "allow_empty": 1 if kind in _EXTREMES else None}
    arguments["noop_with_empty_axes"] = noop_with_empty_axes or None
    if given and given.constant is None:
        return g.op(kind, x, given, **arguments)
    axes = given.constant.ravel().tolist() if given else axes
    if x.rank is not None:
        axes = sorted({resolve_axis(axis, x.ndim) for axis in axes})
    if kind == "ReduceMean" and x.rank == 4 and axes == [2, 3] and x.dtype.kind == "f":
        y = g.op("AveragePool", x, global_pooling=1)
        return y if keepdims else g.op("Flatten", y)
    return g.op(kind, x, axes=axes or None, **arguments)


def _import_extreme(
    kind: str, g: NetBuilder, x: Symbol, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Symbol:
    return g.op(kind, x, axis=axis, keepdims=keepdims, select_last_index=select_last_index or None)


for _kind in _ALONG_AXES.split():
    IMPORTS[_kind] = partial(_import_reduction, _kind)
for _kind in ("ArgMax", "ArgMin"):
    IMPORTS[_kind] = partial(_import_extreme, _kind)


@exports(_ALONG_AXES)
def _export_along_axes(g: GraphBuilder, op: Any, x: Symbol, given: Symbol | None = None) -> Symbol:
    kind = op.definition.type
    terms = g.widened(x)
    if given and given.constant is None:
        flags = {"keepdims": int(op.keepdims), "noop_with_empty_axes": int(op.noop_with_empty_axes)}
        y = g.node(kind, terms, g.integers(given), **flags)
    elif axes := op.along(given.constant if given else None).reduced_axes(x.ndim):
        y = g.node(_of_nothing(kind, x, axes), terms, axes, keepdims=int(op.keepdims))
    else:  # runtimes differ on whether `noop_with_empty_axes` skips a square or a logarithm too
        y = g.node(kind, g.unsqueeze(terms, [0]), [0], keepdims=0)
    if kind in _EXTREMES and op.allow_empty and y.dtype != x.dtype:
        return g.node("Clip", y, *(np.array(limit, y.dtype) for limit in limits_of(x.dtype)))
    return y


def _of_nothing(kind: str, x: Symbol, axes: Sequence[int]) -> str:
    """The mean of nothing is 0 here, as the sum is, and undefined in ONNX."""
    return "ReduceSum" if kind == "ReduceMean" and any(x.shape[axis] == 0 for axis in axes) else kind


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


@exports("SumElements SumSqrElements AveragedLoss ReduceFrontSum ReduceFrontMean ReduceBackSum ReduceBackMean")
def _export_total(g: GraphBuilder, op: Any, x: Symbol, lengths: Symbol | None = None) -> Symbol:
    x = g.widened(x)
    if lengths:
        return _reduce_leading(g, op, x, lengths)
    axes = op.reduced_axes(x.ndim)
    terms = g.node("Mul", x, x) if op.definition.type == "SumSqrElements" else x
    kind = _of_nothing("ReduceMean" if op.is_mean() else "ReduceSum", x, axes)
    return g.node(kind, terms, axes, keepdims=0) if axes else terms


@exports("ArgMax ArgMin")
def _export_extreme(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    flags = {"keepdims": int(op.keepdims), "select_last_index": int(op.select_last_index)}
    return g.node(op.definition.type, x, axis=op.axis, **flags)


@exports("SquaredL2Distance")
def _export_distance(g: GraphBuilder, op: Any, a: Symbol, b: Symbol) -> Symbol:
    rows = g.node("Flatten", g.node("Sub", g.widened(a), g.widened(b)), axis=min(a.ndim, 1))
    return g.node("Mul", g.node("ReduceSumSquare", rows, [1], keepdims=0), np.array(0.5, rows.dtype))


def _import_softmax(kind: str, g: NetBuilder, x: Symbol, *, axis: int | None = None) -> Symbol:
    if g.opset < 13:  # when ONNX too took all the axes from `axis` on
        return g.op(kind, x, axis=1 if axis is None else axis)
    is_last = axis in (None, -1) or axis == (x.rank or 0) - 1
    return g.op(kind, x, axis=-1 if axis is None else axis, single_axis=None if is_last else 1)


for _kind in ("Softmax", "LogSoftmax", "Hardmax"):
    IMPORTS[_kind] = partial(_import_softmax, _kind)


@exports("Softmax LogSoftmax Hardmax")
def _export_softmax(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    axis = op.axis % x.ndim
    if op.single_axis or set(x.shape[axis + 1 :]) <= {1}:
        return g.node(op.definition.type, x, axis=axis)
    return g.reshape_like(g.node(op.definition.type, g.node("Flatten", x, axis=axis)), x)


@imports("LpNormalization")
def _import_unit_length(g: NetBuilder, x: Symbol, *, axis: int = -1, p: int = 2) -> Symbol:
    return g.op("LpNormalization", x, axis=axis, p=p)


@exports("LpNormalization")
def _export_unit_length(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    return g.node("LpNormalization", g.widened(x), axis=op.axis, p=op.p)


@exports("Normalize")
def _export_normalize(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    x = g.widened(x)
    return g.node("Div", x, g.node("Max", g.node("ReduceL2", x, [op.axis]), np.array(LEAST_NORM, x.dtype)))


@imports("RMSNormalization")
def _import_rms_norm(
    g: NetBuilder, x: Symbol, scale: Symbol, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Symbol:
    """The statistics are in float64, whatever `stash_type` asks for."""
    require(x.dtype == scale.dtype, "it needs X and scale of one type")
    return g.op("RMSNorm", x, scale, axis=axis, eps=epsilon)


@exports("RMSNorm")
def _export_rms_norm(g: GraphBuilder, op: Any, x: Symbol, *affine: Symbol) -> list[Symbol]:
    axes = op.row_axes(x)
    x = g.widened(x)
    mean = g.node("ReduceMean", g.node("Mul", x, x), axes)
    rrms = g.node("Reciprocal", g.node("Sqrt", g.node("Add", mean, np.array(op.eps, x.dtype))))
    y = g.node("Mul", x, rrms)
    for kind, given in zip(("Mul", "Add"), map(g.widened, affine), strict=False):
        is_aligned = broadcasts_to(given.shape, x.shape)
        y = g.node(kind, y, given if is_aligned else g.node("Reshape", given, g.node("Shape", x, start=axes[0])))
    return [y, g.node("Squeeze", rrms, axes)]
