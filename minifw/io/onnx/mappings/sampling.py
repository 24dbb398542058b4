"""Operators that draw random numbers. A seed makes them repeat, but every runtime has a generator of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minifw.io.building.symbols import Symbol
from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.mappings.elementwise import filled_shape
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.reading import element_type
from minifw.io.onnx.rules import exports, imports
from minifw.proto.tensors import data_type_of
from minifw.refusals import require
from minifw.tensor_types import BOOL, FLOAT32, INT32, UINT32, DType


def _random_seed(seed: float | None) -> int | None:
    """For a device option. ONNX's seeds are floats, of which the whole ones keep their values."""
    if seed is None:
        return None
    return int(seed) % 2**32 if float(seed).is_integer() else int(np.float32(seed).view(UINT32))


def _onnx_seed(op: Any, kind: type = float) -> Any:
    option = op.definition.device_option
    return kind(option.random_seed) if option.HasField("random_seed") else None


def _data_type(dtype: int | None, default: DType) -> int:
    return int(data_type_of(default if dtype is None else element_type(dtype)))


def _fill(
    g: NetBuilder, kind: str, like: Sequence[Symbol], dtype: int | None, seed: float | None, **arguments: Any
) -> Symbol:
    code = _data_type(dtype, like[0].dtype if like else FLOAT32)
    return g.op(kind, *like, dtype=code, random_seed=_random_seed(seed), **arguments)


@imports("RandomNormal RandomNormalLike")
def _import_normal(
    g: NetBuilder,
    *like: Symbol,
    shape: Sequence[int] = (),
    mean: float = 0.0,
    scale: float = 1.0,
    dtype: int | None = None,
    seed: float | None = None,
) -> Symbol:
    return _fill(g, "GaussianFill", like, dtype, seed, shape=shape or None, mean=mean, std=scale)


@imports("RandomUniform RandomUniformLike")
def _import_uniform(
    g: NetBuilder,
    *like: Symbol,
    shape: Sequence[int] = (),
    low: float = 0.0,
    high: float = 1.0,
    dtype: int | None = None,
    seed: float | None = None,
) -> Symbol:
    return _fill(g, "UniformFill", like, dtype, seed, shape=shape or None, min=low, max=high)


def _drawn(g: GraphBuilder, op: Any, kind: str, like: Symbol | None, **attributes: float) -> Symbol:
    """float32 in the shape of a fill's result."""
    shape = filled_shape(g, op, like) if like and None in g.result.shape else g.result.shape
    return g.node(kind, g.node("ConstantOfShape", shape), seed=_onnx_seed(op), **attributes)


@exports("GaussianFill")
def _export_normal(g: GraphBuilder, op: Any, like: Symbol | None = None) -> Symbol:
    if not op.std:  # which C++'s generator, and so onnxruntime, does not take
        return _drawn(g, op, "RandomUniformLike", like, low=op.mean, high=op.mean)
    return _drawn(g, op, "RandomNormalLike", like, mean=op.mean, scale=op.std)


@exports("UniformFill")
def _export_uniform(g: GraphBuilder, op: Any, like: Symbol | None = None, *bounds: Symbol) -> Symbol:
    low, high = [float(np.reshape(bound.known(), ())) for bound in bounds] or (op.min, op.max)
    require(low <= high, f"min must not be above max; got {low} and {high}")
    return _drawn(g, op, "RandomUniformLike", like, low=low, high=high)


@imports("Bernoulli")
def _import_bernoulli(g: NetBuilder, p: Symbol, *, dtype: int | None = None, seed: float | None = None) -> Symbol:
    return g.op("Bernoulli", p, dtype=_data_type(dtype, p.dtype), random_seed=_random_seed(seed))


@exports("Bernoulli")
def _export_bernoulli(g: GraphBuilder, op: Any, p: Symbol) -> Symbol:
    """ONNX's function body for Bernoulli, which runtimes use, gives 1 with the probability 1 - p."""
    p = g.widened(p)
    return g.node("Less", g.node("RandomUniformLike", p, seed=_onnx_seed(op)), p)


@imports("Multinomial")
def _import_multinomial(
    g: NetBuilder, x: Symbol, *, sample_size: int = 1, dtype: int | None = None, seed: float | None = None
) -> Symbol:
    return g.op(
        "Multinomial", x, sample_size=sample_size, dtype=_data_type(dtype, INT32), random_seed=_random_seed(seed)
    )


@exports("Multinomial")
def _export_multinomial(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    return g.node("Multinomial", g.cast(x, FLOAT32), sample_size=op.sample_size, seed=_onnx_seed(op))


@imports("Dropout")
def _import_dropout(
    g: NetBuilder,
    x: Symbol,
    rate: Symbol | None = None,
    training: Symbol | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> list[Symbol]:
    """The attribute `ratio` is from the opsets in which it never dropped anything."""
    if training is None or (training.constant is not None and not training.constant.any()):
        return [x, g.op("ConstantFill", x, value=1, dtype=data_type_of(BOOL if g.opset >= 10 else x.dtype))]
    arguments = {"is_test": 0, "random_seed": _random_seed(seed)}
    rate = rate or g.constant(0.5, FLOAT32)
    if training.constant is None or rate.constant is None:
        return g.ops("Dropout", [x, rate, training], 2, **arguments)
    return g.ops("Dropout", [x], 2, ratio=rate.constant.item(), **arguments)


@exports("Dropout")
def _export_dropout(g: GraphBuilder, op: Any, x: Symbol, *settings: Symbol) -> list[Symbol]:
    if len(settings) == 2:
        return g.nodes("Dropout", [x, *(g.reshape(given, ()) for given in settings)], 2, seed=_onnx_seed(op, int))
    require(op.is_test, "it needs is_test=1, or the input training_mode; got is_test=0")
    return [x, g.node("Expand", np.array(True), g.node("Shape", x))]
