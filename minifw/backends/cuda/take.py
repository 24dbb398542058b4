"""Slices at given indices. Each thread copies one vector of a slice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from minifw.backends.cuda.loops import lanes_for
from minifw.backends.cuda.threads import thread
from minifw.backends.epilogue import Epilogue
from minifw.backends.indexing import Sizes
from minifw.codegen.control import unravel
from minifw.codegen.kernel import Address, Launch, kernel
from minifw.codegen.memory import Pointer
from minifw.codegen.values import where, within
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.ir.sink import Arrays, Sink


@dataclass(frozen=True)
class Take(Kernel):
    outer: int
    sizes: Sizes

    @property
    def size(self) -> int:
        return self.outer * self.sizes.indices * self.sizes.inner

    @property
    def summary(self) -> Summary:
        return Summary("FUSED", "take", self.size)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        x, indices = inputs
        lanes = lanes_for(sink, self.sizes.inner)
        launch = _take(self, Epilogue.by_elements(sink), lanes, x=x, indices=indices, arrays=sink.arrays)
        yield launch.over(self.size // lanes)


@kernel
def _take(t: Take, epilogue: Epilogue, lanes: int, *, x: Pointer, indices: Pointer, arrays: Arrays) -> None:
    size, count, inner = t.sizes
    for [i] in thread([t.size // lanes]):
        outer, k, j = unravel(i, [t.outer, count, inner // lanes])
        index = (indices + k).load()
        row = outer * size + where(within(index, size), index, 0)
        epilogue.compute_one(arrays, i * lanes, lanes, (x + row * inner + j * lanes).load(lanes))
