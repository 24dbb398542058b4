"""Matrix products, normalisations and other layers with weights."""

from collections.abc import Sequence
from math import prod
from typing import Any, Literal

import numpy as np

from minifw.io.building.layers import layer_norm, training_batch_norm
from minifw.io.building.symbols import Symbol
from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import exports, imports
from minifw.refusals import require
from minifw.tensor_types import FLOAT32, FLOAT64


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
    require(a.dtype.kind == "f", f"it needs floats; got {a.dtype}")
    if alpha == beta == 1 and not transA and c and b.shape and c.shape == (b.shape[0 if transB else 1],) != (None,):
        return g.op("FC" if transB else "FCTransposed", a, b, c, axis=None if a.rank == 2 else -1)
    y = g.scale(g.op("BatchMatMul", a, b, broadcast=1, trans_a=transA or None, trans_b=transB or None), alpha)
    return g.op("Add", y, g.scale(c, beta)) if c and beta else y


@imports("MatMul")
def _import_matmul(g: NetBuilder, a: Symbol, b: Symbol) -> Symbol:
    if a.dtype.kind != "f":
        rows = "...i" if a.ndim > 1 else "..."
        column = "k" if b.ndim > 1 else ""
        return g.op("Einsum", a, b, equation=f"{rows}j,...j{column}->{rows}{column}")
    if (step := b.producer) and step.kind == "Transpose" and b.rank == 2 and step.inputs[0] in g.arrays:
        return g.op("BatchMatMul", a, step.inputs[0], broadcast=1, trans_b=1)
    may_be_vectors = a.rank in (1, None) and b.rank in (1, None)
    return g.op("BatchMatMul", a, b, broadcast=1, keepdims=0 if may_be_vectors else None)


def as_matrix(g: GraphBuilder, x: Symbol, axis: int) -> Symbol:
    if x.ndim == 2 and axis in (1, -1):
        return x
    return g.node("Flatten", x, axis=axis) if x.constant is None else g.reshape(x, (prod(x.shape[:axis]), -1))


def dense_rows(g: GraphBuilder, x: Symbol) -> Symbol:
    """The input of a fully connected layer, with as many axes as its result."""
    axis = g.result.ndim - 1
    if axis == 1:
        return as_matrix(g, x, 1)
    if axis == x.ndim - 1:
        return x
    return g.reshape(x, [0] * axis + [-1 if None in x.shape[axis:] else prod(x.shape[axis:])])


@exports("FC FCTransposed")
def _export_dense(g: GraphBuilder, op: Any, x: Symbol, w: Symbol, b: Symbol) -> Symbol:
    matrix = as_matrix(g, w, op.axis_w)
    rows = dense_rows(g, x)
    if rows.ndim == 2:
        return g.node("Gemm", rows, matrix, b, transB=int(op.outputs_first))
    return g.node("Add", g.node("MatMul", rows, g.transpose(matrix, (1, 0)) if op.outputs_first else matrix), b)


@exports("MatMul")
def _export_matmul(g: GraphBuilder, op: Any, a: Symbol, b: Symbol, like: Symbol | None = None) -> Symbol:
    a, b = as_matrix(g, a, op.axis_a), as_matrix(g, b, op.axis_b)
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
    if a.ndim == b.ndim and not op.keepdims:
        return g.node("Squeeze", y, [0, 1])
    return g.node("Squeeze", y, [-2 if a.ndim == 1 else -1])


@imports("BatchNormalization")
def _import_batch_norm(
    g: NetBuilder,
    x: Symbol,
    scale: Symbol,
    bias: Symbol,
    *statistics: Symbol,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: int = 0,
) -> list[Symbol]:
    settings = {"epsilon": epsilon, "momentum": momentum}
    if not training_mode and g.output_count == 1:
        return g.ops("SpatialBN", [x, scale, bias, *statistics], 1, is_test=1, **settings)
    y, *moved, mean, inverse_std = training_batch_norm(g, x, scale, bias, statistics, biased_variance=1, **settings)
    return [y, *(g.op("Copy", each) for each in moved), mean, inverse_std]


@exports("SpatialBN")
def _export_batch_norm(g: GraphBuilder, op: Any, x: Symbol, *vectors: Symbol) -> Symbol | list[Symbol]:
    """ONNX's training mode, by which some models standardise their weights, is that of `biased_variance`."""
    images = g.channels_first(op, x)
    if op.is_test:
        return g.in_order(op, g.node("BatchNormalization", images, *vectors, epsilon=op.epsilon))
    require(op.biased_variance and op.num_batches == 1, "it needs is_test=1; got is_test=0")
    settings = {"epsilon": op.epsilon, "momentum": op.momentum, "training_mode": 1}
    y, *moved = g.nodes("BatchNormalization", [images, *vectors], 3, **settings)
    _, mean, std = _standardised(g, images, [0, *range(2, x.ndim)], op.epsilon)
    return [g.in_order(op, y), *moved, g.reshape(mean, [-1]), g.reshape(g.node("Reciprocal", std), [-1])]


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
    axis = axis if axis < 0 or x.rank is None else axis - x.rank
    y, mean, std = layer_norm(g, x, gamma, beta, axis, epsilon)
    if g.output_count == 1:
        return [y]
    require(axis < 0, "its statistics need the number of axes")
    statistics = [mean, g.op("Pow", std, exponent=-1.0)]
    if axis < -1:
        statistics = [g.op("ExpandDims", each, dims=range(axis + 1, 0)) for each in statistics]
    return [y, *(each if x.dtype == FLOAT32 else g.op("Cast", each, to="float") for each in statistics)]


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
    """Ours has one slope, or one for each channel. ONNX's function body takes any other."""
    require(x.dtype.kind == "f" and slope in g.arrays and slope.ndim <= x.ndim, "it needs a weight of floats")
    count = prod(slope.shape)
    padded = (1,) * (x.ndim - slope.ndim) + slope.shape
    require(count == 1 or padded[1:2] == (count,), "it needs a slope for each channel")
    return g.op("PRelu", x, g.reshape(slope, (count,)))


@exports("PRelu")
def _export_prelu(g: GraphBuilder, op: Any, x: Symbol, slope: Symbol) -> Symbol:
    return g.node("PRelu", x, _per_channel(g, op, slope, x) if x.ndim else g.reshape(slope, ()))


@exports("AffineChannel")
def _export_affine(g: GraphBuilder, op: Any, x: Symbol, scale: Symbol, bias: Symbol) -> Symbol:
    return _affine(g, x, _per_channel(g, op, scale, x), _per_channel(g, op, bias, x))
