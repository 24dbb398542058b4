"""Matrix products, normalisations and other layers with weights."""

from math import prod
from typing import Any, Literal

import numpy as np

from minifw.io.onnx.builders import GraphBuilder, NetBuilder
from minifw.io.onnx.rules import Symbol, exports, imports
from minifw.ops.errors import require
from minifw.ops.types import resolve_axis


def _dense(g: NetBuilder, x: Symbol, w: Symbol, b: Symbol | None = None) -> Symbol:
    b = b or g.constant(np.zeros(w.shape[0], w.dtype), name=f"{g.place}/bias")
    return g.op("FC", x, w, b, axis=x.ndim - 1 if x.ndim > 2 else None)


@imports("Gemm")
def _import_gemm(
    g: NetBuilder,
    a: Symbol,
    b: Symbol,
    c: Symbol | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Symbol:
    require(a.ndim >= b.ndim == 2, f"it needs matrices; got {a.shape} and {b.shape}")
    x, w = g.transpose(a, (1, 0)) if transA else a, g.scale(b if transB else g.transpose(b, (1, 0)), alpha)
    c = c and g.scale(c, beta)
    if c is None or c.shape in (w.shape[:1], (1, w.shape[0])):
        return _dense(g, x, w, c and g.reshape(c, w.shape[:1]))
    return g.op("Add", _dense(g, x, w), c)


@imports("MatMul")
def _import_matmul(g: NetBuilder, a: Symbol, b: Symbol) -> Symbol:
    if b.constant is not None and b.ndim == 2 <= a.ndim:
        return _dense(g, a, g.transpose(b, (1, 0)))
    y = g.op("BatchMatMul", a, b, broadcast=1)
    return g.reshape(y, ()) if a.ndim == b.ndim == 1 else y


def _matrix(g: GraphBuilder, x: Symbol, axis: int) -> Symbol:
    if x.ndim == 2 and axis in (1, -1):
        return x
    return g.node("Flatten", x, axis=axis) if x.constant is None else g.reshape(x, (prod(x.shape[:axis]), -1))


@exports("FC FCTransposed")
def _export_dense(g: GraphBuilder, op: Any, x: Symbol, w: Symbol, b: Symbol) -> Symbol:
    axis, matrix = g.result.ndim - 1, _matrix(g, w, op.axis_w)
    if axis == 1:
        return g.node("Gemm", _matrix(g, x, 1), matrix, b, transB=int(op.outputs_first))
    if axis != x.ndim - 1:
        x = g.reshape(x, [0] * axis + [-1 if None in x.shape[axis:] else prod(x.shape[axis:])])
    return g.node("Add", g.node("MatMul", x, g.transpose(matrix, (1, 0)) if op.outputs_first else matrix), b)


@exports("MatMul")
def _export_matmul(g: GraphBuilder, op: Any, a: Symbol, b: Symbol) -> Symbol:
    a, b = _matrix(g, a, op.axis_a), _matrix(g, b, op.axis_b)
    return g.node("Gemm", a, b, transA=int(op.trans_a), transB=int(op.trans_b))


@exports("BatchMatMul")
def _export_batched(g: GraphBuilder, op: Any, a: Symbol, b: Symbol) -> Symbol:
    factors = (
        g.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]) if swap and x.ndim > 1 else x
        for x, swap in ((a, op.trans_a), (b, op.trans_b))
    )
    return g.unsqueeze(g.node("MatMul", *factors), [0] * (a.ndim == b.ndim == 1))


@imports("BatchNormalization")
def _import_batch_norm(
    g: NetBuilder, *inputs: Symbol, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: Literal[0] = 0
) -> Symbol:
    return g.op("SpatialBN", *inputs, epsilon=epsilon, momentum=momentum, is_test=1)


@exports("SpatialBN")
def _export_batch_norm(g: GraphBuilder, op: Any, x: Symbol, *vectors: Symbol) -> Symbol:
    require(op.is_test, "it needs is_test=1")
    return g.in_order(op, g.node("BatchNormalization", g.channels_first(op, x), *vectors, epsilon=op.epsilon))


@imports("InstanceNormalization")
def _import_instance_norm(g: NetBuilder, *inputs: Symbol, epsilon: float = 1e-5) -> Symbol:
    return g.op("InstanceNorm", *inputs, epsilon=epsilon)


@imports("GroupNormalization")
def _import_group_norm(
    g: NetBuilder, *inputs: Symbol, num_groups: int, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Symbol:
    return g.op("GroupNorm", *inputs, group=num_groups, epsilon=epsilon)


@exports("InstanceNorm GroupNorm")
def _export_group_norm(g: GraphBuilder, op: Any, x: Symbol, *vectors: Symbol) -> Symbol:
    kind, groups = ("Group", op.group) if op.definition.type == "GroupNorm" else ("Instance", None)
    y = g.node(f"{kind}Normalization", g.channels_first(op, x), *vectors, epsilon=op.epsilon, num_groups=groups)
    return g.in_order(op, y)


@imports("LayerNormalization")
def _import_layer_norm(
    g: NetBuilder,
    x: Symbol,
    gamma: Symbol,
    beta: Symbol | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> list[Symbol]:
    row = x.shape[(axis := resolve_axis(axis, x.ndim)) :]
    affine = g.expand(gamma, row), g.expand(beta or g.constant(np.zeros(row, x.dtype)), row)
    y, mean, std = g.ops("LayerNorm", [x, *affine], 3, axis=axis, epsilon=epsilon, elementwise_affine=1)
    kept = x.shape[:axis] + (1,) * len(row)
    return [y, g.reshape(mean, kept), g.reshape(g.op("Pow", std, exponent=-1.0), kept)]


@exports("LayerNorm")
def _export_layer_norm(g: GraphBuilder, op: Any, x: Symbol, *affine: Symbol) -> list[Symbol]:
    row = x.shape[(axis := op.axis % x.ndim) :]
    require(None not in row, "the axes that it normalises must have fixed sizes")
    vectors = [v if v.shape == row else g.reshape(v, row) for v in affine] or [g.constant(np.ones(row, x.dtype))]
    # The statistics come from a second node, so that the first has the usual single output.
    _, mean, inverse = g.nodes("LayerNormalization", [x, *vectors], 3, axis=axis, epsilon=op.epsilon)
    statistics = (g.node("CastLike", g.reshape(s, [0] * axis + [1]), x) for s in (mean, g.node("Reciprocal", inverse)))
    return [g.node("LayerNormalization", x, *vectors, axis=axis, epsilon=op.epsilon), *statistics]


@imports("LRN")
def _import_lrn(
    g: NetBuilder, x: Symbol, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Symbol:
    return g.op("LRN", x, size=size, alpha=alpha, beta=beta, bias=bias)


@exports("LRN")
def _export_lrn(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    y = g.node("LRN", g.channels_first(op, x), size=op.size, alpha=op.alpha, beta=op.beta, bias=op.bias)
    return g.in_order(op, y)


def _per_channel(g: GraphBuilder, op: Any, vector: Symbol, x: Symbol) -> Symbol:
    return g.reshape(vector, [-1] + [1] * (x.ndim - 2 if op.order == "NCHW" else 0))


@imports("PRelu")
def _import_prelu(g: NetBuilder, x: Symbol, slope: Symbol) -> Symbol:
    count, padded = prod(slope.shape), (1,) * (x.ndim - slope.ndim) + slope.shape
    if count == 1 or padded[1:2] == (count,):
        return g.op("PRelu", x, g.reshape(slope, (count,)))
    return g.op("Sub", g.op("Relu", x), g.op("Mul", g.op("Relu", g.op("Negative", x)), slope))


@exports("PRelu")
def _export_prelu(g: GraphBuilder, op: Any, x: Symbol, slope: Symbol) -> Symbol:
    return g.node("PRelu", x, _per_channel(g, op, slope, x))


@exports("AffineChannel")
def _export_affine(g: GraphBuilder, op: Any, x: Symbol, scale: Symbol, bias: Symbol) -> Symbol:
    return g.node("Add", g.node("Mul", x, _per_channel(g, op, scale, x)), _per_channel(g, op, bias, x))
