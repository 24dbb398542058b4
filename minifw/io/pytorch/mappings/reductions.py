"""Sums, extremes, moments and softmax."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from minifw.io.building.symbols import Symbol
from minifw.io.pytorch.rules import RULES, AtenBuilder, translates
from minifw.refusals import require
from minifw.tensor_types import BOOL, FLOAT32, INT64

Dims = int | Sequence[int] | None


def _axes(x: Symbol, dims: Dims) -> list[int]:
    """None of them stands for all."""
    require(0 not in x.shape, "it reduces an empty tensor")
    named = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted(dim % x.ndim for dim in named) if x.ndim else []


def _reduce(kind: str, g: AtenBuilder, x: Symbol, dims: Dims = None, keepdim: bool = False) -> Symbol:
    return g.op(kind, g.cast(x), axes=_axes(x, dims) or None, keepdims=int(keepdim))


translates("sum sum.dim_IntList")(partial(_reduce, "ReduceSum"))
translates("mean mean.dim")(partial(_reduce, "ReduceMean"))
translates("prod prod.dim_int")(partial(_reduce, "ReduceProd"))
RULES["logsumexp"] = partial(_reduce, "ReduceLogSumExp")
RULES["cumsum"] = lambda g, x, dim: g.op("CumSum", g.cast(x), axis=dim)


def _truth(kind: str, g: AtenBuilder, x: Symbol, dims: Dims = None, keepdim: bool = False) -> Symbol:
    require(g.result.dtype == BOOL and dims != [], "it gives only booleans, along some axes")
    return _reduce(kind, g, x, dims, keepdim)


translates("any any.dim any.dims")(partial(_truth, "ReduceMax"))
translates("all all.dim all.dims")(partial(_truth, "ReduceMin"))


def _shared_extreme(kind: str, g: AtenBuilder, x: Symbol, dims: Dims = None, keepdim: bool = False) -> Symbol:
    """Equal extremes share the gradient. So each adds its distance from the extreme, which is 0, to a mean."""
    if not g.needs_grad:
        return _reduce(kind, g, x, dims, keepdim)
    total = partial(g.op, "ReduceSum", axes=_axes(x, dims) or None, keepdims=int(keepdim))
    distance = g.op("Sub", x, g.op("StopGradient", _reduce(kind, g, x, dims, True)))
    is_extreme = g.typed(g.op("EQ", distance, g.cast(0)), BOOL)
    count = g.op("Clip", total(g.cast(is_extreme)), min=1.0)
    nothing = g.op("Div", total(g.where(is_extreme, distance, g.cast(0))), count)
    return g.op("Add", g.op("StopGradient", _reduce(kind, g, x, dims, keepdim)), nothing)


def _position(kind: str, g: AtenBuilder, x: Symbol, dim: int | None, keepdim: bool) -> Symbol:
    if dim is None:
        return g.reshape(g.op(kind, g.reshape(x, [-1]), axis=0), g.result.shape)
    return g.op(kind, x, axis=dim, keepdims=int(keepdim))


def _first_extreme(word: str, g: AtenBuilder, x: Symbol, dim: int, keepdim: bool) -> list[Symbol]:
    return [_reduce(f"Reduce{word}", g, x, dim, keepdim), _position(f"Arg{word}", g, x, dim, keepdim)]


for _word in ("Max", "Min"):
    _name = _word.lower()
    translates(f"{_name} a{_name}")(partial(_shared_extreme, f"Reduce{_word}"))
    RULES[f"{_name}.dim"] = partial(_first_extreme, _word)
    RULES[f"arg{_name}"] = partial(_position, f"Arg{_word}")


@translates("var_mean.correction")
def _moments(g: AtenBuilder, x: Symbol, dims: Dims, correction: float | None, keepdim: bool) -> list[Symbol]:
    axes = _axes(x, dims)
    mean, variance = g.ops("Moments", [x], 2, axes=axes or None, keepdims=int(keepdim))
    if correction == 0:
        return [variance, mean]
    sizes = [g.reshape(g.integers([g.size(x, axis)]), ()) for axis in axes]
    count = g.cast(g.typed(reduce(partial(g.op, "Mul"), sizes, g.cast(1, INT64)), INT64), FLOAT32)
    freedom = g.op("Clip", g.op("Sub", count, g.cast(1 if correction is None else correction)), min=0.0)
    return [g.op("Div", g.op("Mul", variance, count), freedom), mean]


RULES["var.correction"] = lambda g, *arguments: _moments(g, *arguments)[0]


@translates("std_mean.correction")
def _deviation(g: AtenBuilder, *arguments: Any) -> list[Symbol]:
    """Where it is 0, so is its gradient."""
    variance, mean = _moments(g, *arguments)
    is_flat = g.op("EQ", variance, g.cast(0))
    return [g.where(is_flat, g.cast(0), g.op("Sqrt", g.where(is_flat, g.cast(1), variance))), mean]


RULES["std.correction"] = lambda g, *arguments: _deviation(g, *arguments)[0]


@translates("linalg_vector_norm norm.ScalarOpt_dim")
def _norm(g: AtenBuilder, x: Symbol, order: float | None, dims: Dims, keepdim: bool) -> Symbol:
    require(order in (None, 1, 2), f"it has the norms 1 and 2; got {order}")
    return _reduce("ReduceL1" if order == 1 else "ReduceL2", g, x, dims, keepdim)


def _softmax(kind: str, g: AtenBuilder, x: Symbol, dim: int, half_to_float: bool = False) -> Symbol:
    require(x.ndim, "it needs a tensor with axes")
    return g.op(kind, g.cast(x), axis=dim % x.ndim, single_axis=None if dim % x.ndim == x.ndim - 1 else 1)


translates("softmax.int _softmax")(partial(_softmax, "Softmax"))
translates("log_softmax.int _log_softmax")(partial(_softmax, "LogSoftmax"))


@translates("_safe_softmax")
def _safe_softmax(g: AtenBuilder, x: Symbol, dim: int) -> Symbol:
    """A row that is all minus infinity gives zeros, and so does its gradient."""
    is_hidden = g.op("EQ", _reduce("ReduceMax", g, x, dim, True), g.cast(float("-inf")))
    finite = g.typed(g.where(is_hidden, g.cast(0), g.cast(x)), g.result.dtype, x.shape)
    return g.where(is_hidden, g.cast(0), _softmax("Softmax", g, finite, dim))
