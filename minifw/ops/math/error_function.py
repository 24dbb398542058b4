"""The error function, in which older ONNX models spell Gelu."""

import math

from minifw.ops.math.series import NormalTail
from minifw.ops.math.unary import Unary
from minifw.tensor_types import Array, ArrayModule


class Erf(Unary, reads="X dY"):
    """Y = 2 / sqrt(pi) * the integral of exp(-t * t) from 0 to X."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        # Near 0 the difference would lose its digits, so Taylor's series takes over.
        series = x * (1 + x * x * (-1 / 3 + x * x * (1 / 10 - x * x / 42))) * (2 / math.sqrt(math.pi))
        z = x * math.sqrt(2)
        return xp.where(xp.abs(x) < 0.05, series, 2 * NormalTail.at(xp, z).below(xp, z) - 1)

    def df(self, xp: ArrayModule, x: Array, dy: Array) -> Array:
        """dX = dY * 2 / sqrt(pi) * exp(-X * X)."""
        return dy * xp.exp(-x * x) * (2 / math.sqrt(math.pi))
