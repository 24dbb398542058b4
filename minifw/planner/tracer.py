"""The stand-in for the `numpy` module that definitions are traced with."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, groupby
from math import prod
from operator import itemgetter, mul
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minifw.ops.types import BOOL, FLOAT16, FLOAT32, INT64, DType, Shape
from minifw.ops.window import Window
from minifw.planner import expressions as ex
from minifw.planner.expressions import Expr, Reduction, View
from minifw.planner.graph import Node
from minifw.planner.layouts import dense_strides, joint, leading_order, memory_order, remembered
from minifw.planner.multiply_adds import MultiplyAdds
from minifw.planner.symbolic import Axes, Symbolic, Untraceable

T = TypeVar("T")

_SERIES = ("exp", "expm1", "log", "log1p", "tanh")  # written for float32 alone
_UFUNCS = {*_SERIES, "add", "subtract", "multiply", "divide", "negative", "absolute", "sqrt", "floor", "isnan"}
_UFUNCS |= {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "maximum", "minimum"}
_UFUNCS |= {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"}
_ON_BOOLS = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "equal", "not_equal"}
_LOGICAL = {"logical_and": "bitwise_and", "logical_or": "bitwise_or", "logical_xor": "bitwise_xor"}
_LOGICAL["logical_not"] = "invert"
_BOUNDS = {"maximum": "at_least", "minimum": "at_most"}  # of a number that is known not to be NaN


@remembered
def _types(name: str, *kinds: type | str) -> tuple[DType, ...]:
    """Of a ufunc's operands and its result. A Python number has a type, and an array the name of a dtype."""
    types: tuple[DType, ...] = getattr(np, name).resolve_dtypes(
        (*(np.dtype(k) if type(k) is str else k for k in kinds), None)
    )
    if FLOAT16 in types or (name in _SERIES and types[0] != FLOAT32) or (types[0] == BOOL and name not in _ON_BOOLS):
        raise Untraceable(f"there is no kernel for {name} of {types[0]}")
    if len(set(types[:-1])) > 1:  # NumPy compares int64 with uint64 as they are
        raise Untraceable(f"there is no kernel for {name} of {types[0]} and {types[1]}")
    return types


def _reducing_kernel(terms: View, reduction: Reduction) -> Any:
    """The kernel whose epilogue could do a reduction, if there is one."""
    if not terms.is_whole or terms.expr.source is None or reduction.outer > 1:
        return None
    kernel = terms.expr.source[1]
    return kernel if kernel.reduces and kernel.columns == reduction.inner > 1 else None


class Lowering(Protocol):
    """A back end's part in tracing."""

    def supports(self, dtype: DType) -> bool: ...

    def primitive(self, xp: "Tracer", name: str, *args: Any) -> Symbolic:
        """A call of an `ops.context.primitive`, as `Tracer.kernel`s. It may raise `Untraceable`."""


class Tracer:
    """The stand-in for the `numpy` module."""

    def __init__(self, lowering: Lowering) -> None:
        self.lowering = lowering
        self.node: Node | None = None
        """The one being traced."""
        self.checks: dict[Expr, None] = {}
        self.multiply_adds = MultiplyAdds()
        self._exprs: dict[tuple[Any, ...], Expr] = {}
        self._choices: list[Any] = []
        self._settled = 0

    def __getattr__(self, name: str) -> Any:
        if (name := "absolute" if name == "abs" else name) in _UFUNCS:
            return partial(self.elementwise, name)
        if name in _LOGICAL:
            return lambda *xs: self.elementwise(_LOGICAL[name], *(self.asarray(x, BOOL) for x in xs))
        if name in ("sum", "max", "min", "mean", "var", "reshape", "transpose"):
            return getattr(Symbolic, name)
        if isinstance(plain := getattr(np, name, None), type | float):  # dtypes, and constants such as inf
            return plain
        raise AttributeError(f"xp.{name} is not traced")

    def start(self, node: Node, shared_products: frozenset[int] = frozenset()) -> None:
        """Get ready for a call of a node's definition."""
        if node is not self.node:
            node.choices = self._choices = node.choices or []
            self.node, self._settled = node, 0
        self.checks, self.multiply_adds = {}, MultiplyAdds(shared_products)

    def settle(self, choose: Callable[[], T]) -> T:
        """A choice that bears on rounding. Only a node's first tracing makes it, so that all its plans agree.

        Every tracing must come to the same choices in the same order, so `choose` may not raise `Untraceable`.
        """
        if self._settled == len(self._choices):
            self._choices.append(choose())
        self._settled += 1
        choice: T = self._choices[self._settled - 1]
        return choice

    def add_expr(self, kind: str, detail: Any, args: tuple[View, ...], size: int, dtype: DType) -> Expr:
        """Equal expressions are one."""
        if size == 0 or not self.lowering.supports(dtype):
            raise Untraceable(f"kernels do not take {size} elements of {dtype}")
        key = (kind, repr(detail) if kind == ex.CONSTANT else detail, args, size, dtype)
        if (expr := self._exprs.get(key)) is None:
            expr = self._exprs[key] = Expr(kind, detail, args, size, dtype, self.node)
        return expr

    def copy_of(self, view: View) -> Expr:
        return self.add_expr(ex.ELEMENTWISE, "copy", (view,), view.size, view.expr.dtype)

    def kernel(self, kernel: Any, inputs: Sequence[Symbolic], shape: Shape, dtype: DType) -> Symbolic:
        """The row-major result of a back end's kernel on row-major inputs."""
        args = tuple(x.dense().expr.whole for x in inputs)
        return Symbolic(self, self.add_expr(ex.KERNEL, kernel, args, prod(shape), dtype), shape)

    def record_primitive(self, name: str, *args: Any) -> Symbolic:
        return self.lowering.primitive(self, name, *args)

    def record_check(self, ok: Symbolic) -> None:
        self.checks[self.where(ok, np.float32(0), np.float32(1)).max().dense().expr] = None

    # Making arrays

    def asarray(self, given: Any, dtype: Any = None) -> Symbolic:
        if isinstance(given, Symbolic):
            return given if dtype is None or dtype is given.expr.dtype else given.astype(dtype)
        array = np.array(given, dtype, order="C")
        if array.size == 1:
            return Symbolic(self, self.add_expr(ex.CONSTANT, array.item(), (), 1, array.dtype), array.shape)
        return Symbolic(self, Expr(ex.DATA, array, (), array.size, array.dtype, self.node), array.shape)

    def full(self, shape: Any, fill_value: Any, dtype: Any = None) -> Symbolic:
        return self.broadcast_to(self.asarray(fill_value, dtype), shape)

    def zeros(self, shape: Any, dtype: Any = float) -> Symbolic:
        return self.full(shape, 0, dtype)

    def zeros_like(self, x: Symbolic) -> Symbolic:
        return self.zeros(x.shape, x.dtype)

    def arange(self, stop: int, *, dtype: Any = INT64) -> Symbolic:
        return Symbolic(self, self.add_expr(ex.ELEMENTWISE, "arange", (), stop, np.dtype(dtype)), (stop,))

    # Moving elements

    def broadcast_to(self, x: Symbolic, shape: Any) -> Symbolic:
        shape = tuple(map(int, shape)) if np.iterable(shape) else (int(shape),)
        if shape == x.shape:
            return x
        if np.broadcast_shapes(x.shape, shape) != shape:
            raise Untraceable(f"it broadcasts {x.shape} to {shape}")
        return x.strided(shape, (0,) * (len(shape) - x.ndim) + x.strides)

    def moveaxis(self, x: Symbolic, source: int, destination: int) -> Symbolic:
        axes = list(range(x.ndim))
        axes.insert(normalize_axis_index(destination, x.ndim), axes.pop(source))
        return x.transpose(axes)

    def swapaxes(self, x: Symbolic, a: int, b: int) -> Symbolic:
        axes = list(range(x.ndim))
        axes[a], axes[b] = axes[b], axes[a]
        return x.transpose(axes)

    def _assemble(self, shape: Shape, parts: Sequence[tuple[Symbolic, Sequence[int]]]) -> Symbolic:
        """An array that is covered by boxes, each given with its first corner."""
        parts, dtype = [(x, corner) for x, corner in parts if x.size], parts[0][0].dtype
        order = leading_order([x.layout for x, _ in parts])
        strides, places = dense_strides(shape, order), []
        for x, corner in parts:
            where = ex.merged((x.shape[i], strides[i]) for i in order), sum(map(mul, corner, strides))
            places.append(Expr(ex.PLACE, where, (x.operand(order),), x.size, dtype, self.node).whole)
        return Symbolic(self, self.add_expr(ex.ASSEMBLE, None, tuple(places), prod(shape), dtype), shape, strides)

    def concatenate(self, given: Sequence[Any], axis: int = 0) -> Symbolic:
        parts = [self.asarray(x) for x in given]
        axis, dtype = normalize_axis_index(axis, parts[0].ndim), np.result_type(*{x.dtype for x in parts})
        *starts, end = accumulate((x.shape[axis] for x in parts), initial=0)
        placed = [(x.astype(dtype), [0] * axis + [start]) for x, start in zip(parts, starts, strict=True)]
        return self._assemble((*parts[0].shape[:axis], end, *parts[0].shape[axis + 1 :]), placed)

    def stack(self, parts: Sequence[Symbolic], axis: int = 0) -> Symbolic:
        axis = normalize_axis_index(axis, parts[0].ndim + 1)
        return self.concatenate([x.reshape(*x.shape[:axis], 1, *x.shape[axis:]) for x in parts], axis)

    def pad(self, x: Symbolic, widths: Any, mode: str = "constant", constant_values: float = 0) -> Symbolic:
        if mode != "constant":
            raise Untraceable(f"it pads in the mode {mode}")
        before, after = np.broadcast_to(widths, (x.ndim, 2)).T.tolist()
        shape, parts = tuple(map(sum, zip(before, x.shape, after, strict=True))), [(x, before)]
        for i in range(x.ndim):
            for start, n in filter(itemgetter(1), ((0, before[i]), (shape[i] - after[i], after[i]))):
                parts.append(
                    (self.full((*x.shape[:i], n, *shape[i + 1 :]), constant_values, x.dtype), [*before[:i], start])
                )
        return x if shape == x.shape else self._assemble(shape, parts)

    # Arithmetic

    def apply(self, name: str, operands: Sequence[Symbolic], dtype: DType) -> Symbolic:
        """An elementwise expression. It is laid out like its operands, and not repeated where they all are."""
        shape, core, strides, order = joint(*[x.layout for x in operands])
        args = [
            Symbolic(self, x.expr, core, s, x.offset).operand(order) for x, s in zip(operands, strides, strict=True)
        ]
        expr = self.add_expr(ex.ELEMENTWISE, name, tuple(args), prod(core), dtype)
        return Symbolic(self, expr, shape, dense_strides(core, order))

    def elementwise(self, name: str, *given: Any) -> Symbolic:
        """A ufunc, with NumPy's rules for types."""
        kinds: list[Any] = [type(x) if type(x) in (int, float) else self.asarray(x).dtype.str for x in given]
        *types, dtype = _types(name, *kinds)
        operands = [self.asarray(x, kind) for x, kind in zip(given, types, strict=True)]
        if name in _BOUNDS and (bound := operands[1].expr).kind == ex.CONSTANT and not np.isnan(bound.detail):
            name = _BOUNDS[name]
        if dtype.kind != "f":
            return operands[0] if name == "floor" else self.apply(name, operands, dtype)
        result = self.apply(*self.multiply_adds.join(name, operands), dtype)
        if name == "multiply":
            self.multiply_adds.note(result, operands)
        return result

    def maximum(self, a: Any, b: Any) -> Symbolic:
        return self.elementwise("maximum", a, b)

    def where(self, condition: Any, a: Any, b: Any) -> Symbolic:
        dtype = np.result_type(*(x.dtype if isinstance(x, Symbolic) else x for x in (a, b)))
        return self.apply(
            "where", [self.asarray(condition, BOOL), self.asarray(a, dtype), self.asarray(b, dtype)], dtype
        )

    def sign(self, x: Symbolic) -> Symbolic:
        return self.where(x > 0, 1, x if x.dtype.kind == "u" else self.where(x < 0, -1, x))

    def power(self, x: Symbolic, exponent: Any) -> Symbolic:
        if type(exponent) not in (int, float) or x.dtype.kind != "f" or not np.isfinite(exponent):
            raise Untraceable("it takes a power other than of floats to a fixed number")
        if exponent == 0:
            return self.full(x.shape, 1, x.dtype)
        if exponent != int(exponent):
            if exponent == 0.5:
                return self.elementwise("sqrt", x)
            return self.elementwise("exp", self.elementwise("log", self.where(x == -np.inf, np.inf, x)) * exponent)
        if exponent < 0:
            return self.power(1 / x, -exponent)
        half = self.power(x * x, exponent // 2) if exponent > 1 else None
        return x if half is None else half * x if exponent % 2 else half

    def reduce(self, function: str, x: Symbolic, axis: Axes, keepdims: bool) -> Symbolic:
        """One `Reduction` for each run of reduced axes that lie together in memory, from the innermost."""
        if x.dtype in (FLOAT16, BOOL):
            raise Untraceable(f"there is no kernel for a reduction of {x.dtype}")
        axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
        order = tuple(i for i in self.settle(partial(memory_order, x.strides)) if x.shape[i] != 1)
        for run in reversed([list(run) for reduced, run in groupby(order, axes.__contains__) if reduced]):
            extent, inner = (prod(x.shape[i] for i in part) for part in (run, order[order.index(run[-1]) + 1 :]))
            shape = tuple(1 if i in run else n for i, n in enumerate(x.shape))
            terms, detail = x.operand(order), Reduction(function, x.size // (extent * inner), extent, inner)
            detail = detail._replace(kernel=self.settle(partial(_reducing_kernel, terms, detail)))
            if not detail.allows(ex.cuts_of(terms.dims)):
                terms = self.copy_of(terms).whole
            expr = self.add_expr(ex.REDUCE, detail, (terms,), prod(shape), x.dtype)
            x = Symbolic(self, expr, shape, dense_strides(shape, order))
        return x if keepdims else x.reshape([n for i, n in enumerate(x.shape) if i not in axes])

    def matmul(self, a: Symbolic, b: Symbolic) -> Symbolic:
        """A product of matrices is a convolution without spatial axes, or the gradient of one that fits its layout."""
        if a.ndim < 2 or b.ndim != 2 or a.dtype != b.dtype or a.dtype.kind != "f" or a.shape[-1] != len(b):
            raise Untraceable("it takes a product other than of floats by one matrix")
        rows, point = a.reshape(-1, len(b)), Window()
        a_by_columns, b_by_columns = self.settle(lambda: (rows.strides[0] == 1 < rows.strides[1], b.strides[0] == 1))
        if a_by_columns:
            y = self.record_primitive("convolve_filter_gradient", b, rows.T, point, 1)
        elif b_by_columns:
            y = self.record_primitive("convolve", rows, b.T, point, 1)
        else:
            y = self.record_primitive("convolve_data_gradient", rows, b, point, 1)
        return y.reshape(*a.shape[:-1], b.shape[1])
