"""The kernel for running sums and products."""

from collections.abc import Iterator, Sequence

from minifw import tuning
from minifw.backends.accumulating import Accumulation, accumulate_columns
from minifw.backends.cpu.tasks import Cut, task_count
from minifw.codegen.builder import builder
from minifw.codegen.control import loop, vectors
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int
from minifw.compiler.ir.sink import Sink
from minifw.compiler.trace.primitives.accumulating import Running


@kernel
def _accumulate(combiner: Running, single: bool, *, x: Pointer, to: Pointer, length: Int, inner: Int, cut: Cut) -> None:
    lanes = 1 if single else builder().target.lanes(x.dtype)
    first, stop = cut.range(task_index())
    for outer in loop(stop, first):
        for column, count in [(0, 1)] if single else vectors(inner, 0, lanes):
            start = outer * length * inner + column
            accumulate_columns(combiner, x + start, to + start, length, inner, lanes, count)


class Accumulate(Accumulation):
    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        [x] = inputs
        cycles = self.summary.work * tuning.REDUCED_TERM_CYCLES
        cut = Cut.into(self.outer, task_count(cycles, per_thread=1))
        sizes = {"length": self.length, "inner": self.inner}
        yield _accumulate(self.combiner, self.inner == 1, x=x, to=sink.target, cut=cut, **sizes).over(cut.parts, cycles)
