"""Comparing what is compiled for minifw with PyTorch's eager mode."""

import copy
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

compiled = partial(torch.compile, backend="minifw")
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4, equal_nan=True)


def tensors_in(values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def outcome(function, inputs):
    """All that a call and its backward pass leave: results, their layouts, gradients, inputs and the generator."""
    leaves = tree_map_only(torch.Tensor, lambda x: x.clone().requires_grad_(x.is_floating_point()), inputs)
    given = tree_map_only(torch.Tensor, torch.clone, leaves)
    torch.manual_seed(1)
    results = tensors_in(function(*given))
    next_number = torch.rand(())
    if learning := [y for y in results if y.requires_grad]:
        torch.autograd.backward(learning, [torch.randn(y.shape).to(y.dtype) for y in learning])
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in tensors_in(leaves)]
    return {
        "results": results,
        "need gradients": [y.requires_grad for y in results],
        "are contiguous": [y.is_contiguous() for y in results],
        "gradients": gradients,
        "inputs": tensors_in(given),
        "next random number": next_number,
    }


def check_function(function, *inputs, **options):
    assert_close(outcome(compiled(function, **options), inputs), outcome(function, inputs))


def check_script(script, module, **options):
    """`script(model, module)` does the same with a compiled model as with the module itself, and leaves it the same."""
    outcomes = []
    for wrap in (partial(compiled, **options), lambda own: own):
        own = copy.deepcopy(module)
        torch.manual_seed(1)
        result = script(wrap(own), own)
        gradients = {name: w.grad for name, w in own.named_parameters()}
        outcomes.append({"result": result, "state": own.state_dict(), "gradients": gradients})
    assert_close(*outcomes)
