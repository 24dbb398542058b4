"""Expressions compiled to jobs, which are captured as CUDA graphs between the definitions that they need."""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any

from minifw.backends.cpu.jobs import round_up
from minifw.backends.cpu.schedule import ARENA_SLOT, Stage, _Stager, place_buffers
from minifw.backends.cuda.gpu import Gpu
from minifw.backends.cuda.jobs import Job, Site, resolve
from minifw.backends.cuda.loops import Arrays, Chain, Sink, elementwise_job, reduction_jobs, transpose_job
from minifw.codegen.kernel import Buffer
from minifw.ops.context import Array
from minifw.ops.types import DType, Shape
from minifw.planner import expressions as ex
from minifw.planner.definitions import Definition
from minifw.planner.expressions import Expr
from minifw.planner.formula import formula_of
from minifw.planner.fusion import fuse

MAX_GRAPHS = 16
SPACING = 256
"""Results start at multiples of this in their block."""


def _is_definition(stage: Stage) -> bool:
    return stage.group.head is not None and stage.group.head.kind == ex.CALL


def _call_definition(gpu: Gpu, stage: Stage, bases: Sequence[int]) -> None:
    """The definition reads the arrays where they are, and its results are copied to their places."""
    call = stage.group.head
    assert call and call.node

    def view(buffer: Buffer, dtype: DType, shape: Shape, strides: Shape | None = None, offset: int = 0) -> Array:
        memory = gpu.cuda.UnownedMemory(resolve(buffer.pointer(dtype), bases), buffer.nbytes, None, gpu.device.number)
        return gpu.array(gpu.cuda.MemoryPointer(memory, offset * dtype.itemsize), shape, dtype, strides)

    inputs = zip(stage.reads, call.args, call.detail[0], strict=True)
    definition = Definition(call.node)
    try:
        results = definition(gpu.xp, [view(buffer, arg.expr.dtype, *layout) for buffer, arg, layout in inputs])
    except Exception as problem:
        definition.fail(problem)
    for i, buffer in zip(stage.results, stage.writes, strict=True):
        view(buffer, results[i].dtype, results[i].shape)[...] = gpu.xp.asarray(results[i])


def _jobs(gpu: Gpu, stage: Stage) -> list[Job]:
    """A stage reads its head's arguments and then its operands, and writes its stores and then its reductions."""
    head = stage.group.head
    if _is_definition(stage):
        return [partial(_call_definition, gpu, stage)]
    args = head.args if head else ()
    if head and head.kind == ex.TRANSPOSE:
        source = stage.reads[0].pointer(head.dtype, args[0].offset)
        return [transpose_job(Site(gpu, stage.writes), source, args[0].dims, stage.writes[0].pointer(head.dtype))]
    bound = formula_of(stage.group)
    reads = [b.pointer(v.expr.dtype, v.offset) for b, v in zip(stage.reads, (*args, *bound.operands), strict=True)]
    places = [e.detail if e.kind == ex.PLACE else (e.whole.dims, 0) for e in (*bound.stores, *bound.reductions)]
    del stage.writes[len(places) :]  # the CPU's partial sums
    written = zip(stage.writes, (*bound.stores, *bound.reductions), places, strict=True)
    writes, stores = [buffer.pointer(e.dtype, offset) for buffer, e, (_, offset) in written], len(bound.stores)
    chain = Chain(bound.formula, tuple(view.dims for view in bound.operands), tuple(d for d, _ in places[:stores]))
    site, sink = Site(gpu, stage.writes), Sink(chain, Arrays(reads[len(args) :], bound.parameters, writes[:stores]))
    if head:
        return list(head.detail.queue(site, reads[: len(args)], sink))
    if bound.reductions:
        return list(reduction_jobs(site, sink, bound.reductions[0].detail, writes[stores:]))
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
        groups = fuse(set(outputs), set(inputs))
        data = list(dict.fromkeys(v.expr for group in groups for v in group.reads() if v.expr.kind == ex.DATA))
        with gpu.activate():
            self._data = [gpu.xp.asarray(expr.detail) for expr in data]
        sizes = {expr: expr.size * expr.dtype.itemsize for expr in (*outputs, *data, *inputs)}
        *starts, self._block_bytes = accumulate((round_up(sizes[e], SPACING) for e in outputs), initial=0)
        self.starts = dict(zip(outputs, starts, strict=True))
        fixed = {expr: Buffer(sizes[expr], 0, start) for expr, start in self.starts.items()}
        fixed |= {expr: Buffer(sizes[expr], slot) for slot, expr in enumerate([*data, *inputs], ARENA_SLOT + 1)}
        stager = _Stager(groups, fixed)
        for group in groups:
            stager.add(group)
        self.gpu, self.stages = gpu, stager.stages
        self._jobs = [_jobs(gpu, stage) for stage in self.stages]
        self._arena, self._arena_bytes = gpu.arena(), place_buffers(self.stages)
        runs = groupby(zip(self.stages, self._jobs, strict=True), lambda pair: not _is_definition(pair[0]))
        self._pieces = [(capturable, [job for _, jobs in run for job in jobs]) for capturable, run in runs]
        self._graphs: OrderedDict[tuple[int, ...], list[Any] | None] = OrderedDict()
        self._captures = True

    def _bases(self, block: Any, addresses: Sequence[int]) -> tuple[int, ...]:
        arena = self._arena.address(self._arena_bytes)
        return (*[block.ptr] * ARENA_SLOT, arena, *(array.data.ptr for array in self._data), *addresses)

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
