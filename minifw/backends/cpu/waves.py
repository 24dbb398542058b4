"""Which launches run at the same time. Threads wait for each other only at the end of such a *wave*.

Heavy launches keep their order, so arrays live about as long as the passes meant. A light one, such as a parameter's
update, joins the wave of a heavy neighbour that it does not depend on.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from minifw import tuning
from minifw.codegen.kernel import Address, Buffer, Callback, Launch
from minifw.compiler.ir.stage import Stage
from minifw.compiler.rounding import round_up


@dataclass(eq=False, slots=True)
class Member:
    """Of a wave: a launch, a callback, or the launches that take turns for several rounds."""

    launches: Sequence[Launch | Callback]
    stage: int = 0
    buffers_read: Sequence[Buffer] = ()
    buffers_written: Sequence[Buffer] = ()
    in_place: Sequence[tuple[Buffer, Buffer]] = ()
    waits_for: set["Member"] = field(default_factory=set)

    @property
    def sociable(self) -> Launch | None:
        """Its one launch, unless it needs a wave to itself."""
        launch = self.launches[0]
        is_short = isinstance(launch, Launch) and launch.rounds == 1 and launch.cycles < tuning.MAX_CALL_CYCLES
        return launch if is_short and isinstance(launch, Launch) else None


Wave = list[Member]


def _turns(launches: Sequence[Launch | Callback]) -> Iterator[list[Launch | Callback]]:
    for rounds, group in groupby(launches, lambda launch: launch.rounds if isinstance(launch, Launch) else 1):
        alike = list(group)
        yield from [alike] if rounds > 1 else ([launch] for launch in alike)


def _members(number: int, stage: Stage, launches: Sequence[Launch | Callback]) -> Iterator[Member]:
    """Of a stage's buffers, each has those that it is given. It is taken to write all that the stage does."""
    read = stage.buffers_read
    written = stage.buffers_written
    if len(launches) == 1:
        yield Member(launches, number, read, written, stage.in_place)
        return
    for turn in _turns(launches):
        given = {x.buffer for each in turn if isinstance(each, Launch) for x in each.leaves if type(x) is Address}
        own_read = [buffer for buffer in read if buffer in given]
        own_written = [buffer for buffer in written if buffer in given]
        yield Member(turn, number, own_read, own_written, stage.in_place)


def _link(members: Sequence[Member]) -> None:
    writer: dict[Buffer, Member] = {}
    readers: dict[Buffer, list[Member]] = defaultdict(list)
    for member in members:
        for buffer in (*member.buffers_read, *member.buffers_written):
            if buffer in writer:
                member.waits_for.add(writer[buffer])
        for buffer in member.buffers_written:
            member.waits_for.update(readers.pop(buffer, ()))
            writer[buffer] = member
        for buffer in member.buffers_read:
            readers[buffer].append(member)


class _Schedule:
    def __init__(self, threads: int) -> None:
        self.waves: list[Wave] = []
        self._threads = threads
        self._places: dict[Member, int] = {}
        self._light: list[Member] = []
        """Those that have no place yet."""
        self._first_open = 0
        """Earlier waves take no more members."""
        self._has_room = True
        """That wave leaves threads idle."""

    def _earliest(self, member: Member) -> int:
        return max([self._first_open, *(self._places[other] + 1 for other in member.waits_for)])

    def _place(self, member: Member, wave: int) -> None:
        if wave == len(self.waves):
            self.waves.append([])
        self.waves[wave].append(member)
        self._places[member] = wave

    def place_light(self) -> None:
        for member in self._light:
            self._place(member, self._earliest(member))
        self._light = []

    def _place_light_before(self, heavy: Member) -> None:
        needed = set(heavy.waits_for)
        for member in reversed(self._light):
            if member in needed:
                needed |= member.waits_for
        for member in self._light:
            if member in needed:
                self._place(member, self._earliest(member))
        self._light = [member for member in self._light if member not in needed]

    def _place_light_beside(self, wave: int) -> None:
        waiting = []
        for member in self._light:
            if all(self._places.get(other, wave) < wave for other in member.waits_for):
                self._place(member, wave)
            else:
                waiting.append(member)
        self._light = waiting

    def _fills(self, launch: Launch) -> bool:
        """Whether it keeps all threads busy for so long that a wave of its own costs little."""
        is_even = launch.tasks >= tuning.EVEN_WAVE_SHARE * round_up(launch.tasks, self._threads)
        return is_even and launch.cycles >= tuning.FULL_WAVE_CYCLES * (self._threads - 1)

    def add(self, member: Member) -> None:
        if not (launch := member.sociable):
            self.place_light()
            self._place(member, len(self.waves))
            self._first_open = len(self.waves)
            self._has_room = True
        elif launch.cycles < tuning.LIGHT_CYCLES * (self._threads - 1):
            self._light.append(member)
            if len(self._light) >= tuning.MAX_LIGHT_LAUNCHES:
                self.place_light()
                self._first_open = len(self.waves) - 1
        else:
            self._add_heavy(member, self._fills(launch))

    def _add_heavy(self, member: Member, fills: bool) -> None:
        self._place_light_before(member)
        wave = self._earliest(member)
        if wave == self._first_open and fills and not self._has_room:
            wave += 1
        self._has_room = not fills and (wave > self._first_open or self._has_room)
        self._first_open = wave
        self._place(member, wave)
        self._place_light_beside(wave)


def in_waves(stages: Sequence[Stage], launches: Sequence[Sequence[Launch | Callback]], threads: int) -> list[Wave]:
    """From the launches of each stage."""
    members = [member for i, stage in enumerate(stages) for member in _members(i, stage, launches[i])]
    _link(members)
    schedule = _Schedule(threads)
    for member in members:
        schedule.add(member)
    schedule.place_light()
    return schedule.waves
