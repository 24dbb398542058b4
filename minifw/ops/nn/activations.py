"""Activation functions."""

import math

from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.math.series import NormalTail
from minifw.ops.math.unary import Unary
from minifw.ops.shape_rules import NUMBERS
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import require
from minifw.tensor_types import Array, ArrayModule


def sigmoid(xp: ArrayModule, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


def softplus(xp: ArrayModule, x: Array) -> Array:
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))


class Relu(Unary, reads="Y dY"):
    """Y = max(X, 0)."""

    kinds = NUMBERS

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.maximum(x, 0)

    def df(self, xp: ArrayModule, y: Array, dy: Array) -> Array:
        """dX = dY where Y > 0, else 0."""
        return xp.where(y > 0, dy, 0)


class ReluN(Unary, reads="Y dY"):
    """Y = X, clipped to [0, n]."""

    n: float = 6.0

    def check(self) -> None:
        require(self.n > 0, f"n must be above 0; got {self.n}")

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.minimum(xp.maximum(x, 0), self.n)

    def df(self, xp: ArrayModule, y: Array, dy: Array) -> Array:
        """dX = dY where 0 < Y < n, else 0."""
        return xp.where((y > 0) & (y < self.n), dy, 0)


class ThresholdedRelu(Unary, reads="Y dY"):
    """Y = 0 where X <= alpha, else X."""

    alpha: float = 1.0

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.where(x <= self.alpha, 0, x)

    def df(self, xp: ArrayModule, y: Array, dy: Array) -> Array:
        """dX = dY where Y is not 0, else 0."""
        return xp.where(y == 0, 0, dy)


class _Leaky(Unary):
    """An activation that is `alpha` times some function below 0, and whose gradient takes X's sign from Y."""

    alpha: float

    def rising(self, y: Array) -> Array:
        """Where the slope is 1. That includes 0, unless an alpha of 0 sends every negative X there."""
        return y >= 0 if self.alpha else y > 0

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        require(self.alpha >= 0, f"it has no gradient with alpha={self.alpha}, because Y does not tell X's sign")
        return super().gradient(g)


class LeakyRelu(_Leaky, reads="Y dY"):
    """Y = X where X >= 0, else alpha * X."""

    alpha = 0.01

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.where(x >= 0, x, x * self.alpha)

    def df(self, xp: ArrayModule, y: Array, dy: Array) -> Array:
        """dX = dY where Y >= 0, else alpha * dY."""
        return xp.where(self.rising(y), dy, dy * self.alpha)


class Elu(_Leaky, reads="Y dY"):
    """Y = X where X > 0, else alpha * (exp(X) - 1)."""

    alpha = 1.0

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.where(x > 0, x, self.alpha * xp.expm1(x))

    def df(self, xp: ArrayModule, y: Array, dy: Array) -> Array:
        """dX = dY where Y >= 0, else dY * (Y + alpha)."""
        return xp.where(self.rising(y), dy, dy * (y + self.alpha))


class Selu(Elu, reads="Y dY"):
    """Y = scale * X where X > 0, else scale * alpha * (exp(X) - 1)."""

    alpha = 1.6732632423543772
    scale: float = 1.0507009873554805

    def check(self) -> None:
        require(self.scale > 0, f"scale must be above 0; got {self.scale}")

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return self.scale * super().f(xp, x)

    def df(self, xp: ArrayModule, y: Array, dy: Array) -> Array:
        """dX = scale * dY where Y > 0, else dY * (Y + scale * alpha)."""
        return dy * xp.where(y > 0, self.scale, y + self.scale * self.alpha)


class Sigmoid(Unary, reads="Y dY"):
    """Y = 1 / (1 + exp(-X))."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return sigmoid(xp, x)

    def df(self, xp: ArrayModule, y: Array, dy: Array) -> Array:
        """dX = dY * Y * (1 - Y)."""
        return dy * y * (1 - y)


class Logit(Unary, reads="X dY"):
    """Y = log(P / (1 - P)), where P is X clipped to [eps, 1 - eps]."""

    eps: float = 1e-6

    def check(self) -> None:
        require(0 < self.eps < 0.5, f"eps must be above 0 and below 0.5; got {self.eps}")

    def f(self, xp: ArrayModule, x: Array) -> Array:
        p = xp.minimum(xp.maximum(x, self.eps), 1 - self.eps)
        return xp.log(p / (1 - p))

    def df(self, xp: ArrayModule, x: Array, dy: Array) -> Array:
        """dX = dY / (X * (1 - X)), or 0 where X was clipped."""
        return xp.where((x < self.eps) | (x > 1 - self.eps), 0, dy / (x * (1 - x)))


class HardSigmoid(Unary, reads="Y dY"):
    """Y = alpha * X + beta, clipped to [0, 1]."""

    alpha: float = 0.2
    beta: float = 0.5

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.minimum(xp.maximum(x * self.alpha + self.beta, 0), 1)

    def df(self, xp: ArrayModule, y: Array, dy: Array) -> Array:
        """dX = alpha * dY where 0 < Y < 1, else 0."""
        return xp.where((y > 0) & (y < 1), dy * self.alpha, 0)


class Tanh(Unary, reads="Y dY"):
    """Y = tanh(X)."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.tanh(x)

    def df(self, xp: ArrayModule, y: Array, dy: Array) -> Array:
        """dX = dY * (1 - Y * Y)."""
        return dy * (1 - y * y)


class Softplus(Unary, reads="Y dY"):
    """Y = log(1 + exp(X))."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return softplus(xp, x)

    def df(self, xp: ArrayModule, y: Array, dy: Array) -> Array:
        """dX = dY * (1 - exp(-Y))."""
        return -dy * xp.expm1(-y)


class Softsign(Unary, reads="X dY"):
    """Y = X / (1 + |X|)."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return x / (1 + xp.abs(x))

    def df(self, xp: ArrayModule, x: Array, dy: Array) -> Array:
        """dX = dY / (1 + |X|)^2."""
        return dy / (1 + xp.abs(x)) ** 2


class Swish(Unary, reads="X Y dY"):
    """Y = X * sigmoid(X)."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return x / (1 + xp.exp(-x))

    def df(self, xp: ArrayModule, x: Array, y: Array, dy: Array) -> Array:
        """dX = dY * (Y + sigmoid(X) * (1 - Y))."""
        s = sigmoid(xp, x)
        return dy * s * (1 + x * (1 - s))  # without Y, which then need not be kept


def _tanh_of_softplus(xp: ArrayModule, x: Array) -> Array:
    """With u = 1 + exp(x) it is (u^2 - 1) / (u^2 + 1), which from x = 20 on rounds to 1 even in float64."""
    power = xp.exp(xp.minimum(x, 20))
    above = power * (power + 2)
    return above / (above + 2)


class Mish(Unary, reads="X Y dY"):
    """Y = X * T, with T = tanh(softplus(X))."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return x * _tanh_of_softplus(xp, x)

    def df(self, xp: ArrayModule, x: Array, y: Array, dy: Array) -> Array:
        """dX = dY * (T + X * sigmoid(X) * (1 - T * T))."""
        t = _tanh_of_softplus(xp, x)
        return dy * (t + x * sigmoid(xp, x) * (1 - t * t))


class Gelu(Unary, reads="dY X"):
    """Y = X * P(X), where P is the standard normal distribution function.

    With `fast_gelu`, P(X) = (1 + tanh(sqrt(2 / pi) * (X + 0.044715 * X^3))) / 2.
    """

    fast_gelu: bool = False

    def f(self, xp: ArrayModule, x: Array) -> Array:
        if self.fast_gelu:
            return x / (1 + xp.exp(x * (-_LINEAR - _CUBIC * x * x)))
        tail = NormalTail.at(xp, x)
        return xp.maximum(x, 0) - tail.distance * tail.probability

    def df(self, xp: ArrayModule, dy: Array, x: Array) -> Array:
        """dX = dY * (P(X) + X * P'(X))."""
        if self.fast_gelu:
            p = sigmoid(xp, x * (_LINEAR + _CUBIC * x * x))
            return dy * (p + x * p * (1 - p) * (_LINEAR + 3 * _CUBIC * x * x))
        tail = NormalTail.at(xp, x)
        return dy * (tail.below(xp, x) + x * tail.bell * (2 * math.pi) ** -0.5)


# (1 + tanh(u)) / 2 is sigmoid(2 u), and these are the coefficients of 2 u.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715
