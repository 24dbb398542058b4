"""Interleaved timing, and tables."""

import ctypes
import math
import os
import platform
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path

if stale := [name for name in os.environ if name.startswith("OPENBLAS_")]:
    sys.exit(f"unset {' and '.join(stale)} first: they slow the peers down")

IDLE_WINDOW = 0.02
"""Seconds. The kernel may count another thread's time only at its ticks, which are up to 10 ms apart."""
IDLE_SHARE = 0.1
LONGEST_WAIT = 2.0
QUEUED_SHARE = 0.2
ATTEMPTS = 4
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # glibc's codes


def wait_until_idle():
    """Until no thread spins. After their work, OpenBLAS's do for 100 ms, and would take a core from the next turn."""
    for _ in range(round(LONGEST_WAIT / IDLE_WINDOW)):
        before = time.process_time()
        time.sleep(IDLE_WINDOW)
        if time.process_time() - before < IDLE_SHARE * IDLE_WINDOW:
            return
    sys.exit("a thread spins without end, so the turns would not be fair; is OMP_WAIT_POLICY set?")


def keep_freed_memory():
    """Have `malloc` reuse large blocks, as minifw reuses its own. Otherwise PyTorch pays for new pages in each run."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def queued_seconds():
    """How long the threads of this process have waited for a core, or 0 if the system does not say."""
    total = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            total += int(path.read_text().split()[1])
    return total / 1e9


def turn(name, run, seconds, must_not_queue):
    """The times of some runs. Threads that wake on one core wait for each other for whole ticks, so that is redone."""
    for _ in range(ATTEMPTS):
        run()
        times = []
        queued = queued_seconds()
        begin = time.perf_counter()
        while (start := time.perf_counter()) < begin + seconds:
            run()
            times.append(time.perf_counter() - start)
        if not must_not_queue or queued_seconds() - queued < QUEUED_SHARE * (start - begin):
            return times
    print(f"warning: {name} had to wait for a core, so its time is too long", file=sys.stderr)
    return times


def race(contenders, seconds=0.25, rounds=7, prepare=wait_until_idle, must_not_queue=True):
    """The median seconds of each function. They take turns, each after `prepare`."""
    keep_freed_memory()
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            prepare()
            samples[name] += turn(name, run, seconds, must_not_queue)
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
