"""Matrix products, normalisations and other layers with weights."""

from collections.abc import Sequence
from math import prod
from typing import Any, Literal

import numpy as np

from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import Symbol, exports, imports
from minifw.ops.shape_rules import resolve_axis
from minifw.refusals import require
from minifw.tensor_types import FLOAT64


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
def _export_matmul(g: GraphBuilder, op: Any, a: Symbol, b: Symbol, like: Symbol | None = None) -> Symbol:
    a, b = _matrix(g, a, op.axis_a), _matrix(g, b, op.axis_b)
    y = g.node("Gemm", a, b, transA=int(op.trans_a), transB=int(op.trans_b))
    return g.reshape_like(y, like) if like else y


def _swapped(g: GraphBuilder, x: Symbol, swap: bool) -> Symbol:
    return g.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]) if swap else x


@exports("BatchMatMul")
def _export_batched(g: GraphBuilder, op: Any, a: Symbol, b: Symbol) -> Symbol:
    """A vector becomes a matrix, because onnxruntime's product of a transposed matrix and a vector is wrong."""
    left = g.unsqueeze(a, [0]) if a.ndim == 1 else _swapped(g, a, op.trans_a)
    right = g.unsqueeze(b, [1]) if b.ndim == 1 else _swapped(g, b, op.trans_b)
    y = g.node("MatMul", left, right)
    if min(a.ndim, b.ndim) > 1:
        return y
    return g.node("Squeeze", y, [-2 if a.ndim == 1 else -1])


@imports("BatchNormalization")
def _import_batch_norm(
    g: NetBuilder, *inputs: Symbol, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: Literal[0] = 0
) -> Symbol:
    return g.op("SpatialBN", *inputs, epsilon=epsilon, momentum=momentum, is_test=1)


@exports("SpatialBN")
def _export_batch_norm(g: GraphBuilder, op: Any, x: Symbol, *vectors: Symbol) -> Symbol:
    require(op.is_test, "it needs is_test=1; got is_test=0")
    return g.in_order(op, g.node("BatchNormalization", g.channels_first(op, x), *vectors, epsilon=op.epsilon))


@imports("InstanceNormalization")
def _import_instance_norm(g: NetBuilder, *inputs: Symbol, epsilon: float = 1e-5) -> Symbol:
    return g.op("InstanceNorm", *inputs, epsilon=epsilon)


@imports("GroupNormalization")
def _import_group_norm(
    g: NetBuilder, *inputs: Symbol, num_groups: int, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Symbol:
    return g.op("GroupNorm", *inputs, group=num_groups, epsilon=epsilon)


def _standardised(g: GraphBuilder, x: Symbol, axes: Sequence[int], epsilon: float) -> tuple[Symbol, Symbol, Symbol]:
    """(x - mean) / std, the mean and the std. ONNX's nodes for this give few statistics, and work in float32."""
    x = g.widened(x)
    mean = g.node("ReduceMean", x, axes)
    centred = g.node("Sub", x, mean)
    variance = g.node("ReduceMean", g.node("Mul", centred, centred), axes)
    std = g.node("Sqrt", g.node("Add", variance, np.array(epsilon, x.dtype)))
    return g.node("Div", centred, std), mean, std


def _affine(g: GraphBuilder, x: Symbol, scale: Symbol, bias: Symbol) -> Symbol:
    return g.node("Add", g.node("Mul", g.widened(x), g.widened(scale)), g.widened(bias))


@exports("InstanceNorm GroupNorm")
def _export_group_norm(g: GraphBuilder, op: Any, x: Symbol, scale: Symbol, bias: Symbol) -> list[Symbol]:
    images = g.channels_first(op, x)
    is_grouped = op.definition.type == "GroupNorm"
    rows = g.reshape(images, [0, op.group if is_grouped else 0, -1])
    standard, mean, std = _standardised(g, rows, [2], op.epsilon)
    if x.dtype == FLOAT64 or x.ndim == 2:
        standard = g.in_order(op, g.reshape_like(standard, images))
        y = _affine(g, standard, _per_channel(g, op, scale, x), _per_channel(g, op, bias, x))
    elif is_grouped:
        y = g.in_order(op, g.node("GroupNormalization", images, scale, bias, epsilon=op.epsilon, num_groups=op.group))
    else:
        y = g.in_order(op, g.node("InstanceNormalization", images, scale, bias, epsilon=op.epsilon))
    return [y, g.node("Squeeze", mean, [2]), g.node("Squeeze", g.node("Reciprocal", std), [2])]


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
    axis = op.axis % x.ndim
    row = x.shape[axis:]
    y, mean, std = _standardised(g, x, range(axis, x.ndim), op.epsilon)
    vectors = [v if v.shape == row else g.reshape(v, row) for v in affine]
    if x.dtype != FLOAT64 and None not in row:
        vectors = vectors or [g.constant(np.ones(row, x.dtype))]
        y = g.node("LayerNormalization", x, *vectors, axis=axis, epsilon=op.epsilon)
    elif vectors:
        y = _affine(g, y, *vectors)
    return [y, *(g.reshape(statistic, [0] * axis + [1]) for statistic in (mean, std))]


@imports("LRN")
def _import_lrn(
    g: NetBuilder, x: Symbol, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Symbol:
    return g.op("LRN", x, size=size, alpha=alpha, beta=beta, bias=bias)


@exports("LRN")
def _export_lrn(g: GraphBuilder, op: Any, x: Symbol) -> list[Symbol]:
    """ONNX's node does not give `scale`, and runtimes have it only for 2-D images."""
    images = g.channels_first(op, x)
    planes = g.unsqueeze(g.reshape(g.widened(images), [0, 0, -1]), [1])  # the channels are the rows of one image
    reach = op.size // 2
    squares = g.padded(g.node("Mul", planes, planes), [reach, reach], [2])
    means = g.node("AveragePool", squares, kernel_shape=[op.size, 1])
    scale = _affine(g, means, g.constant(op.alpha, means.dtype), g.constant(op.bias, means.dtype))
    scale = g.reshape_like(scale, images)
    if x.ndim == 4:
        y = g.node("LRN", images, size=op.size, alpha=op.alpha, beta=op.beta, bias=op.bias)
    else:
        y = g.node("Mul", g.widened(images), g.node("Pow", scale, np.array(-op.beta, scale.dtype)))
    return [g.in_order(op, y), g.in_order(op, scale)]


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
    return g.node("PRelu", x, _per_channel(g, op, slope, x) if x.ndim else g.reshape(slope, ()))


@exports("AffineChannel")
def _export_affine(g: GraphBuilder, op: Any, x: Symbol, scale: Symbol, bias: Symbol) -> Symbol:
    return _affine(g, x, _per_channel(g, op, scale, x), _per_channel(g, op, bias, x))
