"""What a tuned kernel gives the executable: launches, each cut into tasks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from minifw.backends.cpu.epilogue import Epilogue
from minifw.backends.cpu.threads import get_num_threads
from minifw.backends.rounding import ceil_div
from minifw.codegen.kernel import Buffer, Launch
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, where
from minifw.ops.types import DType

MIN_TASK_CYCLES = 4000  # a hand-over between cores takes several hundred
MAX_TASK_CYCLES = 4_000_000
NOMINAL_THREADS = 8


class Job(NamedTuple):
    launch: Launch
    tasks: int
    cycles: float
    """A rough estimate, for one core."""


class Kernel(Protocol):
    """The `detail` of a KERNEL expression. Equal kernels on equal inputs are computed once."""

    @property
    def algorithm(self) -> str: ...

    @property
    def summary(self) -> tuple[str, int]:
        """For `Explain`: what it does, and the arithmetic operations that stands for."""

    @property
    def columns(self) -> int:
        """The result is rows of this many columns to its epilogue. 0 if it takes no epilogue.

        A kernel whose result is channels-first also has `image`, the elements of each of its images.
        """

    @property
    def reduces(self) -> bool:
        """Its epilogue may reduce over the rows. It then has `epilogue_jobs`, which run one alone in that order."""

    def jobs(self, inputs: Sequence[Pointer], epilogue: Epilogue) -> Iterator[Job]: ...


def task_count(cycles: float, per_thread: int = 4, fixed: bool = False) -> int:
    """How many tasks to cut some work into. A cut that orders a sum is `fixed`, whatever the number of threads."""
    wanted = NOMINAL_THREADS if fixed else get_num_threads() * per_thread
    while cycles > wanted * MAX_TASK_CYCLES:
        wanted *= 2
    return min(wanted, 1 << max(int(cycles // MIN_TASK_CYCLES).bit_length() - 1, 0))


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
        size = ceil_div(units, max(parts, ceil_div(units, max(most // unit, 1)) if most else 1)) * unit
        return cls(total, size, max((total - unit) // size + 1, 1))

    @property
    def longest(self) -> int:
        return max(min(self.size, self.total), self.total - (self.parts - 1) * self.size)

    def range(self, i: Int) -> tuple[Int, Int]:
        return i * self.size, where(i + 1 < self.parts, (i + 1) * self.size, self.total)
