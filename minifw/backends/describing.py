"""Compiled stages as `Explain` shows them: one line for all the slices of a stage."""

from collections import defaultdict
from collections.abc import Sequence

from minifw.backends.stage_info import DEFINITION, StageInfo
from minifw.codegen.kernel import Function
from minifw.compiler.ir.expressions import Fallback, KernelCall, Transpose
from minifw.compiler.ir.kernel import Summary
from minifw.compiler.ir.printing import Names
from minifw.compiler.ir.stage import Stage


def _summary(stage: Stage) -> Summary:
    match head := stage.head:
        case KernelCall():
            return head.kernel.summary
        case Fallback():
            return Summary(DEFINITION, head.reason, head.work)
        case Transpose():
            return Summary("TRANSPOSE")
        case _ if kernels := [loop.kernel.summary for loop in stage.loops if loop.kernel]:
            main = next((each for each in kernels if each.layout), kernels[0])
            detail = f"{main.detail} in {len(stage.loops)} phases".strip()
            return main._replace(detail=detail, work=sum(each.work for each in kernels))
        case _:
            detail = f"in {len(stage.loops)} phases" if stage.phases else ""
            return Summary("FUSED", detail, sum(loop.size * len(loop.terms) for loop in stage.loops))


def _traffic(stage: Stage, work: int) -> int:
    """A kernel that picks elements out of a table reads no more of them than it has operations."""
    read = {view.expr: min(view.size, view.expr.size, max(work, stage.size)) for view in stage.reads}
    outside = sum(count * expr.dtype.itemsize for expr, count in read.items() if expr not in stage.terms)
    return outside + sum(expr.nbytes for expr in stage.stores)


def describe(stages: Sequence[Stage], functions: Sequence[Sequence[Function]]) -> list[StageInfo]:
    """`functions` has those of each stage's launches."""
    names = Names()
    lines = []
    for stage, launched in zip(stages, functions, strict=True):
        if stage.part.number > 0:
            continue
        labels = sorted({term.label for term in stage.terms if term.label})
        algorithm, detail, work, layout, saving = _summary(stage)
        line = StageInfo(
            tuple(label.operator for label in labels),
            tuple(label.output for label in labels),
            algorithm,
            f"{detail} in {stage.part.parts} slices".strip() if stage.slice_of else detail,
            layout,
            memory=sum(buffer.nbytes for buffer in stage.buffers_written),
            work=work,
            arithmetic=round(work / saving),
            traffic=_traffic(stage.whole, work),
            expressions=stage.listing(names),
            functions=tuple(launched),
        )
        lines.append(line)
    return lines


def seconds_by_line(stages: Sequence[Stage], seconds: Sequence[float]) -> list[float]:
    """From a time for each stage, to one for each line of `describe`."""
    totals: dict[Stage, float] = defaultdict(float)
    for stage, elapsed in zip(stages, seconds, strict=True):
        totals[stage.whole] += elapsed
    return list(totals.values())
