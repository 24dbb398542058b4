"""A loop over time, whose step is itself an array function."""

from collections.abc import Callable, Sequence

from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.system.time_limit import in_time
from minifw.tensor_types import Array, ArrayModule

Step = Callable[[ArrayModule, list[Array], list[Array]], Sequence[Array]]
"""From the states, and a row of each sequence, to new states of the same shapes, and any further arrays to record.

It may close over other arrays.
"""


@Primitive
def recur(
    xp: ArrayModule, step: Step, first: Sequence[Array], sequences: Sequence[Array], backwards: bool
) -> list[Array]:
    """For each result of the step, what it is on each row. All results have one element type.

    `backwards`, the steps go from the last row to the first.
    """
    length = len(sequences[0])
    if not length:  # a step on zeros tells the shapes
        results = step(xp, list(first), [xp.zeros(x.shape[1:], x.dtype) for x in sequences])
        return [xp.empty((0, *y.shape), y.dtype) for y in results]
    histories: list[Array] = []
    results = first
    for t in in_time(reversed(range(length)) if backwards else range(length)):
        results = step(xp, list(results[: len(first)]), [x[t] for x in sequences])
        histories = histories or [xp.empty((length, *y.shape), first[0].dtype) for y in results]
        for history, y in zip(histories, results, strict=True):
            history[t] = y
    return histories
