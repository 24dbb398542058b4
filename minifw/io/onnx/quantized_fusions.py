"""A QDQ model spells each layer as a float operator between DequantizeLinear and QuantizeLinear. These rules keep its
tensors in bytes.

Elementwise operators need no rule: the compiler computes them, and the conversions around them, in an epilogue.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minifw.io.building.operator_builder import Rewrite, definition
from minifw.io.building.symbols import Step, Symbol
from minifw.io.onnx.net_builder import NetBuilder
from minifw.ops.quantized.linear import BYTES
from minifw.ops.schema import instantiate
from minifw.tensor_types import FLOAT32, INT32, UINT8, DType

ORDINARY_SCALES = 2.0**-100, 2.0**100
"""Their reciprocals keep all their digits, and their products with integers are finite."""
_SELECTING = """
    DepthToSpace Expand ExpandDims Flatten Gather Reshape SpaceToDepth Split Squeeze StridedSlice Tile Transpose
""".split()  # noqa: SIM905
"""Their results are elements of their first input, whatever those are."""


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


class _Code(NamedTuple):
    dtype: DType
    scale: float
    zero: int


def _code(g: NetBuilder, x: Coded | None) -> _Code | None:
    """If it is known, is the same throughout, and keeps the integers apart and in order."""
    if not x or x.axis is not None or x.scale not in g.arrays or (x.zero and x.zero not in g.arrays):
        return None
    scale = g.arrays[x.scale].item()
    zero = g.arrays[x.zero].item() if x.zero else 0
    low, high = ORDINARY_SCALES
    return _Code((x.zero or x.integers).dtype, scale, zero) if low < scale < high else None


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


def _transposed(g: NetBuilder, matrix: Coded) -> Coded:
    axis = None if matrix.axis is None else 1 - matrix.axis % 2
    return matrix._replace(integers=g.transpose(matrix.integers, (1, 0)), axis=axis)


def _product(g: NetBuilder, step: Step) -> list[Symbol] | None:
    x, w = map(_bytes_behind, step.inputs[:2])
    if not x or not w or x.axis is not None or (rank := step.inputs[1].rank) is None:
        return None
    arguments = step.arguments
    outputs_first = step.kind in ("Conv", "FC") or arguments.get("trans_b")
    if w.axis is not None and w.axis % rank != (0 if outputs_first else 1):
        return None
    if step.kind == "Conv":
        return [layer(g, "QuantizedConv", x, w, *step.inputs[2:], **arguments)]
    if rank != 2 or (arguments.get("trans_a") and step.inputs[0].rank != 2):
        return None
    x = _transposed(g, x) if arguments.get("trans_a") else x
    w = w if outputs_first else _transposed(g, w)
    axis = -1 if step.kind == "BatchMatMul" else arguments.get("axis")
    return [layer(g, "QuantizedFC", x, w, *step.inputs[2:], axis=axis)]


def _on_bytes(g: NetBuilder, step: Step, sources: Sequence[Coded], **changes: Any) -> list[Symbol]:
    """Select among the bytes of its first inputs, and dequantise afterwards as for the first."""
    integers, scale, zero, axis = sources[0]
    inputs = [*(x.integers for x in sources), *step.inputs[len(sources) :]]
    results = list(g.ops(step.kind, inputs, len(step.outputs), **step.arguments | changes))
    for i, y in enumerate(results if step.kind == "Split" else results[:1]):
        y.dtype = (zero or integers).dtype
        results[i] = g.op("DequantizeLinear", y, scale, *filter(None, [zero]), axis=axis)
    return results


def _selection(g: NetBuilder, step: Step) -> list[Symbol] | None:
    x = _bytes_behind(step.inputs[0])
    if not x:
        return None
    if x.axis is None:
        return _on_bytes(g, step, [x])
    if step.kind == "Transpose" and (rank := step.inputs[0].rank):  # as of a weight with a scale for each output
        order = step.arguments.get("axes", range(rank)[::-1])
        return _on_bytes(g, step, [x._replace(axis=order.index(x.axis % rank))])
    return None


def _resizing(g: NetBuilder, step: Step) -> list[Symbol] | None:
    arguments = step.arguments
    only_selects = arguments.get("mode") == "nearest" and arguments.get("coordinates") != "tf_crop_and_resize"
    return _selection(g, step) if only_selects else None


def _padding(g: NetBuilder, step: Step) -> list[Symbol] | None:
    """The zero point stands for the default value."""
    x = _bytes_behind(step.inputs[0])
    code = _code(g, x)
    if not x or not code or step.arguments.get("value") or "value" in instantiate(definition(step)).input_ports:
        return None
    return _on_bytes(g, step, [x], value=float(code.zero))


def _of_one_code(g: NetBuilder, step: Step) -> list[Symbol] | None:
    sources = [_bytes_behind(x) for x in step.inputs]
    codes = {_code(g, x) for x in sources}
    return None if None in codes or len(codes) > 1 else _on_bytes(g, step, [*filter(None, sources)])


def _quantized(g: NetBuilder, step: Step) -> list[Symbol] | None:
    x, *numbers = step.inputs
    wanted = _coded(step, "QuantizeLinear")
    if not wanted or wanted.axis is not None:
        return None
    source = _bytes_behind(x)
    code = _code(g, wanted._replace(zero=wanted.zero or g.constant(0, UINT8)))
    if source and code and code == _code(g, source):
        return [source.integers]
    if x.producer and x.producer.kind == "Concat":  # each part's own kernel can then quantise it
        parts = [g.op("QuantizeLinear", part, *numbers, **step.arguments) for part in x.producer.inputs]
        return [g.op("Concat", *parts, **x.producer.arguments)]
    return None


_RULES: dict[str, Rewrite] = {
    **dict.fromkeys(["Conv", "FC", "FCTransposed", "BatchMatMul"], _product),
    **dict.fromkeys(_SELECTING, _selection),
    "Concat": _of_one_code,
    "MaxPool": _of_one_code,
    "Pad": _padding,
    "QuantizeLinear": _quantized,
    "Resize": _resizing,
}


def keep_bytes(g: NetBuilder, step: Step) -> list[Symbol] | None:
    """Other outputs for a new operator, which it takes less work on floats to compute."""
    return _RULES[step.kind](g, step) if step.kind in _RULES else None
