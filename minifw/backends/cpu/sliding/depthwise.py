"""Depthwise and narrow-group convolution on the sliding kernels, with the filter in the order of their lanes."""

from minifw.backends.cpu.sliding.filter_gradient import SlidingFilterGradient
from minifw.backends.cpu.sliding.lines import Groups, line_sweeps
from minifw.backends.cpu.sliding.slide import Sliding
from minifw.backends.problem import Problem
from minifw.compiler.trace.primitives.integers import centred, unsigned, unsigned_zero
from minifw.compiler.trace.symbolic import Symbolic, call_kernel
from minifw.compiler.trace.tracer import Tracer
from minifw.tensor_types import INT32, DType


def _by_lanes(p: Problem, w: Symbolic) -> Symbolic:
    w = w.reshape(p.groups, p.filters, p.window.taps, p.channels)
    return w.transpose((2, 1, 0, 3) if p.backward else (2, 3, 0, 1))


def _kernel(p: Problem, dtype: DType) -> Sliding:
    groups = Groups.of(p.groups, *p.sides, dtype)
    return Sliding("convolve", p.batch, line_sweeps(p.window, p.backward), groups, p.window.taps)


def convolve_depthwise(p: Problem, x: Symbolic, w: Symbolic) -> Symbolic:
    """The forward pass or the data gradient."""
    return call_kernel(_kernel(p, p.dtype), [x, _by_lanes(p, w)], p.shapes[2], p.dtype)


def convolve_bytes_depthwise(
    p: Problem, x: Symbolic, w: Symbolic, x_zero: Symbolic | None = None, w_zero: Symbolic | None = None
) -> Symbolic:
    """Each weight is the first of a pair of int16 whose second is 0. Such pairs multiply sooner than int32."""
    pairs = centred(w, w_zero, INT32) & 0xFFFF
    inputs = [unsigned(x), unsigned_zero(Tracer(x.tape), x, x_zero), _by_lanes(p, pairs)]
    return call_kernel(_kernel(p, INT32), inputs, p.shapes[2], INT32)


def depthwise_filter_gradient(p: Problem, x: Symbolic, dy: Symbolic) -> Symbolic:
    [sweep] = line_sweeps(p.window, backward=False)
    kernel = SlidingFilterGradient(p.batch, sweep, Groups.of(p.groups, *p.sides, p.dtype))
    parts = call_kernel(kernel, [x, dy], (kernel.cut.parts, p.window.taps, p.filters, p.groups, p.channels), p.dtype)
    return parts.sum(0).transpose(2, 1, 0, 3).reshape(p.shapes[2])
