"""Places in one arena for the arrays between stages. Those that do not live at the same time share memory."""

from bisect import bisect, insort
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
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


@dataclass(eq=False, slots=True)
class _Block:
    """The memory of a buffer, and of those that take it over in place, from one wave to another."""

    size: int
    first: int
    last: int


def _blocks(waves: Sequence[Sequence[User]]) -> dict[Buffer, _Block]:
    last_use = {buffer: i for i, wave in enumerate(waves) for buffer in buffers_used(wave)}
    blocks: dict[Buffer, _Block] = {}
    for i, wave in enumerate(waves):
        for user in wave:
            for new, old in user.in_place:
                is_free = new.slot == ARENA_SLOT and new not in blocks and old in blocks and last_use[old] == i
                if is_free and _may_overwrite(user, new, old, wave):
                    blocks[new] = blocks[old]
                    blocks[new].last = last_use[new]
                    last_use[old] = -1  # nothing else can have it
        for buffer in (buffer for user in wave for buffer in user.buffers_written):
            if buffer.slot == ARENA_SLOT and buffer not in blocks:
                size = round_up(buffer.nbytes, ALIGNMENT) + tuning.ARENA_GAP_BYTES
                blocks[buffer] = _Block(size, i, last_use[buffer])
    return blocks


def _in_turn(blocks: Iterable[_Block]) -> tuple[dict[_Block, int], int]:
    """Each starts in the lowest gap that there is when it is first written. Also gives the most that live at once."""
    gaps = _Gaps()
    starts = {}
    live: list[tuple[int, _Range]] = []
    used = 0
    most = 0
    for block in blocks:
        while live and live[0][0] < block.first:
            _, (start, end) = heappop(live)
            gaps.give_back((start, end))
            used -= end - start
        span = gaps.take(block.size)
        heappush(live, (block.last, span))
        starts[block] = span[0]
        used += block.size
        most = max(most, used)
    return starts, most


def _largest_first(blocks: Iterable[_Block]) -> dict[_Block, int]:
    """Each starts in the lowest gap that the larger ones leave for all its life. It takes longer, and wastes less."""
    starts = {}
    placed: list[tuple[int, int, int, int]] = []
    for block in sorted(blocks, key=lambda block: -block.size):
        start = 0
        for low, high, first, last in placed:
            if first <= block.last and block.first <= last:
                if start + block.size <= low:
                    break
                start = max(start, high)
        insort(placed, (start, start + block.size, block.first, block.last))
        starts[block] = start
    return starts


def _end(starts: Mapping[_Block, int]) -> int:
    return max((start + block.size for block, start in starts.items()), default=0)


def place_buffers(waves: Sequence[Sequence[User]]) -> int:
    """Set the `start` of each buffer of the arena, and return its size. A wave's users may run at the same time."""
    blocks = _blocks(waves)
    starts, least = _in_turn(dict.fromkeys(blocks.values()))
    is_wasteful = _end(starts) - least > max(tuning.WASTED_ARENA_SHARE * least, tuning.WASTED_ARENA_BYTES)
    if is_wasteful and len(starts) <= tuning.MAX_SORTED_BLOCKS:
        starts = min(starts, _largest_first(starts), key=_end)
    for buffer, block in blocks.items():
        buffer.start = starts[block]
    return _end(starts)
