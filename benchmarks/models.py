"""The benchmarks' nets, written once in PyTorch. Layers are named as in timm, so that its trained weights load."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import nn


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def conv(c, m, k, stride=1, groups=1):
    return nn.Conv2d(c, m, k, stride, k // 2, groups=groups, bias=False)


def head(c, classes, name="fc"):
    return {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), name: nn.Linear(c, classes)}


class Residual(nn.Module):
    def __init__(self, layers, downsample=None, relu=True):
        super().__init__()
        self.order = list(layers)
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.downsample, self.out = downsample, nn.ReLU(inplace=True) if relu else None

    def forward(self, x):
        y = x
        for name in self.order:
            y = getattr(self, name)(y)
        y = y + (self.downsample(x) if self.downsample else x)
        return self.out(y) if self.out else y


def stack(convolutions, activation):
    """Named convolutions, each with batch norm, and an activation between them."""
    layers = {}
    for i, (name, layer) in enumerate(convolutions.items(), 1):
        layers |= {name: layer, f"bn{i}": nn.BatchNorm2d(layer.out_channels)}
        if i < len(convolutions):
            layers[f"act{i}"] = activation(inplace=True)
    return layers


def resnet(depths=(2, 2, 2, 2), bottleneck=False, groups=1, base=64, classes=1000):
    c, stages = base, {}
    for i, depth in enumerate(depths):
        blocks = []
        for j in range(depth):
            stride, width = 2 if i and not j else 1, base << i
            m, inner = width * 4 if bottleneck else width, width * 2 if groups > 1 else width
            body = [conv(c, m, 3, stride), conv(m, m, 3)]
            if bottleneck:
                body = [conv(c, inner, 1), conv(inner, inner, 3, stride, groups), conv(inner, m, 1)]
            skip = nn.Sequential(conv(c, m, 1, stride), nn.BatchNorm2d(m)) if (c, stride) != (m, 1) else None
            blocks.append(Residual(stack({f"conv{k}": layer for k, layer in enumerate(body, 1)}, nn.ReLU), skip))
            c = m
        stages[f"layer{i + 1}"] = nn.Sequential(*blocks)
    stem = {"conv1": conv(3, base, 7, 2), "bn1": nn.BatchNorm2d(base), "act": nn.ReLU(inplace=True)}
    return named(**stem, maxpool=nn.MaxPool2d(3, 2, 1), **stages, **head(c, classes))


def mobilenet_v2(classes=1000):
    c, stages = 32, []
    for m, depth, first in [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]:
        blocks = []
        for stride in [first] + [1] * (depth - 1):
            wide = 6 * c
            body = {
                "conv_pw": conv(c, wide, 1),
                "conv_dw": conv(wide, wide, 3, stride, wide),
                "conv_pwl": conv(wide, m, 1),
            }
            if not stages:
                body = {"conv_dw": conv(c, c, 3, 1, c), "conv_pw": conv(c, m, 1)}
            layers = stack(body, nn.ReLU6)
            blocks.append(Residual(layers, relu=False) if (c, stride) == (m, 1) else named(**layers))
            c = m
        stages.append(nn.Sequential(*blocks))
    stem = {"conv_stem": conv(3, 32, 3, 2), "bn1": nn.BatchNorm2d(32), "act1": nn.ReLU6(inplace=True)}
    top = {"conv_head": conv(c, 1280, 1), "bn2": nn.BatchNorm2d(1280), "act2": nn.ReLU6(inplace=True)}
    return named(**stem, blocks=nn.Sequential(*stages), **top, **head(1280, classes, "classifier"))


def vgg(widths=(64, 0, 128, 0, 256, 256, 0, 512, 512, 0, 512, 512, 0)):
    """VGG-11's convolutions under a pooled head."""
    c, layers = 3, []
    for m in widths:
        layers += [nn.Conv2d(c, m, 3, padding=1), nn.ReLU(inplace=True)] if m else [nn.MaxPool2d(2)]
        c = m or c
    return named(features=nn.Sequential(*layers), **head(c, 1000))


def mlp(sizes=(784, 256, 64, 10), dropout=0.0):
    layers = []
    for c, m in pairwise(sizes):
        layers += [nn.ReLU(inplace=True), *[nn.Dropout(dropout)] * (dropout > 0), nn.Linear(c, m)]
    return nn.Sequential(*layers[1 + (dropout > 0) :])


def lenet():
    features = [nn.Conv2d(1, 20, 5, padding=2), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    features += [nn.Conv2d(20, 50, 5, padding=2), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), *mlp((2450, 500, 10)))


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()

        def double(c, m):
            return nn.Sequential(
                *(layer for n in (c, m) for layer in (conv(n, m, 3), nn.GroupNorm(4, m), nn.ReLU(inplace=True)))
            )

        self.down = nn.ModuleList(map(double, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * m, m, 2, 2) for m in widths[-2::-1])
        self.merge = nn.ModuleList(double(2 * m, m) for m in widths[-2::-1])
        self.pool, self.out = nn.MaxPool2d(2), nn.Conv2d(widths[0], 1, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            x = block(self.pool(x) if skips else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([up(x), skip], 1))
        return self.out(x)


class EncoderBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.mix(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class SmallViT(nn.Module):
    """For 32x32 images, in patches of 4x4."""

    def __init__(self, width=192, depth=6, heads=3):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 4, 4)
        self.positions = nn.Parameter(0.02 * torch.randn(64, width))
        self.blocks = nn.Sequential(*(EncoderBlock(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.fc = nn.Linear(width, 10)

    def forward(self, x):
        tokens = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        return self.fc(self.norm(self.blocks(tokens)).mean(1))


class SequenceClassifier(nn.Module):
    def __init__(self, features=128, hidden=256):
        super().__init__()
        self.lstm = nn.LSTM(features, hidden, batch_first=True)
        self.fc = nn.Linear(hidden, 10)

    def forward(self, x):
        return self.fc(self.lstm(x)[0].mean(1))


def build(make):
    """The net with seeded weights, and batch-norm statistics that are not the trivial ones."""
    torch.manual_seed(0)
    model = make()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.uniform_(-0.1, 0.1)
            layer.running_var.uniform_(0.3, 0.6)
    return model


MODELS = {
    "ResNet-18": resnet,
    "ResNet-50": lambda: resnet((3, 4, 6, 3), bottleneck=True),
    "ResNeXt-50": lambda: resnet((3, 4, 6, 3), bottleneck=True, groups=32),
    "MobileNetV2": mobilenet_v2,
    "MLP": mlp,
    "VGG": vgg,
    "LeNet": lenet,
    "Grouped": lambda: resnet((1, 2, 2), bottleneck=True, groups=8, base=32, classes=100),
    "Dropout MLP": lambda: mlp((784, 1024, 512, 10), dropout=0.3),
    "U-Net": UNet,
    "ViT": SmallViT,
    "LSTM": SequenceClassifier,
}
