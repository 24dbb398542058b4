"""Attention and rotary positions. The exported opset has neither, so there they are spelt out."""

from typing import Any, Literal

import numpy as np

from minifw.io.building.builder import END
from minifw.io.building.symbols import Symbol
from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.reading import element_type
from minifw.io.onnx.rules import exports, imports
from minifw.refusals import require
from minifw.tensor_types import BOOL, FLOAT32, INT64

_SWAP_HEADS = (0, 2, 1, 3)


@imports("Attention")
def _import_attention(
    g: NetBuilder,
    q: Symbol,
    k: Symbol,
    v: Symbol,
    mask: Symbol | None = None,
    past_key: Symbol | None = None,
    past_value: Symbol | None = None,
    lengths: Symbol | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: Literal[-1] = -1,
    right_window_size: Literal[-1] = -1,
) -> list[Symbol]:
    """ONNX's function body takes windows, lengths of a padded cache, and the scores as an output."""
    require(lengths is None and g.output_count < 4, "it takes no lengths, and gives no scores")
    require(softmax_precision is None or element_type(softmax_precision) == FLOAT32, "its softmax is in float32")
    require(q.dtype == v.dtype and (mask is None or mask.dtype in (BOOL, q.dtype)), "it needs floats of one type")
    inputs = {"Q": q, "K": k, "V": v, "past_key": past_key, "past_value": past_value}
    inputs["mask" if mask and mask.dtype == BOOL else "bias"] = mask
    heads = {"q_num_heads": q_num_heads, "kv_num_heads": kv_num_heads}
    flags = {"is_causal": is_causal or None, "pad_mask": 1 if mask and g.opset >= 24 else None}
    softening = softcap if softcap > 0 else None
    return g.gapped("Attention", inputs, g.output_count, scale=scale, softcap=softening, **heads, **flags)


def _size(g: GraphBuilder, x: Symbol, axis: int) -> Symbol:
    """As a scalar."""
    return g.node("Gather", g.node("Shape", x), np.array(axis, INT64))


def _unpacked(g: GraphBuilder, x: Symbol, heads: int) -> Symbol:
    wide = g.widened(x)
    return wide if x.ndim == 4 else g.transpose(g.node("Reshape", wide, [0, 0, heads, -1]), _SWAP_HEADS)


def _packed(g: GraphBuilder, y: Symbol) -> Symbol:
    return y if g.result.ndim == 4 else g.node("Reshape", g.transpose(y, _SWAP_HEADS), [0, 0, -1])


def _for_each_head(g: GraphBuilder, shared: Symbol, q: Symbol) -> Symbol:
    heads = _size(g, q, 1)
    sharers = g.node("Div", heads, _size(g, shared, 1))
    return g.node("Gather", shared, g.node("Div", g.counting(heads), sharers), axis=1)


def _scores(g: GraphBuilder, op: Any, q: Symbol, k: Symbol) -> Symbol:
    products = g.node("MatMul", q, g.transpose(k, (0, 1, 3, 2)))
    if op.scale is None:
        scores = g.node("Div", products, g.node("Sqrt", g.cast(_size(g, q, 3), q.dtype)))
    else:
        scores = g.node("Mul", products, np.array(op.scale, q.dtype))
    cap = np.array(op.softcap, q.dtype)
    return g.node("Mul", g.node("Tanh", g.node("Div", scores, cap)), cap) if op.softcap else scores


def _weights(g: GraphBuilder, op: Any, scores: Symbol, x: Any) -> Symbol:
    hidden = np.array(-np.inf, scores.dtype)
    keys = _size(g, scores, 3)

    def padded(mask: Symbol, fill: Any) -> Symbol:
        if not (op.pad_mask and mask.ndim):
            return mask
        lacking = g.node("Sub", keys, g.node("Shape", mask, start=-1))
        return g.node("Pad", mask, g.node("Concat", [0], lacking, axis=0), fill, [-1])

    if x.bias:
        scores = g.node("Add", scores, padded(g.widened(x.bias), hidden))
    if x.mask:
        scores = g.node("Where", padded(x.mask, np.array(False)), scores, hidden)
    if op.is_causal:
        queries = g.unsqueeze(g.counting(_size(g, scores, 2)), [1])
        latest = g.node("Add", queries, _size(g, x.past_key, 2)) if x.past_key else queries
        scores = g.node("Where", g.node("LessOrEqual", g.counting(keys), latest), scores, hidden)
    weights = g.node("Softmax", scores, axis=3)
    if not (x.bias or x.mask):
        return weights
    sees_nothing = g.node("Equal", g.node("ReduceMax", scores, [3]), hidden)
    return g.node("Where", sees_nothing, np.array(0, scores.dtype), weights)


@exports("Attention")
def _export_attention(g: GraphBuilder, op: Any, *inputs: Symbol) -> list[Symbol]:
    x = op.operands(inputs)
    q = _unpacked(g, x.q, op.q_num_heads)
    present = [_unpacked(g, new, op.kv_num_heads) for new in (x.k, x.v)]
    if x.past_key:
        pairs = zip((x.past_key, x.past_value), present, strict=True)
        present = [g.node("Concat", g.widened(past), new, axis=2) for past, new in pairs]
    heads, groups = (x.q.shape[1], x.k.shape[1]) if x.q.ndim == 4 else (op.q_num_heads, op.kv_num_heads)
    k, v = present if heads and heads == groups else (_for_each_head(g, shared, q) for shared in present)
    y = g.node("MatMul", _weights(g, op, _scores(g, op, q, k), x), v)
    return [_packed(g, y), *present]


@imports("RotaryEmbedding")
def _import_rotary(
    g: NetBuilder,
    x: Symbol,
    *angles: Symbol | None,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Symbol:
    arguments = {"interleaved": interleaved, "num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return g.op("RotaryEmbedding", x, *filter(None, angles), **{name: n or None for name, n in arguments.items()})


@exports("RotaryEmbedding")
def _export_rotary(g: GraphBuilder, op: Any, x: Symbol, cos: Symbol, sin: Symbol, ids: Symbol | None = None) -> Symbol:
    heads = _unpacked(g, x, op.num_heads)
    pairs = g.node("Shape", cos, start=-1)
    turned = g.node("Add", pairs, pairs)
    if ids:
        cos, sin = (g.node("Gather", table, g.cast(ids, INT64)) for table in (cos, sin))
    cos, sin = (g.unsqueeze(g.widened(table), [1]) for table in (cos, sin))
    spans = [([0], turned, [2]), ([1], turned, [2])] if op.interleaved else [([0], pairs, [1]), (pairs, turned, [1])]
    first, second = (g.node("Slice", heads, start, end, [3], step) for start, end, step in spans)
    parts = [
        g.node("Sub", g.node("Mul", first, cos), g.node("Mul", second, sin)),
        g.node("Add", g.node("Mul", first, sin), g.node("Mul", second, cos)),
    ]
    if op.interleaved:
        stacked = g.node("Concat", *(g.unsqueeze(part, [4]) for part in parts), axis=4)
        parts = [g.node("Reshape", stacked, [0, 0, 0, -1])]
    return _packed(g, g.node("Concat", *parts, g.node("Slice", heads, turned, [END], [3]), axis=3))
