"""Im2Col, which is the direct convolution's packing on its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from minifw import tuning
from minifw.backends.cpu.conv.slabs import Slab, pack_windows
from minifw.backends.cpu.tasks import Cut, task_count
from minifw.backends.sweeps import Span, Sweep
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.ir.sink import Sink


@kernel
def _unfold(slab: Slab, *, x: Pointer, to: Pointer, spans: Sequence[Span], cut: Cut) -> None:
    first, stop = cut.range(task_index())
    rows = to + first * slab.depth
    pack_windows(slab, slab.channels, slab.depth, x=x, to=rows, spans=spans, index=0, rows=(first, stop)).call()


@dataclass(frozen=True)
class Unfold(Kernel):
    batch: int
    sweep: Sweep
    channels: int

    @property
    def summary(self) -> Summary:
        return Summary("WINDOW", "unfold")

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        rows = self.batch * prod(self.sweep.outputs)
        slab = Slab.of_all_taps(self.sweep.stencils, self.channels, self.channels)
        cycles = rows * (slab.depth * tuning.PACK_CYCLES + tuning.UNFOLDED_WINDOW_CYCLES)
        cut = Cut.into(rows, task_count(cycles))
        yield _unfold(slab, x=inputs[0], to=sink.target, spans=self.sweep.spans, cut=cut).over(cut.parts, cycles)
