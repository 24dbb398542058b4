"""The filter gradient of dense and grouped convolution: a product that sums over pixels, or over Winograd's tiles.

The result is (splits, filters, taps, channels). Where it is too small to share out among tasks, the sum is split.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from math import inf, prod
from operator import add
from typing import NamedTuple

from minifw.backends.cpu.conv.packing import Slab, pack_windows
from minifw.backends.cpu.conv.winograd.redo import Images, redo_filter
from minifw.backends.cpu.conv.winograd.tiles import Tiles, Transform
from minifw.backends.cpu.conv.winograd.transforms import Outputs, Planes, Winograd, filter_gradients
from minifw.backends.cpu.matmul.register_tile import (
    Ahead,
    Finish,
    Matrices,
    Sums,
    Tile,
    multiply,
    tile_height,
    tile_width,
)
from minifw.backends.cpu.tasks import Cut, scratch, task_count
from minifw.backends.epilogue import Epilogue
from minifw.backends.sweeps import Span, Sweep
from minifw.codegen import target
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, loop, piece_length, pieces, unravel, when
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, any_lane, at_most, where
from minifw.compiler.ir.kernel import Kernel, Rows, Summary
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.rounding import ceil_div, round_up
from minifw.tensor_types import DType

RUN = 128  # pixels or tiles in one product, whose B then stays in the first-level cache
MAX_SPLIT = 1 << 14  # terms that are added one after another, which bounds the rounding error


def _splits(depth: int, cycles: float, parts: int) -> Cut:
    """Cut the sum so that there are enough tasks beside `parts`, while each is long beside its partial result."""
    return Cut.into(depth, min(ceil_div(task_count(cycles, fixed=True), parts), ceil_div(depth, RUN)), most=MAX_SPLIT)


class _Design(NamedTuple):
    slab: Slab
    groups: int
    filters: int
    """In each group."""
    tile: Tile
    pointwise: bool


class _Operands(NamedTuple):
    x: Pointer
    dy: Pointer
    packed: Pointer | None
    sums: Pointer
    spans: Sequence[Span]
    cuts: Sequence[Cut]


@kernel
def _direct(design: _Design, epilogue: Epilogue, *, operands: _Operands, arrays: Arrays) -> None:
    slab, groups, _, tile, pointwise = design
    x, dy, packed, sums, spans, cuts = operands
    split, *_ = task = unravel(task_index(), [cut.parts for cut in cuts])
    (first, stop), (g0, g1), (m0, m1), (s0, s1) = (cut.range(i) for cut, i in zip(cuts, task, strict=True))
    pixel = groups * slab.all_channels
    filters = groups * design.filters
    rows = m1 - m0
    streams = [(dy, filters), (x, pixel)][: 1 + (pointwise and slab.depth == pixel)]
    shares = ceil_div(slab.depth, tile.width)
    for group in loop(g1, g0):
        images = x + group * slab.all_channels
        row = group * design.filters + m0
        for s in loop(s1, s0):
            for start in loop(stop, first, RUN):
                end = at_most(start + RUN, stop)
                a = dy + start * filters + row
                b = packed or images + start * pixel
                if packed:
                    pack_windows(
                        slab, pixel, tile.b_step, x=images, to=b, spans=spans, index=s, rows=(start, end)
                    ).call()
                for j, width in pieces(slab.depth, tile.width):
                    steps = tile.steps(rows, end - start)
                    share = j // tile.width
                    fetch = [Ahead.over(at + end * n, RUN * n // shares, steps, share) for at, n in streams]
                    finish = Finish(arrays, where(end < stop, 0, 1), split * filters + row, s * slab.depth + j)
                    matrices = Matrices(a, b + j, rows, end - start, Sums(sums + j * rows, start - first))
                    multiply(tile._replace(width=width), epilogue, m=matrices, finish=finish, prefetch=fetch).call()


@dataclass(frozen=True)
class DirectFilterGradient(Kernel):
    sweep: Sweep
    design: _Design
    packs: bool
    """x is copied, and not read where it lies."""
    cuts: tuple[Cut, ...]
    """Of the pixels, groups, filters and slabs."""
    cycles: float

    @classmethod
    def of(
        cls, batch: int, sweep: Sweep, groups: int, channels: int, filters: int, dtype: DType
    ) -> "DirectFilterGradient":
        lanes = target.current().lanes(dtype)
        pixels = batch * prod(sweep.outputs)
        slab = Slab.within(256 if filters < 256 else 128, sweep.steps, channels, lanes)
        slabs = prod(slab.counts)
        width = tile_width(slab.depth, dtype)
        height = tile_height(filters, min(width, slab.depth), dtype)
        cycles = (pixels + 8) * groups * filters * slabs * ceil_div(slab.depth, lanes) / 2
        tasks = task_count(cycles, fixed=True)
        if pixels > 8 * tasks * max(filters, RUN):  # each task then reads only its own pixels
            tasks = 1
        by_group = Cut.into(groups, tasks)
        by_slab = Cut.into(slabs, ceil_div(tasks, by_group.parts))
        wanted = min(ceil_div(tasks, by_group.parts * by_slab.parts), ceil_div(filters, 96))
        by_filter = Cut.into(filters, wanted, height, target.current().cache_bytes // 16 // slab.depth)
        splits = _splits(pixels, cycles, by_group.parts * by_slab.parts * by_filter.parts)
        packs = not sweep.is_pointwise or slab.depth < groups * channels or channels % (lanes // 2) > 0
        pitch = round_up(slab.depth + lanes, 2 * lanes) - lanes if packs else channels  # odd, to use every cache set
        tile = Tile(height, width, 1, groups * filters, pitch, filters % height > 0)
        design = _Design(slab, groups, filters, tile, sweep.is_pointwise)
        return cls(sweep, design, packs, (splits, by_group, by_filter, by_slab), cycles)

    @property
    def summary(self) -> Summary:
        work = 2 * self.cuts[0].total * self.design.groups * self.design.filters * self.columns
        return Summary("DIRECT", "filter gradient", work, "channels-last")

    @property
    def rows(self) -> Rows:
        return Rows(self.columns)

    @property
    def columns(self) -> int:
        return self.sweep.taps * self.design.slab.all_channels

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        x, dy = inputs
        slab = self.design.slab
        tile = self.design.tile
        packed = scratch(x.dtype, RUN * tile.b_step) if self.packs else None
        sums = scratch(x.dtype, self.cuts[2].longest * round_up(slab.depth, tile.width))
        operands = _Operands(x, dy, packed, sums, self.sweep.spans, self.cuts)
        launch = _direct(self.design, Epilogue.by_rows(sink, self.columns), operands=operands, arrays=sink.arrays)
        yield launch.over(prod(cut.parts for cut in self.cuts), self.cycles)


class _Side(NamedTuple):
    """x or dy. `planes` is its transform if that is `shared`, and otherwise scratch memory."""

    images: Images
    planes: Planes

    def tiles(self, transform: Transform, shared: bool, block: Int, tiles: tuple[Int, Int], width: int) -> Planes:
        if shared:
            return transform.find(self.planes, block, tiles[0], width)
        transform.write(self.images.at + block * transform.width, self.images.grid, tiles, width, self.planes)
        return self.planes


@kernel
def _finish(
    f: Winograd,
    epilogue: Epilogue,
    width: int,
    *,
    sums: Planes,
    x: Images,
    dy: Images,
    tiles: Sequence[Int],
    to: Outputs,
) -> None:
    """From (plane, filter, channel) to the gradients of a range of filters, whose rows are their taps.

    The transforms spread a NaN or an infinity to taps that never meet it, so what is not finite is summed directly.
    """
    lanes = builder().target.lanes(sums.at.dtype)
    arrays, (first, stop), column = to
    for m in loop(stop, first):
        for j, count in pieces(width, lanes):
            here = Planes(sums.at + (m - first) * round_up(width, lanes) + j, sums.stride)
            taps = [Variable(dw) for dw in filter_gradients(f, here, lanes)]
            with when(any_lane(~(abs(reduce(add, [dw.value for dw in taps])) < inf))):
                channels = x._replace(at=x.at + j)
                slopes = dy._replace(at=dy.at + (m - first))
                redo_filter(f, x=channels, dy=slopes, count=count, tiles=tiles, to=here).call()
                for dw, at in zip(taps, here.walk(0), strict=False):
                    dw.value = at.load(lanes)
            results = [(m * f.taps**2 + tap, dw.value, True) for tap, dw in enumerate(taps)]
            epilogue.prefetch(arrays, [row + f.taps**2 for row, _, _ in results], column + j)
            epilogue.apply(arrays, results, column + j, lanes, count)


@kernel
def _winograd(
    f: Winograd,
    of_x: Transform,
    of_dy: Transform,
    shared: tuple[bool, ...],
    run: int,
    epilogue: Epilogue,
    *,
    x: _Side,
    dy: _Side,
    arrays: Arrays,
    splits: Cut,
    sums: Planes,
) -> None:
    split, i, j = unravel(task_index(), (0, of_x.blocks, of_dy.blocks))
    first, stop = splits.range(split)
    lanes = of_x.lanes
    for width in piece_length(i * of_x.width, of_x.channels, of_x.width):
        for rows in piece_length(j * of_dy.width, of_dy.channels, of_dy.width):
            height = tile_height(rows, width, sums.at.dtype)
            tile = Tile(height, width, 1, round_up(rows, lanes), round_up(width, lanes), rows % height > 0)
            for start in loop(stop, first, run):
                depth = at_most(stop - start, run)
                a = dy.tiles(of_dy, shared[1], j, (start, start + depth), rows)
                b = x.tiles(of_x, shared[0], i, (start, start + depth), width)
                for e in loop(f.planes):
                    left, right, total = (planes.at + e * planes.stride for planes in (a, b, sums))
                    fetch = [Ahead.over(right + b.stride, depth * tile.b_step, tile.steps(rows, depth))]
                    multiply(
                        tile, None, m=Matrices(left, right, rows, depth, Sums(total, start - first)), prefetch=fetch
                    ).call()
            top = split * of_dy.channels + j * of_dy.width
            column = i * of_x.width
            channels = x.images._replace(at=x.images.at + column)
            slopes = dy.images._replace(at=dy.images.at + j * of_dy.width)
            to = Outputs(arrays, (top, top + rows), column)
            _finish(f, epilogue, width, sums=sums, x=channels, dy=slopes, tiles=(first, stop), to=to).call()


@dataclass(frozen=True)
class WinogradFilterGradient(Kernel):
    """Its inputs are x, dy, and the results of those `Tiles` that are `shared`. Tasks do the other transforms."""

    f: Winograd
    sides: tuple[Tiles, Tiles]
    work: int

    @property
    def shared(self) -> tuple[bool, ...]:
        return tuple(other.transform.blocks > 2 for other in self.sides[::-1])

    @property
    def summary(self) -> Summary:
        return Summary("WINOGRAD", f"filter gradient {self.f}", self.work, "channels-last")

    @property
    def rows(self) -> Rows:
        return Rows(self.columns)

    @property
    def columns(self) -> int:
        return self.sides[0].transform.channels

    @property
    def cycles(self) -> float:
        x, dy = (side.transform for side in self.sides)
        return (self.sides[0].count + 8) * self.f.planes * dy.channels * ceil_div(x.channels, x.lanes) / 2

    @property
    def splits(self) -> Cut:
        return _splits(self.sides[0].count, self.cycles, prod(side.transform.blocks for side in self.sides))

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        f = self.f
        splits = self.splits
        dtype = inputs[0].dtype
        of_x, of_dy = (side.transform for side in self.sides)
        run = RUN if all(self.shared) else RUN // 4

        def planes(stride: int) -> Planes:
            return Planes(scratch(dtype, f.planes * stride), stride)

        transforms = iter(inputs[2:])
        x, dy = (
            _Side(
                Images(at, side.transform.channels, side.grid),
                Planes(next(transforms), side.transform.plane(side.count))
                if shared
                else planes(side.transform.plane(run)),
            )
            for at, side, shared in zip(inputs, self.sides, self.shared, strict=False)
        )
        epilogue = Epilogue.by_rows(sink, self.columns)
        sums = planes(of_x.plane(min(of_dy.width, of_dy.channels)))
        launch = _winograd(
            f, of_x, of_dy, self.shared, run, epilogue, x=x, dy=dy, arrays=sink.arrays, splits=splits, sums=sums
        )
        yield launch.over(splits.parts * of_x.blocks * of_dy.blocks, self.cycles)
