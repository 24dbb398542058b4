"""Fused elementwise chains, reductions and transposes. Neighbouring threads take neighbouring elements."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple, Self

from minifw.backends.cuda.jobs import ENOUGH_THREADS, WARP, Job, Site, Threads, thread
from minifw.backends.rounding import ceil_div
from minifw.codegen.control import Variable, loop, ravel, unravel
from minifw.codegen.evaluate import evaluate, neutral
from minifw.codegen.kernel import Address, kernel
from minifw.codegen.maths import FUNCTIONS
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, Value, as_value, constant
from minifw.ops.types import INT64
from minifw.planner.expressions import Dims, Reduction
from minifw.planner.formula import HEAD, OPERAND, Formula, Instruction

VECTOR = 4
SERIAL_ROWS = 128  # that one thread adds up in about the time of a launch
MAX_ROWS = 4096  # in one running sum, which loses digits as it grows
SECTOR = 8  # the float32 that a GPU reads from memory at once


def _offset(dims: Dims, position: Int) -> Int:
    coordinates = unravel(position, [extent for extent, _ in dims])
    return sum(i * stride for i, (_, stride) in zip(coordinates, dims, strict=True))


class Arrays(NamedTuple):
    """The run-time half of a chain."""

    operands: Sequence[Pointer]
    parameters: Sequence[float]
    stores: Sequence[Pointer]


class Chain(NamedTuple):
    """A formula, with the walk through each of its operands and stores."""

    formula: Formula
    operands: tuple[Dims, ...]
    stores: tuple[Dims, ...]

    def apply(self, arrays: Arrays, position: Int, lanes: int = 1, head: Value | None = None) -> list[Value]:
        """Evaluate and store the `lanes` elements from `position`. Returns their term of each reduction."""

        def operand(i: int) -> Value:
            at = arrays.operands[i] + _offset(dims := self.operands[i], position)
            return at.load(lanes) if dims and dims[-1][1] else at.splat(lanes)

        def positions() -> Value:
            return as_value(position) + (constant(range(lanes), INT64) if lanes > 1 else 0)

        values = evaluate(self.formula, lanes, head, operand, arrays.parameters, positions)
        for i, pointer, dims in zip(self.formula.stores, arrays.stores, self.stores, strict=True):
            (pointer + _offset(dims, position)).store(values[i])
        return [values[i] for _, i in self.formula.reductions]


class Sink(NamedTuple):
    """Where a loop's results go."""

    chain: Chain
    arrays: Arrays

    @classmethod
    def storing(cls, to: Address, size: int) -> Self:
        """It stores a kernel's result as it is."""
        formula = Formula((Instruction(HEAD, (), to.dtype),), (0,), ())
        return cls(Chain(formula, (), (((size, 1),),)), Arrays([], [], [to]))

    @property
    def target(self) -> Address:
        """The one store of a kernel that takes no epilogue."""
        [target] = self.arrays.stores
        assert isinstance(target, Address)
        return target

    def lanes(self, columns: int) -> int:
        """The elements that a thread takes from rows of this length: a vector, if every access is then aligned."""
        walks = zip(
            (*self.chain.operands, *self.chain.stores), (*self.arrays.operands, *self.arrays.stores), strict=True
        )
        numbers = [columns]
        for dims, pointer in walks:
            extent, stride = dims[-1] if dims else (1, 0)
            numbers += [extent] if stride in (0, 1) else [1]
            numbers += [pointer.offset, *(step for _, step in dims[:-1])] if stride else []
        return 1 if any(n % VECTOR for n in numbers) else VECTOR


@kernel
def elementwise(chain: Chain, size: int, lanes: int, *, arrays: Arrays) -> None:
    for [i] in thread([size // lanes]):
        chain.apply(arrays, i * lanes, lanes)


def elementwise_job(site: Site, sink: Sink, size: int) -> Job:
    lanes = sink.lanes(size)
    return Threads(site.gpu, elementwise(sink.chain, size, lanes, arrays=sink.arrays), size // lanes)


@kernel
def reduce(
    chain: Chain, shape: tuple[int, int, int], parts: int, lanes: int, *, arrays: Arrays, totals: Sequence[Pointer]
) -> None:
    """From (outer, extent, inner) to (outer, parts, inner). A part is every `parts`-th row."""
    outer, extent, inner = shape
    functions = [function for function, _ in chain.formula.reductions]
    for i, part, j in thread([outer, parts, inner // lanes]):
        running = [Variable(neutral(f, total.dtype, lanes)) for f, total in zip(functions, totals, strict=True)]
        for row in loop(extent, part, parts):
            terms = chain.apply(arrays, ravel([i, row, j * lanes], shape), lanes)
            for function, result, term in zip(functions, running, terms, strict=True):
                result.value = FUNCTIONS[function](result.value, term)
        for total, result in zip(totals, running, strict=True):
            (total + ravel([i, part, j * lanes], [outer, parts, inner])).store(result.value)


def reduction_jobs(
    site: Site, sink: Sink, reduction: Reduction, totals: Sequence[Address], rows: int = 16
) -> Iterator[Job]:
    """A launch in which each thread takes at least `rows` rows, and then those that reduce its parts."""
    outer, extent, inner = reduction.outer, reduction.extent, reduction.inner
    lanes = sink.lanes(inner)
    vectors = inner if inner % VECTOR else inner // VECTOR  # at best. The parts must not follow from what is fused
    wanted = max(ENOUGH_THREADS // (outer * vectors), WARP // vectors, ceil_div(extent, MAX_ROWS))
    parts = 1 if extent <= SERIAL_ROWS // 2 else min(ceil_div(extent, rows), wanted)
    size = outer * parts * inner
    partials = totals if parts == 1 else [site.scratch(total.dtype, size) for total in totals]
    launch = reduce(sink.chain, (outer, extent, inner), parts, lanes, arrays=sink.arrays, totals=partials)
    yield Threads(site.gpu, launch, size // lanes)
    if parts > 1:
        reads = tuple(Instruction(OPERAND, (i,), total.dtype) for i, total in enumerate(totals))
        rest = Formula(reads, (), tuple((f, i) for i, (f, _) in enumerate(sink.chain.formula.reductions)))
        sink = Sink(Chain(rest, (((size, 1),),) * len(totals), ()), Arrays(partials, [], []))
        yield from reduction_jobs(site, sink, reduction._replace(extent=parts), totals, SERIAL_ROWS)


@kernel
def transpose(dims: Dims, axis: int, threads: tuple[int, ...], *, source: Pointer, target: Pointer) -> None:
    """Each thread reads a sector along `axis`, and its neighbours write next to it."""
    extents = [extent for extent, _ in dims]
    for at in thread(threads):
        at[axis] *= SECTOR
        start = source + sum(i * stride for i, (_, stride) in zip(at, dims, strict=True))
        inside = [
            extents[axis] % SECTOR == 0 or at[axis] + k < extents[axis] for k in range(min(SECTOR, extents[axis]))
        ]
        elements = [(start + k * dims[axis][1]).load(when=ok) for k, ok in enumerate(inside)]
        for k, (x, ok) in enumerate(zip(elements, inside, strict=True)):
            (target + ravel(at, extents) + k * prod(extents[axis + 1 :])).store(x, when=ok)


def transpose_job(site: Site, source: Address, dims: Dims, target: Address) -> Job:
    axis = min(range(len(dims)), key=lambda i: abs(dims[i][1]))
    threads = tuple(ceil_div(extent, SECTOR) if i == axis else extent for i, (extent, _) in enumerate(dims))
    return Threads(site.gpu, transpose(dims, axis, threads, source=source, target=target), prod(threads))
