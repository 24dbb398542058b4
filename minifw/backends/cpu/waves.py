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
    """Of a wave: a launch, a callback, the pieces of a stage, or the launches that take turns for several rounds."""

    launches: Sequence[Launch | Callback]
    stage: int = 0
    buffers_read: Sequence[Buffer] = ()
    buffers_written: Sequence[Buffer] = ()
    in_place: Sequence[tuple[Buffer, Buffer]] = ()
    waits_for: set["Member"] = field(default_factory=set)
    tasks: int = 0
    cycles: float = 0
    is_solitary: bool = False
    """It needs a wave to itself, since it is no single native call."""

    def __post_init__(self) -> None:
        for launch in self.launches:
            if isinstance(launch, Launch) and launch.rounds == 1:
                self.tasks += launch.tasks
                self.cycles += launch.cycles
            else:
                self.is_solitary = True
        self.is_solitary |= self.cycles >= tuning.MAX_CALL_CYCLES


Wave = list[Member]


def _grouped(launches: Sequence[Launch | Callback]) -> Iterator[list[Launch | Callback]]:
    def bond(launch: Launch | Callback) -> object:
        if isinstance(launch, Launch) and (launch.is_piece or launch.rounds > 1):
            return launch.rounds
        return id(launch)

    return (list(group) for _, group in groupby(launches, bond))


def _members(number: int, stage: Stage, launches: Sequence[Launch | Callback]) -> Iterator[Member]:
    """Of a stage's buffers, each has those that it is given. It is taken to write all that the stage does."""
    read = stage.buffers_read
    written = stage.buffers_written
    if len(launches) == 1:
        yield Member(launches, number, read, written, stage.in_place)
        return
    for group in _grouped(launches):
        given = {x.buffer for each in group if isinstance(each, Launch) for x in each.leaves if type(x) is Address}
        own_read = [buffer for buffer in read if buffer in given]
        own_written = [buffer for buffer in written if buffer in given]
        yield Member(group, number, own_read, own_written, stage.in_place)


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
        self._lengths: list[float] = []
        """About the cycles for which each wave's divided members keep a thread busy."""
        self._threads = threads
        self._places: dict[Member, int] = {}
        self._light: list[Member] = []
        """Those that have no place yet."""
        self._first_open = 0
        """Earlier waves take no more members."""
        self._heavy: list[int] = []
        """The open waves that have a heavy member, in order."""

    def _earliest(self, member: Member) -> int:
        return max([self._first_open, *(self._places[other] + 1 for other in member.waits_for)])

    def _place(self, member: Member, wave: int) -> None:
        if wave == len(self.waves):
            self.waves.append([])
            self._lengths.append(0)
        if member.tasks > 1:
            self._lengths[wave] += member.cycles / min(member.tasks, self._threads)
        self.waves[wave].append(member)
        self._places[member] = wave

    def _close(self, first_open: int) -> None:
        self._first_open = first_open
        self._heavy = [wave for wave in self._heavy if wave >= first_open]

    def _place_early(self, light: Member) -> None:
        """If it can be, in a wave that threads share anyway, and that outlasts its tasks."""
        earliest = self._earliest(light)
        hosts = (i for i in range(earliest, len(self.waves)) if self._lengths[i] * light.tasks >= light.cycles)
        self._place(light, next(hosts, earliest))

    def place_light(self) -> None:
        for member in self._light:
            self._place_early(member)
        self._light = []

    def _place_light_before(self, heavy: Member) -> None:
        needed = set(heavy.waits_for)
        for member in reversed(self._light):
            if member in needed:
                needed |= member.waits_for
        for member in self._light:
            if member in needed:
                self._place_early(member)
        self._light = [member for member in self._light if member not in needed]

    def _place_light_beside(self, wave: int) -> None:
        waiting = []
        for member in self._light:
            if all(self._places.get(other, wave) < wave for other in member.waits_for):
                self._place(member, wave)
            else:
                waiting.append(member)
        self._light = waiting

    def _fills(self, member: Member) -> bool:
        """Whether it keeps all threads busy for so long that a wave of its own costs little."""
        is_even = member.tasks >= tuning.EVEN_WAVE_SHARE * round_up(member.tasks, self._threads)
        can_be_balanced = member.tasks >= tuning.FEW_TASKS_PER_THREAD * self._threads
        return is_even and can_be_balanced and member.cycles >= tuning.FULL_WAVE_CYCLES * (self._threads - 1)

    def _is_light(self, member: Member) -> bool:
        return member.cycles < tuning.LIGHT_CYCLES * (self._threads - 1)

    def _suits(self, heavy: Member, wave: Wave) -> bool:
        return not all(self._fills(member) or self._is_light(member) for member in (heavy, *wave))

    def _add_heavy(self, member: Member) -> None:
        self._place_light_before(member)
        earliest = self._earliest(member)
        recent = (wave for wave in self._heavy[-tuning.JOINED_WAVES :] if wave >= earliest)
        wave = next((wave for wave in recent if self._suits(member, self.waves[wave])), None)
        if wave is None:
            wave = max(earliest, self._heavy[-1] + 1) if self._heavy else earliest
            self._heavy.append(wave)
        self._place(member, wave)
        self._place_light_beside(wave)
        if len(self._heavy) > tuning.OPEN_WAVES:
            self._close(self._heavy[1])

    def add(self, member: Member) -> None:
        if member.is_solitary:
            self.place_light()
            self._place(member, len(self.waves))
            self._close(len(self.waves))
        elif self._is_light(member):
            self._light.append(member)
            if len(self._light) >= tuning.MAX_LIGHT_LAUNCHES:
                self.place_light()
                self._close(max(len(self.waves) - tuning.OPEN_WAVES, self._first_open))
        else:
            self._add_heavy(member)


def in_waves(stages: Sequence[Stage], launches: Sequence[Sequence[Launch | Callback]], threads: int) -> list[Wave]:
    """From the launches of each stage."""
    members = [member for i, stage in enumerate(stages) for member in _members(i, stage, launches[i])]
    _link(members)
    schedule = _Schedule(threads)
    for member in members:
        schedule.add(member)
    schedule.place_light()
    return schedule.waves
