"""Functions of two broadcast tensors."""

from functools import partial
from typing import Any, Literal

import numpy as np

from minifw.io.building.fusions import scalar
from minifw.io.building.symbols import Symbol
from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import EXPORTS, IMPORTS, exports, imports
from minifw.tensor_types import BOOL, FLOAT16, FLOAT32, INT64, UINT64

_LOGICAL = ("And", "Or", "Xor")
_RENAMED = {name: name for name in ("Add", "Sub", "Mul", "Div", *_LOGICAL)}
_RENAMED |= {f"Bitwise{name}": f"Bitwise{name}" for name in _LOGICAL}
_RENAMED |= {"EQ": "Equal", "LT": "Less", "LE": "LessOrEqual", "GT": "Greater", "GE": "GreaterOrEqual"}


def _aligned(g: GraphBuilder, op: Any, a: Symbol, b: Symbol) -> Symbol:
    """B as it meets A under NumPy's rule."""
    if op.broadcast and set(b.shape) <= {1}:
        return g.reshape(b, ())
    return g.unsqueeze(b, range(b.ndim, a.ndim - op.axis)) if op.broadcast and op.axis != -1 else b


def _import_binary(kind: str, g: NetBuilder, a: Symbol, b: Symbol) -> Symbol:
    return g.op(kind, a, b)


def _export_binary(kind: str, g: GraphBuilder, op: Any, a: Symbol, b: Symbol) -> Symbol:
    if a.dtype == BOOL and kind.startswith(("Less", "Greater")):
        a, b = g.widened(a), g.widened(b)
    return g.node(kind.removeprefix("Bitwise") if a.dtype == BOOL else kind, a, _aligned(g, op, a, b))


for _ours, _theirs in _RENAMED.items():
    IMPORTS[_theirs] = partial(_import_binary, _ours)
    EXPORTS[_ours] = partial(_export_binary, _theirs)
EXPORTS["NE"] = lambda g, op, a, b: g.node("Not", _export_binary("Equal", g, op, a, b))


@imports("Mul")
def _import_mul(g: NetBuilder, a: Symbol, b: Symbol) -> Symbol:
    for x, factor in ((a, b), (b, a)):
        if x.dtype == FLOAT32 and (number := scalar(factor)) is not None:
            return g.scale(x, number)
    return g.op("Mul", a, b)


@imports("Pow")
def _import_pow(g: NetBuilder, a: Symbol, b: Symbol) -> Symbol:
    """Squares and cubes are products in every runtime. Other fixed exponents would round less well than B does."""
    if a.dtype in (FLOAT16, FLOAT32) and scalar(b) in (2, 3):
        return g.op("Pow", a, exponent=scalar(b))
    return g.op("Pow", a, b)


@exports("Pow")
def _export_pow(g: GraphBuilder, op: Any, a: Symbol, b: Symbol | None = None) -> Symbol:
    base = g.cast(a, INT64) if a.dtype.kind == "u" else g.widened(a)
    return g.node("Pow", base, g.widened(_aligned(g, op, a, b)) if b else np.array(op.exponent, base.dtype))


@imports("Mod")
def _import_mod(g: NetBuilder, a: Symbol, b: Symbol, *, fmod: Literal[0, 1] = 0) -> Symbol:
    return g.op("Mod", a, b, sign_follow_divisor=None if fmod else 1)


@exports("Mod")
def _export_mod(g: GraphBuilder, op: Any, a: Symbol, b: Symbol | None = None) -> Symbol:
    a = g.widened(a)
    b = g.widened(_aligned(g, op, a, b)) if b else g.constant(op.divisor, a.dtype)
    if a.dtype.kind != "f" or not op.sign_follow_divisor:
        return g.node("Mod", a, b, fmod=int(not op.sign_follow_divisor))
    rest = g.node("Mod", a, b, fmod=1)  # the only kind for floats in the exported opset
    is_opposed = g.node("Equal", g.node("Sign", rest), g.node("Neg", g.node("Sign", b)))
    return g.node("Where", is_opposed, g.node("Add", rest, b), rest)


@imports("BitShift")
def _import_shift(g: NetBuilder, a: Symbol, b: Symbol, *, direction: str) -> Symbol:
    return g.op("BitShift", a, b, direction=direction)


@exports("BitShift")
def _export_shift(g: GraphBuilder, op: Any, a: Symbol, b: Symbol) -> Symbol:
    """The exported opset shifts only unsigned integers, and by less than their width.

    A negative number moves to the right as its complement does.
    """
    zero = np.array(0, INT64)
    places = g.cast(_aligned(g, op, a, b), INT64)
    is_within = g.node("Equal", g.node("BitwiseAnd", places, np.array(-64, INT64)), zero)
    bits = g.cast(a, INT64)
    keeps_sign = op.direction == "RIGHT" and a.dtype.kind == "i"
    sign = g.node("Neg", g.cast(g.node("Less", bits, zero), INT64)) if keeps_sign else zero
    operands = g.node("BitwiseXor", bits, sign), g.node("Where", is_within, places, zero)
    moved = g.node("BitShift", *(g.cast(x, UINT64) for x in operands), direction=op.direction)
    return g.node("BitwiseXor", g.node("Where", is_within, g.cast(moved, INT64), zero), sign)
