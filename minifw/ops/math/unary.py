"""Functions of one element: what the family shares, and plain mathematics."""

from typing import Any, ClassVar

from minifw.compiler.trace.hints import Hints
from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.schema import Backward, Operator
from minifw.ops.shape_rules import FLOATS, NUMBERS, TRUTHS, same_type
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.tensor_types import BOOL, UINT8, Array, ArrayModule, DType, TensorType


class Unary(Operator, abstract=True, inputs="X", outputs="Y", in_place="X:Y", rows="X"):
    """Y = f(X), element by element.

    The class keyword `reads`, such as "Y dY", registers `<name>Gradient` with those inputs and `df` as its definition.
    """

    kinds: ClassVar[str] = FLOATS
    reads: ClassVar[str] = ""

    def __init_subclass__(cls, reads: str = "", **traits: Any) -> None:
        super().__init_subclass__(**traits)
        if reads:
            cls.reads = reads
            namespace = {"__module__": cls.__module__, "__doc__": cls.df.__doc__}
            type(f"{cls.__name__}Gradient", (_UnaryGradient, cls), namespace, inputs=reads, outputs="dX")

    def f(self, xp: ArrayModule, x: Array) -> Array:
        raise NotImplementedError

    def df(self, *xp_and_reads: Any, **_: Any) -> Array:
        raise NotImplementedError

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        return [same_type(self.kinds, *inputs)]

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        return [self.f(ctx.xp, *inputs)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        if not self.reads:
            return list(super().gradient(g))
        blobs = {"X": g.x, "Y": lambda: g.outputs[0], "dY": g.dy}
        return [g.op(f"{g.definition.type}Gradient", [blobs[port]() for port in self.reads.split()], [g.dx()])]


class _UnaryGradient(Backward, Unary):
    @property
    def hints(self) -> Hints:
        return super().hints._replace(repeats_terms=True)

    def forward(self, ctx: Context, *inputs: Array) -> list[Array]:
        return [self.df(ctx.xp, *inputs)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return list(Operator.gradient(self, g))


class Abs(Unary, reads="X dY"):
    """Y = |X|."""

    kinds = NUMBERS

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.abs(x)

    def df(self, xp: ArrayModule, x: Array, dy: Array) -> Array:
        """dX = dY * sign(X)."""
        return dy * xp.sign(x)


class Sign(Unary):
    """Y = -1, 0 or 1, by the sign of X."""

    kinds = NUMBERS

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.sign(x)


class Negative(Unary):
    """Y = -X."""

    kinds = NUMBERS

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return -x

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("Negative", [g.dy()], [g.dx()])]


class Scale(Unary):
    """Y = scale * X."""

    scale: float = 1.0

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return x * self.scale

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("Scale", [g.dy()], [g.dx()])]


class Exp(Unary):
    """Y = exp(X)."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.exp(x)

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("Mul", [g.outputs[0], g.dy()], [g.dx()], inherit=False)]


class Log(Unary):
    """Y = the natural logarithm of X."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.log(x)

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("Div", [g.dy(), g.x()], [g.dx()], inherit=False)]


class Expm1(Unary, reads="X dY"):
    """Y = exp(X) - 1, which keeps its precision near 0."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.expm1(x)

    def df(self, xp: ArrayModule, x: Array, dy: Array) -> Array:
        """dX = dY * exp(X)."""
        return dy * xp.exp(x)


class Log1p(Unary, reads="X dY"):
    """Y = log(1 + X), which keeps its precision near 0."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.log1p(x)

    def df(self, xp: ArrayModule, x: Array, dy: Array) -> Array:
        """dX = dY / (1 + X)."""
        return dy / (1 + x)


class Reciprocal(Unary, reads="Y dY"):
    """Y = 1 / X."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return 1 / x

    def df(self, xp: ArrayModule, y: Array, dy: Array) -> Array:
        """dX = -dY * Y * Y."""
        return -dy * y * y


class Sqr(Unary):
    """Y = X * X."""

    kinds = NUMBERS

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return x * x

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        double = g.op("Scale", [g.dy()], [g.dx()], inherit=False, scale=2.0)
        return [double, g.op("Mul", [g.dx(), g.x()], [g.dx()], inherit=False)]


class Sqrt(Unary):
    """Y = the square root of X."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.sqrt(x)

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        halve = g.op("Scale", [g.dy()], [g.dx()], inherit=False, scale=0.5)
        return [halve, g.op("Div", [g.dx(), g.outputs[0]], [g.dx()], inherit=False)]


class Rsqrt(Unary, reads="dY Y"):
    """Y = 1 / the square root of X."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return 1 / xp.sqrt(x)

    def df(self, xp: ArrayModule, dy: Array, y: Array) -> Array:
        """dX = -dY * Y^3 / 2."""
        return -0.5 * dy * y * y * y


class Cube(Unary, reads="dY X"):
    """Y = X^3."""

    kinds = NUMBERS

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return x * x * x

    def df(self, xp: ArrayModule, dy: Array, x: Array) -> Array:
        """dX = 3 * dY * X * X."""
        return 3 * dy * x * x


class Cbrt(Unary, reads="dY Y"):
    """Y = the cube root of X."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        size = xp.abs(x)
        rough = size ** (1 / 3)
        root = rough + (size / (rough * rough) - rough) / 3  # a step of Newton's method, since 1 / 3 was rounded
        return xp.where((size == 0) | (size == xp.inf), x, root * xp.sign(x))

    def df(self, xp: ArrayModule, dy: Array, y: Array) -> Array:
        """dX = dY / (3 * Y * Y)."""
        return dy / (3 * y * y)


class Not(Unary):
    """Y = not X."""

    kinds = TRUTHS

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return ~x


class _Rounding(Unary):
    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return []


class Floor(_Rounding):
    """Y = the largest whole number that is not above X. It passes no gradient back."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.floor(x)


class Ceil(_Rounding):
    """Y = the smallest whole number that is not below X. It passes no gradient back."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.ceil(x)


class Round(_Rounding):
    """Y = the whole number nearest to X, and of two the even one. It passes no gradient back."""

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.rint(x)


class _Test(Unary, in_place=""):
    verdict: ClassVar[DType] = BOOL

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        return [TensorType(same_type(FLOATS, *inputs).shape, self.verdict)]


class IsNaN(_Test):
    """Y = 1 where X is NaN, else 0, as uint8."""

    verdict = UINT8

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.isnan(x)


class IsInf(_Test):
    """Y = whether X is an infinity of a sign that is detected."""

    detect_negative: bool = True
    detect_positive: bool = True

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return ((x == -xp.inf) & self.detect_negative) | ((x == xp.inf) & self.detect_positive)


class ReplaceNaN(Unary):
    """Y = X, with `value` in place of each NaN."""

    value: float = 0.0

    def f(self, xp: ArrayModule, x: Array) -> Array:
        return xp.where(xp.isnan(x), self.value, x)
