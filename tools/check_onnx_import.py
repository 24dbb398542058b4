"""Export each net of torch_convnets.py with both of PyTorch's exporters, import it, and compare results and gradients.

It needs torch, onnx and onnxscript.
"""

import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch_convnets import FAMILIES, build

from minifw import core, workspace
from minifw.io.onnx import from_onnx

EXPORTERS = {
    "TorchScript, opset 9": {"dynamo": False, "opset_version": 9},
    "TorchScript, opset 11, free batch": {"dynamo": False, "opset_version": 11, "dynamic_axes": {"x": {0: "n"}}},
    "TorchScript, opset 17, free sizes": {
        "dynamo": False,
        "opset_version": 17,
        "dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}},
    },
    "torch.export": {"dynamo": True},
    "torch.export, free batch": {"dynamo": True, "dynamic_shapes": ({0: "n"},)},
}
INEXPRESSIBLE = {("U-Net, bilinear", "TorchScript, opset 9"), ("U-Net, aligned", "TorchScript, opset 9")}
"""Opset 9 places bilinear pixels in neither of PyTorch's two ways."""


def errors(module, x, path):
    """The relative errors of the output and of the input's gradient, and the imported operators."""
    init_net, predict_net = from_onnx(path)
    [y] = workspace.Predictor(init_net, predict_net).run([x.detach().numpy()])
    net, ws, expected = core.Net(predict_net), workspace.Workspace(), module(x)
    gradients = net.AddGradientOperators([net.SumElements(net.Sqr(predict_net.external_output[0], "squares"), "loss")])
    ws.run(init_net)
    ws.feed("x", x.detach().numpy())
    ws.run(net)
    pairs = [(y, expected), (ws.fetch(gradients["x"]), *torch.autograd.grad(expected.square().sum(), x))]
    found = [np.linalg.norm(ours - theirs.detach().numpy()) / theirs.norm().item() for ours, theirs in pairs]
    return *found, Counter(op.type for op in predict_net.op)


def main(path):
    failed = False
    for family in FAMILIES:
        module, x = build(family), torch.randn(2, 3, 54, 54, requires_grad=True)
        for name, options in EXPORTERS.items():
            if (family, name) not in INEXPRESSIBLE:
                torch.onnx.export(module, (x.detach(),), path, input_names=["x"], verbose=False, **options)
                forward, backward, ops = errors(module, x, path)
                failed |= not (forward < 1e-5 and backward < 1e-3)
                print(
                    f"{family:18} {name:34} {forward:.0e} {backward:.0e} ", *(f"{n} {kind}" for kind, n in ops.items())
                )
    return failed


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch, "model.onnx")))
