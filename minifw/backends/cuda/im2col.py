"""Convolution as Im2Col and a matrix product for each group."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import TypeVar

from minifw import tuning
from minifw.backends.cuda.cublas import Gemm, Matrices
from minifw.backends.cuda.gpu import Gpu
from minifw.backends.cuda.precision import Precision
from minifw.backends.cuda.windows import Gather
from minifw.backends.problem import Problem
from minifw.backends.sweeps import sweeps
from minifw.codegen.kernel import Address, Callback, Launch
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.ir.sink import Sink

T = TypeVar("T")


def is_pointwise(p: Problem) -> bool:
    """The images are their own columns."""
    [sweep] = sweeps(p.window, backward=False)
    return sweep.is_pointwise


def _x_w_y(p: Problem, a: T, b: T, result: T) -> tuple[T, T, T]:
    """A pass's operands and result in the order images, filter, outputs."""
    return (a, b, result) if p.forward else (result, b, a) if p.backward else (a, result, b)


@dataclass(frozen=True)
class ByColumns(Kernel):
    """Any of the three passes. Its result is of the type of its sums."""

    gpu: Gpu
    problem: Problem
    precision: Precision

    @property
    def summary(self) -> Summary:
        p = self.problem
        return Summary("CUBLAS", p.primitive.name + ("" if is_pointwise(p) else " with Im2Col"), p.work)

    def _product(self, columns: Address, w: Address, y: Address, rows: int, is_first: bool) -> Gemm:
        """For so many rows of the columns and of the outputs."""
        p = self.problem
        depth = p.window.taps * p.channels
        windows = Matrices(columns, p.groups * depth, depth)
        filters = Matrices(w, depth, p.filters * depth)
        outputs = Matrices(y, p.groups * p.filters, p.filters)
        gemm = partial(Gemm, self.gpu, self.precision, count=p.groups)
        if p.forward:
            return gemm((rows, p.filters, depth), (windows, filters.T, outputs))
        if p.backward:
            return gemm((rows, depth, p.filters), (outputs, filters, windows))
        return gemm((p.filters, depth, rows), (outputs.T, windows, filters), adds=not is_first)

    def launches(self, inputs: Sequence[Address], sink: Sink) -> Iterator[Launch | Callback]:
        p = self.problem
        x, w, y = _x_w_y(p, inputs[0], inputs[1], sink.target)
        if is_pointwise(p):
            yield self._product(x, w, y, p.pixels, is_first=True)
            return
        x_image, _, y_image = (prod(shape[1:]) for shape in _x_w_y(p, *p.shapes))
        pixels = prod(p.window.output_shape)
        channels = p.groups * p.channels
        unfolded_image = pixels * p.window.taps * channels
        step = min(max(tuning.GPU_COLUMN_ELEMENTS // unfolded_image, 1), p.batch)
        columns = sink.temporary(x.dtype, step * unfolded_image)
        for start in range(0, p.batch, step):
            count = min(step, p.batch - start)
            images = x + start * x_image
            move = Gather("fold" if p.backward else "unfold", count, p.window, channels, x.dtype, p.groups)
            product = self._product(columns, w, y + start * y_image, count * pixels, is_first=start == 0)
            if p.backward:
                yield product
                yield from move.launches([columns], Sink.storing(images, count * x_image))
            else:
                yield from move.launches([images], Sink.storing(columns, count * unfolded_image))
                yield product
