"""Operators that only move elements."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, cast

import numpy as np

from minifw.io.building.builder import END
from minifw.io.building.symbols import Symbol
from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.reading import read_array
from minifw.io.onnx.rules import EXPORTS, IMPORTS, exports, imports
from minifw.ops.shape_rules import MAX_RANK
from minifw.refusals import require
from minifw.tensor_types import FLOAT32, INT64


@imports("Constant")
def _import_constant(
    g: NetBuilder,
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Symbol:
    choices = [(value_float, FLOAT32), (value_floats, FLOAT32), (value_int, INT64), (value_ints, INT64)]
    arrays = [np.array(numbers, dtype) for numbers, dtype in choices if numbers is not None]
    arrays += [] if value is None else [read_array(value)]
    require(len(arrays) == 1, f"it needs one value; got {len(arrays)}")
    return g.constant(arrays[0])


@imports("ConstantOfShape")
def _import_fill(g: NetBuilder, shape: Symbol, *, value: Any = None) -> Symbol:
    element = g.constant(np.float32(0) if value is None else read_array(value).reshape(()))
    return g.op("ConstantFill", shape, element, input_as_shape=1)


def _is_fixed(shape: Any) -> bool:
    return shape is not None and None not in shape


@imports("Shape")
def _import_shape(g: NetBuilder, x: Symbol, *, start: int = 0, end: int | None = None) -> Symbol:
    if x.shape is not None and _is_fixed(x.shape[start:end]):
        return g.constant(x.shape[start:end], INT64)
    return g.op("Shape", x, start=start or None, end=end)


@exports("Shape")
def _export_shape(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    return g.node("Gather", g.node("Shape", x), op.axes) if op.axes else g.node("Shape", x, start=op.start, end=op.end)


@exports("Range")
def _export_range(g: GraphBuilder, op: Any, *given: Symbol) -> Symbol:
    scalars = [g.reshape(g.widened(x), ()) for x in given]
    return g.node("Range", *(np.array(x, scalars[0].dtype) if isinstance(x, int) else x for x in op.bounds(scalars)))


@exports("Expand")
def _export_expand(g: GraphBuilder, op: Any, x: Symbol, shape: Symbol) -> Symbol:
    sizes = g.integers(shape)
    return g.node("Expand", x, g.node("Abs", sizes) if sizes.constant is None else abs(sizes.constant))


IMPORTS["Size"] = lambda g, x: g.constant(prod(x.shape), INT64) if _is_fixed(x.shape) else g.op("Size", x)
EXPORTS["Size"] = lambda g, op, x: g.node("Size", x)
IMPORTS["Range"] = lambda g, start, stop, step, *, stash_type=1: g.op("Range", start, stop, step)
IMPORTS["Flatten"] = lambda g, x, *, axis=1: x if (x.rank, axis) == (2, 1) else g.op("Flatten", x, axis=axis)
EXPORTS["Flatten"] = lambda g, op, x: g.node("Flatten", x, axis=op.axis)
EXPORTS["FlattenToVec"] = lambda g, op, x: g.reshape(x, [-1])
EXPORTS["ResizeLike"] = lambda g, op, x, like: g.reshape_like(x, like)
IMPORTS["Transpose"] = lambda g, x, *, perm=None: g.transpose(x, perm) if perm else g.op("Transpose", x)
IMPORTS["Expand"] = lambda g, x, shape: g.op("Expand", x, shape)
IMPORTS["Tile"] = lambda g, x, repeats: g.op("Tile", x, repeats, per_axis=1)


@exports("Transpose NCHW2NHWC NHWC2NCHW")
def _export_transpose(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    return g.transpose(x, op.permutation(x.ndim))


@imports("Reshape")
def _import_reshape(g: NetBuilder, x: Symbol, shape: Symbol, *, allowzero: int = 0) -> Symbol:
    if shape.constant is None:
        require(not _is_fixed(shape.shape) or prod(shape.shape) <= MAX_RANK, f"the limit is {MAX_RANK} dimensions")
        y = g.op("Reshape", x, shape, allowzero=allowzero)
        if _is_fixed(shape.shape):  # which ONNX's inference overlooks in older opsets
            y.shape = (None,) * prod(shape.shape)
        return y
    return g.op("Reshape", x, shape=shape.known(), allowzero=allowzero if 0 in shape.known() else None)


@exports("Reshape")
def _export_reshape(g: GraphBuilder, op: Any, x: Symbol, shape: Symbol | None = None) -> list[Symbol]:
    asked = g.integers(shape) if shape else op.shape
    if op.allowzero is not None:
        return [g.node("Reshape", x, asked, allowzero=int(op.allowzero)), g.node("Shape", x)]
    if empty := 0 in x.shape:
        require(None not in g.result.shape, f"an empty tensor must have a fixed shape; got {x.shape}")
    return [g.node("Reshape", x, g.result.shape if empty else asked, allowzero=int(empty) or None), g.node("Shape", x)]


def _import_unit_axes(kind: str, g: NetBuilder, x: Symbol, given: Symbol | None = None, *, axes: Any = None) -> Symbol:
    if given and given.constant is None:
        return g.op(kind, x, given)
    if given:
        axes = np.ravel(given.known()).tolist()
    if axes is None:
        return g.op(kind, x, all_dims=1)
    return g.op(kind, x, dims=axes) if axes else x


def _export_unit_axes(kind: str, g: GraphBuilder, op: Any, x: Symbol, dims: Symbol | None = None) -> Symbol:
    if op.dims is None and dims is None:
        return g.node(kind, x)
    return g.node(kind, x, g.integers(dims) if dims else sorted({*op.dims}))


for _ours, _theirs in [("Squeeze", "Squeeze"), ("ExpandDims", "Unsqueeze")]:
    IMPORTS[_theirs] = partial(_import_unit_axes, _ours)
    EXPORTS[_ours] = partial(_export_unit_axes, _theirs)

IMPORTS["Concat"] = lambda g, *xs, axis: g.op("Concat", *xs, axis=axis) if xs[1:] else xs[0]


@exports("Concat")
def _export_concat(g: GraphBuilder, op: Any, *xs: Symbol) -> list[Symbol]:
    axis = op.joint_axis(g.result.ndim)
    parts = [g.unsqueeze(x, [axis] * op.add_axis) for x in xs]
    sizes = [g.node("Shape", part, start=axis, end=axis + 1) for part in parts]
    return [g.node("Concat", *parts, axis=axis), g.node("Concat", *sizes, axis=0)]


@imports("Split")
def _import_split(
    g: NetBuilder, x: Symbol, given: Symbol | None = None, *, axis: int = 0, split: Any = (), num_outputs: int = 0
) -> list[Symbol]:
    if given and given.constant is None:
        return g.ops("Split", [x, given], g.output_count, axis=axis)
    sizes = given.known() if given else split
    return g.ops("Split", [x], g.output_count, axis=axis, split=sizes or None, shorter_last=num_outputs > 0 or None)


@exports("Split")
def _export_split(g: GraphBuilder, op: Any, x: Symbol, split: Symbol | None = None) -> list[Symbol]:
    axis, sizes, count = op.joint_axis(x.ndim), g.integers(split) if split else op.split, op.n_outputs
    parts = g.nodes("Split", [x, sizes] if sizes else [x], count, axis=axis, num_outputs=None if sizes else count)
    return [g.node("Squeeze", part, [axis]) for part in parts] if op.add_axis else parts


@imports("Slice")
def _import_slice(g: NetBuilder, x: Symbol, *given: Any, starts: Any = (), ends: Any = (), axes: Any = None) -> Symbol:
    bounds = given or [None if numbers is None else g.constant(numbers, INT64) for numbers in (starts, ends, axes)]
    first, last, along, steps = cast(list[Any], [*bounds, None, None][:4])
    if along is None or steps is None:
        count = next((each.shape[0] for each in bounds if each and each.shape and each.shape[0] is not None), None)
        length = g.op("Shape", first) if count is None else g.constant([count], INT64)
        along = along or g.op("Range", length)
        steps = steps or g.op("ConstantFill", length, input_as_shape=1, value=1)
    return g.op("StridedSlice", x, first, last, along, steps)


EXPORTS["StridedSlice"] = lambda g, op, x, *bounds: g.node("Slice", x, *map(g.integers, bounds))


def _positions(g: GraphBuilder, bound: Symbol) -> Symbol:
    """Slice's positions as ONNX counts them: its -1 is the last element, not the end."""
    if bound.constant is not None:
        return g.constant([p if p >= 0 else p + 1 or END for p in bound.constant.ravel().tolist()], INT64)
    positions = g.integers(bound)
    shifted = g.node("Where", g.node("Less", positions, [0]), g.node("Add", positions, [1]), positions)
    return g.node("Where", g.node("Equal", positions, [-1]), [END], shifted)


@exports("Slice")
def _export_slice(g: GraphBuilder, op: Any, x: Symbol, *given: Symbol) -> Symbol:
    starts, ends = given or (g.constant(op.starts, INT64), g.constant(op.ends, INT64))
    return g.node("Slice", x, _positions(g, starts), _positions(g, ends)) if prod(starts.shape) else x


@imports("Gather")
def _import_gather(g: NetBuilder, x: Symbol, indices: Symbol, *, axis: int = 0) -> Symbol:
    """One slice of a larger tensor is only a view. The gradient of a weight is sparse."""
    if indices.constant is not None and indices.ndim == 0 and (x.rank or 0) > 1:
        index = indices.known()
        if (size := x.shape[axis]) is not None and -size <= index < size:
            return g.op("Squeeze", g.sliced(x, axis, index % size, index % size + 1), dims=[axis])
    return g.op("Gather", x, indices, axis=axis, dense_gradient=x not in g.arrays or None)


@exports("Gather BatchGather")
def _export_gather(g: GraphBuilder, op: Any, x: Symbol, indices: Symbol) -> Symbol:
    axis, positions = op.axis % x.ndim, g.cast(indices, INT64)
    if op.match_outer:
        return g.node("GatherND", x, g.unsqueeze(positions, [-1]), batch_dims=axis)
    return g.node("Gather", x, positions, axis=axis)


@exports("Tile")
def _export_tile(g: GraphBuilder, op: Any, x: Symbol, *given: Symbol) -> Symbol:
    if op.per_axis:
        return g.node("Tile", x, g.integers(given[0]))
    return g.node("Tile", x, op.repeats(x.ndim, *(tuple(np.ravel(setting.known()).tolist()) for setting in given)))


@exports("ChannelShuffle")
def _export_shuffle(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    require(x.shape[axis := op.channel_axis(x)], f"the number of channels must be fixed; got {x.shape}")
    rest = x.shape[axis + 1 :]
    grid = [0] * axis + [op.group, x.shape[axis] // op.group, *([-1] if None in rest else rest)]
    axes = [*range(axis), axis + 1, axis, *range(axis + 2, len(grid))]
    return g.reshape_like(g.transpose(g.reshape(x, grid), axes), x)


@exports("Alias")
def _export_alias(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    """ONNX cannot declare bounds on a size. Beyond them, a Reshape gets a size that no runtime takes."""
    if op.required_shape is None or not (op.least_sizes or op.most_sizes):
        return x

    def bounds(sizes: Sequence[int], otherwise: int) -> Any:
        padded = [*sizes, *[-1] * x.ndim][: x.ndim]
        return np.array([otherwise if size < 0 else size for size in padded], INT64)

    shape = g.node("Shape", x)
    is_beyond = g.node(
        "Or", g.node("Less", shape, bounds(op.least_sizes, 0)), g.node("Greater", shape, bounds(op.most_sizes, END))
    )
    return g.node("Reshape", x, g.node("Where", is_beyond, np.array(-2, INT64), shape), allowzero=1)
