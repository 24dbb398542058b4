"""A convolution of stride s as one of stride 1, whose pixels are blocks of s x s. Winograd's method can take that."""

from collections.abc import Sequence
from math import prod

from minifw.backends.autotune import Option
from minifw.backends.problem import Problem
from minifw.compiler.ir.layouts import dense_strides
from minifw.compiler.rounding import ceil_div
from minifw.compiler.trace.joining import pad
from minifw.compiler.trace.primitives.window import Axis, Window
from minifw.compiler.trace.symbolic import Symbolic
from minifw.tensor_types import Shape


def coarsened(p: Problem) -> Problem | None:
    """The problem on blocks, if it still has a kernel of at least three taps."""
    if any(axis.dilation > 1 or axis.stride == 1 or axis.taps <= 2 * axis.stride or axis.pad < 0 for axis in p.window):
        return None
    window = Window(
        Axis(ceil_div(size, s), outputs, ceil_div(taps + -pad % s, s), 1, 1, ceil_div(pad, s))
        for size, outputs, taps, s, _, pad in p.window
    )
    return p._replace(window=window, channels=p.channels * prod(axis.stride for axis in p.window))


def on_blocks(p: Problem, coarse: Problem, option: Option, x: Symbolic, other: Symbolic) -> Symbolic:
    """The result of `p`, by an option for its coarsened twin. `other` is the filter, or for its gradient dy."""
    sy, sx = (axis.stride for axis in p.window)
    ky, kx = coarse.window.kernel
    shifts = [-axis.pad % axis.stride for axis in p.window]  # of the true filter, within its first blocks

    def in_blocks(a: Symbolic, before: Sequence[int], blocks: Shape) -> Symbolic:
        pads = [(b, n * s - b - size) for b, n, s, size in zip(before, blocks, (sy, sx), a.shape[1:3], strict=True)]
        shape = len(a), blocks[0], sy, blocks[1], sx, a.shape[-1]
        # `reshape` would join this to an earlier change of layout, which would then turn a few elements at a time.
        a = pad(a, [(0, 0), *pads, (0, 0)]).dense().strided(shape, dense_strides(shape))
        return a.transpose(0, 1, 3, 2, 4, 5).dense().reshape(len(a), *blocks, -1)

    x = in_blocks(x.dense(), (0, 0), coarse.window.input_shape)
    if not p.for_filter:
        return option.build(x, in_blocks(other, shifts, (ky, kx)))
    dw = option.build(x, other).reshape(-1, ky, kx, sy, sx, p.channels).transpose(0, 1, 3, 2, 4, 5).dense()
    rows, columns = (slice(shift, shift + taps) for shift, taps in zip(shifts, p.window.kernel, strict=True))
    return dw.reshape(-1, ky * sy, kx * sx, p.channels)[:, rows, columns]
