"""`minifw bench`: how long a model takes, and where the time goes."""

import json
import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import click
import numpy as np
from tqdm import tqdm

from minifw.backends.stage_info import StageInfo
from minifw.cli.model_files import MODEL_HELP, Source, device_option, model_argument, shape_option
from minifw.cli.output import force_option, json_option, refuse_overwriting, say, say_json, say_table
from minifw.proto.files import atomic_write
from minifw.workspace.benchmarking import profile

MAX_PROFILED_RUNS = 50
SHOWN_STAGES = 15


def _time(call: Callable[[], object], seconds: float) -> list[float]:
    """The duration of each call, of as many as fit."""
    times, end = list[float](), time.perf_counter() + seconds
    with tqdm(total=seconds, desc="timing", bar_format="{l_bar}{bar}|", leave=False, disable=None) as bar:
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
            bar.update(min(times[-1], seconds - bar.n))
    return times


def _chrome_trace(stages: Sequence[StageInfo]) -> dict[str, Any]:
    """One run, with each stage at its mean duration, in microseconds."""
    durations = [1e6 * (stage.seconds or 0) for stage in stages]
    common = {"ph": "X", "pid": 0, "tid": 0}
    events = [
        {
            "name": " + ".join(stage.operators),
            "cat": stage.algorithm,
            "ts": start,
            "dur": duration,
            "args": stage.as_dict(),
        }
        for stage, start, duration in zip(stages, accumulate(durations, initial=0.0), durations, strict=False)
    ]
    return {"traceEvents": [event | common for event in events], "displayTimeUnit": "ms"}


def _print_stages(stages: Sequence[StageInfo]) -> None:
    slowest = sorted(stages, key=lambda stage: stage.seconds or 0, reverse=True)
    total = sum(stage.seconds or 0 for stage in stages)
    rest = slowest[SHOWN_STAGES:]
    if rest:
        seconds = sum(stage.seconds or 0 for stage in rest)
        work = sum(stage.work for stage in rest)
        slowest[SHOWN_STAGES:] = [StageInfo((f"{len(rest)} more stages",), (), "", work=work, seconds=seconds)]
    rows = [["ms", "share", "Gop/s", "algorithm", "operators", "output"]]
    for stage in slowest:
        seconds = stage.seconds or 0
        figures = f"{1000 * seconds:.3f}", f"{seconds / (total or 1):.1%}", f"{stage.work / (seconds or 1) / 1e9:.1f}"
        rows.append([*figures, stage.algorithm, " + ".join(stage.operators), "".join(stage.outputs[:1])])
    say_table(rows, ">>><<<")


@click.command(epilog=f"{MODEL_HELP}\n\nExample: minifw bench model.onnx --shape 8,3,224,224 --trace trace.json")
@model_argument
@shape_option
@device_option
@click.option("--seconds", type=click.FloatRange(0, 3600), default=3.0, show_default=True, help="How long to time.")
@click.option("--trace", type=click.Path(path_type=Path), help="Write the stages as a Chrome trace.")
@force_option
@json_option
def bench(
    paths: list[Path], shapes: list[str], device: str, seconds: float, trace: Path | None, force: bool, as_json: bool
) -> None:
    """Time a model on random input, from NumPy arrays to NumPy arrays."""
    refuse_overwriting(force, trace)
    source = Source(paths, shapes)
    predictor, inputs = source.predictor(device), source.random_inputs()
    arrays = [inputs[name] for name in predictor.inputs]
    first, *_ = _time(lambda: predictor.run(arrays), seconds / 10)
    times = _time(lambda: predictor.run(arrays), seconds)
    _, net = predictor.bind(arrays)
    net.run()
    stages = profile(net, min(1 + len(times) // 4, MAX_PROFILED_RUNS))
    if trace:
        with atomic_write(trace) as file:
            file.write(json.dumps(_chrome_trace(stages)).encode())
    batch = next((len(x) for x in arrays if x.ndim > 1), 1)
    latency = dict(zip(("min", "median", "p99"), (1000 * np.percentile(times, [0, 50, 99])).tolist(), strict=True))
    throughput = batch * len(times) / sum(times)
    if as_json:
        report = {"runs": len(times), "batch": batch, "first_run_ms": 1000 * first, "latency_ms": latency}
        return say_json(report | {"examples_per_second": throughput, "steps": [*map(StageInfo.as_dict, stages)]})
    say(
        f"latency: {', '.join(f'{name} {ms:.3f} ms' for name, ms in latency.items())}, over {len(times)} runs",
        f"throughput: {throughput:,.1f} examples a second, at batch {batch}",
        f"first run: {1000 * first:,.0f} ms, with planning and compiling",
        "",
    )
    _print_stages(stages)
