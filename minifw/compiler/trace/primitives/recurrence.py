"""A loop over time, whose step is itself an array function."""

from collections.abc import Callable, Sequence

from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.tensor_types import Array, ArrayModule

Step = Callable[[ArrayModule, list[Array], list[Array]], Sequence[Array]]
"""From the states, and a row of each sequence, to new states of the same shapes. It may close over other arrays."""


@Primitive
def recur(
    xp: ArrayModule, step: Step, first: Sequence[Array], sequences: Sequence[Array], backwards: bool
) -> list[Array]:
    """For each state, what it is after the step on each row. All states have one element type.

    `backwards`, the steps go from the last row to the first.
    """
    length = len(sequences[0])
    histories = [xp.empty((length, *x.shape), x.dtype) for x in first]
    states = list(first)
    for t in reversed(range(length)) if backwards else range(length):
        states = list(step(xp, states, [x[t] for x in sequences]))
        for history, state in zip(histories, states, strict=True):
            history[t] = state
    return histories
