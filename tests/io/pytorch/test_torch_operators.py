"""Each operator gives the results, layouts, gradients and random numbers of eager mode."""

import pytest
import torch
from helpers.beside_eager import assert_close, check_function, compiled, outcome
from helpers.torch_cases import WITH_SIZES, WITHOUT_SIZES

CASES = WITHOUT_SIZES | WITH_SIZES


@pytest.mark.parametrize("name", CASES)
def test_at_fixed_sizes(name, stayed, nets):
    check_function(*CASES[name], fullgraph=True)
    assert not stayed() and len(nets) == 1


@pytest.mark.parametrize("name", WITH_SIZES)
def test_at_free_sizes(name, stayed, nets):
    with torch._dynamo.config.patch(specialize_int=True, specialize_float=True):  # for the cases' own settings
        check_function(*CASES[name], dynamic=True)
    assert not stayed() and nets


def test_free_sizes_serve_other_sizes(stayed):
    def function(x):
        n, c, h, w = x.shape
        windows = torch.nn.functional.pad(x, (0, -w % 4)).view(n, c, h, -1, 4).roll(h // 2, 2)
        return torch.nn.functional.adaptive_avg_pool2d(windows.flatten(3), (3, 2)) * (c * w) ** -0.5

    model = compiled(function, dynamic=True)
    for shape in [(2, 3, 5, 6), (4, 2, 9, 7), (3, 5, 4, 13)]:
        x = torch.randn(shape)
        assert_close(outcome(model, [x]), outcome(function, [x]))
    assert not stayed()


@pytest.mark.parametrize("index", [-1, 6])
@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    "read", [torch.nn.functional.embedding, lambda i, x: x.gather(0, i[None]), lambda i, x: x.index_select(0, i)]
)
def test_a_bad_index_gets_pytorchs_error(read, index, needs_gradient, stayed):
    x = torch.randn(6, 2, requires_grad=needs_gradient)
    model = compiled(lambda i, x: read(i, x) * 2)
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        model(torch.tensor([0, index]), x)
    assert_close(model(torch.tensor([0, 5]), x), read(torch.tensor([0, 5]), x) * 2)
    assert not stayed()
