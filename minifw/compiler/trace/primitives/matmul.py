"""The matrix products, which are what `@` comes to on symbolic arrays."""

from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.tensor_types import Array, ArrayModule


@Primitive
def matmul(xp: ArrayModule, a: Array, b: Array) -> Array:
    """(m, k) by (k, n), of one floating-point type."""
    return a @ b


@Primitive
def batched_matmul(xp: ArrayModule, a: Array, b: Array) -> Array:
    """(*batch, m, k) by (*batch, k, n), with the same batch axes."""
    return a @ b
