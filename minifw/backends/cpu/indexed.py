"""Kernels that take slices of an (outer, axis, inner) array at given indices, or add them there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import ClassVar

from minifw.backends.cpu.epilogue import Epilogue
from minifw.backends.cpu.jobs import Cut, Job, task_count
from minifw.backends.cpu.loops import vectors
from minifw.backends.indexing import Sizes
from minifw.codegen.builder import builder
from minifw.codegen.control import cases, loop, when
from minifw.codegen.kernel import kernel, task_index
from minifw.codegen.memory import Pointer, lanes_below
from minifw.codegen.values import Int, Value, at_least, at_most, constant, fold_lanes, permuted, where, within
from minifw.ops.types import INT32

ROWS = 64  # that share the look at one vector of indices


def _ranges(cut: Cut, size: Int) -> Iterator[tuple[Int, Int, Int]]:
    """This task's rows of the result: for each outer position, a range along the axis."""
    first, stop = cut.range(task_index())
    for outer in loop((stop + size - 1) // size, first // size):
        yield outer, at_least(first - outer * size, 0), at_most(stop - outer * size, size)


@kernel
def _take(*, x: Pointer, indices: Pointer, to: Pointer, sizes: Sequence[Int], cut: Cut) -> None:
    (size, count, inner), lanes = sizes, builder().target.lanes(x.dtype)
    for outer, first, stop in _ranges(cut, count):
        for k in loop(stop, first):
            source = x + (outer * size + _inside((indices + k).load(), size)) * inner
            for i, n in vectors(inner, 0, lanes):
                (to + (outer * count + k) * inner + i).store((source + i).load(lanes, n), n)


def _inside(index: Value, size: Int) -> Value:
    return where((index >= 0) & (index < size), index, 0)


@kernel
def _take_elements(*, x: Pointer, indices: Pointer, to: Pointer, sizes: Sequence[Int], cut: Cut) -> None:
    """Along the last axis. Indices that lie close together, as in padding and resizing, take one load and a shuffle."""
    (size, count, _), lanes, (first, stop) = sizes, builder().target.lanes(x.dtype), cut.range(task_index())
    for top in loop(stop, first, ROWS):
        for k, n in vectors(count, 0, lanes):
            found = _inside(where(lanes_below(n, lanes), (indices + k).load(lanes, n), (indices + k).load()), size)
            low, high = fold_lanes(at_most, found), fold_lanes(at_least, found)
            for near in cases(x.dtype.itemsize == 4 and lanes >= 8 and high - low < lanes):
                for row in loop(at_most(top + ROWS, stop), top):
                    source, out = x + row * size, to + row * count + k
                    if near:
                        out.store(permuted((source + low).load(lanes, high - low + 1), (found - low).astype(INT32)), n)
                        continue
                    for i in loop(n):
                        (out + i).store((source + _inside((indices + k + i).load(), size)).load())


@kernel
def _add_at(single: bool, *, x: Pointer, indices: Pointer, to: Pointer, sizes: Sequence[Int], cut: Cut) -> None:
    """A task owns rows of the result and goes through all the indices, so the order of each sum is fixed."""
    size, count, inner, lanes = sizes[0], sizes[1], 1 if single else sizes[2], builder().target.lanes(x.dtype)
    for outer, first, stop in _ranges(cut, size):
        rows, width = to + outer * size * inner, 1 if single else lanes
        for i, n in vectors(stop * inner, first * inner, lanes):
            (rows + i).store(constant(0, x.dtype, lanes), n)
        for k in loop(count):
            with when(within((index := (indices + k).load()) - first, stop - first)):
                for i, n in [(0, 1)] if single else vectors(inner, 0, lanes):
                    at = rows + index * inner + i
                    at.store(at.load(width, n) + (x + (outer * count + k) * inner + i).load(width, n), n)


@dataclass(frozen=True)
class Indexed:
    algorithm: ClassVar[str] = "FUSED"
    columns: ClassVar[int] = 0
    reduces: ClassVar[bool] = False

    adds: bool
    outer: int
    sizes: Sizes

    @property
    def summary(self) -> tuple[str, int]:
        return "add at indices" if self.adds else "take", self.outer * prod(self.sizes[1:])

    def jobs(self, inputs: Sequence[Pointer], epilogue: Epilogue) -> Iterator[Job]:
        (x, indices), (size, count, inner) = inputs, self.sizes
        cycles = self.outer * (count * (2 + inner / 4) + self.adds * size * inner / 8)
        body = partial(_add_at, inner == 1) if self.adds else _take_elements if inner == 1 else _take
        rows = self.outer * (size if self.adds else 1 if inner == 1 else count)
        cut, to = Cut.into(rows, task_count(cycles, 1)), epilogue.arrays.stores[0]
        yield Job(body(x=x, indices=indices, to=to, sizes=self.sizes, cut=cut), cut.parts, cycles)
