"""Convolution, its gradients, and the windows as columns. Arrays are channels-last.

x is (N, *window.input_shape, C), y and dy are (N, *window.output_shape, M), and w is (M, *window.kernel, C // group).
Nothing is padded: each tap is one strided slice of the input, cut to the windows in which the tap is inside.
"""

from collections.abc import Iterator
from math import prod

from minifw import tuning
from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.compiler.trace.primitives.window import Index, Window, blocks, overlaps
from minifw.tensor_types import FLOAT64, INT8, INT32, Array, ArrayModule


@Primitive
def unfold(xp: ArrayModule, x: Array, window: Window) -> Array:
    """The contents of every window, as (N, *window.output_shape, taps, C), with zeros for the padding."""
    columns = xp.zeros((len(x), *window.output_shape, window.taps, x.shape[-1]), x.dtype)
    for tap, windows, positions in overlaps(window):
        columns[(*windows, tap)] = x[positions]
    return columns


@Primitive
def fold(xp: ArrayModule, columns: Array, window: Window) -> Array:
    """The adjoint of `unfold`: every element is added to the position that it came from."""
    x = xp.zeros((len(columns), *window.input_shape, columns.shape[-1]), columns.dtype)
    _add_columns(x, columns, window)
    return x


def _add_columns(x: Array, columns: Array, window: Window) -> None:
    for tap, windows, positions in overlaps(window):
        x[positions] += columns[(*windows, tap)]


def _by_group(array: Array, rows: int, taps: int, group: int) -> Array:
    """(rows, taps, channels), however those axes are split, as one (rows, taps * channels // group) matrix a group."""
    return array.reshape(rows, taps, group, -1).transpose(2, 0, 1, 3).reshape(group, rows, -1)


def _blocks(batch: int, window: Window, channels: int) -> Iterator[tuple[Index, Window, int]]:
    """`blocks` whose columns fit the limit, each with its number of windows."""
    for box, part in blocks(batch, window, tuning.DEFINITION_COLUMN_ELEMENTS // (window.taps * channels)):
        yield box, part, prod(cut.stop - cut.start for cut in box)


def _tap_major(xp: ArrayModule, w: Array) -> Array:
    """A depthwise filter as (taps, M). Its products would be too narrow for matrices, so it is applied tap by tap."""
    return xp.ascontiguousarray(w.reshape(len(w), -1).T)


def _one_per_filter(xp: ArrayModule, x: Array, filters: int) -> Array:
    """The input of a depthwise convolution, with each channel once for every filter that reads it."""
    return x if x.shape[-1] == filters else xp.repeat(x, filters // x.shape[-1], axis=-1)


@Primitive
def convolve(xp: ArrayModule, x: Array, w: Array, window: Window, group: int) -> Array:
    """The grouped cross-correlation of x with w. int8 operands give int32."""
    if x.dtype == INT8:  # float64 holds these sums exactly, and has fast matrix products on every device
        return convolve(xp, x.astype(FLOAT64), w.astype(FLOAT64), window, group).astype(INT32)
    x = xp.ascontiguousarray(x)
    y = xp.zeros((len(x), *window.output_shape, len(w)), x.dtype)
    if group == x.shape[-1] > 1:
        x = _one_per_filter(xp, x, len(w))
        taps = _tap_major(xp, w)
        for tap, windows, positions in overlaps(window):
            y[windows] += x[positions] * taps[tap]
        return y
    filters = w.reshape(group, len(w) // group, -1).transpose(0, 2, 1)
    for box, part, rows in _blocks(len(x), window, x.shape[-1]):
        columns = _by_group(unfold(xp, x[box[0]], part), rows, window.taps, group)
        y[box] = (columns @ filters).transpose(1, 0, 2).reshape(y[box].shape)
    return y


@Primitive
def convolve_data_gradient(xp: ArrayModule, dy: Array, w: Array, window: Window, group: int) -> Array:
    """The adjoint of `convolve` in x."""
    dy = xp.ascontiguousarray(dy)
    channels = group * w.shape[-1]
    if group == channels > 1:
        shares = xp.zeros((len(dy), *window.input_shape, len(w)), dy.dtype)
        taps = _tap_major(xp, w)
        for tap, windows, positions in overlaps(window):
            shares[positions] += dy[windows] * taps[tap]
        return shares if len(w) == group else shares.reshape(*shares.shape[:-1], group, len(w) // group).sum(axis=-1)
    dx = xp.zeros((len(dy), *window.input_shape, channels), dy.dtype)
    filters = w.reshape(group, len(w) // group, -1)
    for box, part, rows in _blocks(len(dy), window, channels):
        columns = (_by_group(dy[box], rows, 1, group) @ filters).reshape(group, rows, window.taps, -1)
        columns = columns.transpose(1, 2, 0, 3).reshape(-1, *part.output_shape, window.taps, channels)
        _add_columns(dx[box[0]], columns, part)
    return dx


@Primitive
def convolve_filter_gradient(xp: ArrayModule, x: Array, dy: Array, window: Window, group: int) -> Array:
    """The adjoint of `convolve` in w."""
    x = xp.ascontiguousarray(x)
    dy = xp.ascontiguousarray(dy)
    channels = x.shape[-1]
    filters = dy.shape[-1]
    dw = xp.zeros((group, filters // group, window.taps * channels // group), x.dtype)
    if group == channels > 1:
        x = _one_per_filter(xp, x, filters)
        for tap, windows, positions in overlaps(window):
            products = x[positions] * dy[windows]
            while products.ndim > 1:  # an axis at a time, because one long running sum loses digits
                products = products.sum(axis=0)
            dw[:, :, tap] = products.reshape(group, -1)
    else:
        for box, part, rows in _blocks(len(x), window, channels):
            columns = _by_group(unfold(xp, x[box[0]], part), rows, window.taps, group)
            dw += _by_group(dy[box], rows, 1, group).transpose(0, 2, 1) @ columns
    return dw.reshape(filters, *window.kernel, channels // group)
