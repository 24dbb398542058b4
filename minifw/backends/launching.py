"""From a stage to its launches, in the same way on every device."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, assert_never

from minifw.codegen.kernel import Address, Callback, Launch
from minifw.compiler.ir.expressions import Assemble, Fallback, KernelCall, Reduce, Result, Transpose
from minifw.compiler.ir.kernel import Kernel
from minifw.compiler.ir.sink import Sink
from minifw.compiler.ir.stage import Phases, Stage
from minifw.compiler.ir.walks import Dims
from minifw.tensor_types import Array, Shape

Viewer = Callable[[Address, Sequence[int], Shape, Shape | None, bool], Array]
"""Gives the array at an address, from a run's bases, its shape and strides, and whether it will be written."""


class Basics(NamedTuple):
    """A back end's code for the stages that have no kernel."""

    loop: Callable[[Sink], Launch]
    transpose: Callable[[Address, Dims, Address], Launch]
    view: Viewer
    phases: Callable[[Phases], Launch] | None = None
    """For a back end that asks for them."""


def _fallback(stage: Stage, call: Fallback, view: Viewer) -> Callback:
    """The function reads the arrays where they are, and its results are copied to their places."""
    inputs = [
        (x + offset, shape, strides) for x, (shape, strides, offset) in zip(stage.inputs, call.layouts, strict=True)
    ]
    results = [expr for expr in stage.stores if isinstance(expr, Result)]
    outputs = list(zip(stage.sink.stores, results, strict=True))

    def run(bases: Sequence[int]) -> None:
        arrays = call.function([view(x, bases, shape, strides, False) for x, shape, strides in inputs])
        for y, result in outputs:
            view(y, bases, result.shape, None, True)[...] = arrays[result.index]

    return run


def _ordering_kernel(stage: Stage) -> Kernel | None:
    """The kernel in whose order a loop's reductions must take their rows, although they were not fused with it."""
    return next((expr.kernel for expr in stage.stores if isinstance(expr, Reduce)), None)


def _first_launches(stage: Stage, basics: Basics) -> Iterable[Launch | Callback]:
    head = stage.head
    match head:
        case None if stage.phases and basics.phases:
            return [basics.phases(stage.phases)]
        case None:
            ordering = _ordering_kernel(stage)
            return ordering.epilogue_launches(stage.sink) if ordering else [basics.loop(stage.sink)]
        case KernelCall():
            kernel = head.kernel.on_images(head.kernel.images // stage.part.parts) if stage.slice_of else head.kernel
            return kernel.launches(stage.inputs, stage.sink)
        case Transpose():
            return [basics.transpose(stage.inputs[0], head.args[0].dims, stage.sink.target)]
        case Fallback():
            return [_fallback(stage, head, basics.view)]
        case Assemble() | Result():  # other stages write them
            return []
        case _:
            assert_never(head)


def launches_of(stage: Stage, basics: Basics) -> list[Launch | Callback]:
    """The stage's own, and then loops that reduce its partial results until one part is left."""
    launches = list(_first_launches(stage, basics))
    for loop in stage.loops:
        sink = loop.sink.of_partials()
        while sink:
            launches.append(basics.loop(sink))
            sink = sink.of_partials()
    return launches
