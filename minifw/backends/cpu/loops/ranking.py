"""The kernel for the best elements of each row: one pass, which keeps them in a heap with the worst at its root."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minifw import tuning
from minifw.backends.cpu.tasks import Cut, scratch, task_count
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, as_long_as, loop, vectors, when
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.maths import isnan
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, Register, any_lane, as_register, at_most, equal, where
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.ir.sink import Sink
from minifw.compiler.trace.symbolic import Symbolic, call_kernel
from minifw.tensor_types import INT64, DType


def _merit_type(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}") if dtype.kind == "f" else dtype


def _merit(x: Register, largest: bool) -> Register:
    """An integer that is the larger the better x is. The bits of a float are its sign and its magnitude."""
    if x.dtype.kind == "f":
        most = int(np.iinfo(_merit_type(x.dtype)).max)
        bits = x.view(_merit_type(x.dtype))
        x = where(isnan(x), most, where(bits < 0, -(bits & most), bits))
    return x if largest else ~x


class _Entry(NamedTuple):
    merit: Register
    position: Register

    def is_worse_than(self, other: "_Entry") -> Register:
        return (self.merit < other.merit) | (equal(self.merit, other.merit) & (self.position > other.position))


class _Heap(NamedTuple):
    """Neither child of entry i, at 2i + 1 and 2i + 2, is worse than it."""

    merits: Pointer
    positions: Pointer

    def read(self, i: Int) -> _Entry:
        return _Entry((self.merits + i).load(), (self.positions + i).load())

    def write(self, i: Int, entry: _Entry) -> None:
        (self.merits + i).store(entry.merit)
        (self.positions + i).store(entry.position)

    def sink(self, entry: _Entry, start: Int, size: Int) -> None:
        """Put an entry in place of that at `start`, and let it down until no child is worse."""
        hole = Variable(start)
        end = Variable(size)
        with as_long_as(lambda: 2 * hole.value + 1 < end.value):
            left = 2 * hole.value + 1
            right = at_most(left + 1, size - 1)
            child = where(self.read(right).is_worse_than(self.read(left)), right, left)
            rises = self.read(child).is_worse_than(entry)
            with when(rises):
                self.write(hole.value, self.read(child))
                hole.value = child
            end.value = where(rises, size, 0)
        self.write(hole.value, entry)


@kernel
def _top_positions(largest: bool, *, x: Pointer, to: Pointer, merits: Pointer, size: Int, count: Int, cut: Cut) -> None:
    lanes = builder().target.lanes(x.dtype)
    first, stop = cut.range(task_index())
    for row in loop(stop, first):
        elements = x + row * size
        heap = _Heap(merits, to + row * count)

        def entry_at(i: Int, elements: Pointer = elements) -> _Entry:
            return _Entry(_merit((elements + i).load(), largest), as_register(i))

        for i in loop(count):
            heap.sink(entry_at(count - 1 - i), count - 1 - i, count)
        for start, n in vectors(size, count, lanes):
            with when(any_lane(_merit((elements + start).load(lanes, n), largest) > merits.load())):
                for i in loop(start + n, start):
                    with when(entry_at(i).merit > merits.load()):
                        heap.sink(entry_at(i), 0, count)
        for i in loop(count - 1):  # the worst that is left goes to the end
            last = count - 1 - i
            displaced = heap.read(last)
            heap.write(last, heap.read(0))
            heap.sink(displaced, 0, last)


@dataclass(frozen=True)
class TopPositions(Kernel):
    row_count: int
    size: int
    count: int
    largest: bool

    @classmethod
    def lower(cls, rows: Symbolic, count: int, largest: bool) -> Symbolic:
        return call_kernel(cls(len(rows), rows.shape[1], count, largest), [rows], (len(rows), count), INT64)

    @property
    def summary(self) -> Summary:
        return Summary("FUSED", f"top {self.count}", self.row_count * self.size)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        [x] = inputs
        sinking = self.count * self.size.bit_length() * tuning.HEAP_LEVEL_CYCLES
        cycles = self.row_count * (self.size * tuning.TAKEN_ELEMENT_CYCLES + sinking)
        cut = Cut.into(self.row_count, task_count(cycles, per_thread=1))
        merits = scratch(_merit_type(x.dtype), self.count)
        launch = _top_positions(
            self.largest, x=x, to=sink.target, merits=merits, size=self.size, count=self.count, cut=cut
        )
        yield launch.over(cut.parts, cycles)
