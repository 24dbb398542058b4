"""The filter gradient of dense and grouped convolution: a product that sums over pixels, or over Winograd's tiles.

The result is (splits, filters, taps, channels). Where it is too small to share out among tasks, the sum is split.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from minifw.backends.cpu.epilogue import Arrays, Epilogue, Tail
from minifw.backends.cpu.jobs import Cut, Job, ceil_div, round_up, scratch, task_count
from minifw.backends.cpu.packing import Slab, pack_windows
from minifw.backends.cpu.sweeps import Span, Sweep
from minifw.backends.cpu.tile import Finish, Sums, Tile, ahead, multiply, tile_height, tile_width
from minifw.backends.cpu.tiles import Tiles
from minifw.backends.cpu.tune import TUNE
from minifw.backends.cpu.winograd import Winograd, finish_filter
from minifw.codegen import target
from minifw.codegen.builder import builder
from minifw.codegen.control import loop, piece_length, pieces, unravel
from minifw.codegen.kernel import kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, at_most, where
from minifw.ops.types import DType

RUN = TUNE["gp"]  # pixels or tiles in one product, whose B then stays in the first-level cache
MAX_SPLIT = 1 << 14  # terms that are added one after another, which bounds the rounding error


def _splits(depth: int, cycles: float, parts: int) -> Cut:
    """Cut the sum so that there are enough tasks beside `parts`, while each is long beside its partial result."""
    return Cut.into(depth, min(ceil_div(task_count(cycles, fixed=True), parts), ceil_div(depth, RUN)), most=MAX_SPLIT)


@kernel
def _direct(
    slab: Slab,
    groups: int,
    filters: int,
    shape: Tile,
    tail: Tail,
    *,
    x: Pointer,
    dy: Pointer,
    arrays: Arrays,
    spans: Sequence[Span],
    cuts: Sequence[Cut],
    b: Pointer,
    sums: Pointer,
) -> None:
    split, *_ = task = unravel(task_index(), [cut.parts for cut in cuts])
    (first, stop), (g0, g1), (m0, m1), (s0, s1) = (cut.range(i) for cut, i in zip(cuts, task, strict=True))
    for group in loop(g1, g0):
        for s in loop(s1, s0):
            for start in loop(stop, first, RUN):
                end, source, row = at_most(start + RUN, stop), x + group * slab.all_channels, group * filters + m0
                pack_windows(
                    slab,
                    groups * slab.all_channels,
                    shape.b_step,
                    0,
                    x=source,
                    to=b,
                    spans=spans,
                    index=s,
                    first=start,
                    stop=end,
                ).call()
                for j, width in pieces(slab.depth, shape.width):
                    finish = Finish(
                        arrays, where(end < stop, 0, 1), split * (groups * filters) + row, s * slab.depth + j
                    )
                    multiply(
                        shape._replace(width=width),
                        tail,
                        a=dy + start * shape.a_step + row,
                        b=b + j,
                        rows=m1 - m0,
                        depth=end - start,
                        sums=Sums(sums + j * (m1 - m0), start - first),
                        finish=finish,
                    ).call()


@dataclass(frozen=True)
class DirectFilterGradient:
    algorithm: ClassVar[str] = "DIRECT"
    reduces: ClassVar[bool] = False

    sweep: Sweep
    slab: Slab
    filters: int
    """In each group."""
    tile: Tile
    cuts: tuple[Cut, ...]
    """Of the pixels, groups, filters and slabs."""
    cycles: float

    @classmethod
    def of(
        cls, batch: int, sweep: Sweep, groups: int, channels: int, filters: int, dtype: DType
    ) -> "DirectFilterGradient":
        lanes, pixels = target.current().lanes(dtype), batch * prod(sweep.outputs)
        slab = Slab.within(TUNE["gk"], sweep.steps, channels, lanes)
        slabs, width = prod(slab.counts), tile_width(slab.depth, dtype)
        height = tile_height(filters, min(width, slab.depth), dtype)
        tile = Tile(height, width, 1, groups * filters, round_up(slab.depth, 2 * lanes) + lanes, filters % height > 0)
        cycles = (pixels + 8) * groups * filters * slabs * ceil_div(slab.depth, lanes) / 2
        tasks = task_count(cycles, fixed=True)
        if pixels > 8 * tasks * max(filters, RUN):  # each task then reads only its own pixels
            tasks = 1
        by_group = Cut.into(groups, tasks)
        by_slab = Cut.into(slabs, ceil_div(tasks, by_group.parts))
        wanted = min(ceil_div(tasks, by_group.parts * by_slab.parts), ceil_div(filters, 96))
        by_filter = Cut.into(filters, wanted, height, target.current().cache_bytes // 16 // slab.depth)
        splits = _splits(pixels, cycles, by_group.parts * by_slab.parts * by_filter.parts)
        return cls(sweep, slab, filters, tile, (splits, by_group, by_filter, by_slab), cycles)

    @property
    def summary(self) -> tuple[str, int]:
        return "filter gradient", 2 * self.cuts[0].total * self.cuts[1].total * self.filters * self.columns

    @property
    def columns(self) -> int:
        return self.sweep.taps * self.slab.all_channels

    def jobs(self, inputs: Sequence[Pointer], epilogue: Epilogue) -> Iterator[Job]:
        (x, dy), (splits, by_group, by_filter, _) = inputs, self.cuts
        tail = epilogue.tail(splits.parts * by_group.total * self.filters, self.columns)
        b, sums = (scratch(x.dtype, rows * self.tile.b_step) for rows in (RUN, by_filter.longest))
        launch = _direct(
            self.slab,
            by_group.total,
            self.filters,
            self.tile,
            tail,
            x=x,
            dy=dy,
            arrays=epilogue.arrays,
            spans=self.sweep.spans,
            cuts=self.cuts,
            b=b,
            sums=sums,
        )
        yield Job(launch, prod(cut.parts for cut in self.cuts), self.cycles)


@kernel
def _winograd(
    f: Winograd,
    channels: tuple[int, int],
    filters: tuple[int, int],
    tail: Tail,
    *,
    v: Pointer,
    d: Pointer,
    planes: Sequence[Int],
    arrays: Arrays,
    splits: Cut,
    sums: Pointer,
) -> None:
    """`channels` and `filters` are each a total and the size of a block."""
    lanes = builder().target.lanes(v.dtype)
    split, i, j = unravel(task_index(), (0, ceil_div(*channels), ceil_div(*filters)))
    (first, stop), plane = splits.range(split), filters[1] * channels[1] + lanes
    for width in piece_length(i * channels[1], *channels):
        for rows in piece_length(j * filters[1], *filters):
            height = tile_height(rows, width, v.dtype)
            tile = Tile(height, width, 1, round_up(rows, lanes), round_up(width, lanes), rows % height > 0)
            for e in loop(f.planes):
                for start in loop(stop, first, RUN):
                    a, b = (
                        d + (j * f.planes + e) * planes[1] + start * tile.a_step,
                        v + (i * f.planes + e) * planes[0] + start * tile.b_step,
                    )
                    depth = at_most(stop - start, RUN)
                    following = b + where(
                        start + RUN < stop, RUN * tile.b_step, planes[0] - (start - first) * tile.b_step
                    )
                    multiply(
                        tile,
                        None,
                        a=a,
                        b=b,
                        rows=rows,
                        depth=depth,
                        sums=Sums(sums + e * plane, start - first),
                        finish=None,
                        prefetch=ahead(following, depth * tile.b_step, rows, height, depth),
                    ).call()
            top = split * filters[0] + j * filters[1]
            finish_filter(
                f,
                tail,
                width,
                sums=sums,
                plane=plane,
                first=top,
                stop=top + rows,
                arrays=arrays,
                column=i * channels[1],
            ).call()


@dataclass(frozen=True)
class WinogradFilterGradient:
    """Its inputs are the results of the two `Tiles`."""

    algorithm: ClassVar[str] = "WINOGRAD"
    reduces: ClassVar[bool] = False

    f: Winograd
    x: Tiles
    dy: Tiles

    @property
    def summary(self) -> tuple[str, int]:
        image = self.dy.image
        pixels = self.dy.count // int(image.rows * image.columns) * int(image.height * image.width)
        return f"filter gradient {self.f}", 2 * pixels * self.f.taps**2 * self.x.channels * self.dy.channels

    @property
    def columns(self) -> int:
        return self.x.channels

    @property
    def cycles(self) -> float:
        return (self.x.count + 8) * self.f.planes * self.dy.channels * ceil_div(self.x.channels, self.x.lanes) / 2

    @property
    def cuts(self) -> tuple[Cut]:
        return (_splits(self.x.count, self.cycles, self.x.blocks * self.dy.blocks),)

    def jobs(self, inputs: Sequence[Pointer], epilogue: Epilogue) -> Iterator[Job]:
        (v, d), x, dy, [splits] = inputs, self.x, self.dy, self.cuts
        tail = epilogue.tail(splits.parts * dy.channels * self.f.taps**2, x.channels)
        sums = scratch(v.dtype, self.f.planes * (dy.width * x.width + x.lanes))
        launch = _winograd(
            self.f,
            (x.channels, x.width),
            (dy.channels, dy.width),
            tail,
            v=v,
            d=d,
            planes=(x.plane, dy.plane),
            arrays=epilogue.arrays,
            splits=splits,
            sums=sums,
        )
        yield Job(launch, splits.parts * x.blocks * dy.blocks, self.cycles)
