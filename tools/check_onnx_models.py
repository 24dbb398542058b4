"""Load each model once, run it at several sizes, and compare every output with onnxruntime's.

Two come from the Hugging Face hub as published, and the others from both of PyTorch's exporters. It needs torch, timm,
transformers, onnx, onnxscript and onnxruntime.
"""

import logging
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch_models import BiLstm, Decoder, UNet, WhisperEncoder, Yolo

import minifw

TOLERANCE = 1e-5
SPEECH_TOLERANCE = 1e-3
"""A vocoder magnifies rounding."""

rng = np.random.default_rng(0)
tokens = partial(rng.integers, 1, 100)


def floats(*shapes):
    return [{"x": rng.standard_normal(shape, "f")} for shape in shapes]


def texts(*shapes):
    return [
        {"input_ids": tokens(shape), "attention_mask": np.ones(shape, "i8"), "token_type_ids": np.zeros(shape, "i8")}
        for shape in shapes
    ]


def phonemes(*lengths):
    """The scales switch the voice's noise off."""
    scales = np.float32([0, 1, 0])
    return [{"input": tokens((1, n)), "input_lengths": np.array([n]), "scales": scales} for n in lengths]


def steps(heads):
    """For a decoder of four layers: a step with a past, a prompt without one, and single tokens."""
    feeds = []
    for batch, length, past in [(2, 3, 5), (3, 7, 0), (1, 1, 40), (1, 1, 41)]:
        keys, values = rng.standard_normal((2, 4, batch, heads, past, 64), "f")
        feeds.append({"ids": tokens((batch, length)), "keys": keys, "values": values})
    return feeds


SMALL = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "vocab_size": 2000}
GPT2 = transformers.GPT2Config(**SMALL, bos_token_id=None, eos_token_id=None)
LLAMA = transformers.LlamaConfig(**SMALL, intermediate_size=512, num_key_value_heads=2)
BATCHES = floats((2, 3, 224, 224), (1, 3, 224, 224), (3, 3, 224, 224))
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

PUBLISHED = [
    ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", texts((1, 128), (3, 7), (1, 1), (2, 257)), TOLERANCE),
    ("rhasspy/piper-voices", VOICE, phonemes(41, 17, 90), SPEECH_TOLERANCE),
]
EXPORTED = [
    ("ViT-S", partial(timm.create_model, "vit_small_patch16_224"), BATCHES),
    ("Swin-T", partial(timm.create_model, "swin_tiny_patch4_window7_224"), BATCHES),
    ("Whisper's encoder", WhisperEncoder, floats((2, 80, 3000), (1, 80, 3000))),
    ("GPT-2", partial(Decoder, GPT2), steps(heads=4)),
    ("Llama", partial(Decoder, LLAMA), steps(heads=2)),
    ("U-Net", UNet, floats((2, 3, 66, 98), (1, 3, 256, 256), (3, 3, 67, 45))),
    ("YOLO", Yolo, floats((2, 3, 256, 320), (1, 3, 640, 640), (3, 3, 160, 96))),
    ("BiLSTM", BiLstm, [{"x": tokens(shape)} for shape in [(2, 17), (1, 100), (5, 3)]]),
]


def export(module, feeds, path, dynamo):
    """At the first feed's sizes. Those that another feed changes are free."""
    example = feeds[0]
    free = {name: np.flatnonzero(np.ptp([feed[name].shape for feed in feeds], axis=0)).tolist() for name in example}
    if dynamo:
        options = {"dynamic_shapes": [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free.values()]}
    else:
        options = {"dynamic_axes": free, "opset_version": 17}
    arguments = tuple(map(torch.from_numpy, example.values()))
    torch.onnx.export(module, arguments, path, input_names=[*example], dynamo=dynamo, verbose=False, **options)


def error(ours, theirs):
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return np.inf
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def agrees(title, path, feeds, tolerance):
    ours = minifw.InferenceSession(path)
    theirs = onnxruntime.InferenceSession(path)
    errors = [np.max([*map(error, ours.run(None, feed), theirs.run(None, feed))]) for feed in feeds]
    print(f"{title:40}", *(f"{x:.0e}" for x in errors), flush=True)
    return np.max(errors) <= tolerance


def checks(path):
    for repository, name, feeds, tolerance in PUBLISHED:
        yield agrees(repository, hf_hub_download(repository, name), feeds, tolerance)
    for title, make, feeds in EXPORTED:
        torch.manual_seed(0)
        module = make().eval()
        for dynamo in (False, True):
            export(module, feeds, path, dynamo)
            yield agrees(f"{title}, dynamo={dynamo}", path, feeds, TOLERANCE)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    with tempfile.TemporaryDirectory() as scratch:
        passed = list(checks(Path(scratch, "model.onnx")))
    sys.exit(not all(passed))
