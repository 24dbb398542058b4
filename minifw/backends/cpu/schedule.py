"""From a stage to its launches, and their scratch memory."""

from collections.abc import Iterator
from dataclasses import replace

from minifw.backends.cpu.epilogue import Epilogue
from minifw.backends.cpu.jobs import Job, Kernel
from minifw.backends.cpu.loops import loop_job
from minifw.backends.cpu.memory import LINE
from minifw.backends.cpu.transpose import transpose_job
from minifw.backends.rounding import round_up
from minifw.backends.stages import ARENA_SLOT, Stage
from minifw.codegen.kernel import Address, Buffer
from minifw.planner import expressions as ex
from minifw.planner.expressions import Expr, Reduction
from minifw.planner.formula import formula_of
from minifw.planner.groups import Group


def jobs_for(stage: Stage) -> list[Job]:
    """A definition's call has none."""
    head = stage.group.head
    if stage.kind == ex.CALL:
        return []
    if head and head.kind == ex.TRANSPOSE:
        return [transpose_job(stage.inputs[0], head.args[0].dims, stage.stores[0])]
    epilogue, parts = Epilogue(stage.bound, stage.operands, stage.stores, stage.totals), stage.parts
    if head:
        kernel: Kernel = head.detail if parts == 1 else replace(head.detail, batch=head.detail.batch // parts)
        jobs = list(kernel.jobs(stage.inputs, epilogue))
    elif stage.bound.reductions and (in_order_of := stage.bound.reductions[0].detail.kernel):
        jobs = list(in_order_of.epilogue_jobs(epilogue))
    else:
        jobs = [loop_job(stage.bound.size, epilogue)]
    for expr, partial, total in zip(stage.bound.reductions, epilogue.partials, stage.totals, strict=True):
        jobs += _add_up(stage, expr, partial, total)
    return jobs


def _add_up(stage: Stage, expr: Expr, partial: Buffer, total: Address) -> Iterator[Job]:
    """Reduce the partial results, until a pass leaves only one part."""
    while partial is not total.buffer:
        partial.slot, size = ARENA_SLOT, partial.nbytes // expr.dtype.itemsize
        stage.temporaries.append(partial)
        parts = Expr(ex.INPUT, None, (), size, expr.dtype, None)
        rest = Reduction(expr.detail.function, expr.detail.outer, size // expr.size, expr.detail.inner)
        reduced = Expr(ex.REDUCE, rest, (parts.whole,), expr.size, expr.dtype, None)
        bound = formula_of(Group(None, size, {reduced: None}, [reduced]))
        epilogue = Epilogue(bound, [partial.pointer(expr.dtype)], [], [total])
        yield loop_job(size, epilogue)
        [partial] = epilogue.partials


def place_scratch(job: Job) -> int:
    """Lay out a job's per-thread buffers. Returns their size."""
    end = 0
    for buffer in dict.fromkeys(x.buffer for x in job.launch.leaves if isinstance(x, Address) and x.buffer.per_thread):
        buffer.start, end = end, end + round_up(buffer.nbytes, LINE) + 3 * LINE
    return end
