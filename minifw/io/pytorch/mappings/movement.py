"""Operators that only move elements."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from minifw.io.building.builder import END
from minifw.io.building.symbols import Symbol
from minifw.io.pytorch.rules import RULES, AtenBuilder, Operand, Size, translates
from minifw.refusals import require
from minifw.tensor_types import INT64

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}

translates("clone contiguous alias _to_copy lift_fresh_copy")(lambda g, x: g.cast(x))
RULES["getitem"] = lambda g, parts, index: parts[index]
RULES["detach"] = lambda g, x: g.op("StopGradient", x)
RULES["permute"] = lambda g, x, dims: g.transpose(x, [dim % x.ndim for dim in dims])
RULES["t"] = lambda g, x: g.transpose(x, reversed(range(x.ndim)))
RULES["unsqueeze"] = lambda g, x, dim: g.op("ExpandDims", x, dims=[dim % (x.ndim + 1)])
RULES["pixel_shuffle"] = lambda g, x, factor: g.op("DepthToSpace", x, blocksize=factor, mode="CRD")
RULES["pixel_unshuffle"] = lambda g, x, factor: g.op("SpaceToDepth", x, blocksize=factor, mode="CRD")
RULES["channel_shuffle"] = lambda g, x, groups: g.op("ChannelShuffle", x, group=groups)
RULES["tril"] = lambda g, x, diagonal: g.op("Trilu", x, g.cast(diagonal, INT64), upper=0)
RULES["triu"] = lambda g, x, diagonal: g.op("Trilu", x, g.cast(diagonal, INT64))


@translates("view reshape _unsafe_view")
def _reshape(g: AtenBuilder, x: Symbol, sizes: Sequence[Size]) -> Symbol:
    shape = g.result.shape
    if shape.count(None) > 1:
        return g.op("Reshape", x, g.integers(sizes), allowzero=1)
    return g.reshape(x, [-1 if size is None else size for size in shape])


@translates("transpose.int")
def _transpose(g: AtenBuilder, x: Symbol, first: int, second: int) -> Symbol:
    axes = list(range(x.ndim))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return g.transpose(x, axes)


@translates("squeeze squeeze.dim squeeze.dims")
def _squeeze(g: AtenBuilder, x: Symbol, dims: int | Sequence[int] | None = None) -> Symbol:
    """PyTorch has made sure that an axis whose size may change is not 1."""
    named = range(x.ndim) if dims is None or not x.ndim else [dims] if isinstance(dims, int) else dims
    axes = [dim % x.ndim for dim in named if x.shape[dim] == 1]
    return g.op("Squeeze", x, dims=axes) if axes else x


@translates("expand")
def _expand(g: AtenBuilder, x: Symbol, sizes: Sequence[Size], implicit: bool) -> Symbol:
    is_same = len(sizes) == x.ndim and all(new in (-1, old) for new, old in zip(sizes, x.shape, strict=True))
    return x if is_same else g.op("Expand", x, g.integers([1 if size == -1 else size for size in sizes]))


@translates("repeat")
def _repeat(g: AtenBuilder, x: Symbol, repeats: Sequence[Size]) -> Symbol:
    added = range(len(repeats) - x.ndim)
    return g.op("Tile", g.op("ExpandDims", x, dims=added) if added else x, g.integers(repeats), per_axis=1)


@translates("slice.Tensor")
def _slice(g: AtenBuilder, x: Symbol, dim: int, start: Size | None, end: Size | None, step: Size = 1) -> Symbol:
    bounds = [start or 0, END if end is None else end, dim % x.ndim, step]
    if bounds[:2] == [0, END] and step == 1:
        return x
    return g.op("StridedSlice", x, *(g.integers([bound]) for bound in bounds))


@translates("select.int")
def _select(g: AtenBuilder, x: Symbol, dim: int, index: Size) -> Symbol:
    if isinstance(index, Symbol):
        return g.op("Gather", x, index, axis=dim % x.ndim, dense_gradient=1)
    return g.op("Squeeze", _slice(g, x, dim, index, index + 1 or END), dims=[dim % x.ndim])


@translates("split_with_sizes")
def _split(g: AtenBuilder, x: Symbol, sizes: Sequence[Size], dim: int) -> list[Symbol]:
    if any(isinstance(size, Symbol) for size in sizes):
        return g.ops("Split", [x, g.integers(sizes)], len(sizes), axis=dim % x.ndim)
    return g.ops("Split", [x], len(sizes), axis=dim % x.ndim, split=sizes)


@translates("split.Tensor unsafe_split.Tensor")
def _split_evenly(g: AtenBuilder, x: Symbol, size: Size, dim: int) -> list[Symbol]:
    """The last part has what is left."""
    sizes = [size] * (g.result_count - 1)
    total = g.size(x, dim)
    if isinstance(total, int) and isinstance(size, int):
        return _split(g, x, [*sizes, total - size * len(sizes)], dim)
    taken = g.op("Mul", g.integers([size]), g.integers([len(sizes)]))
    return _split(g, x, [*sizes, g.op("Sub", g.integers([total]), taken)], dim)


@translates("unbind.int")
def _unbind(g: AtenBuilder, x: Symbol, dim: int) -> list[Symbol]:
    return g.ops("Split", [x], g.result_count, axis=dim % x.ndim, add_axis=1)


def _join(is_stack: bool, g: AtenBuilder, xs: Sequence[Symbol], dim: int) -> Symbol:
    parts = [g.cast(x) for x in xs if 0 not in x.shape]
    if len(parts) == 1 and not is_stack:
        return parts[0]
    return g.op("Concat", *parts, axis=dim % g.result.ndim, add_axis=is_stack or None)


RULES["cat"] = partial(_join, False)
RULES["stack"] = partial(_join, True)


@translates("flip")
def _flip(g: AtenBuilder, x: Symbol, dims: Sequence[int]) -> Symbol:
    for dim in dims if x.ndim else ():
        x = g.typed(g.sliced(x, dim % x.ndim, -1, -END, -1), x.dtype, x.shape)
    return x


@translates("roll")
def _roll(g: AtenBuilder, x: Symbol, shifts: Sequence[Size], dims: Sequence[int]) -> Symbol:
    require(dims and x.ndim, "it needs the axes to roll along")
    for shift, dim in zip(shifts, dims, strict=True):
        size = g.size(x, dim)
        if isinstance(shift, int) and isinstance(size, int):
            cut: Any = -shift % size
        else:
            cut = g.op("Mod", g.op("Negative", g.integers([shift])), g.integers([size]), sign_follow_divisor=1)
        if cut:
            rolled = g.op("Concat", _slice(g, x, dim, cut, None), _slice(g, x, dim, 0, cut), axis=dim % x.ndim)
            x = g.typed(rolled, x.dtype, x.shape)
    return x


@translates("pad")
def _pad(g: AtenBuilder, x: Symbol, pads: Sequence[Size], mode: str, value: Operand | None) -> Symbol:
    """PyTorch has a pair for each of the last axes, from the last one back."""
    if all(pad == 0 for pad in pads):
        return x
    crops = any(isinstance(pad, Symbol) or pad < 0 for pad in pads)
    require(mode == "constant" or not crops, f"with the mode {mode!r} it needs fixed pads that are not negative")
    axes = [x.ndim - 1 - i for i in range(len(pads) // 2)]
    given = {"X": x, "pads": g.integers([*pads[::2], *pads[1::2]]), "value": g.cast(value) if value else None}
    return g.gapped("Pad", given, 1, axes=axes, mode=_PAD_MODES[mode])[0]


RULES["constant_pad_nd"] = lambda g, x, pads, value: _pad(g, x, pads, "constant", value)
