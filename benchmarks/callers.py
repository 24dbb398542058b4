"""Many callers of one `Predictor`, and more threads than cores."""

import threading
import time

import numpy as np
import runtimes
import training
from models import MODELS, build
from timing import check_close, race, wait_until_idle

from minifw import workspace
from minifw.system.cores import available_cores

SERVED = {"LeNet": (1, 1, 28, 28), "MobileNetV2": (1, 3, 224, 224), "ResNet-50": (1, 3, 224, 224)}
CALLERS = (1, 2, 3, 8, 32)
TOO_MANY = 64
SECONDS = 0.6
ROUNDS = 5


def request(name):
    x = np.random.default_rng(0).standard_normal(SERVED[name], "f")
    predictor = workspace.Predictor(*runtimes.nets(build(MODELS[name]).eval(), x))
    return lambda: predictor.run([x])[0]


def under_load(run, callers, expected):
    """Requests per second, and the longest one's seconds."""
    times = []
    results = []

    def call():
        gate.wait()
        start = begin
        while start < begin + SECONDS:
            y = run()
            times.append((end := time.perf_counter()) - start)
            start = end
        results.append(y)

    threads = [threading.Thread(target=call) for _ in range(callers)]
    gate = threading.Barrier(callers + 1)
    for thread in threads:
        thread.start()
    wait_until_idle()
    begin = time.perf_counter()
    gate.wait()
    for thread in threads:
        thread.join()
    rate = len(times) / (time.perf_counter() - begin)
    for y in results:
        check_close(f"{callers} callers", y, expected, 0)
    return rate, max(times)


def callers_row(name):
    run = request(name)
    expected = run()
    rounds = np.array([[under_load(run, callers, expected) for callers in CALLERS] for _ in range(ROUNDS)])
    rates = np.median(rounds[..., 0], axis=0)
    longest = rounds[..., 1].max(axis=0)
    cells = [f"{rate / rates[0]:.2f}x, {seconds * 1e3:.0f} ms" for rate, seconds in zip(rates, longest, strict=True)]
    return f"| {name} | {rates[0]:.0f} | {' | '.join(cells[1:])} |"


def on_threads(count, run):
    def call():
        if workspace.get_num_threads() != count:
            workspace.set_num_threads(count)
        return run()

    return call


def excess_row(title, run):
    times = race({count: on_threads(count, run) for count in (available_cores(), TOO_MANY)}, rounds=ROUNDS)
    usual, excess = times.values()
    return f"| {title} | {usual * 1e3:.3g} | {excess / usual:.2f}x |"


if __name__ == "__main__":
    print(f"| At batch 1 | One caller, requests/s | {' | '.join(f'{n} callers' for n in CALLERS[1:])} |")
    print("|---" * (len(CALLERS) + 1) + "|")
    for name in SERVED:
        print(callers_row(name), flush=True)
    print(f"\n| Work | Usual (ms) | {TOO_MANY} threads |\n|---|---|---|")
    for name in SERVED:
        print(excess_row(f"{name} at batch 1", request(name)), flush=True)
    for case in training.MAIN:
        step = training.on_minifw(build(MODELS[case.model]).train(), case)
        print(excess_row(f"Training {case.model}", step), flush=True)
