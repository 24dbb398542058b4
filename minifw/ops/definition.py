"""Calling an operator's shape rule and its definition, as the traits of its schema promise."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from minifw.ops.context import Context, NewRows
from minifw.ops.schema import Operator
from minifw.refusals import Refusal
from minifw.tensor_types import FLOAT16, FLOAT32, OPAQUE, Array, ArrayModule, TensorType


def known_elements(x: TensorType) -> Array:
    return np.array(x.value, x.dtype).reshape(x.shape)


def output_types(op: Operator, inputs: Sequence[TensorType]) -> Sequence[TensorType]:
    """A rule sees elements only where its schema says so. Otherwise it could pass on ones that it has outdated."""
    reads = op.inputs_in(f"{op.traits.shape_inputs} {op.traits.tensors_or_shapes}")
    given = [x if read or x.value is None else replace(x, value=None) for x, read in zip(inputs, reads, strict=True)]
    types = op.infer(*given)
    if len(types) < op.n_outputs:
        raise Refusal(f"it gives {len(types)} outputs here; {op.n_outputs} are named")
    return types[: op.n_outputs]


class TypedDefinition:
    """Calls `forward` on inputs of known types, and holds its results to the shape rule."""

    def __init__(self, op: Operator, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> None:
        self.op = op
        self.input_types = inputs
        self.types = outputs
        traits = op.traits
        described = op.inputs_in(traits.shape_inputs)
        self.known = [(i, known_elements(x)) for i, x in enumerate(inputs) if described[i]]
        tables = op.inputs_in(traits.tables)
        halves = (i for i, x in enumerate(inputs) if x.dtype == FLOAT16 and not tables[i])
        self.widened = list(halves) if traits.widens else []

    def __call__(self, xp: ArrayModule, arrays: list[Array]) -> list[Array]:
        """From one array for each input, and then a random operator's key, to one for each output."""
        op = self.op
        key = xp.asarray(arrays.pop()) if op.traits.random else None
        context = Context(xp, op.definition, self.types, key, inputs=self.input_types)
        for i in self.widened:
            arrays[i] = arrays[i].astype(FLOAT32)
        for i, array in self.known:
            arrays[i] = array
        results = op.forward(context, *arrays)
        if not isinstance(results, list | tuple):
            raise Refusal(f"its definition must return a list of arrays; got {type(results).__name__}")
        return [self._checked(i, results) for i in range(len(self.types))]

    def _checked(self, i: int, results: Sequence[Array]) -> Array:
        wanted = self.types[i]
        if wanted.value is not None:
            return known_elements(wanted)
        if i >= len(results):
            raise Refusal(f"its definition gave {len(results)} outputs; {len(self.types)} are named")
        y = results[i]
        if wanted is OPAQUE or isinstance(y, NewRows):
            return y
        if not hasattr(y, "shape"):
            y = np.asarray(y, wanted.dtype)
        if y.shape != wanted.shape:
            raise Refusal(f"its definition gave output {i} the shape {y.shape}, but its shape rule {wanted.shape}")
        return y if y.dtype == wanted.dtype else y.astype(wanted.dtype)
