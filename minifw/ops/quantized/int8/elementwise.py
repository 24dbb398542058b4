"""Sums and activations of Int8 blobs."""

import numpy as np

from minifw.ops.context import Context
from minifw.ops.math.sums import Sum
from minifw.ops.nn.activations import LeakyRelu, Relu, Sigmoid
from minifw.ops.nn.softmax import Softmax
from minifw.ops.quantized.int8.family import OnBytes, OnReals, Rescaling, quantization_of, zero_of
from minifw.ops.quantized.int8.fixed_point import step_ratio, summed
from minifw.ops.quantized.linear import dequantized, quantized
from minifw.tensor_types import Array

_PROBABILITY_SCALE = 1 / 256


class Int8Sum(Rescaling, Sum):
    """The sum of Int8 blobs of one shape, each with its own scale, as one with `Y_scale` and `Y_zero_point`."""

    def forward(self, ctx: Context, *xs: Array) -> list[Array]:
        return [summed(ctx.xp, xs, [*map(quantization_of, ctx.inputs)], self.stated, self.least_byte)]


class Int8SumRelu(Int8Sum):
    """Int8Sum, and then Relu."""

    rectifies = True


class Int8Add(Int8Sum, inputs="A B", int8_inputs="A B", in_place="A:Y B:Y", rows="A B"):
    """Int8Sum of two blobs."""


class Int8AddRelu(Int8Add):
    """Int8Add, and then Relu."""

    rectifies = True


class Int8Relu(OnBytes, Relu):
    """Relu of an Int8 blob, which keeps its scale and zero point."""

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        return [ctx.xp.maximum(inputs[0], zero_of(ctx.outputs[0]))]


class Int8LeakyRelu(Rescaling, LeakyRelu):
    """LeakyRelu of an Int8 blob, as one with `Y_scale` and `Y_zero_point`."""

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        """In steps of Y, as Caffe2 rounds it."""
        xp = ctx.xp
        [x] = ctx.inputs
        ratio = step_ratio(quantization_of(x).scale, over=self.Y_scale)
        steps = dequantized(inputs[0], np.float32(ratio), zero_of(x))
        return [quantized(xp, self.f(xp, steps), np.float32(1), zero_of(ctx.outputs[0]))]


class Int8Sigmoid(OnReals, Sigmoid):
    """Sigmoid of an Int8 blob. Caffe2 takes only the defaults of `Y_scale` and `Y_zero_point`, 1/256 and 0."""

    Y_scale = _PROBABILITY_SCALE


class Int8Softmax(OnReals, Softmax):
    """Softmax of an Int8 blob. `Y_scale` and `Y_zero_point` are as in Int8Sigmoid."""

    Y_scale = _PROBABILITY_SCALE
