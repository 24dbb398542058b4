"""Resizing and sampling images."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from minifw.io.building.symbols import Symbol
from minifw.io.pytorch.rules import RULES, AtenBuilder, Size, translates
from minifw.refusals import require
from minifw.tensor_types import FLOAT32, INT64

Sides = Sequence[Size] | None
Scales = Sequence[float] | None


def _resize(g: AtenBuilder, x: Symbol, sides: Sides, scales: Scales, **arguments: str) -> Symbol:
    """Resize finds the new sides in float32, and PyTorch in float64."""
    is_exact = None not in x.shape[2:] or all(np.float32(scale) == np.float64(scale) for scale in scales or ())
    require(is_exact, f"for images of any size, float32 must hold the scales; got {scales}")
    inputs = {"X": x, "sizes": g.integers(sides) if sides else None}
    return g.gapped("Resize", inputs, 1, scales=scales and [*map(float, scales)], **arguments)[0]


def _nearest_pixels(g: AtenBuilder, old: Size, new: Size, scale: float | None, offset: float) -> Symbol:
    """Along one axis, rounded as PyTorch rounds."""
    old_size, new_size = (g.cast(g.typed(g.integers([size]), INT64), FLOAT32) for size in (old, new))
    step = g.cast(1 / scale, FLOAT32) if scale else g.op("Div", old_size, new_size)
    places = g.op("Mul", g.op("Add", g.cast(g.positions(new), FLOAT32), g.cast(offset, FLOAT32)), step)
    last = g.op("Sub", old_size, g.cast(1, FLOAT32))
    return g.cast(g.typed(g.op("Min", places, last, broadcast=1), FLOAT32), INT64)


def _nearest(offset: float, g: AtenBuilder, x: Symbol, sides: Sides, scales: Scales) -> Symbol:
    pairs = list(zip(x.shape[2:], g.result.shape[2:], strict=True))
    factors = scales or [new / old if old and new else 0.5 for old, new in pairs]
    if all(factor in (1, 2, 4, 8, 16, 32) for factor in factors):  # which nothing rounds
        return _resize(g, x, None, factors, mode="nearest", coordinates="asymmetric", rounding="floor")
    new_sides = sides or g.result.shape[2:]
    require(None not in new_sides, f"for images of any size, the scales must be powers of two; got {scales}")
    y = x
    for i, side in enumerate(new_sides):
        pixels = _nearest_pixels(g, g.size(x, 2 + i), side, scales[i] if scales else None, offset)
        y = g.op("Gather", y, pixels, axis=2 + i)
    return y


for _rank in (1, 2, 3):
    RULES[f"upsample_nearest{_rank}d.vec"] = partial(_nearest, 0.0)
    RULES[f"_upsample_nearest_exact{_rank}d.vec"] = partial(_nearest, 0.5)


def _interpolate(mode: str, g: AtenBuilder, x: Symbol, sides: Sides, align_corners: bool, scales: Scales) -> Symbol:
    """PyTorch leaves an axis alone if a scale does not change its size."""
    if scales:
        pairs = zip(x.shape[2:], g.result.shape[2:], strict=True)
        scales = [
            1 if old and old == new and mode == "linear" else k for k, (old, new) in zip(scales, pairs, strict=True)
        ]
    return _resize(g, x, sides, scales, mode=mode, coordinates="align_corners" if align_corners else "half_pixel")


translates("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")(partial(_interpolate, "linear"))
RULES["upsample_bicubic2d.vec"] = partial(_interpolate, "cubic")


@translates("grid_sampler")
def _grid_sample(g: AtenBuilder, x: Symbol, grid: Symbol, mode: int, padding: int, align_corners: bool) -> Symbol:
    settings = {
        "mode": ("linear", "nearest", "cubic")[mode],
        "padding_mode": ("zeros", "border", "reflection")[padding],
    }
    return g.op("GridSample", x, grid, align_corners=int(align_corners), **settings)
