"""What the algorithms for a convolution's three passes have in common."""

from typing import NamedTuple, TypeVar

from minifw.backends.problem import Problem
from minifw.ops.types import DType

T = TypeVar("T")


class Precision(NamedTuple):
    sums: DType
    tf32: bool = False
    """float32 operands may be rounded to 10 bits, for the tensor cores."""


def roles(p: Problem, a: T, b: T, result: T) -> tuple[T, T, T]:
    """A pass's operands and result in the order x, w, y."""
    return (a, b, result) if p.kind == "convolve" else (result, b, a) if p.backward else (a, result, b)


def work_of(p: Problem) -> int:
    return 2 * p.pixels * p.window.taps * p.groups * p.channels * p.filters
