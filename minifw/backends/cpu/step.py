"""The plan step that runs a stretch of a net on compiled kernels."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np

from minifw.backends.cpu.computation import Computation
from minifw.backends.cpu.lowering import CpuLowering
from minifw.backends.cpu.memory import Leased
from minifw.codegen import target
from minifw.ops.types import FLOAT32
from minifw.planner import expressions as ex
from minifw.planner.backend import Backends, Bound, StepInfo
from minifw.planner.expressions import Expr
from minifw.planner.graph import Node, Tensor
from minifw.planner.groups import Group
from minifw.planner.locks import planning
from minifw.planner.plan import Plan
from minifw.planner.symbolic import Symbolic
from minifw.planner.tracer import Tracer
from minifw.planner.tracing import trace
from minifw.planner.values import Form, Value, form_of

T = TypeVar("T")


class NativeStep:
    def __init__(self, nodes: Sequence[Node], wanted: Collection[Tensor], backends: Backends) -> None:
        inputs, outputs, checks = trace(nodes, wanted, CpuLowering(nodes))
        self.inputs, self.outputs = list(inputs), list(outputs)
        self._position = {node: i for i, node in enumerate(nodes)}
        results = [(expr, y.form) for y, expr in outputs.items()] + [(flag, form_of((), FLOAT32)) for flag in checks]
        self.computation, self._backends = Computation(list(inputs.values()), results), backends
        if not checks:
            self.run = self.computation.run  # type: ignore[method-assign]

    def run(self, inputs: Sequence[Value], seconds: list[float] | None = None) -> Sequence[Value]:
        results = self.computation.run(inputs, seconds)
        if any(flag.data for flag in results[len(self.outputs) :]):
            Plan(list(self._position), self.inputs, [], self._backends, tuned=False).run(inputs)
        return results[: len(self.outputs)]

    def bind(self, inputs: Sequence[Value], varying: Sequence[int]) -> Bound | None:
        return self.computation.bind(inputs, varying) if self.run == self.computation.run else None

    def _by_group(self, items: Sequence[T]) -> dict[Group, list[T]]:
        """One item for each stage, with those of a group's slices together."""
        found: dict[Group, list[T]] = {}
        for stage, item in zip(self.computation.executable.stages, items, strict=True):
            found.setdefault(stage.group, []).append(item)
        return found

    def explain(self) -> list[StepInfo]:
        by_group = self._by_group(self.computation.executable.stages)
        return [stages[0].describe(self._position) for stages in by_group.values()]

    def profile(self, inputs: Sequence[Value]) -> tuple[Sequence[Value], list[float]]:
        seconds: list[float] = []
        return self.run(inputs, seconds), [sum(times) for times in self._by_group(seconds).values()]


@lru_cache(maxsize=256)
def _copier(form: Form, _: target.Target) -> Computation:
    shape, bits = form.type.shape, np.dtype(f"u{form.type.dtype.itemsize}")
    xp, source = Tracer(CpuLowering()), Expr(ex.INPUT, None, (), form.type.size, bits, None)
    copy = Symbolic(xp, source, shape, form.strides).dense().expr
    result = xp.copy_of(source.whole) if copy is source else copy
    with planning:
        return Computation([source], [(result, form_of(shape, form.type.dtype))])


def row_major(value: Value) -> Leased:
    """A copy, out of any private layout."""
    return _copier(value.form, target.current()).run([value])[0]
