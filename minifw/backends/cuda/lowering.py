"""From each primitive to a GPU's kernels. `add_at` has none, and runs on CuPy's atomic additions."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice
from math import prod

from minifw import tuning
from minifw.backends.autotune import Option, fastest
from minifw.backends.cuda import cudnn
from minifw.backends.cuda.accumulating import Accumulate
from minifw.backends.cuda.cublas import MatrixProduct
from minifw.backends.cuda.direct import Direct, DirectFilterGradient
from minifw.backends.cuda.gpu import Gpu
from minifw.backends.cuda.im2col import ByColumns, is_pointwise
from minifw.backends.cuda.precision import Precision
from minifw.backends.cuda.take import Take
from minifw.backends.cuda.windows import Gather, Join
from minifw.backends.indexing import indexed
from minifw.backends.interface import Backend
from minifw.backends.problem import MatrixProblem, Problem, require_wide
from minifw.backends.sweeps import backward_sweep_count
from minifw.compiler.ir.expressions import Elementwise, Expr, is_copy
from minifw.compiler.ir.kernel import Kernel
from minifw.compiler.ir.operations import Operation
from minifw.compiler.trace.primitives.accumulating import accumulate
from minifw.compiler.trace.primitives.convolution import (
    convolve,
    convolve_data_gradient,
    convolve_filter_gradient,
    fold,
    unfold,
)
from minifw.compiler.trace.primitives.indexing import blend, take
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
from minifw.compiler.trace.primitives.window import Window
from minifw.compiler.trace.symbolic import Symbolic, call_kernel, elementwise
from minifw.compiler.trace.tape import Lowering
from minifw.compiler.trace.tracer import Tracer
from minifw.tensor_types import FLOAT16, FLOAT32, INT8, INT32, DType


def _before(operation: Operation, x: Symbolic) -> Symbolic | None:
    """The first argument of the elementwise operation that gave `x`, if it is that operation."""
    expr = x.expr
    if not isinstance(expr, Elementwise) or expr.operation != operation or not expr.args[0].is_whole:
        return None
    return Symbolic(x.tape, expr.args[0].expr, x.shape, x.strides, x.offset)


def _stored(x: Symbolic) -> Symbolic:
    """The float16 array that `x` was widened from, or `x`. Kernels widen as they load."""
    source = _before("astype", x)
    return source if source is not None and (source.dtype, x.dtype) == (FLOAT16, FLOAT32) else x


def _was_half(expr: Expr) -> bool:
    """Whether its elements were only widened from float16 and moved, so that narrowing them loses nothing."""
    is_moved = is_copy(expr) or (isinstance(expr, Elementwise) and expr.operation == "astype")
    return expr.dtype == FLOAT16 or (is_moved and _was_half(expr.args[0].expr))


def _for_library(x: Symbolic, precision: Precision) -> Symbolic:
    return (_stored(x) if precision.operands == FLOAT16 else x).astype(precision.operands)


def _gather(join: Join, x: Symbolic, window: Window, *others: Symbolic) -> Symbolic:
    require_wide(x)
    kernel = Gather(join, len(x), window, x.shape[-1], x.dtype)
    return call_kernel(kernel, [_stored(x), *others], kernel.shape, INT32 if join == "argmax" else x.dtype)


def _window_max_gradient(x: Symbolic, dy: Symbolic, window: Window) -> Symbolic:
    return _gather("route", dy, window, _gather("argmax", x, window))


def _matmul(gpu: Gpu, a: Symbolic, b: Symbolic) -> Symbolic:
    require_wide(a)
    p = MatrixProblem.of(a, b)
    hints = a.tape.hints
    from_halves = hints.from_halves and _was_half(a.expr) and _was_half(b.expr)  # which attention's weights are not
    precision = Precision.of(a.dtype, hints._replace(from_halves=from_halves))
    batch = a.shape[:-2]
    swapped = (*range(len(batch)), -1, -2)
    as_they_lie = a.transpose(swapped) if p.a_transposed else a, b.transpose(swapped) if p.b_transposed else b
    factors = [_for_library(x, precision) for x in as_they_lie]
    product = MatrixProduct(gpu, p, precision, prod(batch))
    return call_kernel(product, factors, (*batch, p.rows, p.columns), precision.sums).astype(a.dtype)


def _by_library(
    kernel: Kernel, p: Problem, precision: Precision, result: DType, rectify: bool, a: Symbolic, b: Symbolic
) -> Symbolic:
    a = elementwise(a.tape, "maximum", a, 0) if rectify else a
    return call_kernel(kernel, [_for_library(x, precision) for x in (a, b)], p.shapes[2], result)


def _direct(algorithm: str, p: Problem, sums: DType, rectify: bool, a: Symbolic, b: Symbolic) -> Symbolic:
    rank = len(p.window)
    if p.for_filter:
        kernel = DirectFilterGradient(p, algorithm, sums, rectify)
        dw = call_kernel(kernel, [_stored(a), _stored(b)], kernel.shape, sums).sum(0)
        return dw.transpose(-1, *range(rank + 1))
    w = _stored(b).reshape(p.groups, p.filters, *p.window.kernel, p.channels)
    w = w.transpose(*range(2, rank + 2), *((1, 0, -1) if p.backward else (-1, 0, 1)))
    return call_kernel(Direct(p, algorithm, sums, rectify), [_stored(a), w], p.shapes[2], sums)


def _algorithms(p: Problem) -> list[str]:
    """Those that apply, from the one that should be the fastest."""
    libraries = [] if p.dtype == INT8 else ["CUBLAS", "CUDNN"] if is_pointwise(p) else ["CUDNN", "CUBLAS"]
    if p.backward and backward_sweep_count(p.window) > tuning.GPU_MAX_SWEEPS:
        return libraries
    is_narrow = p.groups > 1 and p.channels <= tuning.GPU_NARROW_CHANNELS
    return [*(["DEPTHWISE"] if is_narrow else []), *libraries, "DIRECT"]


def options(gpu: Gpu, p: Problem, precision: Precision, rectify: bool, algorithms: Iterable[str]) -> Iterator[Option]:
    """cuDNN's are built only as they are asked for. `rectify` applies Relu to x first."""
    for name in algorithms:
        if name == "CUBLAS":
            yield Option(
                name, partial(_by_library, ByColumns(gpu, p, precision), p, precision, precision.sums, rectify)
            )
        elif name == "CUDNN":
            for plan in islice(cudnn.plans(gpu, p, precision), tuning.SEARCHED_CUDNN_PLANS):
                yield Option(name, partial(_by_library, plan, p, precision, p.dtype, rectify))
        else:
            yield Option(name, partial(_direct, name, p, FLOAT32 if p.dtype == FLOAT16 else precision.sums, rectify))


@lru_cache(maxsize=tuning.REMEMBERED_LAYERS)
def _fastest(backend: Backend, gpu: Gpu, p: Problem, precision: Precision) -> int:
    return fastest(backend, p, options(gpu, p, precision, False, _algorithms(p)), precision.tolerance)


def _convolution(
    backend: Backend, gpu: Gpu, primitive: Primitive[...], a: Symbolic, b: Symbolic, window: Window, groups: int
) -> Symbolic:
    require_wide(a)
    hints = a.tape.hints
    precision = Precision.of(a.dtype, hints)
    p = Problem.of(primitive, a, b, window, groups)._replace(dtype=precision.operands, steady=False, is_gradient=False)
    unrectified = _before("at_least", a) if hints.rectifies and not p.backward else None
    among = partial(options, gpu, p, precision, unrectified is not None)
    applying = _algorithms(p)
    chosen = next(among(name for name in hints.algorithms if name in applying), None)
    if chosen is None:
        best = a.tape.settle(partial(_fastest, backend, gpu, p, precision)) if hints.searches else 0
        chosen = next(islice(among(applying), best, None))
    return chosen.build(a if unrectified is None else unrectified, b).astype(INT32 if a.dtype == INT8 else a.dtype)


def lowering(backend: Backend, gpu: Gpu) -> Lowering:
    rules: dict[Primitive[...], Callable[..., Symbolic]] = {
        matmul: partial(_matmul, gpu),
        batched_matmul: partial(_matmul, gpu),
        convolve: partial(_convolution, backend, gpu, convolve),
        convolve_data_gradient: partial(_convolution, backend, gpu, convolve_data_gradient),
        convolve_filter_gradient: partial(_convolution, backend, gpu, convolve_filter_gradient),
        unfold: partial(_gather, "unfold"),
        fold: partial(_gather, "fold"),
        window_sum: partial(_gather, "sum"),
        window_sum_gradient: partial(_gather, "spread"),
        window_max: partial(_gather, "max"),
        window_argmax: partial(_gather, "argmax"),
        window_max_gradient: _window_max_gradient,
        take: partial(indexed, Take),
        blend: lambda x, *others: blend.definition(Tracer(x.tape), x, *others),
        convolve_bytes: lambda x, *others: convolve_bytes.definition(Tracer(x.tape), x, *others),
        accumulate: Accumulate.lower,
    }
    return Lowering(lambda dtype: dtype.kind in "biuf", rules)
