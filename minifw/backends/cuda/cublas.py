"""Matrix products through cuBLAS.

The library is called directly, because CuPy's bindings do not serve a stream that is being captured.
"""

import ctypes
from collections.abc import Iterator, Sequence
from ctypes import c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from minifw import tuning
from minifw.backends.cuda.gpu import Gpu
from minifw.backends.cuda.precision import Precision
from minifw.backends.problem import MatrixProblem
from minifw.codegen.kernel import Address, Callback
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.ir.sink import Sink
from minifw.tensor_types import FLOAT16, FLOAT32, FLOAT64

_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2}
_COMPUTE_TYPES = {FLOAT16: 64, FLOAT32: 68, FLOAT64: 70}
_COMPUTE_TF32 = 77
_ANY_ALGORITHM = -1


class Matrices(NamedTuple):
    """Row-major matrices, `spacing` elements apart. `transposed` ones are multiplied that way."""

    first: Address
    pitch: int
    spacing: int = 0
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
    handle = c_void_p()
    _call("cublasCreate_v2", ctypes.pointer(handle))
    return handle, gpu.cuda.alloc(tuning.GPU_CUBLAS_WORKSPACE_BYTES)


@dataclass(frozen=True)
class Gemm:
    """Queues c = a @ b, or c += a @ b, for `count` products of (m, k) by (k, n)."""

    gpu: Gpu
    precision: Precision
    sizes: tuple[int, int, int]
    """m, n and k."""
    factors: tuple[Matrices, Matrices, Matrices]
    """a, b and c."""
    count: int = 1
    adds: bool = False

    def _described(self, x: Matrices, bases: Sequence[int]) -> list[Any]:
        one = [c_void_p(x.first.resolve(bases)), c_int(_DATA_TYPES[x.first.dtype]), c_int64(x.pitch)]
        return [*one, c_int64(x.spacing)] if self.count > 1 else one

    def __call__(self, bases: Sequence[int]) -> None:
        """cuBLAS is column-major, so it is asked for the transpose: b.T @ a.T."""
        m, n, k = self.sizes
        a, b, c = self.factors
        handle, workspace = _handle(self.gpu)
        _call("cublasSetStream_v2", handle, c_void_p(self.gpu.cuda.get_current_stream().ptr))
        # Setting the stream has reset the workspace.
        _call("cublasSetWorkspace_v2", handle, c_void_p(workspace.ptr), c_size_t(tuning.GPU_CUBLAS_WORKSPACE_BYTES))
        alpha = np.array(1, self.precision.sums)
        beta = np.array(self.adds, self.precision.sums)
        compute_type = _COMPUTE_TF32 if self.precision.tf32 else _COMPUTE_TYPES[self.precision.sums]
        _call(
            "cublasGemmStridedBatchedEx_64" if self.count > 1 else "cublasGemmEx_64",
            *(handle, c_int(b.transposed), c_int(a.transposed), c_int64(n), c_int64(m), c_int64(k)),
            *(c_void_p(alpha.ctypes.data), *self._described(b, bases), *self._described(a, bases)),
            *(c_void_p(beta.ctypes.data), *self._described(c, bases)),
            *([c_int64(self.count)] if self.count > 1 else []),
            *(c_int(compute_type), c_int(_ANY_ALGORITHM)),
        )


@dataclass(frozen=True)
class MatrixProduct(Kernel):
    """Its inputs are the factors as they lie, and its result is of the type of its sums."""

    gpu: Gpu
    problem: MatrixProblem
    precision: Precision
    count: int = 1
    """Of the products, whose matrices follow each other."""

    @property
    def summary(self) -> Summary:
        return Summary("CUBLAS", "matmul", self.count * self.problem.work)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Callback]:
        p = self.problem
        a = Matrices(inputs[0], p.rows if p.a_transposed else p.depth, p.rows * p.depth, p.a_transposed)
        b = Matrices(inputs[1], p.depth if p.b_transposed else p.columns, p.depth * p.columns, p.b_transposed)
        c = Matrices(sink.target, p.columns, p.rows * p.columns)
        yield Gemm(self.gpu, self.precision, (p.rows, p.columns, p.depth), (a, b, c), self.count)
