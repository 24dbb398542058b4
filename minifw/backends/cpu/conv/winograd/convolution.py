"""The forward pass and the data gradient by Winograd's method: a product of tiles by panels for each plane."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from minifw import tuning
from minifw.backends.cpu.conv.slabs import FilterPanels, Slab
from minifw.backends.cpu.conv.winograd.guard import Guard, Guarding, Rule
from minifw.backends.cpu.conv.winograd.marking import Weights, as_it_lies, gains, widest_range
from minifw.backends.cpu.conv.winograd.redo import Coarsening
from minifw.backends.cpu.conv.winograd.tiles import Tiles, Transform, tile_count, tiling
from minifw.backends.cpu.conv.winograd.transforms import Grid, Outputs, Redone, Winograd, finish_tiles, transform_filter
from minifw.backends.cpu.matmul.blocking import Blocking, Traffic
from minifw.backends.cpu.matmul.packing import slab_size
from minifw.backends.cpu.matmul.panels import Pack
from minifw.backends.cpu.matmul.register_tile import Ahead, Matrices, Sums, multiply, tile_height, tile_width
from minifw.backends.cpu.matmul.task import Design, Operands, Planes, Task
from minifw.backends.cpu.tasks import scratch
from minifw.backends.epilogue import Epilogue
from minifw.backends.problem import Problem
from minifw.backends.sweeps import Span, Sweep, sweeps
from minifw.codegen import target
from minifw.codegen.control import loop, when
from minifw.codegen.dots import Dot
from minifw.codegen.kernel import Address, Launch, kernel
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, equal
from minifw.compiler.ir.kernel import Kernel, Rows, Summary
from minifw.compiler.ir.sink import Sink
from minifw.compiler.rounding import ceil_div, round_up
from minifw.compiler.trace.primitives.window import Window
from minifw.compiler.trace.symbolic import Symbolic, call_kernel
from minifw.tensor_types import DType


@dataclass(frozen=True)
class WinogradPanels(FilterPanels):
    """A panel is gathered as (taps, channels, columns), and transformed to (planes, channels, columns)."""

    f: Winograd
    is_late: bool
    """The transform, which makes a panel larger, is left to the task that uses it."""

    @property
    def planes(self) -> int:
        return self.f.planes

    @property
    def plane(self) -> int:
        """The odd vector keeps the planes out of each other's cache sets."""
        return self.product_depth * self.width + self.lanes

    @property
    def product_depth(self) -> int:
        return self.depth // self.f.dot.terms

    @property
    def of_tiles(self) -> Transform:
        f = self.f
        return Transform(f.input_matrix, f.outputs, self.pixel, self.depth, self.lanes, f.dot)

    @property
    def packed_size(self) -> int:
        return self.gathered_size if self.is_late else self.planes * self.plane

    def transform(self, panel: Pointer, to: Pointer, width: int) -> None:
        transform_filter(self.f, self.depth, round_up(width, self.lanes), self.plane, w=panel, to=to).call()

    def pack(self, b: Pointer, to: Pointer, spare: Pointer, group: Int, slab: Int, block: Int, width: int) -> None:
        self.gather(b, to if self.is_late else spare, group, slab, block, width)
        if not self.is_late:
            self.transform(spare, to, width)


def slab_channels(p: Problem, is_late: bool, dot: Dot = Dot.PLAIN) -> int:
    """That one product sums over."""
    limit = tuning.LATE_WINOGRAD_CHANNELS if is_late else tuning.WINOGRAD_CHANNELS
    return dot.terms * slab_size(p.sides[0] // dot.terms, limit, target.current().lanes(p.dtype))


class _Images(NamedTuple):
    x: Pointer
    spans: Sequence[Span]
    tiles: Planes
    """Scratch memory for a chunk's tiles, or the tiles of the whole batch."""


def _finish(task: Task, f: Winograd, grid: Grid, column: Int, width: int, sums: Planes, redone: Redone | None) -> None:
    pitch = round_up(width, task.panels.lanes)
    for arrays, skipped, count in task.parts():
        first = task.chunk[0] + skipped
        own_sums = Planes(sums.at + skipped * pitch, sums.stride)
        own_redone = redone and Redone(redone.marks + skipped, redone.outputs + skipped * f.outputs**2 * pitch)
        to = Outputs(arrays, (first, first + count), column)
        finish_tiles(f, task.design.epilogue, width, sums=own_sums, redone=own_redone, grid=grid, to=to).call()


@kernel
def _convolve(
    design: Design,
    panels: WinogradPanels,
    rule: Rule | None,
    has_tiles: bool,
    *,
    images: _Images,
    operands: Operands,
    transformed: Pointer | None,
    guarding: Guarding | None,
) -> None:
    task = Task(design, operands)
    f = panels.f
    depth = panels.depth
    over_x, over_y = tiling(f, panels.slab.stencils, images.spans)
    transform = panels.of_tiles
    if rule and guarding:
        guarding.mark(rule, panels, images.x, over_x, task.chunk)
    for group, slab in task.slabs():
        number = group * panels.slabs + slab
        if has_tiles:
            a = transform.find(images.tiles, number, task.chunk[0], depth)
        else:
            a = images.tiles
            transform.write(images.x + number * depth, over_x, task.chunk, depth, a)
        for tile, b, following, sums, column in task.panels_of(group, slab, transform.row(depth)):
            assert sums
            if transformed:
                panels.transform(b, transformed, tile.width)
                b = transformed
            for e in loop(f.planes):
                left = a.at + e * a.stride
                right = b + e * panels.plane
                kept = Sums(sums.at + e * sums.stride, slab)
                turns = tile.turns(task.rows, panels.product_depth)
                if transformed:
                    ahead = Ahead.over(following, ceil_div(panels.gathered_size, f.planes), turns, e)
                else:
                    ahead = Ahead.over(right + panels.plane, panels.plane, turns)
                m = Matrices(left, right, task.rows, panels.product_depth, kept)
                multiply(tile, None, m=m, prefetch=[ahead]).call()
            with when(equal(slab, panels.slabs - 1)):
                if rule and guarding:
                    guarding.redo(rule, panels, images.x, over_x, task.chunk, column, tile.width)
                _finish(task, f, over_y, column, tile.width, sums, guarding.redone if guarding else None)


@kernel
def _finish_alone(design: Design, panels: WinogradPanels, *, spans: Sequence[Span], operands: Operands) -> None:
    """The tiles in the order in which `_convolve` would finish them. Nothing reads what the sums hold."""
    task = Task(design, operands)
    _, over_y = tiling(panels.f, panels.slab.stencils, spans)
    assert operands.sums
    for column, width in task.columns():
        _finish(task, panels.f, over_y, column, width, operands.sums, None)


@dataclass(frozen=True)
class WinogradConvolution(Kernel):
    """Its inputs are the images, the filter or its `Pack`, and for a guard its gains and the filter.

    If it `has_tiles`, the transformed tiles of the whole batch follow.
    """

    batch: int
    sweep: Sweep
    panels: WinogradPanels
    is_packed: bool
    has_tiles: bool
    dtype: DType
    guard: Guard | None
    """Integers need none."""

    @property
    def summary(self) -> Summary:
        terms = prod(self.sweep.outputs) * self.sweep.taps * self.panels.slab.all_channels
        f = self.panels.f
        work = 2 * self.batch * terms * self.rows.columns
        return Summary("WINOGRAD", str(f), work, "channels-last", f.saving, f.dot)

    @property
    def rows(self) -> Rows:
        return Rows(self.panels.groups * self.panels.columns, reduces=True)

    @property
    def images(self) -> int:
        return 0 if self.has_tiles else self.batch

    def on_images(self, count: int) -> Kernel:
        return replace(self, batch=count)

    def _blocking(self, reduces: bool) -> Blocking:
        panels = self.panels
        rows = tile_count(self.batch, self.sweep, panels.f)
        # Groups share cache lines, so the pixels themselves should stay too.
        pixels = panels.f.outputs**2 * (panels.slab.all_channels + panels.columns) if panels.groups > 1 else 0
        traffic = Traffic(
            a_cycles=tuning.A_CYCLES if self.has_tiles else tuning.TILE_A_CYCLES,
            b_cycles=tuning.GATHERED_B_CYCLES if panels.is_late else tuning.TRANSFORMED_B_CYCLES,
            row_elements=0 if self.has_tiles else panels.planes * panels.product_depth,
            group_elements=pixels,
            cache_share=tuning.WINOGRAD_CACHE_SHARE,
            tasks_per_thread=1,  # each streams a larger filter than a direct task does
            row_terms=panels.f.outputs**2,
        )
        height = tile_height(rows, min(panels.width, panels.columns), self.dtype)
        return Blocking.of(rows, height, panels, self.dtype, traffic, reduces)

    def _arguments(self, blocking: Blocking, w: Pointer, sink: Sink) -> tuple[Design, Operands]:
        # As ragged, the products' code is shared by images of all sizes.
        design = blocking.design(Epilogue.by_rows(sink, self.rows.columns), self.panels.f.dot)._replace(ragged=True)
        start = 0 if self.is_packed else self.sweep.first_tap * self.panels.tap_stride
        arrays = sink.with_partials(blocking.parts.parts * self.rows.columns)
        return design, blocking.operands(w + start, self.is_packed, arrays)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        x, w, *others = inputs
        panels = self.panels
        guard = self.guard
        blocking = self._blocking(sink.reduces)
        design, operands = self._arguments(blocking, w, sink)
        pitch = panels.of_tiles.row(panels.depth)
        tiles = Planes(others[-1], blocking.rows * pitch + panels.lanes) if self.has_tiles else blocking.planes(pitch)
        launch = _convolve(
            design,
            panels,
            guard.rule if guard else None,
            self.has_tiles,
            images=_Images(x, self.sweep.spans, tiles),
            operands=operands,
            transformed=scratch(self.dtype, panels.planes * panels.plane) if panels.is_late else None,
            guarding=guard.guarding(self.sweep, panels, blocking.chunks, others[0], others[1]) if guard else None,
        )
        yield blocking.cut(launch)

    def epilogue_launches(self, sink: Sink) -> Iterator[Launch]:
        blocking = self._blocking(sink.reduces)
        design, operands = self._arguments(blocking, scratch(self.dtype, 0), sink)
        yield blocking.cut(_finish_alone(design, self.panels, spans=self.sweep.spans, operands=operands))


def convolve_by_winograd(p: Problem, f: Winograd, fine: Window, is_late: bool, x: Symbolic, w: Symbolic) -> Symbolic:
    """`fine` is the true window, if the problem's pixels are blocks."""
    [sweep] = sweeps(p.window, p.backward)
    reads, writes = p.sides
    slab = Slab.of_all_taps(sweep.stencils, reads, slab_channels(p, is_late, f.dot))
    width = tile_width(writes, p.dtype, tuning.LATE_TILE_VECTORS if is_late else tuning.WINOGRAD_TILE_VECTORS, f.dot)
    panels = WinogradPanels.of(p, slab, slab.channels, width, f, is_late)
    is_packed = p.steady or not is_late
    operand = w
    if p.channels > 1 and w.walk((0, 3, 1, 2)).is_whole:
        panels = panels.with_taps_together(p)
        operand = w.transpose(0, 3, 1, 2)
    if is_packed:
        operand = Pack(((panels, sweep.first_tap * panels.tap_stride),), p.dtype).of(operand)
    inputs = [x, operand]
    guard = None
    if f.dot is not Dot.PAIRS:
        limit = None if p.is_gradient or f.dot is Dot.BFLOAT16 else widest_range(f, panels.depth, p.groups)
        keeps_taps = is_packed and is_late  # so the guard needs no other copy of the filter
        guard = Guard(Rule(f, limit, tuple(map(Coarsening.of, fine))), None if keeps_taps else Weights.of(p, w))
        inputs += [gains(p, w), operand if keeps_taps else as_it_lies(w)]
    has_tiles = is_late and panels.blocks > tuning.FEW_BLOCKS
    if has_tiles:
        over_x, _ = tiling(f, sweep.stencils, sweep.spans)
        inputs.append(Tiles(panels.of_tiles, over_x, tile_count(p.batch, sweep, f)).of(x))
    kernel = WinogradConvolution(p.batch, sweep, panels, is_packed, has_tiles, p.dtype, guard)
    return call_kernel(kernel, inputs, p.shapes[2], p.dtype)
