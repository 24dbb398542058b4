"""Where Int8 blobs come from, and the way back to floats."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from minifw.ops.arguments import is_list
from minifw.ops.context import Context
from minifw.ops.math.unary import Unary
from minifw.ops.quantized.int8.family import Int8Operator, to_bytes, to_reals
from minifw.ops.quantized.int8.tensors import checked_quantization
from minifw.ops.quantized.linear import require_type
from minifw.ops.schema import Operator
from minifw.ops.tensor.fills import Fill, converted_list
from minifw.refusals import Refusal, require
from minifw.tensor_types import FLOAT32, INT32, UINT8, Array, TensorType


class Int8Quantize(Int8Operator, Unary):
    """The Int8 blob round(X / Y_scale) + Y_zero_point, with ties to even, saturated to uint8. NaN gives 0."""

    def check_input(self, port: str, x: TensorType) -> None:
        require_type(port, x, [FLOAT32])

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        return [to_bytes(ctx.xp, inputs[0], ctx.outputs[0])]


class Int8Dequantize(Operator, inputs="X", outputs="Y", int8_inputs="X", rows="X"):
    """The float32 numbers that an Int8 blob stands for: (X - zero_point) * scale."""

    def infer(self, x: TensorType) -> list[TensorType]:
        return [TensorType(x.shape, FLOAT32)]

    def forward(self, ctx: Context, x: Array) -> list[Array]:
        return [to_reals(x, ctx.inputs[0])]


class Int8Fill(Fill, abstract=True, inputs="", in_place="", any_device=""):
    values: Any = ()
    Y_scale: float = 1.0
    Y_zero_point: int = 0

    def check(self) -> None:
        super().check()
        self.vector = self.read_vector()
        self.stated = checked_quantization(self.vector.dtype, self.Y_scale, self.Y_zero_point)

    def read_vector(self) -> Array:
        raise NotImplementedError

    def infer(self) -> list[TensorType]:
        shape = self.filled_shape(None)
        count = self.vector.size
        require(prod(shape) == count, f"the shape {shape} needs {prod(shape)} values; got {count}")
        return [TensorType(shape, self.vector.dtype, quantization=self.stated)]

    def forward(self, ctx: Context) -> list[Array]:
        return [ctx.xp.asarray(self.vector.reshape(ctx.outputs[0].shape))]

    def work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        """No work: the values are handed over as they are."""
        return 0


class Int8GivenTensorFill(Int8Fill):
    """An Int8 blob of that `shape`, `Y_scale` and `Y_zero_point`, whose bytes are those of the string `values`."""

    values: bytes = b""

    def read_vector(self) -> Array:
        return np.frombuffer(self.values, UINT8)


class Int8GivenIntTensorFill(Int8Fill):
    """Int8GivenTensorFill for a bias, whose `values` are a list of int32."""

    def read_vector(self) -> Array:
        if not is_list(self.values):
            raise Refusal(f"argument 'values' must be a list; got {self.values!r:.80}")
        return converted_list("values", self.values, INT32)
