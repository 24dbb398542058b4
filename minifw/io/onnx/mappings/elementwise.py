"""Operators that work element by element."""

import inspect
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any, Literal

import numpy as np

from minifw.io.building.symbols import Symbol
from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.reading import element_type
from minifw.io.onnx.rules import EXPORTS, IMPORTS, exports, imports
from minifw.proto.tensors import data_type_of
from minifw.refusals import require
from minifw.tensor_types import FLOAT32, INT64, STRING, UINT8, DType, limits_of

_RENAMED: list[tuple[str, str, dict[str, str]]] = [
    # Ours, ONNX's, and our argument for each attribute. Their defaults agree.
    *((name, name, {}) for name in ("Abs", "Erf", "Exp", "Log", "Not", "Relu", "Sigmoid", "Sign", "Softplus")),
    *((name, name, {}) for name in ("Sqrt", "Tanh", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh")),
    *((name, name, {}) for name in ("Asinh", "Acosh", "Atanh", "Floor", "Ceil", "Round", "Reciprocal")),
    *((name, name, {}) for name in ("Softsign", "BitwiseNot")),
    ("IsInf", "IsInf", {"detect_negative": "detect_negative", "detect_positive": "detect_positive"}),
    ("Elu", "Elu", {"alpha": "alpha"}),
    ("LeakyRelu", "LeakyRelu", {"alpha": "alpha"}),
    ("Selu", "Selu", {"alpha": "alpha", "gamma": "scale"}),
    ("HardSigmoid", "HardSigmoid", {"alpha": "alpha", "beta": "beta"}),
]


def _map_unary(ours: str, theirs: str, arguments: Mapping[str, str]) -> None:
    @imports(theirs)
    def inward(g: NetBuilder, x: Symbol, **attributes: Any) -> Symbol:
        return g.op(ours, x, **{arguments[name]: value for name, value in attributes.items()})

    keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in arguments]
    vars(inward)["__signature__"] = inspect.Signature(keywords)

    @exports(ours)
    def outward(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
        return g.node(theirs, x, **{attribute: getattr(op, name) for attribute, name in arguments.items()})


for _row in _RENAMED:
    _map_unary(*_row)

EXPORTS["Sqr"] = lambda g, op, x: g.node("Mul", x, x)
EXPORTS["Negative"] = lambda g, op, x: g.node("Neg", g.widened(x) if x.dtype.kind == "u" else x)
IMPORTS["Neg"] = lambda g, x: g.op("Negative", x)
EXPORTS["Swish"] = lambda g, op, x: g.node("Mul", x, g.node("Sigmoid", x))
IMPORTS["Swish"] = lambda g, x, *, alpha=1.0: g.op("Mul", x, g.op("Sigmoid", g.scale(x, alpha)))
IMPORTS["HardSwish"] = lambda g, x: g.op("Mul", x, g.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))
IMPORTS["Mish"] = lambda g, x: g.op("Mish", x)
EXPORTS["Mish"] = lambda g, op, x: g.node("Mul", x, g.node("Tanh", g.node("Softplus", x)))
IMPORTS["IsNaN"] = lambda g, x: g.op("NE", x, x)
EXPORTS["IsNaN"] = lambda g, op, x: g.cast(g.node("IsNaN", x), UINT8)
EXPORTS["ReluN"] = lambda g, op, x: g.node("Clip", x, np.array(0, x.dtype), np.array(op.n, x.dtype))
EXPORTS["Rsqrt"] = lambda g, op, x: g.node("Reciprocal", g.node("Sqrt", g.widened(x)))
IMPORTS["Expm1"] = lambda g, x: g.op("Expm1", x)
IMPORTS["Log1p"] = lambda g, x: g.op("Log1p", x)


@exports("Relu")
def _export_relu(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    return x if x.dtype.kind == "u" else g.node("Relu", x)


@exports("Expm1")
def _export_expm1(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    """tanh(x / 2) * (exp(x) + 1), in which nothing cancels."""
    x = g.widened(x)
    tanh = g.node("Tanh", g.node("Mul", x, np.array(0.5, x.dtype)))
    return g.node("Mul", tanh, g.node("Add", g.node("Exp", x), np.array(1, x.dtype)))


@exports("Log1p")
def _export_log1p(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    """log(u) * x / (u - 1) with u = 1 + x, whose rounding the quotient corrects."""
    x = g.widened(x)
    one = np.array(1, x.dtype)
    u = g.node("Add", x, one)
    y = g.node("Mul", g.node("Log", u), g.node("Div", x, g.node("Sub", u, one)))
    is_x = g.node("Or", g.node("Equal", u, one), g.node("Equal", u, np.array(np.inf, x.dtype)))
    return g.node("Where", is_x, x, y)


@exports("Scale")
def _export_scale(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    wide = g.widened(x)
    return g.node("Mul", wide, np.array(op.scale, wide.dtype))


@imports("Gelu")
def _import_gelu(g: NetBuilder, x: Symbol, *, approximate: Literal["none", "tanh"] = "none") -> Symbol:
    return g.op("Gelu", x, fast_gelu=approximate == "tanh" or None)


@exports("Gelu")
def _export_gelu(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    return g.node("Gelu", x, approximate="tanh" if op.fast_gelu else "none")


@imports("Clip")
def _import_clip(
    g: NetBuilder, x: Symbol, low: Any = None, high: Any = None, *, min: Any = None, max: Any = None
) -> Symbol:
    if all(bound is None or _fits_argument(bound) for bound in (low, high)):
        low, high = (old if new is None else new.constant.item() for new, old in [(low, min), (high, max)])
        return g.op("Clip", x, min=high if None not in (low, high) and low > high else low, max=high)
    return g.gapped("Clip", {"X": x, "min": low, "max": high}, 1)[0]


def _fits_argument(x: Symbol) -> bool:
    """It is one number, which an int64 or a float32 holds exactly."""
    if x.constant is None or x.constant.size != 1 or np.isnan(x.constant).any():
        return False
    return np.can_cast(x.dtype, FLOAT32 if x.dtype.kind == "f" else INT64)


@exports("Clip")
def _export_clip(g: GraphBuilder, op: Any, *inputs: Symbol) -> Symbol:
    """A bound that is left out would be the largest finite number in ONNX, and would clip infinity."""
    x, *given = op.with_gaps(inputs)
    bounds = []
    for port, bound, limit in zip(("min", "max"), given, limits_of(x.dtype), strict=True):
        number = op.argument(port, x.dtype)
        bounds.append(g.reshape(bound, ()) if bound else np.array(limit if number is None else number, x.dtype))
    return g.node("Clip", x, *bounds)


def _import_broadcast(kind: str, g: NetBuilder, *xs: Symbol) -> Symbol:
    return g.op(kind, *xs, broadcast=1)


for _kind in ("Sum", "Mean", "Max", "Min", "Where"):
    IMPORTS[_kind] = partial(_import_broadcast, _kind)
for _kind in ("Max", "Min"):
    EXPORTS[_kind] = lambda g, op, *xs: g.node(op.definition.type, *xs)


@exports("Sum")
def _export_sum(g: GraphBuilder, op: Any, *xs: Symbol) -> Symbol:
    """As Add, which runtimes fuse better, and which takes integers."""
    return reduce(partial(g.node, "Add"), map(g.widened, xs) if len(xs) > 2 else xs)


@exports("Mean")
def _export_mean(g: GraphBuilder, op: Any, *xs: Symbol) -> Symbol:
    total = _export_sum(g, op, *map(g.widened, xs))
    return g.node("Div", total, np.array(len(xs), total.dtype))


@exports("WeightedSum")
def _export_weighted_sum(g: GraphBuilder, op: Any, *pairs: Symbol) -> Symbol:
    terms = zip(map(g.widened, pairs[::2]), pairs[1::2], strict=True)
    return _export_sum(g, op, *(g.node("Mul", x, g.cast(g.reshape(weight, ()), x.dtype)) for x, weight in terms))


@exports("Where")
def _export_where(g: GraphBuilder, op: Any, condition: Symbol, a: Symbol, b: Symbol) -> Symbol:
    return g.node("Where", g.unsqueeze(condition, range(1, a.ndim)) if op.broadcast_on_rows else condition, a, b)


def _require_numbers(source: DType, target: DType) -> None:
    require(source == target or STRING not in (source, target), "ONNX and Cast write numbers as strings differently")


@imports("Cast")
def _import_cast(g: NetBuilder, x: Symbol, *, to: int, saturate: int = 1, round_mode: str = "") -> Symbol:
    """The last two attributes concern only 8-bit floats, which are refused."""
    return _import_cast_like(g, x, Symbol("", dtype=element_type(to)))


@imports("CastLike")
def _import_cast_like(g: NetBuilder, x: Symbol, like: Symbol, *, saturate: int = 1, round_mode: str = "") -> Symbol:
    if x.dtype == like.dtype:
        return x
    _require_numbers(x.dtype, like.dtype)
    return g.op("Cast", x, to=data_type_of(like.dtype), from_type=data_type_of(x.dtype))


@exports("Cast HalfToFloat FloatToHalf")
def _export_cast(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    _require_numbers(x.dtype, g.result.dtype)
    if getattr(op, "clip", False):
        x = g.node("Clip", x, np.float32(-65504), np.float32(65504))
    return g.cast(x, g.result.dtype)


IMPORTS["Identity"] = lambda g, x: x


@exports("Copy CopyCPUToGPU CopyGPUToCPU CopyFromCPUInput EnsureCPUOutput EnsureDense Snapshot StopGradient")
def _export_identity(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    return x


@exports("ConstantFill")
def _export_fill(g: GraphBuilder, op: Any, like: Any = None, value: Any = None) -> Symbol:
    if value is None and None not in g.result.shape:
        return g.constant(np.broadcast_to(op.element(g.result.dtype).reshape(()), g.result.shape))
    value = op.element(g.result.dtype).reshape(()) if value is None else g.reshape(value, ())
    return g.node("Expand", value, filled_shape(g, op, like))


def filled_shape(g: GraphBuilder, op: Any, like: Symbol) -> Symbol:
    """Of a fill that has an input."""
    shape = g.integers(like) if op.input_as_shape else g.node("Shape", like)
    return g.node("Concat", shape, op.extra_shape, axis=0) if op.extra_shape else shape


for _kind in ("", "Bool", "ByteStringToUInt8", "Double", "Int", "Int64", "String"):
    EXPORTS[f"GivenTensor{_kind}Fill"] = lambda g, op, *like: g.constant(op.vector.reshape(g.result.shape))
