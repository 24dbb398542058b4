"""Well-known models as ONNX files, with seeded weights. Those that no library at hand has are written out here."""

import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
import transformers
from models import build
from torch import nn
from torch.nn import functional
from torchvision import models as vision


class Part(nn.Module):
    """The result of a model that has this index or name."""

    def __init__(self, model, key=0):
        super().__init__()
        self.model = model
        self.key = key

    def forward(self, x):
        return self.model(x)[self.key]


def minilm():
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
    return Part(transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False))


def whisper_encoder():
    return Part(transformers.WhisperModel(transformers.WhisperConfig()).encoder)


def lraspp():
    return Part(vision.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None), "out")


def recurrent(kind):
    return Part(kind(256, 512, num_layers=2))


class CompactEsrgan(nn.Module):
    """Four times larger by 18 convolutions and a pixel shuffle, on top of the repeated pixels."""

    def __init__(self, width=64, depth=16):
        super().__init__()
        layers = []
        for channels in [3] + [width] * depth:
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.PReLU(width)]
        self.body = nn.Sequential(*layers, nn.Conv2d(width, 3 * 16, 3, padding=1), nn.PixelShuffle(4))

    def forward(self, x):
        return self.body(x) + functional.interpolate(x, scale_factor=4.0)


def unit(c, m, k=1, stride=1):
    return nn.Sequential(nn.Conv2d(c, m, k, stride, k // 2, bias=False), nn.BatchNorm2d(m), nn.SiLU())


class CrossStage(nn.Module):
    """Half of the channels go through a chain of blocks, and every link's result is kept."""

    def __init__(self, c, m, depth=1, is_residual=False):
        super().__init__()
        half = m // 2
        self.first = unit(c, m)
        self.blocks = nn.ModuleList(nn.Sequential(unit(half, half, 3), unit(half, half, 3)) for _ in range(depth))
        self.last = unit((2 + depth) * half, m)
        self.is_residual = is_residual

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            y = block(parts[-1])
            parts.append(parts[-1] + y if self.is_residual else y)
        return self.last(torch.cat(parts, 1))


class PoolingPyramid(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.first = unit(c, c // 2)
        self.last = unit(2 * c, c)

    def forward(self, x):
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


class YoloV8n(nn.Module):
    BINS = 16
    CLASSES = 80
    STRIDES = (8, 16, 32)

    def __init__(self):
        super().__init__()

        def down(c, depth):
            return [unit(c, 2 * c, 3, 2), CrossStage(2 * c, 2 * c, depth, is_residual=True)]

        def branches(m):
            return nn.ModuleList(
                nn.Sequential(unit(c, m, 3), unit(m, m, 3), nn.Conv2d(m, m, 1)) for c in (64, 128, 256)
            )

        self.fine = nn.Sequential(unit(3, 16, 3, 2), *down(16, 1), *down(32, 2))
        self.middle = nn.Sequential(*down(64, 2))
        self.coarse = nn.Sequential(*down(128, 1), PoolingPyramid(256))
        self.up = nn.ModuleList([CrossStage(384, 128), CrossStage(192, 64)])
        self.halve = nn.ModuleList([unit(64, 64, 3, 2), unit(128, 128, 3, 2)])
        self.down = nn.ModuleList([CrossStage(192, 128), CrossStage(384, 256)])
        self.distances = branches(4 * self.BINS)
        self.classes = branches(self.CLASSES)
        self.expectation = nn.Conv2d(self.BINS, 1, 1, bias=False)

    def features(self, x):
        fine = self.fine(x)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.up[0](torch.cat([functional.interpolate(coarse, scale_factor=2.0), middle], 1))
        fine = self.up[1](torch.cat([functional.interpolate(middle, scale_factor=2.0), fine], 1))
        middle = self.down[0](torch.cat([self.halve[0](fine), middle], 1))
        return fine, middle, self.down[1](torch.cat([self.halve[1](middle), coarse], 1))

    def anchors(self, side):
        """The centre of each cell in its own grid, and that grid's stride."""
        grids = [np.indices((side // stride,) * 2)[::-1].reshape(2, -1) + 0.5 for stride in self.STRIDES]
        strides = np.repeat(self.STRIDES, [grid.shape[1] for grid in grids])
        return torch.tensor(np.hstack(grids), dtype=torch.float32), torch.tensor(strides, dtype=torch.float32)

    def forward(self, x):
        heads = zip(self.distances, self.classes, self.features(x), strict=True)
        cells = torch.cat([torch.cat([f(y), g(y)], 1).flatten(2) for f, g, y in heads], 2)
        bins, scores = cells.split([4 * self.BINS, self.CLASSES], 1)
        shares = bins.unflatten(1, (4, self.BINS)).transpose(1, 2).softmax(1)
        before, after = self.expectation(shares)[:, 0].chunk(2, 1)
        centres, strides = self.anchors(int(x.shape[2]))
        boxes = torch.cat([centres + (after - before) / 2, before + after], 1) * strides
        return torch.cat([boxes, scores.sigmoid()], 1)


class Entry(NamedTuple):
    make: object
    shape: tuple[int, ...] = (1, 3, 224, 224)
    takes_tokens: bool = False

    def example(self):
        rng = np.random.default_rng(0)
        return rng.integers(1000, size=self.shape) if self.takes_tokens else rng.standard_normal(self.shape, "f")


def from_timm(name, **options):
    return partial(timm.create_model, name, **options)


ATTENTION = {
    "ViT-S/16": Entry(from_timm("vit_small_patch16_224")),
    "Swin-T": Entry(from_timm("swin_tiny_patch4_window7_224")),
    "MobileViT-S, 256 px": Entry(from_timm("mobilevit_s"), (1, 3, 256, 256)),
    "MiniLM-L6, 128 tokens": Entry(minilm, (1, 128), takes_tokens=True),
    "Whisper-tiny's encoder": Entry(whisper_encoder, (1, 80, 3000)),
}
CONVNETS = {
    "MobileNetV3-L": Entry(from_timm("mobilenetv3_large_100")),
    "EfficientNet-B0": Entry(from_timm("efficientnet_b0")),
    "ConvNeXt-T": Entry(from_timm("convnext_tiny")),
    "RegNetY-800MF": Entry(vision.regnet_y_800mf),
    "ShuffleNetV2": Entry(vision.shufflenet_v2_x1_0),
    "DenseNet-121": Entry(vision.densenet121),
    "LR-ASPP, 520 px": Entry(lraspp, (1, 3, 520, 520)),
    "YOLOv8n, 640 px": Entry(YoloV8n, (1, 3, 640, 640)),
    "Compact ESRGAN, 128 px": Entry(CompactEsrgan, (1, 3, 128, 128)),
}
RECURRENT = {
    "LSTM, 2 x 512, 100 steps": Entry(partial(recurrent, nn.LSTM), (100, 1, 256)),
    "GRU, 2 x 512, 100 steps": Entry(partial(recurrent, nn.GRU), (100, 1, 256)),
}


def calibrated(model, x):
    """With the batch norms' statistics of this input, so that random weights give activations of the usual size."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(x)
    return model.eval()


def export(entry, path: Path):
    x = torch.from_numpy(entry.example())
    model = calibrated(build(entry.make), x)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, x, path, dynamo=False, opset_version=17, input_names=["data"])
