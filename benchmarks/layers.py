"""Single convolutions. An argument is the seed of the random ones."""

import copy
import itertools
import math
import sys
from functools import partial
from typing import NamedTuple

import numpy as np
import runtimes
import torch
from peers import on_openvino
from timing import best_modes, check_close, race, table

from minifw import core, workspace
from minifw.io.mobile_exporter import add_tensor
from minifw.proto.caffe2_pb2 import NetDef
from minifw.system.threads import get_num_threads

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

    def net(self, kind, inputs):
        net = core.Net("layer")
        window = {name: getattr(self, name) for name in ("kernel", "stride", "dilation", "group", "order")}
        getattr(net, kind)(list(inputs), "y", pad=self.kernel // 2 * self.dilation, **window)
        return net

    def predictor(self, **weights):
        """A function from a NumPy array to a NumPy array."""
        init_net = NetDef()
        for name, array in weights.items():
            add_tensor(init_net, name, array)
        predictor = workspace.Predictor(init_net, self.net("Conv", ["x", *weights]), inputs=["x"])
        return lambda x: predictor.run([x])[0]

    def on_minifw(self, kind, fed_again=(), **inputs):
        """The result, and a function that computes it within a workspace, in this layer's order."""
        ws = workspace.Workspace()
        for name, array in inputs.items():
            ws.feed(name, array)
        running = ws.create_net(self.net(kind, inputs))

        def run():
            for name in fed_again:
                ws.feed(name, inputs[name])
            running.run()

        def fetched():
            run()
            return ws.fetch("y")

        return fetched(), run if ws.blobs["y"].value.form.strides is None else fetched


TYPICAL = {
    "3x3": Layer(16, 128, (28, 28), 128, 3),
    "1x1": Layer(16, 256, (14, 14), 1024, 1),
    "grouped": Layer(16, 256, (28, 28), 256, 3, group=32),
    "depthwise": Layer(16, 144, (28, 28), 144, 3, group=144),
}
AWKWARD = [
    Layer(1, 128, (56, 56), 128, 3, stride=2, group=32, order="NCHW"),
    Layer(4, 256, (28, 28), 256, 3, stride=2, group=32, order="NCHW"),
    Layer(1, 240, (28, 28), 240, 5, group=240, order="NCHW"),
    Layer(2, 96, (56, 56), 96, 5, group=96, order="NCHW"),
    Layer(1, 144, (40, 40), 144, 5, stride=2, group=144, order="NCHW"),
]
"""They have so little arithmetic that two changes of layout cost as much."""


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


def on_pytorch(layer, conv, layout, freeze):
    """A function between NumPy arrays in the layer's order. It copies only if `layout` is another."""
    model = copy.deepcopy(conv).to(memory_format=layout)
    if freeze:
        example = torch.zeros(layer.batch, layer.channels, *layer.size).contiguous(memory_format=layout)
        model = runtimes.frozen(model, example)

    def from_nchw(x):
        return model(torch.from_numpy(x).contiguous(memory_format=layout)).contiguous().numpy()

    def from_nhwc(x):
        return model(torch.from_numpy(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).contiguous().numpy()

    return torch.inference_mode()(from_nhwc if layer.order == "NHWC" else from_nchw)


def forward(layer):
    """Everyone goes from a NumPy array to a NumPy array. The ONNX runtimes may have theirs in NCHW."""
    conv = layer.module()
    image = torch.randn(layer.batch, layer.channels, *layer.size)
    x, nchw = layer.laid_out(image), image.numpy()
    in_order = {"minifw": layer.predictor(w=layer.laid_out(conv.weight), b=conv.bias.detach().numpy())}
    layouts = [torch.channels_last]
    if layer.order == "NHWC":
        in_order["OpenVINO: NHWC"] = on_openvino(runtimes.exported(conv, nchw), get_num_threads(), "NHWC")
    else:
        layouts.append(torch.contiguous_format)
    for layout, freeze in itertools.product(layouts, (False, True)):
        in_order[f"PyTorch: {layout}, frozen {freeze}"] = on_pytorch(layer, conv, layout, freeze)
    in_nchw = runtimes.on_peers(conv, nchw)

    expected = conv(image).detach()
    contenders = {}
    for runs, given, result in [(in_order, x, layer.laid_out(expected)), (in_nchw, nchw, expected)]:
        for name, run in runs.items():
            contenders[name] = partial(run, given)
            check_close(f"{layer} on {name}", run(given), result)
    times = best_modes(race(contenders, **QUICK))
    return {name: times[name] for name in ("minifw", "OpenVINO", "onnxruntime", "PyTorch")}


def passes(layer):
    """Each pass beside channels-last PyTorch, on tensors in place. As in training, both pack the filter anew."""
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
            layer.on_minifw("Conv", ["w"], x=arrays["x"], w=arrays["w"]),
            lambda: torch.convolution(x, w, None, *geometry),
        ),
        ("data gradient", layer.on_minifw("ConvBackwardData", ["w"], **arrays), backward(0)),
        ("filter gradient", layer.on_minifw("ConvBackwardFilter", **arrays), backward(1)),
    ]:
        check_close(f"{layer} {name}", result, layer.laid_out(theirs()))
        yield name, race({"minifw": ours, "PyTorch": theirs}, **QUICK)


def quantised(layer):
    """int8 beside our own float32 as it runs by default, on the same numbers.

    As floats the weights are fractions, like a trained net's. Whole numbers would be summed directly.
    """
    rng = np.random.default_rng(0)
    x = rng.integers(-128, 128, (layer.batch, *layer.size, layer.channels), "i1")
    w = rng.integers(-128, 128, (layer.filters, layer.kernel, layer.kernel, layer.channels // layer.group), "i1")
    result, exact = layer.on_minifw("Conv", x=x, w=w)
    expected, real = layer.on_minifw("Conv", x=x.astype("f"), w=w.astype("f") / 256)
    check_close(layer, result / 256, expected)
    return race({"minifw": exact, "float32": real}, **QUICK)


def tables(seed=0):
    torch.set_num_threads(get_num_threads())
    each = {f"{kind} {name}": times for kind, layer in TYPICAL.items() for name, times in passes(layer)}
    yield table("Pass", each)
    dense = [TYPICAL["3x3"], TYPICAL["1x1"], Layer(4, 192, (35, 35), 192, 3, group=2)]
    yield table("int8 layer", {str(layer): quantised(layer) for layer in dense})
    yield table("Layer", {str(layer): forward(layer) for layer in [*random_layers(seed), *AWKWARD]})


if __name__ == "__main__":
    for text in tables(*map(int, sys.argv[1:])):
        print(text, end="\n\n", flush=True)
