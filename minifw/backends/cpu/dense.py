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
from minifw.backends.cpu.tile import Finish, Sums, Tile, ahead, multiply, tile_height
from minifw.backends.cpu.tune import TUNE
from minifw.backends.cpu.winograd import Image, Winograd, finish_tiles, transform_tiles
from minifw.codegen import target
from minifw.codegen.control import loop, piece_length, ravel, unravel, when
from minifw.codegen.kernel import kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, at_most, equal, where
from minifw.ops.types import INT64, DType

UNSIGNED_ZEROS = -0x7F7F7F80  # four int8 zeros after the shift by 128


def tiling(f: Winograd, spans: Sequence[Span]) -> tuple[Image, Image]:
    """The tiles over a sweep's input, and over its output."""
    (h, oh, top, *_), (w, ow, left, *_) = spans
    counts = [(n + f.outputs - 1) // f.outputs for n in (oh, ow)]
    return Image(h, w, top, left, *counts), Image(oh, ow, 0, 0, *counts)


class Scheme(NamedTuple):
    """Which operands come prepared, and so which stages a task goes through."""

    rows_ready: bool
    """The input is the matrix A itself, or its transformed tiles."""
    gathered: bool
    transformed: bool
    bytewise: bool = False


class _Memory(NamedTuple):
    a: Pointer | None
    a_plane: Int
    gathered: Pointer | None
    transformed: Pointer | None
    sums: Pointer | None
    sums_plane: Int
    targets: Pointer | None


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
    slab, f, slabs = panels.slab, panels.winograd, panels.counts[1]
    part, *_ = where_ = unravel(task_index(), [cut.parts for cut in cuts])
    (first, stop), (g0, g1), (b0, b1) = (cut.range(i) for cut, i in zip(cuts, where_, strict=True))
    rows, pixel, planes = stop - first, panels.groups * slab.all_channels, f.planes if f else 1
    depth, panel_size = slab.channels if f else slab.depth, panels.size(scheme.transformed)
    a_row = pixel if scheme.rows_ready and not f else round_up(depth, panels.lanes)
    arrays = arrays.at_part(part, tail.columns)
    tail.clear(
        arrays,
        g0 * panels.columns + b0 * panels.width,
        (g1 - 1) * panels.columns + at_most(b1 * panels.width, panels.columns),
    )
    if memory.targets:
        for line, left, right, origin in lines(spans, first, stop):
            for o in loop(right, left):
                (memory.targets + (origin + o - first)).store(target_of(slab.steps, spans, [*line, o]))

    for group in loop(g1, g0):
        for s in loop(slabs):
            a, source = memory.a, x + group * slab.all_channels
            if a is None:
                a = x + s * planes * memory.a_plane + first * a_row if f else source + first * pixel + s * depth
            elif f:
                image, channels = tiling(f, spans)[0], source + s * depth
                transform_tiles(
                    f.input_matrix,
                    f.outputs,
                    depth,
                    x=channels,
                    pitch=pixel,
                    image=image,
                    first=first,
                    stop=stop,
                    to=a,
                    plane=memory.a_plane,
                ).call()
            elif depth:
                fill = UNSIGNED_ZEROS if scheme.bytewise else 0
                pack_windows(
                    slab, pixel, a_row, fill, x=source, to=a, spans=spans, index=s, first=first, stop=stop
                ).call()

            for block in loop(b1, b0):
                b = w + ravel((group, s, block), panels.counts) * panel_size
                following = (
                    b + where((block + 1 < b1) | equal(s, slabs - 1), 1, panels.blocks - (b1 - b0) + 1) * panel_size
                )
                column = group * panels.columns + block * panels.width
                sums = memory.sums and memory.sums + (block - b0) * (planes * memory.sums_plane if slabs > 1 else 0)
                for width in piece_length(block * panels.width, panels.columns, panels.width):
                    if memory.gathered:
                        panels.gather(w, b := memory.gathered, group, s, block, width)
                    if memory.transformed:
                        panels.transform(b, memory.transformed, width)
                    tile = Tile(height, width, a_row, 1, round_up(width, panels.lanes), ragged, scheme.bytewise)
                    if not f:
                        finish = Finish(arrays, where(equal(s, slabs - 1), 1, 0), first, column, memory.targets)
                        prefetch = ahead(following, panel_size, rows, height, depth) if scheme.gathered else None
                        multiply(
                            tile,
                            tail,
                            a=a,
                            b=b,
                            rows=rows,
                            depth=depth,
                            sums=sums and Sums(sums, s),
                            finish=finish,
                            prefetch=prefetch,
                        ).call()
                        continue
                    assert sums
                    for e in loop(planes):
                        plane, prefetch = (memory.transformed or b) + e * panels.plane, None
                        if scheme.transformed:
                            prefetch = ahead(plane + panels.plane, panels.plane, rows, height, depth)
                        elif scheme.gathered:
                            share = ceil_div(panel_size, planes)
                            prefetch = ahead(following + e * share, share, rows, height, depth)
                        multiply(
                            tile,
                            None,
                            a=a + e * memory.a_plane,
                            b=plane,
                            rows=rows,
                            depth=depth,
                            sums=Sums(sums + e * memory.sums_plane, s),
                            finish=None,
                            prefetch=prefetch,
                        ).call()
                    with when(equal(s, slabs - 1)):
                        finish_tiles(
                            f,
                            tail,
                            width,
                            sums=sums,
                            plane=memory.sums_plane,
                            image=tiling(f, spans)[1],
                            first=first,
                            stop=stop,
                            arrays=arrays,
                            column=column,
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
        tail = epilogue.tail(self.batch * prod(span.extent for span in self.sweeps[0].spans), self.columns)
        plans = [
            _blocking(self.batch, sweep, panels, scheme, dtype, epilogue.reduces)
            for sweep, (panels, _) in zip(self.sweeps, self.filter.sweeps, strict=True)
        ]
        arrays = epilogue.with_partials(sum(cuts[0].parts for _, cuts, _ in plans) * self.columns)
        for sweep, (panels, tap), start, (height, cuts, cycles) in zip(
            self.sweeps, self.filter.sweeps, self.filter.starts, plans, strict=False
        ):
            weights = w + (start if scheme.gathered else tap * panels.strides.tap)
            memory = _memory(panels, scheme, dtype, cuts, round_up(cuts[0].longest, height))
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
    f, slab, (groups, slabs, blocks) = panels.winograd, panels.slab, panels.counts
    rows, planes, depth = row_count(batch, sweep, f), f.planes if f else 1, slab.channels if f else slab.depth
    height = tile_height(rows, min(panels.width, panels.columns), dtype)
    cycles = (rows + 2) * planes * (slabs * depth + 8) * groups * ceil_div(panels.columns, panels.lanes) / 2
    tasks, room = (
        task_count(cycles, TUNE["wt"] if f else TUNE["dt"], fixed=reduces),
        int(target.current().cache_bytes * (TUNE["wroom"] if f else TUNE["droom"])) // dtype.itemsize,
    )

    def cuts(ranges: int) -> list[Cut]:
        """Tasks that each take a share of the columns, and as many rows as fit."""
        by_group = Cut.into(groups, ranges)
        by_block = Cut.into(blocks, ceil_div(ranges, by_group.parts))
        kept = panels.width * (by_block.longest if slabs > 1 else 1 if f else 0)
        most = room // (planes * (depth * (not (f and scheme.rows_ready)) + kept) + 16)
        return [Cut.into(rows, ceil_div(tasks, by_group.parts * by_block.parts), height, most), by_group, by_block]

    def overhead(cuts: list[Cut]) -> float:
        """Each chunk of rows goes through all the filters, and each range of blocks through all the rows."""
        a = groups * slabs * depth * planes * rows * (1.0 if scheme.rows_ready else TUNE["wa"] if f else 1.5)
        b = (
            groups
            * slabs
            * depth
            * planes
            * panels.columns
            * (1.0 if scheme.gathered and (scheme.transformed or not f) else 3.0)
        )
        count = prod(cut.parts for cut in cuts)
        threads = min(tasks, 2 if reduces else get_num_threads())
        longest = prod(cut.longest / cut.total for cut in cuts)
        idle = max(longest * ceil_div(count, threads) * threads - 1, 0)
        return (a * cuts[2].parts + b * cuts[0].parts) / 8 + idle * cycles

    options = sorted({min(1 << k, groups * blocks) for k in range((groups * blocks).bit_length() + 1)})
    return height, min(map(cuts, options), key=overhead), cycles


def _memory(panels: Panels, scheme: Scheme, dtype: DType, cuts: Sequence[Cut], rows: int) -> _Memory:
    f, slab, slabs, lanes = panels.winograd, panels.slab, panels.counts[1], panels.lanes
    planes, a_row = f.planes if f else 1, round_up(slab.channels if f else slab.depth, lanes)
    a_plane = (cuts[0].total if scheme.rows_ready else rows) * a_row + lanes
    sums_plane = rows * panels.width + lanes
    kept = planes * sums_plane * (cuts[2].longest if slabs > 1 else 1)
    return _Memory(
        None if scheme.rows_ready else scratch(dtype, planes * a_plane),
        a_plane,
        None if scheme.gathered else scratch(dtype, panels.size(False)),
        scratch(dtype, panels.size(True)) if f and not scheme.transformed else None,
        scratch(dtype, kept) if f or slabs > 1 else None,
        sums_plane,
        scratch(INT64, rows) if any(step.spacing > 1 for step in slab.steps) else None,
    )
