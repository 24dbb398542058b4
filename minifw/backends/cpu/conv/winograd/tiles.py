"""Winograd's transform of images, a few tiles at a time or for a whole batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minifw import tuning
from minifw.backends.cpu.conv.winograd.transforms import Grid, Matrix, Winograd, transform_tiles
from minifw.backends.cpu.matmul.task import Planes
from minifw.backends.cpu.tasks import Cut, task_count
from minifw.backends.sweeps import Span, Stencil, Sweep
from minifw.codegen.control import loop, pieces
from minifw.codegen.dots import Dot
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, at_most
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.ir.sink import Sink
from minifw.compiler.rounding import ceil_div, round_up
from minifw.compiler.trace.symbolic import Symbolic, call_kernel


def tiling(f: Winograd, stencils: Sequence[Stencil], spans: Sequence[Span]) -> tuple[Grid, Grid]:
    """The tiles over a sweep's input, and over its output."""
    y, x = spans
    dilations = tuple(stencil.dilation for stencil in stencils)
    rows, columns = (
        (s.outputs + f.outputs * d - 1) // (f.outputs * d) * d for s, d in zip(spans, dilations, strict=True)
    )
    tiles = rows, columns, dilations if max(dilations) > 1 else None
    return Grid(y.size, x.size, y.pad, x.pad, *tiles), Grid(y.outputs, x.outputs, 0, 0, *tiles)


def tile_count(batch: int, sweep: Sweep, f: Winograd) -> int:
    grid = tiling(f, sweep.stencils, sweep.spans)[1]
    return int(batch * grid.rows * grid.columns)


class Transform(NamedTuple):
    """Of images with `channels`, in blocks of `width`. A block becomes (plane, tile, channel)."""

    matrix: Matrix
    step: int
    channels: int
    width: int
    lanes: int
    dot: Dot = Dot.PLAIN

    def row(self, width: int) -> int:
        """The lanes that so many channels of a tile take."""
        return round_up(width // self.dot.terms, self.lanes)

    @property
    def blocks(self) -> int:
        return ceil_div(self.channels, self.width)

    def plane(self, tiles: int) -> int:
        """The odd vector keeps the planes out of each other's cache sets."""
        return tiles * self.row(self.width) + self.lanes

    def write(self, x: Pointer, grid: Grid, tiles: tuple[Int, Int], width: int, to: Planes) -> None:
        """A range of tiles, for the `width` channels at `x`."""
        transform_tiles(
            self.matrix, self.step, width, self.dot, x=x, pitch=self.channels, grid=grid, tiles=tiles, to=to
        ).call()

    def find(self, whole: Planes, block: Int, tile: Int, width: int) -> Planes:
        """In the transform of a batch, the planes of one block from a tile on."""
        start = block * len(self.matrix) ** 2 * whole.stride + tile * self.row(width)
        return Planes(whole.at + start, whole.stride)


@kernel
def _transform(transform: Transform, *, x: Pointer, grid: Grid, cut: Cut, to: Planes) -> None:
    first, stop = cut.range(task_index())
    for start in loop(stop, first, tuning.TILE_RUN):
        for c, width in pieces(transform.channels, transform.width):
            place = transform.find(to, c // transform.width, start, width)
            transform.write(x + c, grid, (start, at_most(start + tuning.TILE_RUN, stop)), width, place)


@dataclass(frozen=True)
class Tiles(Kernel):
    """The transform of a whole batch, for a product in which several tasks need each tile."""

    transform: Transform
    grid: Grid
    count: int

    @property
    def size(self) -> int:
        return self.transform.blocks * len(self.transform.matrix) ** 2 * self.transform.plane(self.count)

    def of(self, x: Symbolic) -> Symbolic:
        return call_kernel(self, [x], (self.size,), self.transform.dot.total(x.dtype))

    @property
    def summary(self) -> Summary:
        return Summary("WINOGRAD", "transform")

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        cycles = self.size / self.transform.lanes * tuning.SHARED_TRANSFORM_CYCLES
        to = Planes(sink.target, self.transform.plane(self.count))
        cut = Cut.into(self.count, task_count(cycles))
        yield _transform(self.transform, x=inputs[0], grid=self.grid, cut=cut, to=to).over(cut.parts, cycles)
