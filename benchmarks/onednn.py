"""PyTorch's matrix products on its oneDNN. By default they go to MKL, which takes a generic path on AMD processors."""

import copy

import torch
from torch import nn


def _linear(x, w, b=None):
    """The operator that `torch.compile` uses for a frozen model. It takes ordinary tensors, and has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, w, b, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, b):
        ctx.save_for_backward(x, w)
        return _linear(x, w, b)

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        wants_x, wants_w, wants_b = ctx.needs_input_grad
        dx = _linear(dy, w.T) if wants_x else None
        x, dy = x.flatten(0, -2), dy.flatten(0, -2)
        dw = _linear(dy.T, x.T) if wants_w else None
        return dx, dw, dy.sum(0) if wants_b else None


def linear(x, w, b=None):
    return _Linear.apply(x, w, b) if torch.is_grad_enabled() and w.requires_grad else _linear(x, w, b)


def mm(a, b, bias=None):
    return linear(a, b.T, bias)


def bmm(a, b):
    return torch.stack(list(map(mm, a, b)))


def packed_linear(w, rows):
    """`linear` for a weight that never changes. It is packed once, as minifw packs it."""
    packed = torch.ops.mkldnn._reorder_linear_weight(w.detach(), rows)
    return lambda x, w, b: linear(x, w, b) if torch.is_grad_enabled() and w.requires_grad else _linear(x, packed, b)


class _Layer(nn.Module):
    def __init__(self, layer, product):
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias
        self.product = product

    def forward(self, x):
        return self.product(x, self.weight, self.bias)


def converted(model, packed_for_rows=None):
    """A copy of a model with its fully connected layers on oneDNN."""
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            product = packed_linear(layer.weight, packed_for_rows) if packed_for_rows else linear
            model.set_submodule(name, _Layer(layer, product))
    return model


def matters_to(model):
    """Whether most of a model's weights are in fully connected layers."""
    dense = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, nn.Linear))
    return 2 * dense > sum(w.numel() for w in model.parameters())
