"""Each of Caffe2's Int8 operators against its float original, both in minifw."""

import argparse
import time

import numpy as np

from minifw import core, workspace

RANDOM = np.random.default_rng(0)
NHWC = {"order": "NHWC"}
IMAGES = (1, 56, 56, 128)
ROIS = np.float32([[0, i, i, 2 * i + 9, i + 20] for i in range(20)])
STRIDED = {"stride": 2, "pad": 1, **NHWC}
RESULT = {"Y_scale": 0.5, "Y_zero_point": 120}

LAYERS = {
    "Conv 7x7 of 3 channels": ("Conv", [(1, 224, 224, 3)], (64, 7, 7, 3), {"stride": 2, "pad": 3, **NHWC}),
    "Conv 3x3": ("Conv", [IMAGES], (128, 3, 3, 128), {"pad": 1, **NHWC}),
    "Conv 1x1": ("Conv", [IMAGES], (128, 1, 1, 128), NHWC),
    "Conv 1x1 in 4 groups": ("Conv", [IMAGES], (128, 1, 1, 32), {"group": 4, **NHWC}),
    "Conv 3x3 in 32 groups": ("Conv", [IMAGES], (128, 3, 3, 4), {"group": 32, "pad": 1, **NHWC}),
    "Conv 3x3, depthwise": ("Conv", [IMAGES], (128, 3, 3, 1), {"group": 128, "pad": 1, **NHWC}),
    "ConvTranspose 4x4": ("ConvTranspose", [(1, 28, 28, 128)], (128, 4, 4, 128), STRIDED),
    "ConvTranspose 3x3": ("ConvTranspose", [(1, 28, 28, 128)], (128, 3, 3, 128), STRIDED),
    "FC of one row": ("FC", [(1, 2048)], (1000, 2048), {}),
    "FC of 64 rows": ("FC", [(64, 2048)], (1000, 2048), {}),
    "Sum": ("Sum", [IMAGES, IMAGES], None, {}),
    "Relu": ("Relu", [IMAGES], None, {}),
    "LeakyRelu": ("LeakyRelu", [IMAGES], None, {}),
    "Sigmoid": ("Sigmoid", [IMAGES], None, {}),
    "Softmax": ("Softmax", [(64, 1000)], None, {}),
    "MaxPool 3x3": ("MaxPool", [IMAGES], None, {"kernel": 3, **STRIDED}),
    "AveragePool 3x3": ("AveragePool", [IMAGES], None, {"kernel": 3, **STRIDED}),
    "AveragePool, global": ("AveragePool", [(8, 7, 7, 1024)], None, {"global_pooling": 1, **NHWC}),
    "Concat": ("Concat", [IMAGES, IMAGES], None, NHWC),
    "ChannelShuffle": ("ChannelShuffle", [IMAGES], None, {"group": 4, **NHWC}),
    "Transpose": ("Transpose", [IMAGES], None, {"axes": [0, 3, 1, 2]}),
    "ResizeNearest": ("ResizeNearest", [IMAGES], None, {"width_scale": 2.0, "height_scale": 2.0, **NHWC}),
    "RoIAlign": ("RoIAlign", [IMAGES], None, {"pooled_h": 7, "pooled_w": 7, "sampling_ratio": 2, **NHWC}),
}
"""The float operator, the shapes of its inputs and of its filters, and its arguments."""


def blob(shape, scale=0.5):
    return workspace.Int8Tensor(RANDOM.integers(0, 256, shape, "u1"), scale, 120)


def contender(kind, blobs, arguments):
    """A function that runs it once."""
    ws = workspace.Workspace()
    for name, x in blobs.items():
        ws.feed(name, x)
    outputs = ["y", "sizes"] if kind == "Concat" else ["y"]
    return ws.prepare(core.CreateOperator(kind, list(blobs), outputs, **arguments)).run


def contenders(kind, shapes, filters, arguments):
    blobs = {f"x{i}": blob(shape) for i, shape in enumerate(shapes)}
    if filters:
        count = filters[-1 if kind == "ConvTranspose" else 0]
        blobs |= {"w": blob(filters, 0.001), "b": workspace.Int8Tensor(np.zeros(count, "i4"), 0.0005, 0)}
    reals = {name: x.real_values() for name, x in blobs.items()}
    if kind == "RoIAlign":
        blobs["rois"] = reals["rois"] = ROIS
    return contender(f"Int8{kind}", blobs, arguments | RESULT), contender(kind, reals, arguments)


def least_seconds(functions, runs):
    least = [np.inf] * len(functions)
    for _ in range(runs):
        for i, function in enumerate(functions):
            function()  # which leaves its own arrays in the cache
            start = time.perf_counter()
            function()
            least[i] = min(least[i], time.perf_counter() - start)
    return least


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=30)
    args = parser.parse_args()
    print("| Layer | Int8 (ms) | float32 (ms) | Speedup |\n|---|---|---|---|")
    for title, layer in LAYERS.items():
        ours, floats = least_seconds(contenders(*layer), args.runs)
        print(f"| {title} | {ours * 1e3:.3f} | {floats * 1e3:.3f} | {floats / ours:.1f}x |", flush=True)
