"""Interleaved timing, and tables."""

import math
import os
import statistics
import sys
import time

if stale := [name for name in os.environ if name.startswith("OPENBLAS_")]:
    sys.exit(f"unset {' and '.join(stale)} first: they slow the peers down")


def race(contenders, seconds=0.25, rounds=7, pause=0.03):
    """The median seconds of each function. They take turns, and pause so that idle threads stop spinning."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(pause)
            run()
            end = time.perf_counter() + seconds
            while (start := time.perf_counter()) < end:
                run()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def best_modes(times):
    """Of the entries "peer: mode", each peer's best."""
    best = {}
    for name, seconds in times.items():
        peer = name.partition(":")[0]
        best[peer] = min(best.get(peer, math.inf), seconds)
    return best


def speedup(times):
    """How many times faster minifw is than the fastest of the others."""
    return min(seconds for name, seconds in times.items() if name != "minifw") / times["minifw"]


def check_close(name, got, expected, tolerance=1e-4):
    import numpy as np

    got, expected = np.asarray(got, "d"), np.asarray(expected, "d")
    if got.shape != expected.shape or not np.linalg.norm(got - expected) <= tolerance * np.linalg.norm(expected):
        sys.exit(f"{name}: results differ by {np.abs(got - expected).max():.3g}")


def table(title, results, mean=True):
    """Markdown for {row: {contender: seconds}}, with the geometric mean of the speedups."""
    columns = list(next(iter(results.values())))
    lines = [
        f"| {title} | {' | '.join(f'{name} (ms)' for name in columns)} | Speedup |",
        "|---" * (len(columns) + 2) + "|",
    ]
    for row, times in results.items():
        lines.append(
            f"| {row} | {' | '.join(f'{times[name] * 1e3:.3g}' for name in columns)} | {speedup(times):.2f}x |"
        )
    if mean:
        overall = statistics.geometric_mean(map(speedup, results.values()))
        lines.append(f"| Geometric mean {'| ' * len(columns)}| **{overall:.2f}x** |")
    return "\n".join(lines)
