"""`minifw bench`: how long a model takes, and where the time goes."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, zip_longest
from operator import itemgetter
from pathlib import Path
from typing import Any

import click
import numpy as np
from tqdm import tqdm

from minifw import workspace
from minifw.backends.stage_info import StageInfo
from minifw.cli.output import force_option, json_option, refuse_overwriting, say, say_json, say_table
from minifw.cli.peer import agree, difference, on_onnxruntime
from minifw.cli.source import MODEL_HELP, Source, device_option, model_argument, precision_option, shape_option
from minifw.io.layers import Outline
from minifw.proto.files import atomic_write
from minifw.proto.precision import Precision
from minifw.workspace.benchmarking import profile

MAX_PROFILED_RUNS = 50
SHOWN_STAGES = 15
TURN_SECONDS = 0.5
SETTLING_SECONDS = 0.1
"""The start of a turn is not timed, because the other runtime's threads spin for a while before they sleep."""


def _time(call: Callable[[], object], seconds: float) -> list[float]:
    """The duration of each call, of as many as fit."""
    times = list[float]()
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def _race(calls: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """The durations of each call. They take turns, so that a change in the machine's speed bears on all alike."""
    turns = max(round(seconds / TURN_SECONDS), 1)
    times: list[list[float]] = [[] for _ in calls]
    for _ in tqdm(range(turns), desc="timing", bar_format="{l_bar}{bar}|", leave=False, disable=None):
        for call, own in zip(calls, times, strict=True):
            if len(calls) > 1:
                _time(call, SETTLING_SECONDS)
            own += _time(call, seconds / turns)
        if min(map(sum, times)) > seconds:
            break
    return times


def _latency(times: Sequence[float]) -> dict[str, float]:
    return dict(zip(("min", "median", "p99"), (1000 * np.percentile(times, [0, 50, 99])).tolist(), strict=True))


def _by_operator(stages: Sequence[StageInfo], outline: Outline) -> list[dict[str, Any]]:
    """Slowest first. A stage of several operators counts towards the one with the most arithmetic."""
    work = {(layer.op.type, "".join(layer.op.output[:1])): layer.work or 0 for layer in outline.layers}
    groups = defaultdict(list)
    for stage in stages:
        members = zip_longest(stage.operators, stage.outputs, fillvalue="")
        kind, _ = max(members, key=lambda member: work.get(member, 0), default=("other", ""))
        groups[kind].append(1000 * (stage.seconds or 0))
    totals = sorted(groups.items(), key=lambda group: sum(group[1]), reverse=True)
    return [{"operator": kind, "stages": len(times), "ms": sum(times)} for kind, times in totals]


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


def _roofline(stages: Sequence[StageInfo], steps: Sequence[dict[str, Any]]) -> dict[str, float]:
    """The machine's limits. Each of the steps gets its own."""
    from minifw.backends.cpu import roofline  # it loads LLVM, which other commands do without

    for stage, step in zip(stages, steps, strict=True):
        step["least_seconds"] = roofline.least_seconds(stage)
    return {
        "operations_per_second": roofline.operations_per_second(),
        "bytes_per_second": roofline.bytes_per_second(),
        "least_ms": 1000 * sum(step["least_seconds"] for step in steps),
    }


def _print_stages(steps: Sequence[dict[str, Any]]) -> None:
    slowest = sorted(steps, key=itemgetter("seconds"), reverse=True)
    total = sum(step["seconds"] for step in steps)
    if rest := slowest[SHOWN_STAGES:]:
        sums = {key: sum(step.get(key, 0) for step in rest) for key in ("seconds", "least_seconds", "work")}
        slowest[SHOWN_STAGES:] = [sums | {"algorithm": "", "operators": [f"{len(rest)} more stages"], "outputs": []}]
    rows = [["ms", "share", "Gop/s", "of roofline", "algorithm", "operators", "output"]]
    for step in slowest:
        seconds = step["seconds"]
        figures = f"{1000 * seconds:.3f}", f"{seconds / (total or 1):.1%}", f"{step['work'] / (seconds or 1) / 1e9:.1f}"
        reached = f"{least / (seconds or 1):.0%}" if (least := step.get("least_seconds")) else ""
        rows.append([*figures, reached, step["algorithm"], " + ".join(step["operators"]), "".join(step["outputs"][:1])])
    say_table(rows, ">>>><<<")


def _print_operators(totals: Sequence[dict[str, Any]]) -> None:
    whole = sum(x["ms"] for x in totals) or 1
    rows = [[f"{x['ms']:.3f}", f"{x['ms'] / whole:.1%}", str(x["stages"]), x["operator"]] for x in totals]
    say_table([["ms", "share", "stages", "operator"], *rows], ">>><")


def _latency_text(report: dict[str, Any]) -> str:
    figures = ", ".join(f"{name} {ms:.3f} ms" for name, ms in report["latency_ms"].items())
    return f"{figures}, over {report['runs']} runs"


def _print_summary(report: dict[str, Any]) -> None:
    say(
        f"latency: {_latency_text(report)}",
        f"throughput: {report['examples_per_second']:,.1f} examples a second, at batch {report['batch']}",
        f"first run: {report['first_run_ms']:,.0f} ms, with planning and compiling",
        f"threads: {report['threads']}",
    )
    if limits := report.get("roofline"):
        operations, bytes_read = (limits[f"{unit}_per_second"] / 1e9 for unit in ("operations", "bytes"))
        rates = f"{operations:.0f} Gop/s and {bytes_read:.0f} GB/s from memory"
        share = limits["least_ms"] / report["latency_ms"]["median"]
        say(f"roofline: {limits['least_ms']:.3f} ms at {rates}; the median run reaches {share:.0%} of that speed")
    if peer := report.get("onnxruntime"):
        ratio = peer["latency_ms"]["median"] / report["latency_ms"]["median"]
        verdict = (
            "agree" if peer["results_agree"] else "differ, as rounded ones may" if peer["is_rounded"] else "DIFFER"
        )
        say(
            "",
            f"onnxruntime: {_latency_text(peer)}",
            f"minifw is {ratio:.2f} times as fast, by the medians",
            f"the results {verdict}: by at most {peer['difference']:.1e} of an output's largest element",
        )


def _comparison(times: Sequence[float], ours: Sequence[Any], theirs: Sequence[Any]) -> dict[str, Any]:
    return {
        "runs": len(times),
        "latency_ms": _latency(times),
        "difference": max(map(difference, ours, theirs)),
        "results_agree": all(map(agree, ours, theirs)),
    }


@click.command(epilog=f"{MODEL_HELP}\n\nExample: minifw bench model.onnx --threads 2 --against onnxruntime")
@model_argument
@shape_option
@device_option
@precision_option
@click.option("--threads", type=click.IntRange(1, 1024), help="How many to run on.  [default: the usable cores]")
@click.option("--against", type=click.Choice(["onnxruntime"]), help="Time it too, on as many threads of the CPU.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=3.0, show_default=True, help="How long to time.")
@click.option("--trace", type=click.Path(path_type=Path), help="Write the stages as a Chrome trace.")
@force_option
@json_option
def bench(
    paths: list[Path],
    shapes: list[str],
    device: str,
    precision: Precision | None,
    threads: int | None,
    against: str | None,
    seconds: float,
    trace: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    """Time a model on random input, from NumPy arrays to NumPy arrays."""
    refuse_overwriting(force, trace)
    if threads:
        workspace.set_num_threads(threads)
    threads = workspace.get_num_threads()
    source = Source(paths, shapes)
    predictor = source.predictor(device, precision)
    inputs = source.random_inputs()
    arrays = [inputs[name] for name in predictor.inputs]
    calls = [partial(predictor.run, arrays)]
    if against:
        if device == "cpu":
            _roofline([], [])  # the machine's limits are kept, and the peer's spinning threads would lower them
        peer = partial(on_onnxruntime, source.onnx or source.exported(), source.given, threads)
        calls.append(partial(peer(), inputs))
    first, *_ = _time(calls[0], seconds / 10)
    times, *peer_times = _race(calls, seconds)
    _, net = predictor.bind(arrays)
    net.run()
    stages = profile(net, min(1 + len(times) // 4, MAX_PROFILED_RUNS))
    if trace:
        with atomic_write(trace) as file:
            file.write(json.dumps(_chrome_trace(stages)).encode())
    batch = next((len(x) for x in arrays if x.ndim > 1), 1)
    report = {
        "runs": len(times),
        "batch": batch,
        "threads": threads,
        "first_run_ms": 1000 * first,
        "latency_ms": _latency(times),
        "examples_per_second": batch * len(times) / sum(times),
        "operators": (totals := _by_operator(stages, source.outline())),
        "steps": (steps := [*map(StageInfo.as_dict, stages)]),
    }
    if device == "cpu":
        report["roofline"] = _roofline(stages, steps)
    if against:
        is_quantized = bool(source.model.quantized_operators())
        theirs = peer(is_exact=True)(inputs) if is_quantized else calls[1]()
        is_rounded = is_quantized or precision == "bfloat16"
        report[against] = _comparison(peer_times[0], calls[0](), theirs) | {"is_rounded": is_rounded}
    if as_json:
        return say_json(report)
    _print_summary(report)
    say("")
    _print_operators(totals)
    say("")
    _print_stages(steps)
