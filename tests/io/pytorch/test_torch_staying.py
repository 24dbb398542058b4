"""What minifw lacks stays in PyTorch, a line says why, and the rest is compiled."""

import pytest
import torch
from helpers.beside_eager import assert_close, check_function, check_script, compiled
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

X = torch.linspace(-2, 3, 24).view(4, 6).sin()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        return -dy


@torch.library.custom_op("minifw_tests::tripled", mutates_args=())
def tripled(x: torch.Tensor) -> torch.Tensor:
    return x * 3


tripled.register_fake(torch.empty_like)
tripled.register_autograd(lambda ctx, dy: dy * 5)


def through_a_diagonal(y):
    diagonal = y.diagonal()
    y.mul_(2)
    diagonal.add_(1)
    return y


def behind_autograd(y):
    with torch.no_grad():
        y.clamp_(min=0)
    return y


def sorted_in_place(y):
    y[1:].copy_(y.sort().values[1:])
    return y.cumprod_(1)


@pytest.mark.parametrize(
    ("middle", "line"),
    [
        (lambda y: y.sort(1).values, "aten.sort stays in PyTorch: minifw has no such operator"),
        (lambda y: y.lgamma() + y.exp().lgamma(), "aten.lgamma stays in PyTorch (2 times)"),
        (lambda y: y.double().exp().float(), "minifw does not take torch.float64"),
        (lambda y: y.bfloat16().float(), "minifw does not take torch.bfloat16"),
        (lambda y: y.norm(3, 1), "it has the norms 1 and 2; got 3"),
        (lambda y: y * y[y > 0].sum(), "it reads elements"),
        (lambda y: y * y.min().item(), None),
        (Reversed.apply, "it has a gradient or a control flow of its own"),
        (lambda y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)), "cond stays in PyTorch"),
        (tripled, "minifw_tests.tripled stays in PyTorch"),
        (lambda y: torch.add(y.detach(), 1, out=torch.empty(4, 6)) * y, "aten.add stays in PyTorch"),
        (through_a_diagonal, "it changes a tensor that an operator in PyTorch shares"),
        (behind_autograd, "it changes a tensor without autograd's knowledge"),
        (sorted_in_place, "aten.cumprod_ stays in PyTorch"),
    ],
)
def test_between_two_nets(middle, line, stayed, nets):
    check_function(lambda x: (middle(x * 2 + 1) * 3).sin(), X, fullgraph=True)
    assert len(nets) >= 2 and (line is None or any(line in each for each in stayed()))


def added_at_indices(x):
    return torch.zeros(4, 6).index_add_(0, torch.tensor([0, 1, 1, 3]), x) * 2


def added_to_a_diagonal(x):
    y = torch.zeros(4, 6)
    y.diagonal().add_(x[0, :4])
    return y * 2 + x


def read_through_windows(x):
    y = torch.zeros(4, 6)
    windows = y.unfold(1, 2, 2)
    y.add_(x)
    return windows * 2


def written_to_a_detached_view(x):
    view = (x * 2).detach()
    view[0] = x[1]
    return view * x


def written_past_its_root(x):
    y = torch.ones(4, 6)
    y.detach().add_(x)
    return y * x


def changed_after_it_was_read(x):
    y = x.sort(0).values
    product = y.relu() * y.tanh()
    return product + y.cumsum_(0).cumprod_(0)


@pytest.mark.parametrize(
    "function",
    [
        added_at_indices,
        added_to_a_diagonal,
        read_through_windows,
        written_to_a_detached_view,
        written_past_its_root,
        changed_after_it_was_read,
        lambda x: x[4:].mean() + x,
    ],
)
def test_writes_that_pytorch_makes(function, nets):
    check_function(function, X)
    assert nets


def test_a_part_of_an_input_is_written_where_it_lies():
    row = torch.zeros(1, 6)
    y = compiled(lambda x: x[0].add_(1) * x)(row.expand(3, 6))
    assert row.tolist() == [[1] * 6] and y.tolist() == [[1] * 6] * 3


def test_what_needs_nothing_of_a_net_does_not_cut_it(stayed, nets):
    check_function(lambda x, y: x.exp() * y.sort().values + torch.eye(4, 6), X, X.flip(1))
    assert len(nets) == 1 and len(stayed()) == 1


def test_a_graph_break(stayed, nets):
    def function(x):
        y = x.exp()
        return y.sin() if x.sum() > 0 else y.cos()

    check_function(function, X)
    assert len(nets) == 2 and not stayed()


def test_a_checkpoint_within_is_compiled(stayed, nets):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x.exp(), use_reentrant=False).sin()

    module = Checkpointed(nn.Linear(6, 6), nn.Dropout(), nn.GELU(), nn.Linear(6, 2))
    check_script(lambda model, _: model(X).sum().backward(), module)
    assert not stayed() and sum("Gelu" in [op.type for op in net.op] for net in nets) == 2


@pytest.mark.parametrize("normalised", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_discriminators_step(normalised):
    """The second forward pass moves buffers that the first has read."""
    module = nn.Sequential(normalised(nn.Linear(6, 4)), nn.Tanh())
    check_script(lambda model, _: (model(X).sum() - model(-X).square().sum()).backward(), module)


def test_an_axis_that_is_added_in_place(stayed):
    check_function(lambda x: (x * 2).unsqueeze_(0).transpose_(1, 2).exp_(), X)
    assert not stayed()


def test_inputs_that_share_memory(stayed):
    def function(a, b):
        a.add_(1)
        return a * b

    model = compiled(function)
    assert_close(model(X[1:].clone(), X[:3].clone()), (X[1:] + 1) * X[:3])
    assert not stayed()
    ours, theirs = X.clone(), X.clone()
    assert_close((model(ours[1:], ours[:3]), ours), (function(theirs[1:], theirs[:3]), theirs))
    assert "shares its memory" in stayed()[0]


def test_sizes_that_minifw_refuses(stayed):
    """Its kernels have a limit on windows that are far larger than the image."""

    def function(x):
        return nn.functional.avg_pool1d(x, 2**22 + 1, padding=2**21) * 2**22

    check_function(function, torch.randn(2, 3, 5))
    assert stayed()


def test_an_empty_batch(stayed):
    module = nn.Sequential(nn.Linear(6, 3), nn.ReLU())
    check_script(lambda model, _: [model(x).sum().backward() for x in (X, X[:0], X[:2])], module)


def test_a_transform_within(stayed):
    check_function(lambda x: torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x), X)
    assert "A whole graph stays in PyTorch" in stayed()[0]


def test_forward_mode_around():
    model = compiled(lambda x: x.sin() * 2)
    model(X)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(X, X))).tangent
    assert_close(tangent, X.cos() * 2 * X)


def test_another_device(stayed):
    assert compiled(lambda x: x.sin() * 2)(X.to("meta")).is_meta
    assert "on meta" in stayed()[0]
