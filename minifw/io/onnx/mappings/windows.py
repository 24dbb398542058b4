"""Convolution, pooling and Im2Col."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any, Literal

import numpy as np

from minifw.io.onnx.graph_builder import END, GraphBuilder
from minifw.io.onnx.net_builder import NetBuilder
from minifw.io.onnx.rules import IMPORTS, Symbol, exports, imports
from minifw.ops.nn.window_arguments import CAFFE_POOLING, SAME
from minifw.refusals import Refusal, require
from minifw.tensor_types import INT8

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Sizes = Sequence[int]


def spelt(**families: Sizes) -> dict[str, Any]:
    """`stride=2` for equal values, `strides=[1, 2]` for others, and nothing for a default."""
    defaults = {"stride": 1, "dilation": 1, "pad": 0, "adj": 0}
    arguments: dict[str, Any] = {}
    for family, values in families.items():
        if len({*values}) > 1:
            arguments[f"{family}s"] = list(values)
        elif values and values[0] != defaults.get(family):
            arguments[family] = values[0]
    return arguments


def _spans(kernel: Sizes, dilations: Sizes) -> list[int]:
    return [d * (k - 1) + 1 for k, d in zip(kernel, dilations or [1] * len(kernel), strict=True)]


def _halves(totals: Sizes, auto_pad: AutoPad) -> list[int]:
    """Pads that add up to each total. An odd one goes at the end for SAME_UPPER, and otherwise at the start."""
    heads = [total // 2 if auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
    return heads + [total - head for total, head in zip(totals, heads, strict=True)]


def _window(x: Symbol, kernel: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: AutoPad) -> Any:
    arguments = spelt(kernel=kernel, stride=strides, dilation=dilations)
    if not auto_pad.startswith("SAME"):
        return arguments | spelt(pad=pads if auto_pad == "NOTSET" else ())
    axes = list(zip(x.shape[2:], strides or [1] * len(kernel), _spans(kernel, dilations), strict=True))
    if auto_pad == "SAME_UPPER" and all(stride <= span + 1 for _, stride, span in axes):
        return arguments | {"legacy_pad": SAME}  # which fits images of any size
    totals = [max((size - 1) // stride * stride + span - size, 0) for size, stride, span in axes]
    return arguments | spelt(pad=_halves(totals, auto_pad))


def _spatial_axes(op: Any, x: Symbol) -> range:
    return range(2, x.ndim) if op.order == "NCHW" else range(1, x.ndim - 1)


def _unpadded(op: Any, x: Symbol) -> dict[str, Any]:
    """ONNX's attributes for an operator's window, apart from its padding."""
    kernel, strides, dilations = (list(op.per_axis(family, x.ndim - 2)) for family in ("kernel", "stride", "dilation"))
    return {"kernel_shape": kernel, "strides": strides, "dilations": dilations if max(dilations) > 1 else None}


def _rounding_tail(op: Any, head: int, stride: int, span: int) -> int:
    """The trailing pad that gives CAFFE_POOLING's windows at every size.

    Rounding up is the same as padding by `stride - 1` more. If there are pads, a last window that would start past the
    image is left out, as it is with a pad of `span - 1`. Pooling never has such a window.
    """
    if not head and "Pool" not in op.definition.type:
        return stride - 1
    return max(head - 1, min(head + stride - 1, span - 1))


def _pads(op: Any, x: Symbol) -> list[int]:
    """Plain pads, also for legacy padding. With large strides SAME has negative ones, which crop."""
    if op.legacy_pad not in (SAME, CAFFE_POOLING):
        return list(op.per_axis("pad", x.ndim - 2))
    sizes = [x.shape[axis] for axis in _spatial_axes(op, x)]
    strides = op.per_axis("stride", len(sizes))
    spans = _spans(op.per_axis("kernel", len(sizes)), op.per_axis("dilation", len(sizes)))
    if op.legacy_pad == SAME and max(strides) == 1:
        return _halves([span - 1 for span in spans], "SAME_UPPER")
    if op.legacy_pad == CAFFE_POOLING and None in sizes:
        heads = op.per_axis("pad", len(sizes))[: len(sizes)]
        return [*heads, *map(partial(_rounding_tail, op), heads, strides, spans)]
    require(None not in sizes, f"with strides {strides}, legacy_pad={SAME} needs images of a fixed size")
    window = op.window(sizes)
    tails = [(a.outputs - 1) * a.stride + span - a.size - a.pad for a, span in zip(window, spans, strict=True)]
    return [axis.pad for axis in window] + [max(tail, 0) for tail in tails]


def _fits_auto_pad(op: Any, rank: int) -> bool:
    """Whether ONNX's SAME_UPPER is this operator's padding. Runtimes refuse it with dilations, and it never crops."""
    widest_gap = max(s - k for s, k in zip(op.per_axis("stride", rank), op.per_axis("kernel", rank), strict=True))
    allowed_gap = 0 if op.definition.type.startswith("MaxPool") else 1  # a gap of 1 leaves only a last pixel out
    return bool(op.legacy_pad == SAME and max(op.per_axis("dilation", rank)) == 1 and widest_gap <= allowed_gap)


def _windowed(g: GraphBuilder, op: Any, x: Symbol) -> tuple[Symbol, dict[str, Any]]:
    """The images and the attributes for ONNX's Conv and pools."""
    images, attributes = g.channels_first(op, x), _unpadded(op, x)
    if any(x.shape[axis] is None for axis in _spatial_axes(op, x)) and _fits_auto_pad(op, x.ndim - 2):
        return images, attributes | {"auto_pad": "SAME_UPPER"}
    pads = _pads(op, x)
    return g.cropped(images, pads, range(2, x.ndim)), attributes | {"pads": [max(pad, 0) for pad in pads]}


def _channels(op: Any, x: Symbol) -> int:
    channels: int | None = x.shape[1 if op.order == "NCHW" else -1]
    if channels is None:
        raise Refusal(f"the number of channels must be fixed; got {x.shape} in the order {op.order}")
    return channels


@imports("Conv")
def _import_conv(
    g: NetBuilder,
    x: Symbol,
    w: Symbol,
    b: Symbol | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Symbol:
    window = _window(x, kernel_shape or w.shape[2:], strides, dilations, pads, auto_pad)
    return g.op("Conv", x, w, *filter(None, [b]), group=group if group != 1 else None, **window)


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
    kernel, sizes = kernel_shape or w.shape[2:], np.array(x.shape[2:])
    if output_shape or auto_pad.startswith("SAME"):
        stride, adj = np.array(strides or 1), np.array(output_padding or 0)
        wanted = np.array(output_shape[-len(sizes) :]) if output_shape else sizes * stride
        excess = (sizes - 1) * stride + _spans(kernel, dilations) + adj - wanted
        pads, output_padding = _halves(excess.clip(0).tolist(), auto_pad), (adj - excess.clip(None, 0)).tolist()
    window = spelt(kernel=kernel, stride=strides, dilation=dilations, pad=pads, adj=output_padding)
    return g.op("ConvTranspose", x, w, *filter(None, [b]), group=group if group != 1 else None, **window)


@exports("ConvTranspose")
def _export_transposed(g: GraphBuilder, op: Any, x: Symbol, w: Symbol, *b: Symbol) -> Symbol:
    rank = x.ndim - 2
    inputs = g.channels_first(op, x), g.channels_first(op, w)
    attributes = _unpadded(op, x) | {"group": op.group}
    pads, adjs = op.per_axis("pad", rank), op.per_axis("adj", rank)
    if all(adj < stride for adj, stride in zip(adjs, attributes["strides"], strict=True)):
        return g.in_order(op, g.node("ConvTranspose", *inputs, *b, pads=pads, output_padding=adjs, **attributes))
    # ONNX's output_padding must be less than the stride.
    heads = [-head for head in pads[:rank]]
    tails = [adj - tail for adj, tail in zip(adjs, pads[rank:], strict=True)]
    y = g.padded(g.node("ConvTranspose", *inputs, **attributes), heads + tails, range(2, x.ndim))
    return g.in_order(op, _with_bias(g, y, rank, *b))


def _with_bias(g: GraphBuilder, images: Symbol, rank: int, b: Symbol | None = None) -> Symbol:
    return g.node("Add", images, g.unsqueeze(b, range(1, rank + 1))) if b else images


@exports("Conv Conv1D Conv2D Conv3D DepthwiseConv")
def _export_conv(g: GraphBuilder, op: Any, x: Symbol, w: Symbol, *b: Symbol) -> Symbol:
    images, attributes = _windowed(g, op, x)
    attributes["group"] = op.groups(_channels(op, x))
    filters = g.channels_first(op, w)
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
    pads: Sizes = (),
    storage_order: int = 0,  # of MaxPool's indices, which are refused
    strides: Sizes = (),
) -> Symbol:
    rank, counted = len(kernel_shape), bool(count_include_pad)
    if not ceil_mode or auto_pad != "NOTSET":
        window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
        return g.op(kind, x, count_include_pad=counted or None, **window)
    pads, strides = pads or [0] * 2 * rank, strides or [1] * rank
    window, counted = spelt(kernel=kernel_shape, stride=strides, dilation=dilations), counted and any(pads)
    heads, tails, kernel, stride, sizes = map(np.array, (pads[:rank], pads[rank:], kernel_shape, strides, x.shape[2:]))
    if (heads == tails).all() and (stride <= kernel).all() and not counted:
        return g.op(kind, x, legacy_pad=CAFFE_POOLING, **window, **spelt(pad=pads))
    # The last window may reach past the pads, and must start before the trailing one.
    last = np.minimum(-((kernel - sizes - heads - tails) // stride), (sizes + heads - 1) // stride) * stride
    if counted:  # the pads count in a mean, but what lies past them does not
        x, sizes, heads = g.op("PadImage", x, pads=pads), sizes + heads + tails, heads * 0
    return g.op(kind, x, **window, **spelt(pad=[*heads.tolist(), *(last + kernel - sizes - heads).clip(0).tolist()]))


for _kind in ("MaxPool", "AveragePool"):
    IMPORTS[_kind] = partial(_import_pool, _kind)
    IMPORTS[f"Global{_kind}"] = partial(lambda kind, g, x: g.op(kind, x, global_pooling=1), _kind)


@exports("MaxPool MaxPool1D MaxPool2D MaxPool3D AveragePool AveragePool1D AveragePool2D AveragePool3D")
def _export_pool(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    kind = op.definition.type.rstrip("123D")
    if op.global_pooling:
        return g.in_order(op, g.node(f"Global{kind}", g.channels_first(op, x)))
    images, attributes = _windowed(g, op, x)
    counted = int(getattr(op, "count_include_pad", False)) or None
    return g.in_order(op, g.node(kind, images, count_include_pad=counted, **attributes))


@exports("Im2Col")
def _export_im2col(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    """A strided slice of the padded images for each tap."""
    axes = _spatial_axes(op, x)
    kernel, strides, dilations = (op.per_axis(family, len(axes)) for family in ("kernel", "stride", "dilation"))
    spans = _spans(kernel, dilations)
    padded = g.padded(x, _pads(op, x), axes)
    taps = []
    for starts in product(*(range(0, span, d) for span, d in zip(spans, dilations, strict=True))):
        ends = [start + 1 - span or END for start, span in zip(starts, spans, strict=True)]
        taps.append(g.node("Slice", padded, starts, ends, axes, strides))
    if op.order == "NHWC":
        return g.node("Concat", *taps, axis=-1)
    shape = g.node("Mul", g.node("Shape", taps[0]), [1, len(taps)] + [1] * len(axes))
    return g.node("Reshape", g.node("Concat", *(g.unsqueeze(tap, [2]) for tap in taps), axis=2), shape, allowzero=1)


@exports("Col2Im")
def _export_col2im(g: GraphBuilder, op: Any, columns: Symbol, x: Symbol) -> Symbol:
    axes, attributes, pads = _spatial_axes(op, x), _unpadded(op, x), _pads(op, x)
    kernel = attributes.pop("kernel_shape")
    matrix = g.reshape(g.channels_first(op, columns), [0, 0, -1])
    if op.order == "NHWC":  # ONNX has the channels outside the taps
        blocks = g.transpose(g.reshape(matrix, [0, prod(kernel), _channels(op, x), -1]), (0, 2, 1, 3))
        matrix = g.reshape(blocks, [0, columns.shape[-1], -1])
    cuts = [max(-pad, 0) for pad in pads]
    sizes = g.node("Sub", g.node("Shape", x, start=axes.start, end=axes.stop), cuts[: len(axes)])
    y = g.node("Col2Im", matrix, sizes, kernel, pads=[max(pad, 0) for pad in pads], **attributes)
    return g.in_order(op, g.padded(y, cuts, range(2, x.ndim)))
