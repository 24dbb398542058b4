"""A QDQ model spells each layer as a float operator between DequantizeLinear and QuantizeLinear. These rules keep its
tensors in bytes.

Elementwise operators need no rule: the compiler computes them, and the conversions around them, in an epilogue.
"""

from typing import Any, NamedTuple

import numpy as np

from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import Step, Symbol
from minifw.ops.quantized.linear import BYTES
from minifw.tensor_types import FLOAT32, INT32, UINT8

_SELECTING = "MaxPool Reshape Flatten Transpose Squeeze ExpandDims StridedSlice Gather Split".split()  # noqa: SIM905
"""Their results are elements of their first input."""


class Coded(NamedTuple):
    """Integers that stand for real numbers."""

    integers: Symbol
    scale: Symbol
    zero: Symbol | None = None
    axis: int | None = None
    """Along which the scales differ, if there are several."""


def _coded(step: Step | None, kind: str = "DequantizeLinear") -> Coded | None:
    """From the inputs of an operator, if it is of that kind."""
    if not step or step.kind != kind or step.arguments.get("block_size") or step.inputs[1].dtype != FLOAT32:
        return None
    return Coded(*step.inputs)._replace(axis=step.arguments.get("axis"))


def _bytes_behind(x: Symbol) -> Coded | None:
    coded = _coded(x.producer)
    return coded if coded and (coded.zero or coded.integers).dtype in BYTES else None


def _code(g: NetBuilder, x: Coded | None) -> tuple[Any, ...] | None:
    """The type, the scale and the zero point, if those are known, the same throughout, and keep the order."""
    if not x or x.axis is not None or x.scale not in g.arrays or (x.zero and x.zero not in g.arrays):
        return None
    scale = g.arrays[x.scale].item()
    zero = g.arrays[x.zero].item() if x.zero else 0
    return ((x.zero or x.integers).dtype, scale, zero) if 0 < scale < np.inf else None


def unless_zero(g: NetBuilder, zero: Symbol | None) -> Symbol | None:
    """Weights without a zero point have quicker kernels."""
    return None if zero and zero in g.arrays and not g.arrays[zero].any() else zero


def _bias(g: NetBuilder, b: Symbol, x: Coded, w: Coded) -> Symbol:
    """As int32, if it comes from such in the units of the sums."""
    coded = _coded(b.producer)
    if not coded or coded.integers.dtype != INT32 or unless_zero(g, coded.zero):
        return b
    if not all(each.scale in g.arrays for each in (coded, x, w)):
        return b
    units = g.arrays[x.scale].ravel() * g.arrays[w.scale].ravel()
    own = g.arrays[coded.scale].ravel()
    return coded.integers if own.shape == units.shape and np.allclose(own, units, rtol=1e-6, atol=0) else b


def layer(g: NetBuilder, kind: str, x: Coded, w: Coded, b: Symbol | None = None, **arguments: Any) -> Symbol:
    inputs = {"X": x.integers, "X_scale": x.scale, "X_zero": x.zero or g.constant(0, x.integers.dtype)}
    weights = {"W": w.integers, "W_scale": w.scale, "W_zero": unless_zero(g, w.zero), "b": b and _bias(g, b, x, w)}
    return g.gapped(kind, inputs | weights, 1, **arguments)[0]


def _product(g: NetBuilder, step: Step) -> Symbol | None:
    x, w = map(_bytes_behind, step.inputs[:2])
    if not x or not w or x.axis is not None or (rank := step.inputs[1].rank) is None:
        return None
    arguments = step.arguments
    outputs_first = step.kind in ("Conv", "FC") or arguments.get("trans_b")
    if w.axis is not None and w.axis % rank != (0 if outputs_first else 1):
        return None
    if step.kind == "Conv":
        return layer(g, "QuantizedConv", x, w, *step.inputs[2:], **arguments)
    if rank != 2 or arguments.get("trans_a"):
        return None
    w = w if outputs_first else w._replace(integers=g.transpose(w.integers, (1, 0)))
    axis = -1 if step.kind == "BatchMatMul" else arguments.get("axis")
    return layer(g, "QuantizedFC", x, w, *step.inputs[2:], axis=axis)


def _on_bytes(g: NetBuilder, step: Step) -> list[Symbol] | None:
    """Select among the bytes, and dequantise afterwards."""
    count = len(step.inputs) if step.kind == "Concat" else 1
    sources = [_bytes_behind(x) for x in step.inputs[:count]]
    codes = {_code(g, x) for x in sources}
    if None in codes or len(codes) > 1 or (first := sources[0]) is None:
        return None
    inputs = [*(x.integers for x in sources if x), *step.inputs[count:]]
    results = list(g.ops(step.kind, inputs, len(step.outputs), **step.arguments))
    for i, y in enumerate(results if step.kind == "Split" else results[:1]):
        y.dtype = first.integers.dtype
        results[i] = g.op("DequantizeLinear", y, first.scale, *filter(None, [first.zero]))
    return results


def _quantized(g: NetBuilder, step: Step) -> Symbol | None:
    x, *numbers = step.inputs
    wanted = _coded(step, "QuantizeLinear")
    if not wanted or wanted.axis is not None:
        return None
    source = _bytes_behind(x)
    code = _code(g, wanted._replace(zero=wanted.zero or g.constant(0, UINT8)))
    if source and code and code == _code(g, source):
        return source.integers
    if x.producer and x.producer.kind == "Concat":  # each part's own kernel can then quantise it
        parts = [g.op("QuantizeLinear", part, *numbers, **step.arguments) for part in x.producer.inputs]
        return g.op("Concat", *parts, **x.producer.arguments)
    return None


def keep_bytes(g: NetBuilder, step: Step) -> list[Symbol] | None:
    """Other outputs for a new operator, which it takes less work on floats to compute."""
    if step.kind in (*_SELECTING, "Concat"):
        return _on_bytes(g, step)
    y = None
    if step.kind in ("Conv", "FC", "FCTransposed", "BatchMatMul"):
        y = _product(g, step)
    elif step.kind == "QuantizeLinear":
        y = _quantized(g, step)
    return [y] if y else None
