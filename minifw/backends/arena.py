"""Places in one arena for the arrays between stages. Those that do not live at the same time share memory."""

from bisect import bisect
from collections.abc import Iterator, Sequence

from minifw.backends.rounding import round_up
from minifw.backends.stages import ARENA_SLOT, Stage
from minifw.codegen.kernel import Buffer
from minifw.planner import expressions as ex

ALIGNMENT = 64


def _reusable(stage: Stage) -> Iterator[tuple[Buffer, Buffer]]:
    """Each store, with the operands that the loop reads only at the position it writes."""
    if not stage.operands:
        return
    operands = list(zip(stage.bound.operands, stage.operands, strict=True))
    elsewhere = {x.buffer for x in stage.inputs} | {x.buffer for view, x in operands if not view.is_whole}
    for expr, store in zip(stage.bound.stores, stage.stores, strict=True):
        for view, operand in operands:
            if (
                expr.kind != ex.PLACE
                and operand.buffer not in elsewhere
                and operand.buffer.nbytes == store.buffer.nbytes
                and view.size == expr.size
            ):
                yield store.buffer, operand.buffer


def place_buffers(stages: Sequence[Stage]) -> int:
    """Give each buffer of the arena the lowest gap that it fits while it lives. Returns the arena's size."""
    last_use = {buffer: i for i, stage in enumerate(stages) for buffer in (*stage.reads, *stage.writes)}
    gaps = [(0, 1 << 62)]  # in order. They are few, however many buffers live
    spans: dict[Buffer, tuple[int, int]] = {}
    peak = 0
    for i, stage in enumerate(stages):
        for new, old in _reusable(stage):
            if new.slot == ARENA_SLOT and new not in spans and old in spans and last_use[old] == i:
                spans[new], new.start = spans.pop(old), old.start
        for buffer in stage.writes:
            if buffer.slot == ARENA_SLOT and buffer not in spans:
                # The extra cache lines keep arrays of equal size from sharing their cache sets.
                size = round_up(buffer.nbytes, ALIGNMENT) + 5 * ALIGNMENT
                k, (start, end) = next((k, gap) for k, gap in enumerate(gaps) if gap[1] - gap[0] >= size)
                gaps[k : k + 1] = [(start + size, end)] if start + size < end else []
                buffer.start, spans[buffer] = start, (start, start + size)
                peak = max(peak, start + size)
        for buffer in (*stage.reads, *stage.writes):
            if last_use[buffer] == i and buffer in spans:
                start, end = spans.pop(buffer)
                k = bisect(gaps, (start, end))
                if gaps[k][0] == end:
                    end = gaps.pop(k)[1]
                if k and gaps[k - 1][1] == start:
                    start = gaps.pop(k := k - 1)[0]
                gaps.insert(k, (start, end))
    return peak
