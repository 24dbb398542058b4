"""The int8 Mask R-CNN2Go against the real Caffe2, and against its float original in minifw.

    int8_detection.py FOLDER --caffe2 PYTHON

FOLDER and the images are as for detection.py, with int8_init_net.pb and int8_predict_net.pb too. Each image's time is
the least of a few runs. Scores that come from bytes often tie, and the runtimes then keep different boxes, so the last
column counts Caffe2's confident boxes that have a like one. This file also runs under Caffe2's Python 3.9.
"""

import json
import os
import subprocess
import sys
import time

import detection
import numpy as np
from timing import keep_freed_memory

RUNS = 3
CONFIDENT = 0.5
LIKE = 0.7
"""The overlap of two boxes, as their intersection over their union."""


def on_minifw(folder):
    from minifw import workspace

    return workspace.Predictor(folder / "int8_init_net.pb", folder / "int8_predict_net.pb").run


def on_caffe2(folder):
    from caffe2.python import workspace

    workspace.GlobalInit(["caffe2", "--caffe2_log_level=3"])
    return workspace.Predictor(*((folder / f"int8_{part}_net.pb").read_bytes() for part in ("init", "predict"))).run


RUNTIMES = {"Caffe2, int8": on_caffe2, "minifw, int8": on_minifw, "minifw, float32": detection.on_minifw}


def serve(runtime, folder, count):
    """Print, for each image, the seconds that it takes, and its scores, boxes and classes."""
    keep_freed_memory()
    picture = np.load(folder / "results.npz")["data"]
    run = RUNTIMES[runtime](folder)
    answers = []
    for number in range(count):
        feed = detection.image(picture, number)
        times = []
        for _ in range(1 + RUNS):
            start = time.perf_counter()
            results = run(feed)
            times.append(time.perf_counter() - start)
        answers.append([min(times), *(y.tolist() for y in results[:3])])
    print(json.dumps(answers))


def overlap(a, b):
    sides = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])
    shared = sides.clip(0).prod()
    return shared / (sum(np.subtract(box[2:], box[:2]).prod() for box in (a, b)) - shared)


def agreement(answers, references):
    """For each confident box of the references, whether the answers have a like one."""
    for (_, _, boxes, classes), (_, *reference) in zip(answers, references):  # noqa: B905
        for score, box, label in zip(*reference):  # noqa: B905
            if score > CONFIDENT:
                yield any(classes[i] == label and overlap(box, other) > LIKE for i, other in enumerate(boxes))


def table(folder, caffe2, threads, count):
    detection.confine(threads)
    answers = {}
    for runtime in RUNTIMES:
        python, variables = (caffe2, {"PYTHONPATH": ""}) if "Caffe2" in runtime else (sys.executable, {})
        command = [python, __file__, folder, "--serve", runtime, "--images", str(count)]
        answers[runtime] = json.loads(subprocess.check_output(command, env=os.environ | variables))
    means = {runtime: np.mean([answer[0] for answer in given]) for runtime, given in answers.items()}
    lines = [f"| {count} images, {threads} thread(s) | Mean (ms) | Speedup | Like boxes |", "|---|---|---|---|"]
    for runtime, mean in means.items():
        found = list(agreement(answers[runtime], answers["Caffe2, int8"]))
        speedup = means["Caffe2, int8"] / mean
        lines.append(f"| {runtime} | {mean * 1e3:.1f} | {speedup:.1f}x | {sum(found)} of {len(found)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    args = detection.arguments(__doc__, images=20)
    if args.serve:
        serve(args.serve, args.folder, args.images)
    else:
        print(table(args.folder, args.caffe2, args.threads, args.images))
