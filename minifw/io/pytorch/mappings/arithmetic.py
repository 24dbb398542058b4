"""Functions of several tensors or numbers, which are broadcast and promoted to one type."""

from functools import partial, reduce

import numpy as np

from minifw.io.building.symbols import Symbol
from minifw.io.pytorch.rules import RULES, AtenBuilder, Operand, translates
from minifw.refusals import require
from minifw.tensor_types import BOOL, FLOAT32, INT64, DType

_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2}
_OF_NUMBERS = {"b": BOOL, "i": INT64, "f": FLOAT32}


def _overloads(*names: str) -> str:
    return " ".join(f"{name}.{kind}" for name in names for kind in ("Tensor", "Scalar"))


def _promoted(g: AtenBuilder, *operands: Operand) -> DType:
    """Of bool, integer and float the highest kind wins. Within it, tensors with axes come first and numbers last."""
    ranked = []
    for x in operands:
        if isinstance(x, Symbol) and x not in g.numbers:
            ranked.append((_KINDS[x.dtype.kind], 1 + bool(x.shape), x.dtype))
        else:
            kind = (x.dtype if isinstance(x, Symbol) else np.dtype(type(x))).kind
            ranked.append((_KINDS[kind], 0, _OF_NUMBERS[kind]))
    best = max(each[:2] for each in ranked)
    dtype: DType = reduce(np.promote_types, (each[2] for each in ranked if each[:2] == best))
    return dtype


def _binary(kind: str, g: AtenBuilder, a: Operand, b: Operand) -> Symbol:
    return g.op(kind, g.cast(a), g.cast(b))


@translates(_overloads("mul"))
def _times(g: AtenBuilder, a: Operand, b: Operand) -> Symbol:
    if g.result.dtype == FLOAT32 and not isinstance(b, Symbol):
        return g.scale(g.cast(a), b)
    return _binary("And" if g.result.dtype == BOOL else "Mul", g, a, b)


def _weighted(kind: str, g: AtenBuilder, a: Operand, b: Operand, alpha: Operand) -> Symbol:
    return g.op(kind, g.cast(a), g.cast(b) if alpha == 1 else _times(g, b, alpha))


translates(_overloads("add"))(partial(_weighted, "Add"))
translates(_overloads("sub"))(partial(_weighted, "Sub"))
translates(_overloads("rsub"))(lambda g, a, b, alpha: _weighted("Sub", g, b, a, alpha))
translates(_overloads("div"))(partial(_binary, "Div"))
translates(_overloads("fmod"))(partial(_binary, "Mod"))


@translates(_overloads("remainder"))
def _remainder(g: AtenBuilder, a: Symbol, b: Operand) -> Symbol:
    return g.op("Mod", g.cast(a), g.cast(b), sign_follow_divisor=1)


@translates("floor_divide floor_divide.Scalar div.Tensor_mode div.Scalar_mode")
def _rounded_quotient(g: AtenBuilder, a: Symbol, b: Operand, rounding: str | None = "floor") -> Symbol:
    require(rounding is None or g.result.dtype.kind != "f", "it rounds only the quotients of integers")
    quotient = _binary("Div", g, a, b)
    if rounding != "floor":
        return quotient
    was_rounded_up = g.op("NE", _remainder(g, a, b), _binary("Mod", g, a, b))
    return g.op("Sub", quotient, g.cast(g.typed(was_rounded_up, BOOL)))


@translates("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(g: AtenBuilder, base: Operand, exponent: Operand) -> Symbol:
    if g.result.dtype == FLOAT32 and not isinstance(exponent, Symbol):
        return g.op("Pow", g.cast(base), exponent=float(exponent))
    return _binary("Pow", g, base, exponent)


def _compare(kind: str, g: AtenBuilder, a: Symbol, b: Operand) -> Symbol:
    dtype = _promoted(g, a, b)
    return g.cast(g.typed(g.op(kind, g.cast(a, dtype), g.cast(b, dtype)), BOOL))


def _logical(kind: str, g: AtenBuilder, a: Symbol, b: Symbol) -> Symbol:
    return g.cast(g.typed(g.op(kind, g.cast(a, BOOL), g.cast(b, BOOL)), BOOL))


def _bitwise(kind: str, g: AtenBuilder, a: Symbol, b: Operand) -> Symbol:
    return _binary(kind if g.result.dtype == BOOL else f"Bitwise{kind}", g, a, b)


for _kind in ("EQ", "NE", "LT", "LE", "GT", "GE"):
    translates(_overloads(_kind.lower()))(partial(_compare, _kind))
for _kind in ("And", "Or", "Xor"):
    RULES[f"logical_{_kind.lower()}"] = partial(_logical, _kind)
    translates(_overloads(f"bitwise_{_kind.lower()}", f"__{_kind.lower()}__"))(partial(_bitwise, _kind))


def _extreme(kind: str, g: AtenBuilder, a: Symbol, b: Symbol) -> Symbol:
    """At a tie minifw's gradient goes to the first operand, and PyTorch's half to each."""
    pair = g.cast(a), g.cast(b)
    y = g.op(kind, *pair, broadcast=1)
    if not g.needs_grad:
        return y
    return g.op("Add", g.scale(y, 0.5), g.scale(g.op(kind, *pair[::-1], broadcast=1), 0.5))


RULES["maximum"] = partial(_extreme, "Max")
RULES["minimum"] = partial(_extreme, "Min")


@translates("clamp clamp.Tensor clamp_min clamp_min.Tensor")
def _clamp(g: AtenBuilder, x: Symbol, low: Operand | None, high: Operand | None = None) -> Symbol:
    """An element that equals a bound keeps its gradient, as it does in Max and Min but not in Clip."""
    y = g.cast(x)
    for kind, bound in (("Max", low), ("Min", high)):
        y = y if bound is None else g.op(kind, y, g.cast(bound), broadcast=1)
    return y


translates("clamp_max clamp_max.Tensor")(lambda g, x, high: _clamp(g, x, None, high))


@translates("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(g: AtenBuilder, condition: Symbol, a: Operand, b: Operand) -> Symbol:
    return g.where(g.cast(condition, BOOL), g.cast(a), g.cast(b))


translates(_overloads("masked_fill"))(lambda g, x, mask, value: _where(g, mask, value, x))
