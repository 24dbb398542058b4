"""Einsum, running sums and products, triangles, diagonals and one-hot vectors."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from string import ascii_letters
from typing import Any

import numpy as np

from minifw.io.building.symbols import Symbol
from minifw.io.mobile_exporter import make_op
from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.reading import element_type
from minifw.io.onnx.rules import IMPORTS, exports, imports
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.tensors import data_type_of
from minifw.refusals import require
from minifw.tensor_types import BOOL, FLOAT32, INT64, resized


@imports("Einsum")
def _import_einsum(g: NetBuilder, *xs: Symbol, equation: str) -> Symbol:
    return g.op("Einsum", *xs, equation=equation)


def _without_broadcasts(terms: Sequence[Sequence[str]], xs: Sequence[Symbol]) -> list[list[str]]:
    """ONNX broadcasts no letter, so an axis of size 1 that is longer elsewhere gets a label that is summed away."""
    axes = [list(zip(term, x.shape, strict=True)) for term, x in zip(terms, xs, strict=True)]
    long = {label for label, size in chain(*axes) if size != 1}
    return [[f"{label}'" if size == 1 and label in long else label for label, size in each] for each in axes]


@exports("Einsum")
def _export_einsum(g: GraphBuilder, op: Any, *xs: Symbol) -> Symbol:
    """With a letter for every axis, because runtimes differ on ellipses and on the order of an implicit result."""
    terms, result = op.labels(xs)
    terms = _without_broadcasts(terms, xs)
    labels = dict.fromkeys(chain(*terms))
    require(len(labels) <= len(ascii_letters), f"it has {len(labels)} axes, and ONNX only {len(ascii_letters)} letters")
    letters = dict(zip(labels, ascii_letters, strict=False))
    *left, right = ("".join(letters[label] for label in term) for term in (*terms, result))
    return g.node("Einsum", *map(g.widened, xs), equation=f"{','.join(left)}->{right}")


def _import_cumulative(
    kind: str, g: NetBuilder, x: Symbol, axis: Symbol, *, exclusive: int = 0, reverse: int = 0
) -> Symbol:
    flags = {"exclusive": exclusive or None, "reverse": reverse or None}
    if axis.constant is None:
        return g.op(kind, x, axis, **flags)
    return g.op(kind, x, axis=axis.constant.item(), **flags)


for _kind in ("CumSum", "CumProd"):
    IMPORTS[_kind] = partial(_import_cumulative, _kind)


@exports("CumSum")
def _export_running_sum(g: GraphBuilder, op: Any, x: Symbol, axis: Symbol | None = None) -> Symbol:
    along = g.cast(g.reshape(axis, ()), INT64) if axis else np.array(op.axis, INT64)
    return g.node("CumSum", g.widened(x), along, exclusive=int(op.exclusive), reverse=int(op.reverse))


@exports("CumProd")
def _export_running_product(g: GraphBuilder, op: Any, x: Symbol, given: Symbol | None = None) -> Symbol:
    """As a Scan, because the exported opset has no CumProd."""
    axis = op.running_axis(x, np.array(given.known()) if given else None)
    x = g.widened(x)
    row = Symbol("", resized(x.shape, axis), x.dtype)
    step = NetDef(op=[make_op("Mul", ["before", "factor"], ["after"])])
    step.external_output.extend(["after", "before" if op.exclusive else "after"])
    body = g.graph(step, {"before": row, "factor": row}, {})
    shape = g.node("Concat", g.node("Shape", x, end=axis), g.node("Shape", x, start=axis + 1), axis=0)
    ones = g.node("Expand", np.array(1, x.dtype), shape)
    axes = {"scan_input_axes": [axis], "scan_output_axes": [axis]}
    directions = {"scan_input_directions": [int(op.reverse)], "scan_output_directions": [int(op.reverse)]}
    return g.nodes("Scan", [ones, x], 2, body=body, num_scan_inputs=1, **axes, **directions)[1]


@imports("Trilu")
def _import_triangle(g: NetBuilder, x: Symbol, k: Symbol | None = None, *, upper: int = 1) -> Symbol:
    return g.op("Trilu", x, *([k] if k else []), upper=upper)


@exports("Trilu")
def _export_triangle(g: GraphBuilder, op: Any, x: Symbol, k: Symbol | None = None) -> Symbol:
    return g.node("Trilu", g.widened(x), k and g.cast(g.reshape(k, ()), INT64), upper=int(op.upper))


@imports("EyeLike")
def _import_eye(g: NetBuilder, x: Symbol, *, k: int = 0, dtype: int | None = None) -> Symbol:
    return g.op("EyeLike", x, k=k, dtype=None if dtype is None else data_type_of(element_type(dtype)))


@exports("EyeLike")
def _export_eye(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    return g.node("EyeLike", g.node("ConstantOfShape", g.node("Shape", x)), k=op.k)


@imports("OneHot")
def _import_one_hot(g: NetBuilder, indices: Symbol, depth: Symbol, values: Symbol, *, axis: int = -1) -> Symbol:
    return g.op("OneHot", indices, depth, values, axis=axis, strict=0)


@exports("OneHot")
def _export_one_hot(g: GraphBuilder, op: Any, indices: Symbol, depth: Symbol, values: Symbol | None = None) -> Symbol:
    """Runtimes have it for only a few combinations of types."""
    y = g.node(
        "OneHot", g.cast(indices, INT64), g.cast(g.reshape(depth, ()), INT64), np.array([0, 1], FLOAT32), axis=op.axis
    )
    if values is None:
        return y
    off, on = g.nodes("Split", [g.reshape(values, [2])], 2, num_outputs=2)
    return g.node("Where", g.cast(y, BOOL), on, off)
