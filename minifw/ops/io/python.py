"""Operators that call a user's Python function."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minifw.ops.context import Blobs, Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.io.python_functions import functions_of, lease_of
from minifw.ops.io.saved_blobs import device_holding
from minifw.ops.schema import Operator
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.proto.tensors import dtype_of
from minifw.refusals import Refusal, refuse_or_ignore, require
from minifw.tensor_types import FLOAT32, Array


class Tensor:
    """What the function gets for each blob. `data` is a writable NumPy copy, for an output of its previous value."""

    def __init__(self, name: str, blobs: Blobs, value: Any = None) -> None:
        self.name = name
        self.value = value
        self._blobs = blobs
        self.dtype: np.dtype[Any] = FLOAT32

    @property
    def data(self) -> Any:
        if self.value is None:
            self.value = self._blobs.fetch(self.name) if self._blobs.has_value(self.name) else np.zeros(0, self.dtype)
        return self.value

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(np.shape(self.data))

    def fetch(self) -> Any:
        return self.data

    def feed(self, value: Any) -> None:
        self.value = value if isinstance(value, str | bytes) else np.array(value)

    def reshape(self, shape: Sequence[int]) -> None:
        """Make room for a result. The elements stay if their number does."""
        kept = self.value is not None and self.value.size == np.prod(shape)
        self.value = self.value.reshape(shape) if kept else np.zeros(shape, getattr(self.value, "dtype", self.dtype))

    def init(self, shape: Sequence[int], data_type: int) -> None:
        self.value = np.zeros(shape, dtype_of(data_type))


def _snapshot(value: Any) -> Any:
    """Equal before and after, exactly if nothing was written."""
    return (value.shape, value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else value


class Python(
    Operator,
    inputs="X*",
    outputs="Y*",
    in_place="*",
    opaque_inputs="X",
    any_device="X",
    effect=True,
    writes_inputs=True,
):
    """Calls the function that was given to `net.Python`, with a list of inputs and a list of outputs to fill.

    What it writes to an input becomes that blob's value. If and While list as `read_only_inputs` those that they do
    not pass on, and a write to one of them is refused.
    """

    token: str
    grad_output_indices: tuple[int, ...] = ()
    grad_input_indices: tuple[int, ...] = ()
    read_only_inputs: tuple[int, ...] = ()

    def check(self) -> None:
        # As a named attribute, the lease would be freed before `definition`, whose token would then keep the functions.
        vars(self)["_lease"] = lease_of(self.token)
        functions_of(self.token)

    @property
    def reads_workspace(self) -> bool:
        return functions_of(self.token).pass_workspace

    def forward(self, ctx: Context, *arrays: Array) -> list[Array]:
        assert ctx.blobs is not None
        op = ctx.definition
        inputs = {name: Tensor(name, ctx.blobs, ctx.blobs.fetch(name)) for name in op.input}
        outputs = [inputs.get(name) or Tensor(name, ctx.blobs) for name in op.output]
        before = {name: _snapshot(x.value) for name, x in inputs.items() if name not in op.output}
        workspace = [ctx.blobs] if self.reads_workspace else []
        self.call([inputs[name] for name in op.input], outputs, *workspace)
        for i, (name, x) in enumerate(zip(op.input, arrays, strict=True)):
            if name in before and _snapshot(inputs[name].value) != before[name]:
                problem = f"within If or While, a function that writes to {name!r} must also have it as an output"
                require(i not in self.read_only_inputs, problem)
                ctx.blobs.feed(name, inputs[name].value, device_holding(x) if hasattr(x, "shape") else None)
        for y in outputs:
            if y.value is not None:
                ctx.blobs.feed(y.name, y.value)
        on_gpu = ctx.xp is not np
        return [ctx.xp.asarray(y.value) if on_gpu and isinstance(y.value, np.ndarray) else None for y in outputs]

    def call(self, inputs: list[Tensor], outputs: list[Tensor], *workspace: Blobs) -> None:
        functions_of(self.token).forward(inputs, outputs, *workspace)
        for y in outputs:
            if not workspace and y.value is None:
                refuse_or_ignore(f"the Python function did not fill the output {y.name!r}")

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        require(functions_of(self.token).gradient, "it has no gradient; give net.Python a grad_f")
        dy = map(g.dy, _chosen(self.grad_output_indices, self.n_outputs))
        dx = map(g.dx, _chosen(self.grad_input_indices, self.n_inputs))
        return [g.op("PythonGradient", [*g.inputs, *g.outputs, *dy], list(dx))]


def _chosen(indices: tuple[int, ...], count: int) -> Sequence[int]:
    require(all(0 <= i < count for i in indices), f"the gradient indices {indices} must be from 0 to {count - 1}")
    return indices or range(count)


class PythonGradient(Python):
    """Calls the `grad_f` that was given to `net.Python`. Each gradient must have its input's shape."""

    def call(self, inputs: list[Tensor], outputs: list[Tensor], *workspace: Blobs) -> None:
        if (gradient := functions_of(self.token).gradient) is None:
            raise Refusal("net.Python was given no grad_f")
        sources = [inputs[i] for i in _chosen(self.grad_input_indices or (*range(len(outputs)),), len(inputs))]
        require(len(sources) == len(outputs), f"it needs an output for each of {len(sources)} gradients")
        shapes = [x.shape for x in sources]
        for x, dx in zip(sources, outputs, strict=True):
            dx.dtype = x.data.dtype if np.asarray(x.data).dtype.kind == "f" else FLOAT32
        gradient(inputs, outputs, *workspace)
        for x, shape, dx in zip(sources, shapes, outputs, strict=True):
            require(dx.value is not None, f"grad_f did not fill the gradient of {x.name!r}")
            require(dx.shape == shape, f"the gradient of {x.name!r} needs the shape {shape}; grad_f gave {dx.shape}")

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        raise Refusal("it has no gradient")
