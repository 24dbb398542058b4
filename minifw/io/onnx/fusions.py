"""Runs of imported operators that a person would have written as one.

A pattern is a name that stands for a tensor, a number for a constant, or a tuple of an operator's type, patterns for
its inputs, and maybe a dict of the arguments that it must have. In that dict a string is a name for the value.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import Rule, Symbol

Bindings = dict[str, Any]

_COMMUTATIVE = {"Add", "Mul"}
_FUSIONS: dict[str, list[tuple[Any, Rule]]] = {}


def _match(patterns: Sequence[Any], values: Sequence[Any], found: Bindings) -> Iterator[Bindings]:
    """Each way in which the values fit the patterns."""
    if not patterns or len(patterns) != len(values):
        yield from [found] * (len(patterns) == len(values))
        return
    (pattern, *later), (value, *rest) = patterns, values
    if isinstance(pattern, str):
        if found.get(pattern, value) == value:
            yield from _match(later, rest, found | {pattern: value})
    elif isinstance(pattern, float):
        number = scalar(value) if isinstance(value, Symbol) else value
        if number is not None and math.isclose(number, pattern, rel_tol=1e-6):
            yield from _match(later, rest, found)
    elif (step := value.producer) and step.kind == pattern[0] and value is step.outputs[0]:
        wanted = pattern[-1] if isinstance(pattern[-1], dict) else {}
        inner, arguments = pattern[1 : len(pattern) - bool(wanted)], [step.arguments.get(name) for name in wanted]
        for inputs in [step.inputs, step.inputs[::-1]][: 1 + (step.kind in _COMMUTATIVE)]:
            if len(inner) == len(inputs):
                yield from _match([*inner, *wanted.values(), *later], [*inputs, *arguments, *rest], found)


def scalar(x: Symbol) -> float | None:
    """The number in a constant that has no axes."""
    return None if x.constant is None or x.ndim else float(x.constant)


def fuse(g: NetBuilder, y: Symbol) -> Symbol | None:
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
def _swish(g: NetBuilder, y: Symbol, x: Symbol) -> Symbol:
    return g.op("Swish", x)


_TWICE_CDF = ("Add", ("Erf", ("Scale", "x", {"scale": math.sqrt(0.5)})), 1.0)


@_fusion("Scale", ("Mul", "x", _TWICE_CDF), {"scale": 0.5})
@_fusion("Mul", "x", ("Scale", _TWICE_CDF, {"scale": 0.5}))
def _gelu(g: NetBuilder, y: Symbol, x: Symbol) -> Symbol:
    return g.op("Gelu", x)


_MEAN = {"axes": "axes", "keepdims": 1.0}
_CENTRED = ("Sub", "x", ("ReduceMean", "x", _MEAN))


@_fusion("Div", _CENTRED, ("Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTRED, {"exponent": 2.0}), _MEAN), "eps")))
def _layer_norm(g: NetBuilder, y: Symbol, x: Symbol, axes: list[int], eps: Symbol) -> Symbol | None:
    fits = axes and axes == list(range(axes[0], x.ndim)) and (scalar(eps) or 0) > 0
    return g.op("LayerNorm", x, axis=axes[0], epsilon=scalar(eps)) if fits else None


@_fusion("Add", ("Mul", ("LayerNorm", "x", {"axis": "axis", "epsilon": "epsilon"}), "gamma"), "beta")
def _affine(g: NetBuilder, y: Symbol, x: Symbol, gamma: Symbol, beta: Symbol, axis: int, epsilon: float) -> Any:
    fits = gamma.shape == beta.shape == x.shape[axis:]
    return fits and g.op("LayerNorm", x, gamma, beta, axis=axis, epsilon=epsilon, elementwise_affine=1)


@_fusion("Add", ("FC", "x", "w", "zeros", {"axis": "axis"}), "b")
def _bias(g: NetBuilder, y: Symbol, x: Symbol, w: Symbol, zeros: Symbol, b: Symbol, axis: int | None) -> Any:
    fits = b.shape == zeros.shape and zeros.constant is not None and not zeros.constant.any()
    return fits and g.op("FC", x, w, b, axis=axis)


@_fusion("FC", ("Reshape", "x"), "w", "b")
@_fusion("FC", ("Flatten", "x"), "w", "b")
def _flattening(g: NetBuilder, y: Symbol, x: Symbol, w: Symbol, b: Symbol) -> Any:
    return y.ndim == 2 and x.ndim > 1 and x.shape[0] == y.shape[0] and g.op("FC", x, w, b)


@_fusion("Reshape", ("Transpose", ("Reshape", "x", {"shape": "grid"}), {"axes": "axes"}))
def _shuffle(g: NetBuilder, y: Symbol, x: Symbol, grid: Sequence[int], axes: list[int]) -> Any:
    fits = y.shape == x.shape and axes == [0, 2, 1, *range(3, len(grid))] and x.dtype.kind == "f"
    return fits and x.shape[:2] == (grid[0], grid[1] * grid[2]) and g.op("ChannelShuffle", x, group=grid[1])


@_fusion("Reshape", ("Reshape", "x"))
def _reshapes(g: NetBuilder, y: Symbol, x: Symbol) -> Symbol:
    return g.reshape(x, y.shape)
