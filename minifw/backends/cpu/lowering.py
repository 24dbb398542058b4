"""From the primitives that definitions call to this back end's kernels."""

import time
from collections.abc import Sequence
from functools import lru_cache, partial
from math import gcd, prod
from typing import Any

import numpy as np

from minifw.backends.cpu.computation import Computation
from minifw.backends.cpu.convolution import Option, options, planar_options
from minifw.backends.cpu.indexed import Indexed
from minifw.backends.cpu.lanes import Groups, line_sweeps
from minifw.backends.cpu.memory import copied
from minifw.backends.cpu.sliding import Join, Sliding
from minifw.backends.cpu.unfold import Unfold
from minifw.backends.indexing import indexed
from minifw.backends.problem import Problem
from minifw.backends.rounding import ceil_div
from minifw.backends.sweeps import sweeps
from minifw.codegen import target
from minifw.ops import window_primitives
from minifw.ops.types import FLOAT16, FLOAT64, INT32, UINT8, DType
from minifw.ops.window import Axis, Window
from minifw.ops.window_arguments import WindowOperator
from minifw.planner.expressions import INPUT, Expr
from minifw.planner.graph import Node
from minifw.planner.symbolic import Symbolic, Untraceable
from minifw.planner.tracer import Tracer
from minifw.planner.values import form_of

MAX_SWEEPS = 4096


class CpuLowering:
    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        windows = [op for node in nodes if isinstance(op := node.call.op, WindowOperator)]
        self._lone_nchw = [op.order for op in windows] == ["NCHW"]
        """Between several window operators, changes of layout cancel."""

    def supports(self, dtype: DType) -> bool:
        return dtype.kind in "biuf" and (dtype != FLOAT16 or target.current().has_half)

    def primitive(self, xp: Tracer, name: str, *args: Any) -> Symbolic:
        if name in ("take", "add_at"):
            return indexed(partial(Indexed, name == "add_at"), xp.asarray(args[0]), xp.asarray(args[1]), *args[2:])
        window = next(arg for arg in args if isinstance(arg, Window))
        if prod(min(axis.stride, axis.size) for axis in window) > MAX_SWEEPS and name.endswith(("gradient", "fold")):
            raise Untraceable("its strides are too large")
        if name.startswith("convolve"):
            return _convolution(xp, self._lone_nchw, name, *args)
        x = args[0]
        if name == "unfold":
            shape = (len(x), *window.output_shape, window.taps, x.shape[-1])
            return xp.kernel(Unfold(len(x), sweeps(window, False)[0], x.shape[-1]), [x], shape, x.dtype)
        if name == "window_max_gradient":
            winners = _slide("argmax", [x], window, False, UINT8 if window.taps <= 256 else INT32)
            return _slide("route", [args[1], winners], window, True, x.dtype)
        if name == "window_sum_gradient" and all((a.outputs, a.taps, a.pad) == (1, a.size, 0) for a in window):
            return xp.broadcast_to(x, (len(x), *window.input_shape, x.shape[-1]))
        join: Join = "max" if name == "window_max" else "fold" if name == "fold" else "sum"
        return _slide(join, [x], window, name in ("fold", "window_sum_gradient"), x.dtype)


def _slide(join: Join, inputs: Sequence[Symbolic], window: Window, backward: bool, dtype: DType) -> Symbolic:
    x = inputs[0]
    if x.dtype == FLOAT16:
        raise Untraceable("sums are not kept in float16")
    kernel = Sliding(join, len(x), line_sweeps(window, backward), Groups.of(x.shape[-1], 1, 1, x.dtype), window.taps)
    return x.xp.kernel(
        kernel, inputs, (len(x), *(window.input_shape if backward else window.output_shape), x.shape[-1]), dtype
    )


def _without_unread_pixels(x: Symbolic, window: Window) -> tuple[Symbolic, Window]:
    """Where a stride and a dilation have a common factor, the taps fall on a coarser grid."""
    axes = list(window)
    for i, (size, outputs, taps, stride, dilation, pad) in enumerate(window):
        step = gcd(stride, dilation)
        if step > 1 and (kept := len(range(-pad % step, size, step))):
            x = x.dense() if x.strides[i + 1] == 1 else x  # no kernel turns a layout whose pixels are apart
            x = x[(slice(None),) * (i + 1) + (slice(-pad % step, None, step),)]
            axes[i] = Axis(kept, outputs, taps, stride // step, dilation // step, ceil_div(pad, step))
    return x, Window(axes)


def _convolution(
    xp: Tracer, lone_nchw: bool, kind: Any, a: Symbolic, b: Symbolic, window: Window, groups: int
) -> Symbolic:
    read, thinned = (a, window) if kind == "convolve_data_gradient" else _without_unread_pixels(a, window)
    node = xp.node
    assert node
    problem = Problem.of(kind, read, b, thinned, groups)._replace(is_gradient="dY" in node.call.op.input_ports)
    channels_last = _options(problem, target.current())

    def choose() -> Option:
        engines, found = node.call.engines, channels_last
        if "PLANAR" in engines or (lone_nchw and a.walk((0, a.ndim - 1, *range(1, a.ndim - 1))).is_whole):
            found = [*found, *planar_options(problem._replace(window=window))]
        forced = next((name for name in engines if any(option.algorithm == name for option in found)), None)
        if forced is None and getattr(node.call.op, "exhaustive_search", False):
            try:
                return found[_fastest(problem, target.current())]
            except ArithmeticError as disagreement:
                raise node.error(disagreement) from None
        return min((option for option in found if forced in (None, option.algorithm)), key=lambda option: option.cycles)

    option = xp.settle(choose)
    return option.build(a if option.algorithm == "PLANAR" else read, b)


@lru_cache(maxsize=1024)
def _options(problem: Problem, _: target.Target) -> list[Option]:
    if not (found := list(options(problem))):
        raise Untraceable("its padding is far larger than its images")
    return found


@lru_cache(maxsize=1024)
def _fastest(problem: Problem, _: target.Target) -> int:
    """Time each option on random operands, and hold it to the definition."""
    rng, dtype = np.random.default_rng(0), problem.dtype
    operands = [rng.uniform(-100, 100, shape).astype(dtype) for shape in problem.shapes[:2]]
    exact = [x.astype(FLOAT64) for x in operands]
    expected = getattr(window_primitives, problem.kind)(np, *exact, problem.window, problem.groups)
    times = []
    for option in options(problem):
        seconds, result = measure(option, problem, operands)
        if not (error := np.linalg.norm(result - expected)) <= 1e-4 * np.linalg.norm(expected):
            raise ArithmeticError(f"{option.algorithm} is off by {error:.3g} on {problem}")
        times.append(seconds)
    return times.index(min(times))


def measure(option: Option, problem: Problem, operands: Sequence[Any], repeats: int = 5) -> tuple[float, Any]:

    xp = Tracer(CpuLowering())
    inputs = [Expr(INPUT, None, (), x.size, x.dtype, None) for x in operands]
    inputs[1].steady = inputs[1].weighted = problem.steady
    y = option.build(*(Symbolic(xp, expr, x.shape) for expr, x in zip(inputs, operands, strict=True))).dense()
    computation = Computation(inputs, [(y.expr, form_of(y.shape, y.dtype))])
    values = [copied(x) for x in operands]
    [result], times = computation.run(values), []
    for _ in range(repeats):
        start = time.perf_counter()
        computation.run(values)
        times.append(time.perf_counter() - start)
    return min(times), result.data
