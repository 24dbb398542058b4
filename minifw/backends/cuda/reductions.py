"""Reductions. A thread takes every so many rows, and then one thread of its team joins the team's totals.

A long reduction is cut among several teams. Whichever ends last joins their results, always in the same order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, Self

from minifw import tuning
from minifw.backends.cuda.threads import WARP, counter, is_last, shared_memory, step
from minifw.backends.epilogue import Epilogue
from minifw.backends.operations import FUNCTIONS, neutral
from minifw.codegen import ptx
from minifw.codegen.control import Variable, loop, ravel, unravel, when
from minifw.codegen.kernel import Code, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, Register, as_register, equal
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.ir.walks import ReducedAxes
from minifw.compiler.rounding import ceil_div
from minifw.tensor_types import BOOL, DType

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
    def tiles(self) -> int:
        return ceil_div(self.vectors, self.side)

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.axes.outer, self.parts, self.tiles

    @property
    def in_a_block(self) -> int:
        return tuning.GPU_BLOCK // (self.members * self.side)

    @property
    def threads(self) -> int:
        return ceil_div(prod(self.grid), self.in_a_block) * tuning.GPU_BLOCK

    def place(self) -> Iterator["_Place"]:
        """That of the running thread, if it has any."""
        block, local = unravel(task_index(), [0, tuning.GPU_BLOCK])
        slot, member, across = unravel(local, [0, self.members, self.side])
        team = block * self.in_a_block + slot
        with when((slot < self.in_a_block) & (team < prod(self.grid))):
            i, part, tile = unravel(team, self.grid)
            vector = tile * self.side + across
            with when(vector < self.vectors):
                yield _Place(slot, i, part, tile, member, across, vector)


class _Place(NamedTuple):
    team: Int
    """Within the block."""
    outer: Int
    part: Int
    tile: Int
    member: Int
    across: Int
    """Within the tile."""
    vector: Int


class _Totals:
    """A thread's running total of each reduction, and the place where the rest of its team can see that."""

    def __init__(self, epilogue: Epilogue, teams: Teams, dtypes: Sequence[DType]) -> None:
        self._teams = teams
        self._combiners = [combiner for combiner, _ in epilogue.formula.reductions]
        sizes = (tuning.GPU_BLOCK * teams.lanes * dtype.itemsize for dtype in dtypes)
        *starts, end = accumulate(sizes, initial=0)
        shared = shared_memory(end + tuning.GPU_BLOCK)
        own = task_index() % tuning.GPU_BLOCK * teams.lanes
        self._slots = [(shared + start).view(dtype) + own for start, dtype in zip(starts, dtypes, strict=True)]
        self.is_last = (shared + end).view(BOOL)
        """For each team of the block."""

    def _joined(self, first: Sequence[Register], rows: Iterable[Sequence[Register]]) -> list[Register]:
        totals = list(map(Variable, first))
        for terms in rows:
            for combiner, total, term in zip(self._combiners, totals, terms, strict=True):
                total.value = FUNCTIONS[combiner](total.value, term)
        return [total.value for total in totals]

    def take(self, rows: Iterable[Sequence[Register]]) -> None:
        lanes = self._teams.lanes
        zeros = [
            neutral(combiner, slot.dtype, lanes) for combiner, slot in zip(self._combiners, self._slots, strict=True)
        ]
        _store(self._slots, 0, self._joined(zeros, rows))

    def of_team(self) -> list[Register]:
        """For its first member, a step after `take`."""
        teams = self._teams
        others = (
            _load(self._slots, member * teams.side * teams.lanes, teams.lanes) for member in loop(teams.members, 1)
        )
        return self._joined(_load(self._slots, 0, teams.lanes), others)


def _load(arrays: Sequence[Pointer], at: Int, lanes: int) -> list[Register]:
    return [(array + at).load(lanes) for array in arrays]


def _store(arrays: Sequence[Pointer], at: Int, results: Sequence[Register]) -> None:
    for array, result in zip(arrays, results, strict=True):
        (array + at).store(result)


@kernel
def reduce(
    epilogue: Epilogue,
    teams: Teams,
    then: Callable[[Int], None] | None = None,
    *,
    arrays: Arrays,
    results: Sequence[Pointer],
    arrivals: Pointer | None,
) -> None:
    """From (outer, extent, inner) to (outer, inner). A thread that has stored a vector of those calls `then` for it."""
    axes, lanes, parts, members = teams
    totals = _Totals(epilogue, teams, [y.dtype for y in results])

    def element(at: _Place, row: Int, rows: int) -> Int:
        return ravel([at.outer, row, at.vector * lanes], [axes.outer, rows, axes.inner])

    def finish(at: _Place) -> None:
        _store(results, element(at, 0, 1), totals.of_team())
        if then:
            then(at.outer * teams.vectors + at.vector)

    with step(0):
        for at in teams.place():
            rows = loop(axes.extent, at.part * members + at.member, parts * members)
            totals.take(epilogue.compute_one(arrays, element(at, row, axes.extent), lanes) for row in rows)
    with step(1):
        for at in teams.place():
            with when(equal(at.member, 0)):
                if arrivals is None:
                    finish(at)
                else:
                    _store(arrays.partials, element(at, at.part, parts), totals.of_team())
    if arrivals is None:
        return
    with step(2):
        for at in teams.place():
            with when(equal(at.member + at.across, 0)):
                (totals.is_last + at.team).store(is_last(arrivals + at.outer * teams.tiles + at.tile, parts))
    with step(3):
        for at in teams.place():
            with when((totals.is_last + at.team).load()):
                rows = loop(parts, at.member, members)
                totals.take(_load(arrays.partials, element(at, part, parts), lanes) for part in rows)
    with step(4):
        for at in teams.place():
            with when((totals.is_last + at.team).load() & equal(at.member, 0)):
                finish(at)


def teams_for(sink: Sink, axes: ReducedAxes, lanes: int) -> Teams:
    """`lanes` are the most that the sink's arrays allow."""
    shared_bytes = tuning.GPU_BLOCK * (lanes * sum(total.dtype.itemsize for total in sink.totals) + 1)
    return Teams.of(axes, lanes if shared_bytes <= ptx.MAX_SHARED_BYTES else 1)


def reduce_launch(sink: Sink, teams: Teams) -> Launch:
    axes = teams.axes
    arrays = sink.with_partials(axes.outer * teams.parts * axes.inner)
    sink.partials = sink.totals  # so that no other launch follows
    arrivals = counter(axes.outer * teams.tiles) if teams.parts > 1 else None
    launch = reduce(Epilogue.by_elements(sink), teams, arrays=arrays, results=sink.totals, arrivals=arrivals)
    return launch.over(teams.threads)


@kernel
def _followed(first: Code, second: Code, tasks: int, *, leaves: Sequence[Sequence[Any]]) -> None:
    def then(vector: Int) -> None:
        for task in range(tasks):
            Launch(*second, list(leaves[1])).inline(as_register(vector * tasks + task))

    body, static, structure = first
    Launch(body, (*static, then), structure, list(leaves[0])).inline(task_index())


def followed_by(reduction: Launch, elementwise: Launch) -> Launch:
    """One launch for a reduction and a loop over its results, whose vectors are no longer than the reduction's."""
    _, teams = reduction.static
    tasks = elementwise.tasks // (teams.axes.outer * teams.vectors)
    launch = _followed(reduction.code, elementwise.code, tasks, leaves=[reduction.leaves, elementwise.leaves])
    return launch.over(reduction.tasks)
