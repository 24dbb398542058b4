"""The compiler's elementwise operations in the kernel language."""

import operator
from collections.abc import Callable

from minifw.codegen import division, dots, maths, trigonometry
from minifw.codegen.values import Register, at_least, at_most, constant, equal, intrinsic, multiply_add, where
from minifw.compiler.ir.operations import Combiner, Operation
from minifw.tensor_types import DType, limits_of

FUNCTIONS: dict[Operation, Callable[..., Register]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "absolute": abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": equal,
    "not_equal": lambda a, b: ~equal(a, b),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "sqrt": lambda x: intrinsic("sqrt", x),
    "floor": lambda x: intrinsic("floor", x),
    "ceil": lambda x: intrinsic("ceil", x),
    "rint": lambda x: intrinsic("rint", x),  # which LLVM joins with a conversion to integers
    "floor_divide": division.floor_divide,
    "fmod": division.fmod,
    "copy": lambda x: x,
    "to_bfloat16": dots.to_bfloat16,
    "multiply_add": multiply_add,
    "multiply_subtract": lambda a, b, c: multiply_add(a, b, -c),
    "subtract_product": lambda a, b, c: multiply_add(-a, b, c),
    "where": where,
    "at_least": at_least,
    "at_most": at_most,
    "maximum": maths.maximum,
    "minimum": maths.minimum,
    "isnan": maths.isnan,
    "exp": maths.exp,
    "expm1": maths.expm1,
    "tanh": maths.tanh,
    "log": maths.log,
    "log1p": maths.log1p,
    "power": maths.power,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "arcsin": trigonometry.arcsin,
    "arccos": trigonometry.arccos,
    "arctan": trigonometry.arctan,
    "sinh": trigonometry.sinh,
    "cosh": trigonometry.cosh,
    "arcsinh": trigonometry.arcsinh,
    "arccosh": trigonometry.arccosh,
    "arctanh": trigonometry.arctanh,
}
"""All but `astype` and `position`, which need more than their operands."""


def neutral(combiner: Combiner, dtype: DType, lanes: int = 1) -> Register:
    """What a reduction starts from."""
    least, most = limits_of(dtype)
    return constant({"add": 0, "multiply": 1, "maximum": least, "minimum": most}[combiner], dtype, lanes)
