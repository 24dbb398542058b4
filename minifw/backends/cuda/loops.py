"""Elementwise loops and transposes. Neighbouring threads take neighbouring elements."""

from math import prod

from minifw import tuning
from minifw.backends.cuda.reductions import Teams, reduce_launch, teams_for
from minifw.backends.cuda.threads import thread
from minifw.backends.epilogue import Epilogue
from minifw.codegen.control import ravel
from minifw.codegen.kernel import Address, Launch, kernel
from minifw.codegen.memory import Pointer
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.ir.walks import Dims
from minifw.compiler.rounding import ceil_div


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


def _teams(sink: Sink) -> Teams | None:
    axes = sink.reduced
    return axes and teams_for(sink, axes, lanes_for(sink, axes.inner))


def takes_whole_results(reduction: Sink, loop: Sink) -> bool:
    """Whether a loop has a position for each result of a reduction, and no thread with those of several threads."""
    teams = _teams(reduction)
    if teams is None or loop.size != teams.axes.outer * teams.axes.inner:
        return False
    return lanes_for(loop, loop.size) <= teams.lanes


def loop_launch(sink: Sink) -> Launch:
    if teams := _teams(sink):
        return reduce_launch(sink, teams)
    lanes = lanes_for(sink, sink.size)
    return elementwise(Epilogue.by_elements(sink), sink.size, lanes, arrays=sink.arrays).over(sink.size // lanes)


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
