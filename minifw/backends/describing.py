"""Compiled stages as `Explain` shows them: one line for all the slices of a stage."""

from collections import defaultdict
from collections.abc import Sequence

from minifw.backends.stage_info import DEFINITION, StageInfo
from minifw.codegen.kernel import Function
from minifw.compiler.ir.expressions import Fallback, KernelCall, Transpose
from minifw.compiler.ir.kernel import Summary
from minifw.compiler.ir.printing import Names
from minifw.compiler.ir.stage import Stage
from minifw.tensor_types import FLOAT32


def _calls(stage: Stage) -> list[KernelCall]:
    return [loop.head for loop in stage.loops if isinstance(loop.head, KernelCall)]


def _summary(stage: Stage) -> Summary:
    match head := stage.head:
        case KernelCall():
            return head.kernel.summary
        case Fallback():
            return Summary(DEFINITION, head.reason, head.work)
        case Transpose():
            return Summary("TRANSPOSE")
        case _ if kernels := [call.kernel.summary for call in _calls(stage)]:
            main = next((each for each in kernels if each.layout), kernels[0])
            detail = f"{main.detail} in {len(stage.loops)} phases".strip()
            return main._replace(detail=detail, work=sum(each.work for each in kernels))
        case _:
            detail = f"in {len(stage.loops)} phases" if stage.phases else ""
            return Summary("FUSED", detail, sum(loop.size * len(loop.terms) for loop in stage.loops))


def _factors(call: KernelCall) -> str:
    """What a product multiplies, if that is narrow or was allowed to be."""
    summary = call.kernel.summary
    is_product = summary.work and summary.algorithm not in ("FUSED", "WINDOW")
    may_round = call.label and call.label.allows_bfloat16 and call.dtype == FLOAT32
    return summary.dot.value or ("float32" if is_product and may_round else "")


def _arithmetic(stage: Stage) -> float:
    kernels = [call.kernel.summary for call in _calls(stage)] or [_summary(stage)]
    return sum(each.work / each.saving / each.dot.terms for each in kernels)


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
        algorithm, detail, work, layout, *_ = _summary(stage)
        detail = f"{detail} in {stage.part.parts} slices".strip() if stage.slice_of else detail
        line = StageInfo(
            tuple(label.operator for label in labels),
            tuple(label.output for label in labels),
            algorithm,
            ", ".join(filter(None, [detail, *dict.fromkeys(map(_factors, _calls(stage)))])),
            layout,
            memory=sum(buffer.nbytes for buffer in stage.buffers_written),
            work=work,
            arithmetic=round(_arithmetic(stage)),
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
