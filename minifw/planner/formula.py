"""A fused loop's arithmetic without its sizes and addresses, so that loops of the same formula share their code."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from minifw.ops.types import DType
from minifw.planner import expressions as ex
from minifw.planner.expressions import Expr, View
from minifw.planner.groups import Group

HEAD, OPERAND, PARAMETER = "head", "operand", "parameter"


class Instruction(NamedTuple):
    function: str
    """An elementwise function of earlier instructions, `CONSTANT`, or one of the three sources above."""
    args: tuple[Any, ...]
    dtype: DType


class Formula(NamedTuple):
    instructions: tuple[Instruction, ...]
    stores: tuple[int, ...]
    reductions: tuple[tuple[str, int], ...]


@dataclass
class BoundFormula:
    formula: Formula
    size: int
    operands: list[View]
    parameters: list[float]
    """Constants that may follow from a size, such as the 1 / n of a mean."""
    stores: list[Expr]
    reductions: list[Expr]

    @property
    def store_walks(self) -> tuple[ex.Dims, ...]:
        return tuple(expr.detail[0] if expr.kind == ex.PLACE else expr.whole.dims for expr in self.stores)


def formula_of(group: Group) -> BoundFormula:
    instructions: list[Instruction] = []
    operands: list[View] = []
    parameters: list[float] = []
    numbers: dict[Expr | View, int] = {}

    def add(key: Expr | View, function: str, dtype: DType, *args: Any) -> int:
        numbers[key] = len(instructions)
        instructions.append(Instruction(function, args, dtype))
        return numbers[key]

    def read(view: View) -> int:
        expr = view.expr
        key = expr if expr.kind == ex.CONSTANT or (view.is_whole and expr in group.terms) else view
        if key in numbers:
            return numbers[key]
        if expr.kind != ex.CONSTANT:
            operands.append(view)
            return add(key, OPERAND, expr.dtype, len(operands) - 1)
        if expr.dtype.kind != "f" or repr(expr.detail) in ("0.0", "1.0"):
            return add(key, ex.CONSTANT, expr.dtype, expr.detail)
        parameters.append(expr.detail)
        return add(key, PARAMETER, expr.dtype, len(parameters) - 1)

    for term in group.terms:
        if term is group.head:
            add(term, HEAD, term.dtype)
        elif term.kind == ex.ELEMENTWISE:
            add(term, term.detail, term.dtype, *map(read, term.args))
        else:
            numbers[term] = read(term.args[0])
    stores = [expr for expr in group.stores if expr.kind != ex.REDUCE]
    reductions = [expr for expr in group.stores if expr.kind == ex.REDUCE]
    formula = Formula(
        tuple(instructions),
        tuple(numbers[expr] for expr in stores),
        tuple((expr.detail.function, numbers[expr]) for expr in reductions),
    )
    return BoundFormula(formula, group.size, operands, parameters, stores, reductions)
