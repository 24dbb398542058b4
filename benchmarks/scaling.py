"""Speed from one thread to all cores, beside PyTorch and onnxruntime. It needs no install step.

Arguments choose the numbers of threads.
"""

import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import runtimes
import training
from models import MODELS, build
from peers import on_onnxruntime
from timing import check_close, race, speedup

from minifw import workspace
from minifw.system.cores import available_cores

SERVED = [("ResNet-50", 1), ("MobileNetV2", 1), ("ResNet-50", 8)]
TRAINED = [training.Case(name, (64, 3, 112, 112)) for name in ("ResNet-18", "MobileNetV2")]


def serving(name, batch):
    """A function that gives the contenders for the current number of threads."""
    model = build(MODELS[name]).eval()
    x = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), "f")
    onnx_model = runtimes.exported(model, x)
    nets = runtimes.nets(model, x)

    def contenders():
        predictor = workspace.Predictor(*nets)
        return {
            "minifw": lambda: predictor.run([x])[0],
            "PyTorch": partial(runtimes.on_pytorch(model), x),
            "onnxruntime": partial(on_onnxruntime(onnx_model, workspace.get_num_threads()), x),
        }

    return contenders


def stepping(case):
    model = build(MODELS[case.model]).train()
    return lambda: {
        "minifw": training.on_minifw(model, case),
        "PyTorch": training.on_pytorch(model, case, "channels-last"),
    }


def rows(title, contenders_now, counts):
    first = None
    for threads in counts:
        workspace.set_num_threads(threads)
        contenders = contenders_now()
        results = {name: run() for name, run in contenders.items()}
        for name, result in results.items():
            check_close(f"{title} on {name}", result, results["minifw"])
        times = race(contenders, seconds=0.15, rounds=3)
        first = first or times
        cells = [f"{float(f'{times[name] * 1e3:.3g}'):g} ({first[name] / times[name]:.1f}x)" for name in times]
        cells += [""] * ("onnxruntime" not in times)
        yield f"| {title} | {threads} | {' | '.join(cells)} | {speedup(times):.2f}x |"


if __name__ == "__main__":
    cores = available_cores()
    counts = [int(n) for n in sys.argv[1:]] or sorted({1, *(n for n in (2, 4, 8, 16, 32, 64) if n < cores), cores})
    work = {f"{name}, batch {batch}": partial(serving, name, batch) for name, batch in SERVED}
    work |= {f"{case.model} step, batch {case.shape[0]}": partial(stepping, case) for case in TRAINED}
    print("| Work | Threads | minifw (ms) | PyTorch (ms) | onnxruntime (ms) | Speedup |")
    print("|---" * 6 + "|")
    for title, prepare in work.items():
        for row in rows(title, prepare(), counts):
            print(row, flush=True)
