"""Places in one arena for the arrays between stages. Those that do not live at the same time share memory."""

from bisect import bisect
from collections.abc import Iterable, Sequence
from typing import Protocol

from minifw import tuning
from minifw.codegen.kernel import ARENA_SLOT, Buffer
from minifw.compiler.rounding import round_up

ALIGNMENT = 64

_Range = tuple[int, int]


class _Gaps:
    """The free spans of the arena, in order. They are few, however many buffers live."""

    def __init__(self) -> None:
        self._spans: list[_Range] = [(0, 1 << 62)]

    def take(self, size: int) -> _Range:
        """The lowest that fits."""
        k, (start, end) = next((k, gap) for k, gap in enumerate(self._spans) if gap[1] - gap[0] >= size)
        self._spans[k : k + 1] = [(start + size, end)] if start + size < end else []
        return start, start + size

    def give_back(self, span: _Range) -> None:
        spans = self._spans
        start, end = span
        k = bisect(spans, span)
        if spans[k][0] == end:
            _, end = spans.pop(k)
        if k and spans[k - 1][1] == start:
            k -= 1
            start, _ = spans.pop(k)
        spans.insert(k, (start, end))


class User(Protocol):
    """A stage, or some of its launches."""

    @property
    def buffers_read(self) -> Sequence[Buffer]: ...

    @property
    def buffers_written(self) -> Sequence[Buffer]: ...

    @property
    def in_place(self) -> Sequence[tuple[Buffer, Buffer]]: ...


def buffers_used(wave: Iterable[User]) -> list[Buffer]:
    return [buffer for user in wave for buffer in (*user.buffers_read, *user.buffers_written)]


def _may_overwrite(user: User, new: Buffer, old: Buffer, wave: Sequence[User]) -> bool:
    return new in user.buffers_written and not any(old in other.buffers_read for other in wave if other is not user)


def place_buffers(waves: Sequence[Sequence[User]]) -> int:
    """Set the `start` of each buffer of the arena, and return its size. A wave's users may run at the same time."""
    uses = list(map(buffers_used, waves))
    last_use = {buffer: i for i, buffers in enumerate(uses) for buffer in buffers}
    gaps = _Gaps()
    live: dict[Buffer, _Range] = {}
    peak = 0
    for i, wave in enumerate(waves):
        for user in wave:
            for new, old in user.in_place:
                is_free = new.slot == ARENA_SLOT and new not in live and old in live and last_use[old] == i
                if is_free and _may_overwrite(user, new, old, wave):
                    live[new] = live.pop(old)
                    new.start = old.start
        for buffer in (buffer for user in wave for buffer in user.buffers_written):
            if buffer.slot == ARENA_SLOT and buffer not in live:
                live[buffer] = gaps.take(round_up(buffer.nbytes, ALIGNMENT) + tuning.ARENA_GAP_BYTES)
                buffer.start, end = live[buffer]
                peak = max(peak, end)
        for buffer in uses[i]:
            if last_use[buffer] == i and buffer in live:
                gaps.give_back(live.pop(buffer))
    return peak
