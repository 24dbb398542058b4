"""Cutting a launch into tasks, and the scratch memory of one."""

from typing import Any, NamedTuple

from minifw import tuning
from minifw.codegen.kernel import Buffer
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, where
from minifw.compiler.rounding import ceil_div, power_of_two_below
from minifw.system.threads import thread_count
from minifw.tensor_types import DType

LONGEST_SUM = 1 << 14  # terms that are added one after another, which bounds the rounding error


def _halved(count: int, cycles: float, most: float) -> int:
    while cycles > count * most:
        count *= 2
    return count


def task_count(cycles: float, per_thread: int = tuning.TASKS_PER_THREAD) -> int:
    """How many tasks to cut some work into, for the caller's threads."""
    threads = thread_count()
    if cycles < threads * tuning.MIN_TASK_CYCLES:
        return max(int(cycles // tuning.MIN_TASK_CYCLES), 1)
    for_each = min(per_thread, max(int(cycles // (threads * tuning.FURTHER_TASK_CYCLES)), 1))
    return _halved(threads * for_each, cycles, tuning.MAX_TASK_CYCLES)


def sum_parts(cycles: float, terms: int, least_terms: int) -> int:
    """How many parts to cut a sum into. That orders it, so it follows from the work alone.

    It is a power of two, which most machines share evenly. A part has about `least_terms` or more, beside which its
    partial result costs little, unless that would leave even a small machine idle.
    """
    for_few = min(cycles / tuning.MIN_TASK_CYCLES, tuning.FEW_SUM_PARTS)
    for_many = min(cycles / tuning.SUM_PART_CYCLES, terms / least_terms, tuning.MANY_SUM_PARTS)
    count = power_of_two_below(max(int(for_few), int(for_many), 1))
    return _halved(count, cycles, tuning.MAX_TASK_CYCLES)


def scratch(dtype: DType, size: int) -> Pointer:
    """Memory of the thread that runs a task. It holds nothing from one task to the next."""
    return Buffer(size * dtype.itemsize, per_thread=True).pointer(dtype)


class Cut(NamedTuple):
    """`total` items in `parts` ranges of whole units, as equal as can be. The last also takes less than a unit.

    If the parts of one cut divide those of another, each of its ranges is some of the other's.
    """

    total: int
    unit: int
    parts: int

    @classmethod
    def into(cls, total: int, parts: int, unit: int = 1, most: int | None = None) -> "Cut":
        """So many ranges, but none shorter than a unit, and more if they would be longer than about `most`."""
        units = max(total // unit, 1)
        least_parts = ceil_div(units, max(most // unit, 1)) if most else 1
        return cls(total, unit, min(max(parts, least_parts), units))

    @property
    def longest(self) -> int:
        return int(max(self._end(0), self.total - self._start(self.parts - 1)))

    def _start(self, i: Int) -> Any:
        return (i * (self.total // self.unit) + self.parts - 1) // self.parts * self.unit

    def _end(self, i: Int) -> Any:
        return where(i + 1 < self.parts, self._start(i + 1), self.total)

    def range(self, i: Int) -> tuple[Int, Int]:
        return self._start(i), self._end(i)
