"""Trained models as ONNX files, photographs for them, and what the quantiser of onnxruntime makes of them."""

import warnings
from pathlib import Path

import numpy as np
import platformdirs
import skimage
import timm
import torch
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from sklearn.datasets import load_sample_images

FOLDER = platformdirs.user_cache_path("minifw-benchmarks", ensure_exists=True)
CONVNETS = {
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.a1_in1k",
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
}
SIDE = 224
CALIBRATION_IMAGES = 32


def photographs(count, seed):
    """Random crops of the samples of scikit-image and scikit-learn, normalised as for ImageNet."""
    names = ["astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "immunohistochemistry"]
    samples = [*(getattr(skimage.data, name)() for name in names), *load_sample_images().images]
    rng = np.random.default_rng(seed)
    crops = []
    for i in range(count):
        image = samples[i % len(samples)]
        side = rng.integers(SIDE, min(image.shape[:2]))
        top, left = (rng.integers(size - side + 1) for size in image.shape[:2])
        crops.append(skimage.transform.resize(image[top : top + side, left : left + side], (SIDE, SIDE)))
    normal = (np.stack(crops) - timm.data.IMAGENET_DEFAULT_MEAN) / timm.data.IMAGENET_DEFAULT_STD
    return np.ascontiguousarray(normal.transpose(0, 3, 1, 2), "f")


def in_float(name):
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        model = timm.create_model(CONVNETS[name], pretrained=True).eval()
        with warnings.catch_warnings(action="ignore"):
            x = torch.zeros(1, 3, SIDE, SIDE)
            torch.onnx.export(model, x, path, dynamo=False, opset_version=17, input_names=["data"])
    return path


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"data": x[None]} for x in photographs(CALIBRATION_IMAGES, seed=0))

    def get_next(self):
        return next(self.feeds, None)


def by_onnxruntime(name):
    """As QDQ, with uint8 activations and a scale for each filter."""
    path = FOLDER / f"{name} QDQ QUInt8.onnx"
    if not path.exists():
        prepared = path.with_suffix(".prepared.onnx")
        quantization.quant_pre_process(in_float(name), prepared, skip_symbolic_shape=True)
        settings = {"quant_format": quantization.QuantFormat.QDQ, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(prepared, path, _Calibration(), per_channel=True, **settings)
        prepared.unlink()
    return path


def minilm(file):
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))


def tokens():
    ids = np.random.default_rng(0).integers(1000, 20_000, (1, 128))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
