"""What the guard of Winograd's method costs, and how many tiles it marks in trained nets on photographs."""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import inference
import numpy as np
import runtimes
import training
from huggingface_hub import hf_hub_download
from models import MODELS, build
from safetensors.torch import load_file
from skimage import color, data, transform
from timing import race

from minifw.backends.cpu.conv.winograd import convolution, guard, marking
from minifw.codegen.control import loop
from minifw.codegen.kernel import _write, kernel
from minifw.codegen.memory import pointer_to
from minifw.codegen.values import constant
from minifw.tensor_types import BOOL, INT64

TRAINED = {
    "ResNet-18": "timm/resnet18.a1_in1k",
    "ResNet-50": "timm/resnet50.a1_in1k",
    "ResNeXt-50": "timm/resnext50_32x4d.a1h_in1k",
}
PHOTOGRAPHS = "astronaut brick camera chelsea coffee coins grass hubble_deep_field moon page retina rocket text"
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


@kernel
def _mark_nothing(*_, tiles, marks, **__):
    for i in loop(tiles[1] - tiles[0]):
        (marks + i).store(constant(False, BOOL))


@contextmanager
def marking_by(replacement):
    """Kernels are remembered by their arguments, so those that were written with another marker must be forgotten."""
    _write.cache_clear()
    with mock.patch.object(guard, "mark_tiles", replacement):
        yield
    _write.cache_clear()


@contextmanager
def unguarded():
    """Plans made here neither measure the pixels nor read the filter for the guard."""
    with marking_by(_mark_nothing), mock.patch.object(convolution, "gains", lambda p, w: marking.as_it_lies(w)):
        yield


def inferring(name, batch):
    x = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), "f")
    return partial(runtimes.on_minifw(inference.load(name), x), x)


def costs():
    """The time with the guard, and without."""
    nets = [("ResNet-18", 1), ("ResNet-18", 8), ("ResNet-50", 1), ("ResNeXt-50", 1), ("VGG", 8)]
    works = {f"{name}, batch {batch}": partial(inferring, name, batch) for name, batch in nets}
    for case in (*training.MAIN[:2], training.OTHERS[0], training.OTHERS[4]):
        works[f"Training {case}"] = partial(training.on_minifw, build(MODELS[case.model]), case)
    for title, make in works.items():
        runs = {}
        for way, context in {"with": nullcontext(), "without": unguarded()}.items():
            with context:
                runs[way] = make()
                runs[way](), runs[way]()  # a training net is planned again for its weights' new layouts
        yield title, race(runs, seconds=0.01, rounds=150, prepare=lambda: None)  # short turns, as the host drifts


@kernel
def _mark_and_count(*static, counts, tiles, marks, **others):
    marking.mark_tiles(*static, tiles=tiles, marks=marks, **others).call()
    for i in loop(tiles[1] - tiles[0]):
        pointer_to(counts, INT64).atomic_add((marks + i).load().astype(INT64))
    (pointer_to(counts, INT64) + 1).atomic_add(tiles[1] - tiles[0])


def marked_tiles(name):
    """Of how many, over photographs that are normalised as the net expects."""
    model, counts = build(MODELS[name]).eval(), np.zeros(2, INT64)
    model.load_state_dict(load_file(hf_hub_download(TRAINED[name], "model.safetensors")))
    with marking_by(partial(_mark_and_count, counts=counts.ctypes.data)):
        run = runtimes.on_minifw(model, np.zeros((1, 3, 224, 224), "f"))
        for title in PHOTOGRAPHS.split():
            image = transform.resize(getattr(data, title)(), (224, 224))
            image = color.gray2rgb(image) if image.ndim == 2 else image
            run(((image - MEAN) / STD).astype("f").transpose(2, 0, 1)[None])
    assert counts[1], "no tile was counted"
    return counts


def table():
    lines = ["| Net | With the guard (ms) | Without (ms) | Cost |", "|---" * 4 + "|"]
    for title, times in costs():
        guarded, bare = times.values()
        lines.append(f"| {title} | {guarded * 1e3:.3g} | {bare * 1e3:.3g} | {guarded / bare - 1:.1%} |")
    lines += ["", f"| Net, on {len(PHOTOGRAPHS.split())} photographs | Marked tiles | Of |", "|---" * 3 + "|"]
    for name in TRAINED:
        marked, tiles = marked_tiles(name)
        lines.append(f"| {name} | {marked:,} | {tiles:,} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
