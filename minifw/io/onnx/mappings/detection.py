"""Choosing boxes, and sampling images in regions and on grids."""

from typing import Any, Literal

from minifw.io.building.symbols import Symbol
from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import exports, imports
from minifw.ops.schema import REGISTRY
from minifw.refusals import require
from minifw.tensor_types import FLOAT32, INT64


@imports("NonMaxSuppression")
def _import_suppression(g: NetBuilder, *inputs: Symbol | None, center_point_box: Literal[0, 1] = 0) -> list[Symbol]:
    ports = dict(zip(REGISTRY["NonMaxSuppression"].schema.inputs.single, inputs, strict=False))
    return g.gapped("NonMaxSuppression", ports, 1, center_point_box=center_point_box or None)


@exports("NonMaxSuppression")
def _export_suppression(g: GraphBuilder, op: Any, *inputs: Symbol) -> Symbol:
    boxes, scores, limit, *thresholds = (
        x and g.cast(x, FLOAT32 if x.dtype.kind == "f" else INT64) for x in op.with_gaps(inputs)
    )
    center_point_box = int(op.center_point_box)
    return g.node("NonMaxSuppression", boxes, scores, limit, *thresholds, center_point_box=center_point_box)


@imports("RoiAlign")
def _import_roi_align(
    g: NetBuilder,
    *inputs: Symbol,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Symbol:
    return g.op(
        "RoIAlign",
        *inputs,
        pooled_h=output_height,
        pooled_w=output_width,
        spatial_scale=spatial_scale,
        sampling_ratio=sampling_ratio,
        aligned=g.opset >= 16 and coordinate_transformation_mode == "half_pixel",
        mode=mode,
    )


@exports("RoIAlign")
def _export_roi_align(g: GraphBuilder, op: Any, x: Symbol, rois: Symbol, images: Symbol | None = None) -> Symbol:
    rois = g.widened(rois)
    if images is None:
        require(rois.shape[1], "the length of the rows of rois must be fixed")
        rois = g.padded(rois, [5 - rois.shape[1], 0], [1])
        images = g.node("Gather", rois, 0, axis=1)
        rois = g.cropped(rois, [-1, 0], [1])
    y = g.node(
        "RoiAlign",
        g.widened(g.channels_first(op, x)),
        rois,
        g.cast(images, INT64),
        output_height=op.pooled_h,
        output_width=op.pooled_w,
        spatial_scale=op.spatial_scale,
        sampling_ratio=max(op.sampling_ratio, 0),
        coordinate_transformation_mode="half_pixel" if op.aligned else "output_half_pixel",
        mode=op.mode,
    )
    return g.in_order(op, y)


@imports("GridSample")
def _import_grid_sample(
    g: NetBuilder,
    x: Symbol,
    grid: Symbol,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Symbol:
    settings = {"mode": mode.removeprefix("bi"), "padding_mode": padding_mode, "align_corners": align_corners}
    return g.op("GridSample", x, grid, **settings)


@exports("GridSample")
def _export_grid_sample(g: GraphBuilder, op: Any, x: Symbol, grid: Symbol) -> Symbol:
    settings = {"mode": op.mode, "padding_mode": op.padding_mode, "align_corners": int(op.align_corners)}
    x = g.widened(x)
    return g.node("GridSample", x, g.cast(grid, x.dtype), **settings)
