"""Single convolutions, fed once. A minifw time is RunNet, and FetchBlob where that undoes a private layout."""

import math
import sys
from functools import partial
from typing import NamedTuple

import numpy as np
import runtimes
import torch
from timing import best_modes, check_close, race, table

from minifw import core, workspace
from minifw.backends.cpu.threads import get_num_threads

QUICK = {"seconds": 0.04, "rounds": 5}


class Layer(NamedTuple):
    batch: int
    channels: int
    size: tuple[int, int]
    filters: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    group: int = 1
    order: str = "NHWC"

    def __str__(self):
        extras = [f"{name} {n}" for name in ("stride", "dilation", "group") if (n := getattr(self, name)) > 1]
        shape = "x".join(map(str, (self.batch, self.channels, *self.size)))
        return ", ".join([f"{shape} to {self.filters}", f"{self.kernel}x{self.kernel}", *extras, self.order])

    def module(self):
        torch.manual_seed(0)
        pad = self.kernel // 2 * self.dilation
        return torch.nn.Conv2d(
            self.channels, self.filters, self.kernel, self.stride, pad, self.dilation, self.group
        ).eval()

    def laid_out(self, tensor):
        """A tensor in PyTorch's axes, as an array in this layer's order."""
        return np.ascontiguousarray(tensor.detach().movedim(1, -1) if self.order == "NHWC" else tensor.detach())

    def on_minifw(self, kind, engine="", **inputs):
        ws, net, pad = workspace.Workspace(), core.Net("layer"), self.kernel // 2 * self.dilation
        for name, array in inputs.items():
            ws.feed(name, array)
        window = {name: getattr(self, name) for name in ("kernel", "stride", "dilation", "group", "order")}
        getattr(net, kind)(list(inputs), "y", pad=pad, engine=engine, **window)
        running = ws.create_net(net)

        def fetched():
            running.run()
            return ws.fetch("y")

        return fetched(), running.run if ws.blobs["y"].value.form.strides is None else fetched


TYPICAL = {
    "3x3": Layer(16, 128, (28, 28), 128, 3),
    "1x1": Layer(16, 256, (14, 14), 1024, 1),
    "grouped": Layer(16, 256, (28, 28), 256, 3, group=32),
    "depthwise": Layer(16, 144, (28, 28), 144, 3, group=144),
}


def random_layers(seed, count=40):
    rng = np.random.default_rng(seed)

    def between(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    layers = []
    while len(layers) < count:
        kind = ("dense", "dense", "grouped", "depthwise")[len(layers) % 4]
        kernel, group, c, m = rng.choice([1, 3, 3, 5, 7]), 1, between(3, 400), between(8, 400)
        if kind == "grouped":
            kernel, group, c, m = rng.choice([1, 3, 3, 5]), between(2, 32), between(2, 32), between(2, 32)
        elif kind == "depthwise":
            kernel, group, c, m = rng.choice([3, 5, 7, 9, 11, 13]), between(12, 400), 1, rng.choice([1, 1, 2, 3])
        size, stride = (side := between(7, 120), side + rng.integers(4)), rng.choice([1, 1, 2])
        dilation = rng.choice([1, 1, 1, 2]) if kernel > 1 else 1
        numbers = map(int, (rng.choice([1, 1, 2, 4, 8]), group * c, group * m, kernel, stride, dilation, group, *size))
        batch, channels, *rest, height, width = numbers
        if 2e6 < batch * height * width * group * c * m * kernel**2 / stride**2 < 2e9:
            layers.append(Layer(batch, channels, (height, width), *rest, str(rng.choice(["NCHW", "NHWC"]))))
    return layers


class Permuted(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def forward(layer):
    conv = layer.module()
    x = layer.laid_out(torch.randn(layer.batch, layer.channels, *layer.size))
    model = Permuted(conv).eval() if layer.order == "NHWC" else conv
    result, ours = layer.on_minifw("Conv", x=x, w=layer.laid_out(conv.weight), b=conv.bias.detach().numpy())
    model.to(memory_format=torch.channels_last if layer.order == "NHWC" else torch.contiguous_format)
    contenders = {
        "minifw": ours,
        **{name: partial(run, x) for name, run in runtimes.on_peers(model, x).items()},
        "PyTorch": torch.inference_mode()(lambda: model(torch.from_numpy(x)).contiguous().numpy()),
    }
    for name, run in list(contenders.items())[1:]:
        check_close(f"{layer} on {name}", result, run())
    return best_modes(race(contenders, pause=0.06, **QUICK))


def passes(layer):
    """Each pass beside channels-last PyTorch."""
    conv = layer.module().to(memory_format=torch.channels_last).requires_grad_(False)
    x = torch.randn(layer.batch, layer.channels, *layer.size).contiguous(memory_format=torch.channels_last)
    w, dy = conv.weight, torch.randn_like(conv(x))
    geometry = conv.stride, conv.padding, conv.dilation, False, (0, 0), conv.groups
    arrays = {"x": layer.laid_out(x), "w": layer.laid_out(w), "dy": layer.laid_out(dy)}

    def backward(i):
        return lambda: torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, [i == 0, i == 1, False])[i]

    for name, (result, ours), theirs in [
        (
            "forward",
            layer.on_minifw("Conv", x=arrays["x"], w=arrays["w"]),
            lambda: torch.convolution(x, w, None, *geometry),
        ),
        ("data gradient", layer.on_minifw("ConvBackwardData", **arrays), backward(0)),
        ("filter gradient", layer.on_minifw("ConvBackwardFilter", **arrays), backward(1)),
    ]:
        check_close(f"{layer} {name}", result, layer.laid_out(theirs()))
        yield name, race({"minifw": ours, "PyTorch": theirs}, **QUICK)


def quantised(layer):
    """int8 beside our own float32 direct kernel, on the same small integers."""
    rng = np.random.default_rng(0)
    x = rng.integers(-128, 128, (layer.batch, *layer.size, layer.channels), "i1")
    w = rng.integers(-128, 128, (layer.filters, layer.kernel, layer.kernel, layer.channels // layer.group), "i1")
    result, exact = layer.on_minifw("Conv", x=x, w=w)
    expected, real = layer.on_minifw("Conv", "DIRECT", x=x.astype("f"), w=w.astype("f"))
    check_close(layer, result, expected)
    return race({"minifw": exact, "float32 DIRECT": real}, **QUICK)


def tables(seed=0):
    torch.set_num_threads(get_num_threads())
    each = {f"{kind} {name}": times for kind, layer in TYPICAL.items() for name, times in passes(layer)}
    yield table("Pass", each)
    dense = [TYPICAL["3x3"], TYPICAL["1x1"], Layer(4, 192, (35, 35), 192, 3, group=2)]
    yield table("int8 layer", {str(layer): quantised(layer) for layer in dense})
    yield table("Random layer", {str(layer): forward(layer) for layer in random_layers(seed)})


if __name__ == "__main__":
    for text in tables(*map(int, sys.argv[1:])):
        print(text, end="\n\n", flush=True)
