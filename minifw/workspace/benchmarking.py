"""Timing a created net."""

import time
from dataclasses import replace
from statistics import fmean

from minifw.backends import backend_for
from minifw.planner.backend import StepInfo
from minifw.workspace.explaining import Explanation
from minifw.workspace.running import RunningNet


def seconds_per_run(net: RunningNet, runs: int) -> float:
    backends = [backend_for(device) for device in {call.device for call in net.program.calls}]

    def now() -> float:
        for backend in backends:
            backend.synchronize()
        return time.perf_counter()

    start = now()
    for _ in range(runs):
        net.run()
    return (now() - start) / runs


def profile(net: RunningNet, runs: int) -> Explanation:
    """The steps of the last of some runs, each with its mean time."""
    profiles: list[list[StepInfo]] = [[] for _ in range(runs)]
    for steps in profiles:
        net.run(steps)
    alike = [steps for steps in profiles if [x.outputs for x in steps] == [x.outputs for x in profiles[-1]]]
    return Explanation(
        replace(samples[-1], seconds=fmean(step.seconds or 0 for step in samples))
        for samples in zip(*alike, strict=True)
    )


def seconds_per_operator(net: RunningNet, steps: list[StepInfo]) -> list[float]:
    """Each operator's share of the steps' times. Operators that are fused into one step share its time equally."""
    calls = net.program.calls
    positions: dict[tuple[str, str], list[int]] = {}
    for i, call in enumerate(calls):
        positions.setdefault((call.definition.type, "".join(call.outputs[:1])), []).append(i)
    seconds = [0.0] * len(calls)
    for step in steps:
        keys = zip(step.operators, step.outputs or [""], strict=False)
        covered = [i for key in keys for i in positions.get(key, ())]
        for i in covered:
            seconds[i] += (step.seconds or 0) / len(covered)
    return seconds
