"""Tensors that are filled, counted or drawn, and the numbers that follow from sizes."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import sympy

from minifw.io.building.symbols import Symbol
from minifw.io.pytorch.facts import Constant, Formula
from minifw.io.pytorch.rules import RULES, AtenBuilder, Operand, Size, translates
from minifw.proto.tensors import data_type_of
from minifw.refusals import require
from minifw.tensor_types import FLOAT32, INT64

_ARITHMETIC = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "Pow": "Pow", "PowByNatural": "Pow"}


@translates("full")
def _full(g: AtenBuilder, sizes: Sequence[Size], value: Operand) -> Symbol:
    return g.op("Expand", g.cast(value), g.integers(sizes))


for _name, _value in {"zeros": 0, "ones": 1, "empty": 0}.items():
    translates(f"{_name} {_name}.memory_format")(partial(_full, value=_value))
    RULES[f"new_{_name}"] = lambda g, x, sizes, value=_value: _full(g, sizes, value)
    RULES[f"{_name}_like"] = lambda g, x, value=_value: g.filled(x, value)

RULES["new_full"] = lambda g, x, sizes, value: _full(g, sizes, value)
RULES["zero"] = RULES["zeros_like"]
RULES["scalar_tensor"] = AtenBuilder.cast
translates("full_like fill.Scalar fill.Tensor")(AtenBuilder.filled)


@translates("copy")
def _copy(g: AtenBuilder, x: Symbol, source: Symbol) -> Symbol:
    is_whole = source.shape == x.shape and None not in x.shape
    return g.cast(source) if is_whole else g.filled(x, source)


@translates("arange.start_step arange.start")
def _range(g: AtenBuilder, start: Operand, stop: Operand, step: Operand = 1) -> Symbol:
    bounds = start, stop, step
    are_whole = all(x.dtype == INT64 if isinstance(x, Symbol) else x == int(x) for x in bounds)
    if are_whole:
        return g.cast(g.typed(g.op("Range", *(g.cast(x, INT64) for x in bounds)), INT64))
    is_fixed = not any(isinstance(x, Symbol) for x in bounds)
    require(is_fixed and g.result.dtype == FLOAT32, "a range of fractions needs fixed bounds, and floats")
    return g.constant([start + i * step for i in range(g.result.shape[0])], g.result.dtype)  # type: ignore[operator]


RULES["arange"] = lambda g, stop: _range(g, 0, stop)


@translates("constant")
def _constant(g: AtenBuilder, constant: Constant) -> Symbol:
    return g.constant(constant.elements, g.result.dtype)


@translates("draw")
def _draw(g: AtenBuilder, _: Any, sampler: str, sizes: Sequence[Size], order: Any, dtype: Any, *settings: float) -> Any:
    if sampler == "bernoulli_":
        chances = g.op("Expand", g.constant(settings[0] if settings else 0.5, FLOAT32), g.integers(sizes))
        return g.op("Bernoulli", chances, dtype=data_type_of(g.result.dtype))
    kind, names = ("UniformFill", ("min", "max")) if sampler == "uniform_" else ("GaussianFill", ("mean", "std"))
    return g.op(kind, g.integers(sizes), input_as_shape=1, **dict(zip(names, map(float, settings), strict=False)))


RULES["rand"] = lambda g, sizes: _draw(g, None, "uniform_", sizes, None, None)
RULES["randn"] = lambda g, sizes: _draw(g, None, "normal_", sizes, None, None)
RULES["sym_size.int"] = lambda g, x, axis: g.reshape(g.op("Shape", x, axes=[axis]), ())


@translates("formula")
def _formula(g: AtenBuilder, formula: Formula, *given: Symbol) -> Symbol:
    known = dict(zip(formula.symbols, given, strict=True))

    def built(expr: sympy.Basic) -> Symbol:
        if expr.is_Symbol or expr.is_Integer:
            return known[expr] if expr.is_Symbol else g.constant(int(expr), INT64)
        name = type(expr).__name__
        require(name in (*_ARITHMETIC, "FloorDiv", "CleanDiv", "Mod", "PythonMod"), f"it cannot compute {expr}")
        terms = list(map(built, expr.args))
        if name in _ARITHMETIC:
            return reduce(partial(g.op, _ARITHMETIC[name]), terms)
        rest = g.op("Mod", *terms, sign_follow_divisor=1)
        return rest if name.endswith("Mod") else g.op("Div", g.op("Sub", terms[0], rest), terms[1])

    return built(formula.expr)
