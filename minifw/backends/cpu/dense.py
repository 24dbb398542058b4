"""Dense and grouped convolution and its data gradient, directly or by Winograd's method.

Both are products of rows (windows, or transformed tiles) by filter panels. A task takes a chunk of the rows
and a range of the columns, and goes through the summed axis slab by slab, so that all it touches stays in its
core's cache. Winograd's method makes that product once for each plane.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from minifw.backends.cpu.epilogue import Arrays, Epilogue, Tail
from minifw.backends.cpu.jobs import Cut, Job, ceil_div, round_up, scratch, task_count
from minifw.backends.cpu.packing import pack_windows
from minifw.backends.cpu.panels import PackedFilter, Panels
from minifw.backends.cpu.sweeps import Span, Sweep, lines, target_of
from minifw.backends.cpu.threads import get_num_threads
from minifw.backends.cpu.tile import Ahead, Finish, Sums, Tile, multiply, tile_height
from minifw.backends.cpu.tiles import Transform, tiling
from minifw.backends.cpu.tune import TUNE
from minifw.backends.cpu.winograd import Planes, Winograd, finish_tiles
from minifw.codegen import target
from minifw.codegen.control import loop, piece_length, ravel, unravel, when
from minifw.codegen.kernel import kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, at_most, equal, where
from minifw.ops.types import INT64, DType

UNSIGNED_ZEROS = -0x7F7F7F80  # four int8 zeros after the shift by 128


class Scheme(NamedTuple):
    """Which operands come prepared, and so which stages a task goes through."""

    rows_ready: bool
    """The input is the matrix A itself, or its transformed tiles."""
    gathered: bool
    transformed: bool
    bytewise: bool = False


class _Memory(NamedTuple):
    """A task's scratch memory. What its scheme does not need is None."""

    a: Pointer | None
    a_plane: Int
    gathered: Pointer | None
    transformed: Pointer | None
    sums: Pointer | None
    sums_plane: Int
    targets: Pointer | None


def _rows(
    panels: Panels, scheme: Scheme, x: Pointer, spans: Sequence[Span], memory: _Memory, s: Int, rows: tuple[Int, Int]
) -> tuple[Pointer, int]:
    """The operand A for slab `s` of a range of rows, and the stride of its rows."""
    slab, f, pixel = panels.slab, panels.winograd, panels.groups * panels.slab.all_channels
    pitch = round_up(panels.depth, panels.lanes)
    if f:
        transform = Transform(f.input_matrix, f.outputs, pixel, slab.channels, panels.lanes)
        if memory.a is None:
            return transform.find(Planes(x, memory.a_plane), s, rows[0], slab.channels).at, pitch
        transform.write(
            x + s * slab.channels, tiling(f, spans)[0], rows, slab.channels, Planes(memory.a, memory.a_plane)
        )
    elif memory.a is None:
        return x + rows[0] * pixel + s * slab.depth, pixel
    elif slab.depth:
        fill = UNSIGNED_ZEROS if scheme.bytewise else 0
        pack_windows(slab, pixel, pitch, fill, x=x, to=memory.a, spans=spans, index=s, rows=rows).call()
    return memory.a, pitch


def _multiply_planes(
    panels: Panels,
    scheme: Scheme,
    tile: Tile,
    a: Planes,
    b: Pointer,
    following: Pointer,
    rows: Int,
    sums: Planes,
    s: Int,
) -> None:
    steps = tile.steps(rows, panels.depth)
    for e in loop(panels.planes):
        right = b + e * panels.plane
        if scheme.transformed:
            fetch = [Ahead.over(right + panels.plane, panels.plane, steps)]
        else:
            fetch = [Ahead.over(following, ceil_div(panels.size(False), panels.planes), steps, e)][
                : scheme.gathered or TUNE.get("pgw", 1)
            ]
        left, kept = a.at + e * a.stride, Sums(sums.at + e * sums.stride, s)
        multiply(tile, None, a=left, b=right, rows=rows, depth=panels.depth, sums=kept, prefetch=fetch).call()


@kernel
def _convolve(
    panels: Panels,
    scheme: Scheme,
    height: int,
    ragged: bool,
    tail: Tail,
    *,
    x: Pointer,
    w: Pointer,
    arrays: Arrays,
    spans: Sequence[Span],
    cuts: Sequence[Cut],
    memory: _Memory,
) -> None:
    f, slabs, size = panels.winograd, panels.counts[1], panels.size(scheme.transformed)
    task = unravel(task_index(), [cut.parts for cut in cuts])
    (first, stop), (g0, g1), (b0, b1) = (cut.range(i) for cut, i in zip(cuts, task, strict=True))
    rows, arrays = stop - first, arrays.at_part(task[0], tail.columns)
    tail.clear(arrays, panels.column(g0, b0), at_most(panels.column(g1 - 1, b1), g1 * panels.columns))
    count, stride = (1, 0) if scheme.gathered else panels.source_rows
    scattered = max(count, 1), stride * w.dtype.itemsize
    if memory.targets:
        for line, left, right, origin in lines(spans, first, stop):
            for o in loop(right, left):
                (memory.targets + (origin + o - first)).store(target_of(panels.slab.steps, spans, [*line, o]))

    for group in loop(g1, g0):
        for s in loop(slabs):
            a, a_row = _rows(panels, scheme, x + group * panels.slab.all_channels, spans, memory, s, (first, stop))
            last = equal(s, slabs - 1)
            for block in loop(b1, b0):
                b, column = w + ravel((group, s, block), panels.counts) * size, panels.column(group, block)
                turn = block + 1 >= b1
                following = b + where(turn & (s + 1 < slabs), panels.blocks - (b1 - b0) + 1, 1) * size
                if not scheme.gathered:
                    following = panels.source(w, group, where(turn, s + 1, s), where(turn, b0, block + 1))
                sums = memory.sums and memory.sums + (block - b0) * (slabs > 1) * panels.planes * memory.sums_plane
                for width in piece_length(block * panels.width, panels.columns, panels.width):
                    if memory.gathered:
                        panels.gather(w, b := memory.gathered, group, s, block, width)
                    if memory.transformed:
                        panels.transform(b, memory.transformed, width)
                    tile = Tile(
                        height, width, a_row, 1, round_up(width, panels.lanes), ragged, scheme.bytewise, scattered
                    )
                    if f and sums:
                        planes, grid = Planes(sums, memory.sums_plane), tiling(f, spans)[1]
                        _multiply_planes(
                            panels,
                            scheme,
                            tile,
                            Planes(a, memory.a_plane),
                            memory.transformed or b,
                            following,
                            rows,
                            planes,
                            s,
                        )
                        with when(last):
                            finish_tiles(
                                f,
                                tail,
                                width,
                                sums=planes,
                                grid=grid,
                                tiles=(first, stop),
                                arrays=arrays,
                                column=column,
                            ).call()
                    else:
                        depth, kept = panels.depth, sums and Sums(sums, s)
                        end = Finish(arrays, where(last, 1, 0), first, column, memory.targets)
                        fetch = [Ahead.over(following, size, tile.steps(rows, depth))][
                            : height > 1 and (scheme.gathered or TUNE.get("pgw", 1))
                        ]
                        multiply(
                            tile, tail, a=a, b=b, rows=rows, depth=depth, sums=kept, finish=end, prefetch=fetch
                        ).call()


@dataclass(frozen=True)
class Dense:
    """Its inputs are the images (or their transformed tiles), and the filter (or its `PackedFilter`)."""

    batch: int
    sweeps: tuple[Sweep, ...]
    filter: PackedFilter
    scheme: Scheme
    reduces = True

    @property
    def _panels(self) -> Panels:
        return self.filter.sweeps[0][0]

    @property
    def reads_tiles(self) -> bool:
        return self.scheme.rows_ready and self._panels.winograd is not None

    @property
    def algorithm(self) -> str:
        return "WINOGRAD" if self._panels.winograd else "DIRECT"

    @property
    def summary(self) -> tuple[str, int]:
        panels = self._panels
        terms = sum(prod(sweep.outputs) * sweep.taps for sweep in self.sweeps) * panels.slab.all_channels
        return str(panels.winograd or ""), 2 * self.batch * terms * self.columns

    @property
    def columns(self) -> int:
        return self._panels.groups * self._panels.columns

    def jobs(self, inputs: Sequence[Pointer], epilogue: Epilogue) -> Iterator[Job]:
        dtype, scheme = self.filter.dtype, self.scheme
        x, w = (pointer.view(dtype) for pointer in inputs)
        tail = epilogue.tail(self.columns)
        plans = [
            _blocking(self.batch, sweep, panels, scheme, dtype, epilogue.reduces)
            for sweep, (panels, _) in zip(self.sweeps, self.filter.sweeps, strict=True)
        ]
        arrays = epilogue.with_partials(sum(cuts[0].parts for _, cuts, _ in plans) * self.columns)
        for sweep, (panels, tap), start, (height, cuts, cycles) in zip(
            self.sweeps, self.filter.sweeps, self.filter.starts, plans, strict=False
        ):
            weights = w + (start if scheme.gathered else tap * panels.strides.tap)
            memory = _memory(panels, scheme, dtype, cuts)
            launch = _convolve(
                panels,
                scheme,
                height,
                cuts[0].total % height > 0,
                tail,
                x=x,
                w=weights,
                arrays=arrays,
                spans=sweep.spans,
                cuts=cuts,
                memory=memory,
            )
            yield Job(launch, prod(cut.parts for cut in cuts), cycles)
            arrays = arrays.at_part(cuts[0].parts, self.columns)


def row_count(batch: int, sweep: Sweep, f: Winograd | None) -> int:
    return batch * prod(ceil_div(n, f.outputs if f else 1) for n in sweep.outputs)


def _blocking(
    batch: int, sweep: Sweep, panels: Panels, scheme: Scheme, dtype: DType, reduces: bool
) -> tuple[int, list[Cut], float]:
    """The tile's height, the cuts of rows, groups and blocks into tasks, and the cycles."""
    f, depth, (groups, slabs, blocks) = panels.winograd, panels.depth, panels.counts
    rows, terms = row_count(batch, sweep, f), groups * slabs * depth * panels.planes
    height = tile_height(rows, min(panels.width, panels.columns), dtype)
    cycles = (rows + 2) * (terms + 8 * groups * panels.planes) * ceil_div(panels.columns, panels.lanes) / 2
    tasks = task_count(cycles, TUNE["wt"] if f else TUNE["dt"], TUNE.get("rt", 8) if reduces else 0)
    threads = min(tasks, 2 if reduces else get_num_threads())
    room = int(target.current().cache_bytes * (TUNE["wroom"] if f else TUNE["droom"])) // dtype.itemsize
    # Cycles for a task to get an element of A, and of B.
    a_cost = TUNE.get("ar", 0.125) if scheme.rows_ready else TUNE["wa"] / 8 if f else 0.19
    b_cost = (
        (TUNE.get("bw", 0.125) if f else TUNE.get("bd", 0.125))
        if scheme.gathered and (scheme.transformed or not f)
        else 0.4
    )

    def cuts(ranges: int) -> list[Cut]:
        """Tasks that each take a share of the columns, and as many rows as fit."""
        by_group = Cut.into(groups, ranges)
        by_block = Cut.into(blocks, ceil_div(ranges, by_group.parts))
        kept = panels.width * (by_block.longest if slabs > 1 else 1 if f else 0)
        most = room // (panels.planes * (depth * (not (f and scheme.rows_ready)) + kept) + 16)
        shares = by_group.parts * by_block.parts
        chunks = max(ceil_div(tasks, shares), round_up(ceil_div(rows, max(most, height)), ceil_div(threads, shares)))
        return [Cut.into(rows, chunks, height), by_group, by_block]

    def overhead(cuts: list[Cut]) -> float:
        """Each chunk of rows goes through all the filters, and each range of blocks through all the rows."""
        rounds = ceil_div(prod(cut.parts for cut in cuts), threads)
        idle = prod(cut.longest / cut.total for cut in cuts) * rounds * threads - 1
        return terms * (
            rows * a_cost * cuts[2].parts + panels.columns * b_cost * cuts[0].parts
        ) + idle * cycles * TUNE.get("idle", 1)

    options = sorted({min(1 << k, groups * blocks) for k in range((groups * blocks).bit_length() + 1)})
    return height, min(map(cuts, options), key=overhead), cycles


def _memory(panels: Panels, scheme: Scheme, dtype: DType, cuts: Sequence[Cut]) -> _Memory:
    f, slabs, lanes, rows = panels.winograd, panels.counts[1], panels.lanes, cuts[0].longest
    a_plane = (cuts[0].total if scheme.rows_ready else rows) * round_up(panels.depth, lanes) + lanes
    sums_plane = rows * panels.width + lanes
    return _Memory(
        None if scheme.rows_ready else scratch(dtype, panels.planes * a_plane),
        a_plane,
        None if scheme.gathered else scratch(dtype, panels.size(False)),
        scratch(dtype, panels.size(True)) if f and not scheme.transformed else None,
        scratch(dtype, panels.planes * sums_plane * (cuts[2].longest if slabs > 1 else 1)) if f or slabs > 1 else None,
        sums_plane,
        scratch(INT64, rows) if any(step.spacing > 1 for step in panels.slab.steps) else None,
    )
