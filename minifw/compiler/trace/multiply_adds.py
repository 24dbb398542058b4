"""Which products join a sum unrounded: those that a function forms for that sum alone.

A product with a second reader is rounded for both, or `s - s.max()` would not be 0 at the maximum of `s = x * k`.
So is each of two products in one sum, or `a * a - b * b` would not be 0 for equal inputs.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from minifw.compiler.ir.expressions import Expr, reachable
from minifw.compiler.ir.layouts import Layout, joint
from minifw.compiler.ir.operations import MultiplyAdd, Operation
from minifw.tensor_types import Shape

_JOINED: dict[Operation, tuple[MultiplyAdd, MultiplyAdd]] = {
    "add": ("multiply_add", "multiply_add"),
    "subtract": ("multiply_subtract", "subtract_product"),
}
"""For a product on the left, and on the right."""


class _Array(Protocol):
    expr: Expr
    shape: Shape

    @property
    def layout(self) -> Layout: ...


A = TypeVar("A", bound=_Array)


class _Product(NamedTuple, Generic[A]):
    number: int
    result: A
    factors: Sequence[A]


class MultiplyAdds(Generic[A]):
    """The products of one function, numbered as it forms them. Those that are `shared` join no sum."""

    def __init__(self, shared: Collection[int] = ()) -> None:
        self._shared = shared
        self._products: dict[int, _Product[A]] = {}  # by the identity of the result, whose `==` is elementwise
        self._joined: list[_Product[A]] = []

    def note(self, result: A, factors: Sequence[A]) -> None:
        self._products[id(result)] = _Product(len(self._products), result, factors)

    def join(self, operation: Operation, operands: Sequence[A]) -> tuple[Operation, Sequence[A]]:
        """The operation and its operands, as a multiply-add if they can be one."""
        if operation not in _JOINED:
            return operation, operands
        sides = [side for side, x in enumerate(operands) if id(x) in self._products]
        if len(sides) != 1:
            return operation, operands
        [side] = sides
        product = self._products[id(operands[side])]
        term = operands[1 - side]
        is_repeated = joint(product.result.layout, term.layout).shape != product.result.shape
        if is_repeated or product.number in self._shared:
            return operation, operands
        self._joined.append(product)
        return _JOINED[operation][side], [*product.factors, term]

    def shared(self, results: Iterable[Expr], inputs: Collection[Expr]) -> frozenset[int]:
        """The products that joined a sum, although the function's results read them in another way too."""
        if not self._joined:
            return frozenset()
        readers = Counter(product.result.expr for product in self._joined)
        readers.update(reachable(results, inputs.__contains__))
        return frozenset(product.number for product in self._joined if readers[product.result.expr] > 1)
