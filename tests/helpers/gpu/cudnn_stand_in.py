"""A stand-in for cuDNN's frontend, which computes a graph from its sizes and strides with the naive reference.

Its plans have cuDNN's numerical notes, and behave so. The first rounds float32 to TF32, and the last is wrong.
"""

from enum import Enum

import numpy as np

from helpers.convolution_reference import Convolution
from helpers.gpu import cuda_stand_in as cuda
from helpers.gpu.gpu_emulator import to_tf32

data_type = Enum("data_type", {"HALF": "f2", "FLOAT": "f4"})
heur_mode = Enum("heur_mode", "A FALLBACK")
numerical_note = Enum("numerical_note", "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION NONDETERMINISTIC")
PLANS = {"tensor cores": numerical_note.TENSOR_CORE, "atomics": numerical_note.NONDETERMINISTIC, "plain": 0, "wrong": 0}
WORKSPACE_BYTES = 1000
_handles = [None]


class cudnnGraphNotSupportedError(Exception):
    pass


def backend_version():
    return 91000


def create_handle():
    _handles.append({"gpu": cuda.current_gpu(), "stream": 0})
    return len(_handles) - 1


def set_stream(handle, stream):
    _handles[handle]["stream"] = stream


class tensor:
    def __init__(self, dim=None, stride=None, uid=None):
        self.dim, self.stride, self.uid, self.is_output = dim, stride, uid, False

    def _setter(name):
        return lambda self, value: setattr(self, name, value) or self

    set_dim, set_stride, set_uid, set_output = map(_setter, ("dim", "stride", "uid", "is_output"))


class pygraph:
    STEPS = ("validate", "build_operation_graph", "create_execution_plans", "check_support")

    def __init__(self, *, io_data_type, compute_data_type, handle):
        self.dtype, self.done, self.barred, self.built = io_data_type.value, [], [], set()

    def tensor(self, dim, stride, *, uid):
        return tensor(dim, stride, uid)

    def _pass(kind):
        def add(self, a, b, *, pre_padding, post_padding, stride, dilation):
            assert len(stride) in (2, 3) and min(pre_padding) >= 0 and pre_padding == post_padding
            self.kind, self.tensors = kind, (a, b, tensor())
            self.geometry = stride, pre_padding + post_padding, dilation
            return self.tensors[2]

        return add

    conv_fprop, conv_dgrad, conv_wgrad = map(_pass, ("xwy", "ywx", "xyw"))

    def _step(name):
        def take(self, *_):
            self.done.append(name)
            assert tuple(self.done) == self.STEPS[: len(self.done)] and self.tensors[2].is_output

        return take

    validate, build_operation_graph, create_execution_plans, check_support = map(_step, STEPS)

    def deselect_numeric_notes(self, notes):
        assert self.done[-1] == "create_execution_plans"
        self.barred += notes

    def deselect_workspace_greater_than(self, nbytes):
        assert nbytes >= WORKSPACE_BYTES

    def get_execution_plan_count(self):
        return len(PLANS)

    def get_plan_name_at_index(self, index):
        return list(PLANS)[index]

    def build_plan_at_index(self, index):
        if list(PLANS.values())[index] in self.barred:
            raise cudnnGraphNotSupportedError("Deselecting execution plan")
        self.built.add(index)

    def get_workspace_size_plan_at_index(self, index):
        assert index in self.built
        return WORKSPACE_BYTES

    def execute_plan_at_index(self, tensor_to_device_buffer, workspace, index, handle):
        pointers, plan = tensor_to_device_buffer, self.get_plan_name_at_index(index)
        assert index in self.built and _handles[handle]["gpu"] == cuda.current_gpu()
        assert all(type(x) is int and x % 16 == 0 for x in (*pointers.values(), workspace))

        def work():
            cuda.memory_at(workspace, WORKSPACE_BYTES)[:] = 255
            *operands, out = (cuda.strided_at(pointers[t.uid], self.dtype, t.dim, t.stride) for t in self.tensors)
            if plan == "tensor cores" and self.dtype == "f4":
                operands = map(to_tf32, operands)
            arrays = dict(zip(self.kind, (*operands, np.zeros(out.shape)), strict=True))
            x, w, y = (arrays[name] for name in "xwy")
            reference = Convolution(*self.geometry, group=x.shape[1] // w.shape[1])
            assert reference.output_shape(x, w) == y.shape
            if plan != "wrong":
                result = self.kind[2]
                out[...] = reference.forward(x, w) if result == "y" else reference.gradients(x, w, y)[result == "w"]

        cuda.queue(work, _handles[handle]["stream"])
