"""Padding and resizing."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, Literal

import numpy as np

from minifw.io.building.symbols import Symbol
from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.mappings.windows import Sizes
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import EXPORTS, IMPORTS, exports, imports
from minifw.ops.nn.interpolation import Coordinates, Mode, Policy, Rounding
from minifw.ops.quantized.linear import BYTES
from minifw.ops.tensor import padding
from minifw.refusals import require
from minifw.tensor_types import FLOAT32, Array


def _with_settings(g: NetBuilder, kind: str, x: Symbol, settings: dict[str, Symbol | None], **arguments: Any) -> Symbol:
    """An operator whose optional inputs are also arguments. Constants that an argument holds exactly become one."""
    inputs = {"X": x}
    for port, setting in settings.items():
        if setting is None:
            continue
        if not _fits_argument(setting.constant):
            inputs[port] = setting
        elif port == "value":
            arguments[port] = float(setting.constant.flat[0]) or None
        else:
            arguments[port] = setting.constant.ravel().tolist() or None
    return g.gapped(kind, inputs, 1, **arguments)[0]


def _fits_argument(constant: Array) -> bool:
    if constant is None or constant.dtype.kind not in "biuf":
        return False
    with np.errstate(over="ignore"):
        return bool(constant.astype(FLOAT32).tolist() == constant.tolist())


@imports("Pad")
def _import_pad(
    g: NetBuilder,
    x: Symbol,
    given: Symbol | None = None,
    fill: Symbol | None = None,
    axes: Symbol | None = None,
    *,
    mode: padding.Mode = "constant",
    pads: Sizes | None = None,
    value: float | None = None,
) -> Symbol:
    if mode != "constant" or (fill and fill.shape and 0 in fill.shape):
        fill = None
    if given and given.constant is not None and not given.constant.any():
        return x
    settings = {"pads": given, "value": fill, "axes": axes}
    return _with_settings(g, "Pad", x, settings, pads=pads, value=value, mode=mode)


@exports("Pad")
def _export_pad(g: GraphBuilder, op: Any, *inputs: Symbol) -> Symbol:
    x, pads, value, axes = op.with_gaps(inputs)
    fill = g.reshape(value, []) if value else op.filling(x.dtype)
    chosen = g.integers(axes) if axes else op.axes or None
    return g.node("Pad", x, g.integers(pads) if pads else op.pads, fill, chosen, mode=op.mode)


@exports("PadImage")
def _export_pad_image(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    axes = range(x.ndim)[op.spatial(x.ndim)]
    return g.padded(x, op.per_axis("pad", len(axes)), axes, op.value, op.mode)


def _resized(g: NetBuilder, x: Symbol, settings: dict[str, Symbol | None], mode: Mode, **arguments: Any) -> Symbol:
    """Bytes are interpolated as floats, and then rounded and saturated."""
    if mode == "nearest" or x.dtype not in BYTES:
        return _with_settings(g, "Resize", x, settings, mode=mode, **arguments)
    unscaled = g.constant(1, FLOAT32), g.constant(0, x.dtype)
    y = _with_settings(g, "Resize", g.op("DequantizeLinear", x, *unscaled), settings, mode=mode, **arguments)
    return g.op("QuantizeLinear", y, *unscaled, by_reciprocal=1)


def _upsampled(g: NetBuilder, x: Symbol, scales: Symbol, mode: Mode, rounding: Rounding = "floor") -> Symbol:
    """What resizing meant before opset 11."""
    return _resized(g, x, {"scales": scales}, mode, coordinates="asymmetric", rounding=rounding)


@imports("Upsample")
def _import_upsample(
    g: NetBuilder, x: Symbol, given: Symbol | None = None, *, mode: Mode = "nearest", scales: Sequence[float] = ()
) -> Symbol:
    return _upsampled(g, x, given or g.constant(scales, FLOAT32), mode)


def _import_first_resize(g: NetBuilder, x: Symbol, scales: Symbol, mode: Mode) -> Symbol:
    """Opset 10 does not say how "nearest" rounds. onnxruntime rounds up where an axis shrinks, and otherwise down."""
    if mode != "nearest" or (scales.constant is not None and scales.constant.min() >= 1):
        return _upsampled(g, x, scales, mode)
    shrunk = _upsampled(g, x, g.op("Clip", scales, max=1.0), mode, "ceil")
    return _upsampled(g, shrunk, g.op("Clip", scales, min=1.0), mode)


@imports("Resize")
def _import_resize(
    g: NetBuilder,
    x: Symbol,
    roi: Any = None,
    scales: Symbol | None = None,
    sizes: Symbol | None = None,
    *,
    antialias: int = 0,
    axes: Sizes | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float | None = None,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Symbol:
    if g.opset == 10:
        return _import_first_resize(g, x, roi, mode)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    return _resized(
        g,
        x,
        {"roi": roi if crops else None, "scales": scales, "sizes": sizes},
        axes=axes,
        mode=mode,
        coordinates=coordinate_transformation_mode,
        rounding=nearest_mode if mode == "nearest" else None,
        keep_aspect_ratio_policy=None if keep_aspect_ratio_policy == "stretch" else keep_aspect_ratio_policy,
        antialias=antialias or None,
        exclude_outside=exclude_outside or None,
        cubic_coeff_a=cubic_coeff_a if mode == "cubic" else None,
        extrapolation_value=extrapolation_value or None,
    )


@exports("ResizeNearest")
def _export_nearest(g: GraphBuilder, op: Any, x: Symbol, scales: Symbol | None = None) -> Symbol:
    factors = np.array(op.factors(x, scales and scales.known()), np.float32)
    return g.node("Resize", x, None, factors, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _floats(g: GraphBuilder, setting: Symbol | None, argument: Sequence[float]) -> Symbol | None:
    if setting is None:
        return g.constant(argument, FLOAT32) if argument else None
    return g.cast(setting if setting.ndim == 1 else g.reshape(setting, [-1]), FLOAT32)


@exports("Resize UpsampleBilinear")
def _export_resize(g: GraphBuilder, op: Any, x: Symbol, *given: Symbol) -> Symbol:
    require(op.coordinates != "tf_half_pixel_for_nn", "ONNX has dropped tf_half_pixel_for_nn")
    roi, scales, sizes = (None if s is None or 0 in s.shape else s for s in op.with_gaps([x, *given])[1:])
    count = prod(target.shape) if (target := scales or sizes) else len(op.scales or op.sizes)
    crops = op.coordinates == "tf_crop_and_resize"
    antialias = op.antialias and op.mode != "nearest"
    return g.node(
        "Resize",
        x,
        _floats(g, roi, op.roi or [0] * count + [1] * count) if crops else None,
        _floats(g, scales, () if target else op.scales),
        g.integers(sizes) if sizes else None if target else op.sizes or None,
        axes=[axis % x.ndim for axis in op.axes or range(-count, 0)],
        mode=op.mode,
        coordinate_transformation_mode=op.coordinates,
        nearest_mode=op.rounding,
        keep_aspect_ratio_policy=op.keep_aspect_ratio_policy if sizes or op.sizes else None,
        antialias=int(antialias),
        exclude_outside=int(op.exclude_outside and (antialias or op.mode == "cubic")),  # elsewhere it changes nothing
        cubic_coeff_a=op.cubic_coeff_a,
        extrapolation_value=op.extrapolation_value,
    )


def _import_blocks(
    kind: str, g: NetBuilder, x: Symbol, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Symbol:
    return g.op(kind, x, blocksize=blocksize, mode=mode)


for _kind in ("DepthToSpace", "SpaceToDepth"):
    IMPORTS[_kind] = partial(_import_blocks, _kind)

EXPORTS["DepthToSpace"] = lambda g, op, x: g.node("DepthToSpace", x, blocksize=op.blocksize, mode=op.mode)


@exports("SpaceToDepth")
def _export_space_to_depth(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    """The opset of exported models has only the mode "DCR", so the channels are reordered for the other."""
    y = g.node("SpaceToDepth", x, blocksize=op.blocksize)
    if op.mode == "DCR":
        return y
    shape = g.node(
        "Concat",
        g.node("Shape", y, end=1),
        [op.blocksize**2],
        g.node("Shape", x, start=1, end=2),
        g.node("Shape", y, start=2),
        axis=0,
    )
    return g.reshape_like(g.transpose(g.node("Reshape", y, shape, allowzero=1), (0, 2, 1, 3, 4)), y)
