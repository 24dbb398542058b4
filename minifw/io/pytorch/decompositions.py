"""Operators in terms of others, for those that have no rule. The parts give the same gradients and random numbers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.nn import functional

aten = torch.ops.aten
Tensor = torch.Tensor

_PYTORCHS = (
    "addcdiv addcmul addmv baddbmm binary_cross_entropy_with_logits celu hardshrink huber_loss im2col lerp "
    "mse_loss nll_loss_forward nll_loss2d_forward smooth_l1_loss _weight_norm_interface"
)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if not train or p == 0:
        return x
    return x * 0 if p == 1 else x * torch.empty_like(x).bernoulli_(1 - p).mul_(1 / (1 - p))


def _dropout_in_place(x: Tensor, p: float, train: bool) -> Tensor:
    return x.copy_(_dropout(x, p, train)) if train and p else x


def _self_attention(
    x: Tensor, heads: int, weights: Sequence[Tensor], mask: Tensor | None, mask_type: int | None
) -> Tensor:
    """The mask hides where it is not 0. One of type 1 has a row of keys for each example."""
    packed = functional.linear(x, *weights[:2])
    q, k, v = packed.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()
    visible = None if mask is None else (mask[:, None, None] if mask_type == 1 else mask) == 0
    y = functional.scaled_dot_product_attention(q, k, v, visible)
    return functional.linear(y.transpose(1, 2).flatten(2), *weights[2:])


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """What `nn.TransformerEncoderLayer` calls when it needs no gradients."""
    projections, (has_gelu, norm_first, epsilon), norms, dense = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type, *_ = *rest[15:], None, None
    activation = functional.gelu if has_gelu else functional.relu

    def attend(y: Tensor) -> Tensor:
        return _self_attention(y, heads, projections, mask, mask_type)

    def feed_forward(y: Tensor) -> Tensor:
        return functional.linear(activation(functional.linear(y, *dense[:2])), *dense[2:])

    for block, (gamma, beta) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        norm = partial(functional.layer_norm, normalized_shape=[width], weight=gamma, bias=beta, eps=epsilon)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **get_decompositions([getattr(aten, name) for name in _PYTORCHS.split()]),
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten.dropout.default: _dropout,
    aten.dropout_.default: _dropout_in_place,
    aten.rand_like.default: lambda x, **kind: torch.empty_like(x, **kind).uniform_(),
    aten.randn_like.default: lambda x, **kind: torch.empty_like(x, **kind).normal_(),
}


def decomposition_of(func: Any) -> Callable[..., Any] | None:
    """A composite operator is defined by its parts, through which autograd goes too."""
    if func in DECOMPOSITIONS:
        return DECOMPOSITIONS[func]
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), composite):
        return lambda *args, **kwargs: func._op_dk(composite, *args, **kwargs)
    return None
