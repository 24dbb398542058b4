"""From each primitive to the CPU's kernels."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import gcd
from operator import attrgetter
from typing import Any

from minifw import tuning
from minifw.backends.autotune import Option, fastest
from minifw.backends.cpu.conv.algorithms import options, planar_options
from minifw.backends.cpu.conv.unfold import Unfold
from minifw.backends.cpu.loops.accumulating import Accumulate
from minifw.backends.cpu.loops.indexed import JoinAt, Take
from minifw.backends.cpu.loops.ranking import TopPositions
from minifw.backends.cpu.loops.regions import LargestInBins, PoolRegions, SpreadRegions
from minifw.backends.cpu.matmul.batched import multiply_batched
from minifw.backends.cpu.matmul.lanes import may_round
from minifw.backends.cpu.matmul.product import multiply_bfloat16, multiply_rows
from minifw.backends.cpu.matmul.transposed import multiply_transposed
from minifw.backends.cpu.ragged.bags import bag_kernel
from minifw.backends.cpu.ragged.steps import step_kernel
from minifw.backends.cpu.recurrence import lower_recurrence
from minifw.backends.cpu.sliding.lines import Groups, line_sweeps
from minifw.backends.cpu.sliding.slide import Join, Sliding
from minifw.backends.indexing import indexed
from minifw.backends.interface import Backend, RaggedKernel
from minifw.backends.problem import MatrixProblem, Problem, require_wide
from minifw.backends.sweeps import backward_sweep_count, sweeps
from minifw.codegen import target
from minifw.codegen.dots import Dot
from minifw.codegen.target import Target
from minifw.compiler.rounding import ceil_div
from minifw.compiler.trace.primitives.accumulating import accumulate
from minifw.compiler.trace.primitives.convolution import (
    convolve,
    convolve_data_gradient,
    convolve_filter_gradient,
    fold,
    unfold,
)
from minifw.compiler.trace.primitives.indexing import add_at, blend, put, take
from minifw.compiler.trace.primitives.integers import convolve_bytes
from minifw.compiler.trace.primitives.matmul import batched_matmul, matmul
from minifw.compiler.trace.primitives.pooling import (
    window_argmax,
    window_max,
    window_max_gradient,
    window_sum,
    window_sum_gradient,
)
from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.compiler.trace.primitives.ragged import RaggedPrimitive, StepRows
from minifw.compiler.trace.primitives.ranking import top_positions
from minifw.compiler.trace.primitives.recurrence import recur
from minifw.compiler.trace.primitives.regions import largest_in_bins, pool_regions, pool_regions_gradient
from minifw.compiler.trace.primitives.window import Axis, Window
from minifw.compiler.trace.symbolic import Symbolic, call_kernel
from minifw.compiler.trace.tape import Lowering, Untraceable
from minifw.tensor_types import FLOAT16, INT8, INT32, UINT8, DType, TensorType, along


def _supports(dtype: DType) -> bool:
    return dtype.kind in "biuf" and (dtype.char != FLOAT16.char or target.current().has_half)


def _require_few_sweeps(window: Window) -> None:
    """A backward pass takes a launch for each phase of the strides."""
    if backward_sweep_count(window) > tuning.MAX_SWEEPS:
        raise Untraceable(f"a backward pass whose strides multiply to more than {tuning.MAX_SWEEPS}")


def _slide(join: Join, inputs: Sequence[Symbolic], window: Window, dtype: DType, backward: bool = False) -> Symbolic:
    x = inputs[0]
    require_wide(x)
    if backward:
        _require_few_sweeps(window)
    channels = x.shape[-1]
    kernel = Sliding(join, len(x), line_sweeps(window, backward), Groups.of(channels, 1, 1, x.dtype), window.taps)
    image = window.input_shape if backward else window.output_shape
    return call_kernel(kernel, inputs, (len(x), *image, channels), dtype)


def _unfold(x: Symbolic, window: Window) -> Symbolic:
    [sweep] = sweeps(window, backward=False)
    shape = (len(x), *window.output_shape, window.taps, x.shape[-1])
    return call_kernel(Unfold(len(x), sweep, x.shape[-1]), [x], shape, x.dtype)


def _window_sum_gradient(dy: Symbolic, window: Window) -> Symbolic:
    if window.is_whole:
        return dy.broadcast_to((len(dy), *window.input_shape, dy.shape[-1]))
    return _slide("sum", [dy], window, dy.dtype, backward=True)


def _window_max_gradient(x: Symbolic, dy: Symbolic, window: Window) -> Symbolic:
    winners = _slide("argmax", [x], window, UINT8 if window.taps <= 256 else INT32)
    return _slide("route", [dy, winners], window, x.dtype, backward=True)


def _without_unread_pixels(x: Symbolic, window: Window) -> tuple[Symbolic, Window]:
    """Where a stride and a dilation have a common factor, the taps fall on a coarser grid."""
    axes = list(window)
    for i, (size, outputs, taps, stride, dilation, pad) in enumerate(window):
        step = gcd(stride, dilation)
        if step > 1 and (kept := len(range(-pad % step, size, step))):
            x = x.dense() if x.strides[i + 1] == 1 else x  # no kernel turns a layout whose pixels are apart
            x = x[along(i + 1, slice(-pad % step, None, step))]
            axes[i] = Axis(kept, outputs, taps, stride // step, dilation // step, ceil_div(pad, step))
    return x, Window(axes)


def _offers_planar(x: Symbolic) -> bool:
    """Only if it is asked for, or if the other algorithms would need two changes of layout that nothing shares."""
    hints = x.tape.hints
    lies_channels_first = x.walk((0, x.ndim - 1, *range(1, x.ndim - 1))).is_whole
    stands_alone = hints.is_alone and hints.image_layout == "channels-first"
    return "PLANAR" in hints.algorithms or (stands_alone and lies_channels_first)


def _convolution(
    backend: Backend, primitive: Primitive[...], a: Symbolic, b: Symbolic, window: Window, groups: int, *zeros: Any
) -> Symbolic:
    if primitive is convolve_data_gradient:
        _require_few_sweeps(window)
        read = a
        thinned = window
    else:
        read, thinned = _without_unread_pixels(a, window)
    problem = Problem.of(primitive, read, b, thinned, groups)._replace(may_round=may_round(a))
    if zeros:
        problem = problem._replace(dtype=INT8, is_offset=b.dtype == UINT8 or zeros[1] is not None)
    channels_last = _options(problem, target.current())
    hints = a.tape.hints

    def choose() -> Option:
        planar = planar_options(problem._replace(window=window)) if _offers_planar(a) else ()
        found = [*channels_last, *planar]
        forced = next((name for name in hints.algorithms if any(option.algorithm == name for option in found)), None)
        if forced is None and hints.searches:
            return channels_last[_fastest(backend, problem, target.current())]
        return min((option for option in found if forced in (None, option.algorithm)), key=attrgetter("cycles"))

    option = a.tape.settle(choose)
    return option.build(a if option.algorithm == "PLANAR" else read, b, *zeros)


@lru_cache(maxsize=tuning.REMEMBERED_LAYERS)
def _options(problem: Problem, _: Target) -> list[Option]:
    if not (found := list(options(problem))):
        raise Untraceable("padding that is far larger than the images")
    return found


@lru_cache(maxsize=tuning.REMEMBERED_LAYERS)
def _fastest(backend: Backend, problem: Problem, processor: Target) -> int:
    return fastest(backend, problem, _options(problem, processor))


def _repays_rounding(p: MatrixProblem) -> bool:
    """A weight is rounded once, however few rows meet it."""
    sides = [p.depth, p.columns] if p.steady else [p.rows, p.depth, p.columns]
    return min(sides) >= tuning.LEAST_ROUNDED_USES


def _matmul(a: Symbolic, b: Symbolic) -> Symbolic:
    require_wide(a)
    p = MatrixProblem.of(a, b)
    is_gradient = p.a_transposed and not p.steady
    if may_round(a) and a.tape.settle(partial(_repays_rounding, p)):
        return multiply_transposed(a.T, b, dot=Dot.BFLOAT16) if is_gradient else multiply_bfloat16(p, a, b)
    if is_gradient:
        return multiply_transposed(a.T, b)
    return multiply_rows(p, a, b.T if p.b_transposed else b)


def ragged_kernel(
    primitive: RaggedPrimitive, inputs: Sequence[TensorType], outputs: Sequence[TensorType]
) -> RaggedKernel | str:
    if lacking := [x.dtype for x in inputs if not _supports(x.dtype)]:
        return f"blobs of {lacking[0]}"
    if isinstance(primitive, StepRows):
        return step_kernel(primitive, inputs, outputs)
    return bag_kernel(primitive, inputs, outputs)


def lowering(backend: Backend) -> Lowering:
    rules: dict[Primitive[...], Callable[..., Any]] = {
        matmul: _matmul,
        batched_matmul: multiply_batched,
        recur: lower_recurrence,
        convolve: partial(_convolution, backend, convolve),
        convolve_bytes: partial(_convolution, backend, convolve),
        convolve_data_gradient: partial(_convolution, backend, convolve_data_gradient),
        convolve_filter_gradient: partial(_convolution, backend, convolve_filter_gradient),
        unfold: _unfold,
        fold: lambda columns, window: _slide("fold", [columns], window, columns.dtype, backward=True),
        window_sum: lambda x, window: _slide("sum", [x], window, x.dtype),
        window_sum_gradient: _window_sum_gradient,
        window_max: lambda x, window: _slide("max", [x], window, x.dtype),
        window_argmax: lambda x, window: _slide("argmax", [x], window, INT32),
        window_max_gradient: _window_max_gradient,
        take: partial(indexed, Take),
        blend: Take.lower_blend,
        add_at: partial(indexed, JoinAt),
        put: JoinAt.lower_put,
        top_positions: TopPositions.lower,
        pool_regions: PoolRegions.lower,
        pool_regions_gradient: SpreadRegions.lower,
        largest_in_bins: LargestInBins.lower,
        accumulate: Accumulate.lower,
    }
    return Lowering(_supports, rules)
