"""How a product of rows by panels is cut into tasks."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import ceil, log2, prod
from typing import Any, NamedTuple

from minifw import tuning
from minifw.backends.cpu.matmul.panels import Panels
from minifw.backends.cpu.matmul.task import Design, Operands, Planes
from minifw.backends.cpu.tasks import Cut, scratch, sum_parts, task_count
from minifw.backends.epilogue import Epilogue
from minifw.codegen import target
from minifw.codegen.dots import Dot
from minifw.codegen.kernel import Launch
from minifw.codegen.memory import Pointer
from minifw.compiler.ir.sink import Arrays
from minifw.compiler.rounding import ceil_div, power_of_two_above, round_up
from minifw.system.threads import thread_count
from minifw.tensor_types import DType


class Traffic(NamedTuple):
    """What it costs a task to get its operands."""

    a_cycles: float
    """For each element."""
    b_cycles: float
    row_elements: int
    """That each row of A keeps in the cache, without its sums."""
    group_elements: int = 0
    """And so many more for each of the task's groups."""
    least_rows: int = 0
    cache_share: float = tuning.PRODUCT_CACHE_SHARE
    tasks_per_thread: int = tuning.FEW_TASKS_PER_THREAD
    row_terms: int = 1
    """That each row gives to a sum of the epilogue."""


def b_cycles(is_packed: bool) -> float:
    return tuning.PACKED_B_CYCLES if is_packed else tuning.GATHERED_B_CYCLES


class Blocking:
    """If the epilogue `reduces`, its sums are cut into parts that ignore the number of threads."""

    @staticmethod
    def of(rows: int, height: int, panels: Panels, dtype: DType, traffic: Traffic, reduces: bool) -> "Blocking":
        return _remembered(rows, height, panels, dtype, traffic, reduces, thread_count(), target.current())

    def __init__(self, rows: int, height: int, panels: Panels, dtype: DType, traffic: Traffic, reduces: bool) -> None:
        self.rows = rows
        self.height = height
        self.panels = panels
        self.dtype = dtype
        self._traffic = traffic
        self._terms = panels.groups * panels.slabs * panels.depth * panels.planes
        per_vector = self._terms + tuning.PRODUCT_FINISH_TERMS * panels.groups * panels.planes
        vectors = (rows + tuning.PRODUCT_START_ROWS) * ceil_div(panels.columns, panels.lanes)
        self.cycles = vectors * per_vector * tuning.MULTIPLY_ADD_CYCLES
        counts = sorted({task_count(self.cycles, n) for n in (traffic.tasks_per_thread, tuning.FEW_TASKS_PER_THREAD)})
        threads = min(counts[0], thread_count())
        parts = self._parts_of_sums() if reduces else None
        self.cuts = self._best(counts, threads, parts)
        """Of the rows, the groups and the blocks of columns."""
        self.parts = parts or self.chunks
        """Of the rows, each with its own partial results. A chunk is some of them."""

    def _best(self, counts: Iterable[int], threads: int, parts: Cut | None = None) -> list[Cut]:
        most_shares = self.panels.groups * self.panels.blocks
        shares = sorted({min(1 << k, most_shares) for k in range(most_shares.bit_length() + 1)})
        options = (cuts for n in counts for each in shares for cuts in self._cuts(each, n, threads, parts))
        return min(options, key=lambda cuts: self._overhead(cuts, threads))

    def _parts_of_sums(self) -> Cut:
        """Many, and a multiple of about the chunks that suit few threads."""
        wanted = sum_parts(self.cycles, self.rows * self._traffic.row_terms, tuning.LEAST_SUM_ROWS)
        threads = min(wanted, tuning.SUM_THREADS)
        chunks, *_ = self._best([threads], threads)
        least = chunks.parts / tuning.CHUNK_SLACK
        count = power_of_two_above(ceil(least))
        if count * 3 // 4 >= least:
            count = count * 3 // 4
        most = min(self.rows // self.height, self.rows * self._traffic.row_terms // tuning.LEAST_SUM_ROWS)
        while count % wanted and (2 * count <= most or 2 * count <= min(wanted, self.rows // self.height)):
            count *= 2
        return Cut.into(self.rows, count, self.height)

    def _kept_blocks(self, by_block: Cut) -> int:
        """For how many blocks at once a task keeps sums in memory."""
        return by_block.longest if self.panels.slabs > 1 else int(self.panels.planes > 1)

    def _cuts(self, wanted_shares: int, tasks: int, threads: int, parts: Cut | None) -> Iterator[list[Cut]]:
        """Tasks that each take one of about so many shares of the columns, and as many rows as fit in the cache."""
        panels = self.panels
        traffic = self._traffic
        by_group = Cut.into(panels.groups, wanted_shares)
        by_block = Cut.into(panels.blocks, ceil_div(wanted_shares, by_group.parts))
        shares = by_group.parts * by_block.parts
        sums = panels.planes * panels.width * self._kept_blocks(by_block)
        per_row = sums + traffic.row_elements + traffic.group_elements * by_group.longest
        room = int(traffic.cache_share * (target.current().cache_bytes // self.dtype.itemsize))
        most_rows = round_up(max(room // per_row, traffic.least_rows, 1), self.height)
        fitting = Cut.into(self.rows, ceil_div(self.rows, most_rows), self.height).parts
        chunks = max(round_up(fitting, ceil_div(threads, shares)), ceil_div(tasks, shares))
        if parts:
            if fitting > parts.parts * tuning.CHUNK_SLACK:
                return
            least = min(ceil(chunks / tuning.CHUNK_SLACK), parts.parts)
            chunks = next(n for n in range(least, parts.parts + 1) if parts.parts % n == 0)
        yield [Cut.into(self.rows, chunks, self.height), by_group, by_block]

    def _overhead(self, cuts: list[Cut], threads: int) -> float:
        """Each chunk of rows goes through all of B, and each share of the columns through all the rows."""
        by_row, by_group, by_block = cuts
        reading_a = self.rows * self._traffic.a_cycles * (by_block.parts * by_group.parts)
        reading_b = self.panels.columns * self._traffic.b_cycles * by_row.parts
        tasks = prod(cut.parts for cut in cuts)
        earlier = (ceil_div(tasks, threads) - 1) / tasks  # of the work, before a thread's last task
        longest = prod(cut.longest / cut.total for cut in cuts)
        lateness = tuning.STRAGGLER_SHARE * log2(max(threads / 2, 1))
        idle = (earlier + longest * (1 + lateness)) * threads - 1
        return self._terms * (reading_a + reading_b) + idle * self.cycles

    @property
    def chunks(self) -> Cut:
        return self.cuts[0]

    def planes(self, row: int, copies: int = 1) -> Planes:
        """Scratch memory for so many elements of each row of a chunk, in each plane."""
        stride = self.chunks.longest * row + self.panels.lanes  # the odd vector keeps them in different cache sets
        return Planes(scratch(self.dtype, copies * self.panels.planes * stride), stride)

    def design(self, epilogue: Epilogue, dot: Dot = Dot.PLAIN) -> Design:
        is_deep = self.panels.depth >= tuning.RAGGED_DEPTH and self.rows > self.height
        return Design(self.panels, self.height, is_deep or self.rows % self.height > 0, dot, epilogue)

    def operands(self, b: Pointer, is_packed: bool, arrays: Arrays) -> Operands:
        kept = self._kept_blocks(self.cuts[2])
        gathered = None if is_packed else scratch(self.dtype, self.panels.gathered_size)
        sums = self.planes(self.panels.width, kept) if kept else None
        return Operands(b, arrays, self.cuts, gathered, sums, self.parts)

    def cut(self, launch: Launch) -> Launch:
        return launch.over(prod(cut.parts for cut in self.cuts), self.cycles)


@lru_cache(maxsize=tuning.REMEMBERED_LAYERS)
def _remembered(*problem_and_conditions: Any) -> Blocking:
    *problem, _threads, _target = problem_and_conditions
    return Blocking(*problem)
