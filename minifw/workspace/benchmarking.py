"""Timing a created net."""

import time
from dataclasses import replace
from statistics import fmean

from minifw.backends.registry import backend_for
from minifw.backends.stage_info import StageInfo
from minifw.workspace.explaining import Explanation
from minifw.workspace.running import RunningNet


def seconds_per_run(net: RunningNet, runs: int) -> float:
    backends = [backend_for(device) for device in {call.device for call in net.calls}]

    def now() -> float:
        for backend in backends:
            backend.synchronize()
        return time.perf_counter()

    start = now()
    for _ in range(runs):
        net.run()
    return (now() - start) / runs


def profile(net: RunningNet, runs: int) -> Explanation:
    """The stages of the last of some runs, each with its mean time."""
    profiles: list[list[StageInfo]] = [[] for _ in range(runs)]
    for stages in profiles:
        net.run(stages)
    alike = [stages for stages in profiles if [x.outputs for x in stages] == [x.outputs for x in profiles[-1]]]
    return Explanation(
        replace(samples[-1], seconds=fmean(stage.seconds or 0 for stage in samples))
        for samples in zip(*alike, strict=True)
    )


def seconds_per_operator(net: RunningNet, stages: list[StageInfo]) -> list[float]:
    """Each operator's share of the stages' times. Operators that are fused into one stage share its time equally."""
    calls = net.calls
    positions: dict[tuple[str, str], list[int]] = {}
    for i, call in enumerate(calls):
        positions.setdefault((call.definition.type, "".join(call.outputs[:1])), []).append(i)
    seconds = [0.0] * len(calls)
    for stage in stages:
        keys = zip(stage.operators, stage.outputs or [""], strict=False)
        covered = [i for key in keys for i in positions.get(key, ())]
        for i in covered:
            seconds[i] += (stage.seconds or 0) / len(covered)
    return seconds
