"""Slices at given indices. Each thread copies one vector of a slice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from minifw.backends.cuda.jobs import Job, Kernel, Site, Threads, thread
from minifw.backends.cuda.loops import Arrays, Chain, Sink
from minifw.backends.indexing import Sizes
from minifw.codegen.control import unravel
from minifw.codegen.kernel import Address, kernel
from minifw.codegen.memory import Pointer
from minifw.codegen.values import where, within


@dataclass(frozen=True)
class Take(Kernel):
    outer: int
    sizes: Sizes

    algorithm = "FUSED"

    @property
    def size(self) -> int:
        return self.outer * prod(self.sizes[1:])

    @property
    def summary(self) -> tuple[str, int]:
        return "take", self.size

    def queue(self, site: Site, inputs: Sequence[Address], sink: Sink) -> Iterator[Job]:
        lanes = sink.lanes(self.sizes[2])
        yield Threads(site.gpu, take(self, sink.chain, lanes, xs=inputs, arrays=sink.arrays), self.size // lanes)


@kernel
def take(t: Take, chain: Chain, lanes: int, *, xs: Sequence[Pointer], arrays: Arrays) -> None:
    (x, indices), (size, count, inner) = xs, t.sizes
    for [i] in thread([t.size // lanes]):
        outer, k, j = unravel(i, [t.outer, count, inner // lanes])
        index = (indices + k).load()
        row = outer * size + where(within(index, size), index, 0)
        chain.apply(arrays, i * lanes, lanes, (x + row * inner + j * lanes).load(lanes))
