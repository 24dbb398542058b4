"""Running sums and products. Each thread goes down one column."""

from collections.abc import Iterator, Sequence

from minifw.backends.accumulating import Accumulation, accumulate_columns
from minifw.backends.cuda.threads import thread
from minifw.codegen.kernel import Address, Launch, kernel
from minifw.codegen.memory import Pointer
from minifw.compiler.ir.sink import Sink


class Accumulate(Accumulation):
    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        [x] = inputs
        yield _accumulate(self, x=x, to=sink.target).over(self.outer * self.inner)


@kernel
def _accumulate(a: Accumulate, *, x: Pointer, to: Pointer) -> None:
    for outer, column in thread([a.outer, a.inner]):
        start = outer * a.length * a.inner + column
        accumulate_columns(a.combiner, x + start, to + start, a.length, a.inner)
