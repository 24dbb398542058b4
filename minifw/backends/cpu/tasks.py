"""Cutting a launch into tasks, and the scratch memory of one."""

from typing import NamedTuple

from minifw import tuning
from minifw.codegen.kernel import Buffer
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, where
from minifw.compiler.rounding import ceil_div
from minifw.system.threads import thread_count
from minifw.tensor_types import DType

LONGEST_SUM = 1 << 14  # terms that are added one after another, which bounds the rounding error


def task_count(cycles: float, per_thread: int = tuning.TASKS_PER_THREAD, fixed: bool = False) -> int:
    """How many tasks to cut some work into. A cut that orders a sum is `fixed`, whatever the number of threads."""
    wanted = tuning.LEAST_SUM_TASKS if fixed else thread_count() * per_thread
    while fixed and wanted < tuning.MOST_SUM_TASKS and cycles > wanted * tuning.SUM_TASK_CYCLES:
        wanted *= 2
    while cycles > wanted * tuning.MAX_TASK_CYCLES:
        wanted *= 2
    worthwhile = max(int(cycles // tuning.MIN_TASK_CYCLES), 1)
    return min(wanted, 1 << (worthwhile.bit_length() - 1))


def scratch(dtype: DType, size: int) -> Pointer:
    """Memory of the thread that runs a task. It holds nothing from one task to the next."""
    return Buffer(size * dtype.itemsize, per_thread=True).pointer(dtype)


class Cut(NamedTuple):
    """`total` items in `parts` ranges of `size`. The last takes what is left, which may be more."""

    total: int
    size: int
    parts: int

    @classmethod
    def into(cls, total: int, parts: int, unit: int = 1, most: int | None = None) -> "Cut":
        """About so many ranges, of whole units but for the last, and none shorter than a unit."""
        units = ceil_div(total, unit)
        least_parts = ceil_div(units, max(most // unit, 1)) if most else 1
        size = ceil_div(units, max(parts, least_parts)) * unit
        return cls(total, size, max((total - unit) // size + 1, 1))

    @property
    def longest(self) -> int:
        return max(min(self.size, self.total), self.total - (self.parts - 1) * self.size)

    def range(self, i: Int) -> tuple[Int, Int]:
        return i * self.size, where(i + 1 < self.parts, (i + 1) * self.size, self.total)
