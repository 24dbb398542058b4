"""Array expressions: what is left of array functions once they have been traced.

An expression is a flat, dense array. Shapes, transposes, slices and broadcasts exist only in the views
through which one expression reads another, so none of them stands between two loops that could be one.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple, final

from numpy.typing import NDArray

from minifw.compiler.ir.kernel import Kernel
from minifw.compiler.ir.operations import Combiner, Operation
from minifw.compiler.ir.walks import Dims, ReducedAxes, in_order
from minifw.tensor_types import FLOAT32, Array, DType, Shape

_next_serial = itertools.count().__next__


class Label(NamedTuple):
    """Whose work an expression is. The compiler only passes it on, for `Explain` and for errors."""

    position: int
    operator: str
    output: str
    allows_bfloat16: bool = False
    """The operator has the engine that lets its products round their factors."""


class View(NamedTuple):
    """A walk through an expression."""

    expr: "Expr"
    dims: Dims
    offset: int = 0

    @property
    def size(self) -> int:
        return prod(extent for extent, _ in self.dims)

    @property
    def is_whole(self) -> bool:
        """It reads each element once, in order."""
        return self.dims == ((self.expr.size, 1),) or (not self.dims and self.expr.size == 1)


class _Expr:
    __slots__ = ("args", "dtype", "label", "serial", "size", "steady", "weighted")

    def __init__(self, args: tuple[View, ...], size: int, dtype: DType) -> None:
        self.args = args
        self.size = size
        self.dtype = dtype
        self.label: Label | None = None
        self.serial = _next_serial()
        """It is larger than those of the arguments."""
        self.steady = True
        """It is the same in every run until a weight is fed."""
        self.weighted = False
        """It depends on a weight."""
        for arg in args:
            self.steady &= arg.expr.steady
            self.weighted |= arg.expr.weighted

    @property
    def settings(self) -> Hashable:
        """What tells it from others of its class that have the same arguments, size and type."""
        return None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_prepared(self) -> bool:
        """It follows from weights alone, so a back end may compute it once and keep it."""
        return self.steady and self.weighted

    @property
    def whole(self: Any) -> View:
        return View(self, in_order(self.size))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} %{self.serial}: {self.dtype}[{self.size}]>"


@final
class Input(_Expr):
    """An array that each run is given. A weight is one that seldom changes."""

    __slots__ = ()

    def __init__(self, size: int, dtype: DType, is_weight: bool = False) -> None:
        super().__init__((), size, dtype)
        self.steady = self.weighted = is_weight


@final
class Data(_Expr):
    """A NumPy array that the function made as it was traced."""

    __slots__ = ("array",)

    def __init__(self, array: NDArray[Any]) -> None:
        super().__init__((), array.size, array.dtype)
        self.array = array

    @property
    def settings(self) -> Hashable:
        return self.array.tobytes()


@final
class Constant(_Expr):
    """One number."""

    __slots__ = ("number",)

    def __init__(self, number: float, dtype: DType) -> None:
        super().__init__((), 1, dtype)
        self.number = number

    @property
    def settings(self) -> Hashable:
        return repr(self.number)  # which tells -0.0 from 0.0, and makes NaN equal to itself


@final
class Elementwise(_Expr):
    """An operation on the elements that its arguments have at each position."""

    __slots__ = ("follows", "operation")

    def __init__(self, operation: Operation, args: tuple[View, ...], size: int, dtype: DType) -> None:
        super().__init__(args, size, dtype)
        self.operation = operation
        self.follows: KernelCall | None = None
        """The last kernel from whose result it follows element by element."""
        for arg in args:
            if (call := kernel_behind(arg)) and (self.follows is None or call.serial > self.follows.serial):
                self.follows = call

    @property
    def settings(self) -> Hashable:
        return self.operation


@final
class Reduce(_Expr):
    """Combines the middle axis of its argument, in an order that `axes` and `kernel` alone decide."""

    __slots__ = ("axes", "combiner", "kernel")

    def __init__(self, combiner: Combiner, terms: View, axes: ReducedAxes, kernel: Kernel | None = None) -> None:
        super().__init__((terms,), axes.outer * axes.inner, terms.expr.dtype)
        self.combiner = combiner
        self.axes = axes
        self.kernel = kernel
        """The rows are taken in this kernel's order, so that its epilogue can reduce them."""

    @property
    def settings(self) -> Hashable:
        return self.combiner, self.axes, self.kernel

    def allows(self, cuts: Iterable[int]) -> bool:
        """Whether a loop can turn these corners and keep that order."""
        _, extent, inner = self.axes
        if self.kernel:
            return all(cut == inner for cut in cuts)
        return not any(inner < cut < inner * extent for cut in cuts)


@final
class Transpose(_Expr):
    """A copy of a view whose innermost stride is neither 0 nor 1, which no vector loop can follow."""

    __slots__ = ()

    def __init__(self, source: View) -> None:
        super().__init__((source,), source.size, source.expr.dtype)


@final
class Place(_Expr):
    """Its argument, written along a walk through the `Assemble` that it is a part of."""

    __slots__ = ("dims", "offset")

    def __init__(self, part: View, dims: Dims, offset: int) -> None:
        super().__init__((part,), part.size, part.expr.dtype)
        self.dims = dims
        self.offset = offset

    @property
    def settings(self) -> Hashable:
        return self.dims, self.offset

    @property
    def is_prepared(self) -> bool:
        """It has no memory of its own."""
        return False


@final
class Assemble(_Expr):
    """A concatenation. It takes no work of its own, because each `Place` writes into it."""

    __slots__ = ()

    def __init__(self, places: Sequence[Place]) -> None:
        super().__init__(tuple(place.whole for place in places), sum(place.size for place in places), places[0].dtype)


@final
class KernelCall(_Expr):
    """The result of a back end's kernel."""

    __slots__ = ("kernel",)

    def __init__(self, kernel: Kernel, args: tuple[View, ...], size: int, dtype: DType) -> None:
        super().__init__(args, size, dtype)
        self.kernel = kernel

    @property
    def settings(self) -> Hashable:
        return self.kernel


class ArrayView(NamedTuple):
    """An expression as a real array."""

    shape: Shape
    strides: Shape
    offset: int


@final
class Fallback(_Expr):
    """A call of a function that could not be traced, on real arrays. It has no elements; each `Result` has some."""

    __slots__ = ("function", "layouts", "reason", "work")

    def __init__(
        self,
        function: Callable[[list[Array]], Sequence[Array]],
        args: tuple[View, ...],
        layouts: Sequence[ArrayView],
        reason: str,
        work: int,
    ) -> None:
        super().__init__(args, 0, FLOAT32)
        self.steady = False
        self.function = function
        self.layouts = layouts
        self.reason = reason
        self.work = work


@final
class Result(_Expr):
    """One of the arrays that a `Fallback` gives."""

    __slots__ = ("index", "shape")

    def __init__(self, call: Fallback, index: int, shape: Shape, dtype: DType) -> None:
        super().__init__((call.whole,), prod(shape), dtype)
        self.index = index
        self.shape = shape

    @property
    def settings(self) -> Hashable:
        return self.index


Given = Input | Data | Constant
"""What is there before any stage runs."""

Looped = Elementwise | Reduce | Place
"""What a loop computes a position at a time. Any number of these may share a stage."""

Head = KernelCall | Transpose | Assemble | Fallback | Result
"""What begins a stage of its own."""

Expr = Given | Looped | Head


def kernel_behind(view: View) -> KernelCall | None:
    """The last kernel from whose result a view follows element by element."""
    expr = view.expr
    call = expr.follows if type(expr) is Elementwise else expr if type(expr) is KernelCall else None
    return call if call and view.is_whole else None


def copy_of(view: View, label: Label | None = None) -> Elementwise:
    copy = Elementwise("copy", (view,), view.size, view.expr.dtype)
    copy.label = label
    return copy


def is_copy(expr: Expr) -> bool:
    return type(expr) is Transpose or (type(expr) is Elementwise and expr.operation == "copy")


def in_serial_order(exprs: Iterable[Expr]) -> list[Expr]:
    """Each after its arguments."""
    return sorted(exprs, key=attrgetter("serial"))


def reachable(roots: Iterable[Expr], is_leaf: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """The roots and all that they read, down to and with the leaves, each after its arguments."""
    found = list(roots)
    seen = set(found)
    for expr in found:
        if expr.args and not is_leaf(expr):
            for arg, _, _ in expr.args:
                if arg not in seen:
                    seen.add(arg)
                    found.append(arg)
    return in_serial_order(seen)
