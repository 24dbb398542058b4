"""What the Int8 operators share. Most are a float operator, whose arguments and geometry they inherit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, cast

import numpy as np

from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.quantized.int8.fixed_point import step_ratio
from minifw.ops.quantized.int8.tensors import checked_quantization
from minifw.ops.quantized.linear import dequantized, quantized, require_type
from minifw.ops.schema import Operator
from minifw.refusals import require
from minifw.tensor_types import FLOAT32, UINT8, Array, ArrayModule, Quantization, TensorType


def quantization_of(x: TensorType) -> Quantization:
    """Of an input among the `int8_inputs`, or of an output."""
    assert x.quantization
    return x.quantization


def _scale_of(x: TensorType) -> Array:
    return np.float32(quantization_of(x).scale)


def zero_of(x: TensorType) -> Array:
    """A NumPy scalar, so that what follows from it alone is not traced."""
    return x.dtype.type(quantization_of(x).zero_point)


def to_reals(x: Array, kind: TensorType) -> Array:
    return dequantized(x, _scale_of(kind), zero_of(kind))


def to_bytes(xp: ArrayModule, x: Array, kind: TensorType, by_reciprocal: bool = False) -> Array:
    return quantized(xp, x, _scale_of(kind), zero_of(kind), by_reciprocal)


class Int8Operator(Operator, abstract=True):
    """It comes before its float operator among the bases, and passes that one's shape rule the inputs as floats."""

    Y_scale: float = 1.0
    Y_zero_point: int = 0

    rectifies: ClassVar[bool] = False
    """Its name ends in Relu."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Its traits are those of its last base, where they would be those of its first."""
        last = cast(type[Operator], cls.__bases__[-1])
        cls.traits = replace(last.traits, int8_inputs=cls.traits.int8_inputs)
        super().__init_subclass__(**keywords)

    def check(self) -> None:
        super().check()
        self.stated = checked_quantization(UINT8, self.Y_scale, self.Y_zero_point)

    @property
    def least_byte(self) -> int:
        return self.Y_zero_point if self.rectifies else 0

    def infer(self, *inputs: Any, **_: Any) -> list[TensorType]:
        for port, x in zip(self.input_ports, inputs, strict=True):
            self.check_input(port, x)
        y, *others = super().infer(*(TensorType(x.shape, FLOAT32) if x.quantization else x for x in inputs))
        return [replace(y, dtype=UINT8, quantization=self.output_quantization(inputs)), *others]

    def check_input(self, port: str, x: TensorType) -> None:
        if x.quantization:
            require_type(port, x, [UINT8])

    def output_quantization(self, inputs: Sequence[TensorType]) -> Quantization:
        return self.stated

    def gradient(self, g: GradientMaker) -> Any:
        return Operator.gradient(self, g)


class Rescaling(Int8Operator, abstract=True, int8_inputs="X"):
    """It takes the steps of each input to those of Y, so their scales must not be too far apart."""

    def output_quantization(self, inputs: Sequence[TensorType]) -> Quantization:
        for x in inputs:
            step_ratio(quantization_of(x).scale, over=self.Y_scale)
        return self.stated


class OnReals(Int8Operator, abstract=True, int8_inputs="X"):
    """The float operator's result for the numbers that X stands for, rounded to bytes."""

    def forward(self, ctx: Context, x: Array, *others: Array) -> list[Array]:
        y, *_ = super().forward(ctx, to_reals(x, ctx.inputs[0]), *others)
        return [to_bytes(ctx.xp, y, ctx.outputs[0], by_reciprocal=True)]


class OnBytes(Int8Operator, abstract=True, int8_inputs="X"):
    """The float operator on the bytes themselves, which it moves or picks. They keep their scale and zero point."""

    def output_quantization(self, inputs: Sequence[TensorType]) -> Quantization:
        kept, *others = (x.quantization for x in inputs if x.quantization)
        for other in others:
            require(other == kept, f"its inputs must be quantised alike; got {kept}, and {other}")
        if {"Y_scale", "Y_zero_point"} & vars(self).keys():
            require(self.stated == kept, f"Y keeps X's {kept}, but its arguments state the {self.stated}")
        return kept
