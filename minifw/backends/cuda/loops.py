"""Elementwise loops, reductions and transposes. Neighbouring threads take neighbouring elements."""

from math import prod

from minifw import tuning
from minifw.backends.cuda.threads import WARP, thread
from minifw.backends.epilogue import Epilogue
from minifw.backends.operations import FUNCTIONS, neutral
from minifw.codegen.control import Variable, loop, ravel
from minifw.codegen.kernel import Address, Launch, kernel
from minifw.codegen.memory import Pointer
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.ir.walks import Dims, ReducedAxes
from minifw.compiler.rounding import ceil_div

MAX_ROWS = 4096  # in one running sum, which loses digits as it grows


def lanes_for(sink: Sink, columns: int) -> int:
    """The elements that a thread takes from rows of this length: a vector, if every access is then aligned."""
    multiples = [columns]
    for dims, pointer in zip(sink.walks, (*sink.operands, *sink.stores), strict=True):
        extent, stride = dims[-1] if dims else (1, 0)
        if stride not in (0, 1):
            return 1
        multiples.append(extent)
        if stride:
            multiples += [pointer.offset, *(step for _, step in dims[:-1])]
    return 1 if any(n % tuning.GPU_VECTOR for n in multiples) else tuning.GPU_VECTOR


@kernel
def elementwise(epilogue: Epilogue, size: int, lanes: int, *, arrays: Arrays) -> None:
    for [i] in thread([size // lanes]):
        epilogue.compute_one(arrays, i * lanes, lanes)


@kernel
def reduce(epilogue: Epilogue, axes: ReducedAxes, parts: int, lanes: int, *, arrays: Arrays) -> None:
    """From (outer, extent, inner) to (outer, parts, inner). A part is every `parts`-th row."""
    outer, extent, inner = axes
    combiners = [combiner for combiner, _ in epilogue.formula.reductions]
    for i, part, j in thread([outer, parts, inner // lanes]):
        totals = [Variable(neutral(f, to.dtype, lanes)) for f, to in zip(combiners, arrays.partials, strict=True)]
        for row in loop(extent, part, parts):
            terms = epilogue.compute_one(arrays, ravel([i, row, j * lanes], axes), lanes)
            for combiner, total, term in zip(combiners, totals, terms, strict=True):
                total.value = FUNCTIONS[combiner](total.value, term)
        for to, total in zip(arrays.partials, totals, strict=True):
            (to + ravel([i, part, j * lanes], [outer, parts, inner])).store(total.value)


def _parts(axes: ReducedAxes, least_rows: int) -> int:
    """Into how many a sum is cut. That decides its order, so it ignores what else is fused into the loop."""
    outer, extent, inner = axes
    if extent <= tuning.GPU_UNSPLIT_ROWS:
        return 1
    vectors = inner if inner % tuning.GPU_VECTOR else inner // tuning.GPU_VECTOR  # at best
    wanted = max(tuning.GPU_ENOUGH_THREADS // (outer * vectors), WARP // vectors, ceil_div(extent, MAX_ROWS))
    return min(ceil_div(extent, least_rows), wanted)


def loop_launch(sink: Sink) -> Launch:
    epilogue = Epilogue.by_elements(sink)
    if (axes := sink.reduced) is None:
        lanes = lanes_for(sink, sink.size)
        return elementwise(epilogue, sink.size, lanes, arrays=sink.arrays).over(sink.size // lanes)
    lanes = lanes_for(sink, axes.inner)
    parts = _parts(axes, tuning.GPU_SERIAL_ROWS if sink.adds_partials else tuning.GPU_FIRST_ROWS)
    size = axes.outer * parts * axes.inner
    return reduce(epilogue, axes, parts, lanes, arrays=sink.with_partials(size)).over(size // lanes)


@kernel
def transpose(dims: Dims, axis: int, threads: tuple[int, ...], *, source: Pointer, to: Pointer) -> None:
    """Each thread reads a sector along `axis`, and its neighbours write next to it."""
    extents = [extent for extent, _ in dims]
    length, stride = dims[axis]
    sector = tuning.GPU_SECTOR
    for at in thread(threads):
        at[axis] *= sector
        start = source + sum(i * step for i, (_, step) in zip(at, dims, strict=True))
        inside = [length % sector == 0 or at[axis] + k < length for k in range(min(sector, length))]
        elements = [(start + k * stride).load(when=ok) for k, ok in enumerate(inside)]
        for k, (x, ok) in enumerate(zip(elements, inside, strict=True)):
            (to + ravel(at, extents) + k * prod(extents[axis + 1 :])).store(x, when=ok)


def transpose_launch(source: Address, dims: Dims, to: Address) -> Launch:
    axis = min(range(len(dims)), key=lambda i: abs(dims[i][1]))
    threads = tuple(ceil_div(extent, tuning.GPU_SECTOR) if i == axis else extent for i, (extent, _) in enumerate(dims))
    return transpose(dims, axis, threads, source=source, to=to).over(prod(threads))
