"""From a stage's expressions to its formula."""

from typing import NamedTuple

from minifw.compiler.ir.expressions import Constant, Elementwise, Expr, Reduce, View
from minifw.compiler.ir.formula import Formula, Instruction
from minifw.compiler.ir.stage import Stage


class BoundFormula(NamedTuple):
    """A formula, with what its operands, parameters and results stand for."""

    formula: Formula
    operands: list[View]
    parameters: list[float]
    """Constants that may follow from a size, such as the 1 / n of a mean."""
    stores: list[Expr]
    reductions: list[Reduce]


def _is_compiled_in(constant: Constant) -> bool:
    return constant.dtype.kind in "bu" or repr(constant.number) in ("0", "1", "0.0", "1.0")


def formula_of(stage: Stage) -> BoundFormula:
    instructions: list[Instruction] = []
    operands: list[View] = []
    parameters: list[float] = []
    numbers: dict[Expr | View, int] = {}  # of the instruction that gives each

    def add(key: Expr | View, instruction: Instruction) -> int:
        numbers[key] = len(instructions)
        instructions.append(instruction)
        return numbers[key]

    def read(view: View) -> int:
        expr = view.expr
        key = expr if isinstance(expr, Constant) or (expr in stage.terms and view.is_whole) else view
        if key in numbers:
            return numbers[key]
        if not isinstance(expr, Constant):
            operands.append(view)
            return add(key, Instruction("operand", (len(operands) - 1,), expr.dtype))
        if _is_compiled_in(expr):
            return add(key, Instruction("constant", (), expr.dtype, expr.number))
        parameters.append(expr.number)
        return add(key, Instruction("parameter", (len(parameters) - 1,), expr.dtype))

    for term in stage.terms:
        if term is stage.head:
            add(term, Instruction("kernel", (), term.dtype))
        elif isinstance(term, Elementwise):
            add(term, Instruction(term.operation, tuple(map(read, term.args)), term.dtype))
        else:  # a Place or a Reduce only says what becomes of its argument
            numbers[term] = read(term.args[0])
    stores: list[Expr] = [expr for expr in stage.stores if not isinstance(expr, Reduce)]
    reductions = [expr for expr in stage.stores if isinstance(expr, Reduce)]
    formula = Formula(
        tuple(instructions),
        tuple(numbers[expr] for expr in stores),
        tuple((expr.combiner, numbers[expr]) for expr in reductions),
    )
    return BoundFormula(formula, operands, parameters, stores, reductions)
