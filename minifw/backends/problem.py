"""One of a convolution's three passes, as a back end chooses its kernels for it."""

from math import prod
from typing import Any, Literal, NamedTuple, Self

from minifw.ops.types import DType, Shape
from minifw.ops.window import Window
from minifw.planner.symbolic import Symbolic


class Problem(NamedTuple):
    """One pass. The operands are (x, w), (dy, w) or (x, dy)."""

    kind: Literal["convolve", "convolve_data_gradient", "convolve_filter_gradient"]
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
    """It is part of a backward pass, whatever its kind."""

    @classmethod
    def of(cls, kind: Any, a: Symbolic, b: Symbolic, window: Window, groups: int) -> Self:
        """From the call of a primitive."""
        is_filter = kind == "convolve_filter_gradient"
        channels, filters = (a.shape[-1] // groups, b.shape[-1]) if is_filter else (b.shape[-1], len(b))
        return cls(kind, len(a), window, groups, channels, filters // groups, a.dtype, b.expr.steady and not is_filter)

    @property
    def backward(self) -> bool:
        return self.kind == "convolve_data_gradient"

    @property
    def for_filter(self) -> bool:
        return self.kind == "convolve_filter_gradient"

    @property
    def sides(self) -> tuple[int, int]:
        """The channels of a group that are summed over or broadcast, and those that vectors run along."""
        return (self.channels, self.filters) if self.kind == "convolve" else (self.filters, self.channels)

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
