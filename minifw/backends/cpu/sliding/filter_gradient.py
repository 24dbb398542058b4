"""The filter gradient of depthwise and narrow-group convolution."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod

from minifw.backends.cpu.sliding.lines import Block, Groups, blocks, line_of
from minifw.backends.cpu.tasks import Cut, task_count
from minifw.backends.sweeps import Span, Steps, Sweep, source_of
from minifw.codegen import target
from minifw.codegen.control import Variable, loop, pieces, unravel, when
from minifw.codegen.kernel import Address, Launch, kernel, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, constant, multiply_add
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.ir.sink import Sink


@kernel
def _filter_gradient(
    steps: tuple[Steps, ...],
    groups: Groups,
    kinds: tuple[Block, ...],
    together: int,
    *,
    x: Pointer,
    dy: Pointer,
    to: Pointer,
    spans: Sequence[Span],
    ends: Sequence[Int],
    cut: Cut,
) -> None:
    """The lanes are x's channels, so `groups` takes dy as its inputs. So many lines of taps are summed `together`."""
    lanes = groups.lanes
    taps = steps[-1].taps
    kernel_lines = [step.taps for step in steps[:-1]]
    pitch = groups.number * groups.outputs
    dy_pitch = groups.number * groups.inputs
    zero = constant(0, x.dtype, lanes)
    size = prod(kernel_lines) * taps * groups.inputs * pitch
    first, stop = cut.range(task_index())
    to += task_index() * size
    for start, count in pieces(size, lanes):
        (to + start).store(zero, count)
    for number in loop(stop, first):
        line = unravel(number, [0, *(span.outputs for span in spans[:-1])])
        for g, count in pieces(groups.number, groups.per_vector):
            images = x + g * groups.outputs
            gradients = dy + g * groups.inputs + number * spans[-1].outputs * dy_pitch
            for top in loop(prod(kernel_lines), step=together):
                sources = [source_of(steps, spans, line, unravel(top + k, kernel_lines)) for k in range(together)]
                for j in range(groups.inputs):
                    places = [
                        to + g * groups.outputs + ((top * taps + n) * groups.inputs + j) * pitch
                        for n in range(together * taps)
                    ]
                    totals = [Variable(zero) for _ in places]
                    for block, o, left in blocks(kinds, ends, steps[-1], spans[-1]):
                        d = [
                            groups.spread((gradients + (o + i) * dy_pitch).load(lanes, count * groups.inputs), j)
                            for i in range(block.pixels)
                        ]
                        if j == 0 and len(steps) > 1:  # the next line's memory
                            for i in range(block.pixels):
                                (gradients + (spans[-1].outputs + o + i) * dy_pitch).prefetch()
                            for down in range(1, min(steps[-2].stride, 2) + 1):
                                for k in range(block.pixels * min(steps[-1].stride, 2)):
                                    (images + (sources[-1][0] + left + down * spans[-1].size + k) * pitch).prefetch()
                        for n, (pixel, exists) in enumerate(sources):
                            with when(exists):
                                load = cache(lambda at, count=count: at.load(lanes, count * groups.outputs))
                                for t, i, k in sorted(block.terms, key=lambda term: term[2]):
                                    total = totals[n * taps + t]
                                    seen = load(images + (pixel + left + k) * pitch)
                                    total.value = multiply_add(seen, d[i], total.value)
                    for place, total in zip(places, totals, strict=True):
                        place.store(place.load(lanes, count * groups.outputs) + total.value, count * groups.outputs)


@dataclass(frozen=True)
class SlidingFilterGradient(Kernel):
    """The result is (parts, taps, filters of a group, channels)."""

    batch: int
    sweep: Sweep
    groups: Groups

    @property
    def summary(self) -> Summary:
        work = 2 * self.batch * prod(self.sweep.outputs) * self.sweep.taps * prod(self.groups[:3])
        return Summary("DEPTHWISE", "filter gradient", work)

    @property
    def cycles(self) -> float:
        return self.batch * prod(self.sweep.outputs) * self.groups.vectors * self.sweep.taps * self.groups.inputs

    @property
    def cut(self) -> Cut:
        return Cut.into(self.batch * prod(self.sweep.outputs[:-1]), task_count(self.cycles, fixed=True))

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch]:
        x, dy = inputs
        sweep = self.sweep
        cut = self.cut
        taps = self.sweep.steps[-1].taps
        registers = target.current().registers - 2
        lines = sweep.taps // taps
        together = max(
            n for n in range(1, min(lines, 8) + 1) if n == 1 or (lines % n == 0 and n * taps + 3 <= registers)
        )
        line = line_of(sweep, min(max(registers - together * taps, 3), 8), self.groups.inputs * together)
        to = sink.target
        launch = _filter_gradient(
            sweep.steps,
            self.groups,
            line.blocks,
            together,
            x=x,
            dy=dy,
            to=to,
            spans=sweep.spans,
            ends=line.ends,
            cut=cut,
        )
        yield launch.over(cut.parts, self.cycles)
