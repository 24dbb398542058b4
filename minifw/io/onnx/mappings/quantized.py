"""Quantising, and products of bytes. What a QDQ model's float operators become is in `quantized_fusions.py`."""

from typing import Any, Literal

import numpy as np
from onnx import helper

from minifw.io.building.symbols import Symbol
from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.mappings.layers import as_matrix, dense_rows
from minifw.io.onnx.mappings.windows import conv_arguments, conv_operands
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.quantized_fusions import ORDINARY_SCALES, Coded, layer, unless_zero
from minifw.io.onnx.rules import IMPORTS, exports, imports, with_attributes_of
from minifw.proto.tensors import data_type_of
from minifw.tensor_types import FLOAT32, INT32, DType


def _cast(g: NetBuilder, x: Symbol, dtype: DType) -> Symbol:
    if x.dtype == dtype:
        return x
    y = g.op("Cast", x, to=data_type_of(dtype))
    y.shape = x.shape
    y.dtype = dtype
    return y


def _may_multiply(g: NetBuilder, x: Symbol, scale: Symbol, zero: Symbol | None) -> bool:
    """What the model is given is divided, as ONNX says. What it computes has rounding errors of its own anyway.

    Scales that are powers of 2 leave no such errors, and many exact ties. An odd zero point would send those astray.
    """
    if x.producer is None or x.producer.kind == "Alias" or scale not in g.arrays:
        return False
    scales = g.arrays[scale].astype(float)
    low, high = ORDINARY_SCALES
    may_be_odd = zero is not None and (zero not in g.arrays or (g.arrays[zero] % 2).any())
    has_exact_ties = (np.frexp(scales)[0] == 0.5).any()
    return bool(np.all((low < scales) & (scales < high))) and not (has_exact_ties and may_be_odd)


def _quantize(g: NetBuilder, x: Symbol, scale: Symbol, zero: Symbol | None, axis: int, block_size: int = 0) -> Symbol:
    by_reciprocal = _may_multiply(g, x, scale, zero) or None
    placement = _placement(scale, axis, block_size)
    return g.op("QuantizeLinear", x, scale, *filter(None, [zero]), by_reciprocal=by_reciprocal, **placement)


def _placement(scale: Symbol, axis: int, block_size: int) -> dict[str, Any]:
    return {} if scale.shape in ((), (1,)) else {"axis": axis, "block_size": block_size or None}


@imports("QuantizeLinear")
def _import_quantize(
    g: NetBuilder,
    x: Symbol,
    scale: Symbol,
    zero: Symbol | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: Literal[0] = 0,
    saturate: int = 1,  # only for floats of 8 bits
) -> Symbol:
    if output_dtype and not zero:
        zero = g.op("ConstantFill", scale, dtype=data_type_of(helper.tensor_dtype_to_np_dtype(output_dtype)), value=0)
    return _quantize(g, _cast(g, x, scale.dtype), scale, zero, axis, block_size)


@imports("DequantizeLinear")
def _import_dequantize(
    g: NetBuilder,
    x: Symbol,
    scale: Symbol,
    zero: Symbol | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Symbol:
    scale = _cast(g, scale, helper.tensor_dtype_to_np_dtype(output_dtype)) if output_dtype else scale
    return g.op("DequantizeLinear", x, scale, *filter(None, [zero]), **_placement(scale, axis, block_size))


IMPORTS["DynamicQuantizeLinear"] = lambda g, x: g.ops("DynamicQuantizeLinear", [x], 3)


@imports("ConvInteger")
@with_attributes_of(conv_arguments)
def _import_conv_integer(
    g: NetBuilder, x: Symbol, w: Symbol, x_zero: Symbol | None = None, w_zero: Symbol | None = None, **attributes: Any
) -> list[Symbol]:
    inputs = {"X": x, "W": w, "X_zero": x_zero, "W_zero": unless_zero(g, w_zero)}
    return g.gapped("ConvInteger", inputs, 1, **conv_arguments(w, **attributes))


@imports("MatMulInteger")
def _import_matmul_integer(
    g: NetBuilder, a: Symbol, b: Symbol, a_zero: Symbol | None = None, b_zero: Symbol | None = None
) -> Symbol:
    return g.gapped("MatMulInteger", {"A": a, "B": b, "A_zero": a_zero, "B_zero": unless_zero(g, b_zero)}, 1)[0]


@imports("QLinearConv")
@with_attributes_of(conv_arguments)
def _import_linear_conv(g: NetBuilder, *inputs: Symbol, **attributes: Any) -> Symbol:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *b = inputs
    operands = Coded(x, x_scale, x_zero), Coded(w, w_scale, w_zero)
    y = layer(g, "QuantizedConv", *operands, *b, **conv_arguments(w, **attributes))
    return _quantize(g, y, y_scale, y_zero, axis=1)


def _over_sums(g: NetBuilder, scale: Symbol, factor: Symbol, other: Symbol, summed_axis: int) -> Symbol:
    """A factor's scales, in a shape that broadcasts to that of its product with the `other`."""
    if scale.rank == 0:
        return scale
    if scale.shape == (1,) or factor.ndim == 1:
        return g.reshape(scale, ())
    if other.ndim == 1:
        return g.op("Squeeze", scale, dims=[summed_axis]) if scale.ndim > 1 else scale
    return g.reshape(scale, [-1, 1]) if scale.ndim == 1 and summed_axis == -1 else scale


@imports("QLinearMatMul")
def _import_linear_matmul(g: NetBuilder, *inputs: Symbol) -> Symbol:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    sums = g.op("Cast", _import_matmul_integer(g, a, b, a_zero, b_zero), to=data_type_of(FLOAT32))
    a_scale = _over_sums(g, _cast(g, a_scale, FLOAT32), a, b, -1)
    b_scale = _over_sums(g, _cast(g, b_scale, FLOAT32), b, a, -2)
    y = g.op("Mul", sums, g.op("Mul", a_scale, b_scale))
    return _quantize(g, y, _cast(g, y_scale, FLOAT32), y_zero, axis=-1)


def _plain(g: GraphBuilder, numbers: Symbol | None) -> Symbol | None:
    """One scale or zero point without axes, as ONNX wants it."""
    return g.reshape(numbers, ()) if numbers and numbers.shape and {*numbers.shape} == {1} else numbers


@exports("QuantizeLinear DequantizeLinear")
def _export_linear(g: GraphBuilder, op: Any, x: Symbol, *numbers: Symbol) -> Symbol:
    scale, *zero = (_plain(g, each) for each in numbers)
    placement = {"axis": op.axis, "block_size": op.block_size or None} if scale and scale.ndim else {}
    return g.node(op.definition.type, x, scale, *zero, **placement)


@exports("DynamicQuantizeLinear")
def _export_dynamic(g: GraphBuilder, op: Any, x: Symbol) -> list[Symbol]:
    return g.nodes("DynamicQuantizeLinear", [x], 3)


@exports("ConvInteger")
def _export_conv_integer(g: GraphBuilder, op: Any, *inputs: Symbol) -> Symbol:
    x, w, *zeros = op.with_gaps(inputs)
    images, filters, attributes = conv_operands(g, op, x, w)
    return g.in_order(op, g.node("ConvInteger", images, filters, *(_plain(g, zero) for zero in zeros), **attributes))


@exports("MatMulInteger")
def _export_matmul_integer(g: GraphBuilder, op: Any, *inputs: Symbol) -> Symbol:
    a, b, *zeros = op.with_gaps(inputs)
    return g.node("MatMulInteger", a, b, *(_plain(g, zero) for zero in zeros))


def _dequantized(g: GraphBuilder, x: Symbol, scale: Symbol, zero: Symbol | None = None, axis: int = 0) -> Symbol:
    """ONNX wants as many zero points as scales, and some runtimes want them even if they are 0."""
    numbers = [_plain(g, scale), _plain(g, zero or g.constant(0, x.dtype))]
    shapes = [each.shape for each in numbers if each and each.ndim]
    if shapes:
        numbers = [_repeated(g, each, x.shape[axis]) for each in numbers if each]
    return g.node("DequantizeLinear", x, *numbers, axis=axis if shapes else None)


def _repeated(g: GraphBuilder, numbers: Symbol, count: int) -> Symbol:
    if numbers.ndim:
        return numbers
    return g.node("Expand", numbers, [count]) if numbers.constant is None else g.constant([numbers.constant] * count)


def _bias(g: GraphBuilder, b: Symbol | None, x_scale: Symbol, w_scale: Symbol) -> list[Symbol]:
    if not b or b.dtype != INT32:
        return [b] if b else []
    if x_scale.constant is None or w_scale.constant is None:
        return [_dequantized(g, b, g.node("Mul", _plain(g, x_scale), _plain(g, w_scale)))]
    return [_dequantized(g, b, g.constant(x_scale.constant.ravel() * w_scale.constant.ravel()))]


@exports("QuantizedConv")
def _export_quantized_conv(g: GraphBuilder, op: Any, *inputs: Symbol) -> Symbol:
    x, x_scale, x_zero, w, w_scale, b, w_zero = op.with_gaps(inputs)
    images, filters, attributes = conv_operands(g, op, x, w)
    operands = _dequantized(g, images, x_scale, x_zero), _dequantized(g, filters, w_scale, w_zero)
    return g.in_order(op, g.node("Conv", *operands, *_bias(g, b, x_scale, w_scale), **attributes))


@exports("QuantizedFC")
def _export_quantized_dense(g: GraphBuilder, op: Any, *inputs: Symbol) -> Symbol:
    x, x_scale, x_zero, w, w_scale, b, w_zero = op.with_gaps(inputs)
    rows = _dequantized(g, dense_rows(g, x), x_scale, x_zero)
    matrix = as_matrix(g, w, op.axis_w)
    bias = _bias(g, b, x_scale, w_scale)
    if rows.ndim == 2:
        return g.node("Gemm", rows, _dequantized(g, matrix, w_scale, w_zero), *bias, transB=1)
    y = g.node("MatMul", rows, _dequantized(g, g.transpose(matrix, (1, 0)), w_scale, w_zero, axis=1))
    return g.node("Add", y, *bias) if bias else y
