"""The runtime under load, as a Markdown table. Arguments choose among the trials. It needs Linux and a quiet machine.

Each trial has a process of its own, and fails on a wrong result.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np

from minifw import workspace

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from helpers import workloads
from helpers.workloads import ConvNet, Perceptron, close

MLP = partial(Perceptron, (784, 256, 64, 10))
CONVOLUTIONS = partial(ConvNet, (64,) * 9, side=56)


def megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def timed(work, clock=time.perf_counter):
    start = clock()
    work()
    return clock() - start


def training(model, size):
    """A workspace in which a run of the model's net is a step of gradient descent."""
    gradients, ws = model.net.AddGradientOperators([model.net.AveragedLoss("y", "loss")]), workspace.Workspace()
    for name in model.weights:
        model.net.WeightedSum([name, "one", gradients[name], "rate"], name)
    ws.feed("one", [1.0])
    ws.feed("rate", [-1e-6])
    model.create(ws, model.batch(size)).run()
    return ws


def threads():
    for name, kind in {"FC": Perceptron, "Conv": ConvNet}.items():
        seconds = timed(partial(workloads.share_a_predictor, kind(), 10_000, range(1, 121, 7)))
        yield f"8 threads share a Predictor: 10,000 calls of 18 sizes, {name}", f"all right, in {seconds:.1f} s"
        seconds = timed(partial(workloads.use_own_workspaces, kind, 10_000, [1, 3, 16, 64]))
        yield f"8 threads with their own workspaces: 10,000 runs, {name}", f"all right, in {seconds:.1f} s"


def growth(work, count):
    """Of the resident memory, over all but the first tenth of the calls."""
    for i in range(count):
        if i == count // 10:
            before = megabytes()
        work(i)
    return f"{megabytes() - before:+.1f} MB, from {before:.0f} MB"


def runs():
    model = MLP()
    predictor, batches = model.predictor(), [model.batch(size) for size in (1, 4, 32)]
    yield "Memory over 100,000 Predictor calls", growth(lambda i: predictor.run([batches[i % 3]]), 100_000)
    ws = training(model, 4)

    def step(i):
        ws.feed("x", batches[i % 2])
        ws.created_net(model.net).run()
        ws.fetch("h0" if i % 50 < 3 else "loss")

    yield "Memory over 100,000 training steps with feeds and fetches", growth(step, 100_000)


def nets():
    yield "Memory over 1,000 training nets and their workspaces", growth(lambda i: training(MLP(seed=i), 32), 1000)
    yield "Memory over 1,000 Predictors", growth(lambda i: MLP(seed=i).check(32), 1000)
    yield "The same with 300 new widths, whose code stays", growth(lambda i: Perceptron((9 + i, 20)).check(), 300)


def release():
    model = CONVOLUTIONS()
    x = model.batch(64)
    training(CONVOLUTIONS(), 1)
    before, ws = megabytes(), training(CONVOLUTIONS(), 64)
    peak = megabytes()
    ws.reset()
    yield "Memory before training, after it and after a reset", f"{before:.0f}, {peak:.0f}, {megabytes():.0f} MB"
    before, predictor = megabytes(), model.predictor()
    predictor.run([x])
    peak = megabytes()
    del predictor
    yield "Memory before a Predictor, with it and without it", f"{before:.0f}, {peak:.0f}, {megabytes():.0f} MB"


def mean_seconds(work, seconds=0.7):
    """The mean, because a median would hide the stalls."""
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        work()
        count += 1
    return elapsed / count


def busy():
    works = {}
    for name, model, size in [("MLP, batch 1", MLP(), 1), ("MLP, batch 64", MLP(), 64), ("8 Convs", CONVOLUTIONS(), 1)]:
        works[name] = partial(model.predictor().run, [model.batch(size)])
        works[name]()
    works["training 8 Convs"] = (ws := training(model, 4)).created_net(model.net).run
    alone = {name: mean_seconds(work) for name, work in works.items()}
    with ExitStack() as stack:
        for core_number in os.sched_getaffinity(0):
            script = f"import os, signal\nsignal.alarm(20)\nos.sched_setaffinity(0, [{core_number}])\nwhile True: pass"
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", script])).kill)
        time.sleep(0.2)
        beside = {name: mean_seconds(work) for name, work in works.items()}
    assert np.isfinite(ws.fetch("loss"))
    for name in works:
        yield f"Slowdown beside a busy process on every core: {name}", f"{beside[name] / alone[name]:.1f}x"


def idle():
    model = MLP()
    model.predictor().run([model.batch(64)])
    time.sleep(0.5)
    yield "CPU time in 2 idle seconds", f"{1000 * timed(partial(time.sleep, 2), time.process_time):.2f} ms"


def interrupt_delay(work, after):
    sent = []
    timer = threading.Timer(after, lambda: (sent.append(time.perf_counter()), os.kill(os.getpid(), signal.SIGINT)))
    with suppress(KeyboardInterrupt):
        timer.start()
        while not sent or time.perf_counter() < sent[0] + 10:
            work()
        sys.exit("Ctrl-C was lost")
    return time.perf_counter() - sent[0]


def ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rng = np.random.default_rng(0)
    for name, model, size, count, spread in [
        ("a small net", MLP(), 1, 1000, 0.002),
        ("FCs of 4096 x 4096 x 4096", Perceptron((4096,) * 4), 4096, 8, 1),
        ("8 Convs at batch 128", CONVOLUTIONS(), 128, 8, 1),
    ]:
        with workspace.WorkspaceGuard(ws := training(model, size)):
            work = partial(workspace.RunNet, model.net, 10)
            worst = max(interrupt_delay(work, after) for after in rng.uniform(0, spread, count))
        model.weights = {name: ws.fetch(name) for name in model.weights}
        ws.created_net(model.net).run()
        close(ws.fetch("y")[:1], model.expected(ws.fetch("x")[:1]))
        yield f"Ctrl-C while training {name}: the worst of {count}", f"{1000 * worst:.0f} ms"


def stage_seconds(shape, operators, backward):
    """Building, differentiating, and planning with the first run."""
    times = [time.process_time()]
    net, ws = workloads.long_net(shape, operators)
    times.append(time.process_time())
    if backward:
        net.AddGradientOperators(["loss"])
    times.append(time.process_time())
    ws.create_net(net).run()
    times.append(time.process_time())
    close(ws.fetch("loss"), 1 if shape is workloads.chain else operators // 2)
    return np.diff(times)


def scaling():
    for shape in (workloads.chain, workloads.elementwise_chain, workloads.fan_out):
        for backward in (False, True):
            stage_seconds(shape, 2000, backward)  # compiles the kernels
            small, large = (stage_seconds(shape, operators, backward) for operators in (2000, 20_000))
            stages = zip(["build", backward and "differentiate", "plan"], small, large, strict=True)
            yield (
                f"2,000 and 20,000 operators: {shape.__name__.replace('_', ' ')}{', training' * backward}",
                "; ".join(f"{name} {a:.2f}, {b:.1f} s ({b / a:.0f}x)" for name, a, b in stages if name),
            )


TRIALS = {trial.__name__: trial for trial in (threads, runs, nets, release, busy, idle, ctrl_c, scaling)}


def report(name):
    for row in TRIALS[name]():
        print("| {} | {} |".format(*row), flush=True)


if __name__ == "__main__":
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy only checks results here, and its threads would spin
    print(f"| Trial, on {workspace.get_num_threads()} threads | Result |\n|---|---|", flush=True)
    for name in sys.argv[1:] or TRIALS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(report, name).result()
