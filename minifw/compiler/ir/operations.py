"""The functions of single elements that an expression may apply. Most have NumPy's names and meanings."""

from typing import Literal, get_args

Circular = Literal["sin", "cos", "tan", "arcsin", "arccos", "arctan"]
Hyperbolic = Literal["sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"]
Series = Literal["exp", "expm1", "log", "log1p", Circular, Hyperbolic, "fmod"]
"""Written for float32 alone."""

Rounding = Literal["floor", "ceil", "rint"]
Arithmetic = Literal["add", "subtract", "multiply", "divide", "negative", "absolute", "sqrt", Rounding]
Comparison = Literal["less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "isnan"]
Bitwise = Literal["bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"]
Ufunc = Literal[Series, Arithmetic, Comparison, Bitwise, "maximum", "minimum", "floor_divide", "power"]
"""`floor_divide` is for integers, and `power` for float32 and unsigned integers."""

Bound = Literal["at_least", "at_most"]
"""`maximum` and `minimum` with a number that is known not to be NaN."""

MultiplyAdd = Literal["multiply_add", "multiply_subtract", "subtract_product"]
"""a * b + c, a * b - c and c - a * b, each rounded once."""

Operation = Literal[Ufunc, Bound, MultiplyAdd, "where", "copy", "astype", "to_bfloat16", "position"]
"""`to_bfloat16` gives the bits, as uint16. `position` has no operands, and gives each element its own index."""

SLOW: frozenset[Operation] = frozenset({*get_args(Series), "sqrt", "divide", "power"})
"""Those that take many times as long as a multiplication."""

Combiner = Literal["add", "multiply", "maximum", "minimum"]
"""What a reduction does with two terms."""
