"""Work that loads the runtime, with NumPy's results for it. The tests run a little of it, and the benchmarks a lot."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minifw import core, workspace
from minifw.io.mobile_exporter import add_tensor
from minifw.proto.caffe2_pb2 import NetDef


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def python(script, *arguments, **variables):
    """A new process that runs `script` with this module's names, and may start more threads than it has cores."""
    roomy = "import minifw.system.cores; minifw.system.cores.available_processors = lambda root=None: 1024"
    command = [sys.executable, "-c", f"{roomy}\nfrom helpers.workloads import *\n{script}", *map(str, arguments)]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | {k: str(v) for k, v in variables.items()}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def output_of(process, seconds=120):
    """What a process printed. It must succeed, with nothing on standard error."""
    with process:
        try:
            output, errors = process.communicate(timeout=seconds)
        finally:
            process.kill()
    assert (process.returncode, errors) == (0, ""), f"status {process.returncode}: {errors}"
    return output.strip()


class Perceptron:
    """Layers of FC and Relu from "x" to "y", with random weights."""

    def __init__(self, widths=(128, 256, 64), seed=0):
        self.rng, self.widths, self.weights = np.random.default_rng(seed), widths, {}
        self.net, x = core.Net("perceptron"), "x"
        for i, (k, n) in enumerate(pairwise(widths)):
            self.weights |= {f"w{i}": self.random(n, k) / k**0.5, f"b{i}": self.random(n)}
            x = self.net.Relu(self.layer([x, f"w{i}", f"b{i}"], f"z{i}"), f"h{i}")
        self.net.AddExternalOutput(self.net.Copy(x, "y"))

    def layer(self, inputs, output):
        return self.net.FC(inputs, output)

    def product(self, x, w):
        return x @ w.T

    def random(self, *shape):
        return self.rng.standard_normal(shape, "f4")

    def batch(self, size):
        return self.random(size, self.widths[0])

    def expected(self, x, layers=None):
        for i in range(layers or len(self.widths) - 1):
            x = np.maximum(self.product(x, self.weights[f"w{i}"]) + self.weights[f"b{i}"], 0)
        return x

    def predictor(self, **options):
        init_net = NetDef()
        for name, array in self.weights.items():
            add_tensor(init_net, name, array)
        return workspace.Predictor(init_net, self.net, **options)

    def create(self, ws, x):
        for name, array in (self.weights | {"x": x}).items():
            ws.feed(name, array)
        return ws.create_net(self.net, overwrite=True)

    def check(self, size=64):
        close(self.predictor().run([x := self.batch(size)]), [self.expected(x)])


class ConvNet(Perceptron):
    """The same with 3x3 convolutions on square images, channels last."""

    def __init__(self, widths=(16, 32, 16), seed=0, side=12):
        super().__init__(widths, seed)
        self.side = side
        for i, (k, n) in enumerate(pairwise(widths)):
            self.weights[f"w{i}"] = self.random(n, 3, 3, k) / (9 * k) ** 0.5

    def layer(self, inputs, output):
        return self.net.Conv(inputs, output, kernel=3, pad=1, order="NHWC")

    def product(self, x, w):
        windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
        return np.tensordot(windows, w, [(4, 5, 3), (1, 2, 3)])

    def batch(self, size):
        return self.random(size, self.side, self.side, self.widths[0])


def in_threads(work, count=8):
    """Call `work(i)` in so many threads, which take turns as often as Python lets them."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(work, range(count)))
    finally:
        sys.setswitchinterval(interval)


def share_a_predictor(model, calls, sizes, meanwhile=None):
    """Some arrays are read in place, and some copied. Each result must outlast the next call."""
    predictor = model.predictor()
    cases = [(x := model.batch(size), model.expected(x)) for size in sizes for _ in "12"]

    def work(thread):
        held = []
        for i in np.random.default_rng(thread).integers(4 * len(cases), size=calls // 8):
            x, y = cases[i // 4]
            held = [(predictor.run([x if i % 4 else np.asfortranarray(x)]), [y]), *held[:1]]
            close(*held[-1])
            if meanwhile and thread == 0:
                meanwhile(i)

    in_threads(work)


def use_own_workspaces(kind, runs, sizes):
    """Each thread has weights of its own, changes one in every run, and fetches a blob that is not stored."""

    def work(thread):
        model = kind(seed=thread)
        with workspace.WorkspaceGuard(ws := workspace.Workspace()):
            model.create(ws, model.batch(1))
            for i in range(runs // 8):
                model.weights[name] = model.weights[name := "b0" if i % 2 else "w1"] * -1
                workspace.FeedBlob(name, model.weights[name])
                workspace.FeedBlob("x", x := model.batch(sizes[i % len(sizes)]))
                (workspace.RunNet if thread % 4 else workspace.RunNetOnce)(model.net)
                close(workspace.FetchBlob("y"), model.expected(x))
                if i % 3 == 0:
                    close(workspace.FetchBlob("h0"), model.expected(x, 1))

    in_threads(work)


def chain(net, operators):
    x = "x"
    for i in range(operators // 2):
        x = net.Relu(net.FC([x, f"w{i}", f"b{i}"]))
    return x


def elementwise_chain(net, operators):
    x = "x"
    for _ in range(operators // 2):
        x = net.Relu(net.Add([x, "x"]))
    return x


def fan_out(net, operators):
    return net.Sum([net.Relu(net.FC(["x", f"w{i}", f"b{i}"])) for i in range(operators // 2)])


def long_net(shape, operators):
    """A net whose FCs change nothing, and a workspace for it. The loss is `operators // 2`, or 1 for a chain."""
    net, ws = core.Net("long"), workspace.Workspace()
    net.AveragedLoss(shape(net, operators - 2 * (shape is elementwise_chain)), "loss")
    arrays = {"x": np.ones((4, 8), "f4"), "w": np.eye(8, dtype="f4"), "b": np.zeros(8, "f4")}
    for name in net.Proto().external_input:
        ws.feed(name, arrays[name[0]])
    return net, ws
