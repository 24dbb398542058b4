"""Matrix products, normalisations, attention and dropout."""

from collections.abc import Sequence

import numpy as np

from minifw.io.building.layers import layer_norm, training_batch_norm
from minifw.io.building.symbols import Symbol
from minifw.io.pytorch.rules import AtenBuilder, translates
from minifw.refusals import require
from minifw.tensor_types import BOOL, FLOAT32

Weight = Symbol | None


@translates("linear")
def _linear(g: AtenBuilder, x: Symbol, w: Symbol, b: Weight) -> Symbol:
    require(w.ndim == 2, f"it needs a matrix of weights; got the shape {w.shape}")
    if b and b.shape == w.shape[:1]:
        return g.op("FC", x, w, b, axis=None if x.ndim == 2 else -1)
    y = g.op("BatchMatMul", x, w, broadcast=1, trans_b=1)
    return g.op("Add", y, b) if b else y


@translates("matmul mm bmm mv dot vdot")
def _matmul(g: AtenBuilder, a: Symbol, b: Symbol) -> Symbol:
    return g.op("BatchMatMul", a, b, broadcast=1, keepdims=None if g.result.ndim else 0)


@translates("addmm")
def _add_product(g: AtenBuilder, c: Symbol, a: Symbol, b: Symbol, beta: float, alpha: float) -> Symbol:
    if alpha == beta == 1 and c.shape == b.shape[1:] != (None,):
        return g.op("FCTransposed", a, b, c)
    y = g.scale(_matmul(g, a, b), alpha)
    return g.op("Add", y, g.scale(c, beta)) if beta else y


def _affine(g: AtenBuilder, x: Symbol, scale: Weight, bias: Weight) -> list[Symbol]:
    """A scale and a bias for each channel, whether or not the layer has them."""
    pairs = (scale, 1), (bias, 0)
    return [w or g.op("Expand", g.cast(neutral), g.integers([g.size(x, 1)])) for w, neutral in pairs]


@translates("batch_norm")
def _batch_norm(
    g: AtenBuilder,
    x: Symbol,
    scale: Weight,
    bias: Weight,
    mean: Weight,
    variance: Weight,
    training: bool,
    momentum: float,
    epsilon: float,
    cudnn: bool,
) -> list[Symbol]:
    """PyTorch's momentum is the share of the new value."""
    scale, bias = _affine(g, x, scale, bias)
    settings = {"epsilon": epsilon, "momentum": 1 - momentum}
    statistics = [mean, variance] if mean and variance else _affine(g, x, None, None)
    if not training:
        return g.ops("SpatialBN", [x, scale, bias, *statistics], 1, is_test=1, **settings)
    return training_batch_norm(g, x, scale, bias, statistics, **settings)[: 3 if mean else 1]


@translates("instance_norm")
def _instance_norm(g: AtenBuilder, x: Symbol, scale: Weight, bias: Weight, *rest: Symbol | float | None) -> Symbol:
    mean, _, of_the_input, _, epsilon, _ = rest
    require(mean is None and of_the_input, "it keeps no running statistics")
    return g.ops("InstanceNorm", [x, *_affine(g, x, scale, bias)], 3, epsilon=epsilon)[0]


@translates("group_norm")
def _group_norm(g: AtenBuilder, x: Symbol, groups: int, scale: Weight, bias: Weight, epsilon: float, _: bool) -> Symbol:
    return g.ops("GroupNorm", [x, *_affine(g, x, scale, bias)], 3, group=groups, epsilon=epsilon)[0]


@translates("layer_norm")
def _layer_norm(
    g: AtenBuilder, x: Symbol, shape: Sequence[int], gamma: Weight, beta: Weight, epsilon: float, cudnn: bool
) -> Symbol:
    return layer_norm(g, x, gamma, beta, -len(shape), epsilon)[0]


@translates("rms_norm")
def _rms_norm(g: AtenBuilder, x: Symbol, shape: Sequence[int], gamma: Weight, epsilon: float | None) -> Symbol:
    gamma = gamma or g.constant(np.ones(shape, FLOAT32))
    epsilon = float(np.finfo(FLOAT32).eps) if epsilon is None else epsilon
    return g.ops("RMSNorm", [x, gamma], 2, axis=-len(shape), eps=epsilon)[0]


@translates("scaled_dot_product_attention")
def _attention(
    g: AtenBuilder,
    q: Symbol,
    k: Symbol,
    v: Symbol,
    mask: Weight,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    shares_keys: bool,
) -> Symbol:
    require(not dropout, "Attention has no dropout")
    require(q.ndim == 4, f"Attention needs four axes; got {q.ndim}")
    inputs = {"Q": q, "K": k, "V": v, "mask" if mask and mask.dtype == BOOL else "bias": mask}
    return g.gapped("Attention", inputs, 1, scale=scale, is_causal=int(is_causal) or None)[0]


@translates("dropout")
def dropout(g: AtenBuilder, x: Symbol, ratio: float, training: bool) -> Symbol:
    return g.ops("Dropout", [x], 1 + training, ratio=float(ratio), is_test=int(not training))[0] if ratio else x
