"""Small PyTorch nets with the blocks of well-known families, each written the way that its usual source writes it."""

import torch
from torch import nn
from torch.nn import functional as F


def unit(c, m, k=1, stride=1, groups=1, activation=nn.ReLU):
    layers = [nn.Conv2d(c, m, k, stride, k // 2, groups=groups, bias=False), nn.BatchNorm2d(m)]
    return nn.Sequential(*layers, *([activation()] if activation else []))


class Apply(nn.Module):
    """A function of the input and of some modules or parameters."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ParameterList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def residual(*layers):
    return Apply(lambda x, body: x + body(x), nn.Sequential(*layers))


def classifier(c, *layers):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(c, 10))


def resnet(groups=1):
    def block(c, m, stride):
        body = nn.Sequential(unit(c, 32), unit(32, 32, 3, stride, groups), unit(32, m, activation=None))
        shortcut = nn.Identity() if c == m else unit(c, m, 1, stride, activation=None)
        return Apply(lambda x, f, g: F.relu(f(x) + g(x)), body, shortcut)

    return classifier(64, unit(3, 16, 7, 2), nn.MaxPool2d(3, 2, 1), block(16, 64, 2), block(64, 64, 1))


def mobile(activation, gate=None):
    def block(c, m, k, stride):
        layers = [unit(c, 4 * c, activation=activation), unit(4 * c, 4 * c, k, stride, 4 * c, activation)]
        if gate:
            squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(4 * c, c, 1), activation(), nn.Conv2d(c, 4 * c, 1), gate()
            layers.append(Apply(lambda x, scale: scale(x) * x, nn.Sequential(*squeeze)))
        return (residual if c == m else nn.Sequential)(*layers, unit(4 * c, m, activation=None))

    return classifier(24, unit(3, 16, 3, 2, activation=activation), block(16, 24, 3, 2), block(24, 24, 5, 1))


def shufflenet():
    def block(x, branch):
        kept, changed = x.chunk(2, dim=1)
        x = torch.cat((kept, branch(changed)), dim=1)
        n, c, h, w = x.size()
        return x.view(n, 2, c // 2, h, w).transpose(1, 2).contiguous().view(n, c, h, w)

    blocks = [Apply(block, nn.Sequential(unit(12, 12), unit(12, 12, 3, 1, 12, None), unit(12, 12))) for _ in range(2)]
    return nn.Sequential(unit(3, 24, 3, 2), *blocks, Apply(lambda x: x.mean([2, 3])), nn.Linear(24, 10))


def densenet():
    def layer(c):
        body = nn.Sequential(nn.BatchNorm2d(c), nn.ReLU(), unit(c, 32), nn.Conv2d(32, 8, 3, padding=1, bias=False))
        return Apply(lambda x, f: torch.cat([x, f(torch.cat([x], 1))], 1), body)

    transition = nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 16, 1, bias=False), nn.AvgPool2d(2, 2)
    return classifier(24, unit(3, 16, 7, 2), layer(16), layer(24), *transition, layer(16))


def convnext():
    def channels_last(*layers):
        return Apply(lambda x, f: f(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.Sequential(*layers))

    def block(c):
        mlp = channels_last(nn.LayerNorm(c, 1e-6), nn.Linear(c, 4 * c), nn.GELU(), nn.Linear(4 * c, c))
        scale = Apply(lambda x, gamma: gamma * x, nn.Parameter(torch.rand(c, 1, 1)))
        return residual(nn.Conv2d(c, c, 7, padding=3, groups=c), mlp, scale)

    stem = nn.Conv2d(3, 16, 4, 4), channels_last(nn.LayerNorm(16, 1e-6))
    return classifier(32, *stem, block(16), channels_last(nn.LayerNorm(16)), nn.Conv2d(16, 32, 2, 2), block(32))


def unet(up):
    def level(x, down, merge):
        y = down(x)
        dy, dx = x.size(2) - y.size(2), x.size(3) - y.size(3)
        return merge(torch.cat([x, F.pad(y, [dx // 2, dx - dx // 2, dy // 2, dy - dy // 2])], dim=1))

    inner = Apply(level, nn.Sequential(nn.MaxPool2d(2), unit(8, 8, 3), up()), unit(16, 8, 3))
    outer = Apply(level, nn.Sequential(nn.MaxPool2d(2, ceil_mode=True), inner, up()), unit(16, 8, 3))
    return nn.Sequential(unit(3, 8, 3), outer, nn.Conv2d(8, 2, 1))


FAMILIES = {
    "ResNet": resnet,
    "ResNeXt": lambda: resnet(groups=8),
    "MobileNetV2": lambda: mobile(nn.ReLU6),
    "MobileNetV3": lambda: mobile(nn.Hardswish, nn.Hardsigmoid),
    "EfficientNet": lambda: mobile(nn.SiLU, nn.Sigmoid),
    "ShuffleNet": shufflenet,
    "DenseNet": densenet,
    "ConvNeXt": convnext,
    "U-Net, transposed": lambda: unet(lambda: nn.ConvTranspose2d(8, 8, 2, 2)),
    "U-Net, nearest": lambda: unet(lambda: nn.Upsample(scale_factor=2)),
    "U-Net, bilinear": lambda: unet(lambda: nn.Upsample(scale_factor=2, mode="bilinear")),
    "U-Net, aligned": lambda: unet(lambda: nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)),
}


def build(family):
    """A net in evaluation mode, with random weights and statistics."""
    torch.manual_seed(0)
    net = FAMILIES[family]().eval()
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm):
            for x in (*layer.parameters(), *(b for b in layer.buffers() if b.ndim)):
                nn.init.uniform_(x, 0.5, 1.5)
    return net
