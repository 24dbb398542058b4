"""This machine's limits, as all threads reach them: multiply-adds in registers, and reading memory."""

import time
from functools import cache, reduce
from operator import add

from minifw.backends.cpu.linking import LinkedTable
from minifw.backends.cpu.memory import allocate
from minifw.backends.cpu.table import tabulate
from minifw.backends.stage_info import StageInfo
from minifw.codegen import compiler, target
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, loop
from minifw.codegen.kernel import ARENA_SLOT, Buffer, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, multiply_add
from minifw.compiler.rounding import power_of_two_below
from minifw.system.threads import thread_count
from minifw.tensor_types import FLOAT32

_CHAINS = 12  # independent sums, which hide the latency of a multiply-add
_TURNS = 1 << 18  # of each chain, which take about a millisecond
_TRIALS = 8  # of which the quickest counts
_BLOCK_BYTES = range(1 << 15, 1 << 27)  # from the first-level cache to beyond the last


@kernel
def _chains(reads: bool, *, x: Pointer, size: Int, rounds: Int) -> None:
    """Each task has `size` zeros of its own, and its sums take a step for each vector of them."""
    lanes = builder().target.lanes(x.dtype)
    own = x + task_index() * size
    first = own.load(lanes)
    totals = [Variable(first + i) for i in range(_CHAINS)]
    for _ in loop(rounds):
        for start in loop(size - _CHAINS * lanes + 1, step=_CHAINS * lanes):
            for i, total in enumerate(totals):
                total.value = multiply_add(
                    (own + start + i * lanes).load(lanes) if reads else first, first, total.value
                )
    own.store(reduce(add, (total.value for total in totals)) * first)


def _seconds(launch: Launch, address: int) -> float:
    table, [function] = tabulate([launch])
    compiler.address_of(function)
    linked = LinkedTable(table)
    times = []
    for _ in range(_TRIALS):
        start = time.perf_counter()
        linked.run(linked.bases([address]))
        times.append(time.perf_counter() - start)
    return min(times)


@cache
def _elements_per_second(reads: bool, block_bytes: int, threads: int) -> float:
    step = _CHAINS * target.current().lanes(FLOAT32)
    turns = max(block_bytes // (FLOAT32.itemsize * threads * step), 1)
    rounds = max(_TURNS // turns, 1)
    nbytes = threads * turns * step * FLOAT32.itemsize
    address, block = allocate(nbytes)
    block.fill(0)  # written, so that each page is its own
    launch = _chains(reads, x=Buffer(nbytes, ARENA_SLOT + 1).pointer(FLOAT32), size=turns * step, rounds=rounds)
    return threads * rounds * turns * step / _seconds(launch.over(threads, 0), address)


def operations_per_second() -> float:
    """In float32, with a multiply-add as two."""
    return 2 * _elements_per_second(False, _BLOCK_BYTES.start, thread_count())


def bytes_per_second(nbytes: int = _BLOCK_BYTES.stop) -> float:
    """From the nearest cache that holds so many."""
    block_bytes = power_of_two_below(min(max(nbytes, _BLOCK_BYTES.start), _BLOCK_BYTES.stop))
    return FLOAT32.itemsize * _elements_per_second(True, block_bytes, thread_count())


def least_seconds(stage: StageInfo) -> float:
    """Its roofline: the longer of its arithmetic alone, and of moving its bytes alone."""
    return max(stage.arithmetic / operations_per_second(), stage.traffic / bytes_per_second(stage.traffic))
