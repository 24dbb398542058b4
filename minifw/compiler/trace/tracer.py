"""The stand-in for the `numpy` module that functions are traced with. What it lacks is not traced."""

from collections.abc import Sequence
from functools import partial
from typing import Any, get_args

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minifw.compiler.ir.expressions import Elementwise
from minifw.compiler.ir.operations import Ufunc
from minifw.compiler.trace import joining
from minifw.compiler.trace.primitives.primitive import Primitive, Recorder
from minifw.compiler.trace.symbolic import Symbolic, as_symbolic, elementwise, power, select
from minifw.compiler.trace.tape import Tape
from minifw.tensor_types import BOOL, INT64, Array

_UFUNCS: dict[str, Ufunc] = {name: name for name in get_args(Ufunc)} | {"abs": "absolute"}
_LOGICAL: dict[str, Ufunc] = {
    "logical_and": "bitwise_and",
    "logical_or": "bitwise_or",
    "logical_xor": "bitwise_xor",
    "logical_not": "invert",
}


class Tracer(Recorder):
    sum = staticmethod(Symbolic.sum)
    prod = staticmethod(Symbolic.prod)
    max = staticmethod(Symbolic.max)
    min = staticmethod(Symbolic.min)
    mean = staticmethod(Symbolic.mean)
    var = staticmethod(Symbolic.var)
    reshape = staticmethod(Symbolic.reshape)
    transpose = staticmethod(Symbolic.transpose)
    broadcast_to = staticmethod(Symbolic.broadcast_to)
    power = staticmethod(power)
    stack = staticmethod(joining.stack)
    pad = staticmethod(joining.pad)

    def __init__(self, tape: Tape) -> None:
        self.tape = tape

    def __getattr__(self, name: str) -> Any:
        if name in _UFUNCS:
            return partial(elementwise, self.tape, _UFUNCS[name])
        if name in _LOGICAL:
            return lambda *xs: elementwise(self.tape, _LOGICAL[name], *(self.asarray(x, BOOL) for x in xs))
        if isinstance(plain := getattr(np, name, None), type | float):  # dtypes, and constants such as inf
            return plain
        raise AttributeError(f"xp.{name} is not traced")

    def record_primitive(self, primitive: Primitive[...], *args: Any) -> Array:
        return self.tape.lower(primitive, *(self.asarray(x) if isinstance(x, np.ndarray) else x for x in args))

    def record_check(self, ok: Symbolic) -> None:
        """As one float32, which is 1 if the check fails."""
        failed = self.where(ok, np.float32(0), np.float32(1)).max()
        self.tape.checks[failed.dense().expr] = None

    def ascontiguousarray(self, x: Symbolic) -> Symbolic:
        return x.dense()

    def asarray(self, given: Any, dtype: Any = None) -> Symbolic:
        return as_symbolic(self.tape, given, dtype)

    def full(self, shape: Any, fill_value: Any, dtype: Any = None) -> Symbolic:
        return self.asarray(fill_value, dtype).broadcast_to(shape)

    def zeros(self, shape: Any, dtype: Any = float) -> Symbolic:
        return self.full(shape, 0, dtype)

    def zeros_like(self, x: Symbolic) -> Symbolic:
        return self.zeros(x.shape, x.dtype)

    def arange(self, stop: int, *, dtype: Any = INT64) -> Symbolic:
        return Symbolic(self.tape, self.tape.add(Elementwise("position", (), stop, np.dtype(dtype))), (stop,))

    def moveaxis(self, x: Symbolic, source: int, destination: int) -> Symbolic:
        axes = list(range(x.ndim))
        axes.insert(normalize_axis_index(destination, x.ndim), axes.pop(source))
        return x.transpose(axes)

    def swapaxes(self, x: Symbolic, a: int, b: int) -> Symbolic:
        axes = list(range(x.ndim))
        axes[a], axes[b] = axes[b], axes[a]
        return x.transpose(axes)

    def concatenate(self, parts: Sequence[Any], axis: int = 0) -> Symbolic:
        return joining.concatenate([self.asarray(x) for x in parts], axis)

    def where(self, condition: Any, a: Any, b: Any) -> Symbolic:
        return select(self.tape, condition, a, b)

    def sign(self, x: Symbolic) -> Symbolic:
        return self.where(x > 0, 1, x if x.dtype.kind == "u" else self.where(x < 0, -1, x))

    def matmul(self, a: Any, b: Any) -> Symbolic:
        return self.asarray(a).__matmul__(b)
