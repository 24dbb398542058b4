"""Kernels that take slices of an (outer, axis, inner) array at given indices, or join them there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from minifw import tuning
from minifw.backends.cpu.memory import LINE
from minifw.backends.cpu.tasks import Cut, task_count
from minifw.backends.indexing import Sizes, indexed
from minifw.backends.operations import FUNCTIONS
from minifw.codegen.builder import builder
from minifw.codegen.control import cases, loop, vectors, when
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer, lanes_below
from minifw.codegen.values import (
    Int,
    Register,
    at_least,
    at_most,
    constant,
    fold_lanes,
    multiply_add,
    permuted,
    where,
    within,
)
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.ir.operations import Combiner
from minifw.compiler.ir.sink import Sink
from minifw.compiler.trace.symbolic import Symbolic, call_kernel
from minifw.tensor_types import INT32


def _ranges(cut: Cut, size: Int) -> Iterator[tuple[Int, Int, Int]]:
    """This task's rows of the result: for each outer position, a range along the axis."""
    first, stop = cut.range(task_index())
    for outer in loop((stop + size - 1) // size, first // size):
        yield outer, at_least(first - outer * size, 0), at_most(stop - outer * size, size)


def _weighted(terms: Sequence[Register], weights: Sequence[Register]) -> Register:
    """Without weights, the one term."""
    if not weights:
        return terms[0]
    total = terms[0] * weights[0]
    for term, weight in zip(terms[1:], weights[1:], strict=True):
        total = multiply_add(term, weight, total)
    return total


class _Taps(NamedTuple):
    """A row of indices for each term, and a row of weights if there are any."""

    indices: Sequence[Pointer]
    weights: Sequence[Pointer]


@kernel
def _take(is_far: bool, *, x: Pointer, taps: _Taps, to: Pointer, sizes: Sequence[Int], cut: Cut) -> None:
    size, count, inner = sizes
    lanes = builder().target.lanes(x.dtype)
    for outer, first, stop in _ranges(cut, count):
        for k in loop(stop, first):
            sources = [x + (outer * size + _inside((row + k).load(), size)) * inner for row in taps.indices]
            weights = [(row + k).splat(lanes) for row in taps.weights]
            if is_far:
                later = (taps.indices[0] + at_most(k + tuning.TAKEN_ROWS_AHEAD, count - 1)).load()
                _prefetch(x + (outer * size + later) * inner, at_most(inner, tuning.PREFETCHED_COLUMNS))
            for i, n in vectors(inner, 0, lanes):
                terms = [(source + i).load(lanes, n) for source in sources]
                (to + (outer * count + k) * inner + i).store(_weighted(terms, weights), n)


def _prefetch(row: Pointer, count: Int) -> None:
    for column in loop(count, step=LINE // row.dtype.itemsize):
        (row + column).prefetch(level=1)
    (row + (count - 1)).prefetch(level=1)


def _inside(index: Register, size: Int) -> Register:
    return where((index >= 0) & (index < size), index, 0)


@kernel
def _take_elements(*, x: Pointer, taps: _Taps, to: Pointer, sizes: Sequence[Int], cut: Cut) -> None:
    """Along the last axis. Indices that lie close together, as in padding and resizing, take one load and a shuffle."""
    size, count, _ = sizes
    lanes = builder().target.lanes(x.dtype)
    first, stop = cut.range(task_index())
    can_permute = x.dtype.itemsize == 4 and lanes >= 8  # as `permuted` needs
    together = where(count > tuning.LONG_INDEXED_ROW, tuning.LONG_INDEXED_ROWS, tuning.INDEXED_ROWS)
    for band in loop((stop - first + together - 1) // together):
        top = first + band * together
        for k, n in vectors(count, 0, lanes):
            given = (where(lanes_below(n, lanes), (at + k).load(lanes, n), (at + k).load()) for at in taps.indices)
            found = [_inside(indices, size) for indices in given]
            low = fold_lanes(at_most, reduce(at_most, found))
            high = fold_lanes(at_least, reduce(at_least, found))
            weights = [(at + k).load(lanes, n) for at in taps.weights]
            picks = [(indices - low).astype(INT32) for indices in found]
            for near in cases(can_permute and high - low < lanes):
                for row in loop(at_most(top + together, stop), top):
                    source = x + row * size
                    out = to + row * count + k
                    if near:
                        close = (source + low).load(lanes, high - low + 1)
                        out.store(_weighted([permuted(close, each) for each in picks], weights), n)
                        continue
                    for i in loop(n):
                        terms = [(source + _inside((at + k + i).load(), size)).load() for at in taps.indices]
                        (out + i).store(_weighted(terms, [(at + k + i).load() for at in taps.weights]))


@kernel
def _join_at(
    combiner: Combiner | None,
    single: bool,
    *,
    table: Pointer | None,
    x: Pointer,
    indices: Pointer,
    to: Pointer,
    sizes: Sequence[Int],
    cut: Cut,
) -> None:
    """The result starts as the table, or as zeros.

    A task owns rows of the result and goes through all the indices, so the order of each sum is fixed.
    """
    size = sizes[0]
    count = sizes[1]
    inner = 1 if single else sizes[2]
    lanes = builder().target.lanes(x.dtype)
    for outer, first, stop in _ranges(cut, size):
        start = outer * size * inner
        width = 1 if single else lanes
        for i, n in vectors(stop * inner, first * inner, lanes):
            (to + start + i).store((table + start + i).load(lanes, n) if table else constant(0, x.dtype, lanes), n)
        for k in loop(count):
            index = (indices + k).load()
            with when(within(index - first, stop - first)):
                for i, n in [(0, 1)] if single else vectors(inner, 0, lanes):
                    at = to + start + index * inner + i
                    given = (x + (outer * count + k) * inner + i).load(width, n)
                    at.store(FUNCTIONS[combiner](at.load(width, n), given) if combiner else given, n)


def _cycles(outer: int, sizes: Sizes) -> float:
    return outer * sizes.indices * (tuning.INDEX_CYCLES + sizes.inner * tuning.TAKEN_ELEMENT_CYCLES)


@dataclass(frozen=True)
class Take(Kernel):
    """`take`, or with several `taps` and their weights as a third input `blend`."""

    outer: int
    sizes: Sizes
    taps: int = 1

    @classmethod
    def lower_blend(cls, x: Symbolic, indices: Symbolic, weights: Symbolic, axis: int) -> Symbolic:
        return indexed(partial(cls, taps=len(indices)), x, indices, axis, weights=weights)

    @property
    def summary(self) -> Summary:
        return Summary("FUSED", "take", self.outer * self.sizes.indices * self.sizes.inner)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        x, indices, *weights = inputs
        starts = [tap * self.sizes.indices for tap in range(self.taps)]
        taps = _Taps([indices + start for start in starts], [at + start for at in weights for start in starts])
        cycles = _cycles(self.outer, self.sizes)
        is_far = self.taps == 1 and self.sizes.axis * self.sizes.inner * x.dtype.itemsize > tuning.NEAR_TABLE_BYTES
        body = _take_elements if self.sizes.inner == 1 else partial(_take, is_far)
        rows = self.outer if self.sizes.inner == 1 else self.outer * self.sizes.indices
        cut = Cut.into(rows, task_count(cycles, per_thread=1))
        yield body(x=x, taps=taps, to=sink.target, sizes=self.sizes, cut=cut).over(cut.parts, cycles)


@dataclass(frozen=True)
class JoinAt(Kernel):
    """`add_at`, or with a table as a third input `put`."""

    outer: int
    sizes: Sizes
    combiner: Combiner | None = "add"

    @classmethod
    def lower_put(cls, table: Symbolic, indices: Symbolic, rows: Symbolic, combiner: Combiner | None) -> Symbolic:
        sizes = Sizes(len(table), len(indices), table.shape[1])
        return call_kernel(cls(1, sizes, combiner), [rows, indices, table], table.shape, table.dtype)

    @property
    def summary(self) -> Summary:
        detail = f"{self.combiner or 'put'} at indices"
        return Summary("FUSED", detail, self.outer * self.sizes.indices * self.sizes.inner)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        x, indices, *rest = inputs
        table = rest[0] if rest else None
        rows = self.outer * self.sizes.axis
        cycles = _cycles(self.outer, self.sizes) + rows * self.sizes.inner * tuning.CLEARED_ELEMENT_CYCLES
        cut = Cut.into(rows, task_count(cycles, per_thread=1))
        single = self.sizes.inner == 1
        launch = _join_at(
            self.combiner, single, table=table, x=x, indices=indices, to=sink.target, sizes=self.sizes, cut=cut
        )
        yield launch.over(cut.parts, cycles)
