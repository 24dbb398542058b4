"""Matrix products through cuBLAS, and convolution as Im2Col and a product for each group.

The library is called directly, because CuPy's bindings do not serve a stream that is being captured.
"""

import ctypes
from collections.abc import Iterator, Sequence
from ctypes import c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from minifw.backends.cuda.gpu import Gpu
from minifw.backends.cuda.jobs import Job, Kernel, Site
from minifw.backends.cuda.loops import Sink
from minifw.backends.cuda.passes import Precision, roles, work_of
from minifw.backends.cuda.windows import Gather
from minifw.backends.problem import Problem
from minifw.backends.stages import resolve
from minifw.backends.sweeps import sweeps
from minifw.codegen.kernel import Address
from minifw.ops.types import FLOAT16, FLOAT32, FLOAT64

MAX_COLUMN_ELEMENTS = 1 << 28
"""A batch is unfolded this much at a time, but at least an image."""

_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for its largest GPUs
_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2}
_COMPUTE_TYPES = {FLOAT16: 64, FLOAT32: 68, FLOAT64: 70}
_COMPUTE_TF32, _ANY_ALGORITHM = 77, -1


class Matrices(NamedTuple):
    """Row-major matrices, one for each group. `transposed` ones are multiplied that way."""

    first: Address
    pitch: int
    spacing: int
    transposed: bool = False

    @property
    def T(self) -> "Matrices":
        return self._replace(transposed=True)


@cache
def library() -> Any:
    """The copy that CuPy uses."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise RuntimeError(f"{name} failed with the status {status}")


@cache
def _handle(gpu: Gpu) -> tuple[c_void_p, Any]:
    """With a workspace of ours, so that a captured product allocates nothing."""
    _call("cublasCreate_v2", ctypes.pointer(handle := c_void_p()))
    return handle, gpu.cuda.alloc(_WORKSPACE_BYTES)


def _multiply(
    gpu: Gpu,
    precision: Precision,
    sizes: Sequence[int],
    factors: Sequence[Matrices],
    add: bool,
    bases: Sequence[int],
) -> None:
    """c = a @ b, or c += a @ b. cuBLAS is column-major, so it is asked for the transpose: b.T @ a.T."""
    (groups, m, n, k), (a, b, c), (handle, workspace) = sizes, factors, _handle(gpu)
    _call("cublasSetStream_v2", handle, c_void_p(gpu.cuda.get_current_stream().ptr))
    _call(
        "cublasSetWorkspace_v2", handle, c_void_p(workspace.ptr), c_size_t(_WORKSPACE_BYTES)
    )  # a new stream resets it
    alpha, beta = np.array(1, precision.sums), np.array(add, precision.sums)

    def described(x: Matrices) -> list[Any]:
        one = [c_void_p(resolve(x.first, bases)), c_int(_DATA_TYPES[x.first.dtype]), c_int64(x.pitch)]
        return one + [c_int64(x.spacing)] * (groups > 1)

    _call(
        "cublasGemmStridedBatchedEx_64" if groups > 1 else "cublasGemmEx_64",
        *(handle, c_int(b.transposed), c_int(a.transposed), c_int64(n), c_int64(m), c_int64(k)),
        *(c_void_p(alpha.ctypes.data), *described(b), *described(a), c_void_p(beta.ctypes.data), *described(c)),
        *[c_int64(groups)] * (groups > 1),
        *(c_int(_COMPUTE_TF32 if precision.tf32 else _COMPUTE_TYPES[precision.sums]), c_int(_ANY_ALGORITHM)),
    )


def is_pointwise(p: Problem) -> bool:
    """The images are their own columns."""
    return sweeps(p.window, False)[0].is_pointwise


@dataclass(frozen=True)
class Product(Kernel):
    """Any of the three passes. Its result is of the type of its sums."""

    problem: Problem
    precision: Precision

    algorithm = "CUBLAS"

    @property
    def summary(self) -> tuple[str, int]:
        p = self.problem
        return p.kind + ("" if is_pointwise(p) else " with Im2Col"), work_of(p)

    def queue(self, site: Site, inputs: Sequence[Address], sink: Sink) -> Iterator[Job]:
        p, out = self.problem, sink.target
        x, w, y = roles(p, inputs[0], inputs[1], out)
        depth, pixels = p.window.taps * p.channels, prod(p.window.output_shape)
        x_image, _, y_image = (prod(shape[1:]) for shape in roles(p, *p.shapes))
        per_image = pixels * p.groups * depth
        step = p.batch if is_pointwise(p) else min(max(MAX_COLUMN_ELEMENTS // per_image, 1), p.batch)
        unfolded = x if is_pointwise(p) else site.scratch(x.dtype, step * per_image)
        columns, filters = Matrices(unfolded, p.groups * depth, depth), Matrices(w, depth, p.filters * depth)
        for start in range(0, p.batch, step):
            count, images = min(step, p.batch - start), x + start * x_image
            rows, outputs = count * pixels, Matrices(y + start * y_image, p.groups * p.filters, p.filters)
            move = Gather("fold" if p.backward else "unfold", count, p.window, p.groups * p.channels, x.dtype, p.groups)
            if unfolded is not x and not p.backward:
                yield from move.queue(site, [images], Sink.storing(unfolded, count * per_image))
            sizes, factors = {
                "convolve": ((rows, p.filters, depth), (columns, filters.T, outputs)),
                "convolve_data_gradient": ((rows, depth, p.filters), (outputs, filters, columns)),
                "convolve_filter_gradient": ((p.filters, depth, rows), (outputs.T, columns, filters)),
            }[p.kind]
            yield partial(_multiply, site.gpu, self.precision, (p.groups, *sizes), factors, w is out and start > 0)
            if unfolded is not x and p.backward:
                yield from move.queue(site, [unfolded], Sink.storing(images, count * x_image))
