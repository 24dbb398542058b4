"""Tracing: a definition is run on symbolic arrays, and leaves the expressions of its outputs.

So an operator's formula is written once, and its fused kernels follow from it.
"""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import groupby
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minifw.ops.errors import OperatorError
from minifw.ops.types import BOOL, FLOAT16, FLOAT32, INT64, DType, Shape
from minifw.ops.window import Window
from minifw.planner import expressions as ex
from minifw.planner.backend import DEFINITION
from minifw.planner.definitions import Definition
from minifw.planner.expressions import Expr, Reduction, View
from minifw.planner.graph import Node, Tensor
from minifw.planner.symbolic import Axes, Symbolic, Untraceable, dense_strides

_SERIES = ("exp", "expm1", "log", "log1p", "tanh")  # written for float32 alone
_UFUNCS = {*_SERIES, "add", "subtract", "multiply", "divide", "negative", "absolute", "sqrt", "floor", "isnan"}
_UFUNCS |= {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "maximum", "minimum"}
_UFUNCS |= {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"}
_ON_BOOLS = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "equal", "not_equal"}
_LOGICAL = {"logical_and": "bitwise_and", "logical_or": "bitwise_or", "logical_xor": "bitwise_xor"}
_LOGICAL["logical_not"] = "invert"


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
        self._exprs: dict[tuple[Any, ...], Expr] = {}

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
            return given.astype(dtype or given.dtype)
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

    def concatenate(self, given: Sequence[Any], axis: int = 0) -> Symbolic:
        parts = [self.asarray(x) for x in given]
        axis, dtype = normalize_axis_index(axis, parts[0].ndim), np.result_type(*(x.dtype for x in parts))
        parts = [x.astype(dtype) for x in parts if x.shape[axis]]
        shape = (*parts[0].shape[:axis], sum(x.shape[axis] for x in parts), *parts[0].shape[axis + 1 :])
        order = _leading_order(parts)
        strides, places, start = dense_strides(shape, order), [], 0
        for x in parts:
            where = ex.merged((x.shape[i], strides[i]) for i in order), start * strides[axis]
            places.append(Expr(ex.PLACE, where, (x.operand(order),), x.size, dtype, self.node))
            start += x.shape[axis]
        whole = self.add_expr(ex.ASSEMBLE, None, tuple(place.whole for place in places), prod(shape), dtype)
        return Symbolic(self, whole, shape, strides)

    def stack(self, parts: Sequence[Symbolic], axis: int = 0) -> Symbolic:
        axis = normalize_axis_index(axis, parts[0].ndim + 1)
        return self.concatenate([x.reshape(*x.shape[:axis], 1, *x.shape[axis:]) for x in parts], axis)

    def pad(self, x: Symbolic, widths: Any, mode: str = "constant", constant_values: float = 0) -> Symbolic:
        if mode != "constant":
            raise Untraceable(f"it pads in the mode {mode}")
        for axis, pads in enumerate(np.broadcast_to(widths, (x.ndim, 2)).tolist()):
            if any(pads):
                before, after = (
                    self.full((*x.shape[:axis], n, *x.shape[axis + 1 :]), constant_values, x.dtype) for n in pads
                )
                x = self.concatenate([before, x, after], axis)
        return x

    # Arithmetic

    def apply(self, name: str, operands: Sequence[Symbolic], dtype: DType) -> Symbolic:
        """An elementwise expression. It is laid out like its operands, and not repeated where they all are."""
        shapes = {x.shape for x in operands} - {()}
        shape = np.broadcast_shapes(*shapes) if len(shapes) != 1 else shapes.pop()
        strides = [(0,) * (len(shape) - x.ndim) + x.strides for x in operands]
        core = tuple(n if any(steps) or n == 0 else 1 for n, *steps in zip(shape, *strides, strict=True))
        operands = [Symbolic(self, x.expr, core, s, x.offset) for x, s in zip(operands, strides, strict=True)]
        order = _leading_order(operands)
        expr = self.add_expr(ex.ELEMENTWISE, name, tuple(x.operand(order) for x in operands), prod(core), dtype)
        return Symbolic(self, expr, shape, dense_strides(core, order))

    def elementwise(self, name: str, *given: Any) -> Symbolic:
        """A ufunc, with NumPy's rules for types."""
        kinds = [type(x) if type(x) in (int, float) else self.asarray(x).dtype for x in given]
        *types, dtype = getattr(np, name).resolve_dtypes((*kinds, None))
        if FLOAT16 in types or (name in _SERIES and dtype != FLOAT32) or (BOOL in types and name not in _ON_BOOLS):
            raise Untraceable(f"there is no kernel for {name} of {types[0]}")
        operands = [self.asarray(x, kind) for x, kind in zip(given, types, strict=True)]
        if (
            name in ("maximum", "minimum")
            and operands[1].expr.kind == ex.CONSTANT
            and not np.isnan(operands[1].expr.detail)
        ):
            name = "at_least" if name == "maximum" else "at_most"
        return operands[0] if name == "floor" and dtype.kind != "f" else self.apply(name, operands, dtype)

    def maximum(self, a: Any, b: Any) -> Symbolic:
        return self.elementwise("maximum", a, b)

    def where(self, condition: Any, a: Any, b: Any) -> Symbolic:
        dtype = np.result_type(*(x.dtype if isinstance(x, Symbolic) else x for x in (a, b)))
        return self.apply(
            "where", [self.asarray(condition, BOOL), self.asarray(a, dtype), self.asarray(b, dtype)], dtype
        )

    def sign(self, x: Symbolic) -> Symbolic:
        return self.where(x > 0, 1, self.where(x < 0, -1, x))

    def power(self, x: Symbolic, exponent: Any) -> Symbolic:
        if type(exponent) not in (int, float) or x.dtype.kind != "f" or not np.isfinite(exponent):
            raise Untraceable("it takes a power other than of floats to a fixed number")
        if exponent == 0:
            return self.full(x.shape, 1, x.dtype)
        if exponent != int(exponent):
            return self.sqrt(x) if exponent == 0.5 else self.exp(self.log(x) * exponent)  # type: ignore[no-any-return]
        if exponent < 0:
            return self.power(1 / x, -exponent)
        half = self.power(x * x, exponent // 2) if exponent > 1 else None
        return x if half is None else half * x if exponent % 2 else half

    def reduce(self, function: str, x: Symbolic, axis: Axes, keepdims: bool) -> Symbolic:
        """One `Reduction` for each run of reduced axes that lie together in memory, from the innermost."""
        if x.dtype in (FLOAT16, BOOL):
            raise Untraceable(f"there is no kernel for a reduction of {x.dtype}")
        axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
        order = [i for i in x.order if x.shape[i] != 1]
        for run in reversed([list(run) for reduced, run in groupby(order, axes.__contains__) if reduced]):
            extent, inner = (prod(x.shape[i] for i in part) for part in (run, order[order.index(run[-1]) + 1 :]))
            shape = tuple(1 if i in run else n for i, n in enumerate(x.shape))
            detail = Reduction(function, x.size // (extent * inner), extent, inner)
            expr = self.add_expr(ex.REDUCE, detail, (x.operand(order),), prod(shape), x.dtype)
            x = Symbolic(self, expr, shape, dense_strides(shape, order))
        return x if keepdims else x.reshape([n for i, n in enumerate(x.shape) if i not in axes])

    def matmul(self, a: Symbolic, b: Symbolic) -> Symbolic:
        """A product of matrices is a convolution without spatial axes, or the gradient of one that fits its layout."""
        if a.ndim < 2 or b.ndim != 2 or a.dtype != b.dtype or a.dtype.kind != "f" or a.shape[-1] != len(b):
            raise Untraceable("it takes a product other than of floats by one matrix")
        rows, point = a.reshape(-1, len(b)), Window()
        if rows.strides[0] == 1 < rows.strides[1]:
            y = self.record_primitive("convolve_filter_gradient", b, rows.T, point, 1)
        elif b.strides[0] == 1:
            y = self.record_primitive("convolve", rows, b.T, point, 1)
        else:
            y = self.record_primitive("convolve_data_gradient", rows, b, point, 1)
        return y.reshape(*a.shape[:-1], b.shape[1])


def _leading_order(operands: Sequence[Symbolic]) -> Sequence[int]:
    """The layout of a result: that of an operand that is not broadcast. A private layout wins over row-major."""
    plain = range(operands[0].ndim)
    for x in operands:
        steps = [abs(stride) for extent, stride in zip(x.shape, x.strides, strict=True) if extent != 1]
        if all(steps) and steps != sorted(steps, reverse=True):
            return x.order
    return plain


class Trace(NamedTuple):
    inputs: dict[Tensor, Expr]
    outputs: dict[Tensor, Expr]
    checks: list[Expr]
    """For each `Context.insist`, a float32 that is 1 if the data is refused. The definitions then say why."""


def trace(nodes: Sequence[Node], wanted: Collection[Tensor], lowering: Lowering) -> Trace:
    """The expressions of the nodes' inputs and of the wanted outputs, whose layouts this chooses."""
    xp = Tracer(lowering)
    weights = {
        x
        for node in nodes
        for x, is_weight in zip(node.inputs, node.call.inputs_in(node.call.op.traits.weights), strict=True)
        if is_weight
    }
    arrays: dict[Tensor, Symbolic] = {}
    inputs: dict[Tensor, Expr] = {}
    for node in nodes:
        xp.node = node
        for x in node.reads:
            if x not in arrays:
                expr = inputs[x] = Expr(ex.INPUT, x, (), x.type.size, x.type.dtype, None)
                expr.steady = expr.weighted = x.steady and x in weights
                arrays[x] = Symbolic(xp, expr, x.type.shape, x.strides)
        arrays.update(zip(node.outputs, _trace_node(xp, node, [arrays[x] for x in node.reads]), strict=True))
    outputs = {}
    for node in nodes:
        xp.node = node
        for y in filter(wanted.__contains__, node.outputs):
            array = arrays[y]
            if y.type.size:
                array = array.dense(None if y.row_major else _leading_order([array]))
                array.expr = _fresh(array.expr, node)
                y.strides = None if array.strides == dense_strides(array.shape) else array.strides
            outputs[y] = array.expr
    return Trace(inputs, outputs, [_fresh(flag, flag.node) for flag in xp.checks])


def _fresh(expr: Expr, node: Node | None) -> Expr:
    """An output is computed anew in every run."""
    if expr.kind == ex.INPUT or expr.steady:
        expr = Expr(ex.ELEMENTWISE, "copy", (expr.whole,), expr.size, expr.dtype, node)
        expr.steady = False
    return expr


def _trace_node(xp: Tracer, node: Node, inputs: list[Symbolic]) -> list[Symbolic]:
    reason = ""
    if DEFINITION not in node.call.engines:
        try:
            if not all(x.type.size and xp.lowering.supports(x.type.dtype) for x in (*node.inputs, *node.outputs)):
                raise Untraceable("a blob is empty, or of a type without kernels")
            return [xp.asarray(y) for y in Definition(node)(xp, list(inputs))]
        except OperatorError:
            raise
        except Exception as problem:  # the definition itself will report it, if it is a fault
            reason = str(problem)
    layouts = [(x.shape, x.strides, x.offset) for x in inputs]
    call = Expr(ex.CALL, (layouts, reason), tuple(x.expr.whole for x in inputs), 0, FLOAT32, node)
    results = [Expr(ex.RESULT, i, (call.whole,), y.type.size, y.type.dtype, node) for i, y in enumerate(node.outputs)]
    return [Symbolic(xp, expr, y.type.shape) for expr, y in zip(results, node.outputs, strict=True)]
