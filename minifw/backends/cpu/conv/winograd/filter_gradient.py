"""The filter gradient by Winograd's method: for each plane, a product that sums over the tiles.

The result is (parts, filters, taps, channels), with the sum split as in `matmul/transposed.py`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from math import inf, prod
from operator import add
from typing import NamedTuple

from minifw import tuning
from minifw.backends.cpu.conv.winograd.redo import Images, redo_filter
from minifw.backends.cpu.conv.winograd.tiles import Tiles, Transform, tile_count, tiling
from minifw.backends.cpu.conv.winograd.transforms import Outputs, Winograd, filter_gradients
from minifw.backends.cpu.matmul.register_tile import (
    Ahead,
    Matrices,
    RegisterTile,
    Sums,
    multiply,
    tile_height,
    tile_width,
)
from minifw.backends.cpu.matmul.task import Planes
from minifw.backends.cpu.matmul.transposed import split_sum
from minifw.backends.cpu.tasks import Cut, scratch
from minifw.backends.epilogue import Epilogue
from minifw.backends.problem import Problem
from minifw.backends.sweeps import sweeps
from minifw.codegen import target
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, loop, piece_length, pieces, unravel, when
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, any_lane, at_most
from minifw.compiler.ir.kernel import Kernel, Rows, Summary
from minifw.compiler.ir.sink import Arrays, Sink
from minifw.compiler.rounding import ceil_div, round_up
from minifw.compiler.trace.symbolic import Symbolic, call_kernel


class _Side(NamedTuple):
    """x or dy. `planes` is its transform if that is shared, and otherwise scratch memory."""

    images: Images
    planes: Planes

    def tiles(self, transform: Transform, is_shared: bool, block: Int, tiles: tuple[Int, Int], width: int) -> Planes:
        if is_shared:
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
            is_finite = abs(reduce(add, [dw.value for dw in taps])) < inf
            with when(any_lane(~is_finite)):
                channels = x._replace(at=x.at + j)
                slopes = dy._replace(at=dy.at + (m - first))
                redo_filter(f, x=channels, dy=slopes, count=count, tiles=tiles, to=here).call()
                for dw, at in zip(taps, here.walk(0), strict=False):
                    dw.value = at.load(lanes)
            results = [(m * f.taps**2 + tap, dw.value, True) for tap, dw in enumerate(taps)]
            epilogue.prefetch(arrays, [row + f.taps**2 for row, _, _ in results], column + j)
            epilogue.apply(arrays, results, column + j, lanes, count)


@kernel
def _sum_tiles(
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
    """A task takes one part of the sum, for block `i` of the channels and block `j` of the filters."""
    part, i, j = unravel(task_index(), (0, of_x.blocks, of_dy.blocks))
    first, stop = splits.range(part)
    lanes = of_x.lanes
    for width in piece_length(i * of_x.width, of_x.channels, of_x.width):
        for rows in piece_length(j * of_dy.width, of_dy.channels, of_dy.width):
            height = tile_height(rows, width, sums.at.dtype)
            tile = RegisterTile(
                height, width, 1, round_up(rows, lanes), round_up(width, lanes), rows % height > 0, b_is_padded=True
            )
            for start in loop(stop, first, run):
                depth = at_most(stop - start, run)
                a = dy.tiles(of_dy, shared[1], j, (start, start + depth), rows)
                b = x.tiles(of_x, shared[0], i, (start, start + depth), width)
                for e in loop(f.planes):
                    left, right, total = (planes.at + e * planes.stride for planes in (a, b, sums))
                    ahead = Ahead.over(right + b.stride, depth * tile.b_step, tile.turns(rows, depth))
                    m = Matrices(left, right, rows, depth, Sums(total, start - first))
                    multiply(tile, None, m=m, prefetch=[ahead]).call()
            top = part * of_dy.channels + j * of_dy.width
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
        return tuple(other.transform.blocks > tuning.FEW_GRADIENT_BLOCKS for other in self.sides[::-1])

    @property
    def summary(self) -> Summary:
        return Summary("WINOGRAD", f"filter gradient {self.f}", self.work, "channels-last", self.f.saving)

    @property
    def rows(self) -> Rows:
        return Rows(self.sides[0].transform.channels)

    @property
    def cycles(self) -> float:
        x, dy = (side.transform for side in self.sides)
        vectors = self.f.planes * dy.channels * ceil_div(x.channels, x.lanes)
        return (self.sides[0].count + tuning.PRODUCT_FINISH_TERMS) * vectors * tuning.MULTIPLY_ADD_CYCLES

    @property
    def splits(self) -> Cut:
        blocks = prod(side.transform.blocks for side in self.sides)
        return split_sum(self.sides[0].count, self.cycles, blocks, tuning.LEAST_SUM_TILES)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        f = self.f
        splits = self.splits
        of_x, of_dy = (side.transform for side in self.sides)
        run = tuning.SUM_RUN if all(self.shared) else tuning.TRANSFORMED_SUM_RUN
        transforms = iter(inputs[2:])

        def own_planes(stride: int) -> Planes:
            return Planes(scratch(inputs[0].dtype, f.planes * stride), stride)

        def side_of(at: Pointer, tiles: Tiles, is_shared: bool) -> _Side:
            plane = tiles.transform.plane
            planes = Planes(next(transforms), plane(tiles.count)) if is_shared else own_planes(plane(run))
            return _Side(Images(at, tiles.transform.channels, tiles.grid), planes)

        x, dy = map(side_of, inputs, self.sides, self.shared)
        epilogue = Epilogue.by_rows(sink, self.rows.columns)
        sums = own_planes(of_x.plane(min(of_dy.width, of_dy.channels)))
        launch = _sum_tiles(
            f, of_x, of_dy, self.shared, run, epilogue, x=x, dy=dy, arrays=sink.arrays, splits=splits, sums=sums
        )
        yield launch.over(splits.parts * of_x.blocks * of_dy.blocks, self.cycles)


def winograd_filter_gradient(p: Problem, f: Winograd, x: Symbolic, dy: Symbolic) -> Symbolic:
    [sweep] = sweeps(p.window, backward=False)
    lanes = target.current().lanes(p.dtype)
    width = tile_width(p.channels, p.dtype, tuning.WINOGRAD_TILE_VECTORS)
    sums_bytes = f.planes * p.filters * width * p.dtype.itemsize
    all_fit = sums_bytes <= tuning.GRADIENT_CACHE_SHARE * target.current().cache_bytes
    filters = p.filters if all_fit else tuning.GRADIENT_BLOCK_VECTORS * lanes
    count = tile_count(p.batch, sweep, f)
    over_x, over_y = tiling(f, sweep.stencils, sweep.spans)
    of_x = Tiles(Transform(f.input_matrix, f.outputs, p.channels, width, lanes), over_x, count)
    of_dy = Tiles(Transform(f.output_matrix, f.outputs, p.filters, filters, lanes), over_y, count)
    kernel = WinogradFilterGradient(f, (of_x, of_dy), p.work)
    transforms = [side.of(a) for a, side, shared in zip((x, dy), kernel.sides, kernel.shared, strict=True) if shared]
    return call_kernel(kernel, [x, dy, *transforms], (kernel.splits.parts, *p.shapes[2]), p.dtype).sum(0)
