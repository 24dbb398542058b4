"""Running one operator on a number of ids that changes from run to run, with no new plan and no new code.

A kernel of the back end takes the number as it runs, and serves all that need the same room, since a shape rule treats
them alike. If there is none, or it declines the data, the definition runs, and refuses what is wrong.
"""

import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from minifw import tuning
from minifw.backends.interface import Attempt, Backend, Executable, RaggedKernel, Run, room_for, with_fixed
from minifw.backends.stage_info import DEFINITION, StageInfo
from minifw.backends.values import Value
from minifw.compiler.trace.primitives.ragged import ReduceBags, StepRows, per_id_inputs
from minifw.ops.context import NewRows
from minifw.runtime.graph import Node, Tensor
from minifw.runtime.inferring import infer_node
from minifw.runtime.row_updates import NO_PERMIT, Permit, RowUpdate, renew
from minifw.system.devices import CPU
from minifw.tensor_types import INT64

_form = attrgetter("form")

T = TypeVar("T")


def _old_rows(backend: Backend, attempt: Attempt, output: int, indices: Value, size: int) -> NewRows | None:
    """A row that took several steps was as its first one found it."""
    if not attempt.succeeded:
        return None
    rows, firsts = np.unique(backend.download(indices).ravel().astype(INT64) % size, return_index=True)
    return NewRows(rows, attempt.outputs[output].data[firsts])


class _Choice(NamedTuple):
    runner: RaggedKernel | RowUpdate
    ids: int = 0


def _remember(known: dict[Hashable, T], key: Hashable, item: T) -> T:
    if len(known) >= tuning.REMEMBERED_COUNTS:
        known.clear()
    known[key] = item
    return item


class Ragged(Executable):
    """It takes inputs of any forms. `explain` describes the newest, which at first are those of `node`.

    Unless it is `compiled`, it runs the definition.
    """

    def __init__(self, node: Node, compiled: bool) -> None:
        self._compiled = compiled and DEFINITION not in node.call.engines
        self._call = call = node.call
        self._backend: Backend = RowUpdate(node).backend
        self._primitive = call.op.ragged_primitive
        roles = self._primitive.roles if self._primitive else ()
        self._per_id = per_id_inputs(roles)
        self._id_axes = 1 if [roles[i] for i in self._per_id] == ["X"] else None
        """The first axes of the first of those inputs, whose sizes give the number of ids. None is all."""
        self._kernels: dict[Hashable, RaggedKernel | str] = {}
        """By the room for the ids, and the forms without their number."""
        self._choices: dict[Hashable, _Choice] = {}
        """By the forms."""
        self._newest = node, self._kernel_of(node)

    def _node(self, inputs: Sequence[Value]) -> Node:
        pairs = zip(self._call.inputs, inputs, strict=True)
        return infer_node(self._call, {name: Tensor(name, x.form.type, x.form.device) for name, x in pairs})

    def _kernel_of(self, node: Node) -> RaggedKernel | str:
        """Or else what there is no kernel for. That is empty if the definition was asked for."""
        if not self._compiled:
            return ""
        if self._primitive is None:
            return "a number of ids that may change"
        inputs = [x.type for x in node.inputs]
        outputs = [y.type for y in node.outputs]
        if not all(x.size for x in (*inputs, *outputs)):
            return "an empty blob"
        return self._backend.ragged_kernel(self._primitive, inputs, outputs)

    def _choose(self, inputs: Sequence[Value]) -> _Choice:
        kernel, ids = self._shared_kernel(inputs) if self._per_id else ("", 0)
        choice = _Choice(RowUpdate(self._node(inputs))) if isinstance(kernel, str) else _Choice(kernel, ids)
        return _remember(self._choices, tuple(map(_form, inputs)), choice)

    def _shared_kernel(self, inputs: Sequence[Value]) -> tuple[RaggedKernel | str, int]:
        """With the number of ids."""
        forms: list[Any] = list(map(_form, inputs))
        ids = prod(forms[self._per_id[0]].type.shape[: self._id_axes])
        for i in self._per_id:
            x = forms[i].type
            if x.shape[:1] == (ids,):
                forms[i] = x.shape[1:], x.dtype, forms[i].device
        key = (room_for(ids), *forms)
        if (kernel := self._kernels.get(key)) is None:
            node = self._node(inputs)
            kernel = _remember(self._kernels, key, self._kernel_of(node))
            self._newest = node, kernel
        return kernel, ids

    def run(self, inputs: Sequence[Value], permit: Permit = NO_PERMIT) -> Sequence[Value]:
        kernel, ids = self._choices.get(tuple(map(_form, inputs))) or self._choose(inputs)
        if type(kernel) is RowUpdate:  # `isinstance` of a protocol takes a microsecond
            return kernel.run(inputs, permit)
        attempt = kernel.attempt(ids)
        given = [self._backend.adopt(x.data) if x.form.strides else x for x in inputs]
        outputs = attempt.outputs
        if isinstance(self._primitive, StepRows):
            outputs = self._claim_tables(self._primitive, attempt, given, permit)
        return outputs if attempt.run(given) else RowUpdate(self._node(inputs)).run(inputs, permit)

    def bind(self, inputs: Sequence[Value], varying: Sequence[int | None]) -> Run:
        """A reduction works on the arrays of a `Predictor`'s caller, with no copies."""
        fixed: list[Any] = [None if i in varying else self._aligned(x) for i, x in enumerate(inputs)]
        careful = with_fixed(self.run, fixed, varying)
        if not isinstance(self._primitive, ReduceBags):
            return careful
        slots = [(k, i) for k, i in enumerate(varying) if i is not None]

        def run(given: Sequence[Value]) -> Sequence[Value]:
            values = fixed.copy()
            for k, i in slots:
                values[i] = given[k]
            kernel, ids = self._choices.get(tuple(map(_form, values))) or self._choose(values)
            return (type(kernel) is not RowUpdate and kernel.serve(values, ids)) or careful(given)

        return run

    def _aligned(self, weight: Value) -> Value:
        """One that NumPy made starts within a cache line, so that each of its rows would take a line more."""
        x = weight.form.type
        is_small = weight.form.device == CPU and x.dtype.kind == "f" and x.nbytes <= tuning.ALIGNED_TABLE_BYTES
        return self._backend.upload(weight.data) if is_small else weight

    def _claim_tables(self, steps: StepRows, attempt: Attempt, given: list[Value], permit: Permit) -> list[Value]:
        """Put a copy in the place of each table that the kernel may not overwrite. Returns the operator's outputs."""
        backend = self._backend
        indices = given[steps.roles.index("indices")]
        outputs = list(attempt.outputs)
        for output, position in enumerate(steps.tables):
            if position is None:
                continue
            table = given[position]
            if given.count(table) == 1 and (log := permit.log_for(backend, given, position)):
                size = table.form.type.shape[0]
                log.note(backend, table, partial(_old_rows, backend, attempt, output, indices, size))
                renew(table)
            else:
                given[position] = backend.upload(table.data)
            outputs[output] = given[position]
        return outputs

    def explain(self) -> list[StageInfo]:
        node, kernel = self._newest
        [line] = RowUpdate(node).explain()
        if not isinstance(kernel, str):
            return [replace(line, algorithm="FUSED", detail=kernel.detail)]
        return [replace(line, detail=f"{line.operators[0]} has no compiled kernel for {kernel}") if kernel else line]

    def profile(self, inputs: Sequence[Value], permit: Permit = NO_PERMIT) -> tuple[Sequence[Value], list[float]]:
        start = time.perf_counter()
        outputs = self.run(inputs, permit)
        self._backend.synchronize()
        return outputs, [time.perf_counter() - start]
