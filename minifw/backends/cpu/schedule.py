"""From fused groups to launches, and from the arrays between them to places in one arena."""

from bisect import insort
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from minifw.backends.cpu.epilogue import Epilogue
from minifw.backends.cpu.jobs import Job, round_up
from minifw.backends.cpu.loops import loop_job
from minifw.backends.cpu.memory import LINE
from minifw.backends.cpu.transpose import transpose_job
from minifw.codegen.kernel import Address, Buffer
from minifw.planner import expressions as ex
from minifw.planner.expressions import Expr, Reduction
from minifw.planner.formula import BoundFormula, formula_of
from minifw.planner.fusion import Group

ARENA_SLOT = 2


@dataclass
class Stage:
    """A group's work: native jobs, or one call of a definition."""

    group: Group
    jobs: list[Job] = field(default_factory=list)
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    """For a definition, one for each result that is used."""
    results: list[int] = field(default_factory=list)
    reusable: list[tuple[Buffer, Buffer]] = field(default_factory=list)
    """A store, and an operand that the loop reads only at the position it writes."""


def buffer_for(expr: Expr) -> Buffer:
    return Buffer(expr.size * expr.dtype.itemsize, ARENA_SLOT)


def make_stages(groups: Sequence[Group], fixed: Mapping[Expr, Buffer]) -> list[Stage]:
    """`fixed` gives the buffers of inputs and outputs. All others are new, and have no place yet."""
    buffers = dict(fixed)
    whole = {arg.expr: g.head for g in groups if g.head and g.head.kind == ex.ASSEMBLE for arg in g.head.args}
    calls: dict[Expr, Stage] = {}
    stages = []

    def target(expr: Expr) -> Address:
        if expr.kind == ex.PLACE:
            if whole[expr] not in buffers:
                buffers[whole[expr]] = buffer_for(whole[expr])
            return buffers[whole[expr]].pointer(expr.dtype, expr.detail[1])
        if expr not in fixed:
            buffers[expr] = buffer_for(expr)
        return buffers[expr].pointer(expr.dtype)

    def source(view: ex.View) -> Address:
        if view.expr not in buffers:  # a constant that a definition or a kernel reads
            stages.append(_constant_stage(view.expr, target(view.expr)))
        return buffers[view.expr].pointer(view.expr.dtype, view.offset)

    for group in groups:
        head, stage = group.head, Stage(group)
        if not group.terms or (head and head.kind == ex.ASSEMBLE):
            continue
        if head and head.kind == ex.RESULT:
            call = calls[head.args[0].expr]
            call.results.append(head.detail)
            call.writes.append(target(head).buffer)
            continue
        inputs = [source(view) for view in head.args] if head else []
        stage.reads = [pointer.buffer for pointer in inputs]
        if head and head.kind == ex.CALL:
            calls[head] = stage
        elif head and head.kind == ex.TRANSPOSE:
            stage.writes = [(to := target(head)).buffer]
            stage.jobs = [transpose_job(inputs[0], head.args[0].dims, to)]
        else:
            bound = formula_of(group)
            operands, stores, totals = (
                [*map(source, bound.operands)],
                [*map(target, bound.stores)],
                [*map(target, bound.reductions)],
            )
            stage.reusable = list(_reusable(bound, operands, stores, stage.reads))
            stage.reads += [pointer.buffer for pointer in operands]
            epilogue = Epilogue(bound, operands, stores, totals)
            stage.jobs = list(head.detail.jobs(inputs, epilogue)) if head else [loop_job(group.size, epilogue)]
            stage.writes = [pointer.buffer for pointer in (*stores, *totals)]
            for expr, partial, total in zip(bound.reductions, epilogue.partials, totals, strict=True):
                _add_up(stage, expr, partial, total)
        stages.append(stage)
    return stages


def _reusable(
    bound: BoundFormula, operands: Sequence[Address], stores: Sequence[Address], inputs: Sequence[Buffer]
) -> Iterator[tuple[Buffer, Buffer]]:
    elsewhere = {*inputs, *(p.buffer for view, p in zip(bound.operands, operands, strict=True) if not view.is_whole)}
    for expr, store in zip(bound.stores, stores, strict=True):
        for view, operand in zip(bound.operands, operands, strict=True):
            if (
                expr.kind != ex.PLACE
                and operand.buffer not in elsewhere
                and operand.buffer.nbytes == store.buffer.nbytes
                and view.size == expr.size
            ):
                yield store.buffer, operand.buffer


def _single(
    expr: Expr, size: int, operands: Sequence[Address], stores: Sequence[Address], totals: Sequence[Address]
) -> tuple[Group, Epilogue, Job]:
    group = Group(None, size, {expr: None}, [expr])
    epilogue = Epilogue(formula_of(group), operands, stores, totals)
    return group, epilogue, loop_job(size, epilogue)


def _constant_stage(expr: Expr, to: Address) -> Stage:
    group, _, job = _single(Expr(ex.ELEMENTWISE, "copy", (expr.whole,), 1, expr.dtype, expr.node), 1, [], [to], [])
    return Stage(group, [job], writes=[to.buffer])


def _add_up(stage: Stage, expr: Expr, partial: Buffer, total: Address) -> None:
    """Reduce the partial results, until a pass leaves only one part."""
    while partial is not total.buffer:
        partial.slot, size = ARENA_SLOT, partial.nbytes // expr.dtype.itemsize
        stage.writes.append(partial)
        parts = Expr(ex.INPUT, None, (), size, expr.dtype, None)
        rest = Reduction(expr.detail.function, expr.detail.outer, size // expr.size, expr.detail.inner)
        _, epilogue, job = _single(
            Expr(ex.REDUCE, rest, (parts.whole,), expr.size, expr.dtype, None),
            size,
            [partial.pointer(expr.dtype)],
            [],
            [total],
        )
        stage.jobs.append(job)
        [partial] = epilogue.partials


def place_buffers(stages: Sequence[Stage]) -> int:
    """Give each buffer of the arena the lowest gap that it fits while it lives. Returns the arena's size."""
    last_use = {buffer: i for i, stage in enumerate(stages) for buffer in (*stage.reads, *stage.writes)}
    live: list[tuple[int, int]] = []
    spans: dict[Buffer, tuple[int, int]] = {}
    peak = 0
    for i, stage in enumerate(stages):
        for new, old in stage.reusable:
            if new.slot == ARENA_SLOT and new not in spans and old in spans and last_use[old] == i:
                spans[new], new.start = spans.pop(old), old.start
        for buffer in stage.writes:
            if buffer.slot == ARENA_SLOT and buffer not in spans:
                # The extra lines keep arrays of equal size from sharing their cache sets.
                size, start = round_up(buffer.nbytes, LINE) + 5 * LINE, 0
                for taken, end in live:
                    if taken - start >= size:
                        break
                    start = end
                buffer.start, spans[buffer] = start, (start, start + size)
                insort(live, spans[buffer])
                peak = max(peak, start + size)
        for buffer in (*stage.reads, *stage.writes):
            if last_use[buffer] == i and buffer in spans:
                live.remove(spans.pop(buffer))
    return peak


def place_scratch(job: Job) -> int:
    """Lay out a job's per-thread buffers. Returns their size."""
    end = 0
    for buffer in dict.fromkeys(x.buffer for x in job.launch.leaves if isinstance(x, Address) and x.buffer.per_thread):
        buffer.start, end = end, end + round_up(buffer.nbytes, LINE) + 3 * LINE
    return end
