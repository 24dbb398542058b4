"""Array expressions: what is left of the operators' definitions once they have been traced.

An expression is a flat, dense array. Shapes, transposes, slices and broadcasts exist only in the views
through which one expression reads another, so none of them stands between two loops that could be one.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from minifw.ops.types import DType
from minifw.planner.graph import Node
from minifw.planner.values import next_serial

Dims = tuple[tuple[int, int], ...]
"""(extent, stride) pairs, outermost first."""

# The kinds of expression, and what `Expr.detail` holds for each.
INPUT = "input"  # the Tensor
DATA = "data"  # a NumPy array
CONSTANT = "constant"  # a number
ELEMENTWISE = "elementwise"  # the function's name in NumPy, "astype", or "arange" for the position itself
REDUCE = "reduce"  # a Reduction
TRANSPOSE = "transpose"  # nothing. It copies a view whose innermost stride is neither 0 nor 1
PLACE = "place"  # the (dims, offset) at which its argument lies in a concatenation
ASSEMBLE = "assemble"  # nothing. It is the concatenation of its PLACE arguments
KERNEL = "kernel"  # a back end's Kernel
CALL = "call"  # the layout of each argument. It runs the definition of its node, which could not be traced
RESULT = "result"  # which output of its CALL it is


class Reduction(NamedTuple):
    """Combines the middle axis of an (outer, extent, inner) array, in an order that these fields alone decide."""

    function: str
    outer: int
    extent: int
    inner: int
    kernel: Any = None
    """The rows are taken in this kernel's order, so that its epilogue can reduce them."""

    def allows(self, cuts: Iterable[int]) -> bool:
        """Whether a loop can turn these corners and keep that order."""
        if self.kernel:
            return all(cut == self.inner for cut in cuts)
        return not any(self.inner < cut < self.inner * self.extent for cut in cuts)


def merged(dims: Iterable[tuple[int, int]]) -> Dims:
    """The same walk through memory in the fewest dimensions."""
    result: list[tuple[int, int]] = []
    for extent, stride in dims:
        if result and result[-1][1] == extent * stride:
            result[-1] = (result[-1][0] * extent, stride)
        elif extent != 1:
            result.append((extent, stride))
    return tuple(result)


class View(NamedTuple):
    expr: "Expr"
    dims: Dims
    offset: int = 0

    @property
    def size(self) -> int:
        return prod(extent for extent, _ in self.dims)

    @property
    def is_whole(self) -> bool:
        """It reads each element once, in order."""
        return self.dims == ((self.expr.size, 1),) or (not self.dims and self.expr.size == 1)


class Expr:
    __slots__ = ("args", "detail", "dtype", "kind", "node", "serial", "size", "source", "steady", "weighted")

    def __init__(
        self, kind: str, detail: Any, args: tuple[View, ...], size: int, dtype: DType, node: Node | None
    ) -> None:
        self.kind, self.detail, self.args, self.size, self.dtype, self.node = kind, detail, args, size, dtype, node
        self.serial = next_serial()
        self.steady: bool = kind not in (INPUT, CALL) and all(arg.expr.steady for arg in args)
        """It is the same in every run until a weight is fed."""
        self.weighted: bool = any(arg.expr.weighted for arg in args)
        """It depends on a weight."""
        self.source: tuple[int, Any] | None = (self.serial, detail) if kind == KERNEL else None
        """The serial and the kernel of the last result from which it follows element by element."""
        if kind == ELEMENTWISE:
            self.source = max((arg.expr.source for arg in args if arg.expr.source and arg.is_whole), default=None)

    @property
    def whole(self) -> View:
        return View(self, merged([(self.size, 1)]))


def cuts_of(dims: Dims) -> set[int]:
    """The numbers of elements after which a walk turns a corner."""
    cuts, inner = set(), 1
    for extent, _ in dims[:0:-1]:
        cuts.add(inner := inner * extent)
    return cuts


def nest(cuts: Iterable[int]) -> bool:
    """Whether one nest of loops can turn all of these corners."""
    return all(outer % inner == 0 for inner, outer in pairwise(sorted(cuts)))


def loop_extents(size: int, cuts: Iterable[int]) -> list[int]:
    return [outer // inner for inner, outer in pairwise([1, *sorted({*cuts, size} - {1})])][::-1]


def strides_along(dims: Dims, extents: Sequence[int]) -> list[int]:
    """The stride of each of the loops that subdivide `dims`."""
    strides, rest, left, stride = [], list(dims), 1, 0
    for extent in reversed(extents):
        if left == 1 and extent > 1:
            left, stride = rest.pop()
        strides.append(stride if extent > 1 else 0)
        left, stride = left // extent, stride * extent
    return strides[::-1]


def reachable(roots: Iterable[Expr], is_leaf: Callable[[Expr], bool]) -> list[Expr]:
    """The roots and all that they read, down to and with the leaves, each after its arguments."""
    seen = set(stack := list(roots))
    while stack:
        if not is_leaf(expr := stack.pop()):
            for arg in expr.args:
                if arg.expr not in seen:
                    seen.add(arg.expr)
                    stack.append(arg.expr)
    return sorted(seen, key=lambda expr: expr.serial)
