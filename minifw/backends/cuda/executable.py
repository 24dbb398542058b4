"""Expressions compiled to jobs, which are captured as CUDA graphs between the definitions that they need."""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any

from minifw.backends.arena import place_buffers
from minifw.backends.cuda.gpu import Gpu
from minifw.backends.cuda.jobs import Job, Site
from minifw.backends.cuda.loops import Arrays, Chain, Sink, elementwise_job, reduction_jobs, transpose_job
from minifw.backends.rounding import round_up
from minifw.backends.stages import ARENA_SLOT, Schedule, Stage, definition_call, resolve
from minifw.codegen.kernel import Address
from minifw.ops.context import Array
from minifw.ops.types import Shape
from minifw.planner import expressions as ex
from minifw.planner.expressions import Expr

MAX_GRAPHS = 16
SPACING = 256
"""Results start at multiples of this in their block."""


def _view(gpu: Gpu, at: Address, bases: Sequence[int], shape: Shape, strides: Shape | None, _: bool) -> Array:
    start = resolve(at.buffer.pointer(at.dtype), bases)
    memory = gpu.cuda.UnownedMemory(start, at.buffer.nbytes, None, gpu.device.number)
    return gpu.array(gpu.cuda.MemoryPointer(memory, at.offset * at.dtype.itemsize), shape, at.dtype, strides)


def _jobs(gpu: Gpu, stage: Stage) -> list[Job]:
    head, site = stage.group.head, Site(gpu, stage.temporary)
    if stage.kind == ex.CALL:
        return [definition_call(stage, gpu.xp, partial(_view, gpu))]
    if head and head.kind == ex.TRANSPOSE:
        return [transpose_job(site, stage.inputs[0], head.args[0].dims, stage.stores[0])]
    bound = stage.bound
    chain = Chain(bound.formula, tuple(view.dims for view in bound.operands), bound.store_walks)
    sink = Sink(chain, Arrays(stage.operands, bound.parameters, stage.stores))
    if head:
        return list(head.detail.queue(site, stage.inputs, sink))
    if bound.reductions:
        return list(reduction_jobs(site, sink, bound.reductions[0].detail, stage.totals))
    return [elementwise_job(site, sink, stage.group.size)]


def _launch(jobs: Sequence[Job], bases: Sequence[int]) -> None:
    for job in jobs:
        job(bases)


class Executable:
    """A run takes the address of each input, and gives one new block in which the outputs lie at `starts`.

    A graph fixes its addresses. The memory pool hands out the same few in turn, so there is a graph for each set of
    addresses that has come up twice.
    """

    def __init__(self, gpu: Gpu, inputs: Sequence[Expr], outputs: Sequence[Expr]) -> None:
        schedule = Schedule(inputs, outputs)
        with gpu.activate():
            self._data = [gpu.xp.asarray(array) for array in schedule.data]
        sizes = (round_up(expr.size * expr.dtype.itemsize, SPACING) for expr in outputs)
        *starts, self._block_bytes = accumulate(sizes, initial=0)
        self.gpu, self.stages, self.starts = gpu, schedule.stages, dict(zip(outputs, starts, strict=True))
        self._jobs = [_jobs(gpu, stage) for stage in self.stages]
        self._arena, self._arena_bytes = gpu.arena(), place_buffers(self.stages)
        runs = groupby(zip(self.stages, self._jobs, strict=True), lambda pair: pair[0].kind != ex.CALL)
        self._pieces = [(capturable, [job for _, jobs in run for job in jobs]) for capturable, run in runs]
        self._graphs: OrderedDict[tuple[int, ...], list[Any] | None] = OrderedDict()
        self._captures = True

    def _bases(self, block: Any, addresses: Sequence[int]) -> tuple[int, ...]:
        arena = self._arena.address(self._arena_bytes)
        data, outputs = (x.data.ptr for x in self._data), (block.ptr + start for start in self.starts.values())
        return (*[0] * ARENA_SLOT, arena, *data, *addresses, *outputs)

    def _capture(self, jobs: Sequence[Job], bases: Sequence[int]) -> Any:
        """The graph of the jobs, or None."""
        with self.gpu.capture_stream as stream:
            try:
                stream.begin_capture()
                try:
                    _launch(jobs, bases)
                except BaseException:
                    with suppress(Exception):
                        stream.end_capture()
                    raise
                return stream.end_capture()
            except Exception as problem:
                logging.getLogger(__name__).warning("a net runs as plain launches; its capture failed: %s", problem)
                self._captures = False
                return None

    def _graphs_for(self, bases: tuple[int, ...]) -> list[Any]:
        """For each piece, its graph or None."""
        seen, graphs = bases in self._graphs, self._graphs.pop(bases, None)
        if seen and graphs is None:
            graphs = [self._capture(jobs, bases) if can and self._captures else None for can, jobs in self._pieces]
        self._graphs[bases] = graphs
        if len(self._graphs) > MAX_GRAPHS:
            self._graphs.popitem(last=False)
        return graphs or [None] * len(self._pieces)

    def run(self, addresses: Sequence[int]) -> Any:
        """The GPU must be active."""
        with self.gpu.lock:
            bases = self._bases(block := self.gpu.cuda.alloc(self._block_bytes or SPACING), addresses)
            for (_, jobs), graph in zip(self._pieces, self._graphs_for(bases), strict=True):
                if graph is None:
                    _launch(jobs, bases)
                else:
                    graph.launch()
        return block

    def profile(self, addresses: Sequence[int]) -> tuple[Any, list[float]]:
        """Run as plain launches, and time each stage."""
        cuda = self.gpu.cuda
        with self.gpu.lock:
            bases = self._bases(block := cuda.alloc(self._block_bytes or SPACING), addresses)
            events = [cuda.Stream.null.record()]
            for jobs in self._jobs:
                _launch(jobs, bases)
                events.append(cuda.Stream.null.record())
        events[-1].synchronize()
        return block, [cuda.get_elapsed_time(*pair) / 1000 for pair in pairwise(events)]
