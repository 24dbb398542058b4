"""Giving each stored expression a buffer, and each stage the addresses of what it reads and writes.

Data, inputs and outputs get a slot each in a run's table of bases, in that order. All else is in the arena, where it
has no place until `arena.py` gives it one.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from numpy.typing import NDArray

from minifw.codegen.kernel import ARENA_SLOT, Address, Buffer
from minifw.compiler.ir.expressions import Assemble, Data, Expr, Fallback, Place, Result, View, copy_of
from minifw.compiler.ir.sink import Sink
from minifw.compiler.ir.stage import WHOLE_BATCH, Phases, Slice, Stage, last_readers
from minifw.compiler.ir.walks import Dims, in_order
from minifw.compiler.passes.formulas import BoundFormula, formula_of


class Addressed(NamedTuple):
    stages: list[Stage]
    data: list[NDArray[Any]]
    """The arrays of the `Data` expressions, in the order of their slots."""


def _walk(stored: Expr) -> tuple[Dims, int]:
    """Where a store writes in its buffer."""
    return (stored.dims, stored.offset) if isinstance(stored, Place) else (in_order(stored.size), 0)


def _in_place(loops: Sequence[Stage], bounds: Sequence[BoundFormula]) -> list[tuple[Buffer, Buffer]]:
    """For one stage's loops: each store, with the operands that are read only at its position, and by no later loop."""
    reads = [
        (number, view, x.buffer)
        for number, (loop, bound) in enumerate(zip(loops, bounds, strict=True))
        for view, x in zip(bound.operands, loop.sink.operands, strict=True)
    ]
    last_read = {buffer: number for number, _, buffer in reads}
    elsewhere = {x.buffer for loop in loops for x in loop.inputs} | {
        buffer for _, view, buffer in reads if not view.is_whole
    }
    in_step = [(view.expr.size, buffer) for _, view, buffer in reads if buffer not in elsewhere]
    return [
        (store.buffer, buffer)
        for number, (loop, bound) in enumerate(zip(loops, bounds, strict=True))
        for expr, store in zip(bound.stores, loop.sink.stores, strict=True)
        for size, buffer in in_step
        if (size, buffer.nbytes) == (expr.size, store.buffer.nbytes)
        and last_read[buffer] <= number
        and not isinstance(expr, Place)
    ]


class _Addresses:
    def __init__(self, stages: Sequence[Stage], with_slots: Sequence[Expr]) -> None:
        self.stages: list[Stage] = []
        self._fixed = {expr: Buffer(expr.nbytes, slot) for slot, expr in enumerate(with_slots, ARENA_SLOT + 1)}
        self._buffers = dict(self._fixed)
        wholes = [stage.head for stage in stages if isinstance(stage.head, Assemble)]
        self._homes: dict[Expr, Expr] = {place.expr: whole for whole in wholes for place in whole.args}
        self._inner: Collection[Expr] = ()
        """The arrays between the phases that are being addressed."""
        self._fallbacks: dict[Expr, Stage] = {}
        self._formula_of = cache(formula_of)

    def _target(self, expr: Expr, part: Slice) -> Address:
        """An expression that is computed a second time gets a second buffer, so that the first can go early."""
        home = self._homes.get(expr, expr)
        is_inner = expr in part.inner
        has_memory = expr in self._fixed or expr in self._inner
        starts_anew = home is expr and not has_memory and (is_inner or part.number == 0)
        if home not in self._buffers or starts_anew:
            self._buffers[home] = Buffer(home.nbytes // (part.parts if is_inner else 1), ARENA_SLOT)
        dims, offset = _walk(expr)
        return self._buffers[home].pointer(expr.dtype, 0 if is_inner else offset + part.offset(dims))

    def _source(self, view: View, part: Slice) -> Address:
        expr = view.expr
        if expr not in self._buffers:  # a constant that a head reads
            copy = copy_of(expr.whole, expr.label)
            self.add(Stage.of_one(copy))
            self._buffers[expr] = self._buffers[copy]
        start = 0 if expr in part.inner else part.offset(view.dims)
        return self._buffers[expr].pointer(expr.dtype, view.offset + start)

    def _sink(self, stage: Stage, bound: BoundFormula) -> Sink:
        return Sink(
            bound.formula,
            stage.size,
            walks=[view.dims for view in bound.operands] + [_walk(expr)[0] for expr in bound.stores],
            operands=[self._source(view, stage.part) for view in bound.operands],
            parameters=bound.parameters,
            stores=[self._target(expr, stage.part) for expr in bound.stores],
            reduced=bound.reductions[0].axes if bound.reductions else None,
            totals=[self._target(expr, stage.part) for expr in bound.reductions],
        )

    def _inputs(self, stage: Stage) -> list[Address]:
        args = stage.head.args if stage.head else ()
        return [self._source(view, WHOLE_BATCH if i else stage.part) for i, view in enumerate(args)]

    def _loop(self, stage: Stage) -> Stage:
        return replace(stage, inputs=self._inputs(stage), sink=self._sink(stage, self._formula_of(stage.whole)))

    def _with_phases(self, stage: Stage, phases: Phases) -> Stage:
        """An inner array takes the scratch memory of one that its own loop is the last to read."""
        last_reader = last_readers(phases.stages)
        inner: dict[Expr, Buffer] = {}
        for i, phase in enumerate(phases.stages):
            rows, longest = phases.rows_of(phase)
            ending = [x for x in inner if not phase.head and x.size == phase.size and last_reader.get(x) == i]
            for expr in phase.stores:
                if expr not in stage.stores:
                    old = next((x for x in ending if (x.size, x.dtype) == (expr.size, expr.dtype)), None)
                    inner[expr] = inner[old] if old else Buffer(expr.nbytes // rows * longest, per_thread=True)
                    ending = [x for x in ending if x is not old]
        self._buffers.update(inner)
        self._inner = inner
        addressed = [self._loop(phase) for phase in phases.stages]
        self._inner = {}
        return replace(stage, phases=phases._replace(stages=addressed))

    def add(self, stage: Stage) -> None:
        head = stage.head
        if not stage.terms or isinstance(head, Assemble):
            return
        if isinstance(head, Result):  # its fallback stores it
            fallback = self._fallbacks[head.args[0].expr]
            fallback.stores.append(head)
            fallback.sink.stores = [*fallback.sink.stores, self._target(head, stage.part)]
            return
        if isinstance(head, Fallback):
            self._fallbacks[head] = addressed = Stage(head, stage.size, stage.terms, [], inputs=self._inputs(stage))
        else:
            addressed = self._with_phases(stage, stage.phases) if stage.phases else self._loop(stage)
            addressed.in_place = _in_place(addressed.loops, [self._formula_of(loop.whole) for loop in stage.loops])
        self.stages.append(addressed)


def assign_addresses(stages: Sequence[Stage], inputs: Sequence[Expr], outputs: Sequence[Expr]) -> Addressed:
    """An `Assemble` or a `Result` only names memory that other stages write, so their own stages go."""
    read = (view.expr for stage in stages for view in stage.reads)
    data = list(dict.fromkeys(expr for expr in read if isinstance(expr, Data)))
    addresses = _Addresses(stages, [*data, *inputs, *outputs])
    for stage in stages:
        addresses.add(stage)
    return Addressed(addresses.stages, [expr.array for expr in data])
