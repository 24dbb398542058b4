"""The plan step that runs a stretch of a net on compiled kernels."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from minifw.backends.cpu.computation import Computation
from minifw.backends.cpu.loops import FUSED
from minifw.backends.cpu.lowering import CpuLowering
from minifw.backends.cpu.schedule import Stage
from minifw.planner import expressions as ex
from minifw.planner.backend import DEFINITION, StepInfo
from minifw.planner.expressions import Expr
from minifw.planner.graph import Node, Tensor
from minifw.planner.symbolic import Symbolic
from minifw.planner.tracing import Tracer, trace
from minifw.planner.values import Form, Value, form_of


class NativeStep:
    def __init__(self, nodes: Sequence[Node], wanted: Collection[Tensor]) -> None:
        inputs, outputs = trace(nodes, wanted, CpuLowering())
        self.inputs, self.outputs = list(inputs), list(outputs)
        self._position = {node: i for i, node in enumerate(nodes)}
        self.computation = Computation(list(inputs.values()), [(expr, y.form) for y, expr in outputs.items()])
        self.run = self.computation.run

    def explain(self) -> list[StepInfo]:
        return [self._describe(stage) for stage in self.computation.executable.stages]

    def _describe(self, stage: Stage) -> StepInfo:
        head, terms = stage.group.head, stage.group.terms
        nodes = sorted({term.node for term in terms if term.node}, key=self._position.__getitem__)
        algorithm, detail, work = FUSED, "", stage.group.size * len(terms)
        if head and head.kind == ex.CALL and head.node:
            algorithm, detail, work = DEFINITION, head.detail[1], head.node.work
        elif head and head.kind == ex.KERNEL:
            algorithm, detail, work = head.detail.algorithm, *head.detail.summary
        elif head:
            algorithm, work = "TRANSPOSE", 0
        layouts = {"channels-last" if head and head.kind == ex.KERNEL and head.detail.columns else ""}
        return StepInfo(
            tuple(node.call.definition.type for node in nodes),
            tuple(node.call.outputs[0] for node in nodes),
            algorithm,
            detail,
            "".join(layouts),
            sum(buffer.nbytes for buffer in stage.writes),
            work,
        )

    def profile(self, inputs: Sequence[Value]) -> tuple[list[Value], list[float]]:
        seconds: list[float] = []
        return self.computation.run(inputs, seconds), seconds


@lru_cache(maxsize=256)
def row_major(form: Form) -> Computation:
    """The copy of a value out of its private layout."""
    kind = form.type
    source = Expr(ex.INPUT, None, (), kind.size, kind.dtype, None)
    xp = Tracer(CpuLowering())
    copy = Symbolic(xp, source, kind.shape, form.strides).dense().expr
    return Computation(
        [source], [(xp.copy_of(source.whole) if copy is source else copy, form_of(kind.shape, kind.dtype))]
    )
