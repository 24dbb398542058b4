"""Running sums and products."""

from typing import Literal

from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.tensor_types import Array, ArrayModule

Running = Literal["add", "multiply"]


@Primitive
def accumulate(xp: ArrayModule, x: Array, axis: int, combiner: Running) -> Array:
    """Each element combined with all those before it along the axis, in that order and in x's type."""
    return (xp.cumsum if combiner == "add" else xp.cumprod)(x, axis=axis, dtype=x.dtype)
