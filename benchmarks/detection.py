"""Mask R-CNN2Go against the real Caffe2, over a stream of images whose sizes and numbers of boxes differ.

    detection.py FOLDER --caffe2 PYTHON

FOLDER has float_predict_net.pb, float_weights.npz, and results.npz with a picture as `data`. Each image is a random
part of that, at the model's usual sizes: 320 pixels one way, and from 320 to 640 the other. Every contender is a
process of its own on the same cores, and they take turns. This file also runs under Caffe2's Python 3.9.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import check_close, keep_freed_memory, wait_until_idle

SHORT_SIDE = 320
LONG_SIDE = 640
TURN = 10
"""Images."""
OUTPUTS = "score_nms", "bbox_nms", "class_nms", "mask_fcn_probs"


def image(picture, number):
    """The model's inputs. Both versions of NumPy give the same."""
    rng = np.random.RandomState(number)
    sides = rng.permutation([SHORT_SIDE, rng.randint(SHORT_SIDE, LONG_SIDE + 1)])
    step = rng.uniform(0.6, 1) * min(picture.shape[2:]) / max(sides)
    for axis, side in zip((2, 3), sides):  # noqa: B905
        start = rng.uniform(0, picture.shape[axis] - side * step)
        picture = picture.take((start + np.arange(side) * step).astype(int), axis)
    return {"data": picture.astype("f"), "im_info": np.array([[*sides, 1]], "f")}


def on_minifw(folder):
    from minifw import mobile_exporter, workspace
    from minifw.proto.caffe2_pb2 import NetDef

    init_net = NetDef()
    for name, weight in np.load(folder / "float_weights.npz").items():
        mobile_exporter.add_tensor(init_net, name, weight)
    return workspace.Predictor(init_net, folder / "float_predict_net.pb").run


def on_caffe2(folder):
    from caffe2.proto.caffe2_pb2 import NetDef
    from caffe2.python import workspace

    workspace.GlobalInit(["caffe2", "--caffe2_log_level=3"])
    net = NetDef.FromString((folder / "float_predict_net.pb").read_bytes())
    for name, weight in np.load(folder / "float_weights.npz").items():
        workspace.FeedBlob(name, weight)
    for name in ("data", "im_info"):
        workspace.CreateBlob(name)
    workspace.CreateNet(net)

    def run(feed):
        for name, x in feed.items():
            workspace.FeedBlob(name, x)
        workspace.RunNet(net.name)
        return workspace.FetchBlobs(OUTPUTS)

    return run


def serve(runtime, folder):
    """Answer each line, a list of images' numbers, with the seconds that each took and its results."""
    keep_freed_memory()
    picture = np.load(folder / "results.npz")["data"]
    run = {"minifw": on_minifw, "Caffe2": on_caffe2}[runtime](folder)
    print(flush=True)
    for line in sys.stdin:
        answers = []
        for number in json.loads(line):
            feed = image(picture, number)
            start = time.perf_counter()
            scores, boxes, classes, masks = run(feed)
            seconds = time.perf_counter() - start
            masks = [mask[int(label)] for mask, label in zip(masks, classes)]  # noqa: B905
            answers.append([seconds, *(np.asarray(y).tolist() for y in (scores, boxes, classes, masks))])
        wait_until_idle()
        print(json.dumps(answers), flush=True)


class Contender:
    def __init__(self, python, runtime, folder, **variables):
        command = [python, __file__, folder, "--serve", runtime]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=os.environ | variables, text=True, **pipes)
        self.process.stdout.readline()

    def run(self, numbers):
        print(json.dumps(list(numbers)), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def confine(threads):
    """Keep the processes that this one starts to as many cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    os.environ.update(dict.fromkeys(["MINIFW_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads)))


def table(folder, caffe2, threads, count):
    confine(threads)
    stream = range(count)
    with tempfile.TemporaryDirectory() as caches:

        def minifw(cache):
            return Contender(sys.executable, "minifw", folder, MINIFW_CACHE=f"{caches}/{cache}")

        minifw("kernels").run(range(count, 2 * count))
        shutil.copytree(f"{caches}/kernels", f"{caches}/all")
        shutil.rmtree(f"{caches}/kernels/plans")
        steady = minifw("all")
        steady.run(stream)
        contenders = {
            "Caffe2": Contender(caffe2, "Caffe2", folder, PYTHONPATH=""),
            "minifw, with an empty cache": minifw("empty"),
            "minifw, with the kernels of other images in the cache": minifw("kernels"),
            "minifw, with kernels and plans in the cache": minifw("all"),
            "minifw, in the steady state": steady,
        }
        answers = {name: [] for name in contenders}
        for start in stream[::TURN]:
            for name, contender in contenders.items():
                answers[name] += contender.run(stream[start : start + TURN])
        for contender in contenders.values():
            contender.process.communicate()
    counts = [len(scores) for _, scores, *_ in answers["Caffe2"]]
    title = f"{count} images with {min(counts)} to {max(counts)} boxes, {threads} thread(s)"
    lines = [f"| {title} | Mean (ms) | Median (ms) | Speedup of the mean |", "|---|---|---|---|"]
    theirs = np.mean([answer[0] for answer in answers["Caffe2"]])
    for name, given in answers.items():
        for number in stream:
            for i, output in enumerate(OUTPUTS, 1):
                check_close(f"{name}: {output} of image {number}", given[number][i], answers["Caffe2"][number][i])
        times = np.array([answer[0] for answer in given])
        lines.append(
            f"| {name} | {times.mean() * 1e3:.1f} | {np.median(times) * 1e3:.1f} | {theirs / times.mean():.1f}x |"
        )
    return "\n".join(lines)


def arguments(description, images):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    role = parser.add_mutually_exclusive_group(required=True)
    role.add_argument("--caffe2", metavar="PYTHON", help="a Python that has the real Caffe2")
    role.add_argument("--serve", help=argparse.SUPPRESS)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--images", type=int, default=images)
    return parser.parse_args()


if __name__ == "__main__":
    args = arguments(__doc__, images=200)
    if args.serve:
        serve(args.serve, args.folder)
    else:
        print(table(args.folder, args.caffe2, args.threads, args.images))
