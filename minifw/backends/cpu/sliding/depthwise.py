"""Depthwise and narrow-group convolution on the sliding kernels, with the filter in the order of their lanes."""

from minifw.backends.cpu.sliding.filter_gradient import SlidingFilterGradient
from minifw.backends.cpu.sliding.lines import Groups, line_sweeps
from minifw.backends.cpu.sliding.slide import Sliding
from minifw.backends.problem import Problem
from minifw.compiler.trace.symbolic import Symbolic, call_kernel
from minifw.tensor_types import INT8, INT32


def convolve_depthwise(p: Problem, x: Symbolic, w: Symbolic) -> Symbolic:
    """The forward pass or the data gradient."""
    dtype = INT32 if p.dtype == INT8 else p.dtype
    taps = p.window.taps
    groups = Groups.of(p.groups, *p.sides, dtype)
    kernel = Sliding("convolve", p.batch, line_sweeps(p.window, p.backward), groups, taps)
    w = w.reshape(p.groups, p.filters, taps, p.channels).transpose((2, 1, 0, 3) if p.backward else (2, 3, 0, 1))
    return call_kernel(kernel, [x.astype(dtype), w.astype(dtype)], p.shapes[2], dtype)


def depthwise_filter_gradient(p: Problem, x: Symbolic, dy: Symbolic) -> Symbolic:
    [sweep] = line_sweeps(p.window, backward=False)
    kernel = SlidingFilterGradient(p.batch, sweep, Groups.of(p.groups, *p.sides, p.dtype))
    parts = call_kernel(kernel, [x, dy], (kernel.cut.parts, p.window.taps, p.filters, p.groups, p.channels), p.dtype)
    return parts.sum(0).transpose(2, 1, 0, 3).reshape(p.shapes[2])
