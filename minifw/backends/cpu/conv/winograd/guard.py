"""The guard of Winograd's method: it marks the tiles that the method would get wrong, and has them summed directly."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from minifw import tuning
from minifw.backends.cpu.conv.slabs import FilterPanels
from minifw.backends.cpu.conv.winograd.marking import Weights, area_under, mark_tiles
from minifw.backends.cpu.conv.winograd.redo import Coarsening, Sources, Spare, redo_tiles
from minifw.backends.cpu.conv.winograd.tiles import tiling
from minifw.backends.cpu.conv.winograd.transforms import Grid, Redone, Winograd
from minifw.backends.cpu.tasks import Cut, scratch
from minifw.backends.sweeps import Sweep
from minifw.codegen.control import ravel
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int
from minifw.compiler.rounding import round_up
from minifw.tensor_types import BOOL


class Rule(NamedTuple):
    """The half of a guard that its code depends on."""

    f: Winograd
    limit: float | None
    """On the ratio of energies in a tile. A gradient and bfloat16 have none, and need only be finite."""
    axes: tuple[Coarsening, ...]


class Guarding(NamedTuple):
    """The run-time half. Of its scratch memory, only the energies and the marks are touched while it does not fire."""

    gains: Pointer
    w: Pointer
    weights: Weights | None
    """None if `w` is the filter's panels."""
    energies: Pointer
    spare: Spare
    redone: Redone

    def mark(self, rule: Rule, panels: FilterPanels, x: Pointer, over_x: Grid, tiles: Sequence[Int]) -> None:
        mark_tiles(
            rule.f,
            panels.pixel,
            rule.limit,
            x=x,
            gain=self.gains,
            over_x=over_x,
            tiles=tiles,
            energies=self.energies,
            marks=self.redone.marks,
        ).call()

    def redo(
        self, rule: Rule, panels: FilterPanels, x: Pointer, over_x: Grid, tiles: Sequence[Int], column: Int, width: int
    ) -> None:
        """So many of the result's columns, which lie in one group."""
        group = column // panels.columns
        channels = panels.slab.all_channels
        in_group = column % panels.columns
        pixels = x + group * channels, panels.pixel, channels
        if self.weights:
            w = self.w + group * self.weights.group + in_group * self.weights.column
            sources = Sources(*pixels, w, self.weights, channels, 0)
        else:
            w = self.w + ravel((group, 0, in_group // panels.width), panels.counts) * panels.packed_size
            pitch = round_up(width, panels.lanes)
            tap = panels.depth * pitch
            weights = Weights(start=0, group=0, column=1, row_tap=rule.f.taps * tap, column_tap=tap, channel=pitch)
            sources = Sources(*pixels, w, weights, panels.depth, panels.blocks * panels.packed_size)
        launch = redo_tiles(
            rule.f, rule.axes, width, sources=sources, over_x=over_x, tiles=tiles, spare=self.spare, to=self.redone
        )
        launch.call()


@lru_cache(maxsize=tuning.REMEMBERED_LAYERS)
def _most_rows(f: Winograd, over_x: Grid, chunks: Cut) -> int:
    return int(max(area_under(f, over_x, chunks.range(i)).rows for i in range(chunks.parts)))


@dataclass(frozen=True)
class Guard:
    rule: Rule
    weights: Weights | None = field(compare=False)  # a filter's layout does not make it another kernel

    def guarding(self, sweep: Sweep, panels: FilterPanels, chunks: Cut, gains: Pointer, w: Pointer) -> Guarding:
        """For tasks that each take one of the `chunks` of tiles."""
        f = self.rule.f
        dtype = w.dtype
        over_x, _ = tiling(f, sweep.stencils, sweep.spans)
        energies = scratch(dtype, _most_rows(f, over_x, chunks) * over_x.width)
        depth = f.taps**2 * panels.slab.all_channels
        spare = Spare(scratch(dtype, f.outputs**2 * depth), scratch(dtype, depth * panels.width), scratch(BOOL, depth))
        redone = Redone(scratch(BOOL, chunks.longest), scratch(dtype, chunks.longest * f.outputs**2 * panels.width))
        return Guarding(gains, w, self.weights, energies, spare, redone)
