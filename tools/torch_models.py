"""Models beyond convnets, with random weights, for check_onnx_models.py."""

import torch
import transformers
from torch import nn
from torch.nn import functional


def convolution(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.SiLU())


class WhisperEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = transformers.WhisperModel(transformers.WhisperConfig()).encoder

    def forward(self, x):
        return self.encoder(x).last_hidden_state


class Decoder(nn.Module):
    """A causal language model, which takes and gives the keys and values of all its layers."""

    def __init__(self, config):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_config(config)

    def forward(self, ids, keys, values):
        cache = transformers.DynamicCache()
        for layer in range(self.model.config.num_hidden_layers):
            cache.update(keys[layer], values[layer], layer)
        batch, length = ids.shape
        past = keys.shape[3]
        mask = torch.ones(batch, past + length, dtype=torch.long)
        positions = past + torch.arange(length)[None]
        logits = self.model(ids, past_key_values=cache, attention_mask=mask, position_ids=positions).logits
        return logits, torch.stack([x.keys for x in cache.layers]), torch.stack([x.values for x in cache.layers])


class BiLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(1000, 128)
        self.lstm = nn.LSTM(128, 256, num_layers=2, bidirectional=True, batch_first=True)
        self.tags = nn.Linear(512, 9)

    def forward(self, x):
        return self.tags(self.lstm(self.embedding(x))[0])


class UNet(nn.Module):
    """It comes up once by padding and once by resizing, both to sizes that follow from the image's."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([convolution(3, 16), convolution(16, 32), convolution(32, 64)])
        self.transposed = nn.ConvTranspose2d(64, 32, 2, 2)
        self.up = nn.ModuleList([convolution(64, 32), convolution(48, 16)])
        self.classes = nn.Conv2d(16, 2, 1)

    def forward(self, x):
        fine = self.down[0](x)
        middle = self.down[1](functional.max_pool2d(fine, 2))
        y = self.transposed(self.down[2](functional.max_pool2d(middle, 2)))
        rows = middle.shape[2] - y.shape[2]
        columns = middle.shape[3] - y.shape[3]
        y = functional.pad(y, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
        y = self.up[0](torch.cat([middle, y], 1))
        y = functional.interpolate(y, size=fine.shape[2:], mode="bilinear")
        return self.classes(self.up[1](torch.cat([fine, y], 1)))


class Yolo(nn.Module):
    """Boxes from distributions over distances at three scales. Two TopKs take the place of suppression."""

    BINS = 16
    CLASSES = 80
    KEPT = 100
    STRIDES = (8, 16, 32)

    def __init__(self):
        super().__init__()
        stem = nn.Sequential(convolution(3, 16, 2), convolution(16, 32, 2), convolution(32, 64, 2))
        self.down = nn.ModuleList([stem, convolution(64, 96, 2), convolution(96, 128, 2)])
        self.neck = convolution(224, 96)
        self.heads = nn.ModuleList(nn.Conv2d(width, 4 * self.BINS + self.CLASSES, 1) for width in (64, 96, 128))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)  # so that the scores are far enough apart to be ranked

    def boxes(self, head, stride):
        batch, _, height, width = head.shape
        rows, columns = torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij")
        centres = torch.stack([columns, rows]).flatten(1)
        shares = head[:, : 4 * self.BINS].reshape(batch, 4, self.BINS, -1).softmax(2)
        before, after = (shares * torch.arange(self.BINS)[:, None]).sum(2).chunk(2, 1)
        return torch.cat([centres - before, centres + after], 1).transpose(1, 2) * stride

    def forward(self, x):
        fine = self.down[0](x)
        middle = self.down[1](fine)
        coarse = self.down[2](middle)
        middle = self.neck(torch.cat([functional.interpolate(coarse, scale_factor=2.0), middle], 1))
        heads = [head(y) for head, y in zip(self.heads, (fine, middle, coarse), strict=True)]
        boxes = torch.cat([*map(self.boxes, heads, self.STRIDES)], 1)
        scores = torch.cat([head[:, 4 * self.BINS :].flatten(2) for head in heads], 2).sigmoid().transpose(1, 2)
        places = scores.amax(-1).topk(self.KEPT).indices[..., None]
        boxes = boxes.gather(1, places.repeat(1, 1, 4))
        scores, best = scores.gather(1, places.repeat(1, 1, self.CLASSES)).flatten(1).topk(self.KEPT)
        return boxes[torch.arange(x.shape[0])[:, None], best // self.CLASSES], scores, best % self.CLASSES
