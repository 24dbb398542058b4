"""Models of one ONNX node with free sizes, imported once and compared with onnxruntime."""

import numpy as np
import pytest

onnx, onnxruntime = map(pytest.importorskip, ["onnx", "onnxruntime"])

from minifw.io.onnx import from_onnx  # noqa: E402
from minifw.workspace import Predictor, Workspace  # noqa: E402


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f4")


def _dims(kind, x):
    """onnxruntime needs to know how many sizes a Resize gets."""
    return x.shape if kind == "Resize" and x.ndim == 1 else [None] * x.ndim


class Node:
    """`inputs` give ranks and types, and None leaves one out. Those numbered in `constants` become initializers."""

    def __init__(self, kind, inputs, outputs=1, constants=(), opset=22, **attributes):
        helper = onnx.helper
        self.names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        arrays = {name: np.asarray(x) for name, x in zip(self.names, inputs, strict=True) if name}
        stored = {name: arrays.pop(name) for name in (self.names[i] for i in constants) if name}
        self.fed = [*arrays]
        results = [f"y{i}" for i in range(outputs)]
        graph = helper.make_graph(
            [helper.make_node(kind, self.names, results, **attributes)],
            kind,
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), _dims(kind, x))
                for name, x in arrays.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in results],
            [onnx.numpy_helper.from_array(x, name) for name, x in stored.items()],
        )
        self.model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
        self.init_net, self.net = from_onnx(self.model)
        self.predictor = Predictor(self.init_net, self.net)

    def feed(self, inputs):
        return {name: np.asarray(x) for name, x in zip(self.names, inputs, strict=False) if name in self.fed}

    def on_definitions(self, *inputs):
        (ws := Workspace()).run(self.init_net)
        for name, x in self.feed(inputs).items():
            ws.feed(name, x)
        ws.run(self.net)
        return [ws.fetch(name) for name in self.net.external_output]

    def on_kernels(self, *inputs):
        return self.predictor.run([*self.feed(inputs).values()])

    def in_onnxruntime(self, *inputs):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        return onnxruntime.InferenceSession(self.model.SerializeToString(), options).run(None, self.feed(inputs))

    def check(self, *inputs, compiled=True, expected=None):
        expected = expected or self.in_onnxruntime(*inputs)
        for run in [self.on_definitions, self.on_kernels][: 1 + compiled]:
            for y, wanted in zip(run(*inputs), expected, strict=True):
                label = f"{run.__name__} at {np.shape(inputs[0])}"
                np.testing.assert_allclose(y, wanted, rtol=1e-5, atol=2e-5, strict=True, err_msg=label)


def check_node(kind, *runs, **options):
    """Each run is a list of inputs. Only the first is also compiled, to keep the tests quick."""
    node = Node(kind, runs[0], **options)
    for inputs in runs:
        node.check(*inputs, compiled=inputs is runs[0])
    return node
