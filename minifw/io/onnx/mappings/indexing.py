"""Reading, writing and choosing elements at positions that come from data."""

from typing import Any, Literal

import numpy as np

from minifw.io.building.symbols import Symbol
from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import EXPORTS, IMPORTS, exports, imports
from minifw.ops.tensor.scattering import Reduction
from minifw.proto.tensors import data_type_of
from minifw.refusals import require
from minifw.tensor_types import INT32, INT64

IMPORTS["GatherElements"] = lambda g, x, indices, *, axis=0: g.op("GatherElements", x, indices, axis=axis)
EXPORTS["GatherElements"] = lambda g, op, x, indices: g.node("GatherElements", x, g.cast(indices, INT64), axis=op.axis)
IMPORTS["GatherND"] = lambda g, x, indices, *, batch_dims=0: g.op("GatherND", x, indices, batch_dims=batch_dims or None)
EXPORTS["GatherND"] = lambda g, op, x, indices: g.node("GatherND", x, g.cast(indices, INT64), batch_dims=op.batch_dims)
IMPORTS["Compress"] = lambda g, x, condition, *, axis=None: g.op("Compress", x, condition, axis=axis)
EXPORTS["Compress"] = lambda g, op, x, condition: g.node("Compress", x, condition, axis=op.axis)
IMPORTS["NonZero"] = lambda g, x: g.op("NonZero", x)
EXPORTS["NonZero"] = lambda g, op, x: g.node("NonZero", x)


@imports("ScatterElements Scatter")
def _import_scatter_elements(g: NetBuilder, *inputs: Symbol, axis: int = 0, reduction: Reduction = "none") -> Symbol:
    return g.op("ScatterElements", *inputs, axis=axis, reduction=reduction)


@imports("ScatterND")
def _import_scatter_nd(g: NetBuilder, *inputs: Symbol, reduction: Reduction = "none") -> Symbol:
    return g.op("ScatterND", *inputs, reduction=reduction)


@exports("ScatterElements ScatterND")
def _export_scatter(g: GraphBuilder, op: Any, x: Symbol, indices: Symbol, updates: Symbol) -> Symbol:
    positions = g.cast(indices, INT64)

    def scattered(x: Symbol, updates: Symbol, reduction: Reduction) -> Symbol:
        return g.node(op.definition.type, x, positions, updates, axis=getattr(op, "axis", None), reduction=reduction)

    if op.reduction == "none":
        return scattered(x, updates, "none")
    x, updates = g.widened(x), g.widened(updates)
    if op.reduction != "mean":
        return scattered(x, updates, op.reduction)
    # The opset of exported models has no means, and its division of integers rounds towards 0.
    x_ones, update_ones = (g.node("Expand", np.ones((), x.dtype), g.node("Shape", like)) for like in (x, updates))
    counts = scattered(x_ones, update_ones, "add")
    sums = scattered(x, updates, "add")
    return g.node("Div", sums if x.dtype.kind == "f" else g.node("Sub", sums, g.node("Mod", sums, counts)), counts)


@imports("TensorScatter")
def _import_tensor_scatter(
    g: NetBuilder, *inputs: Symbol | None, axis: int = -2, mode: Literal["linear", "circular"] = "linear"
) -> Symbol:
    return g.op("TensorScatter", *filter(None, inputs), axis=axis, mode=mode)


@exports("TensorScatter")
def _export_tensor_scatter(
    g: GraphBuilder, op: Any, cache: Symbol, update: Symbol, starts: Symbol | None = None
) -> Symbol:
    """It is newer than the opset of exported models."""
    axis = op.axis % cache.ndim
    shape = g.node("Shape", update)
    steps = g.unsqueeze(g.counting(g.node("Gather", shape, axis)), range(1, cache.ndim - axis))
    if starts:
        steps = g.node("Add", steps, g.unsqueeze(g.cast(starts, INT64), range(1, cache.ndim)))
    if op.mode == "circular":
        steps = g.node("Mod", steps, g.node("Gather", g.node("Shape", cache), axis))
    return g.node("ScatterElements", cache, g.node("Expand", steps, shape), update, axis=axis)


@imports("ReverseSequence")
def _import_reverse(g: NetBuilder, x: Symbol, lengths: Symbol, *, batch_axis: int = 1, time_axis: int = 0) -> Symbol:
    require({batch_axis, time_axis} == {0, 1}, f"its axes must be 0 and 1; got {batch_axis} and {time_axis}")
    return g.op("ReverseSequence", x, lengths, time_axis=time_axis)


@exports("ReverseSequence")
def _export_reverse(g: GraphBuilder, op: Any, x: Symbol, lengths: Symbol) -> Symbol:
    return g.node("ReverseSequence", x, g.cast(lengths, INT64), time_axis=op.time_axis, batch_axis=1 - op.time_axis)


@imports("TopK")
def _import_top_k(
    g: NetBuilder,
    x: Symbol,
    given: Symbol | None = None,
    *,
    axis: int = -1,
    k: int | None = None,
    largest: int = 1,
    sorted: int = 1,  # ours always are
) -> list[Symbol]:
    if given and given.constant is not None and given.constant.size == 1:
        k, given = given.constant.item(), None
    return g.ops("TopK", [x, *filter(None, [given])], 2, k=k, axis=axis, largest=largest)


@exports("TopK")
def _export_top_k(g: GraphBuilder, op: Any, x: Symbol, k: Symbol | None = None) -> list[Symbol]:
    count = g.integers(k) if k else [op.k]
    values, indices = g.nodes("TopK", [g.widened(x), count], 2, axis=op.axis, largest=int(op.largest))
    numbers = g.reshape_like(g.counting(g.node("Size", x)), x)
    return [values, indices, g.node("Reshape", g.node("GatherElements", numbers, indices, axis=op.axis), [-1])]


@imports("Unique")
def _import_unique(g: NetBuilder, x: Symbol, *, axis: int | None = None, sorted: int = 1) -> list[Symbol]:
    y, remapping, firsts, counts = g.ops("Unique", [x], 4, axis=axis, sorted=sorted)
    if g.output_count <= 2:
        return [y, firsts][: g.output_count]
    return [y, firsts, g.op("Cast", remapping, to=data_type_of(INT64)), counts][: g.output_count]


@exports("Unique")
def _export_unique(g: GraphBuilder, op: Any, x: Symbol) -> list[Symbol]:
    wide = g.cast(x, INT64) if x.dtype == INT32 else x  # onnxruntime has no Unique of int32
    y, firsts, remapping, counts = g.nodes("Unique", [wide], 4, axis=op.axis, sorted=int(op.sorted))
    return [g.cast(y, x.dtype), g.cast(remapping, INT32), firsts, counts]
