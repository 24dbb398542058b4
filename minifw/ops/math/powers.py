"""Powers of floats and of integers."""

import numpy as np

from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.math.binary import Binary, BinaryGradient
from minifw.ops.shape_rules import FLOATS, NUMBERS, require_kind, same_type
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import require
from minifw.tensor_types import FLOAT64, INT64, UINT64, Array, ArrayModule, TensorType


def _is_odd(b: Array) -> Array:
    return (b & 1) == 1


def _float_power(xp: ArrayModule, a: Array, b: Array) -> Array:
    if b.dtype.kind == "f":
        return xp.power(a, b)
    # A large exponent would lose its last bit as a float, and with it the result's sign. 1 / a tells -0 from 0.
    size = xp.power(xp.abs(a), b.astype(a.dtype))
    return xp.where(_is_odd(b) & ((a < 0) | (1 / a < 0)), -size, size)


def _integer_power(ctx: Context, a: Array, b: Array) -> Array:
    """It wraps around as products do. Only 1 and -1 have negative powers that are not rounded to 0."""
    xp = ctx.xp
    ctx.insist((a != 0) | (b >= 0), lambda: "A holds a 0, which as an integer has no negative power")
    y = xp.power(a.astype(UINT64), b.astype(UINT64)).astype(a.dtype)
    return xp.where((b >= 0) | (xp.abs(a) == 1), y, 0)


def _truncated_power(ctx: Context, a: Array, b: Array) -> Array:
    """CUDA's power is off by up to two units in the last place, which would take the root of 9 down to 2."""
    xp = ctx.xp
    b = b.astype(FLOAT64)
    y = xp.power(a.astype(FLOAT64), b)
    may_be_whole = b * 64 == xp.floor(b * 64)  # no integer but 0 and 1 has a higher root that is whole
    y = xp.where(may_be_whole & (xp.abs(y - xp.rint(y)) <= xp.abs(y) * 2.0**-51), xp.rint(y), y)
    limits = np.iinfo(a.dtype)
    ctx.insist((y >= float(limits.min)) & (y < float(limits.max + 1)), lambda: f"a power does not fit {a.dtype}")
    return y


class Pow(Binary, inputs="A B?"):
    """Y = A to the power of the argument `exponent`, or of B, broadcast as in Add.

    B may have another type than A, and with B, A may hold integers. Y has A's type, and integers round towards zero.
    """

    exponent: float | None = None

    def check(self) -> None:
        super().check()
        has_b = self.n_inputs == 2
        require((self.exponent is None) == has_b, "it needs either the argument 'exponent' or input B, but not both")

    def f(self, ctx: Context, a: Array, b: Array) -> Array:
        if a.dtype.kind == "f":
            return _float_power(ctx.xp, a, b)
        return (_truncated_power if b.dtype.kind == "f" else _integer_power)(ctx, a, b)

    def infer(self, a: TensorType, b: TensorType | None = None) -> list[TensorType]:
        if b is None:
            return [same_type(FLOATS, a)]
        require_kind("B", b, NUMBERS)
        return super().infer(a, TensorType(b.shape, a.dtype))

    def forward(self, ctx: Context, a: Array, b: Array = None) -> list[Array]:
        return [a**self.exponent] if b is None else super().forward(ctx, a, b)

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        if self.exponent is None:
            return [g.op("PowGradient", [g.dy(), g.x(0), g.x(1), g.outputs[0]], [g.dx(0), g.dx(1)])]
        if self.exponent == 0:
            return [g.op("ConstantFill", [g.dy()], [g.dx()], inherit=False, value=0.0)]
        power = f"_{g.dx()}_power"
        return [
            g.op("Pow", [g.x()], [power], inherit=False, exponent=self.exponent - 1),
            g.op("Mul", [power, g.dy()], [g.dx()], inherit=False),
            g.op("Scale", [g.dx()], [g.dx()], inherit=False, scale=self.exponent),
        ]


class PowGradient(BinaryGradient, inputs="dY A B Y"):
    """dA = dY * B * A^(B - 1) and dB = dY * Y * log(A), summed as in AddGradient. Integers in B get zeros."""

    def infer(self, dy: TensorType, a: TensorType, b: TensorType, *y: TensorType) -> list[TensorType]:
        require_kind("B", b, NUMBERS)
        super().infer(dy, a, TensorType(b.shape, a.dtype), *y)
        return [a, b]

    def df(self, xp: ArrayModule, dy: Array, a: Array, b: Array, *y: Array) -> tuple[Array, Array]:
        is_real = b.dtype.kind == "f"
        lowered = b - 1 if is_real else b.astype(INT64) - 1
        da = xp.where(b == 0, 0, dy * b.astype(a.dtype) * _float_power(xp, a, lowered))
        db = xp.where(a == 0, 0, dy * y[0] * xp.log(a)) if is_real else xp.zeros_like(dy)
        return da, db
