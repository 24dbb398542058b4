"""A @ B, for an A that lies row by row. With groups, several such products lie side by side in the rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from minifw import tuning
from minifw.backends.cpu.matmul.blocking import Blocking, Traffic, b_cycles
from minifw.backends.cpu.matmul.lanes import across_rows, along_rows
from minifw.backends.cpu.matmul.packing import Strides, slab_size
from minifw.backends.cpu.matmul.panels import MatrixPanels, Pack, is_worth_packing, panel_depth
from minifw.backends.cpu.matmul.register_tile import tile_height, tile_width
from minifw.backends.cpu.matmul.task import Design, Operands, Task
from minifw.backends.cpu.tasks import Cut, scratch
from minifw.backends.epilogue import Epilogue
from minifw.backends.problem import MatrixProblem
from minifw.codegen import target
from minifw.codegen.dots import Dot
from minifw.codegen.kernel import Address, Launch, kernel
from minifw.codegen.memory import Pointer
from minifw.compiler.ir.kernel import NO_BAND, Band, Banding, Kernel, Rows, Summary
from minifw.compiler.ir.sink import Sink
from minifw.compiler.rounding import ceil_div
from minifw.compiler.trace.symbolic import Symbolic, call_kernel
from minifw.tensor_types import DType


@kernel
def _multiply(design: Design, *, band: Band | None = None, a: Pointer, operands: Operands) -> None:
    task = Task(design, operands, band)
    panels = design.panels
    pitch = panels.groups * panels.slabs * panels.depth
    rows = a + task.chunk[0] * pitch
    for group, slab in task.slabs():
        block = rows + (group * panels.slabs + slab) * panels.depth
        for panel in task.panels_of(group, slab, pitch):
            task.multiply(panel, slab, block)


@kernel
def _finish_alone(design: Design, *, operands: Operands) -> None:
    Task(design, operands).finish_alone()


@dataclass(frozen=True)
class Product(Kernel):
    """Its inputs are A as (rows, groups, depth), and B or its `Pack`. The result is (rows, groups, columns)."""

    batch: int
    rows_per_image: int
    panels: MatrixPanels
    is_packed: bool
    dtype: DType
    dot: Dot = Dot.PLAIN

    @property
    def summary(self) -> Summary:
        panels = self.panels
        multiply_adds = self.batch * self.rows_per_image * self.rows.columns * panels.slabs * panels.depth
        return Summary("DIRECT", "matmul", 2 * multiply_adds).by(self.dot)

    @property
    def rows(self) -> Rows:
        return Rows(self.panels.groups * self.panels.columns, reduces=True)

    @property
    def images(self) -> int:
        return self.batch

    def on_images(self, count: int) -> Kernel:
        return replace(self, batch=count)

    @property
    def banding(self) -> Banding | None:
        rows = self.batch * self.rows_per_image
        needs_no_scratch = self.is_packed and self.panels.slabs == 1
        return Banding(rows, self._height(tuning.BAND_TILE_ROWS)) if needs_no_scratch else None

    def _height(self, rows: int) -> int:
        return tile_height(rows, min(self.panels.width, self.panels.columns), self.dtype)

    def _abreast(self, height: int) -> int:
        panels = self.panels
        count = tuning.LEAST_TILE_SUMS // (height * panels.width // panels.lanes)
        return count if self.is_packed and 0 < count <= panels.columns // panels.width else 1

    def _blocking(self, reduces: bool) -> Blocking:
        panels = self.panels
        rows = self.batch * self.rows_per_image
        traffic = Traffic(tuning.A_CYCLES, b_cycles(self.is_packed), panels.depth + tuning.ROW_TABLE_ELEMENTS)
        return Blocking.of(rows, self._height(rows), panels, self.dtype, traffic, reduces)

    def phase(self, inputs: Sequence[Address], sink: Sink, longest: int) -> Launch:
        a, b = (x.view(self.dtype) for x in inputs)
        panels = self.panels
        epilogue = Epilogue.by_rows(sink, self.rows.columns)
        design = Design(panels, self._height(tuning.BAND_TILE_ROWS), True, self.dot, epilogue)
        uncut = [Cut.into(total, 1) for total in (1, panels.groups, panels.blocks)]
        operands = Operands(b, sink.arrays, uncut, gathered=None, sums=None, parts=uncut[0])
        return _multiply(design, band=NO_BAND, a=a, operands=operands).over(1, self._blocking(False).cycles)

    def _launch(self, body: Callable[..., Launch], b: Pointer, sink: Sink) -> Launch:
        blocking = self._blocking(sink.reduces)
        design = blocking.design(Epilogue.by_rows(sink, self.rows.columns), self.dot)
        design = design._replace(abreast=self._abreast(design.height))
        arrays = sink.with_partials(blocking.parts.parts * self.rows.columns)
        return blocking.cut(body(design, operands=blocking.operands(b, self.is_packed, arrays)))

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        a, b = (x.view(self.dtype) for x in inputs)
        yield self._launch(partial(_multiply, a=a), b, sink)

    def epilogue_launches(self, sink: Sink) -> Iterator[Launch]:
        yield self._launch(_finish_alone, scratch(self.dtype, 0), sink)


def multiply_rows(
    p: MatrixProblem, a: Symbolic, b: Symbolic, groups: int = 1, batch: int = 0, dot: Dot = Dot.PLAIN
) -> Symbolic:
    """`p` is one group's product, and B comes as it lies. Only the rows of one image of a `batch` stay together."""
    lanes = target.current().lanes(p.dtype)
    is_packed = is_worth_packing(p.steady, p.rows)
    depth = slab_size(p.depth, panel_depth(is_packed), lanes)
    strides = Strides(1, p.depth) if p.b_transposed else Strides(p.columns, 1)
    width = tile_width(p.columns, p.dtype, dot=dot)
    panels = MatrixPanels(groups, p.depth // depth, depth, p.columns, width, lanes, strides)
    batch = batch or p.rows
    kernel = Product(batch, p.rows // batch, panels, is_packed, p.dtype, dot)
    inputs = [a, Pack(((panels, 0),), p.dtype).of(b) if is_packed else b]
    return call_kernel(kernel, inputs, (p.rows, groups * p.columns), p.dtype)


def multiply_bfloat16(p: MatrixProblem, a: Symbolic, b: Symbolic) -> Symbolic:
    dot = Dot.BFLOAT16
    columns = along_rows(b.T, p.depth, dot) if p.b_transposed else across_rows(b)
    return multiply_rows(p._replace(depth=ceil_div(p.depth, dot.terms)), along_rows(a, p.depth, dot), columns, dot=dot)
