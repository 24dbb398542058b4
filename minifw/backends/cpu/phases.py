"""The launch of a stage with phases. A task takes its rows a band at a time through all of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from minifw import tuning
from minifw.backends.cpu.loops.fused import loop_phase
from minifw.backends.cpu.tasks import Cut, task_count
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, loop, unravel, vectors, when
from minifw.codegen.kernel import Address, Code, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, Size, at_least, at_most, equal, where
from minifw.compiler.ir.kernel import Band, Reach
from minifw.compiler.ir.stage import Phases, Stage
from minifw.compiler.rounding import ceil_div
from minifw.system.threads import thread_count


class _Phase(NamedTuple):
    leaves: Sequence[Any]
    """Those of its launch that follow the band."""
    row_sizes: Sequence[tuple[Int, Int] | None]
    """For each that points to an inner array: the elements for a row of the band, or else for a leading line."""
    scale: Int
    """Its own rows, for each of the stage's."""

    def call(self, code: Code, band: Band, top: Int, low: Int) -> None:
        """The inner arrays hold the rows from `top` on, or the lines from `low`. A phase uses their true numbers."""
        pairs = zip(self.leaves, self.row_sizes, strict=True)
        moved = [x + (0 - top * sizes[0] - low * sizes[1]) if sizes else x for x, sizes in pairs]
        Launch(*code, [band.top * self.scale, band.bottom * self.scale, band.is_first, *moved]).call(0)


class _Leading(NamedTuple):
    """The lines under the windows of a band, which the first phase computes."""

    reach: Reach
    at: Pointer
    line: Size

    def range(self, top: Int, bottom: Int) -> tuple[Int, Int]:
        outputs, inputs, stride, pad, extent = self.reach
        image = top // outputs
        low = (top - image * outputs) * stride - pad
        high = low + (bottom - 1 - top) * stride + extent
        first, stop = (image * inputs + at_most(at_least(line, 0), inputs) for line in (low, high))
        return first, stop

    def move_up(self, lines: Int, count: Int) -> None:
        lanes = builder().target.lanes(self.at.dtype)
        for i, used in vectors(count * self.line, 0, lanes):
            (self.at + i).store((self.at + lines * self.line + i).load(lanes, used), used)


@kernel
def _in_bands(
    codes: tuple[Code, ...], *, phases: Sequence[_Phase], leading: _Leading | None, rows: Int, bands: Cut, cut: Cut
) -> None:
    """`bands` cuts one period of the rows, and `cut` gives each task some of all the bands."""
    first, stop = cut.range(task_index())
    held = Variable(0), Variable(0)  # the range of the leading lines that are there
    for number in loop(stop, first):
        period, part = unravel(number, (0, bands.parts))
        top, bottom = (at_most(period * bands.total + row, rows) for row in bands.range(part))
        band = Band(top, bottom, where(equal(number, first) | equal(part, 0), 1, 0))
        with when(top < bottom):
            low: Int = 0
            if leading:
                low, high = leading.range(top, bottom)
                done = at_least(held[1].value, low)
                leading.move_up(low - held[0].value, done - low)
                with when(done < high):
                    phases[0].call(codes[0], Band(done, high, 1), top, low)
                held[0].value = low
                held[1].value = high
            for code, phase in list(zip(codes, phases, strict=True))[bool(leading) :]:
                phase.call(code, band, top, low)


def _launch_of(stage: Stage, phases: Phases) -> Launch:
    if stage.kernel:
        return stage.kernel.phase(stage.inputs, stage.sink, phases.longest)
    return loop_phase(stage.sink, phases.rows)


def _in_elements(nbytes: tuple[int, int] | None, x: Address) -> tuple[int, int] | None:
    """A kernel may read several narrow numbers as one element."""
    return nbytes and (nbytes[0] // x.dtype.itemsize, nbytes[1] // x.dtype.itemsize)


def phases_launch(phases: Phases) -> Launch:
    launches = [_launch_of(stage, phases) for stage in phases.stages]
    row_bytes = {}
    arguments = []
    leading = None
    for stage, launch in zip(phases.stages, launches, strict=True):
        rows, longest = phases.rows_of(stage)
        for x in (*stage.sink.stores, *stage.sink.totals):
            if x.buffer.per_thread:
                size = x.buffer.nbytes // longest
                row_bytes[x.buffer] = (size, 0)
                if phases.reach and stage is phases.stages[0]:
                    row_bytes[x.buffer] = (0, size)
                    leading = _Leading(phases.reach, x, size // x.dtype.itemsize)
        leaves = launch.leaves[len(Band._fields) :]
        sizes = [_in_elements(row_bytes.get(x.buffer), x) if isinstance(x, Address) else None for x in leaves]
        arguments.append(_Phase(leaves, sizes, stage.banding.rows // rows if stage.banding else 1))
    cycles = sum(launch.cycles for launch in launches)
    bands = Cut.into(phases.period, ceil_div(phases.period, phases.height), phases.step)
    tasks = task_count(cycles, 1 if leading else tuning.TASKS_PER_THREAD)
    if any(stage.banding and stage.banding.period for stage in phases.stages):  # each task packs its B again
        tasks = min(tasks, max(phases.rows // tuning.LONG_TASK_ROWS, thread_count() * tuning.TASKS_PER_THREAD))
    is_ordered = any(stage.sink.reduces or stage.banding.sums_rows for stage in phases.stages if stage.banding)
    cut = Cut.into(ceil_div(phases.rows, phases.period) * bands.parts, tasks, bands.parts if is_ordered else 1)
    codes = tuple(launch.code for launch in launches)
    launch = _in_bands(codes, phases=arguments, leading=leading, rows=phases.rows, bands=bands, cut=cut)
    return launch.over(cut.parts, cycles)
