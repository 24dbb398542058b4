"""One PyTorch model on each inference runtime, in float32, as functions from a NumPy array to a NumPy array."""

import copy
import io
import warnings

import torch
from peers import on_onnxruntime, on_openvino

import minifw
from minifw import workspace
from minifw.system.threads import get_num_threads


def exported(model, x):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, torch.from_numpy(x), file := io.BytesIO(), dynamo=False, input_names=["data"])
    return file.getvalue()


class _TakingData(torch.nn.Module):
    """The name of its argument becomes that of the net's input."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, data):
        return self.model(data)


def nets(model, x):
    """(init_net, predict_net), from the blob "data" to the blob "output"."""
    return minifw.from_torch(_TakingData(model), torch.from_numpy(x))


def weights_of(init_net):
    ws = workspace.Workspace()
    ws.run(init_net)
    return {name: ws.fetch(name) for name in ws.names()}


def on_minifw(model, x):
    predictor = workspace.Predictor(*nets(model, x))
    return lambda x: predictor.run([x])[0]


def on_peers(model, x):
    onnx_model = exported(model, x)
    return {
        "OpenVINO": on_openvino(onnx_model, get_num_threads()),
        "onnxruntime": on_onnxruntime(onnx_model, get_num_threads()),
    }


def frozen(model, example):
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        return torch.jit.optimize_for_inference(torch.jit.trace(model, example))


def on_pytorch(model, x=None):
    """Channels-last, and with an example input also frozen, which folds batch norm and packs the weights."""
    torch.set_num_threads(get_num_threads())
    model = copy.deepcopy(model).to(memory_format=torch.channels_last)

    def tensor(x):
        return torch.from_numpy(x).contiguous(memory_format=torch.channels_last) if x.ndim == 4 else torch.from_numpy(x)

    if x is not None:
        model = frozen(model, tensor(x))
    return torch.inference_mode()(lambda x: model(tensor(x)).numpy())
