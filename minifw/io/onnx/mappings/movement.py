"""Operators that only move elements."""

from math import prod
from typing import Any, Literal

import numpy as np

from minifw.io.onnx.graph_builder import END, GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import EXPORTS, IMPORTS, Symbol, exports, imports
from minifw.ops.shape_rules import resolve_axis
from minifw.refusals import require
from minifw.tensor_types import INT64, resized

IMPORTS["Shape"] = lambda g, x, *, start=0, end=None: g.constant(x.shape[start:end], INT64)
EXPORTS["Shape"] = lambda g, op, x: g.node("Gather", g.node("Shape", x), op.axes) if op.axes else g.node("Shape", x)
IMPORTS["Size"] = lambda g, x: g.constant(prod(x.shape), INT64)
IMPORTS["Flatten"] = lambda g, x, *, axis=1: x if (x.ndim, axis) == (2, 1) else g.op("Flatten", x, axis=axis)
EXPORTS["Flatten"] = lambda g, op, x: g.node("Flatten", x, axis=op.axis)
EXPORTS["FlattenToVec"] = lambda g, op, x: g.reshape(x, [-1])
EXPORTS["ResizeLike"] = lambda g, op, x, like: g.reshape_like(x, like)
IMPORTS["Transpose"] = lambda g, x, *, perm=None: g.transpose(x, perm or range(x.ndim)[::-1])
IMPORTS["Expand"] = lambda g, x, shape: g.expand(x, np.broadcast_shapes(x.shape, tuple(shape.known())))


@exports("Transpose NCHW2NHWC NHWC2NCHW")
def _export_transpose(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    return g.transpose(x, op.permutation(x.ndim))


@imports("Reshape")
def _import_reshape(g: NetBuilder, x: Symbol, shape: Symbol, *, allowzero: int = 0) -> Symbol:
    asked = [x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(shape.known())]
    return g.reshape(x, np.broadcast_to(False, x.shape).reshape(asked).shape)


@exports("Reshape")
def _export_reshape(g: GraphBuilder, op: Any, x: Symbol, shape: Symbol | None = None) -> list[Symbol]:
    asked = g.integers(shape) if shape else op.shape
    if empty := 0 in x.shape:
        require(None not in g.result.shape, f"an empty tensor must have a fixed shape; got {x.shape}")
    return [g.node("Reshape", x, g.result.shape if empty else asked, allowzero=int(empty) or None), g.node("Shape", x)]


@imports("Squeeze")
def _import_squeeze(g: NetBuilder, x: Symbol, given: Symbol | None = None, *, axes: Any = None) -> Symbol:
    axes = np.ravel(given.known()) if given else axes
    dims = (
        [i for i, size in enumerate(x.shape) if size == 1] if axes is None else [resolve_axis(i, x.ndim) for i in axes]
    )
    return g.op("Squeeze", x, dims=sorted(dims)) if dims else x


@imports("Unsqueeze")
def _import_unsqueeze(g: NetBuilder, x: Symbol, given: Symbol | None = None, *, axes: Any = ()) -> Symbol:
    axes = np.ravel(given.known()) if given else axes
    return g.op("ExpandDims", x, dims=sorted(resolve_axis(axis, x.ndim + len(axes)) for axis in axes))


EXPORTS["Squeeze"] = lambda g, op, x: g.node("Squeeze", x, sorted({*op.dims}))
EXPORTS["ExpandDims"] = lambda g, op, x: g.unsqueeze(x, sorted({*op.dims}))


@imports("Concat")
def _import_concat(g: NetBuilder, *xs: Symbol, axis: int) -> Symbol:
    return g.op("Concat", *xs, axis=resolve_axis(axis, xs[0].ndim)) if xs[1:] else xs[0]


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
    size, count = x.shape[axis := resolve_axis(axis, x.ndim)], g.output_count
    if not (sizes := given.known() if given else split) and size % count:
        sizes = [(most := -(-size // count))] * (count - 1) + [size - most * (count - 1)]
    return g.ops("Split", [x], count, axis=axis, split=sizes or None)


@exports("Split")
def _export_split(g: GraphBuilder, op: Any, x: Symbol, split: Symbol | None = None) -> list[Symbol]:
    axis, sizes, count = op.joint_axis(x.ndim), g.integers(split) if split else op.split, op.n_outputs
    parts = g.nodes("Split", [x, sizes] if sizes else [x], count, axis=axis, num_outputs=None if sizes else count)
    return [g.node("Squeeze", part, [axis]) for part in parts] if op.add_axis else parts


def cut(g: NetBuilder, x: Symbol, axis: int, start: int, end: int, step: int = 1) -> Symbol:
    """A slice along one axis. A position that counts from the end still does so in the operator."""
    size = x.shape[axis]
    if (kept := range(size)[max(start, -size) : end : step]) == range(size):
        return x
    if step != 1:
        return g.op("Gather", x, g.constant(kept, INT64), axis=axis, dense_gradient=1)
    stop = max(kept.start, kept.stop)
    first, last = kept.start - (size + 1) * (start < 0), stop - (size + 1) * (end < 0 or stop == size)
    return g.op("Slice", x, starts=[0] * axis + [first], ends=[-1] * axis + [last])


@imports("Slice")
def _import_slice(g: NetBuilder, x: Symbol, *given: Any, starts: Any = (), ends: Any = (), axes: Any = None) -> Symbol:
    lists = [bound and bound.known() for bound in given] or [starts, ends, axes]
    starts, ends, axes, steps = [*lists, None, None][:4]
    for axis, *bounds in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True):
        x = cut(g, x, resolve_axis(axis, x.ndim), *bounds)
    return x


def _positions(g: GraphBuilder, bound: Symbol) -> Symbol:
    """Slice's positions as ONNX counts them: its -1 is the last element, not the end."""
    if bound.constant is not None:
        return g.constant([p if p >= 0 else p + 1 or END for p in bound.constant.ravel().tolist()], INT64)
    return g.integers(bound)  # sizes of other tensors, so not negative


@exports("Slice")
def _export_slice(g: GraphBuilder, op: Any, x: Symbol, *given: Symbol) -> Symbol:
    starts, ends = given or (g.constant(op.starts, INT64), g.constant(op.ends, INT64))
    return g.node("Slice", x, _positions(g, starts), _positions(g, ends)) if prod(starts.shape) else x


@imports("Gather")
def _import_gather(g: NetBuilder, x: Symbol, indices: Symbol, *, axis: int = 0) -> Symbol:
    size = x.shape[axis := resolve_axis(axis, x.ndim)]
    if (
        indices.constant is not None
        and indices.constant.size == size
        and (indices.constant.ravel() == range(size)).all()
    ):
        return g.reshape(x, resized(x.shape, axis, *indices.shape))  # how PyTorch spells a change of strides
    return g.op("Gather", x, indices, axis=axis, dense_gradient=x.constant is None or None)


@exports("Gather BatchGather")
def _export_gather(g: GraphBuilder, op: Any, x: Symbol, indices: Symbol) -> Symbol:
    axis, positions = op.axis % x.ndim, g.cast(indices, INT64)
    if op.match_outer:
        return g.node("GatherND", x, g.unsqueeze(positions, [-1]), batch_dims=axis)
    return g.node("Gather", x, positions, axis=axis)


@imports("Tile")
def _import_tile(g: NetBuilder, x: Symbol, repeats: Symbol) -> Symbol:
    require(repeats.shape == (x.ndim,), f"it needs {x.ndim} repeats; got {repeats.shape}")
    for axis, count in enumerate(repeats.known()):
        x = x if count == 1 else g.op("Tile", x, axis=axis, tiles=count)
    return x


@exports("Tile")
def _export_tile(g: GraphBuilder, op: Any, x: Symbol, *given: Symbol) -> Symbol:
    tiles, axis = op.settings(x.ndim, *(np.ravel(setting.known()).item() for setting in given))
    return g.node("Tile", x, resized((1,) * x.ndim, axis, tiles))


@imports("DepthToSpace")
def _import_depth_to_space(g: NetBuilder, x: Symbol, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Symbol:
    (n, c, h, w), k = x.shape, blocksize
    grid, axes = ((k, k, c // k**2), (0, 3, 4, 1, 5, 2)) if mode == "DCR" else ((c // k**2, k, k), (0, 1, 4, 2, 5, 3))
    return g.reshape(g.transpose(g.reshape(x, (n, *grid, h, w)), axes), (n, c // k**2, h * k, w * k))


@exports("ChannelShuffle")
def _export_shuffle(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    require(x.shape[axis := op.channel_axis(x)], f"the number of channels must be fixed; got {x.shape}")
    rest = x.shape[axis + 1 :]
    grid = [0] * axis + [op.group, x.shape[axis] // op.group, *([-1] if None in rest else rest)]
    axes = [*range(axis), axis + 1, axis, *range(axis + 2, len(grid))]
    return g.reshape_like(g.transpose(g.reshape(x, grid), axes), x)
