"""Padding and resizing."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.mappings.windows import Sizes, spelt
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import Symbol, exports, imports
from minifw.ops.nn.interpolation import Coordinates, Mode, Rounding
from minifw.ops.shape_rules import resolve_axis
from minifw.refusals import require


@imports("Pad")
def _import_pad(
    g: NetBuilder,
    x: Symbol,
    given: Symbol | None = None,
    fill: Symbol | None = None,
    axes: Symbol | None = None,
    *,
    mode: Literal["constant", "reflect", "edge"] = "constant",
    pads: Sizes = (),
    value: float = 0.0,
) -> Symbol:
    sides = np.zeros((2, x.ndim), int)
    sides[:, axes.known() if axes else slice(None)] = np.reshape(given.known() if given else pads, (2, -1))
    for axis, (head, tail) in enumerate(sides.T.clip(None, 0).tolist()):
        x = g.sliced(x, axis, -head, tail or 2**62) if head or tail else x
    if not (sides := sides.clip(0)).any():
        return x
    settings = {"mode": mode, "value": float(np.reshape(fill.known(), ())) if fill else value}
    if not sides[:, :2].any():
        return g.op("PadImage", x, **spelt(pad=sides[:, 2:].ravel().tolist()), **settings)
    images = g.op("PadImage", g.op("ExpandDims", x, dims=[0, 1]), pads=sides.ravel(), **settings)
    return g.op("Squeeze", images, dims=[0, 1])


@exports("PadImage")
def _export_pad(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    axes = range(x.ndim)[op.spatial(x.ndim)]
    return g.padded(x, op.per_axis("pad", len(axes)), axes, op.value, op.mode)


def _resize(g: NetBuilder, x: Symbol, scales: Sequence[float], sizes: Sizes, **settings: str) -> Symbol:
    """From a scale or a size for every axis."""
    if sizes and all(new % old == 0 for new, old in zip(sizes, x.shape, strict=True)):  # scales fit any image
        scales, sizes = [new / old for new, old in zip(sizes, x.shape, strict=True)], ()
    unchanged = [new == old for new, old in zip(sizes or scales, x.shape if sizes else [1] * x.ndim, strict=True)]
    if all(unchanged):
        return x
    first = min(unchanged.index(False), 2)
    if scales and (x.ndim, first) == (4, 2):
        both = {"height_scale": float(scales[2]), "width_scale": float(scales[3])}
        if [*settings.values()] == ["nearest", "asymmetric", "floor"]:
            return g.op("ResizeNearest", x, **both)
        if [*settings.values()][:2] == ["linear", "align_corners"] and min(scales) >= 1:
            return g.op("UpsampleBilinear", x, **both)
    return g.op("Resize", x, scales=[*map(float, scales[first:])] or None, sizes=sizes[first:] or None, **settings)


@imports("Upsample")
def _import_upsample(g: NetBuilder, x: Symbol, scales: Symbol, *, mode: Mode = "nearest") -> Symbol:
    return _resize(g, x, scales.known(), (), mode=mode, coordinates="asymmetric", rounding="floor")


@imports("Resize")
def _import_resize(
    g: NetBuilder,
    x: Symbol,
    roi: Any = None,
    scales: Symbol | None = None,
    sizes: Symbol | None = None,
    *,
    antialias: Literal[0] = 0,
    axes: Sizes = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = 0,  # this and the next two, like `roi`, matter only to modes that are refused
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Symbol:
    if g.opset == 10:
        require(mode == "linear" or min(roi.known()) >= 1, "opset 10 does not say how 'nearest' shrinks an image")
        return _import_upsample(g, x, roi, mode=mode)
    by_size = bool(sizes and sizes.known())
    values, given = list(x.shape) if by_size else [1] * x.ndim, sizes if by_size else scales
    for axis, value in zip(axes or range(x.ndim), given.known() if given else (), strict=True):
        values[resolve_axis(axis, x.ndim)] = value
    settings = {"mode": mode, "coordinates": coordinate_transformation_mode, "rounding": nearest_mode}
    return _resize(g, x, () if by_size else values, values if by_size else (), **settings)


@exports("ResizeNearest")
def _export_nearest(g: GraphBuilder, op: Any, x: Symbol, scales: Symbol | None = None) -> Symbol:
    factors = np.array(op.factors(x, scales and scales.known()), np.float32)
    return g.node("Resize", x, None, factors, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@exports("Resize UpsampleBilinear")
def _export_resize(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    kept = x.ndim - len(op.scales or op.sizes)
    sizes = g.node("Concat", g.node("Shape", x, end=kept), op.sizes, axis=0) if op.sizes else None
    scales = None if sizes else np.array([1] * kept + [*op.scales], np.float32)
    settings = {"mode": op.mode, "coordinate_transformation_mode": op.coordinates, "nearest_mode": op.rounding}
    return g.node("Resize", x, None, scales, sizes, **settings)
