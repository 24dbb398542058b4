"""From expressions to stages: fused groups with the addresses of their arrays. Each back end makes jobs of them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from minifw.codegen.kernel import Address, Buffer
from minifw.ops.context import Array, ArrayModule
from minifw.ops.types import DType, Shape
from minifw.planner import expressions as ex
from minifw.planner.backend import DEFINITION, StepInfo
from minifw.planner.definitions import Definition
from minifw.planner.expressions import Expr, View
from minifw.planner.formula import BoundFormula, formula_of
from minifw.planner.fusion import fuse
from minifw.planner.graph import Node
from minifw.planner.groups import Group

ARENA_SLOT = 2
"""In a run's table of bases. The slots before it are the back end's own; data, inputs and outputs follow it."""


def resolve(address: Address, bases: Sequence[int]) -> int:
    return bases[address.buffer.slot] + address.buffer.start + address.offset * address.dtype.itemsize


class Slice(NamedTuple):
    """One of so many equal `parts` of the batch. The `inner` arrays exist only a slice at a time."""

    number: int = 0
    parts: int = 1
    inner: Collection[Expr] = ()

    def offset(self, dims: ex.Dims) -> int:
        """Where this slice starts in a walk, whose outermost dimension includes the batch."""
        return self.number * (dims[0][0] // self.parts) * dims[0][1] if self.number else 0


@dataclass(eq=False)
class Stage:
    """A group's work on one of `parts` slices of the batch: a loop, a kernel, a transpose or a definition's call."""

    group: Group
    parts: int = 1
    inputs: list[Address] = field(default_factory=list)
    """The arguments of the group's head."""
    operands: list[Address] = field(default_factory=list)
    stores: list[Address] = field(default_factory=list)
    totals: list[Address] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    """For a call, which of the definition's outputs each store takes."""
    temporaries: list[Buffer] = field(default_factory=list)
    """In the arena, from the stage's first job to its last."""

    @property
    def kind(self) -> str:
        return self.group.head.kind if self.group.head else ex.ELEMENTWISE

    @cached_property
    def bound(self) -> BoundFormula:
        """Of a loop, or of a kernel's epilogue."""
        return formula_of(self.group)

    @property
    def reads(self) -> list[Buffer]:
        return [x.buffer for x in (*self.inputs, *self.operands)]

    @property
    def writes(self) -> list[Buffer]:
        return [x.buffer for x in (*self.stores, *self.totals)] + self.temporaries

    def temporary(self, dtype: DType, size: int) -> Address:
        self.temporaries.append(Buffer(size * dtype.itemsize, ARENA_SLOT))
        return self.temporaries[-1].pointer(dtype)

    def describe(self, position: Mapping[Node, int]) -> StepInfo:
        """The line of `Explain` for all the slices of its group. `position` orders the operators."""
        head, terms = self.group.head, self.group.terms
        nodes = sorted({term.node for term in terms if term.node}, key=position.__getitem__)
        algorithm, detail, layout, work = "FUSED", "", "", self.group.size * len(terms)
        if head and head.kind == ex.CALL and head.node:
            algorithm, detail, work = DEFINITION, head.detail[1], head.node.work
        elif head and head.kind == ex.KERNEL:
            algorithm, (detail, work) = head.detail.algorithm, head.detail.summary
            layout = "channels-last" if head.detail.columns and not hasattr(head.detail, "image") else ""
        elif head:
            algorithm, work = "TRANSPOSE", 0
        return StepInfo(
            tuple(node.call.definition.type for node in nodes),
            tuple(node.call.outputs[0] for node in nodes),
            algorithm,
            detail if self.parts == 1 else f"{detail} in {self.parts} slices".strip(),
            layout,
            sum(buffer.nbytes for buffer in self.writes),
            work,
        )


Viewer = Callable[[Address, Sequence[int], Shape, Shape | None, bool], Array]
"""Gives the array at an address, from a run's bases, its shape and strides, and whether it will be written."""


def definition_call(stage: Stage, xp: ArrayModule, view: Viewer) -> Callable[[Sequence[int]], None]:
    """The definition reads the arrays where they are, and its results are copied to their places."""
    call = stage.group.head
    assert call and call.node
    definition, layouts = Definition(call.node), zip(stage.inputs, call.detail[0], strict=True)
    inputs = [(x + offset, shape, strides) for x, (shape, strides, offset) in layouts]

    def run(bases: Sequence[int]) -> None:
        arrays = [view(x, bases, shape, strides, False) for x, shape, strides in inputs]
        try:
            results = definition(xp, arrays)
        except Exception as problem:
            definition.fail(problem)
        for i, y in zip(stage.results, stage.stores, strict=True):
            view(y, bases, definition.types[i].shape, None, True)[...] = xp.asarray(results[i])

    return run


Slicer = Callable[[Sequence[Group], Collection[Expr]], Iterable[tuple[Group, Slice]]]
"""Gives each group once for each of its slices. It is told which arrays must exist as a whole."""


class Schedule:
    """The stages that compute `outputs`. Arrays between them are in the arena, where they have no place yet."""

    def __init__(self, inputs: Sequence[Expr], outputs: Sequence[Expr], slicer: Slicer | None = None) -> None:
        groups = fuse(set(outputs), set(inputs))
        data = list(dict.fromkeys(v.expr for group in groups for v in group.reads() if v.expr.kind == ex.DATA))
        self.data = [expr.detail for expr in data]
        """NumPy arrays that the definitions made as they were traced."""
        self.stages: list[Stage] = []
        slots = enumerate([*data, *inputs, *outputs], ARENA_SLOT + 1)
        self._fixed = {expr: Buffer(expr.size * expr.dtype.itemsize, slot) for slot, expr in slots}
        self._buffers = dict(self._fixed)
        self._wholes = {x.expr: g.head for g in groups if g.head and g.head.kind == ex.ASSEMBLE for x in g.head.args}
        self._calls: dict[Expr, Stage] = {}
        for group, part in slicer(groups, self._fixed) if slicer else ((group, Slice()) for group in groups):
            self._add(group, part)

    def _target(self, expr: Expr, part: Slice) -> Address:
        home, (dims, offset) = self._wholes.get(expr, expr), expr.detail if expr.kind == ex.PLACE else expr.whole[1:]
        inner = expr in part.inner
        if home not in self._buffers or (home is expr and expr not in self._fixed and (inner or not part.number)):
            self._buffers[home] = Buffer(home.size * home.dtype.itemsize // (part.parts if inner else 1), ARENA_SLOT)
        return self._buffers[home].pointer(expr.dtype, 0 if inner else offset + part.offset(dims))

    def _source(self, view: View, part: Slice) -> Address:
        expr = view.expr
        if expr not in self._buffers:  # a constant that a definition or a kernel reads
            copy = Expr(ex.ELEMENTWISE, "copy", (expr.whole,), 1, expr.dtype, expr.node)
            self._add(Group(None, 1, {copy: None}, [copy]), Slice())
            self._buffers[expr] = self._buffers[copy]
        start = 0 if expr in part.inner else part.offset(view.dims)
        return self._buffers[expr].pointer(expr.dtype, view.offset + start)

    def _add(self, group: Group, part: Slice) -> None:
        head, stage = group.head, Stage(group, part.parts)
        if not group.terms or stage.kind == ex.ASSEMBLE:
            return
        if head and head.kind == ex.RESULT:
            call = self._calls[head.args[0].expr]
            call.results.append(head.detail)
            call.stores.append(self._target(head, part))
            return
        if head:  # only its first argument has the batch
            stage.inputs = [self._source(view, Slice() if i else part) for i, view in enumerate(head.args)]
        if head and head.kind == ex.CALL:
            self._calls[head] = stage
        elif head and head.kind == ex.TRANSPOSE:
            stage.stores = [self._target(head, part)]
        else:
            stage.operands = [self._source(view, part) for view in stage.bound.operands]
            stage.stores = [self._target(expr, part) for expr in stage.bound.stores]
            stage.totals = [self._target(expr, part) for expr in stage.bound.reductions]
        self.stages.append(stage)
