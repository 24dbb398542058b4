"""Plans for serving, which know no names and no weights. Equal segments share them, in a process and on disk."""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple, NoReturn, cast

import numpy as np

from minifw import tuning
from minifw.backends.cpu.backend import CpuBackend
from minifw.backends.interface import Run, Runner, Saved
from minifw.backends.registry import backend_for
from minifw.backends.values import Value
from minifw.codegen import disk_cache
from minifw.ops.errors import OperatorError
from minifw.runtime.graph import Call, Tensor
from minifw.runtime.int8_values import MarkingRunner, Marks
from minifw.runtime.plan import Plan
from minifw.runtime.segment import Graph, PlanCache
from minifw.system.devices import CPU
from minifw.tensor_types import TensorType

MAX_STORED_OPERATOR_BYTES = 1 << 10
"""A larger operator holds weights in its arguments, and those never go into the cache."""


class SharedPlan(NamedTuple):
    runner: Runner
    reads: list[int]
    """Which of the segment's inputs and random keys the runner takes."""
    known: dict[int, TensorType]
    """By position, the wanted outputs that planning found. The runner gives the others."""

    def bind(self, inputs: Sequence[Value], varying: Sequence[int]) -> Run:
        """A function of only the inputs at `varying`. The others stay as they are in `inputs`."""
        positions = {i: k for k, i in enumerate(self.reads)}
        return self.runner.bind([inputs[i] for i in self.reads], [positions.get(i) for i in varying])


def make_plan(graph: Graph, outputs: Sequence[Tensor], compiled: bool) -> SharedPlan:
    known = {i: y.type for i, y in enumerate(outputs) if y.type.value is not None and y.device == CPU}
    plan = Plan(graph.nodes, graph.inputs, [y for i, y in enumerate(outputs) if i not in known], compiled)
    runner, reads = plan.runner or (plan, list(range(len(graph.inputs))))
    return SharedPlan(runner, reads, known)


def _source_digest() -> str:
    root = os.path.dirname(os.path.dirname(__file__))
    files = sorted(os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names)
    stamps = [(path, (status := os.stat(path)).st_mtime_ns, status.st_size) for path in files if path.endswith(".py")]
    return hashlib.sha256(f"{sys.version} {np.__version__} {stamps}".encode(errors="replace")).hexdigest()


SOURCE_DIGEST = _source_digest()
"""It changes with the version of Python or NumPy, and with any file of this package. It is taken on import, so that a
process that outlives an upgrade does not store its plans as the new version's."""


def refuse_data(_: object) -> NoReturn:
    raise OperatorError("the data was refused")


def _cpu() -> CpuBackend:
    return cast(CpuBackend, backend_for(CPU))


def _restored(saved: Saved, marks: Marks) -> Runner | None:
    runner = _cpu().restore(saved, refuse_data)
    return MarkingRunner(runner, marks) if runner and marks else runner


class SharedPlans:
    """The newest plans of all segments with one structure, for the same choice of weights and of outputs."""

    def __init__(self, structure: bytes, calls: Sequence[Call]) -> None:
        self._structure = structure
        self._plans = PlanCache[SharedPlan](tuning.MAX_SHARED_PLANS)
        self._may_be_stored = all(
            call.device == CPU and call.op.is_built_in and call.definition.ByteSize() <= MAX_STORED_OPERATOR_BYTES
            for call in calls
        )

    def get(self, sizes: Hashable, make: Callable[[], SharedPlan]) -> SharedPlan:
        """`sizes` is made of tuples, numbers, strings and bytes. It tells the varying inputs apart."""
        key = _cpu().conditions(), sizes
        return self._plans.get(key) or self._plans.add(key, partial(self._find, key, make))

    def _find(self, key: Hashable, make: Callable[[], SharedPlan]) -> SharedPlan:
        if not self._may_be_stored:
            return make()
        name = "plan-" + hashlib.sha256(self._structure + f"{SOURCE_DIGEST} {key}".encode()).hexdigest()
        if content := disk_cache.read(name, "plans"):
            saved, marks, reads, known = pickle.loads(content)  # from the user's own folder, like the machine code
            if runner := _restored(saved, marks):
                return SharedPlan(runner, reads, known)
        plan = make()
        if not (saved := plan.runner.saved()):
            return plan
        marks = plan.runner.marks if isinstance(plan.runner, MarkingRunner) else {}
        disk_cache.write(name, pickle.dumps((saved, marks, plan.reads, plan.known)), "plans")
        return plan._replace(runner=_restored(saved, marks) or plan.runner)  # which frees the expressions
