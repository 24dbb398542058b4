"""Which products join a sum unrounded: those that an operator forms for that sum alone.

A product with a second reader is rounded for both, or `s - s.max()` would not be 0 at the maximum of `s = x * k`.
So is each of two products in one sum, or `a * a - b * b` would not be 0 for equal inputs.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from minifw.planner import expressions as ex
from minifw.planner.expressions import Expr
from minifw.planner.layouts import joint
from minifw.planner.symbolic import Symbolic

_FUNCTIONS = {"add": ("multiply_add", "multiply_add"), "subtract": ("multiply_subtract", "subtract_product")}
"""For a product on the left, and on the right."""


class _Product(NamedTuple):
    number: int
    result: Symbolic
    factors: Sequence[Symbolic]


class MultiplyAdds:
    """The products of one operator, numbered as it forms them. Those that are `shared` join no sum."""

    def __init__(self, shared: Collection[int] = ()) -> None:
        self._shared = shared
        self._products: dict[int, _Product] = {}  # by the identity of the result, whose `==` is elementwise
        self._joined: list[_Product] = []

    def note(self, result: Symbolic, factors: Sequence[Symbolic]) -> None:
        self._products[id(result)] = _Product(len(self._products), result, factors)

    def join(self, function: str, operands: Sequence[Symbolic]) -> tuple[str, Sequence[Symbolic]]:
        """The function and its operands, as a multiply-add if they can be one."""
        sides = [side for side, x in enumerate(operands) if id(x) in self._products]
        if function not in _FUNCTIONS or len(sides) != 1:
            return function, operands
        product, term = self._products[id(operands[sides[0]])], operands[1 - sides[0]]
        repeated = joint(product.result.layout, term.layout).shape != product.result.shape
        if repeated or product.number in self._shared:
            return function, operands
        self._joined.append(product)
        return _FUNCTIONS[function][sides[0]], [*product.factors, term]

    def shared(self, results: Iterable[Expr], inputs: Collection[Expr]) -> frozenset[int]:
        """The products that joined a sum, although the operator's results read them in another way too."""
        if not self._joined:
            return frozenset()
        readers = Counter(product.result.expr for product in self._joined)
        readers.update(ex.reachable(results, inputs.__contains__))
        return frozenset(product.number for product in self._joined if readers[product.result.expr] > 1)
