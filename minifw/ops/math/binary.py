"""Functions of two broadcast tensors: arithmetic, comparisons and logic."""

import operator
from collections.abc import Callable
from typing import ClassVar

from minifw.ops.context import Context
from minifw.ops.gradient_maker import GradientMaker
from minifw.ops.math.moments import sum_over
from minifw.ops.schema import Backward, Operator, Order
from minifw.ops.shape_rules import (
    ANYTHING,
    FLOATS,
    NUMBERS,
    TRUTHS,
    common_type,
    float_type,
    require_kind,
    require_shape,
    same_type,
)
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.refusals import Refusal, require
from minifw.tensor_types import BOOL, Array, ArrayModule, Shape, TensorType


def sum_to(x: Array, shape: Shape) -> Array:
    """The gradient of broadcasting an array of `shape` to x's."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return (sum_over(x, axes, keepdims=True) if axes else x).reshape(shape)


class _Broadcast(Operator):
    """NumPy's broadcasting, or with `broadcast=1` the older rule, which lays B against A's axes from `axis` on."""

    broadcast: bool = False
    axis: int = -1
    axis_str: str = ""
    order: Order = "NCHW"

    def check(self) -> None:
        require(self.broadcast or (self.axis == -1 and not self.axis_str), "axis and axis_str need broadcast=1")
        if self.axis_str:
            require(self.axis == -1, "give axis or axis_str, not both")
            require(self.axis_str in set(self.order), f"axis_str={self.axis_str!r} is not a letter of {self.order}")
            self.axis = self.order.index(self.axis_str)

    def aligned(self, a: Shape, b: Shape) -> Shape:
        """The shape in which B meets A under NumPy's rule."""
        if not self.broadcast:
            return b
        if set(b) <= {1}:
            return ()
        spare = len(a) - len(b)
        axis = spare if self.axis == -1 else self.axis
        if not 0 <= axis <= spare or any(n not in (1, m) for n, m in zip(b, a[axis:], strict=False)):
            raise Refusal(f"with broadcast=1 and axis={self.axis}, B {b} must match consecutive axes of A {a}")
        return b + (1,) * (spare - axis)

    def result_shape(self, a: Shape, b: Shape) -> Shape:
        shapes = a, self.aligned(a, b)
        ndim = max(map(len, shapes))
        padded = [(1,) * (ndim - len(shape)) + shape for shape in shapes]
        pairs = list(zip(*padded, strict=True))
        require(all(m == n or 1 in (m, n) for m, n in pairs), f"the shapes {a} and {b} do not broadcast")
        return tuple(n if m == 1 else m for m, n in pairs)


class _Binary(_Broadcast, inputs="A B", outputs="Y", in_place="A:Y B:Y"):
    kinds: ClassVar[str] = NUMBERS
    function: ClassVar[Callable[..., Array]]

    def f(self, xp: ArrayModule, a: Array, b: Array) -> Array:
        return self.function(a, b)

    def infer(self, a: TensorType, b: TensorType) -> list[TensorType]:
        shape = self.result_shape(a.shape, b.shape)
        for name, x in zip(self.definition.input, (a, b), strict=False):
            if name in self.definition.output and x.shape != shape:
                raise Refusal(f"in place it cannot change the shape of {name!r} from {x.shape} to {shape}")
        return [TensorType(shape, common_type(self.kinds, a, b))]

    def forward(self, ctx: Context, a: Array, b: Array) -> list[Array]:
        return [self.f(ctx.xp, a, b.reshape(self.aligned(a.shape, b.shape)))]


class _BinaryGradient(Backward, _Broadcast, inputs="dY A B", outputs="dA dB"):
    def df(self, xp: ArrayModule, dy: Array, a: Array, b: Array, *y: Array) -> tuple[Array, Array]:
        """Both gradients, in the shape of Y."""
        raise NotImplementedError

    def infer(self, dy: TensorType, a: TensorType, b: TensorType, *y: TensorType) -> list[TensorType]:
        float_type(dy, a, b)
        require_shape("dY", same_type(FLOATS, dy, *y), self.result_shape(a.shape, b.shape))
        return [a, b]

    def forward(self, ctx: Context, dy: Array, a: Array, b: Array, *y: Array) -> list[Array]:
        aligned = self.aligned(a.shape, b.shape)
        da, db = self.df(ctx.xp, dy, a, b.reshape(aligned), *y)
        return [sum_to(da, a.shape), sum_to(db, aligned).reshape(b.shape)]


class Add(_Binary):
    """Y = A + B. Shapes broadcast as in NumPy, or with `broadcast=1` B matches A's axes from `axis` on."""

    function = operator.add

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op(f"{g.definition.type}Gradient", [g.dy(), *g.inputs], [g.dx(0), g.dx(1)])]


class AddGradient(_BinaryGradient):
    """dA = dB = dY, each summed over the axes along which it was broadcast."""

    def df(self, xp: ArrayModule, dy: Array, a: Array, b: Array, *y: Array) -> tuple[Array, Array]:
        return dy, dy


class Sub(Add):
    """Y = A - B, broadcast as in Add."""

    function = operator.sub


class SubGradient(_BinaryGradient):
    """dA = dY and dB = -dY, summed as in AddGradient."""

    def df(self, xp: ArrayModule, dy: Array, a: Array, b: Array, *y: Array) -> tuple[Array, Array]:
        return dy, -dy


class Mul(_Binary):
    """Y = A * B, broadcast as in Add."""

    function = operator.mul

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("MulGradient", [g.dy(), g.x(0), g.x(1)], [g.dx(0), g.dx(1)])]


class MulGradient(_BinaryGradient):
    """dA = dY * B and dB = dY * A, summed as in AddGradient."""

    def df(self, xp: ArrayModule, dy: Array, a: Array, b: Array, *y: Array) -> tuple[Array, Array]:
        return dy * b, dy * a


class Div(_Binary):
    """Y = A / B, broadcast as in Add. Integers round towards zero, and may not be divided by zero."""

    def f(self, xp: ArrayModule, a: Array, b: Array) -> Array:
        if a.dtype.kind == "f":
            return a / b
        require(bool((b != 0).all()), "B holds a 0, by which integers cannot be divided")
        return (a - xp.fmod(a, b)) // b

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        return [g.op("DivGradient", [g.dy(), g.inputs[0], g.x(1), g.outputs[0]], [g.dx(0), g.dx(1)])]


class DivGradient(_BinaryGradient, inputs="dY A B Y"):
    """dA = dY / B and dB = -dY * Y / B, summed as in AddGradient."""

    def df(self, xp: ArrayModule, dy: Array, a: Array, b: Array, *y: Array) -> tuple[Array, Array]:
        da = dy / b
        return da, -da * y[0]


class Pow(_Binary, inputs="A B?"):
    """Y = A to the power of the argument `exponent`, or of B, broadcast as in Add."""

    kinds = FLOATS
    exponent: float | None = None

    def check(self) -> None:
        super().check()
        has_b = self.n_inputs == 2
        require((self.exponent is None) == has_b, "it needs either the argument 'exponent' or input B, but not both")

    def f(self, xp: ArrayModule, a: Array, b: Array) -> Array:
        return xp.power(a, b)

    def infer(self, a: TensorType, b: TensorType | None = None) -> list[TensorType]:
        return super().infer(a, b or TensorType((), a.dtype))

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


class PowGradient(_BinaryGradient, inputs="dY A B Y"):
    """dA = dY * B * A^(B - 1) and dB = dY * Y * log(A), summed as in AddGradient."""

    def df(self, xp: ArrayModule, dy: Array, a: Array, b: Array, *y: Array) -> tuple[Array, Array]:
        da = xp.where(b == 0, 0, dy * b * xp.power(a, b - 1))
        db = xp.where(a == 0, 0, dy * y[0] * xp.log(a))
        return da, db


class _Comparison(_Binary, in_place=""):
    kinds = ANYTHING

    def infer(self, a: TensorType, b: TensorType) -> list[TensorType]:
        return [TensorType(super().infer(a, b)[0].shape, BOOL)]


class _Logical(_Binary):
    kinds = TRUTHS


for _base, _name, _function, _symbol in [
    (_Comparison, "EQ", operator.eq, "=="),
    (_Comparison, "NE", operator.ne, "!="),
    (_Comparison, "LT", operator.lt, "<"),
    (_Comparison, "LE", operator.le, "<="),
    (_Comparison, "GT", operator.gt, ">"),
    (_Comparison, "GE", operator.ge, ">="),
    (_Logical, "And", operator.and_, "and"),
    (_Logical, "Or", operator.or_, "or"),
    (_Logical, "Xor", operator.xor, "xor"),
]:
    _doc = f"Y = (A {_symbol} B), as booleans, broadcast as in Add."
    type(_name, (_base,), {"__module__": __name__, "__doc__": _doc, "function": _function})


class Where(Operator, inputs="condition A B", outputs="Y", in_place="A:Y B:Y", widens=False):
    """Y = A where the condition holds, else B. With `broadcast_on_rows` there is one condition for each row."""

    broadcast_on_rows: bool = False

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> list[TensorType]:
        require_kind("condition", condition, TRUTHS)
        require_shape("condition", condition, a.shape[:1] if self.broadcast_on_rows else a.shape)
        return [same_type(ANYTHING, a, b)]

    def forward(self, ctx: Context, condition: Array, a: Array, b: Array) -> list[Array]:
        return [ctx.xp.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)]

    def gradient(self, g: GradientMaker) -> list[OperatorDef]:
        zeros = f"_{g.outputs[0]}_zeros"
        return [
            g.op("ConstantFill", [g.dy()], [zeros], inherit=False, value=0.0),
            g.op("Where", [g.inputs[0], g.dy(), zeros], [g.dx(1)]),
            g.op("Where", [g.inputs[0], zeros, g.dy()], [g.dx(2)]),
        ]
