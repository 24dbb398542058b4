"""Runs of imported operators that a person would have written as one.

A pattern is a name that stands for a tensor, a number for a constant, or a tuple of an operator's type, patterns for
its inputs, and maybe a dict of the arguments that it must have. In that dict a string is a name for the value.
An operator that has any other argument does not match. The name "_" stands for anything, each time anew.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from minifw.io.building.operator_builder import OperatorBuilder
from minifw.io.building.symbols import Symbol
from minifw.io.building.tables import Rule

Bindings = dict[str, Any]

_COMMUTATIVE = {"Add", "Mul"}
_FUSIONS: dict[str, list[tuple[Any, Rule]]] = {}


def _match(patterns: Sequence[Any], values: Sequence[Any], found: Bindings) -> Iterator[Bindings]:
    """Each way in which the values fit the patterns."""
    if not patterns or len(patterns) != len(values):
        yield from [found] * (len(patterns) == len(values))
        return
    (pattern, *later), (value, *rest) = patterns, values
    if pattern == "_":
        yield from _match(later, rest, found)
    elif isinstance(pattern, str):
        if found.get(pattern, value) == value:
            yield from _match(later, rest, found | {pattern: value})
    elif isinstance(pattern, float):
        number = scalar(value) if isinstance(value, Symbol) else value
        if number is not None and math.isclose(number, pattern, rel_tol=1e-6):
            yield from _match(later, rest, found)
    elif (step := value.producer) and step.kind == pattern[0] and value is step.outputs[0]:
        wanted = pattern[-1] if isinstance(pattern[-1], dict) else {}
        inner, arguments = pattern[1 : len(pattern) - bool(wanted)], [step.arguments.get(name) for name in wanted]
        if any(given is not None and name not in wanted for name, given in step.arguments.items()):
            return
        for inputs in [step.inputs, step.inputs[::-1]][: 1 + (step.kind in _COMMUTATIVE)]:
            if len(inner) == len(inputs):
                yield from _match([*inner, *wanted.values(), *later], [*inputs, *arguments, *rest], found)


def scalar(x: Symbol) -> float | None:
    """The number in a constant that has no axes."""
    return None if x.constant is None or x.constant.ndim else float(x.constant)


def fuse(g: OperatorBuilder, y: Symbol) -> Symbol | None:
    """A simpler way to compute a new operator's output, if there is one."""
    for pattern, rule in _FUSIONS.get(y.producer.kind if y.producer else "", ()):
        for found in _match([pattern], [y], {}):
            if fused := rule(g, y, **found):
                return fused  # type: ignore[no-any-return]
    return None


def _fusion(*pattern: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _FUSIONS.setdefault(pattern[0], []).append((pattern, rule))
        return rule

    return register


@_fusion("Mul", "x", ("Sigmoid", "x"))
def _swish(g: OperatorBuilder, y: Symbol, x: Symbol) -> Symbol:
    return g.op("Swish", x)


def _gelu(g: OperatorBuilder, y: Symbol, x: Symbol) -> Symbol:
    return g.op("Gelu", x)


for _argument in [("Scale", "x", {"scale": math.sqrt(0.5)}), ("Div", "x", math.sqrt(2))]:
    _twice_cdf = ("Add", ("Erf", _argument), 1.0)
    _fusion("Scale", ("Mul", "x", _twice_cdf), {"scale": 0.5})(_gelu)
    _fusion("Mul", "x", ("Scale", _twice_cdf, {"scale": 0.5}))(_gelu)
    _fusion("Mul", ("Scale", "x", {"scale": 0.5}), _twice_cdf)(_gelu)


_ALONG = {"axes": "axes", "keepdims": 1.0, "noop_with_empty_axes": "_"}
_SHIFTED = ("Sub", "x", ("ReduceMax", "x", _ALONG | {"allow_empty": "_"}))


@_fusion("Sub", _SHIFTED, ("Log", ("ReduceSum", ("Exp", _SHIFTED), _ALONG)))
def _log_softmax(g: OperatorBuilder, y: Symbol, x: Symbol, axes: list[int] | None) -> Any:
    return axes and len(axes) == 1 and g.op("LogSoftmax", x, axis=axes[0], single_axis=1)


_CENTRED = ("Sub", "x", ("ReduceMean", "x", _ALONG))


@_fusion("Div", _CENTRED, ("Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTRED, {"exponent": 2.0}), _ALONG), "eps")))
def _layer_norm(g: OperatorBuilder, y: Symbol, x: Symbol, axes: list[int], eps: Symbol) -> Symbol | None:
    trailing = sorted(axis if axis < 0 else axis - (x.rank or 0) for axis in axes or ())
    fits = trailing and trailing == list(range(-len(trailing), 0)) and (scalar(eps) or 0) > 0
    return g.op("LayerNorm", x, axis=trailing[0], epsilon=scalar(eps)) if fits else None


@_fusion("Add", ("Mul", ("LayerNorm", "x", {"axis": "axis", "epsilon": "epsilon"}), "gamma"), "beta")
def _affine(g: OperatorBuilder, y: Symbol, x: Symbol, gamma: Symbol, beta: Symbol, axis: int, epsilon: float) -> Any:
    fits = spans_rows(gamma, axis) and beta.shape == gamma.shape
    return fits and g.op("LayerNorm", x, gamma, beta, axis=axis, epsilon=epsilon, elementwise_affine=1)


def spans_rows(weight: Symbol, axis: int) -> bool:
    """Whether a weight has all the axes from a negative `axis` on, and is repeated along none of them."""
    return axis < 0 and weight.rank == -axis and all(size is not None and size > 1 for size in weight.shape)


@_fusion("Add", ("BatchMatMul", "x", "w", {"broadcast": 1.0, "trans_b": "transposed"}), "b")
def _bias(g: OperatorBuilder, y: Symbol, x: Symbol, w: Symbol, b: Symbol, transposed: int | None) -> Any:
    fits = w in g.arrays and w.ndim == 2 and b.shape == (w.shape[0 if transposed else 1],)
    return fits and g.op("FC" if transposed else "FCTransposed", x, w, b, axis=-1)


@_fusion("FC", ("Flatten", "x", {"axis": "first"}), "w", "b", {"axis": "axis"})
def _flattening(
    g: OperatorBuilder, y: Symbol, x: Symbol, w: Symbol, b: Symbol, first: int | None, axis: int | None
) -> Any:
    return first in (None, 1) and (x.rank or 0) > 1 and axis in (None, -1) and g.op("FC", x, w, b)


@_fusion("ExpandDims", ("Gather", ("Shape", "x"), "index", {"axis": "axis", "dense_gradient": "_"}), {"dims": "dims"})
def _one_size(g: OperatorBuilder, y: Symbol, x: Symbol, index: Symbol, axis: int | None, dims: list[int]) -> Any:
    fits = axis in (None, 0, -1) and dims == [0] and scalar(index) is not None
    return fits and g.op("Shape", x, axes=[index.known()])
