"""Functions of one tensor, and activations."""

from functools import partial
from math import log

import numpy as np

from minifw.io.building.symbols import Symbol
from minifw.io.pytorch.rules import RULES, AtenBuilder, translates
from minifw.refusals import require
from minifw.tensor_types import BOOL

_SAME = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Mish Reciprocal Relu Round "
_SAME += "Rsqrt Sigmoid Sin Sinh Sqrt Tan Tanh"
_UNARY = {kind.lower(): kind for kind in _SAME.split()} | {"neg": "Negative", "silu": "Swish", "square": "Sqr"}

LINEAR_SOFTPLUS = 17
"""From there on softplus(x) is x in float32."""


def _unary(kind: str, g: AtenBuilder, x: Symbol) -> Symbol:
    return g.op(kind, g.cast(x))


for _name, _kind in _UNARY.items():
    RULES[_name] = partial(_unary, _kind)

RULES["log2"] = lambda g, x: g.scale(g.op("Log", g.cast(x)), 1 / log(2))
RULES["log10"] = lambda g, x: g.scale(g.op("Log", g.cast(x)), 1 / log(10))
RULES["exp2"] = lambda g, x: g.op("Pow", g.cast(2), g.cast(x))
RULES["isnan"] = lambda g, x: g.op("NE", x, x)
RULES["isinf"] = lambda g, x: g.op("IsInf", x)
RULES["logical_not"] = lambda g, x: g.cast(g.typed(g.op("Not", g.cast(x, BOOL)), BOOL))
RULES["bitwise_not"] = lambda g, x: g.op("Not" if x.dtype == BOOL else "BitwiseNot", x)
RULES["hardsigmoid"] = lambda g, x: g.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)
RULES["hardswish"] = lambda g, x: g.op("Mul", x, RULES["hardsigmoid"](g, x))
RULES["hardtanh"] = lambda g, x, low, high: g.op("Clip", x, min=float(low), max=float(high))
RULES["gelu"] = lambda g, x, approximate: g.op("Gelu", x, fast_gelu=approximate == "tanh" or None)
RULES["glu"] = lambda g, x, dim: g.op("Glu", x, dim=dim)
RULES["log_sigmoid"] = lambda g, x: g.op("Negative", g.op("Softplus", g.op("Negative", x)))
RULES["threshold"] = lambda g, x, limit, value: g.where(g.op("LE", x, g.cast(limit)), g.cast(value), x)


@translates("sign sgn")
def _sign(g: AtenBuilder, x: Symbol) -> Symbol:
    """That of NaN is 0."""
    return g.where(g.op("EQ", x, x), g.op("StopGradient", g.op("Sign", x)), g.cast(0))


@translates("nan_to_num")
def _finite(g: AtenBuilder, x: Symbol, nan: float | None, high: float | None, low: float | None) -> Symbol:
    require(x.dtype.kind == "f", f"it needs floats; got {x.dtype}")
    largest = np.finfo(x.dtype).max
    y = g.where(g.op("EQ", x, x), x, g.cast(nan or 0))
    for infinity, given, default in ((np.inf, high, largest), (-np.inf, low, -largest)):
        y = g.where(g.op("EQ", x, g.cast(infinity)), g.cast(default if given is None else given), y)
    return y


@translates("leaky_relu _prelu_kernel")
def _leaky_relu(g: AtenBuilder, x: Symbol, slope: Symbol | float) -> Symbol:
    if not isinstance(slope, Symbol) and slope > 0:
        return g.op("LeakyRelu", x, alpha=float(slope))
    return g.where(g.op("GT", x, g.cast(0)), x, g.op("Mul", x, g.cast(slope)))


@translates("elu")
def _elu(g: AtenBuilder, x: Symbol, alpha: float, scale: float, input_scale: float) -> Symbol:
    require(input_scale == 1, f"it needs an input_scale of 1; got {input_scale}")
    return g.op("Elu", x, alpha=float(alpha)) if scale == 1 else g.op("Selu", x, alpha=float(alpha), scale=float(scale))


@translates("softplus")
def _softplus(g: AtenBuilder, x: Symbol, beta: float, threshold: float) -> Symbol:
    steep = g.scale(x, beta)
    y = g.scale(g.op("Softplus", steep), 1 / beta)
    return y if threshold >= LINEAR_SOFTPLUS else g.where(g.op("GT", steep, g.cast(threshold)), x, y)
