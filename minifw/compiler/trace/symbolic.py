"""The stand-in for an array that functions are traced with, and the arithmetic that it records."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import groupby
from math import isnan, prod
from typing import Any, NoReturn, get_args

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minifw import tuning
from minifw.compiler.ir.expressions import (
    Assemble,
    Constant,
    Data,
    Elementwise,
    Expr,
    KernelCall,
    Place,
    Reduce,
    View,
    copy_of,
    kernel_behind,
)
from minifw.compiler.ir.kernel import Kernel
from minifw.compiler.ir.layouts import dense_strides, joint, memory_order, remembered, suits_vectors
from minifw.compiler.ir.operations import Bound, Combiner, Operation, Series, Ufunc
from minifw.compiler.ir.walks import ReducedAxes, cuts_of, inverse
from minifw.compiler.trace.primitives.matmul import batched_matmul, matmul
from minifw.compiler.trace.strided import Strided
from minifw.compiler.trace.tape import Tape, Untraceable
from minifw.tensor_types import BOOL, FLOAT16, FLOAT32, FLOAT64, UINT16, DType, Shape, along

Axes = int | Sequence[int] | None

_SERIES = get_args(Series)
_ON_BOOLS: set[Ufunc] = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "equal", "not_equal"}
_BOUNDS: dict[Ufunc, Bound] = {"maximum": "at_least", "minimum": "at_most"}


def _method(ufunc: Ufunc) -> Callable[..., "Symbolic"]:
    return lambda *operands: elementwise(operands[0].tape, ufunc, *operands)


def _reflected(ufunc: Ufunc) -> Callable[["Symbolic", Any], "Symbolic"]:
    return lambda right, left: elementwise(right.tape, ufunc, left, right)


class Symbolic(Strided):
    """It has the part of `ndarray`'s interface that fuses."""

    __slots__ = ()
    __array_ufunc__ = None  # makes NumPy's arrays and scalars defer to the reflected operators

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"an array's {name} is not traced")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise Untraceable("reading an array's elements in Python")

    __bool__ = __float__ = __int__ = item = all = __array__

    __add__ = _method("add")
    __radd__ = _reflected("add")
    __sub__ = _method("subtract")
    __rsub__ = _reflected("subtract")
    __mul__ = _method("multiply")
    __rmul__ = _reflected("multiply")
    __truediv__ = _method("divide")
    __rtruediv__ = _reflected("divide")
    __floordiv__ = _method("floor_divide")
    __rfloordiv__ = _reflected("floor_divide")
    __and__ = _method("bitwise_and")
    __rand__ = _reflected("bitwise_and")
    __or__ = _method("bitwise_or")
    __ror__ = _reflected("bitwise_or")
    __xor__ = _method("bitwise_xor")
    __rxor__ = _reflected("bitwise_xor")
    __lshift__ = _method("left_shift")
    __rshift__ = _method("right_shift")
    __lt__ = _method("less")
    __le__ = _method("less_equal")
    __gt__ = _method("greater")
    __ge__ = _method("greater_equal")
    __eq__, __ne__ = _method("equal"), _method("not_equal")  # type: ignore[assignment]
    __neg__ = _method("negative")
    __abs__ = _method("absolute")
    __invert__ = _method("invert")

    def __pow__(self, exponent: Any) -> "Symbolic":
        return power(self, exponent)

    def __matmul__(self, other: Any) -> "Symbolic":
        b = as_symbolic(self.tape, other)
        if self.ndim < 2 or b.ndim < 2 or self.dtype != b.dtype or b.dtype.kind != "f" or self.shape[-1] != b.shape[-2]:
            raise Untraceable(f"the product of {self.dtype} {self.shape} and {b.dtype} {b.shape}")
        if b.ndim == 2:
            rows: Symbolic = self.tape.lower(matmul, self.reshape(-1, len(b)), b)
            return rows.reshape(*self.shape[:-1], b.shape[1])
        batch = np.broadcast_shapes(self.shape[:-2], b.shape[:-2])
        y: Symbolic = self.tape.lower(batched_matmul, *(x.broadcast_to(batch + x.shape[-2:]) for x in (self, b)))
        return y

    def astype(self, dtype: Any, copy: bool = True) -> "Symbolic":
        return self if dtype == self.expr.dtype else _apply("astype", [self], np.dtype(dtype))

    def sum(self, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> "Symbolic":
        return _reduce("add", self.astype(dtype or np.empty(0, self.dtype).sum().dtype), axis, keepdims)

    def prod(self, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> "Symbolic":
        return _reduce("multiply", self.astype(dtype or np.empty(0, self.dtype).prod().dtype), axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> "Symbolic":
        return _reduce("maximum", self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> "Symbolic":
        return _reduce("minimum", self, axis, keepdims)

    def mean(self, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> "Symbolic":
        total = self.sum(axis, FLOAT64, keepdims)
        return (total * (total.size / self.size)).astype(dtype or (self.dtype if self.dtype.kind == "f" else FLOAT64))

    def var(self, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> "Symbolic":
        if self.dtype != FLOAT32:
            return ((self - self.mean(axis, keepdims=True)) ** 2).mean(axis, dtype, keepdims)
        # Sums of float32 in float64 have digits to spare for the cancellation, so one pass gives both moments.
        wide = self.astype(FLOAT64)
        variance = (wide**2).mean(axis, keepdims=keepdims) - wide.mean(axis, keepdims=keepdims) ** 2
        return elementwise(self.tape, "maximum", variance, 0.0).astype(dtype or FLOAT32)


def as_symbolic(tape: Tape, given: Any, dtype: Any = None) -> Symbolic:
    if isinstance(given, Symbolic):
        return given if dtype is None or dtype is given.expr.dtype else given.astype(dtype)
    array = np.array(given, dtype, order="C")
    expr = tape.add(Constant(array.item(), array.dtype)) if array.size == 1 else tape.labelled(Data(array))
    return Symbolic(tape, expr, array.shape)


def _stored(x: Symbolic) -> Expr:
    """x in row-major order. If that only rearranges a result, whatever computes it can write it there."""
    expr = x.dense().expr
    if not (isinstance(expr, Elementwise) and expr.operation == "copy") or expr.steady:
        return expr
    [(source, dims, _)] = expr.args
    back = inverse(dims)
    if back is None or source.size != expr.size or not isinstance(source, Elementwise | KernelCall):
        return expr
    return x.tape.add(Assemble([x.tape.add(Place(source.whole, back, 0))]))


def call_kernel(kernel: Kernel, inputs: Sequence[Symbolic], shape: Shape, dtype: DType) -> Symbolic:
    """The result of a back end's kernel. The inputs are made row-major first."""
    tape = inputs[0].tape
    args = tuple(_stored(x).whole for x in inputs)
    return Symbolic(tape, tape.add(KernelCall(kernel, args, prod(shape), dtype)), shape)


def _apply(operation: Operation, operands: Sequence[Symbolic], dtype: DType) -> Symbolic:
    """An elementwise expression. It is laid out like its operands, and not repeated where they all are."""
    tape = operands[0].tape
    shape, core, strides, order, walks, result_strides = joint(*[(x.shape, x.strides) for x in operands])
    views = [
        View(x.expr, dims, x.offset)
        if suits_vectors(dims)
        else Strided(tape, x.expr, core, steps, x.offset).operand(order)
        for x, steps, dims in zip(operands, strides, walks, strict=True)
    ]
    return Symbolic(tape, tape.add(Elementwise(operation, tuple(views), prod(core), dtype)), shape, result_strides)


def to_bfloat16(x: Symbolic) -> Symbolic:
    """The bits of float32 that is rounded to bfloat16, for a kernel that multiplies those."""
    return _apply("to_bfloat16", [x], UINT16)


def _has_code(ufunc: Ufunc, dtype: DType) -> bool:
    if dtype == BOOL:
        return ufunc in _ON_BOOLS
    if ufunc == "floor_divide":
        return dtype.kind != "f"
    if ufunc == "power":
        return dtype == FLOAT32 or dtype.kind == "u"
    return dtype == FLOAT32 or ufunc not in _SERIES


@remembered
def _types(ufunc: Ufunc, *kinds: type | str) -> tuple[DType, ...]:
    """Of a ufunc's operands and its result. A Python number has a type, and an array the letter of a dtype."""
    given = [np.dtype(kind) if isinstance(kind, str) else kind for kind in kinds]
    types: tuple[DType, ...] = getattr(np, ufunc).resolve_dtypes((*given, None))
    first = types[0]
    if FLOAT16 in types or not _has_code(ufunc, first):
        raise Untraceable(f"{ufunc} of {first}")
    if len(set(types[:-1])) > 1:  # NumPy compares int64 with uint64 as they are
        raise Untraceable(f"{ufunc} of {first} and {types[1]}")
    return types


def elementwise(tape: Tape, ufunc: Ufunc, *given: Any) -> Symbolic:
    """With NumPy's rules for types."""
    kinds: list[Any] = [type(x) if type(x) in (int, float) else as_symbolic(tape, x).expr.dtype.char for x in given]
    *types, dtype = _types(ufunc, *kinds)
    operands = [as_symbolic(tape, x, kind) for x, kind in zip(given, types, strict=True)]
    operation: Operation = ufunc
    if ufunc in _BOUNDS and isinstance(bound := operands[1].expr, Constant) and not isnan(bound.number):
        operation = _BOUNDS[ufunc]
    if dtype.kind != "f":
        return operands[0] if operation in ("floor", "ceil") else _apply(operation, operands, dtype)
    result = _apply(*tape.multiply_adds.join(operation, operands), dtype)
    if operation == "multiply":
        tape.multiply_adds.note(result, operands)
    return result


def select(tape: Tape, condition: Any, a: Any, b: Any) -> Symbolic:
    """NumPy's `where`."""
    dtype = np.result_type(*(x.dtype if isinstance(x, Symbolic) else x for x in (a, b)))
    operands = [as_symbolic(tape, condition, BOOL), as_symbolic(tape, a, dtype), as_symbolic(tape, b, dtype)]
    return _apply("where", operands, dtype)


def power(x: Symbolic, exponent: Any) -> Symbolic:
    """Whole powers that are fixed are products, by repeated squaring."""
    tape = x.tape
    if type(exponent) not in (int, float) or not np.isfinite(exponent):
        return elementwise(tape, "power", x, exponent)
    if x.dtype.kind != "f":
        raise Untraceable(f"a power of {x.dtype}")
    if exponent == 0:
        return as_symbolic(tape, 1, x.dtype).broadcast_to(x.shape)
    if exponent == 0.5:
        return elementwise(tape, "sqrt", x)
    if exponent != int(exponent):
        logarithm = elementwise(tape, "log", select(tape, x == -np.inf, np.inf, x))
        return elementwise(tape, "exp", logarithm * exponent)
    if exponent < 0:
        return power(1 / x, -exponent)
    if exponent == 1:
        return x
    even = power(x * x, exponent // 2)
    return even * x if exponent % 2 else even


def _reducing_kernel(terms: View, axes: ReducedAxes) -> Kernel | None:
    """The kernel whose epilogue could do a reduction, if there is one."""
    call = kernel_behind(terms)
    if call is None or axes.outer > 1 or axes.inner == 1:
        return None
    rows = call.kernel.rows
    return call.kernel if rows and rows.reduces and rows.columns == axes.inner else None


def _is_spelled_out(x: Symbolic, run: Sequence[int], inner: int) -> bool:
    """Whether the terms are a few long rows that are in memory anyway."""
    is_stored = not isinstance(x.expr, Elementwise) and all(x.strides[i] for i in run)
    return is_stored and len(run) == 1 and x.shape[run[0]] <= tuning.SPELLED_TERMS and inner >= tuning.LONG_RUN


def _reduce(combiner: Combiner, x: Symbolic, axis: Axes, keepdims: bool) -> Symbolic:
    """One `Reduce` for each run of reduced axes that lie together in memory, from the innermost."""
    tape = x.tape
    if x.dtype in (FLOAT16, BOOL):
        raise Untraceable(f"a reduction of {x.dtype}")
    reduced = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    order = tuple(i for i in tape.settle(partial(memory_order, x.strides)) if x.shape[i] != 1)
    runs = [list(run) for is_reduced, run in groupby(order, reduced.__contains__) if is_reduced]
    for run in reversed(runs):
        extent = prod(x.shape[i] for i in run)
        inner = prod(x.shape[i] for i in order[order.index(run[-1]) + 1 :])
        axes = ReducedAxes(x.size // (extent * inner), extent, inner)
        if tape.settle(partial(_is_spelled_out, x, run, inner)):
            x = reduce(partial(elementwise, tape, combiner), (x[along(run[0], slice(i, i + 1))] for i in range(extent)))
            continue
        terms = x.operand(order)
        kernel = tape.settle(partial(_reducing_kernel, terms, axes))
        expr = Reduce(combiner, terms, axes, kernel)
        if not expr.allows(cuts_of(terms.dims)):
            expr = Reduce(combiner, tape.add(copy_of(terms)).whole, axes, kernel)
        shape = tuple(1 if i in run else n for i, n in enumerate(x.shape))
        x = Symbolic(tape, tape.add(expr), shape, dense_strides(shape, order))
    return x if keepdims else x.reshape([n for i, n in enumerate(x.shape) if i not in reduced])
