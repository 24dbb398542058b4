"""Im2Col, which is the direct convolution's packing on its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from minifw.backends.cpu.epilogue import Epilogue
from minifw.backends.cpu.jobs import Cut, Job, task_count
from minifw.backends.cpu.packing import Slab, pack_windows
from minifw.backends.sweeps import Span, Sweep
from minifw.codegen.kernel import kernel, task_index
from minifw.codegen.memory import Pointer


@kernel
def _unfold(slab: Slab, *, x: Pointer, to: Pointer, spans: Sequence[Span], cut: Cut) -> None:
    first, stop = cut.range(task_index())
    rows = to + first * slab.depth
    pack_windows(slab, slab.channels, slab.depth, x=x, to=rows, spans=spans, index=0, rows=(first, stop)).call()


@dataclass(frozen=True)
class Unfold:
    algorithm: ClassVar[str] = "WINDOW"
    columns: ClassVar[int] = 0
    reduces: ClassVar[bool] = False
    summary: ClassVar[tuple[str, int]] = "unfold", 0

    batch: int
    sweep: Sweep
    channels: int

    def jobs(self, inputs: Sequence[Pointer], epilogue: Epilogue) -> Iterator[Job]:
        steps, rows = self.sweep.steps, self.batch * prod(self.sweep.outputs)
        slab = Slab(steps, self.channels, tuple(step.taps for step in steps), self.channels)
        cycles = rows * (slab.depth / 4 + 8)
        cut = Cut.into(rows, task_count(cycles))
        yield Job(
            _unfold(slab, x=inputs[0], to=epilogue.arrays.stores[0], spans=self.sweep.spans, cut=cut), cut.parts, cycles
        )
