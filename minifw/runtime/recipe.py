"""What stands in for the values that a run did not store."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, compress, takewhile

from minifw import tuning
from minifw.backends.values import Value, next_serial
from minifw.runtime.graph import Tensor
from minifw.runtime.replay import SegmentPlan
from minifw.system.capacity import usable_bytes
from minifw.system.devices import CPU


class Pins:
    """The outputs of one segment that are read so regularly that storing them beats replaying."""

    def __init__(self) -> None:
        self.runs = 0
        self.names: frozenset[str] = frozenset()
        self._last_read: dict[str, int] = {}

    def count_run(self) -> None:
        self.runs += 1
        if self.names:
            self.names = frozenset(
                name for name in self.names if self.runs - self._last_read[name] < tuning.PIN_LIFETIME
            )

    def note_read(self, name: str, run: int) -> None:
        previous = self._last_read.get(name)
        self._last_read[name] = run
        if previous == run - 1:
            self.names |= {name}


def _nbytes(tensors: Iterable[Tensor]) -> int:
    return sum(x.type.nbytes for x in tensors)


def _within(room: float, tensors: Sequence[Tensor]) -> list[Tensor]:
    """As many of the first as fit."""
    totals = takewhile(lambda total: total <= room, accumulate(x.type.nbytes for x in tensors))
    return [x for x, _ in zip(tensors, totals, strict=False)]


class Recipe:
    """One run of a segment: the values from which its other outputs can be computed again.

    It needs no lock. Threads that meet here both replay, and get equal values.
    """

    __slots__ = ("_computed", "_given_away", "_remembered", "_serial", "_spent", "pins", "plan", "run")

    def __init__(self, plan: SegmentPlan, inputs: Sequence[Value], outputs: Sequence[Value], pins: Pins) -> None:
        self.plan = plan
        self.pins = pins
        self.run = pins.runs
        self._remembered: list[Value] | dict[Tensor, Value] = list(compress(chain(inputs, outputs), plan.remembers))
        self._computed: dict[Tensor, Value] = {}
        self._given_away: tuple[Tensor, ...] = ()
        self._spent = 0.0
        self._serial = next_serial()

    def known(self) -> Mapping[Tensor, Value]:
        """The values that it has without a replay."""
        if isinstance(remembered := self._remembered, list):  # most recipes are never asked
            tensors = compress(chain(self.plan.inputs, self.plan.outputs), self.plan.remembers)
            self._remembered = remembered = dict(zip(tensors, remembered, strict=True))
        return ChainMap(remembered, self._computed)

    def values(self, names: Sequence[str]) -> list[Value]:
        """Of these blobs, by one replay at most."""
        for name in names:
            self.pins.note_read(name, self.run)
        tensors = [self.plan.last[name] for name in names]
        known = self.known()
        if missing := [y for y in dict.fromkeys(tensors) if y not in known]:
            room = tuning.RECIPE_MEMORY_SHARE * usable_bytes()
            wanted = missing + self._foreseen(missing, known, room)
            new = dict(zip(wanted, self._replay(wanted, known), strict=True))
            computed = self._computed
            known = {**known, **computed, **new}
            self._computed = {y: known[y] for y in _within(room, [*new, *computed])}
        return [known[y] for y in tensors]

    def value_to_give_away(self, name: str) -> Value | None:
        """A large blob in row-major order, which is not kept, or None if it is better to ask for its value."""
        y = self.plan.last[name]
        known = self.known()
        large = y.device == CPU and y.type.nbytes >= tuning.GIVEN_AWAY_BYTES
        if not large or y in known or y in self._given_away or self._spent >= tuning.REPLAY_PATIENCE:
            return None
        self._given_away += (y,)
        self.pins.note_read(name, self.run)
        return self._replay([y], known, row_major=True)[0]

    def _replay(
        self, wanted: Sequence[Tensor], known: Mapping[Tensor, Value], row_major: bool = False
    ) -> Sequence[Value]:
        for x, value in known.items():
            if x.remembered and value.serial > self._serial:
                raise RuntimeError(f"blob {wanted[0].name!r} is lost: the update of {x.name!r} that it read was undone")
        values, share = self.plan.replay(wanted, known, row_major)
        self._spent += max(share, tuning.LEAST_REPLAY_SHARE)
        return values

    def _foreseen(self, missing: list[Tensor], known: Mapping[Tensor, Value], room: float) -> list[Tensor]:
        """The other blobs to compute now. The smallest spare the most replays for their memory."""
        if self._spent < tuning.REPLAY_PATIENCE:
            return []
        taken = _nbytes([*self._computed, *missing])
        settled = {*known, *missing}
        others = [y for y in self.plan.unstored if y not in settled]
        allowance = tuning.FORESEEN_BYTES + tuning.FORESEEN_GROWTH * (self._spent - tuning.REPLAY_PATIENCE) * taken
        return _within(min(allowance, room - taken), sorted(others, key=lambda y: y.type.nbytes))
