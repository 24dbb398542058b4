"""A planner's formula in the kernel language."""

from collections.abc import Callable, Sequence

import numpy as np

from minifw.codegen.maths import FUNCTIONS
from minifw.codegen.values import Value, as_value, constant
from minifw.ops.types import DType
from minifw.planner.expressions import CONSTANT
from minifw.planner.formula import HEAD, OPERAND, PARAMETER, Formula


def neutral(function: str, dtype: DType, lanes: int = 1) -> Value:
    """What a reduction starts from."""
    least, most = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return constant({"add": 0, "maximum": least, "minimum": most}[function], dtype, lanes)


def evaluate(
    formula: Formula,
    lanes: int,
    head: Value | None,
    operand: Callable[[int], Value],
    parameters: Sequence[float | Value],
    position: Callable[[], Value],
) -> list[Value]:
    """The value of each instruction at one position, or at a vector of them."""
    values: list[Value] = []
    for function, args, dtype in formula.instructions:
        if function == HEAD and head is not None:
            value = head.astype(dtype)
        elif function == OPERAND:
            value = operand(*args)
        elif function == PARAMETER:
            value = as_value(parameters[args[0]]).astype(dtype)
        elif function == CONSTANT:
            value = constant(args[0], dtype, lanes)
        elif function == "arange":
            value = position().astype(dtype)
        elif function == "astype":
            value = values[args[0]].astype(dtype)
        else:
            value = FUNCTIONS[function](*(values[i] for i in args))
        values.append(as_value(value, lanes=lanes))
    return values
