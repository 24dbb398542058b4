"""An output that is written late has memory to spare until then, as a weight's gradient has during the forward pass."""

from collections.abc import Collection, Sequence
from itertools import accumulate

from minifw import tuning
from minifw.codegen.kernel import ARENA_SLOT, Buffer
from minifw.compiler.passes.arena import ALIGNMENT, User, buffers_used
from minifw.compiler.rounding import round_up


def lodge_buffers(waves: Sequence[Sequence[User]], slots: Collection[int]) -> None:
    """Move buffers that would make up the arena's peak into the outputs at these slots."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for i, wave in enumerate(waves):
        for buffer in buffers_used(wave):
            first.setdefault(buffer, i)
            last[buffer] = i
    large = [buffer for buffer in first if buffer.nbytes >= tuning.LEASED_BYTES]
    inner = [buffer for buffer in large if buffer.slot == ARENA_SLOT]
    growth = [0] * (len(waves) + 1)
    for buffer in inner:
        growth[first[buffer]] += buffer.nbytes
        growth[last[buffer] + 1] -= buffer.nbytes
    totals = list(accumulate(growth))
    peak = totals.index(max(totals))
    waiting = sorted((x for x in inner if first[x] <= peak <= last[x]), key=lambda x: -x.nbytes)
    for host in [buffer for buffer in large if buffer.slot in slots]:
        starts = {}
        used = 0
        for guest in waiting:
            if last[guest] < first[host] and used + guest.nbytes <= host.nbytes:
                starts[guest] = used
                used += round_up(guest.nbytes, ALIGNMENT)
        if used >= tuning.LEAST_LODGED_SHARE * host.nbytes:
            for guest, start in starts.items():
                guest.slot = host.slot
                guest.start = start
                waiting.remove(guest)
