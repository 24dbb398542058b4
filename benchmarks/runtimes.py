"""One PyTorch model on each inference runtime, in float32, as functions from a NumPy array to a NumPy array."""

import copy
import io
import warnings

import torch
from peers import on_onnxruntime, on_openvino
from translate import translate

from minifw import core, workspace
from minifw.backends.cpu.threads import get_num_threads


def exported(model, x):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, torch.from_numpy(x), file := io.BytesIO(), dynamo=False, input_names=["data"])
    return file.getvalue()


def nets(model):
    """(init_net, predict_net)."""
    net, output, weights = translate(model, is_test=True)
    init = core.Net("init")
    for name, array in weights.items():
        init.GivenTensorFill([], name, shape=array.shape, values=array)
    net.AddExternalInput("data")
    net.AddExternalOutput(output)
    return init.Proto(), net.Proto()


def on_minifw(model):
    predictor = workspace.Predictor(*nets(model), inputs=["data"])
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
