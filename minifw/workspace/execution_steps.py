"""Running a `PlanDef`, which is Caffe2's list of execution steps.

A running step is a generator that pauses after each net, and where a net would wait for a queue. Concurrent steps
take turns at those pauses, so a plan gives the same result every time, and each net has all the cores.
"""

import itertools
import time
from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing
from typing import Protocol

import numpy as np

from minifw import core, tuning
from minifw.proto.caffe2_pb2 import ExecutionStep, NetDef, PlanDef
from minifw.proto.nets import MAX_NESTING
from minifw.refusals import suggest
from minifw.workspace.blob import Blob
from minifw.workspace.running import RunningNet

MAX_INSTANCES = 1 << 16
"""Of one step at a time. Each is a generator."""

Turns = Generator[bool, None, None]
"""At each pause, whether a net has run."""


class Host(Protocol):
    """The workspace that a `PlanDef` runs in."""

    def find(self, name: str) -> Blob | None: ...
    def create_net(self, net: NetDef, overwrite: bool) -> RunningNet: ...
    def child(self) -> "Host": ...


def _check_limits(plan: PlanDef) -> None:
    level = [(step, 1) for step in plan.execution_step]
    for _ in range(MAX_NESTING):
        level = [
            (part, count * max(step.num_concurrent_instances, 1)) for step, count in level for part in step.substep
        ]
        if (most := max((count for _, count in level), default=1)) > MAX_INSTANCES:
            raise RuntimeError(f"plan {plan.name!r} runs {most} instances of a step; the limit is {MAX_INSTANCES}")
    if level:
        raise RuntimeError(f"plan {plan.name!r} nests its steps more than {MAX_NESTING} deep")


def run_plan(ws: Host, plan: core.Plan | core.ExecutionStep | PlanDef) -> None:
    if isinstance(plan, core.ExecutionStep):
        plan = core.Plan(plan)
    message = plan.Proto() if isinstance(plan, core.Plan) else plan
    _check_limits(message)
    runner = _Runner(message, ws)
    for step in message.execution_step:
        with closing(runner.step(step)) as turns:
            idle = 0
            for has_run in turns:
                idle = 0 if has_run else idle + 1
                if idle > tuning.BUSY_PLAN_TURNS:  # only another thread can help now
                    time.sleep(tuning.PLAN_SLEEP_SECONDS)


def _in_turn(steps: Iterable[Turns]) -> Turns:
    with ExitStack() as stack:  # if one fails, those that wait in the middle of a net undo it
        for turn in itertools.zip_longest(*(stack.enter_context(closing(step)) for step in steps)):
            yield any(turn)


class _Runner:
    def __init__(self, plan: PlanDef, ws: Host) -> None:
        self.plan = plan
        self.ws = ws
        self.definitions = {net.name: net for net in plan.network}
        self.created: dict[str, RunningNet] = {}

    def net(self, name: str) -> Turns:
        if name not in self.created:
            if name not in self.definitions:
                raise RuntimeError(f"plan {self.plan.name!r} has no net {name!r}{suggest(name, self.definitions)}")
            self.created[name] = self.ws.create_net(self.definitions[name], overwrite=True)
        for _ in self.created[name].run_in_turns():
            yield False
        yield True

    def step(self, step: ExecutionStep) -> Turns:
        if step.criteria_network:
            raise RuntimeError(f"step {step.name!r}: criteria_network is not supported; use should_stop_blob")
        if step.network and step.substep:
            raise RuntimeError(f"step {step.name!r} has both nets and substeps")
        reporters = [substep for substep in step.substep if substep.HasField("run_every_ms")]
        if step.report_net:
            reporters.append(ExecutionStep(network=[step.report_net], run_every_ms=1000 * step.report_interval))
        runner = _Runner(self.plan, self.ws.child()) if step.create_workspace else self
        last_reports = [time.monotonic()] * len(reporters)
        for has_run in runner.loop(step):
            for i, reporter in enumerate(reporters):
                if time.monotonic() - last_reports[i] >= reporter.run_every_ms / 1000:
                    yield from runner.step(reporter)
                    last_reports[i] = time.monotonic()
            yield has_run
        for reporter in reporters:
            yield from runner.step(reporter)

    def loop(self, step: ExecutionStep) -> Turns:
        substeps = [substep for substep in step.substep if not substep.HasField("run_every_ms")]
        if not step.network and not substeps:
            return
        counted = step.HasField("num_iter") or step.only_once or not step.should_stop_blob
        count = step.num_iter if step.HasField("num_iter") and not step.only_once else 1
        for _ in range(count) if counted else itertools.count():
            parts = [*map(self.net, step.network), *map(self.step, substeps)]
            if substeps and (step.concurrent_substeps or step.num_concurrent_instances > 1):
                parts = [_in_turn(map(self.step, substeps * max(step.num_concurrent_instances, 1)))]
            for part in parts:
                yield from part
                if self.should_stop(step):
                    return

    def should_stop(self, step: ExecutionStep) -> bool:
        if not (name := step.should_stop_blob):
            return False
        if (blob := self.ws.find(name)) is None or blob.content is None:
            if not any(name in op.output for net in self.plan.network for op in net.op):
                raise RuntimeError(f"step {step.name!r} stops on the blob {name!r}, which no net of the plan writes")
            return False
        if (flag := np.asarray(blob.fetch())).dtype != bool or flag.size != 1:
            raise RuntimeError(f"stop blob {name!r} must hold one bool; got {flag.dtype} {flag.shape}")
        return bool(flag.item())
