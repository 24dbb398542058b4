"""Nets from `from_torch` predict, export and train as the module does."""

import copy
from contextlib import suppress

import numpy as np
import pytest
import torch
from helpers.beside_eager import assert_close, tensors_in
from helpers.extras import needs_onnx
from helpers.torch_cases import WITH_SIZES
from torch import nn
from torch.nn import functional

import minifw
from minifw import optimizer, workspace
from minifw.io.fine_tuning import trainable
from minifw.io.pytorch import ConversionError
from minifw.ops.errors import OperatorError

RANDOM = ("rand_like", "randn_like", "attention with dropout", "dropout", "noise")


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *x):
        return self.function(*x)


def convnet():
    layers = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.25, True), nn.Linear(8, 5))


def check(nets, module, *inputs):
    results = workspace.Predictor(*nets).run([x.numpy() for x in inputs])
    assert_close([*map(torch.from_numpy, results)], tensors_in(module(*inputs)))


@pytest.mark.parametrize("name", [name for name in WITH_SIZES if name not in RANDOM])
def test_operators(name):
    function, *inputs = WITH_SIZES[name]
    check(minifw.from_torch(Calling(function), inputs), function, *inputs)


def test_the_net_is_what_a_person_would_write():
    _, net = minifw.from_torch(convnet().eval(), torch.randn(1, 3, 8, 8))
    kinds = "Alias Conv SpatialBN Swish MaxPool AveragePool Reshape Dropout FC Copy"
    assert [op.type for op in net.op] == kinds.split()
    assert net.op[2].input[1:] == ["1.weight", "1.bias", "1.running_mean", "1.running_var"]
    assert (net.external_input[0], *net.external_output) == ("input", "output")


@pytest.mark.parametrize("example", [1, 3])
def test_the_batch_is_free_and_the_rest_is_fixed(example):
    module = convnet().eval()
    nets = minifw.from_torch(module, torch.randn(example, 3, 8, 8))
    for batch in (1, 2, 7):
        check(nets, module, torch.randn(batch, 3, 8, 8))
    with pytest.raises(RuntimeError, match=r"\(2, 3, 9, 8\)"):
        check(nets, module, torch.randn(2, 3, 9, 8))


def test_sizes_that_are_asked_to_be_free():
    def function(x):
        n, length, _ = x.shape
        padded = functional.pad(x, (0, 0, 0, -length % 4))
        return padded.reshape(n * ((length + 3) // 4), 4, -1).sum(1), torch.arange(length) + n

    nets = minifw.from_torch(Calling(function), torch.randn(2, 6, 3), {"x_0": ("batch", None, 3)})
    for shape in [(1, 1, 3), (3, 8, 3), (2, 13, 3)]:
        check(nets, function, torch.randn(shape))


@pytest.mark.parametrize(
    ("is_special", "example", "taken", "refused"),
    [
        (lambda n: n == 1, 2, 5, 1),
        (lambda n: n == 1, 1, 1, 2),
        (lambda n: n > 4, 2, 4, 5),
        (lambda n: n > 4, 6, 5, 4),
        (lambda n: n % 2, 2, 2, 3),
        (lambda n: n == 3, 3, 3, 2),
    ],
)
def test_batches_that_the_module_treats_differently_are_refused(is_special, example, taken, refused):
    module = Calling(lambda x: -x if is_special(x.shape[0]) else x * 2)
    nets = minifw.from_torch(module, torch.randn(example, 3))
    check(nets, module, torch.randn(taken, 3))
    with pytest.raises(RuntimeError, match=rf"the model takes 'x_0' .* got \({refused}, 3\)"):
        check(nets, module, torch.randn(refused, 3))


def test_a_size_that_cannot_be_free():
    module = Calling(lambda x: -x if x.shape[0] % 2 else x)
    with pytest.raises(ConversionError, match=r"holds only for sizes with .*rows"):
        minifw.from_torch(module, torch.randn(2, 3), {"x_0": ("rows", 3)})


def test_inputs_that_share_the_batch_must_have_the_same():
    module = Calling(lambda a, b: a.sum() + b.sum() / b.shape[0])
    nets = minifw.from_torch(module, tuple(torch.randn(2, 4, 3)))
    check(nets, module, *torch.randn(2, 5, 3))
    with pytest.raises(RuntimeError, match="x_1"):
        check(nets, module, torch.randn(5, 3), torch.randn(2, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.squeeze(0).sum(-1),
        lambda x: x.squeeze().softmax(0),
        lambda x: x.split(3)[-1] * 2,
        lambda x: x.chunk(2)[1] * 2,
        lambda x: sum(x.unbind()),
        lambda x: x * len(x[:3]),
        lambda x: torch.ones(x[-3:].shape[0]),
        lambda x: x.sum(0) * x[2:].shape[0],
        lambda x: x * functional.max_pool1d(x.T[None], 2, 3, ceil_mode=True).shape[2],
    ],
)
def test_a_net_is_right_at_every_batch_that_it_takes(function):
    nets = minifw.from_torch(Calling(function), torch.randn(4, 3))
    check(nets, function, torch.randn(4, 3))
    for batch in range(1, 9):
        with suppress(OperatorError):
            check(nets, function, torch.randn(batch, 3))


def test_an_export_refuses_the_sizes_that_the_net_does():
    def function(x):
        return x.squeeze(0).sum(-1) if x.shape[0] <= 6 else x

    onnxruntime = pytest.importorskip("onnxruntime")
    from minifw.io.onnx import to_onnx

    nets = minifw.from_torch(Calling(function), torch.randn(4, 3))
    [name] = minifw.load(*nets).inputs
    model = to_onnx(*nets, {name: ("batch", 3)}).SerializeToString()
    for session in (onnxruntime.InferenceSession(model), minifw.InferenceSession(model)):
        for batch in (2, 6):
            x = torch.randn(batch, 3)
            np.testing.assert_allclose(session.run(None, {name: x.numpy()})[0], function(x), atol=1e-6)
        for batch in (1, 7):
            with pytest.raises(Exception, match="Reshape"):
                session.run(None, {name: np.ones((batch, 3), "f")})


def test_inputs_and_outputs_have_names():
    class Named(nn.Module):
        def forward(self, images, masks, scale=1.0):
            return {"sum": images * scale + masks[0], "parts": [masks[1] * 2, None]}

    x, a, b = torch.randn(3, 2, 4)
    predictor = workspace.Predictor(*minifw.from_torch(Named(), {"masks": [a, b], "images": x, "scale": 3.0}))
    assert predictor.inputs == ("images", "masks_0", "masks_1") and predictor.outputs == ("sum", "parts_0")
    assert predictor.input_info[0].shape == ("batch", 4)
    np.testing.assert_allclose(predictor.run([x.numpy(), a.numpy(), b.numpy()])[0], 3 * x + a, rtol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True, dropout=0.5),
        lambda: nn.GRU(4, 6, bias=False, batch_first=True),
        lambda: nn.RNN(4, 6, 2, batch_first=True),
        lambda: nn.RNN(4, 6, nonlinearity="relu", bidirectional=True),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 2, 3)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)),
    ],
)
def test_layers(make):
    module = make().eval()
    nets = minifw.from_torch(module, torch.randn(2, 5, 4))
    for batch in (2, 3):
        check(nets, module, torch.randn(batch, 5, 4))


def test_the_module_is_left_as_it_was():
    class Remembering(nn.BatchNorm1d):
        def forward(self, x):
            self.last = x
            return super().forward(x)

    module = Remembering(3)
    before = copy.deepcopy(module.state_dict())
    minifw.from_torch(module, torch.randn(4, 3))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert not hasattr(module, "last")


def test_in_training_mode_the_net_moves_the_buffers(ws):
    class Averaging(nn.BatchNorm1d):
        def forward(self, x):
            self.total = self.total + x.sum(0)
            return super().forward(x)

    module = Averaging(3)
    module.register_buffer("total", torch.zeros(3))
    x = torch.randn(4, 3)
    init_net, net = minifw.from_torch(module, x)
    ws.run(init_net)
    ws.feed("x", x.numpy())
    for _ in range(2):
        ws.run(net)
        assert_close(torch.from_numpy(ws.fetch("output")), module(x))
    assert_close(minifw.to_state_dict(module), module.state_dict())


def swap_by_name(module, x):
    old = module.a
    module.a, module.b = module.b + x, module.a
    return old * 1


def swap_by_copies(module, x):
    old = module.a.clone()
    module.a.copy_(module.b)
    module.b.copy_(old)
    return old + x


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.plain = torch.zeros(3)
        for name in "ab":
            self.register_buffer(name, torch.randn(3))

    def forward(self, a):
        return {"b": self.step(self, a)}


@pytest.mark.parametrize("step", [swap_by_name, swap_by_copies])
def test_buffers_that_change_places_and_share_their_names(step, ws):
    module = Stateful(step)
    x = torch.randn(3)
    init_net, net = minifw.from_torch(module, x, {"a_input": (3,)})
    ws.run(init_net)
    ws.feed("a_input", x.numpy())
    for _ in range(3):
        ws.run(net)
        assert_close(torch.from_numpy(ws.fetch("b_output")), module(x)["b"])
    assert_close(minifw.to_state_dict(module), module.state_dict())


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda module, x: module.plain.add_(x) * 2, "neither a parameter nor a buffer"),
        (lambda module, x: setattr(module.a, "data", x * 2) or x, "assigns to a tensor's `data`"),
    ],
)
def test_changes_that_a_net_would_lose_are_refused(step, message):
    with pytest.raises(ConversionError, match=message):
        minifw.from_torch(Stateful(step), torch.randn(3))


@pytest.mark.parametrize("is_training", [False, True])
def test_a_batch_norm_that_is_used_twice_trains(is_training, ws):
    norm = nn.BatchNorm1d(3)
    module = nn.Sequential(norm, nn.Softplus(), norm)
    x = torch.randn(5, 3)
    model = trainable(*minifw.from_torch(module.train(is_training), x))
    ws.run(model.param_init_net)
    ws.feed("input", x.numpy())
    ws.run(model.net)
    assert_close(torch.from_numpy(ws.fetch("output")), module.train()(x))
    assert_close(torch.from_numpy(ws.fetch("0.running_var")), norm.running_var)


def test_random_numbers_have_pytorchs_distributions():
    def function(x):
        drawn = torch.empty_like(x).bernoulli_(0.2), torch.rand(x.shape), torch.randn(x.shape), torch.randn_like(x) * 3
        return functional.dropout(x, 0.3), x.new_empty(x.shape).uniform_(2, 6), *drawn

    x = torch.ones(200, 500)
    results = workspace.Predictor(*minifw.from_torch(Calling(function), x)).run(x.numpy())
    moments = [(y.mean(), y.std()) for y in function(x)]
    np.testing.assert_allclose([(y.mean(), y.std()) for y in results], moments, atol=0.07)


def test_training_in_minifw_and_writing_the_weights_back(ws):
    tied = nn.Linear(5, 5)
    module = nn.Sequential(*convnet(), tied, nn.Tanh(), tied)
    module[6].p = 0
    module[0].requires_grad_(False)
    twin = copy.deepcopy(module)
    x, labels = torch.randn(6, 3, 8, 8), torch.randint(5, [6])
    model = trainable(*minifw.from_torch(module.eval(), x))
    model.AddGradientOperators([model.SoftmaxWithLoss([model.scores, "label"], ["probabilities", "loss"])[1]])
    optimizer.build_sgd(model, 0.3)
    ws.run(model.param_init_net)
    ws.feed("input", x.numpy())
    ws.feed("label", labels.numpy())
    sgd = torch.optim.SGD(twin.parameters(), 0.3)
    for _ in range(3):
        ws.run(model.net)
        sgd.zero_grad()
        functional.cross_entropy(twin(x), labels).backward()
        sgd.step()
    module.load_state_dict(minifw.to_state_dict(module))
    twin[1].num_batches_tracked.zero_()  # which minifw's batch norm does not count
    assert_close(module.state_dict(), twin.state_dict())


def test_a_workspace_without_the_weights_is_refused(ws):
    with pytest.raises(ValueError, match=r"none of the module's weights, which are '0\.weight'"):
        minifw.to_state_dict(convnet())


@needs_onnx
def test_export_to_onnx():
    import onnxruntime

    from minifw.io.onnx import to_onnx

    module = convnet().eval()
    x = torch.randn(5, 3, 8, 8)
    model = to_onnx(*minifw.from_torch(module, x[:2]), {"input": ("batch", 3, 8, 8)})
    [y] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"input": x.numpy()})
    assert_close(torch.from_numpy(y), module(x))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, dy):
        return dy


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sort().values.lgamma(), r"(?s)aten.sort at .*: minifw has no such operator.*aten.lgamma at"),
        (lambda x: x if x.sum() > 0 else -x, "depends on the elements"),
        (lambda x: x[x > 0], "depends on the elements"),
        (lambda x: x * x.sum().item(), "depends on the elements"),
        (Rounded.apply, r"torch.autograd.Function.*torch.no_grad"),
        (lambda x: 3, "it returns no tensor"),
    ],
)
def test_what_cannot_be_imported(function, message):
    with pytest.raises(ConversionError, match=message):
        minifw.from_torch(Calling(function), torch.randn(2, 3))


def test_a_custom_gradient_is_left_out_for_predicting():
    x = torch.randn(2, 3)
    with torch.no_grad():
        check(minifw.from_torch(Calling(Rounded.apply), x), torch.round, x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2, 3).double(),), "'input' must be a dense tensor of float32"),
        ((np.ones((2, 3), "f"),), "example_inputs must be a tensor"),
        ((torch.ones(2, 3), {"x": (2, 3)}), "inputs are 'input'; input_shapes has 'x'"),
        ((torch.ones(2, 3), {"input": (None, 4)}), r"whose example has the shape \(2, 3\)"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        minifw.from_torch(nn.Linear(3, 2), *arguments)
