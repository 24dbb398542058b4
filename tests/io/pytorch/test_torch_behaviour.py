"""A compiled module behaves as the module does."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers.beside_eager import assert_close, check_function, check_script, compiled
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from minifw.runtime.halves import HalvedNet

FIXED = {"options": {"fixed_weights": True}}


def convnet(dropout=0.0):
    """Without kinks, at which a last bit could change a gradient."""
    features = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.SiLU(inplace=True)]
    features += [nn.Conv2d(16, 16, 3, padding=1), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*features, nn.Dropout(dropout), nn.Linear(16, 5), nn.Sigmoid())


def images(batch=4, side=8):
    return torch.randn(batch, 3, side, side)


def steps(model, sizes, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.5, momentum=0.9, weight_decay=0.1, fused=True)
    losses = []
    for size in sizes:
        optimizer.zero_grad()
        x = images(*size)
        losses.append(functional.cross_entropy(model(x), torch.randint(5, [len(x)])))
        losses[-1].backward()
        optimizer.step()
    return losses


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.first, self.second = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        y = self.body(x).tanh()
        return self.first(y), self.second(y).relu().log()


@pytest.fixture
def whole(stayed, nets):
    """The test's graphs ran on minifw, and nothing of them stayed."""
    yield
    assert nets and not stayed()


@pytest.mark.usefixtures("whole")
class TestAsEager:
    def test_training_and_evaluating_in_turns(self):
        def script(model, module):
            results = []
            for _ in range(2):
                results += steps(model.train(), [(4, 8)] * 2)
                with torch.no_grad():
                    results += [model.eval()(images()), model.train()(images())]
            with torch.inference_mode():
                results.append(model.eval()(images()))
            return [*results, *steps(model, [(4, 8)])]

        check_script(script, convnet(dropout=0.4))

    def test_a_last_batch_and_other_sizes(self):
        check_script(lambda model, _: steps(model, [(4, 8), (3, 8), (4, 8), (1, 8), (2, 11), (5, 6)]), convnet(0.4))

    def test_batch_norm_of_other_kinds(self):
        shared = nn.BatchNorm1d(3, momentum=0.3, affine=False)
        module = nn.Sequential(shared, nn.Tanh(), shared, nn.BatchNorm1d(3, track_running_stats=False), nn.Linear(5, 2))
        check_script(lambda model, _: [model(torch.randn(4, 3, 5)).square().sum().backward() for _ in "ab"], module)

    def test_frozen_parameters(self):
        def script(model, module):
            module[0].requires_grad_(False)
            module[3].bias.requires_grad_(False)
            first = steps(model, [(4, 8)])
            return first, steps(model.requires_grad_(), [(4, 8)])

        check_script(script, convnet())

    def test_shared_parameters(self):
        layer = nn.Linear(6, 6)
        module = nn.Sequential(nn.Embedding(9, 6), layer, nn.Tanh(), layer, nn.Linear(6, 9, bias=False))
        module[-1].weight = module[0].weight
        check_script(lambda model, _: model(torch.randint(9, [3, 4])).square().sum().backward(), module)

    def test_equal_gradients_share_no_memory(self):
        a, b = (torch.randn(200, 200, requires_grad=True) for _ in "ab")
        seed = torch.randn(200, 200)
        compiled(lambda a, b: a + b)(a, b).backward(seed)
        a.grad.zero_()
        assert torch.equal(b.grad, seed) and seed.any()

    def test_gradients_of_inputs(self):
        def script(model, module):
            x = images().requires_grad_()
            return torch.autograd.grad(model(x).sum(), x), torch.autograd.grad(model.requires_grad_(False)(x)[0, 0], x)

        check_script(script, convnet())

    def test_two_forward_passes_before_one_backward(self):
        check_script(lambda model, _: (model(images()) * model(images())).sum().backward(), convnet(0.4))

    def test_an_input_that_changes_before_the_backward_pass(self):
        def script(function):
            x = torch.linspace(-1, 1, 6, requires_grad=True)
            y = x * 2
            y += function(y)
            y.sum().backward()
            return x.grad

        assert_close(script(compiled(torch.tanh)), script(torch.tanh))

    def test_backward_passes_in_another_order(self):
        def script(model, _):
            first, second, third = (model(images(batch)).sum() for batch in (4, 4, 3))
            for loss in (first, third, second):
                loss.backward()

        check_script(script, convnet())

    @pytest.mark.parametrize("width", [8, 256])  # at which activations lie in the memory of the gradients
    def test_retain_graph(self, width):
        def script(model, module):
            y = model(torch.randn(128, width))
            kept = torch.autograd.grad(y.sum(), module.parameters(), retain_graph=True)
            model(torch.randn(128, width))
            y.square().sum().backward(retain_graph=True)
            y[0, 0].backward()
            with pytest.raises(RuntimeError, match="second time"):
                y.sum().backward()
            return kept

        check_script(script, nn.Sequential(*(x for _ in range(3) for x in (nn.Linear(width, width), nn.Tanh()))))

    def test_accumulation(self):
        def script(model, module):
            for turn in range(4):
                model(images()).sum().backward()
                if turn == 1:
                    module.zero_grad(set_to_none=False)

        check_script(script, convnet())

    def test_outputs_that_are_kept(self):
        def script(model, module):
            kept = []
            for needs_gradient in (True, True, False, False, True):
                module.zero_grad()
                with torch.set_grad_enabled(needs_gradient):
                    kept.append(model(torch.randn(150, 150)))
                if needs_gradient:
                    kept[-1].mean().backward()
                    kept.append(module.weight.grad)
            return kept

        check_script(script, nn.Linear(150, 150))

    def test_an_output_that_is_changed_in_place(self):
        def script(model, _):
            y = model(torch.randn(4, 6))
            y[:, 0] = 0
            y.mul_(3).square().sum().backward()

        check_script(script, nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)))

    def test_an_output_that_the_gradient_needs_may_be_changed_too(self):
        x = torch.randn(4, 6, requires_grad=True)
        compiled(torch.sigmoid)(x).mul_(3).sum().backward()
        assert_close(x.grad, 3 * x.sigmoid() * (1 - x.sigmoid()))

    def test_gradients_of_features_among_the_outputs(self):
        class WithFeatures(nn.Sequential):
            def forward(self, x):
                maps = self[2](self[1](self[0](x)))
                features = self[5](self[3](maps)).flatten(1)
                return maps, features, self[8](features)

        def script(model, _):
            maps, features, scores = model(images())
            maps.retain_grad()
            [of_features] = torch.autograd.grad(scores[:, 0].sum(), features, retain_graph=True)
            (scores.square().sum() + maps.mean()).backward()
            return maps.grad, of_features

        check_script(script, WithFeatures(*convnet()))

    def test_views_among_the_outputs(self):
        def script(function):
            x = torch.ones(2, 3)
            part, whole, turned, of_input, same = function(x)
            part.add_(1)
            of_input.add_(5)
            return x, whole, turned, same

        def function(x):
            y = x * 2
            return y[0], y, y.t(), x[1], x * 2

        assert_close(script(compiled(function)), script(function))

    def test_inputs_that_are_changed(self):
        def function(x, w, counter):
            product = x * 2 * w
            x[1:].mul_(2).relu_()
            counter += 1
            return product + x

        check_function(function, torch.randn(3, 4), torch.randn(4), torch.tensor(2))

    @pytest.mark.parametrize("stays_finite", [False, True])
    def test_an_output_that_the_loss_leaves_out(self, stays_finite):
        def script(model, module):
            module.second.bias.data += 9 * stays_finite
            first, second = model(torch.randn(8, 4))
            assert second.isfinite().all() == stays_finite
            first.sum().backward()
            assert module.second.weight.grad is None

        check_script(script, Heads())

    def test_gradients_that_are_switched_off(self):
        def function(x, w):
            with torch.no_grad():
                scale = (x * w).exp()
            return x * scale + (x * w).detach() * w + w.data * x, scale

        check_function(function, torch.randn(3, 4), torch.randn(4))

    @pytest.mark.parametrize(
        "strided",
        [
            lambda x: x.contiguous(memory_format=torch.channels_last),
            lambda x: x.mT,
            lambda x: x[1:],
            lambda x: x[:, :, ::2, 1:],
            lambda x: x[:, :1].expand(-1, 3, -1, -1),
        ],
    )
    def test_strided_inputs(self, strided):
        def script(model, _):
            x = images().requires_grad_()
            y = model(strided(x))
            y.mT.square().sum().backward()
            return y, y.stride(), x.grad

        check_script(script, convnet()[:4])

    def test_a_channels_last_model(self):
        def script(model, module):
            return steps(model, [(4, 8)] * 2), [w.grad.stride() for w in module.parameters()]

        check_script(script, convnet().to(memory_format=torch.channels_last))

    @pytest.mark.parametrize("needs_gradient", [False, True])
    def test_weights_that_are_changed(self, needs_gradient):
        def script(model, module):
            w = module[3].weight
            array = w.detach().numpy()
            other = convnet().state_dict()
            changes = [
                lambda: None,
                lambda: w.data.mul_(2),
                lambda: array.__setitem__((0, 0, 0, 0), 50),
                lambda: module[1].running_var.numpy().fill(3),
                lambda: module.load_state_dict(other),
                lambda: setattr(w, "data", torch.randn_like(w)),
                lambda: setattr(module[3], "weight", nn.Parameter(torch.randn_like(w))),
            ]
            x = images()
            with torch.set_grad_enabled(needs_gradient):
                return [(change(), model(x))[1] for change in changes]

        check_script(script, convnet().eval())

    def test_fixed_weights_follow_the_changes_that_pytorch_notices(self):
        def script(model, module):
            x = images()
            with torch.no_grad():
                results = [model.eval()(x), model(x)]
                module.load_state_dict(convnet().state_dict())
                results.append(model(x))
            module[0].requires_grad_(False)
            results += steps(model.train(), [(4, 8)] * 2)
            with torch.no_grad():
                return *results, model.eval()(x)

        check_script(script, convnet(), **FIXED)

    def test_modules_of_one_class_keep_their_own_fixed_weights(self):
        modules = [Heads(), Heads()]
        x = torch.randn(8, 4)
        with torch.no_grad():
            for module in modules * 2:
                assert_close(compiled(module, **FIXED)(x), module(x))
        gone = weakref.ref(modules.pop().body.weight.untyped_storage())
        del module
        gc.collect()
        assert gone() is None

    def test_weights_that_dynamo_keeps_in_its_graph(self):
        def script(model, module):
            with torch.no_grad(), torch._inductor.config.patch(freezing=True):
                before = model(x := images())
                module[0].weight.data.mul_(2)
                return before, model(x)

        check_script(script, convnet().eval())

    def test_a_float_that_changes(self):
        def function(x, temperature, slope):
            return functional.leaky_relu(x / temperature, slope)

        model = compiled(function)
        x = torch.randn(4, 6)
        for settings in [(0.5, 0.1), (0.7, 0.2), (0.9, 0.3), (1.1, 0.3)]:
            assert_close(model(x, *settings), function(x, *settings))

    def test_a_step_that_is_compiled_whole(self):
        def script(step):
            torch.manual_seed(1)
            module = convnet()
            return step(module, images()), [w.grad for w in module.parameters()]

        def step(module, x):
            loss = module(x).square().mean()
            loss.backward()
            return loss.item()

        assert_close(script(compiled(step)), script(step))

    def test_checkpointing_around_it(self):
        """Without batch norm, whose statistics eager mode would move twice."""
        module = convnet(0.4)
        del module[1]
        check_script(lambda model, _: checkpoint(model, images(), use_reentrant=False).sum().backward(), module)

    def test_saved_tensors_that_are_moved(self):
        def script(model, _):
            with torch.autograd.graph.saved_tensors_hooks(pickle.dumps, pickle.loads):
                y = model(images())
            y.sum().backward()

        check_script(script, convnet().eval())

    def test_threads_that_call_at_once(self):
        torch.set_num_threads(2)
        module = convnet().eval()
        model = compiled(module)
        batches = [images(side=32).requires_grad_() for _ in range(12)]

        def gradient(function, x):
            return torch.autograd.grad(function(x).sum(), x)[0]

        gradient(model, batches[0])
        with ThreadPoolExecutor(4) as pool:
            assert_close([*pool.map(gradient, [model] * 12, batches)], [gradient(module, x) for x in batches])

    def test_autocast(self, nets):
        module = convnet()
        x = images()
        results = []
        for model in (compiled(copy.deepcopy(module)), module):
            with torch.autocast("cpu"):
                y = model(x)
            y.float().square().sum().backward()
            results.append([y, *(w.grad for w in model.parameters())])
        torch.testing.assert_close(*results, rtol=0.05, atol=0.01)
        assert {op.engine for op in nets[0].op if op.type in ("Conv", "FC")} == {"BFLOAT16"}


def test_a_size_is_planned_once(monkeypatch):
    """Even with a small weight that is reshaped, whose gradient reads a shape."""
    made = []
    monkeypatch.setattr(HalvedNet, "_make_plan", lambda *args, make=HalvedNet._make_plan: made.append(0) or make(*args))

    class Scaled(nn.Linear):
        def forward(self, x):
            return x.mean((2, 3)) @ self.weight.T * self.bias.reshape(1, -1)

    steps(compiled(Scaled(3, 5), dynamic=True), [(4, 8), (2, 8)] * 3)
    assert len(made) == 2


def test_a_second_derivative_is_refused():
    x = images().requires_grad_()
    y = compiled(convnet())(x)
    with pytest.raises(RuntimeError, match="minifw has no second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_a_weight_that_changes_before_the_backward_pass_is_refused():
    module = convnet()
    y = compiled(module)(images())
    with torch.no_grad():
        module[3].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="has the option 'fixed_weights'; got 'frozen'"):
        compiled(convnet(), options={"frozen": True})(images())
