"""Operators in terms of others, for those that have no rule. The parts give the same gradients and random numbers."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

aten = torch.ops.aten
Tensor = torch.Tensor

_PYTORCHS = (
    "addcdiv addcmul addmv baddbmm binary_cross_entropy_with_logits celu dot hardshrink huber_loss im2col lerp "
    "mse_loss mv nll_loss_forward nll_loss2d_forward smooth_l1_loss _weight_norm_interface"
)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if not train or p == 0:
        return x
    return x * 0 if p == 1 else x * torch.empty_like(x).bernoulli_(1 - p).mul_(1 / (1 - p))


def _dropout_in_place(x: Tensor, p: float, train: bool) -> Tensor:
    return x.copy_(_dropout(x, p, train)) if train and p else x


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **get_decompositions([getattr(aten, name) for name in _PYTORCHS.split()]),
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
