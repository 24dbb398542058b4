"""How far `minifw.quantize` moves trained models, beside the quantiser of onnxruntime, and what the demo's model loses.

python benchmarks/quantizing.py [--fashion-mnist FOLDER]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import trained
from peers import on_onnxruntime
from precision import error, on_minifw

import minifw
from minifw.cli.demo import SAMPLE, TEST_BATCH, as_input
from minifw.io.idx import read_images
from minifw.system.threads import get_num_threads

HELD_OUT_CROPS = 256
DEMO_CALIBRATION_IMAGES = 500


def scores(run, images, batch=1):
    return np.concatenate([run(images[i : i + batch]) for i in range(0, len(images), batch)])


def convnets():
    calibration = trained.photographs(trained.CALIBRATION_IMAGES, seed=0)
    crops = trained.photographs(HELD_OUT_CROPS, seed=1)
    threads = get_num_threads()
    print("| Model | Error | onnxruntime's | Same top class | onnxruntime's | Reported error | Seconds |")
    print("|---" * 7 + "|")
    for name in trained.CONVNETS:
        path = trained.in_float(name)
        start = time.perf_counter()
        init_net, predict_net, report = minifw.quantize(path, calibration=calibration)
        seconds = time.perf_counter() - start
        wanted = scores(on_onnxruntime(path, threads), crops)
        ours = scores(on_minifw(init_net, predict_net), crops)
        theirs = scores(on_onnxruntime(trained.by_onnxruntime(name), threads, is_exact=True), crops)
        errors = [f"{error(y, wanted):.4f}" for y in (ours, theirs)]
        agreements = [f"{np.mean(y.argmax(axis=1) == wanted.argmax(axis=1)):.1%}" for y in (ours, theirs)]
        cells = [name, *errors, *agreements, f"{report.outputs[0].error:.4f}", f"{seconds:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def demo(data):
    calibration = as_input(read_images(data, "train").images[:DEMO_CALIBRATION_IMAGES])
    test = read_images(data, "t10k")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", "from minifw.cli import main; main()", "demo"]
        subprocess.run([*command, "--data", data, "--export", folder], check=True, stdout=subprocess.DEVNULL)
        init_net, predict_net, _ = minifw.quantize(folder, calibration=calibration)
        models = {"float": on_minifw(folder), "int8": on_minifw(init_net, predict_net)}
    print(f"\nThe demo's accuracy on {len(test.labels)} test images")
    guesses = {name: scores(run, as_input(test.images), TEST_BATCH).argmax(axis=1) for name, run in models.items()}
    for name, classes in guesses.items():
        print(f"{name}: {np.mean(classes == test.labels):.2%}")
    print(f"they differ on {np.sum(guesses['float'] != guesses['int8'])} images")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--fashion-mnist", type=Path, default=SAMPLE, help="its IDX files; by default the demo's sample"
    )
    arguments = parser.parse_args()
    convnets()
    demo(arguments.fashion_mnist)
