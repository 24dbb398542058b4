"""Each kind of model through each interface, on a small and a large input, beside onnxruntime and eager PyTorch.

Give words to run only the rows that have one of them.
"""

import io
import sys
import warnings

import onnxruntime
import torch
from timing import check_close, race
from torch import nn
from torch.nn import functional

import minifw
from minifw import workspace
from minifw.io.onnx import from_onnx


def convnet():
    layers = [nn.Conv2d(3, 40, 3, 2, 1), nn.SiLU(), nn.Conv2d(40, 40, 5, 1, 2, groups=40), nn.Hardswish()]
    return nn.Sequential(*layers, nn.Conv2d(40, 72, 1), nn.GroupNorm(8, 72), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def attention():
    layer = nn.TransformerEncoderLayer(96, 3, 320, batch_first=True, activation="gelu")
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(40, 88, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.layer(x)[0]


class Looping(nn.Module):
    """An ONNX Loop with a branch in it."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(48, 48)

    def forward(self, x):
        h = x[0]
        for t in range(x.size(0)):
            h = self.layer(h) + x[t]
            h = torch.tanh(h) if bool(h[0, 0] > 0) else torch.sigmoid(h)
        return h


class Ranking(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50_000, 24)

    def forward(self, x):
        scores = self.table((x.abs() * 10_000).long().clamp(max=49_999)).sum(2)
        return scores.cumsum(1).topk(5).values


class Sampling(nn.Module):
    def forward(self, x):
        enlarged = functional.interpolate(x, scale_factor=1.5, mode="bilinear")
        grid = x[:, :2].permute(0, 2, 3, 1) * 0.3
        return functional.grid_sample(functional.pad(enlarged, [2, 2, 2, 2], mode="reflect"), grid, align_corners=False)


class Masking(nn.Module):
    """Its sizes depend on data."""

    def forward(self, x):
        kept = x[x[:, 0] > 0]
        return (kept.softmax(1) * kept).sum(0)


FEATURES = {
    "Convnet": (convnet, (1, 3, 24, 24), (6, 3, 200, 152)),
    "Attention": (attention, (1, 7, 96), (6, 300, 96)),
    "Recurrent": (Recurrent, (1, 6, 40), (24, 150, 40)),
    "Loop": (Looping, (5, 1, 48), (400, 64, 48)),
    "Lookup and TopK": (Ranking, (1, 20), (300, 900)),
    "Resampling": (Sampling, (1, 3, 12, 10), (3, 20, 160, 120)),
    "Masking": (Masking, (9, 10), (30_000, 70)),
}
NOT_CAPTURED = {"Recurrent": ["compile"], "Loop": ["compile", "from_torch"], "Masking": ["compile", "from_torch"]}
"""PyTorch cannot make one graph of these."""
PEERS = ("onnxruntime", "PyTorch")
INTERFACES = ("load", "InferenceSession", "RunNet", "RunNetOnce", "from_torch", "compile")


def exported(module, x):
    file = io.BytesIO()
    module = torch.jit.script(module) if isinstance(module, Looping) else module
    torch.onnx.export(module, (x,), file, dynamo=False, input_names=["x"], output_names=["y"])
    return file.getvalue()


def in_workspace(model, x, created):
    init_net, net = from_onnx(model)
    (ws := workspace.Workspace()).run(init_net)
    ws.feed("x", x)
    run = ws.create_net(net).run if created else lambda: ws.run(net)

    def call():
        ws.feed("x", x)
        run()
        return ws.fetch("y")

    return call


def contenders(feature, shape):
    """Functions from nothing to the result, which are checked equal."""
    torch.manual_seed(0)
    torch.compiler.reset()
    module = FEATURES[feature][0]().eval()
    x = (tensor := torch.randn(shape)).numpy()
    model = exported(module, tensor)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    peer, session = (kind(model, options) for kind in (onnxruntime.InferenceSession, minifw.InferenceSession))
    predictor = minifw.load(model)
    runs = {
        "onnxruntime": lambda: peer.run(None, {"x": x})[0],
        "PyTorch": torch.inference_mode()(lambda: module(torch.from_numpy(x)).numpy()),
        "load": lambda: predictor.run(x)[0],
        "InferenceSession": lambda: session.run(None, {"x": x})[0],
        "RunNet": in_workspace(model, x, created=True),
        "RunNetOnce": in_workspace(model, x, created=False),
    }
    if "from_torch" not in NOT_CAPTURED.get(feature, ()):
        converted = minifw.load(*minifw.from_torch(module, tensor))
        runs["from_torch"] = lambda: converted.run(x)[0]
    if "compile" not in NOT_CAPTURED.get(feature, ()):
        compiled = torch.compile(module, backend="minifw", options={"fixed_weights": True})
        runs["compile"] = torch.inference_mode()(lambda: compiled(torch.from_numpy(x)).numpy())
    for name, run in runs.items():
        check_close(f"{feature} by {name}", run(), runs["PyTorch"]())
    return runs


def report(words=(), timed=race):
    lines = [
        f"| Model and input | The faster peer (ms) | {' | '.join(INTERFACES)} |",
        "|---" * (len(INTERFACES) + 2) + "|",
    ]
    for feature, (_, *shapes) in FEATURES.items():
        for shape in shapes if not words or any(word in feature for word in words) else ():
            with warnings.catch_warnings(action="ignore"):
                times = timed(contenders(feature, shape), seconds=0.1, rounds=5)
            peer = min(PEERS, key=times.get)
            cells = [f"{times[peer] / times[name]:.2f}x" if name in times else "" for name in INTERFACES]
            size = "x".join(map(str, shape))
            lines.append(f"| {feature}, {size} | {peer} {times[peer] * 1e3:.3g} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(report(sys.argv[1:]))
