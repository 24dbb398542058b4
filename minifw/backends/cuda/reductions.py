"""Reductions. A thread takes every so many rows, and then one thread of its team joins the team's totals."""

from collections.abc import Iterator
from itertools import accumulate
from math import prod
from typing import NamedTuple, Self

from minifw import tuning
from minifw.backends.cuda.threads import WARP, shared_memory, step
from minifw.backends.epilogue import Epilogue
from minifw.backends.operations import FUNCTIONS, neutral
from minifw.codegen import ptx
from minifw.codegen.control import Variable, loop, ravel, unravel, when
from minifw.codegen.kernel import Launch, kernel, task_index
from minifw.codegen.values import Int, equal
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.ir.walks import ReducedAxes
from minifw.compiler.rounding import ceil_div

MAX_ROWS = 4096  # in one running sum, which loses digits as it grows


class Teams(NamedTuple):
    """A team lies in one block. It has `members` threads down the rows for each of `side` neighbouring vectors."""

    axes: ReducedAxes
    lanes: int
    parts: int
    """Teams down the rows, each of which leaves a partial result."""
    members: int

    @classmethod
    def of(cls, axes: ReducedAxes, lanes: int) -> Self:
        """The parts and members decide the order of a sum. So they ignore `lanes`, which depends on what is fused."""
        outer, extent, inner = axes
        vectors = inner if inner % tuning.GPU_VECTOR else inner // tuning.GPU_VECTOR  # at best
        wanted = max(tuning.GPU_ENOUGH_THREADS // (outer * vectors), WARP // vectors, ceil_div(extent, MAX_ROWS))
        threads = min(ceil_div(extent, tuning.GPU_LEAST_ROWS), wanted)
        members = min(threads, tuning.GPU_BLOCK // min(vectors, tuning.GPU_TEAM_VECTORS))
        parts = 1 if extent <= members * tuning.GPU_UNSPLIT_ROWS else ceil_div(threads, members)
        return cls(axes, lanes, parts, members)

    @property
    def vectors(self) -> int:
        return self.axes.inner // self.lanes

    @property
    def side(self) -> int:
        return ceil_div(self.vectors, ceil_div(self.vectors, tuning.GPU_BLOCK // self.members))

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.axes.outer, self.parts, ceil_div(self.vectors, self.side)

    @property
    def in_a_block(self) -> int:
        return tuning.GPU_BLOCK // (self.members * self.side)

    @property
    def threads(self) -> int:
        return ceil_div(prod(self.grid), self.in_a_block) * tuning.GPU_BLOCK

    def place(self) -> Iterator[tuple[Int, Int, Int, Int]]:
        """The running thread's outer index, part, member and column, if it has any."""
        block, local = unravel(task_index(), [0, tuning.GPU_BLOCK])
        slot, member, across = unravel(local, [0, self.members, self.side])
        team = block * self.in_a_block + slot
        with when((slot < self.in_a_block) & (team < prod(self.grid))):
            i, part, tile = unravel(team, self.grid)
            vector = tile * self.side + across
            with when(vector < self.vectors):
                yield i, part, member, vector * self.lanes


@kernel
def reduce(epilogue: Epilogue, teams: Teams, *, arrays: Arrays) -> None:
    """From (outer, extent, inner) to (outer, parts, inner)."""
    axes, lanes, parts, members = teams
    combiners = [combiner for combiner, _ in epilogue.formula.reductions]
    dtypes = [to.dtype for to in arrays.partials]
    *starts, nbytes = accumulate((tuning.GPU_BLOCK * lanes * dtype.itemsize for dtype in dtypes), initial=0)
    shared = shared_memory(nbytes)
    own = task_index() % tuning.GPU_BLOCK * lanes
    slots = [(shared + start).view(dtype) + own for start, dtype in zip(starts, dtypes, strict=True)]

    with step(0):
        for i, part, member, column in teams.place():
            totals = [Variable(neutral(f, dtype, lanes)) for f, dtype in zip(combiners, dtypes, strict=True)]
            for row in loop(axes.extent, part * members + member, parts * members):
                terms = epilogue.compute_one(arrays, ravel([i, row, column], axes), lanes)
                for combiner, total, term in zip(combiners, totals, terms, strict=True):
                    total.value = FUNCTIONS[combiner](total.value, term)
            for slot, total in zip(slots, totals, strict=True):
                slot.store(total.value)

    with step(1):
        for i, part, member, column in teams.place():
            with when(equal(member, 0)):
                for combiner, slot, to in zip(combiners, slots, arrays.partials, strict=True):
                    total = Variable(slot.load(lanes))
                    for other in loop(members, 1):
                        total.value = FUNCTIONS[combiner](total.value, (slot + other * teams.side * lanes).load(lanes))
                    (to + ravel([i, part, column], [axes.outer, parts, axes.inner])).store(total.value)


def reduce_launch(sink: Sink, axes: ReducedAxes, lanes: int) -> Launch:
    """`lanes` are the most that the sink's arrays allow."""
    shared_bytes = tuning.GPU_BLOCK * lanes * sum(total.dtype.itemsize for total in sink.totals)
    teams = Teams.of(axes, lanes if shared_bytes <= ptx.MAX_SHARED_BYTES else 1)
    arrays = sink.with_partials(axes.outer * teams.parts * axes.inner)
    return reduce(Epilogue.by_elements(sink), teams, arrays=arrays).over(teams.threads)
