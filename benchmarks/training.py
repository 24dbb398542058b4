"""Training steps beside PyTorch: feed a NumPy NCHW batch, forward, loss, backward, update, fetch the loss."""

import copy
import sys
from typing import NamedTuple

import numpy as np
import onednn
import onnx
import torch
from models import MODELS, build
from runtimes import exported, nets, weights_of
from timing import best_modes, check_close, race, table
from torch.nn import functional

from minifw import workspace
from minifw.io.fine_tuning import trainable
from minifw.system.threads import get_num_threads

RATE = 1e-3
COMPARED_STEPS = 5


class Case(NamedTuple):
    model: str
    shape: tuple[int, ...]
    update: str = "momentum"

    def __str__(self):
        return f"{self.model}, {'x'.join(map(str, self.shape))}, {self.update}"

    def batch(self):
        rng = np.random.default_rng(0)
        x, (n, _, *image) = rng.standard_normal(self.shape, "f"), self.shape
        return x, rng.standard_normal((n, 1, *image), "f") if self.model == "U-Net" else rng.integers(10, size=n)


MAIN = [Case("LeNet", (64, 1, 28, 28)), Case("ResNet-18", (16, 3, 112, 112)), Case("MobileNetV2", (16, 3, 112, 112))]
OTHERS = [
    Case(model, shape, update)
    for model, *shapes in [
        ("Grouped", (24, 3, 96, 96), (10, 3, 136, 136)),
        ("Dropout MLP", (128, 784), (200, 784)),
        ("U-Net", (8, 3, 64, 64), (3, 3, 120, 120)),
    ]
    for shape, update in zip(shapes, ("momentum", "Adam"), strict=True)
]
SEQUENCES = [Case("ViT", (32, 3, 32, 32), "Adam"), Case("LSTM", (32, 50, 128), "Adam")]
"""These come through ONNX."""


def training_net(model, case):
    """A workspace, and the net that makes one step in it."""
    ws = workspace.Workspace()
    x, _ = case.batch()
    helper = trainable(onnx.load_from_string(exported(model, x))) if case in SEQUENCES else trainable(*nets(model, x))
    net, output, trained = helper.net, helper.scores, helper.params
    weights = weights_of(helper.param_init_net)
    if case.model == "U-Net":
        net.Sqr(net.Sub([output, "label"], "error"), "squares").AveragedLoss([], "loss")
    else:
        net.SoftmaxWithLoss([output, "label"], ["probabilities", "loss"])
    gradients = net.AddGradientOperators(["loss"])
    state = {"rate": np.float32([-RATE if case.update == "Adam" else RATE]), "step": np.int64([0])}
    for w in map(str, trained):
        moments = [f"{w}_moment{i}" for i in range(2 if case.update == "Adam" else 1)]
        state |= dict.fromkeys(moments, np.zeros_like(weights[w]))
        if case.update == "Adam":
            net.Adam([w, *moments, gradients[w], "rate", "step"], [w, *moments], epsilon=1e-8)
        else:
            net.MomentumSGDUpdate([gradients[w], *moments, "rate", w], [gradients[w], *moments, w], momentum=0.9)
    net.Iter("step", "step")
    for name, array in (weights | state | dict(zip(("data", "label"), case.batch(), strict=True))).items():
        ws.feed(name, array)
    return ws, net


def on_minifw(model, case, precision=None):
    (ws, net), (x, label) = training_net(model, case), case.batch()
    running = ws.create_net(net, precision=precision)

    def step():
        ws.feed("data", x)
        ws.feed("label", label)
        running.run()
        return float(ws.fetch("loss"))

    return step


def on_pytorch(model, case, mode, precision=None):
    torch.set_num_threads(get_num_threads())
    is_channels_last = mode in ("channels-last", "compiled") and len(case.shape) == 4
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    model, (x, label) = copy.deepcopy(model).to(memory_format=layout), case.batch()
    if case.update == "Adam":
        optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9, fused=True)

    def loss_of(x, label):
        with torch.autocast("cpu", enabled=precision == "bfloat16"):
            return (functional.mse_loss if case.model == "U-Net" else functional.cross_entropy)(model(x), label)

    if mode == "compiled":
        loss_of = torch.compile(loss_of)
    if mode == "minifw":
        model = torch.compile(model, backend="minifw")

    def step():
        optimizer.zero_grad()
        loss = loss_of(torch.from_numpy(x).contiguous(memory_format=layout), torch.from_numpy(label))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def as_back_end(model, case, precision=None):
    return on_pytorch(model, case, "minifw", precision)


def measure(case, modes=("eager", "channels-last", "compiled"), precision=None, ours=on_minifw):
    torch.compiler.reset()
    model = build(MODELS[case.model]).train()
    contenders = {"minifw": ours(model, case, precision)} | {
        f"PyTorch: {mode}": on_pytorch(model, case, mode, precision) for mode in modes
    }
    if onednn.matters_to(model) and not precision:  # in bfloat16 it takes oneDNN's products anyway
        for mode in ("eager", "channels-last"):  # the compiler takes oneDNN's product only with constant weights
            contenders[f"PyTorch: {mode}, oneDNN"] = on_pytorch(onednn.converted(model), case, mode)
    losses = {name: [step() for _ in range(COMPARED_STEPS)] for name, step in contenders.items()}
    # Rounding errors grow from step to step, and dropout draws other masks.
    first, later = (0.02, 0.1) if precision else (0.02 if "Dropout" in case.model else 1e-4, 0.02)
    for name, theirs in losses.items():
        check_close(f"{case} on {name}", losses["minifw"][:1], theirs[:1], first)
        check_close(f"{case} on {name}", losses["minifw"], theirs, later)
    return best_modes(race(contenders, seconds=0.5, rounds=5))


def results(cases, **options):
    return {str(case): measure(case, **options) for case in cases}


if __name__ == "__main__":
    options = {"modes": ("eager", "channels-last")} if "--quick" in sys.argv else {}
    for cases in (MAIN, OTHERS, SEQUENCES):
        print(table("Step", results(cases, **options)), end="\n\n", flush=True)
