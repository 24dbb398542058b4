"""Dense and grouped convolution and both its gradients, as products of windows and filters."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import NamedTuple

from minifw import tuning
from minifw.backends.cpu.conv.frames import Frame, copy_padded, fill_tables
from minifw.backends.cpu.conv.slabs import FilterPanels, Slab, WindowSlabs
from minifw.backends.cpu.matmul.blocking import Blocking, Traffic, b_cycles
from minifw.backends.cpu.matmul.panels import Pack, is_worth_packing, panel_depth
from minifw.backends.cpu.matmul.product import multiply_rows
from minifw.backends.cpu.matmul.register_tile import Windows, tile_height, tile_width
from minifw.backends.cpu.matmul.task import Design, Operands, Task
from minifw.backends.cpu.matmul.transposed import TransposedProduct, multiply_transposed, slab_columns
from minifw.backends.cpu.tasks import scratch
from minifw.backends.epilogue import Epilogue
from minifw.backends.problem import MatrixProblem, Problem
from minifw.backends.sweeps import Span, Sweep, sweeps
from minifw.codegen import target
from minifw.codegen.dots import Dot
from minifw.codegen.kernel import Address, Launch, kernel
from minifw.codegen.memory import Pointer
from minifw.compiler.ir.kernel import Kernel, Rows, Summary
from minifw.compiler.ir.sink import Sink
from minifw.compiler.trace.symbolic import Symbolic, call_kernel
from minifw.tensor_types import INT64, DType


class _Tables(NamedTuple):
    """A sweep's spans, with the scratch memory in which a task finds its windows."""

    spans: Sequence[Span]
    padded: Pointer | None
    sources: Pointer
    targets: Pointer | None
    """Only where the outputs of the sweep lie apart."""


@kernel
def _convolve(
    design: Design, slab: Slab, *, x: Pointer, fill: Pointer | None, operands: Operands, tables: _Tables
) -> None:
    task = Task(design, operands)
    pixel = design.panels.groups * slab.all_channels
    frame = Frame(slab.stencils, tables.spans, tables.padded is not None)
    strides = [n * pixel for n in frame.tap_strides]
    if tables.padded:
        own = [group * slab.all_channels for group in task.groups] if design.panels.groups > 1 else None
        copy_padded(
            slab.stencils, pixel, fill=fill, x=x, to=tables.padded, spans=tables.spans, rows=task.chunk, channels=own
        ).call()
        x = tables.padded
    fill_tables(frame, pixel, task.chunk, tables.sources, tables.targets)
    is_line_one_run = strides[-1] == slab.channels
    box = (*slab.box[:-1], slab.box[-1] * slab.channels) if is_line_one_run else (*slab.box, slab.channels)
    windows = Windows(tables.sources, strides[: len(box) - 1])
    for group, number in task.slabs():
        tap, channel = slab.corner(number)
        a = x + (group * slab.all_channels + channel + sum(t * n for t, n in zip(tap, strides, strict=True)))
        for panel in task.panels_of(group, number, pixel):
            task.multiply(panel._replace(tile=panel.tile._replace(box=box)), number, a, windows, tables.targets)


@kernel
def _finish_alone(design: Design, slab: Slab, *, operands: Operands, tables: _Tables) -> None:
    task = Task(design, operands)
    if tables.targets:
        fill_tables(Frame(slab.stencils, tables.spans, False), 0, task.chunk, tables.sources, tables.targets)
    task.finish_alone(tables.targets)


def _tables(sweep: Sweep, pixel: int, blocking: Blocking) -> _Tables:
    chunks = blocking.chunks
    frame = Frame.of(sweep.stencils, sweep.spans)
    padded = None
    if frame.padded:
        ranges = (frame.under(*chunks.range(i)) for i in range(chunks.parts))
        padded = scratch(blocking.dtype, max(high - low for low, high in ranges) * pixel)
    is_spaced = any(stencil.spacing > 1 for stencil in sweep.stencils)
    targets = scratch(INT64, chunks.longest) if is_spaced else None
    return _Tables(sweep.spans, padded, scratch(INT64, chunks.longest), targets)


@dataclass(frozen=True)
class Direct(Kernel):
    """The forward pass or the data gradient. Its inputs are the images, the filter or its `pack`, and maybe what stands
    for 0 in the images."""

    batch: int
    sweeps: tuple[Sweep, ...]
    panels: tuple[FilterPanels, ...]
    """For each sweep."""
    is_packed: bool
    dtype: DType
    dot: Dot

    @property
    def pack(self) -> Pack:
        pairs = zip(self.panels, self.sweeps, strict=True)
        return Pack(tuple((panels, sweep.first_tap * panels.tap_stride) for panels, sweep in pairs), self.dtype)

    @property
    def summary(self) -> Summary:
        terms = sum(prod(sweep.outputs) * sweep.taps for sweep in self.sweeps) * self.panels[0].slab.all_channels
        return Summary("DIRECT", "", 2 * self.batch * terms * self.rows.columns, "channels-last").by(self.dot)

    @property
    def rows(self) -> Rows:
        return Rows(self.panels[0].groups * self.panels[0].columns, reduces=True)

    @property
    def images(self) -> int:
        return self.batch

    def on_images(self, count: int) -> Kernel:
        return replace(self, batch=count)

    def _blocking(self, sweep: Sweep, panels: FilterPanels, reduces: bool) -> Blocking:
        rows = self.batch * prod(sweep.outputs)
        height = tile_height(rows, min(panels.width, panels.columns), self.dtype, windows=True)
        new_pixels = prod(min(stencil.stride, stencil.taps) for stencil in sweep.stencils)  # under each window
        plane = prod(sweep.outputs[1:]) if len(sweep.outputs) > 2 else 0  # a padded copy has whole ones
        traffic = Traffic(
            tuning.A_CYCLES / max(sweep.taps, 1),
            b_cycles(self.is_packed),
            new_pixels * panels.pixel + tuning.ROW_TABLE_ELEMENTS,
            least_rows=max(tuning.LEAST_WINDOWS, plane),
        )
        return Blocking.of(rows, height, panels, self.dtype, traffic, reduces)

    def _launches(self, body: Callable[..., Launch], w: Pointer, sink: Sink) -> Iterator[Launch]:
        """One for each sweep."""
        columns = self.rows.columns
        epilogue = Epilogue.by_rows(sink, columns)
        blockings = [self._blocking(*pair, sink.reduces) for pair in zip(self.sweeps, self.panels, strict=True)]
        arrays = sink.with_partials(sum(blocking.parts.parts for blocking in blockings) * columns)
        pack = self.pack
        starts = pack.starts if self.is_packed else [first for _, first in pack.products]
        for sweep, panels, blocking, start in zip(self.sweeps, self.panels, blockings, starts, strict=False):
            operands = blocking.operands(w + start, self.is_packed, arrays)
            tables = _tables(sweep, panels.pixel, blocking)
            launch = body(blocking.design(epilogue, self.dot), panels.slab, operands=operands, tables=tables)
            yield blocking.cut(launch).as_piece()
            arrays = arrays.at_part(blocking.parts.parts, columns)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        x, w, *fill = (pointer.view(self.dtype) for pointer in inputs)
        return self._launches(partial(_convolve, x=x, fill=fill[0] if fill else None), w, sink)

    def epilogue_launches(self, sink: Sink) -> Iterator[Launch]:
        return self._launches(_finish_alone, scratch(self.dtype, 0), sink)


def _panels(p: Problem, sweep: Sweep, is_packed: bool, dot: Dot) -> FilterPanels:
    reads, writes = p.sides
    if sweep.taps:
        slab = Slab.within(panel_depth(is_packed), sweep.stencils, reads, target.current().lanes(p.dtype))
    else:
        slab = Slab.of_all_taps(sweep.stencils, reads, reads)
    return FilterPanels.of(p, slab, slab.depth, tile_width(writes, p.dtype, dot=dot))


def convolve_directly(p: Problem, x: Symbolic, w: Symbolic, *fill: Symbolic, dot: Dot = Dot.PLAIN) -> Symbolic:
    """The forward pass or the data gradient. Where each window is one pixel, that is a product of matrices."""
    parts = sweeps(p.window, p.backward)
    rows = p.batch * prod(parts[0].outputs)
    if p.window.taps == 1 and len(parts) == 1 and parts[0].is_pointwise:
        matrices = MatrixProblem(rows, *p.sides, p.dtype, a_transposed=False, b_transposed=p.forward, steady=p.steady)
        return multiply_rows(matrices, x, w, p.groups, p.batch, dot).reshape(p.shapes[2])
    is_packed = is_worth_packing(p.steady, rows)
    panels = tuple(_panels(p, sweep, is_packed, dot) for sweep in parts)
    kernel = Direct(p.batch, tuple(parts), panels, is_packed, p.dtype, dot)
    return call_kernel(kernel, [x, kernel.pack.of(w) if is_packed else w, *fill], p.shapes[2], p.dtype)


def direct_filter_gradient(p: Problem, x: Symbolic, dy: Symbolic, dot: Dot = Dot.PLAIN) -> Symbolic:
    """dy.T @ windows."""
    [sweep] = sweeps(p.window, backward=False)
    if sweep.is_pointwise:
        return multiply_transposed(dy, x, p.groups, dot).reshape(p.shapes[2])
    slab = Slab.within(slab_columns(p.filters), sweep.stencils, p.channels, target.current().lanes(p.dtype))
    slabs = WindowSlabs(p.groups, p.channels, prod(slab.counts), slab.depth, slab)
    kernel = TransposedProduct.of("filter gradient", p.pixels, p.filters, slabs, p.dtype, dot, sweep.spans)
    return kernel.total(dy, x).reshape(p.shapes[2])
