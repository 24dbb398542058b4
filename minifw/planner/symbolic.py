"""The stand-in for an array that definitions are traced with."""

from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minifw.ops.types import FLOAT32, FLOAT64, DType, Shape
from minifw.planner import layouts
from minifw.planner.expressions import TRANSPOSE, Expr, View
from minifw.planner.layouts import Layout, Order, dense_strides

if TYPE_CHECKING:
    from minifw.planner.tracer import Tracer

Axes = int | Sequence[int] | None


class Untraceable(Exception):
    """The definition does something that only real arrays can. Nothing else keeps a built-in operator on NumPy."""


def _function(name: str, reflected: bool = False) -> Callable[..., "Symbolic"]:
    return lambda *xs: xs[0].xp.elementwise(name, *(xs[::-1] if reflected else xs))


def _unpacked(arguments: tuple[Any, ...]) -> list[int]:
    return [int(n) for n in (arguments[0] if len(arguments) == 1 and np.iterable(arguments[0]) else arguments)]


class Symbolic:
    """A strided view of an expression, with the part of `ndarray`'s interface that fuses."""

    __slots__ = ("expr", "offset", "shape", "strides", "xp")
    __array_ufunc__ = None  # makes NumPy's arrays and scalars defer to the reflected operators

    def __init__(self, xp: "Tracer", expr: Expr, shape: Shape, strides: Shape | None = None, offset: int = 0) -> None:
        self.xp, self.expr, self.shape, self.offset = xp, expr, shape, offset
        self.strides = dense_strides(shape) if strides is None else strides

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"an array's {name} is not traced")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise Untraceable("it reads the elements of an array")

    __bool__ = __float__ = __int__ = item = all = __array__

    def argmax(self, axis: int | None = None) -> NoReturn:
        raise Untraceable("there is no kernel for the position of an extreme")

    argmin = argmax

    __add__, __radd__ = _function("add"), _function("add", True)
    __sub__, __rsub__ = _function("subtract"), _function("subtract", True)
    __mul__, __rmul__ = _function("multiply"), _function("multiply", True)
    __truediv__, __rtruediv__ = _function("divide"), _function("divide", True)
    __and__, __rand__ = _function("bitwise_and"), _function("bitwise_and", True)
    __or__, __ror__ = _function("bitwise_or"), _function("bitwise_or", True)
    __xor__, __rxor__ = _function("bitwise_xor"), _function("bitwise_xor", True)
    __lshift__, __rshift__ = _function("left_shift"), _function("right_shift")
    __lt__, __le__ = _function("less"), _function("less_equal")
    __gt__, __ge__ = _function("greater"), _function("greater_equal")
    __eq__, __ne__ = _function("equal"), _function("not_equal")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _function("negative"), _function("absolute"), _function("invert")

    def __pow__(self, exponent: Any) -> "Symbolic":
        return self.xp.power(self, exponent)

    def __matmul__(self, other: Any) -> "Symbolic":
        return self.xp.matmul(self, other)

    def astype(self, dtype: Any, copy: bool = True) -> "Symbolic":
        return self if dtype == self.expr.dtype else self.xp.apply("astype", [self], np.dtype(dtype))

    # Layout

    def strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Symbolic":
        strides = [0 if extent == 1 else stride for extent, stride in zip(shape, strides, strict=True)]
        return Symbolic(self.xp, self.expr, tuple(shape), tuple(strides), self.offset + offset)

    @property
    def layout(self) -> Layout:
        return self.shape, self.strides

    def walk(self, order: Order) -> View:
        return View(self.expr, layouts.walk(self.shape, self.strides, order), self.offset)

    def operand(self, order: Order) -> View:
        """A walk that a vector loop can follow: its innermost stride is 0 or 1."""
        view = self.walk(order)
        if not view.dims or view.dims[-1][1] in (0, 1):
            return view
        shape = tuple(extent if stride else 1 for extent, stride in zip(self.shape, self.strides, strict=True))
        source = self.strided(shape, self.strides).walk(order)
        copy = self.xp.add_expr(TRANSPOSE, None, (source,), source.size, self.dtype)
        return Symbolic(self.xp, copy, self.shape, dense_strides(shape, order)).walk(order)

    def dense(self, order: Order | None = None) -> "Symbolic":
        """The same elements as the whole of an expression, by default in row-major order."""
        order = range(self.ndim) if order is None else order
        view = self.operand(order)
        expr = view.expr if view.is_whole else self.xp.copy_of(view)
        return Symbolic(self.xp, expr, self.shape, dense_strides(self.shape, order))

    def transpose(self, *given: Any) -> "Symbolic":
        axes = normalize_axis_tuple(_unpacked(given), self.ndim) if given else range(self.ndim)[::-1]
        return self.strided([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    T = property(transpose)

    def reshape(self, *given: Any) -> "Symbolic":
        shape = _unpacked(given)
        if -1 in shape:
            shape[shape.index(-1)] = self.size // -prod(shape)
        if prod(shape) != self.size:
            raise Untraceable(f"it reshapes {self.shape} to {shape}")
        if (strides := layouts.reshaped(self.walk(range(self.ndim)).dims, new := tuple(shape))) is None:
            return self.dense(layouts.order_for_reshape(*self.layout, new)).reshape(new)
        return Symbolic(self.xp, self.expr, new, strides, self.offset)

    def ravel(self) -> "Symbolic":
        return self.reshape(-1)

    def __getitem__(self, key: Any) -> "Symbolic":
        items = list(key) if isinstance(key, tuple) else [key]
        if not all(item is None or item is ... or type(item) in (int, slice) for item in items):
            raise Untraceable("it indexes with an array")
        rest = self.ndim - sum(type(item) in (int, slice) for item in items)
        at = items.index(...) if ... in items else len(items)
        items[at : at + 1] = [slice(None)] * rest
        axes = zip(self.shape, self.strides, strict=True)
        shape, strides, offset = [], [], 0
        for item in items:
            extent, stride = (1, 0) if item is None else next(axes)
            chosen = range(extent)[slice(None) if item is None else item]
            offset += stride * (chosen.start if isinstance(chosen, range) else chosen)
            if isinstance(chosen, range):
                shape.append(len(chosen))
                strides.append(stride * chosen.step)
        return self.strided(shape, strides, offset)

    # Reductions

    def sum(self, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> "Symbolic":
        return self.xp.reduce("add", self.astype(dtype or np.empty(0, self.dtype).sum().dtype), axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> "Symbolic":
        return self.xp.reduce("maximum", self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> "Symbolic":
        return self.xp.reduce("minimum", self, axis, keepdims)

    def mean(self, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> "Symbolic":
        total = self.sum(axis, FLOAT64, keepdims)
        return (total * (total.size / self.size)).astype(dtype or (self.dtype if self.dtype.kind == "f" else FLOAT64))

    def var(self, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> "Symbolic":
        if self.dtype != FLOAT32:
            return ((self - self.mean(axis, keepdims=True)) ** 2).mean(axis, dtype, keepdims)
        # Sums of float32 in float64 have digits to spare for the cancellation, so one pass gives both moments.
        wide = self.astype(FLOAT64)
        variance = (wide**2).mean(axis, keepdims=keepdims) - wide.mean(axis, keepdims=keepdims) ** 2
        return self.xp.maximum(variance, 0.0).astype(dtype or FLOAT32)
