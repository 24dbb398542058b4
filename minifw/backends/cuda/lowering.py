"""From the primitives that definitions call to this back end's kernels."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from minifw.backends.cuda import cudnn
from minifw.backends.cuda.cublas import Product, is_pointwise
from minifw.backends.cuda.direct import Direct, DirectFilterGradient
from minifw.backends.cuda.executable import Executable
from minifw.backends.cuda.gpu import Gpu
from minifw.backends.cuda.jobs import Kernel
from minifw.backends.cuda.passes import Precision
from minifw.backends.cuda.take import Take
from minifw.backends.cuda.windows import Gather, Join
from minifw.backends.indexing import indexed
from minifw.backends.problem import Problem
from minifw.ops import window_primitives
from minifw.ops.types import FLOAT16, FLOAT32, FLOAT64, INT8, INT32, DType
from minifw.ops.window import Window
from minifw.planner import expressions as ex
from minifw.planner.expressions import Expr
from minifw.planner.symbolic import Symbolic, Untraceable
from minifw.planner.tracer import Tracer

NARROW = 4  # channels in a group, up to which matrices are too thin
MAX_PHASES = 64  # of a strided data gradient, each of which is a launch of the direct kernel
SEARCHED_PLANS = 8
_JOINS: dict[str, Join] = {
    "unfold": "unfold",
    "fold": "fold",
    "window_sum": "sum",
    "window_sum_gradient": "spread",
    "window_max": "max",
}


class Option(NamedTuple):
    algorithm: str
    build: Callable[[Symbolic, Symbolic], Symbolic]


def _before(function: str, x: Symbolic) -> Symbolic | None:
    """The first argument of the elementwise function that gave `x`, if it is that function."""
    if x.expr.kind != ex.ELEMENTWISE or x.expr.detail != function or not x.expr.args[0].is_whole:
        return None
    return Symbolic(x.xp, x.expr.args[0].expr, x.shape, x.strides, x.offset)


def _stored(x: Symbolic) -> Symbolic:
    """The float16 array that `x` was widened from, or `x`. Kernels widen as they load."""
    source = _before("astype", x)
    return source if source is not None and (source.dtype, x.dtype) == (FLOAT16, FLOAT32) else x


class GpuLowering:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def supports(self, dtype: DType) -> bool:
        return dtype.kind in "biuf"

    def primitive(self, xp: Tracer, name: str, *args: Any) -> Symbolic:
        if name == "take":
            return indexed(Take, xp.asarray(args[0]), xp.asarray(args[1]), args[2])
        if name == "add_at":
            raise Untraceable("adding at indices takes CuPy's atomic additions")
        x, window = args[0], next(arg for arg in args if isinstance(arg, Window))
        if x.dtype == FLOAT16:
            raise Untraceable("sums are not kept in float16")
        if name.startswith("convolve"):
            return self._convolution(xp, name, *args)

        def gathered(join: Join, inputs: list[Symbolic], dtype: DType = x.dtype) -> Symbolic:
            kernel = Gather(join, len(x), window, x.shape[-1], x.dtype)
            return xp.kernel(kernel, list(map(_stored, inputs)), kernel.shape, dtype)

        if name == "window_max_gradient":
            return gathered("route", [args[1], gathered("argmax", [x], INT32)])
        return gathered(_JOINS[name], [x])

    def _convolution(self, xp: Tracer, kind: Any, a: Symbolic, b: Symbolic, window: Window, groups: int) -> Symbolic:
        assert xp.node
        op, engines, dtype = xp.node.call.op, xp.node.call.engines, a.dtype
        rectified = _before("at_least", a) if getattr(op, "fuse_relu_before_depthwise_conv", False) else None
        if kind == "convolve_data_gradient":
            rectified = None
        halves = xp.node.inputs[0].type.dtype == FLOAT16
        p = Problem.of(kind, a, b, window, groups)._replace(dtype=FLOAT16 if halves else dtype, steady=False)
        sums = INT32 if dtype == INT8 else FLOAT16 if halves and getattr(op, "float16_compute", False) else dtype
        precision = Precision(sums, p.dtype == FLOAT32 and "TENSORCORE" in engines)
        found = partial(options, self.gpu, p, precision, rectified is not None)
        chosen = next((option for name in engines for option in found(name)), None)
        if chosen is None:
            best = (
                xp.settle(partial(_fastest, self.gpu, p, precision)) if getattr(op, "exhaustive_search", False) else 0
            )
            if best is None:
                raise Untraceable("no algorithm agrees with the definition")
            chosen = next(islice(found(), best, None))
        return chosen.build(a if rectified is None else rectified, b).astype(INT32 if dtype == INT8 else dtype)


def options(gpu: Gpu, p: Problem, precision: Precision, rectify: bool, only: str | None = None) -> Iterator[Option]:
    """The algorithms that apply, from the one that should be the fastest. `rectify` applies Relu to x first."""
    names = [] if p.dtype == INT8 else ["CUBLAS", "CUDNN"] if is_pointwise(p) else ["CUDNN", "CUBLAS"]
    if not p.backward or prod(min(axis.stride, axis.size) for axis in p.window) <= MAX_PHASES:
        names = ["DEPTHWISE"] * (p.groups > 1 and p.channels <= NARROW) + names + ["DIRECT"]
    for name in names if only is None else {only} & {*names}:
        if name == "CUBLAS":
            yield Option(name, partial(_by_library, Product(p, precision), p, precision.sums, rectify))
        elif name == "CUDNN":
            plans = islice(cudnn.plans(gpu, p, precision), SEARCHED_PLANS)
            yield from (Option(name, partial(_by_library, plan, p, p.dtype, rectify)) for plan in plans)
        else:
            yield Option(name, partial(_direct, name, p, FLOAT32 if p.dtype == FLOAT16 else precision.sums, rectify))


def _by_library(kernel: Kernel, p: Problem, result: DType, rectify: bool, a: Symbolic, b: Symbolic) -> Symbolic:
    a, b = ((_stored(x) if p.dtype == FLOAT16 else x) for x in (a.xp.maximum(a, 0) if rectify else a, b))
    return a.xp.kernel(kernel, [a.astype(p.dtype), b.astype(p.dtype)], p.shapes[2], result)


def _direct(name: str, p: Problem, sums: DType, rectify: bool, a: Symbolic, b: Symbolic) -> Symbolic:
    xp, a, b = a.xp, _stored(a), _stored(b)
    if p.kind == "convolve_filter_gradient":
        kernel = DirectFilterGradient(p, name, sums, rectify)
        return xp.moveaxis(xp.kernel(kernel, [a, b], kernel.shape, sums).sum(0), -1, 0)
    rank = len(p.window)
    w = b.reshape(p.groups, p.filters, *p.window.kernel, p.channels)
    w = w.transpose(*range(2, rank + 2), *((1, 0, -1) if p.backward else (-1, 0, 1)))
    return xp.kernel(Direct(p, name, sums, rectify), [a, w], p.shapes[2], sums)


@lru_cache(maxsize=1024)
def _fastest(gpu: Gpu, p: Problem, precision: Precision) -> int | None:
    """The number of the fastest option among those that agree with the definition on random operands."""
    rng, cp, times = np.random.default_rng(0), gpu.xp, []
    rough = FLOAT16 in (p.dtype, precision.sums) or precision.tf32
    tolerance, scale = (0, 127) if p.dtype == INT8 else (1e-2 if rough else 1e-4, 1)
    with gpu.activate():
        operands = [cp.asarray(rng.uniform(-scale, scale, shape).astype(p.dtype)) for shape in p.shapes[:2]]
        expected = getattr(window_primitives, p.kind)(cp, *(x.astype(FLOAT64) for x in operands), p.window, p.groups)
        for option in options(gpu, p, precision, False):
            xp, inputs = Tracer(GpuLowering(gpu)), [Expr(ex.INPUT, None, (), x.size, x.dtype, None) for x in operands]
            y = option.build(*(Symbolic(xp, e, x.shape) for e, x in zip(inputs, operands, strict=True))).dense()
            executable, addresses = Executable(gpu, inputs, [y.expr]), [x.data.ptr for x in operands]
            error = gpu.array(executable.run(addresses), y.shape, y.dtype) - expected
            right = float((error * error).sum()) <= tolerance**2 * float((expected * expected).sum())
            times.append(min(sum(executable.profile(addresses)[1]) for _ in range(3)) if right else inf)
    return None if min(times) == inf else times.index(min(times))
