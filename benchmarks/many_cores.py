"""An estimate of the speed on any number of threads, from a machine with few.

Each plan is cut for that number, and its tasks are timed one by one on one core. Then its waves are replayed on paper,
with the pool's own way of dealing and taking tasks, and a stated cost for each barrier. The last column adds the Python
around the launches, which one thread runs. The estimate knows nothing of memory bandwidth, of data that moves between
cores, or of the clock rate that falls as more cores work. `scaling.py` measures those.

Usage: python benchmarks/many_cores.py [threads ...] [--barrier MICROSECONDS]
"""

import argparse
import ctypes
import heapq
import math
import time
from collections import deque
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import runtimes
import training
from models import MODELS, build

from minifw import tuning, workspace
from minifw.backends.cpu import threads
from minifw.backends.cpu.pool import native
from minifw.backends.cpu.sharing import ROW, function_address, run_task, words_at
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, loop
from minifw.codegen.kernel import kernel
from minifw.system.threads import own_threads

BARRIER = 0.5
"""Microseconds for each doubling of the threads: to announce a wave, and to learn that it has ended."""
TAKING_OVER = 0.2e-6
"""Seconds to take a task of another thread's share."""
ROUNDS = 11


@kernel
def _timed_rows(*, rows, bases, clock, stamps):
    """Each task, with a reading of the clock before the first and after each."""

    def stamp(at):
        builder().assign(f"call i32 {words_at(clock).ref}(i32 {time.CLOCK_MONOTONIC}, ptr {at.ref})")

    done = Variable(0)
    stamp(words_at(stamps))
    for address in loop((words_at(rows) + 1).load(), words_at(rows).load(), ROW * 8):
        row = words_at(address)
        for task in loop((row + 3).load(), (row + 2).load()):
            run_task(row, words_at(bases), task, 0)
            done.value += 1
            stamp(words_at(stamps) + 2 * done.value)


class Stopwatch:
    """It takes the place of the pool."""

    threads = 1

    def __init__(self):
        self.rows = []
        self.seconds = []
        self.inside = 0.0
        self._run = native(_timed_rows(rows=0, bases=0, clock=0, stamps=0))
        self._clock = ctypes.c_void_p(function_address(ctypes.CDLL(None).clock_gettime))

    def run(self, rows, bases):
        start = time.perf_counter()
        first, end = np.frombuffer(rows.where, np.int64).tolist()
        table = np.frombuffer(ctypes.string_at(first, end - first), np.int64).reshape(-1, ROW)
        counts = table[:, 3] - table[:, 2]
        stamps = np.ones((counts.sum() + 1, 2), np.int64)
        self._run(None, rows.where, bases, self._clock, ctypes.c_void_p(stamps.ctypes.data))
        self.rows += zip(counts.tolist(), table[:, 4].tolist(), strict=True)
        self.seconds.append(np.diff(stamps @ [10**9, 1]) / 1e9)
        self.inside += time.perf_counter() - start


@contextmanager
def setting(variable, value):
    token = variable.set(value)
    yield value
    variable.reset(token)


class Recording(NamedTuple):
    rows: list
    """The number of tasks of each, and of the rows in the wave that it begins."""
    seconds: np.ndarray
    """Of each task."""
    outside: float


def record(step, count):
    with setting(own_threads, count), setting(threads.team, Stopwatch()) as watch:
        start = time.perf_counter()
        step()
        outside = time.perf_counter() - start - watch.inside
    return Recording(watch.rows, np.concatenate([[], *watch.seconds]), outside)


def median_of(recordings):
    seconds = np.median([each.seconds for each in recordings], axis=0)
    return Recording(recordings[0].rows, seconds, np.median([each.outside for each in recordings]))


def waves_of(recording):
    """The times of each row's tasks, and whether threads share them."""
    counts, together = zip(*recording.rows, strict=True)
    rows = np.split(recording.seconds, np.cumsum(counts)[:-1])
    at = 0
    while at < len(rows):
        yield rows[at : at + max(together[at], 1)], together[at] > 0
        at += max(together[at], 1)


def dealt(rows, count):
    """Each share gets as many of a row's tasks as if all were dealt in turn, but neighbours."""
    shares = [deque() for _ in range(count)]
    before = 0
    for row in rows:
        owners = np.sort(np.arange(before, before + len(row)) % count)
        for owner, seconds in zip(owners.tolist(), row.tolist(), strict=True):
            shares[owner].append(seconds)
        before += len(row)
    return shares


def search_order(own, count):
    size = tuning.GROUP_SHARES
    groups = [range(first, min(first + size, count)) for first in range(0, count, size)]
    for group in groups[own // size :] + groups[: own // size]:
        yield from (group[(own % size + k) % len(group)] for k in range(len(group)))


def wave_seconds(rows, count):
    count = min(count, sum(map(len, rows)))
    shares = dealt(rows, count)
    searches = [deque(search_order(own, count)) for own in range(count)]
    clocks = [(0.0, own) for own in range(count)]
    while clocks:
        now, own = heapq.heappop(clocks)
        search = searches[own]
        while search and not shares[search[0]]:
            search.popleft()
        if search:
            heapq.heappush(clocks, (now + shares[search[0]].popleft() + TAKING_OVER * (search[0] != own), own))
    return now


class Estimate(NamedTuple):
    """Seconds of one run's launches, by their cause."""

    shared: float
    idle: float
    barriers: float
    undivided: float


def replay(recording, count, barrier):
    """The estimate, and the number of barriers."""
    waves = [rows for rows, is_shared in waves_of(recording) if is_shared]
    work = sum(row.sum() for rows in waves for row in rows)
    idle = sum(wave_seconds(rows, count) for rows in waves) - work / count
    doublings = sum(math.log2(min(count, sum(map(len, rows)))) for rows in waves)
    return Estimate(work / count, idle, doublings * barrier * 1e-6, recording.seconds.sum() - work), len(waves)


def training_step(name):
    return training.on_minifw(build(MODELS[name]).train(), training.Case(name, (64, 3, 112, 112)))


def request(name):
    x = np.random.default_rng(0).standard_normal((1, 3, 224, 224), "f")
    predictor = workspace.Predictor(*runtimes.nets(build(MODELS[name]).eval(), x))
    return lambda: predictor.run([x])


WORK = {
    "Training ResNet-18": lambda: training_step("ResNet-18"),
    "Training MobileNetV2": lambda: training_step("MobileNetV2"),
    "ResNet-50 at batch 1": lambda: request("ResNet-50"),
}


def recordings(step, counts):
    """In turns, each after a run of the same plan."""
    rounds = {count: [] for count in counts}
    for _ in range(1 + ROUNDS):
        for count, own in rounds.items():
            record(step, count)
            own.append(record(step, count))
    return {count: median_of(own[1:]) for count, own in rounds.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("threads", type=int, nargs="*", default=[16, 64])
    parser.add_argument("--barrier", type=float, default=BARRIER, help="for each doubling of the threads")
    options = parser.parse_args()
    print(f"An estimate, with {options.barrier} µs of barrier for each doubling of the threads. Times are in ms.\n")
    print("| Work | Threads | Barriers | Shared | Idle | In barriers | Undivided | Speedup | Python | With Python |")
    print("|---" * 10 + "|")
    for title, make in WORK.items():
        recorded = recordings(make(), [1, *options.threads])
        one = recorded.pop(1)
        for count, recording in recorded.items():
            estimate, waves = replay(recording, count, options.barrier)
            cells = " | ".join(f"{seconds * 1e3:.2f}" for seconds in estimate)
            speedup = one.seconds.sum() / sum(estimate)
            whole = (one.seconds.sum() + one.outside) / (sum(estimate) + recording.outside)
            python = f"{recording.outside * 1e3:.2f} | {whole:.1f}x"
            print(f"| {title} | {count} | {waves} | {cells} | {speedup:.1f}x | {python} |", flush=True)
