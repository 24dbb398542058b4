"""Convolution, pooling and Im2Col."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle, product
from math import prod
from typing import Any, Literal

from minifw.io.building.builder import END
from minifw.io.building.layers import spelt
from minifw.io.building.symbols import Symbol
from minifw.io.onnx.graph_builder import GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import IMPORTS, exports, imports, with_attributes_of
from minifw.ops.nn.window_arguments import CAFFE_POOLING, SAME, Geometry
from minifw.refusals import Refusal, require
from minifw.tensor_types import FLOAT32, INT8, INT64

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Sizes = Sequence[int]


def _padding(auto_pad: AutoPad, pads: Sizes) -> dict[str, Any]:
    if auto_pad.startswith("SAME"):
        return {"auto_pad": auto_pad}
    return spelt(pad=pads if auto_pad == "NOTSET" else ())


def _kernel(kernel_shape: Sizes, w: Symbol) -> Sizes:
    """Nothing, if only the operator can know it."""
    sides = w.shape[2:] if w.shape else ()
    return kernel_shape or (() if None in sides else sides)


def _spatial_axes(op: Any, x: Symbol) -> range:
    return range(2, x.ndim) if op.order == "NCHW" else range(1, x.ndim - 1)


def _geometries(op: Any, x: Symbol, w: Symbol | None = None) -> list[Geometry]:
    kernel = tuple(w.shape[axis] for axis in _spatial_axes(op, w)) if w and not op.values("kernel") else ()
    require(None not in kernel, f"the kernel must have a fixed size; got {kernel}")
    geometries: list[Geometry] = op.geometries(x.ndim - 2, kernel)
    return geometries


def _unpadded(geometries: Sequence[Geometry]) -> dict[str, Any]:
    """ONNX's attributes for a window, apart from its padding."""
    kernel, strides, dilations, _, _ = map(list, zip(*geometries, strict=True))
    return {"kernel_shape": kernel, "strides": strides, "dilations": dilations if max(dilations) > 1 else None}


def _same(op: Any) -> str | None:
    """ONNX's name for an operator's padding, if that follows from the size of the images."""
    auto_pad = getattr(op, "auto_pad", "NOTSET")
    return "SAME_UPPER" if op.legacy_pad == SAME else None if auto_pad == "NOTSET" else auto_pad


def _rounding_tail(op: Any, geometry: Geometry) -> int:
    """The trailing pad that gives CAFFE_POOLING's windows at every size.

    Rounding up is the same as padding by `stride - 1` more. If there are pads, a last window that would start past the
    image is left out, as it is with a pad of `span - 1`. Pooling never has such a window.
    """
    _, stride, _, head, _ = geometry
    if not head and "Pool" not in op.definition.type:
        return stride - 1
    return max(head - 1, min(head + stride - 1, geometry.span - 1))


def _fitted_pads(op: Any, size: int | None, geometry: Geometry) -> tuple[int, int]:
    """Plain pads for one side. With large strides `legacy_pad=2` has negative ones, which crop."""
    if not _same(op) and op.legacy_pad != CAFFE_POOLING:
        return geometry.head, geometry.tail
    if size is None and not _same(op):
        return geometry.head, _rounding_tail(op, geometry)
    if size is None:
        chooser = f"legacy_pad={SAME}" if op.legacy_pad else "auto_pad"
        require(geometry.stride == 1, f"with a stride of {geometry.stride}, {chooser} needs images of a fixed size")
        size = geometry.span  # all sizes have the same pads
    outputs, head = op.placement(size, geometry)
    return head, max(geometry.reach(outputs) - size - head, 0)


def _pads(op: Any, x: Symbol, geometries: Sequence[Geometry]) -> list[int]:
    pairs = zip(_spatial_axes(op, x), geometries, strict=True)
    heads, tails = zip(*(_fitted_pads(op, x.shape[axis], geometry) for axis, geometry in pairs), strict=True)
    return [*heads, *tails]


def _fits_auto_pad(op: Any, geometries: Sequence[Geometry]) -> bool:
    """Whether runtimes agree on ONNX's `auto_pad` here. They do not with dilations, or with gaps between windows."""
    allowed_gap = 0 if op.definition.type.startswith("MaxPool") else 1  # a gap of 1 leaves only a last pixel out
    return all(dilation == 1 and stride - taps <= allowed_gap for taps, stride, dilation, _, _ in geometries)


def _windowed(g: GraphBuilder, op: Any, x: Symbol, w: Symbol | None = None) -> tuple[Symbol, dict[str, Any]]:
    """The images and the attributes for ONNX's Conv and pools."""
    images = g.channels_first(op, x)
    geometries = _geometries(op, x, w)
    attributes = _unpadded(geometries)
    is_free = any(x.shape[axis] is None for axis in _spatial_axes(op, x))
    if is_free and _same(op) and _fits_auto_pad(op, geometries):
        return images, attributes | {"auto_pad": _same(op)}
    pads = _pads(op, x, geometries)
    return g.cropped(images, pads, range(2, x.ndim)), attributes | {"pads": [max(pad, 0) for pad in pads]}


def _channels(op: Any, x: Symbol) -> int:
    channels: int | None = x.shape[1 if op.order == "NCHW" else -1]
    if channels is None:
        raise Refusal(f"the number of channels must be fixed; got {x.shape} in the order {op.order}")
    return channels


def conv_arguments(
    w: Symbol,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> dict[str, Any]:
    window = spelt(kernel=_kernel(kernel_shape, w), stride=strides, dilation=dilations) | _padding(auto_pad, pads)
    return {"group": group if group != 1 else None} | window


@imports("Conv")
@with_attributes_of(conv_arguments)
def _import_conv(g: NetBuilder, x: Symbol, w: Symbol, b: Symbol | None = None, **attributes: Any) -> Symbol:
    return g.op("Conv", x, w, *filter(None, [b]), **conv_arguments(w, **attributes))


@imports("ConvTranspose")
def _import_transposed(
    g: NetBuilder,
    x: Symbol,
    w: Symbol,
    b: Symbol | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Symbol:
    window = spelt(kernel=_kernel(kernel_shape, w), stride=strides, dilation=dilations, adj=output_padding)
    window |= _padding(auto_pad, () if output_shape else pads)
    if output_shape:  # some exporters include the batch and the channels
        window["output_sides"] = output_shape[-(len(kernel_shape or strides) or w.ndim - 2) :]
    return g.op("ConvTranspose", x, w, *filter(None, [b]), group=group if group != 1 else None, **window)


def _transposed_crops(op: Any, x: Symbol, geometries: Sequence[Geometry]) -> tuple[list[int], list[int]]:
    """What is cut off the start and the end of all that the filters reach. Below 0, it is added."""
    sides = [x.shape[axis] for axis in _spatial_axes(op, x)]
    require(not op.output_sides or None not in sides, "output_sides needs images of a fixed size")
    roomy = [side or 1 + geometry.head + geometry.tail for side, geometry in zip(sides, geometries, strict=True)]
    window = op.window(roomy, tuple(geometry.taps for geometry in geometries))  # the crops are the same at all sizes
    tails = [geometry.reach(a.outputs) - a.size - a.pad for a, geometry in zip(window, geometries, strict=True)]
    return [axis.pad for axis in window], tails


@exports("ConvTranspose")
def _export_transposed(g: GraphBuilder, op: Any, x: Symbol, w: Symbol, *b: Symbol) -> Symbol:
    inputs = g.channels_first(op, x), g.channels_first(op, w)
    geometries = _geometries(op, x, w)
    attributes = _unpadded(geometries) | {"group": op.group}
    heads, tails = _transposed_crops(op, x, geometries)
    if all(-tail < geometry.stride for tail, geometry in zip(tails, geometries, strict=True)):
        attributes["pads"] = heads + [max(tail, 0) for tail in tails]
        attributes["output_padding"] = [max(-tail, 0) for tail in tails]
        return g.in_order(op, g.node("ConvTranspose", *inputs, *b, **attributes))
    # ONNX's output_padding must be less than the stride.
    y = g.padded(g.node("ConvTranspose", *inputs, **attributes), [-crop for crop in heads + tails], range(2, x.ndim))
    return g.in_order(op, _with_bias(g, y, x.ndim - 2, *b))


def _with_bias(g: GraphBuilder, images: Symbol, rank: int, b: Symbol | None = None) -> Symbol:
    return g.node("Add", images, g.unsqueeze(b, range(1, rank + 1))) if b else images


def conv_operands(g: GraphBuilder, op: Any, x: Symbol, w: Symbol) -> tuple[Symbol, Symbol, dict[str, Any]]:
    """The images, the filters and the attributes for ONNX's convolutions."""
    images, attributes = _windowed(g, op, x, w)
    return images, g.channels_first(op, w), attributes | {"group": op.groups(_channels(op, x))}


@exports("Conv Conv1D Conv2D Conv3D DepthwiseConv")
def _export_conv(g: GraphBuilder, op: Any, x: Symbol, w: Symbol, *b: Symbol) -> Symbol:
    images, filters, attributes = conv_operands(g, op, x, w)
    images = g.node("Relu", images) if op.fuse_relu_before_depthwise_conv else images
    if x.dtype != INT8:
        return g.in_order(op, g.node("Conv", images, filters, *b, **attributes))
    y = g.node("ConvInteger", images, filters, **attributes)
    return g.in_order(op, _with_bias(g, y, x.ndim - 2, *b))


def _import_pool(
    kind: str,
    g: NetBuilder,
    x: Symbol,
    *,
    kernel_shape: Sizes,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = (),
    p: float | None = None,
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes = (),
) -> list[Symbol]:
    # ONNX's own tests count what lies past the pads, and onnxruntime does not. Nor does PyTorch, without dilations.
    is_disputed = ceil_mode and count_include_pad and max(dilations, default=1) > 1
    require(not is_disputed, "runtimes disagree on count_include_pad together with ceil_mode and dilations")
    window = spelt(kernel=kernel_shape, stride=strides, dilation=dilations) | _padding(auto_pad, pads)
    flags = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad, "storage_order": storage_order}
    return g.ops(kind, [x], g.output_count, p=p, **window, **{name: 1 for name, flag in flags.items() if flag})


def _import_global_pool(kind: str, g: NetBuilder, x: Symbol, *, p: float | None = None) -> Symbol:
    return g.op(kind, x, global_pooling=1, p=p)


for _kind in ("MaxPool", "AveragePool", "LpPool"):
    IMPORTS[_kind] = partial(_import_pool, _kind)
    IMPORTS[f"Global{_kind}"] = partial(_import_global_pool, _kind)


def _pool_attributes(op: Any) -> dict[str, Any]:
    """Those that are not about the window."""
    if (p := getattr(op, "p", None)) is not None:
        require(p == int(p), f"ONNX takes only a whole number for p; got {p}")
        return {"p": int(p)}
    return {name: 1 for name in ("count_include_pad", "storage_order") if getattr(op, name, False)}


@exports("MaxPool MaxPool1D MaxPool2D MaxPool3D AveragePool AveragePool1D AveragePool2D AveragePool3D LpPool")
def _export_pool(g: GraphBuilder, op: Any, x: Symbol) -> list[Symbol]:
    kind = op.definition.type.rstrip("123D")
    others = _pool_attributes(op)
    if op.global_pooling:
        require(op.n_outputs == 1, "ONNX's GlobalMaxPool gives no indices")
        floats = x if x.dtype.kind == "f" else g.cast(x, FLOAT32)
        return [g.in_order(op, g.node(f"Global{kind}", g.channels_first(op, floats), p=others.get("p")))]
    images, attributes = _windowed(g, op, x)
    pads = attributes.get("pads", [])
    fits = all(pad < taps for pad, taps in zip(pads, cycle(attributes["kernel_shape"])))
    require(fits, f"runtimes need pads that are smaller than the kernel without its dilation; got {pads}")
    require(op.n_outputs == 1 or op.legacy_pad != SAME, f"with legacy_pad={SAME}, ONNX has other indices")
    ceil_mode = int(op.ceil_mode and not _same(op)) or None
    return [
        g.in_order(op, y) for y in g.nodes(kind, [images], op.n_outputs, ceil_mode=ceil_mode, **attributes, **others)
    ]


@exports("Im2Col")
def _export_im2col(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    """A strided slice of the padded images for each tap."""
    axes = _spatial_axes(op, x)
    geometries = _geometries(op, x)
    strides = [geometry.stride for geometry in geometries]
    padded = g.padded(x, _pads(op, x, geometries), axes)
    taps = []
    for starts in product(*(range(0, geometry.span, geometry.dilation) for geometry in geometries)):
        ends = [start + 1 - geometry.span or END for start, geometry in zip(starts, geometries, strict=True)]
        taps.append(g.node("Slice", padded, starts, ends, axes, strides))
    if op.order == "NHWC":
        return g.node("Concat", *taps, axis=-1)
    shape = g.node("Mul", g.node("Shape", taps[0]), [1, len(taps)] + [1] * len(axes))
    return g.node("Reshape", g.node("Concat", *(g.unsqueeze(tap, [2]) for tap in taps), axis=2), shape, allowzero=1)


@exports("Col2Im")
def _export_col2im(g: GraphBuilder, op: Any, columns: Symbol, x: Symbol) -> Symbol:
    axes = _spatial_axes(op, x)
    geometries = _geometries(op, x)
    attributes = _unpadded(geometries)
    pads = _pads(op, x, geometries)
    kernel = attributes.pop("kernel_shape")
    matrix = g.reshape(g.channels_first(op, columns), [0, 0, -1])
    if op.order == "NHWC":  # ONNX has the channels outside the taps
        blocks = g.transpose(g.reshape(matrix, [0, prod(kernel), _channels(op, x), -1]), (0, 2, 1, 3))
        matrix = g.reshape(blocks, [0, columns.shape[-1], -1])
    cuts = [max(-pad, 0) for pad in pads]
    sizes = g.node("Sub", g.node("Shape", x, start=axes.start, end=axes.stop), cuts[: len(axes)])
    y = g.node("Col2Im", matrix, sizes, kernel, pads=[max(pad, 0) for pad in pads], **attributes)
    return g.in_order(op, g.padded(y, cuts, range(2, x.ndim)))


@imports("Col2Im")
def _import_col2im(
    g: NetBuilder,
    *inputs: Symbol,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Symbol:
    return g.op("Fold", *inputs, dilations=dilations, pads=pads, strides=strides)


@exports("Fold")
def _export_fold(g: GraphBuilder, op: Any, columns: Symbol, *settings: Symbol) -> Symbol:
    window = {name: getattr(op, name) or None for name in ("dilations", "pads", "strides")}
    return g.node("Col2Im", columns, *map(g.integers, settings), **window)


@imports("MaxUnpool")
def _import_unpool(
    g: NetBuilder, *inputs: Symbol | None, kernel_shape: Sizes, pads: Sizes | None = None, strides: Sizes | None = None
) -> Symbol:
    return g.op("MaxUnpool", *filter(None, inputs), kernels=kernel_shape, strides=strides, pads=pads)


@exports("MaxUnpool")
def _export_unpool(g: GraphBuilder, op: Any, x: Symbol, indices: Symbol, shape: Symbol | None = None) -> Symbol:
    window = {"kernel_shape": op.kernels, "strides": op.strides or None, "pads": op.pads or None}
    return g.node("MaxUnpool", x, g.cast(indices, INT64), *([g.integers(shape)] if shape else []), **window)
