"""The N-dimensional geometry that convolution, pooling, Im2Col and their gradients share."""

from math import prod
from typing import NamedTuple

from minifw.ops.types import Shape


class Axis(NamedTuple):
    """Along one axis, tap `t` of window `o` lies at `o * stride + t * dilation - pad`.

    A position outside [0, size) is padding. The trailing pad is implied by `outputs`.
    """

    size: int
    outputs: int
    taps: int
    stride: int = 1
    dilation: int = 1
    pad: int = 0


class Window(tuple[Axis, ...]):
    """One `Axis` for each spatial dimension."""

    @property
    def input_shape(self) -> Shape:
        return tuple(axis.size for axis in self)

    @property
    def output_shape(self) -> Shape:
        return tuple(axis.outputs for axis in self)

    @property
    def kernel(self) -> Shape:
        return tuple(axis.taps for axis in self)

    @property
    def taps(self) -> int:
        return prod(self.kernel)
