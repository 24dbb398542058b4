"""Reading and writing at indices."""

from collections.abc import Sequence
from functools import partial, reduce

from minifw.io.building.builder import END
from minifw.io.building.symbols import Symbol
from minifw.io.pytorch.rules import RULES, AtenBuilder, Operand, translates
from minifw.refusals import require
from minifw.tensor_types import BOOL, INT32, INT64


def _from_the_start(g: AtenBuilder, indices: Symbol) -> Symbol:
    """For an operator that would count a negative index from the end, where PyTorch refuses it."""
    wide = g.cast(indices, INT64)
    return g.where(g.op("LT", wide, g.cast(0, INT64)), g.cast(END, INT64), wide)


@translates("index_select")
def _index_select(g: AtenBuilder, x: Symbol, dim: int, indices: Symbol) -> Symbol:
    require(x.ndim and indices.ndim, "it needs tensors with axes")
    return g.op("Gather", x, indices, axis=dim % x.ndim or None, wrap_indices=0, dense_gradient=1)


@translates("embedding")
def _embedding(g: AtenBuilder, table: Symbol, ids: Symbol, padding: int, by_frequency: bool, sparse: bool) -> Symbol:
    require(not (g.needs_grad and (by_frequency or sparse)), "its gradient is sparse, or scaled by frequency")
    y = g.op("Gather", table, ids, wrap_indices=0, dense_gradient=1)
    if padding < 0 or not g.needs_grad:
        return y
    is_padding = g.op("ExpandDims", g.op("EQ", ids, g.cast(padding, ids.dtype)), dims=[ids.ndim])
    return g.where(is_padding, g.op("StopGradient", y), y)


@translates("gather")
def _gather(g: AtenBuilder, x: Symbol, dim: int, indices: Symbol, sparse: bool) -> Symbol:
    require(not (g.needs_grad and sparse), "its gradient is sparse")
    return g.op("GatherElements", x, _from_the_start(g, indices), axis=dim)


def _scatter(reduction: str | None, g: AtenBuilder, x: Symbol, dim: int, indices: Symbol, source: Operand) -> Symbol:
    updates = source if isinstance(source, Symbol) and source not in g.numbers else g.filled(indices, source)
    return g.op("ScatterElements", x, _from_the_start(g, indices), updates, axis=dim, reduction=reduction)


translates("scatter.src scatter.value")(partial(_scatter, None))
RULES["scatter_add"] = partial(_scatter, "add")


def _indexed_axes(indices: Sequence[Symbol | None]) -> dict[int, Symbol]:
    given = {axis: index for axis, index in enumerate(indices) if index}
    require(all(index.dtype in (INT32, INT64) for index in given.values()), "a mask selects a number of elements")
    return given


def _coordinates(g: AtenBuilder, indices: Sequence[Symbol]) -> Symbol:
    """The indices, broadcast against each other, along a new last axis."""
    wide = [g.cast(index, INT64) for index in indices]
    shape = g.op("Shape", reduce(partial(g.op, "Add"), wide))
    rank = max(index.ndim for index in indices)
    return g.op("Concat", *(g.op("Expand", index, shape) for index in wide), axis=rank, add_axis=1)


@translates("index.Tensor _unsafe_index.Tensor")
def _index(g: AtenBuilder, x: Symbol, indices: Sequence[Symbol | None]) -> Symbol:
    """As in NumPy, the axes of the indices take the place of neighbouring axes, and otherwise come first."""
    given = _indexed_axes(indices)
    first, last = min(given), max(given)
    if len(given) == 1:
        return g.op("Gather", x, given[first], axis=first or None, dense_gradient=1)
    others = [axis for axis in range(x.ndim) if axis not in given]
    y = g.op("GatherND", g.transpose(x, [*given, *others]), _coordinates(g, [*given.values()]))
    if last - first >= len(given):
        return y
    rank = g.result.ndim - len(others)
    return g.transpose(y, [*range(rank, rank + first), *range(rank), *range(rank + first, g.result.ndim)])


@translates("index_put")
def _index_put(g: AtenBuilder, x: Symbol, indices: Sequence[Symbol | None], values: Symbol, adds: bool) -> Symbol:
    """For one number under a mask, or for indices along the first axes."""
    mask = indices[0]
    if len(indices) == 1 and mask and mask.dtype == BOOL and not values.ndim and not adds:
        trailing = range(mask.ndim, x.ndim)
        return g.where(g.op("ExpandDims", mask, dims=trailing) if trailing else mask, g.cast(values), x)
    given = _indexed_axes(indices)
    require(len(given) == len(indices), "it needs indices along the first axes")
    places = _coordinates(g, [*given.values()])
    updates = g.op("Expand", g.cast(values), g.op("Shape", g.op("GatherND", x, places)))
    require(adds or not g.needs_grad, "where an index repeats, PyTorch gives every value a gradient")
    return g.op("ScatterND", x, places, updates, reduction="add" if adds else None)


@translates("topk")
def _top(g: AtenBuilder, x: Symbol, k: int | Symbol, dim: int, largest: bool, is_sorted: bool) -> list[Symbol]:
    require(is_sorted, "its order without `sorted` is PyTorch's own")
    return g.ops("TopK", [x, g.integers([k])], 2, axis=dim, largest=int(largest))
