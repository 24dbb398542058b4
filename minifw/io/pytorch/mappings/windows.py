"""Convolution and pooling."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from minifw.io.building.layers import spelt
from minifw.io.building.symbols import Symbol
from minifw.io.pytorch.rules import RULES, AtenBuilder, Size, translates
from minifw.refusals import require
from minifw.tensor_types import BOOL

Sizes = Sequence[int]


def _window(x: Symbol, rank: int, kernel: Sizes, stride: Sizes, pad: Sizes, **others: Sizes) -> dict[str, Any]:
    """PyTorch may give one value for all the axes. A kernel whose size may change is left to the filters."""
    require(x.ndim == rank + 2, f"it needs a batch of images; got the shape {x.shape}")
    families = {"kernel": kernel, "stride": stride, "pad": pad, **others}
    full = {name: [*values] * (rank // len(values)) for name, values in families.items() if None not in values}
    require(all(isinstance(n, int) for values in full.values() for n in values), "its window must have a fixed size")
    return spelt(**full | {"pad": full["pad"] * 2})


@translates("convolution")
def _convolution(
    g: AtenBuilder,
    x: Symbol,
    w: Symbol,
    b: Symbol | None,
    stride: Sizes,
    pad: Sizes,
    dilation: Sizes,
    is_transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Symbol:
    window = _window(x, w.ndim - 2, w.shape[2:], stride, pad, dilation=dilation, adj=output_padding)
    kind = "ConvTranspose" if is_transposed else "Conv"
    return g.op(kind, x, w, *filter(None, [b]), group=None if groups == 1 else groups, **window)


@translates("conv1d conv2d conv3d")
def _plain_convolution(g: AtenBuilder, *arguments: Any) -> Symbol:
    *leading, groups = arguments
    return _convolution(g, *leading, is_transposed=False, output_padding=[0], groups=groups)  # type: ignore[misc]


def _within_planes(g: AtenBuilder, x: Symbol, results: list[Symbol]) -> list[Symbol]:
    """MaxPool's indices count through the batch, and PyTorch's through one channel of one image."""
    pixels = g.op("ReduceProd", g.integers([g.size(x, axis) for axis in range(2, x.ndim)]), keepdims=0)
    return [results[0], g.op("Mod", results[1], pixels)] if results[1:] else results


def _max_pool(
    rank: int,
    count: int,
    g: AtenBuilder,
    x: Symbol,
    kernel: Sizes,
    stride: Sizes,
    pad: Sizes,
    dilation: Sizes,
    ceil: bool,
) -> list[Symbol]:
    window = _window(x, rank, kernel, stride or kernel, pad, dilation=dilation)
    return _within_planes(g, x, g.ops("MaxPool", [x], count, ceil_mode=int(ceil) or None, **window))


def _average_pool(
    rank: int,
    g: AtenBuilder,
    x: Symbol,
    kernel: Sizes,
    stride: Sizes,
    pad: Sizes,
    ceil: bool,
    counts_pads: bool,
    divisor: int | None = None,
) -> Symbol:
    require(divisor is None, "it takes no divisor_override")
    flags = {"ceil_mode": int(ceil) or None, "count_include_pad": int(counts_pads and any(pad)) or None}
    return g.op("AveragePool", x, **flags, **_window(x, rank, kernel, stride or kernel, pad))


def _even_window(x: Symbol, sides: Sequence[Size]) -> dict[str, Any] | None:
    """For adaptive pooling, if all its windows have one size."""
    require(x.ndim == len(sides) + 2, f"it needs a batch of images; got the shape {x.shape}")
    if all(side == 1 for side in sides):
        return {"global_pooling": 1}
    pairs = list(zip(x.shape[2:], sides, strict=True))
    if not all(old and isinstance(new, int) and old % new == 0 for old, new in pairs):
        return None
    kernel = [old // new for old, new in pairs]
    return spelt(kernel=kernel, stride=kernel)


def _shares(g: AtenBuilder, old: Size, new: Size) -> Symbol:
    """The matrix that averages. Window i has pixel j if the two overlap: j / old to (j + 1) / old, and so for i."""
    old_size, new_size = (g.integers([size]) for size in (old, new))
    pixels = g.op("ExpandDims", g.op("Mul", g.positions(old), new_size), dims=[1])
    windows = g.op("Mul", g.positions(new), old_size)
    starts_before_end = g.op("LT", pixels, g.op("Add", windows, old_size))
    ends_after_start = g.op("GT", g.op("Add", pixels, new_size), windows)
    members = g.cast(g.typed(g.op("And", starts_before_end, ends_after_start), BOOL))
    return g.op("Div", members, g.op("ReduceSum", members, axes=[0]))


@translates("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def _adaptive_average(g: AtenBuilder, x: Symbol, sides: Sequence[Size]) -> Symbol:
    if window := _even_window(x, sides):
        return g.op("AveragePool", x, **window)
    y = x
    for axis, side in enumerate(sides, 2):  # each turn takes the first side, and puts it last
        turned = g.transpose(y, [0, 1, *range(3, x.ndim), 2])
        y = g.op("BatchMatMul", turned, _shares(g, g.size(x, axis), side), broadcast=1)
    return y


@translates("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max(g: AtenBuilder, x: Symbol, sides: Sequence[Size]) -> list[Symbol]:
    window = _even_window(x, sides)
    require(window, f"its windows must have one size; got {x.shape[2:]} to {sides}")
    [y] = g.ops("MaxPool", [x], 1, **window or {})
    _, indices = _within_planes(g, x, g.ops("MaxPool", [x], 2, **window or {}))
    return [y, indices]


for _rank in (1, 2, 3):
    RULES[f"max_pool{_rank}d"] = partial(_max_pool, _rank, 1)
    RULES[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank, 2)
    RULES[f"avg_pool{_rank}d"] = partial(_average_pool, _rank)
