"""From fused groups to launches, and from the arrays between them to places in one arena."""

from bisect import insort
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from minifw.backends.cpu.epilogue import Epilogue
from minifw.backends.cpu.jobs import Job, Kernel, round_up
from minifw.backends.cpu.loops import loop_job
from minifw.backends.cpu.memory import LINE
from minifw.backends.cpu.slicing import Slice, sliced
from minifw.backends.cpu.transpose import transpose_job
from minifw.codegen.kernel import Address, Buffer
from minifw.planner import expressions as ex
from minifw.planner.expressions import Expr, Reduction, View
from minifw.planner.formula import BoundFormula, formula_of
from minifw.planner.groups import Group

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


class _Stager:
    def __init__(self, groups: Sequence[Group], fixed: Mapping[Expr, Buffer]) -> None:
        self.fixed, self.buffers = fixed, dict(fixed)
        self.wholes = {arg.expr: g.head for g in groups if g.head and g.head.kind == ex.ASSEMBLE for arg in g.head.args}
        self.calls: dict[Expr, Stage] = {}
        self.stages: list[Stage] = []
        self.slice = Slice()

    def target(self, expr: Expr) -> Address:
        home, (dims, offset) = self.wholes.get(expr, expr), expr.detail if expr.kind == ex.PLACE else expr.whole[1:]
        inner = expr in self.slice.inner
        if home not in self.buffers or (home is expr and expr not in self.fixed and (inner or not self.slice.number)):
            self.buffers[home] = Buffer(
                home.size * home.dtype.itemsize // (self.slice.parts if inner else 1), ARENA_SLOT
            )
        return self.buffers[home].pointer(expr.dtype, 0 if inner else offset + self.slice.offset(dims))

    def source(self, view: View, sliced: bool = True) -> Address:
        if view.expr not in self.buffers:  # a constant that a definition or a kernel reads
            self.buffers[view.expr] = Buffer(view.expr.dtype.itemsize, ARENA_SLOT)
            self.stages.append(_constant_stage(view.expr, self.source(view, sliced=False)))
        start = self.slice.offset(view.dims) if sliced and view.expr not in self.slice.inner else 0
        return self.buffers[view.expr].pointer(view.expr.dtype, view.offset + start)

    def add(self, group: Group) -> None:
        head, stage = group.head, Stage(group)
        if not group.terms or (head and head.kind == ex.ASSEMBLE):
            return
        if head and head.kind == ex.RESULT:
            call = self.calls[head.args[0].expr]
            call.results.append(head.detail)
            call.writes.append(self.target(head).buffer)
            return
        inputs = [self.source(view, sliced=i == 0) for i, view in enumerate(head.args)] if head else []
        stage.reads = [pointer.buffer for pointer in inputs]
        if head and head.kind == ex.CALL:
            self.calls[head] = stage
        elif head and head.kind == ex.TRANSPOSE:
            stage.writes = [(to := self.target(head)).buffer]
            stage.jobs = [transpose_job(inputs[0], head.args[0].dims, to)]
        else:
            self._add_loop(stage, inputs)
        self.stages.append(stage)

    def _add_loop(self, stage: Stage, inputs: Sequence[Address]) -> None:
        head, bound, parts = stage.group.head, formula_of(stage.group), self.slice.parts
        operands = [self.source(view) for view in bound.operands]
        stores, totals = ([self.target(expr) for expr in exprs] for exprs in (bound.stores, bound.reductions))
        stage.reusable = list(_reusable(bound, operands, stores, stage.reads))
        stage.reads += [pointer.buffer for pointer in operands]
        stage.writes = [pointer.buffer for pointer in (*stores, *totals)]
        epilogue = Epilogue(bound, operands, stores, totals)
        if head:
            kernel: Kernel = head.detail if parts == 1 else replace(head.detail, batch=head.detail.batch // parts)
            stage.jobs = list(kernel.jobs(inputs, epilogue))
        else:
            stage.jobs = [loop_job(bound.size, epilogue)]
        for expr, partial, total in zip(bound.reductions, epilogue.partials, totals, strict=True):
            _add_up(stage, expr, partial, total)


def make_stages(groups: Sequence[Group], fixed: Mapping[Expr, Buffer]) -> list[Stage]:
    """`fixed` gives the buffers of inputs and outputs. All others are new, and have no place yet."""
    stager = _Stager(groups, fixed)
    for group, stager.slice in sliced(groups, fixed):
        stager.add(group)
    return stager.stages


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
