"""Well-known models compile whole, and their losses, gradients and buffers are those of eager mode."""

import copy
from functools import partial

import helpers.torchvision_on_cpu  # noqa: F401
import pytest
import torch
from helpers.beside_eager import assert_close, compiled
from torch import nn
from torch.nn import functional

timm = pytest.importorskip("timm")
vision = pytest.importorskip("torchvision.models")
transformers = pytest.importorskip("transformers")

SIDE = 64
CLASSES = {"num_classes": 10}


class UNet(nn.Module):
    def __init__(self, inputs=3, width=8, depth=2):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1), nn.GroupNorm(2, width), nn.ReLU(True))
        self.inner = UNet(width, 2 * width, depth - 1) if depth else nn.Conv2d(width, 2 * width, 1)
        self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.merge = nn.Conv2d(2 * width, width, 3, padding=1)

    def forward(self, x):
        skip = self.down(x)
        return self.merge(torch.cat([skip, self.up(self.inner(functional.max_pool2d(skip, 2)))], 1))


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        self.bert = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes))

    def forward(self, x):
        ids = (x[:, 0, 0].abs() * 10).long()
        return self.bert(input_ids=ids, attention_mask=ids > 2).logits


def of_timm(name, **settings):
    return partial(timm.create_model, name, **CLASSES, **settings)


def convnext():
    blocks = [vision.convnext.CNBlockConfig(16, 32, 2), vision.convnext.CNBlockConfig(32, None, 1)]
    return vision.ConvNeXt(blocks, stochastic_depth_prob=0.3, **CLASSES)


def regnet():
    return vision.RegNet(vision.regnet.BlockParams([1, 2], [16, 32], [8, 8], [1.0] * 2, [2, 2], 0.25), **CLASSES)


MODELS = {
    "timm ResNet": of_timm("resnet10t"),
    "timm ResNeXt": of_timm("resnext50_32x4d", layers=(1, 1, 1, 1)),
    "timm RegNet": of_timm("regnety_002"),
    "timm MobileNetV2": of_timm("mobilenetv2_050"),
    "timm MobileNetV3": of_timm("mobilenetv3_small_050"),
    "timm EfficientNet": of_timm("efficientnet_b0", drop_rate=0.2, drop_path_rate=0.2),
    "timm ConvNeXt": of_timm("convnext_tiny", depths=(1, 1, 2, 1), dims=(16, 32, 48, 64)),
    "timm DenseNet": lambda: timm.models.DenseNet(growth_rate=16, block_config=(2, 3), **CLASSES),
    "timm ViT": of_timm("vit_tiny_patch16_224", img_size=SIDE, depth=2, attn_drop_rate=0.1),
    "timm Swin": of_timm("swin_tiny_patch4_window7_224", img_size=SIDE, embed_dim=24, depths=(2, 2), num_heads=(3, 6)),
    "torchvision ResNet": lambda: vision.ResNet(vision.resnet.BasicBlock, [1] * 4, **CLASSES),
    "torchvision ResNeXt": lambda: vision.ResNet(vision.resnet.Bottleneck, [1] * 4, 10, groups=32, width_per_group=4),
    "torchvision RegNet": regnet,
    "torchvision MobileNetV2": partial(vision.mobilenet_v2, width_mult=0.5, **CLASSES),
    "torchvision MobileNetV3": partial(vision.mobilenet_v3_small, width_mult=0.5, **CLASSES),
    "torchvision EfficientNet": partial(vision.efficientnet_b0, **CLASSES),
    "torchvision ConvNeXt": convnext,
    "torchvision DenseNet": partial(vision.DenseNet, 16, (2, 3), **CLASSES),
    "torchvision ViT": partial(vision.VisionTransformer, SIDE, 16, 2, 2, 32, 64, 0.1, 0.1, **CLASSES),
    "torchvision Swin": partial(vision.SwinTransformer, [4, 4], 24, [2, 2], [3, 6], [7, 7], **CLASSES),
    "U-Net": UNet,
    "BERT": Bert,
}
KINKED = 0.03
"""The relative error of a gradient, if a last bit puts a few activations on the other side of a Relu's kink."""


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step(name, stayed, nets):
    module = MODELS[name]().train()
    for w in module.parameters():  # some start at 0, and would hide their branches
        w.data += 0.05 * torch.randn_like(w)
    x = torch.randn(4, 3, SIDE, SIDE)
    outcomes = []
    for model in (compiled(copy.deepcopy(module), fullgraph=True), module):
        torch.manual_seed(1)
        y = model(x)
        loss = functional.cross_entropy(y, torch.randint(y.shape[1], y[:, 0].shape))
        loss.backward()
        outcomes.append(([loss, *model.buffers()], [w.grad for w in model.parameters()]))
    (state, gradients), (expected_state, expected_gradients) = outcomes
    assert not stayed() and len(nets) == 1
    assert_close(state, expected_state)
    tolerance = 1e-4 if name.endswith(("ConvNeXt", "ViT", "Swin", "BERT", "EfficientNet")) else KINKED
    largest = max(dw.norm() for dw in expected_gradients)
    for dw, expected in zip(gradients, expected_gradients, strict=True):
        assert (dw - expected).norm() <= tolerance * expected.norm() + 1e-5 * largest


@pytest.mark.parametrize("name", ["timm ResNet", "torchvision ViT", "torchvision Swin", "BERT"])
def test_serving_other_batches(name, stayed):
    module = MODELS[name]().eval()
    model = compiled(module, fullgraph=True, options={"fixed_weights": True})
    with torch.inference_mode():
        for batch in (2, 3):
            x = torch.randn(batch, 3, SIDE, SIDE)
            assert_close(model(x), module(x))
    assert not stayed()


@pytest.mark.parametrize("settings", [{}, {"norm_first": True, "activation": "gelu"}])
@pytest.mark.parametrize("masks", [(), ("src_mask",), ("src_key_padding_mask",), ("src_mask", "src_key_padding_mask")])
def test_pytorchs_own_transformer(settings, masks, stayed):
    """Without gradients it calls a fused operator."""
    module = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **settings).eval()
    x = torch.randn(3, 5, 16)
    hidden = {"src_mask": torch.ones(5, 5).triu(1) > 0, "src_key_padding_mask": torch.ones(3, 5).triu(2) > 0}
    given = {name: hidden[name] for name in masks}
    with torch.no_grad():
        assert_close(compiled(module)(x, **given), module(x, **given))
        assert_close(compiled(module.self_attn)(x, x, x), module.self_attn(x, x, x))
    assert not stayed()
