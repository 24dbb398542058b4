"""Direct sums in place of Winograd's, for what the guard has marked."""

from collections.abc import Sequence
from typing import NamedTuple

from minifw.backends.cpu.conv.winograd.marking import Weights
from minifw.backends.cpu.conv.winograd.transforms import Grid, Redone, Winograd
from minifw.backends.cpu.matmul.register_tile import Matrices, RegisterTile, Sums, product, tile_height
from minifw.backends.cpu.matmul.task import Planes
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, grid, loop, ravel, unravel, vectors, when
from minifw.codegen.kernel import kernel
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Bool, Int, as_register, constant, multiply_add, where, within
from minifw.compiler.rounding import round_up
from minifw.compiler.trace.primitives.window import Axis
from minifw.tensor_types import BOOL


class Coarsening(NamedTuple):
    """Along one axis, the pixels that are taken as one. The true filter covers only `taps` of them, from `shift` on."""

    pixels: int
    shift: int
    taps: int

    @classmethod
    def of(cls, axis: Axis) -> "Coarsening":
        return cls(axis.stride, -axis.pad % axis.stride, axis.taps)

    def is_read(self, tap: Int, pixel: Int) -> Bool:
        return within(tap * self.pixels + pixel - self.shift, self.taps)


class Sources(NamedTuple):
    """The images and the filter, from the first channel and the first column of a block on."""

    x: Pointer
    pitch: Int
    channels: Int
    w: Pointer
    weights: Weights
    slab_channels: Int
    slab_stride: Int
    """A filter in panels has its channels in slabs, of which `weights` describes the first."""


class Spare(NamedTuple):
    """Scratch memory for a tile's windows and for a block of the filter, as the operands A and B."""

    windows: Pointer
    panel: Pointer
    is_read: Pointer
    """For each row of the panel, whether it belongs to the true filter."""


def _gather(f: Winograd, axes: Sequence[Coarsening], sources: Sources, to: Spare, width: int) -> None:
    down, across = axes
    pitch = round_up(width, builder().target.lanes(to.panel.dtype))
    shape = (f.taps, f.taps, sources.channels)
    for position in grid(shape):
        row_tap, column_tap, channel = position
        k = ravel(position, shape)
        pixel = channel * (down.pixels * across.pixels) // sources.channels
        is_read = down.is_read(row_tap, pixel // across.pixels) & across.is_read(column_tap, pixel % across.pixels)
        (to.is_read + k).store(as_register(is_read, BOOL))
        slab, within_slab = unravel(channel, (0, sources.slab_channels))
        row = sources.w + slab * sources.slab_stride + sources.weights.offset(0, 0, row_tap, column_tap, within_slab)
        for column in loop(width):
            weight = (row + column * sources.weights.column).load()
            (to.panel + k * pitch + column).store(weight)


def _unfold(f: Winograd, sources: Sources, over_x: Grid, tile: Int, to: Spare) -> None:
    """A row for each output. What the true filter does not read is 0, because even a weight of 0 passes NaN on."""
    corner = over_x.corner(tile, f.outputs)
    lanes = builder().target.lanes(sources.x.dtype)
    shape = (f.outputs, f.outputs, f.taps, f.taps)
    for position in grid(shape):
        a, b, row_tap, column_tap = position
        start, step, exists = over_x.pixel(corner, a + row_tap, b + column_tap)
        pixel = sources.x + (start + step) * sources.pitch
        row = to.windows + ravel(position, shape) * sources.channels
        is_read = to.is_read + (row_tap * f.taps + column_tap) * sources.channels
        for c, count in vectors(sources.channels, 0, lanes):
            x = (pixel + c).load(lanes, count, exists)
            (row + c).store(where((is_read + c).load(lanes, count), x, 0.0), count)


@kernel
def redo_tiles(
    f: Winograd,
    axes: tuple[Coarsening, ...],
    width: int,
    *,
    sources: Sources,
    over_x: Grid,
    tiles: Sequence[Int],
    spare: Spare,
    to: Redone,
) -> None:
    """`width` columns of the outputs of the marked ones in a range of tiles."""
    first, stop = tiles
    dtype = sources.x.dtype
    rows = f.outputs**2
    depth = f.taps**2 * sources.channels
    pitch = round_up(width, builder().target.lanes(dtype))
    height = tile_height(rows, width, dtype)
    gathered = Variable(constant(False, BOOL))
    for number in loop(stop, first):
        with when((to.marks + (number - first)).load()):
            with when(~gathered.value):
                _gather(f, axes, sources, spare, width)
                gathered.value = True
            _unfold(f, sources, over_x, number, spare)
            sums = Sums(to.outputs + (number - first) * (rows * pitch), 0)
            tile = RegisterTile(height, width, depth, 1, pitch, rows % height > 0)
            product(tile, None, m=Matrices(spare.windows, spare.panel, rows, depth, sums))


class Images(NamedTuple):
    """From one channel on."""

    at: Pointer
    pitch: Int
    grid: Grid


@kernel
def redo_filter(f: Winograd, *, x: Images, dy: Images, count: Int, tiles: Sequence[Int], to: Planes) -> None:
    """One filter's gradient for a vector of channels, over a range of tiles. Each tap goes to a plane."""
    lanes = builder().target.lanes(x.at.dtype)
    zero = constant(0, x.at.dtype, lanes)
    for row_tap in loop(f.taps):
        totals = [Variable(zero) for _ in range(f.taps)]
        for number in loop(tiles[1], tiles[0]):
            of_x = x.grid.corner(number, f.outputs)
            of_dy = dy.grid.corner(number, f.outputs)
            parts = [Variable(zero) for _ in totals]  # one running sum of all the pixels would lose digits
            for a, b in grid((f.outputs, f.outputs)):
                start, step, exists = dy.grid.pixel(of_dy, a, b)
                with when(exists):
                    slope = (dy.at + (start + step) * dy.pitch).splat(lanes)
                    for column_tap, part in enumerate(parts):
                        start, step, inside = x.grid.pixel(of_x, a + row_tap, b + column_tap)
                        seen = (x.at + (start + step) * x.pitch).load(lanes, count, inside)
                        part.value = multiply_add(seen, slope, part.value)
            for total, part in zip(totals, parts, strict=True):
                total.value += part.value
        for column_tap, total in enumerate(totals):
            (to.at + (row_tap * f.taps + column_tap) * to.stride).store(total.value)
