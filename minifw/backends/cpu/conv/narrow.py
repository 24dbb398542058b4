"""Convolutions of bytes and of bfloat16, on kernels whose lanes hold several channels each."""

from collections.abc import Callable

from minifw.backends.cpu.conv.direct import convolve_directly
from minifw.backends.cpu.conv.winograd.transforms import INTEGER_GAIN
from minifw.backends.cpu.matmul.lanes import across_rows, along_rows
from minifw.backends.problem import Problem
from minifw.codegen.dots import Dot
from minifw.compiler.rounding import ceil_div
from minifw.compiler.trace.primitives.integers import centred, signed, unsigned, unsigned_zero
from minifw.compiler.trace.primitives.pooling import window_sum
from minifw.compiler.trace.primitives.window import Axis
from minifw.compiler.trace.symbolic import Symbolic
from minifw.compiler.trace.tracer import Tracer
from minifw.tensor_types import FLOAT32, INT8, INT16, INT32

_IN_EVERY_BYTE = 0x01010101


def in_lanes(p: Problem, dot: Dot) -> Problem:
    """The problem that a direct kernel sees, for which a lane is one of the channels that it sums over."""
    lanes = ceil_div(p.sides[0], dot.terms)
    p = p._replace(dtype=dot.total(p.dtype))
    return p._replace(channels=lanes) if p.forward else p._replace(filters=lanes)


def _window_totals(p: Problem, x: Symbolic, zero: Symbolic) -> Symbolic:
    """Of x - zero over each window and all channels. float32 holds them exactly."""
    pixels = x.sum(-1, INT32, keepdims=True) - zero * p.channels
    if all(axis == Axis(axis.size, axis.size, 1) for axis in p.window):
        return pixels
    totals: Symbolic = x.tape.lower(window_sum, pixels.astype(FLOAT32), p.window)
    return totals.astype(INT32)


def convolve_quads(
    p: Problem, x: Symbolic, w: Symbolic, x_zero: Symbolic | None = None, w_zero: Symbolic | None = None
) -> Symbolic:
    """VNNI multiplies unsigned by signed bytes as they are, so the zero points are taken off the sums.

    With a for the zero of x and b for that of w: sum((x - a)(w - b)) = sum(x w) - a sum(w) - b sum(x - a).
    """
    a: Symbolic = unsigned_zero(Tracer(x.tape), x, x_zero)
    x = unsigned(x)
    filters: Symbolic = w if w.dtype == INT8 else signed(w)
    totals = _window_totals(p, x, a) if p.is_offset else None  # first, so that the kernel's epilogue can read them
    operands = (along_rows(each, p.channels, Dot.QUADS) for each in (x, filters))
    y = convolve_directly(in_lanes(p, Dot.QUADS), *operands, a * _IN_EVERY_BYTE, dot=Dot.QUADS)
    y = y - a * filters.dense().reshape(len(w), -1).sum(1, INT32)
    if totals is None:
        return y
    b: Symbolic = unsigned_zero(Tracer(w.tape), w, w_zero) - 128
    return y - b.reshape(-1) * totals


def convolve_pairs(
    p: Problem, x: Symbolic, w: Symbolic, x_zero: Symbolic | None = None, w_zero: Symbolic | None = None
) -> Symbolic:
    """int16 holds a byte less its zero point. `vpmaddubsw`, which would take the bytes, saturates."""
    operands = (along_rows(centred(*each, INT16), p.channels, Dot.PAIRS) for each in ((x, x_zero), (w, w_zero)))
    return convolve_directly(in_lanes(p, Dot.PAIRS), *operands, dot=Dot.PAIRS)


def convolve_pairs_by_winograd(
    build: Callable[[Symbolic, Symbolic], Symbolic],
    x: Symbolic,
    w: Symbolic,
    x_zero: Symbolic | None = None,
    w_zero: Symbolic | None = None,
) -> Symbolic:
    """F(2x2, 3x3) adds 4 pixels or 9 weights, which int16 still holds."""
    enlarged = build(centred(x, x_zero, INT16), centred(w, w_zero, INT32))
    return enlarged >> (INTEGER_GAIN.bit_length() - 1)


def convolve_bfloat16(p: Problem, x: Symbolic, w: Symbolic) -> Symbolic:
    """The forward pass or the data gradient."""
    dot = Dot.BFLOAT16
    filters = along_rows(w, p.channels, dot) if p.forward else across_rows(w.dense().reshape(p.groups, p.filters, -1))
    return convolve_directly(in_lanes(p, dot), along_rows(x, p.sides[0], dot), filters, dot=dot)
