"""Running sums and products as both back ends see them: along the middle of an (outer, length, inner) array."""

from dataclasses import dataclass
from math import prod

from minifw.backends.operations import FUNCTIONS
from minifw.codegen.control import Variable, loop
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int
from minifw.compiler.ir.kernel import Kernel, Summary
from minifw.compiler.trace.primitives.accumulating import Running
from minifw.compiler.trace.symbolic import Symbolic, call_kernel


@dataclass(frozen=True)
class Accumulation(Kernel):
    combiner: Running
    outer: int
    length: int
    inner: int

    @property
    def summary(self) -> Summary:
        return Summary("FUSED", "accumulate", self.outer * self.length * self.inner)

    @classmethod
    def lower(cls, x: Symbolic, axis: int, combiner: Running) -> Symbolic:
        kernel = cls(combiner, prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :]))
        return call_kernel(kernel, [x], x.shape, x.dtype)


def accumulate_columns(
    combiner: Running, x: Pointer, to: Pointer, length: Int, stride: Int, lanes: int = 1, count: Int = 1
) -> None:
    """Go down `count` neighbouring columns at once."""
    total = Variable(x.load(lanes, count))
    to.store(total.value, count)
    for i in loop(length, 1):
        total.value = FUNCTIONS[combiner](total.value, (x + i * stride).load(lanes, count))
        (to + i * stride).store(total.value, count)
