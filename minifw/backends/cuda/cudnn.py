"""Convolution through cuDNN's graph interface, where that is installed."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from math import prod
from typing import Any

from minifw import tuning
from minifw.backends.cuda.gpu import Gpu
from minifw.backends.cuda.precision import Precision
from minifw.backends.problem import Problem
from minifw.codegen.kernel import Address, Callback
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.ir.sink import Sink
from minifw.compiler.rounding import round_up
from minifw.compiler.trace.primitives.convolution import convolve, convolve_data_gradient, convolve_filter_gradient
from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.compiler.trace.primitives.window import Axis, Window
from minifw.tensor_types import FLOAT16, FLOAT32, UINT8, Shape

_WORKSPACE_ALIGNMENT = 256
_TYPES = {FLOAT16: "HALF", FLOAT32: "FLOAT"}
"""For float64, version 1.18 of the frontend builds plans whose results are wrong."""
_PASSES: dict[Primitive[...], str] = {
    convolve: "conv_fprop",
    convolve_data_gradient: "conv_dgrad",
    convolve_filter_gradient: "conv_wgrad",
}
_UIDS = (1, 2, 3)


def version() -> int:
    """Of the library, or 0 if it or its frontend is missing."""
    try:
        import cudnn

        return int(cudnn.backend_version())  # the frontend imports without the library
    except (ImportError, RuntimeError):
        return 0


@cache
def _library(gpu: Gpu) -> tuple[Any, int]:
    """The frontend and a handle for this GPU, or None and 0."""
    if not version():
        return None, 0
    import cudnn

    with gpu.activate():
        return cudnn, cudnn.create_handle()


def _has_equal_pads(axis: Axis) -> bool:
    """Its leading pad, at both ends, gives its outputs. With other pads, cuDNN 9.19 gave a wrong filter gradient."""
    return (axis.size + 2 * axis.pad - (axis.taps - 1) * axis.dilation - 1) // axis.stride + 1 == axis.outputs


def _layout(shape: Shape) -> tuple[list[int], list[int]]:
    """A channels-last array in cuDNN's terms: the sizes and strides of its axes, with the channels second."""
    strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [shape[0], shape[-1], *shape[1:-1]], [strides[0], 1, *strides[1:-1]]


def describe(cudnn: Any, handle: int, p: Problem, precision: Precision) -> Any:
    """The graph of one pass. cuDNN has no 1-D convolution."""
    p = p._replace(window=Window([*[Axis(1, 1, 1)] * (2 - len(p.window)), *p.window]))
    stored, summed = (getattr(cudnn.data_type, _TYPES[dtype]) for dtype in (p.dtype, precision.sums))
    graph = cudnn.pygraph(io_data_type=stored, compute_data_type=summed, handle=handle)
    *operands, (sizes, strides) = map(_layout, p.shapes)
    a, b = (graph.tensor(*layout, uid=uid) for layout, uid in zip(operands, _UIDS, strict=False))
    pads = [axis.pad for axis in p.window]
    result = getattr(graph, _PASSES[p.primitive])(
        a,
        b,
        pre_padding=pads,
        post_padding=pads,
        stride=[axis.stride for axis in p.window],
        dilation=[axis.dilation for axis in p.window],
    )
    result.set_output(True).set_dim(sizes).set_stride(strides).set_uid(_UIDS[2])
    return graph


@lru_cache(maxsize=tuning.REMEMBERED_LAYERS)
def _graph(gpu: Gpu, p: Problem, precision: Precision) -> Any:
    """The graph with its candidate plans, or None. Those that round more than asked, or do not repeat, are barred."""
    cudnn, handle = _library(gpu)
    if cudnn is None or p.dtype not in _TYPES:
        return None
    if not 1 <= len(p.window) <= 3 or not all(map(_has_equal_pads, p.window)):
        return None
    barred = ["NONDETERMINISTIC", "REDUCED_PRECISION_REDUCTION"]
    barred += [] if precision.tf32 or p.dtype != FLOAT32 else ["TENSOR_CORE", "DOWN_CONVERT_INPUTS"]
    with suppress(cudnn.cudnnGraphNotSupportedError, RuntimeError), gpu.lock, gpu.activate():
        graph = describe(cudnn, handle, p, precision)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in barred])
        graph.deselect_workspace_greater_than(tuning.GPU_CUDNN_WORKSPACE_BYTES)
        graph.check_support()
        return graph
    return None


@lru_cache(maxsize=tuning.REMEMBERED_DETAILS)
def _builds(gpu: Gpu, graph: Any, index: int) -> bool:
    with suppress(_library(gpu)[0].cudnnGraphNotSupportedError, RuntimeError), gpu.lock, gpu.activate():
        graph.build_plan_at_index(index)
        return True
    return False


def plans(gpu: Gpu, p: Problem, precision: Precision) -> Iterator["Cudnn"]:
    """The plans that can be built, from the one that cuDNN expects to be the fastest."""
    if (graph := _graph(gpu, p, precision)) is not None:
        yield from (Cudnn(gpu, p, graph, i) for i in range(graph.get_execution_plan_count()) if _builds(gpu, graph, i))


@dataclass(frozen=True)
class Cudnn(Kernel):
    """Its result is of the type of its operands."""

    gpu: Gpu
    problem: Problem
    graph: Any
    index: int

    @property
    def summary(self) -> Summary:
        plan = self.graph.get_plan_name_at_index(self.index)
        return Summary("CUDNN", f"{self.problem.primitive.name} by {plan}", self.problem.work)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Callback]:
        cudnn, handle = _library(self.gpu)
        workspace_bytes = self.graph.get_workspace_size_plan_at_index(self.index)
        workspace = sink.temporary(UINT8, workspace_bytes + _WORKSPACE_ALIGNMENT)

        def execute(bases: Sequence[int]) -> None:
            cudnn.set_stream(handle, self.gpu.cuda.get_current_stream().ptr)
            pointers = {uid: x.resolve(bases) for uid, x in zip(_UIDS, (*inputs, sink.target), strict=True)}
            aligned = round_up(workspace.resolve(bases), _WORKSPACE_ALIGNMENT)
            self.graph.execute_plan_at_index(pointers, aligned, self.index, handle)

        yield execute
