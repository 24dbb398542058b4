"""Convolution, pooling and Im2Col."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any, Literal

import numpy as np

from minifw.io.onnx.builders import GraphBuilder, NetBuilder
from minifw.io.onnx.rules import IMPORTS, Symbol, exports, imports
from minifw.ops.errors import require
from minifw.ops.types import INT8
from minifw.ops.window_arguments import CAFFE_POOLING, SAME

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


def _attributes(op: Any, x: Symbol) -> dict[str, Any]:
    """ONNX's attributes for an operator's window. Legacy padding becomes plain pads where the sizes are fixed."""
    sizes = x.shape[2:] if op.order == "NCHW" else x.shape[1:-1]
    kernel, strides, dilations, heads, tails = map(list, zip(*op.axis_arguments(len(sizes)), strict=True))
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations if max(dilations) > 1 else None}
    if op.legacy_pad not in (SAME, CAFFE_POOLING) or "Transpose" in op.definition.type:
        return attributes | {"pads": heads + tails}
    if None not in sizes:
        window, spans = op.window(sizes), _spans(kernel, dilations)
        tails = [(a.outputs - 1) * a.stride + span - a.size - a.pad for a, span in zip(window, spans, strict=True)]
        require(min(axis.pad for axis in window) >= 0, "with so large a stride, legacy_pad=2 crops the image")
        return attributes | {"pads": [axis.pad for axis in window] + [max(tail, 0) for tail in tails]}
    plain = all(stride <= span + 1 for stride, span in zip(strides, _spans(kernel, dilations), strict=True))
    if op.legacy_pad == SAME and plain:
        return attributes | {"auto_pad": "SAME_UPPER"}
    rounds_up = op.legacy_pad == CAFFE_POOLING and "Pool" in op.definition.type
    require(rounds_up and not getattr(op, "count_include_pad", False), "its legacy_pad needs images of a fixed size")
    return attributes | {"pads": heads * 2, "ceil_mode": 1}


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


@exports("Conv Conv1D Conv2D Conv3D DepthwiseConv ConvTranspose")
def _export_conv(g: GraphBuilder, op: Any, x: Symbol, w: Symbol, *b: Symbol) -> Symbol:
    require(channels := x.shape[1 if op.order == "NCHW" else -1], "the number of channels must be fixed")
    attributes, kind = _attributes(op, x) | {"group": op.groups(channels)}, "Conv"
    if op.definition.type == "ConvTranspose":
        kind, attributes["output_padding"] = "ConvTranspose", op.per_axis("adj", x.ndim - 2)
    images, filters = g.channels_first(op, x), g.channels_first(op, w)
    images = g.node("Relu", images) if op.fuse_relu_before_depthwise_conv else images
    if x.dtype != INT8:
        return g.in_order(op, g.node(kind, images, filters, *b, **attributes))
    y = g.node("ConvInteger", images, filters, **attributes)
    return g.in_order(op, g.node("Add", y, g.unsqueeze(b[0], range(1, x.ndim - 1))) if b else y)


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
    kind, images = op.definition.type.rstrip("123D"), g.channels_first(op, x)
    if op.global_pooling:
        return g.in_order(op, g.node(f"Global{kind}", images))
    counted = int(getattr(op, "count_include_pad", False)) or None
    return g.in_order(op, g.node(kind, images, count_include_pad=counted, **_attributes(op, x)))


@exports("Im2Col")
def _export_im2col(g: GraphBuilder, op: Any, x: Symbol) -> Symbol:
    """A strided slice of the padded images for each tap."""
    window, rank, first = _attributes(op, x), x.ndim - 2, 2 if op.order == "NCHW" else 1
    require("pads" in window, "its legacy_pad needs images of a fixed size")
    axes, dilations = list(range(first, first + rank)), window["dilations"] or [1] * rank
    padded, taps = g.node("Pad", x, window["pads"], None, axes), []
    for starts in product(*(range(0, k * d, d) for k, d in zip(window["kernel_shape"], dilations, strict=True))):
        ends = [
            s + 1 - span or 2**62 for s, span in zip(starts, _spans(window["kernel_shape"], dilations), strict=True)
        ]
        taps.append(g.node("Slice", padded, starts, ends, axes, window["strides"]))
    if op.order == "NHWC":
        return g.node("Concat", *taps, axis=-1)
    shape = g.node("Mul", g.node("Shape", taps[0]), [1, len(taps)] + [1] * rank)
    return g.node("Reshape", g.node("Concat", *(g.unsqueeze(tap, [2]) for tap in taps), axis=2), shape, allowzero=1)


@exports("Col2Im")
def _export_col2im(g: GraphBuilder, op: Any, columns: Symbol, x: Symbol) -> Symbol:
    window, first = _attributes(op, x), 2 if op.order == "NCHW" else 1
    require("pads" in window, "its legacy_pad needs images of a fixed size")
    kernel, matrix = window.pop("kernel_shape"), g.reshape(g.channels_first(op, columns), [0, 0, -1])
    if op.order == "NHWC":  # ONNX has the channels outside the taps
        blocks = g.transpose(g.reshape(matrix, [0, prod(kernel), x.shape[-1], -1]), (0, 2, 1, 3))
        matrix = g.reshape(blocks, [0, columns.shape[-1], -1])
    sizes = g.node("Shape", x, start=first, end=first + x.ndim - 2)
    return g.in_order(op, g.node("Col2Im", matrix, sizes, kernel, **window))
