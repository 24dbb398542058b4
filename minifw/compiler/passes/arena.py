"""Places in one arena for the arrays between stages. Those that do not live at the same time share memory."""

from bisect import bisect
from collections.abc import Sequence

from minifw import tuning
from minifw.codegen.kernel import ARENA_SLOT, Buffer
from minifw.compiler.ir.stage import Stage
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


def place_buffers(waves: Sequence[Sequence[Stage]]) -> int:
    """Set the `start` of each buffer of the arena, and return its size. A wave's stages may run at the same time."""
    uses = [[buffer for stage in wave for buffer in (*stage.buffers_read, *stage.buffers_written)] for wave in waves]
    last_use = {buffer: i for i, buffers in enumerate(uses) for buffer in buffers}
    gaps = _Gaps()
    live: dict[Buffer, _Range] = {}
    peak = 0
    for i, wave in enumerate(waves):
        for new, old in wave[0].in_place if len(wave) == 1 else ():
            if new.slot == ARENA_SLOT and new not in live and old in live and last_use[old] == i:
                live[new] = live.pop(old)
                new.start = old.start
        for buffer in (buffer for stage in wave for buffer in stage.buffers_written):
            if buffer.slot == ARENA_SLOT and buffer not in live:
                live[buffer] = gaps.take(round_up(buffer.nbytes, ALIGNMENT) + tuning.ARENA_GAP_BYTES)
                buffer.start, end = live[buffer]
                peak = max(peak, end)
        for buffer in uses[i]:
            if last_use[buffer] == i and buffer in live:
                gaps.give_back(live.pop(buffer))
    return peak
