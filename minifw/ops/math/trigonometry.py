"""The circular and hyperbolic functions, and their inverses. Tanh is among the activations."""

from minifw.ops.math.unary import Unary
from minifw.tensor_types import Array, ArrayModule


class Sin(Unary, reads="X dY"):
    """Y = the sine of X, in radians."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.sin(x)

    def df(self, xp: ArrayModule, x: Array, dy: Array) -> Array:
        """dX = dY * cos(X)."""
        return dy * xp.cos(x)


class Cos(Unary, reads="X dY"):
    """Y = the cosine of X, in radians."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.cos(x)

    def df(self, xp: ArrayModule, x: Array, dy: Array) -> Array:
        """dX = -dY * sin(X)."""
        return -dy * xp.sin(x)


class Tan(Unary, reads="X dY"):
    """Y = the tangent of X, in radians."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.tan(x)

    def df(self, xp: ArrayModule, x: Array, dy: Array) -> Array:
        """dX = dY / cos(X)^2."""
        return dy / xp.cos(x) ** 2


class Asin(Unary, reads="X dY"):
    """Y = the angle from -pi / 2 to pi / 2 whose sine is X."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.arcsin(x)

    def df(self, xp: ArrayModule, x: Array, dy: Array) -> Array:
        """dX = dY / sqrt(1 - X * X)."""
        return dy / xp.sqrt((1 - x) * (1 + x))


class Acos(Unary, reads="X dY"):
    """Y = the angle from 0 to pi whose cosine is X."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.arccos(x)

    def df(self, xp: ArrayModule, x: Array, dy: Array) -> Array:
        """dX = -dY / sqrt(1 - X * X)."""
        return -dy / xp.sqrt((1 - x) * (1 + x))


class Atan(Unary, reads="X dY"):
    """Y = the angle from -pi / 2 to pi / 2 whose tangent is X."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.arctan(x)

    def df(self, xp: ArrayModule, x: Array, dy: Array) -> Array:
        """dX = dY / (1 + X * X)."""
        return dy / (1 + x * x)


class Sinh(Unary, reads="dY X"):
    """Y = (exp(X) - exp(-X)) / 2."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.sinh(x)

    def df(self, xp: ArrayModule, dy: Array, x: Array) -> Array:
        """dX = dY * cosh(X)."""
        return dy * xp.cosh(x)


class Cosh(Unary, reads="dY X"):
    """Y = (exp(X) + exp(-X)) / 2."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.cosh(x)

    def df(self, xp: ArrayModule, dy: Array, x: Array) -> Array:
        """dX = dY * sinh(X)."""
        return dy * xp.sinh(x)


class Asinh(Unary, reads="Y dY"):
    """Y = the number whose Sinh is X."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.arcsinh(x)

    def df(self, xp: ArrayModule, y: Array, dy: Array) -> Array:
        """dX = dY / cosh(Y)."""
        return dy / xp.cosh(y)


class Acosh(Unary, reads="Y dY"):
    """Y = the number from 0 up whose Cosh is X."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.arccosh(x)

    def df(self, xp: ArrayModule, y: Array, dy: Array) -> Array:
        """dX = dY / sinh(Y)."""
        return dy / xp.sinh(y)


class Atanh(Unary, reads="X dY"):
    """Y = the number whose Tanh is X."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.arctanh(x)

    def df(self, xp: ArrayModule, x: Array, dy: Array) -> Array:
        """dX = dY / (1 - X * X)."""
        return dy / ((1 - x) * (1 + x))
