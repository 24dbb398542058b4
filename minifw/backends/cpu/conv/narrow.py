"""Convolutions of bytes, on kernels whose lanes hold several channels each."""

from collections.abc import Callable
from functools import reduce
from operator import or_

from minifw.backends.cpu.conv.direct import convolve_directly
from minifw.backends.problem import Problem
from minifw.codegen.dots import Dot
from minifw.compiler.rounding import ceil_div
from minifw.compiler.trace.joining import pad
from minifw.compiler.trace.primitives.integers import centred, signed, unsigned, unsigned_zero
from minifw.compiler.trace.primitives.pooling import window_sum
from minifw.compiler.trace.symbolic import Symbolic
from minifw.compiler.trace.tracer import Tracer
from minifw.tensor_types import FLOAT32, INT8, INT16, INT32

Build = Callable[..., Symbolic]
_IN_EVERY_BYTE = 0x01010101


def in_lanes(p: Problem, dot: Dot) -> Problem:
    """The problem that a kernel sees, for which a channel is a lane."""
    return p._replace(dtype=INT32, channels=ceil_div(p.channels, dot.terms))


def _whole_lanes(x: Symbolic, channels: int, dot: Dot) -> Symbolic:
    """With zeros after each run of so many channels, where those do not fill their last lane."""
    return pad(x.dense().reshape(-1, channels), ((0, 0), (0, -channels % dot.terms)))


def _images_in_quads(x: Symbolic, channels: int) -> Symbolic:
    """The planes of a photograph are joined by shifts, since copying so few channels of each pixel would be slow."""
    if x.shape[-1] >= Dot.QUADS.terms or x.shape[-1] != channels or x.strides[-1] == 1:
        return _whole_lanes(x, channels, Dot.QUADS)
    return reduce(or_, (x[..., i].astype(INT32) << 8 * i for i in range(channels)))


def _window_totals(p: Problem, x: Symbolic, zero: Symbolic) -> Symbolic:
    """Of x - zero over each window and all channels. float32 holds them exactly."""
    pixels = x.sum(-1, INT32, keepdims=True) - zero * p.channels
    if p.window.taps == 1 and p.window.input_shape == p.window.output_shape:
        return pixels
    totals: Symbolic = x.tape.lower(window_sum, pixels.astype(FLOAT32), p.window)
    return totals.astype(INT32)


def convolve_quads(
    p: Problem, x: Symbolic, w: Symbolic, x_zero: Symbolic | None = None, w_zero: Symbolic | None = None
) -> Symbolic:
    """VNNI multiplies unsigned by signed bytes as they are, so the zero points are taken off the sums.

    With a for the zero of x and b for that of w: sum((x - a)(w - b)) = sum(x w) - a sum(w) - b sum(x - a).
    """
    a = unsigned_zero(Tracer(x.tape), x, x_zero)
    x = unsigned(x)
    filters = w if w.dtype == INT8 else signed(w)
    operands = _images_in_quads(x, p.channels), _whole_lanes(filters, p.channels, Dot.QUADS)
    y = convolve_directly(in_lanes(p, Dot.QUADS), *operands, a * _IN_EVERY_BYTE, dot=Dot.QUADS)
    y = y - a * filters.dense().reshape(len(w), -1).sum(1, INT32)
    if w_zero is None and w.dtype == INT8:
        return y
    b = unsigned_zero(Tracer(w.tape), w, w_zero) - 128
    return y - b.reshape(-1) * _window_totals(p, x, a)


def convolve_pairs(
    p: Problem, build: Build, x: Symbolic, w: Symbolic, x_zero: Symbolic | None = None, w_zero: Symbolic | None = None
) -> Symbolic:
    """int16 holds a byte less its zero point. `vpmaddubsw`, which would take the bytes, saturates."""
    operands = centred(x, x_zero, INT16), centred(w, w_zero, INT16)
    return build(*(_whole_lanes(each, p.channels, Dot.PAIRS) for each in operands), dot=Dot.PAIRS)
