"""Finding the largest or the smallest elements."""

from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.tensor_types import Array, ArrayModule


@Primitive
def top_positions(xp: ArrayModule, rows: Array, count: int, largest: bool) -> Array:
    """Of so many elements in each row of a matrix, the best first. NaN is the largest, and of equals the first wins."""
    if not largest:
        return xp.argsort(rows, axis=1, kind="stable")[:, :count]
    from_the_end = xp.argsort(rows[:, ::-1], axis=1, kind="stable")
    return rows.shape[1] - 1 - from_the_end[:, ::-1][:, :count]
