"""A PyTorch model as the minifw net that one would write by hand, with the same weights."""

import operator

import torch.fx
from torch import nn

from minifw import core


def _layer(net, layer, name, x, y, is_test):
    own = [f"{name}.{key}" for key, _ in layer.named_parameters()]
    match layer:
        case nn.Conv2d() | nn.ConvTranspose2d():
            window = {"kernels": layer.kernel_size, "strides": layer.stride, "pads": layer.padding * 2}
            return (net.ConvTranspose if layer.transposed else net.Conv)([x, *own], y, group=layer.groups, **window)
        case nn.BatchNorm2d():
            running = [f"{name}.running_mean", f"{name}.running_var"]
            outputs = [y] if is_test else [y, *running, f"{y}_mean", f"{y}_inv_std"]
            return net.SpatialBN([x, *own, *running], outputs, is_test=is_test, epsilon=layer.eps)
        case nn.GroupNorm():
            return net.GroupNorm([x, *own], [y, f"{y}_mean", f"{y}_inv_std"], group=layer.num_groups, epsilon=layer.eps)
        case nn.Linear():
            return net.FC([x, *own], y)
        case nn.ReLU():
            return net.Relu(x, y)
        case nn.ReLU6():
            return net.Clip(x, y, min=0.0, max=6.0)
        case nn.MaxPool2d():
            return net.MaxPool(x, y, kernel=layer.kernel_size, stride=layer.stride, pad=layer.padding)
        case nn.AdaptiveAvgPool2d():
            return net.AveragePool(x, y, global_pooling=True)
        case nn.Flatten():
            return net.Flatten(x, y)
        case nn.Dropout():
            return net.Dropout(x, [y, f"{y}_mask"], ratio=layer.p, is_test=is_test)
    raise NotImplementedError(layer)


def translate(model, is_test):
    """A net from the blob "data", the name of its output, and its weights by name."""
    net, layers = core.Net("test" if is_test else "train"), dict(model.named_modules())
    *nodes, last = torch.fx.symbolic_trace(model).graph.nodes
    names = {node: f"{node.name}_out" for node in nodes} | {nodes[0]: "data"}
    for node in nodes[1:]:
        inputs, y = [names[source] for source in node.all_input_nodes], names[node]
        if node.target is operator.add:
            net.Sum(inputs, y)
        elif node.target is torch.cat:
            net.Concat(inputs, [y, f"{y}_sizes"], axis=1)
        else:
            _layer(net, layers[node.target], node.target, inputs[0], y, is_test)
    weights = {name: x.numpy().copy() for name, x in model.state_dict().items() if x.is_floating_point()}
    return net, names[last.args[0]], weights
