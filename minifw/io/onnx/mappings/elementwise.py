"""Operators that work element by element."""

import inspect
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any, Literal

import numpy as np

from minifw.io.onnx.fusions import scalar
from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.reading import element_type
from minifw.io.onnx.rules import EXPORTS, IMPORTS, Symbol, exports, imports
from minifw.proto.tensors import data_type_of
from minifw.refusals import require
from minifw.tensor_types import BOOL, FLOAT32

_RENAMED: list[tuple[str, str, dict[str, str]]] = [
    # Ours, ONNX's, and our argument for each attribute. Their defaults agree.
    *((name, name, {}) for name in ("Abs", "Erf", "Exp", "Log", "Not", "Relu", "Sigmoid", "Sign", "Softplus")),
    *((name, name, {}) for name in ("Sqrt", "Tanh")),
    ("Elu", "Elu", {"alpha": "alpha"}),
    ("LeakyRelu", "LeakyRelu", {"alpha": "alpha"}),
    ("Selu", "Selu", {"alpha": "alpha", "gamma": "scale"}),
    ("HardSigmoid", "HardSigmoid", {"alpha": "alpha", "beta": "beta"}),
]
_BINARY = {name: name for name in ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor")}
_BINARY |= {"EQ": "Equal", "LT": "Less", "LE": "LessOrEqual", "GT": "Greater", "GE": "GreaterOrEqual"}


def _map_unary(ours: str, theirs: str, arguments: Mapping[str, str]) -> None:
    @imports(theirs)
    def inward(g: NetBuilder, x: Symbol, **attributes: Any) -> Symbol:
        return g.op(ours, x, **{arguments[name]: value for name, value in attributes.items()})

    keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in arguments]
    vars(inward)["__signature__"] = inspect.Signature(keywords)

    @exports(ours)
    def outward(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
        return g.node(theirs, x, **{attribute: getattr(op, name) for attribute, name in arguments.items()})


def _import_binary(kind: str, g: NetBuilder, a: Symbol, b: Symbol) -> Symbol:
    if kind == "Mul" and scalar(a) is not None:
        a, b = b, a
    if a.dtype == FLOAT32 and (number := scalar(b)) is not None:
        if kind == "Pow":
            return g.op("Pow", a, exponent=number)
        if kind == "Mul":
            return g.scale(a, number)
    return g.op(kind, a, _import_cast_like(g, b, a) if kind == "Pow" else b)


def _export_binary(kind: str, g: GraphBuilder, op: Any, a: Symbol, b: Symbol | None = None) -> Symbol:
    if b is None:
        base = g.widened(a)
        return g.node(kind, base, np.array(op.exponent, base.dtype))
    if a.dtype == BOOL and kind.startswith(("Less", "Greater")):
        a, b = g.widened(a), g.widened(b)
    if op.broadcast and set(b.shape) <= {1}:
        b = g.reshape(b, ())
    elif op.broadcast and op.axis != -1:
        b = g.unsqueeze(b, range(b.ndim, a.ndim - op.axis))
    return g.node(kind, a, b)


for _row in _RENAMED:
    _map_unary(*_row)
for _ours, _theirs in _BINARY.items():
    IMPORTS[_theirs], EXPORTS[_ours] = partial(_import_binary, _ours), partial(_export_binary, _theirs)

EXPORTS["NE"] = lambda g, op, a, b: g.node("Not", _export_binary("Equal", g, op, a, b))
EXPORTS["Sqr"] = lambda g, op, x: g.node("Mul", x, x)
EXPORTS["Negative"] = lambda g, op, x: g.node("Neg", g.widened(x) if x.dtype.kind == "u" else x)
IMPORTS["Neg"] = lambda g, x: g.op("Negative", x)
EXPORTS["Swish"] = lambda g, op, x: g.node("Mul", x, g.node("Sigmoid", x))
IMPORTS["Swish"] = lambda g, x, *, alpha=1.0: g.op("Mul", x, g.op("Sigmoid", g.scale(x, alpha)))
IMPORTS["HardSwish"] = lambda g, x: g.op("Mul", x, g.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))
IMPORTS["Mish"] = lambda g, x: g.op("Mul", x, g.op("Tanh", g.op("Softplus", x)))
IMPORTS["Reciprocal"] = lambda g, x: g.op("Pow", x, exponent=-1.0)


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
) -> Any:
    low, high = (old if new is None else float(np.reshape(new.known(), ())) for new, old in [(low, min), (high, max)])
    return g.op("Clip", x, min=high if None not in (low, high) and low > high else low, max=high)


@exports("Clip")
def _export_clip(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    """A bound that is left out would be the largest finite number in ONNX, and would clip infinity."""
    low = -np.inf if op.min is None else op.min
    high = np.inf if op.max is None else op.max
    with np.errstate(over="ignore"):
        return g.node("Clip", x, np.array(low, x.dtype), np.array(high, x.dtype))


def _import_broadcast(kind: str, g: NetBuilder, *xs: Symbol) -> Symbol:
    return g.op(kind, *xs)


for _kind in ("Sum", "Mean", "Max", "Min", "Where"):
    IMPORTS[_kind] = partial(_import_broadcast, _kind)
EXPORTS["Mean"] = lambda g, op, *xs: g.node("Mean", *map(g.widened, xs))
for _kind in ("Max", "Min"):
    EXPORTS[_kind] = lambda g, op, *xs: g.node(op.definition.type, *xs)


@exports("Sum")
def _export_sum(g: GraphBuilder, op: Any, *xs: Symbol) -> Symbol:
    """As Add, which runtimes fuse better, and which takes integers."""
    return reduce(partial(g.node, "Add"), map(g.widened, xs) if len(xs) > 2 else xs)


@exports("WeightedSum")
def _export_weighted_sum(g: GraphBuilder, op: Any, *pairs: Symbol) -> Symbol:
    terms = zip(map(g.widened, pairs[::2]), pairs[1::2], strict=True)
    return _export_sum(g, op, *(g.node("Mul", x, g.cast(g.reshape(weight, ()), x.dtype)) for x, weight in terms))


@exports("Where")
def _export_where(g: GraphBuilder, op: Any, condition: Symbol, a: Symbol, b: Symbol) -> Symbol:
    return g.node("Where", g.unsqueeze(condition, range(condition.ndim, a.ndim)), a, b)


@imports("Cast")
def _import_cast(g: NetBuilder, x: Symbol, *, to: int, saturate: int = 1, round_mode: str = "") -> Symbol:
    """The last two attributes concern only 8-bit floats, which are refused."""
    return _import_cast_like(g, x, Symbol("", dtype=element_type(to)))


@imports("CastLike")
def _import_cast_like(g: NetBuilder, x: Symbol, like: Symbol, *, saturate: int = 1, round_mode: str = "") -> Symbol:
    if x.dtype == like.dtype:
        return x
    if x.constant is not None:
        return g.derived(x, like.dtype.name, x.constant.astype(like.dtype))
    return g.op("Cast", x, to=data_type_of(like.dtype), from_type=data_type_of(x.dtype))


@exports("Cast HalfToFloat FloatToHalf")
def _export_cast(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    if getattr(op, "clip", False):
        x = g.node("Clip", x, np.float32(-65504), np.float32(65504))
    return g.cast(x, g.result.dtype)


IMPORTS["Identity"] = lambda g, x: x


@exports("Alias Copy CopyCPUToGPU CopyGPUToCPU CopyFromCPUInput EnsureCPUOutput EnsureDense StopGradient")
def _export_identity(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    return x


@imports("Dropout")
def _import_dropout(
    g: NetBuilder, x: Symbol, rate: Any = None, training: Any = None, *, ratio: float = 0.5, seed: int = 0
) -> list[Symbol]:
    require(not (training and training.known()), "training_mode is not supported")
    return [x, g.op("ConstantFill", x, value=1, dtype=data_type_of(np.dtype(bool)))]


@exports("Dropout")
def _export_dropout(g: GraphBuilder, op: Any, x: Symbol) -> list[Symbol]:
    require(op.is_test, "it needs is_test=1; got is_test=0")
    return [x, g.node("Expand", np.array(True), g.node("Shape", x))]


@exports("ConstantFill")
def _export_fill(g: GraphBuilder, op: Any, like: Any = None, value: Any = None) -> Symbol:
    if value is None and None not in g.result.shape:
        return g.constant(np.broadcast_to(op.element(g.result.dtype).reshape(()), g.result.shape))
    shape = g.integers(like) if op.input_as_shape else g.node("Shape", like)
    value = op.element(g.result.dtype).reshape(()) if value is None else g.reshape(value, ())
    return g.node("Expand", value, g.node("Concat", shape, op.extra_shape, axis=0) if op.extra_shape else shape)


for _kind in ("", "Bool", "ByteStringToUInt8", "Double", "Int", "Int64", "String"):
    EXPORTS[f"GivenTensor{_kind}Fill"] = lambda g, op, *like: g.constant(op.vector.reshape(g.result.shape))
