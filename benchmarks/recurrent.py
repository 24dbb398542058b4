"""The layers of `rnn_cell` beside PyTorch's, forward alone and with all gradients, from NumPy to NumPy."""

from functools import partial

import numpy as np
import torch
from timing import check_close, race, table

from minifw import model_helper, rnn_cell, workspace
from minifw.system.threads import get_num_threads

SIZES = [(25, 1, 64, 100, 1), (50, 32, 128, 256, 1), (35, 20, 650, 650, 2)]
"""Steps, batch, inputs, hidden size and layers."""


def parameters(kind, peer, layers):
    """PyTorch's, under Caffe2's names and in its order of gates."""
    found = {}
    for layer in range(layers):
        scope = f"rnn/layer_{layer}" if layers > 1 else "rnn"
        for suffix, name in (("w", "weight"), ("b", "bias")):
            i2h, h2h = (getattr(peer, f"{name}_{side}_l{layer}").detach().numpy() for side in ("ih", "hh"))
            if kind == "LSTM":
                i2h, found[f"{scope}/gates_t_{suffix}"] = (
                    np.concatenate([np.split(x, 4)[gate] for gate in (0, 1, 3, 2)]) for x in (i2h, h2h)
                )
            else:
                gates = zip(("reset", "update", "output"), np.split(h2h, 3), strict=True)
                found |= {f"{scope}/{gate}_gate_t_{suffix}": x for gate, x in gates}
            found[f"{scope if layer else 'rnn'}/i2h_{suffix}"] = i2h
    return found


def in_minifw(kind, peer, x, training):
    hidden, layers = peer.hidden_size, peer.num_layers
    model = model_helper.ModelHelper()
    layer = rnn_cell.LSTM if kind == "LSTM" else partial(rnn_cell.GRU, linear_before_reset=True)
    states = ["zeros"] * layers * (1 + (kind == "LSTM"))
    y, *_ = layer(model, "x", None, states, x.shape[2], [hidden] * layers, "rnn", forward_only=not training)
    results = [y]
    if training:
        gradients = model.AddGradientOperators([y])
        results = [gradients[name] for name in ("x", *model.params)]
    model.net.AddExternalOutput(*results)
    ws = workspace.Workspace()
    for blob, array in (parameters(kind, peer, layers) | {"x": x, "zeros": np.zeros(hidden, "f")}).items():
        ws.feed(blob, array)
    name = ws.create_net(model.net).name

    def run():
        ws.feed("x", x)
        ws.nets[name].run()
        return ws.fetch(results[0])

    return run


def in_pytorch(peer, x, training):
    with torch.set_grad_enabled(training):
        given = torch.from_numpy(x).requires_grad_(training)
        y, _ = peer(given)
        return (torch.autograd.grad(y.sum(), [given, *peer.parameters()])[0] if training else y).numpy()


def tables():
    torch.set_num_threads(get_num_threads())
    found = []
    for training in (False, True):
        results = {}
        for kind in ("LSTM", "GRU"):
            for steps, batch, inputs, hidden, layers in SIZES:
                peer = getattr(torch.nn, kind)(inputs, hidden, layers)
                x = np.random.default_rng(0).standard_normal((steps, batch, inputs), "f")
                runs = {"minifw": in_minifw(kind, peer, x, training), "PyTorch": partial(in_pytorch, peer, x, training)}
                check_close(kind, *(run() for run in runs.values()))
                results[f"{kind}, {layers} x {hidden}, {steps} steps, batch {batch}"] = race(runs)
        found.append(table("With gradients" if training else "Forward", results))
    return "\n\n".join(found)


if __name__ == "__main__":
    print(tables())
