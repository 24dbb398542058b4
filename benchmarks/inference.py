"""Whole nets through `Predictor`, beside OpenVINO, onnxruntime and PyTorch. Arguments choose among the nets."""

import sys
from functools import partial

import numpy as np
import onednn
import runtimes
from models import MODELS, build
from timing import best_modes, check_close, race, table

NETS = ("ResNet-18", "ResNet-50", "ResNeXt-50", "MobileNetV2", "MLP")
TRAINED = {"ResNet-18": "timm/resnet18.a1_in1k", "MobileNetV2": "timm/mobilenetv2_100.ra_in1k"}


def load(name):
    model = build(MODELS[name]).eval()
    if name in TRAINED:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        model.load_state_dict(load_file(hf_hub_download(TRAINED[name], "model.safetensors")))
    return model


def measure(name, batch):
    model = load(name)
    x = np.random.default_rng(0).standard_normal((batch, 784) if name == "MLP" else (batch, 3, 224, 224), "f")
    contenders = {
        "minifw": runtimes.on_minifw(model, x),
        **runtimes.on_peers(model, x),
        "PyTorch: eager": runtimes.on_pytorch(model),
        "PyTorch: frozen": runtimes.on_pytorch(model, x),
    }
    if onednn.matters_to(model):
        contenders["PyTorch: oneDNN"] = runtimes.on_pytorch(onednn.converted(model, packed_for_rows=batch))
    for peer, run in contenders.items():
        check_close(f"{name} on {peer}", run(x), contenders["PyTorch: eager"](x))
    return best_modes(race({peer: partial(run, x) for peer, run in contenders.items()}))


def results(batch, names=NETS):
    return {name: measure(name, batch) for name in names}


if __name__ == "__main__":
    for batch in (1, 8):
        print(table(f"Batch {batch}", results(batch, sys.argv[1:] or NETS)), end="\n\n", flush=True)
