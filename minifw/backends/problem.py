"""The products that a back end chooses kernels for: a pass of a convolution, or a product of matrices."""

from math import prod
from typing import NamedTuple, Self

from minifw.compiler.trace.primitives.convolution import convolve, convolve_data_gradient, convolve_filter_gradient
from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.compiler.trace.primitives.window import Window
from minifw.compiler.trace.symbolic import Symbolic
from minifw.compiler.trace.tape import Untraceable
from minifw.tensor_types import FLOAT16, DType, Shape


def require_wide(x: Symbolic) -> None:
    """No kernel sums in float16. Built-in operators widen it first."""
    if x.dtype == FLOAT16:
        raise Untraceable("sums in float16")


class Problem(NamedTuple):
    """One of a convolution's three passes. The operands are (x, w), (dy, w) or (x, dy)."""

    primitive: Primitive[...]
    batch: int
    window: Window
    groups: int
    channels: int
    """Of x, in each group."""
    filters: int
    """In each group."""
    dtype: DType
    steady: bool
    """The filter is a weight that can be prepared once."""
    is_gradient: bool = False
    """It is part of a backward pass, whichever its primitive is."""
    is_offset: bool = False
    """The filter is bytes that are unsigned or have a zero point. The `dtype` of all bytes is int8."""
    may_round: bool = False
    """The factors may be rounded to bfloat16."""

    @classmethod
    def of(cls, primitive: Primitive[...], a: Symbolic, b: Symbolic, window: Window, groups: int) -> Self:
        """From the arguments of the primitive."""
        for_filter = primitive is convolve_filter_gradient
        channels = a.shape[-1] // groups if for_filter else b.shape[-1]
        filters = (b.shape[-1] if for_filter else len(b)) // groups
        steady = b.expr.steady and not for_filter
        return cls(primitive, len(a), window, groups, channels, filters, a.dtype, steady, a.tape.hints.is_gradient)

    @property
    def forward(self) -> bool:
        return self.primitive is convolve

    @property
    def backward(self) -> bool:
        return self.primitive is convolve_data_gradient

    @property
    def for_filter(self) -> bool:
        return self.primitive is convolve_filter_gradient

    @property
    def sides(self) -> tuple[int, int]:
        """The channels of a group that are summed over or broadcast, and those that vectors run along."""
        return (self.channels, self.filters) if self.forward else (self.filters, self.channels)

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """Of the two operands and the result."""
        x = (self.batch, *self.window.input_shape, self.groups * self.channels)
        y = (self.batch, *self.window.output_shape, self.groups * self.filters)
        w = (self.groups * self.filters, *self.window.kernel, self.channels)
        return (x, y, w) if self.for_filter else (y, w, x) if self.backward else (x, w, y)

    @property
    def pixels(self) -> int:
        return self.batch * prod(self.window.output_shape)

    @property
    def work(self) -> int:
        return 2 * self.pixels * self.window.taps * self.groups * self.channels * self.filters


class MatrixProblem(NamedTuple):
    """A product of (rows, depth) by (depth, columns). A kernel reads a transposed factor as it lies."""

    rows: int
    depth: int
    columns: int
    dtype: DType
    a_transposed: bool
    b_transposed: bool
    steady: bool
    """B is a weight that can be prepared once."""

    @classmethod
    def of(cls, a: Symbolic, b: Symbolic) -> Self:
        """The layouts and the steadiness choose the kernel, and so the order of its sums. So they are settled."""
        a_transposed = a.tape.settle(lambda: a.strides[-2] == 1 < a.strides[-1])
        b_transposed = a.tape.settle(lambda: b.strides[-2] == 1)
        steady = a.tape.settle(lambda: b.expr.steady or a.tape.hints.is_repeated)
        return cls(a.shape[-2], a.shape[-1], b.shape[-1], a.dtype, a_transposed, b_transposed, steady)

    @property
    def work(self) -> int:
        return 2 * self.rows * self.depth * self.columns
