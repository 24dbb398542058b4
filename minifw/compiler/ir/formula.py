"""A stage's elementwise arithmetic without its sizes and addresses, so that stages of one formula share their code."""

from typing import Literal, NamedTuple

from minifw.compiler.ir.operations import Combiner, Operation
from minifw.tensor_types import DType

Source = Literal["kernel", "operand", "parameter", "constant"]
"""Where a number comes from: the kernel's result, an array, an argument of the launch, or the code itself."""


class Instruction(NamedTuple):
    operation: Operation | Source
    args: tuple[int, ...]
    """The numbers of earlier instructions. For an operand or a parameter, which one it is."""
    dtype: DType
    constant: float = 0


class Formula(NamedTuple):
    instructions: tuple[Instruction, ...] = ()
    stores: tuple[int, ...] = ()
    """The instructions whose results are stored."""
    reductions: tuple[tuple[Combiner, int], ...] = ()
    """The instructions whose results are reduced, and how."""
