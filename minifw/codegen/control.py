"""Loops, conditions and variables of the kernel language.

`for i in loop(n)` runs its Python body once, to write the body of a native loop. A plain `range` unrolls.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from minifw.codegen.builder import builder
from minifw.codegen.values import Bool, Int, Number, Register, as_register
from minifw.tensor_types import BOOL


class Variable:
    """A value that changes as the kernel runs. It lives in a register."""

    def __init__(self, initial: Number) -> None:
        b = builder()
        self._like = initial if isinstance(initial, Register) else as_register(initial)
        self._slot = "%" + b.fresh()
        b.allocations.append(f"{self._slot} = alloca {self._like.type}")
        self.value = initial

    @property
    def value(self) -> Register:
        like = self._like
        return Register(builder().assign(f"load {like.type}, ptr {self._slot}"), like.dtype, like.lanes)

    @value.setter
    def value(self, x: Number) -> None:
        builder().do(f"store {as_register(x, self._like.dtype, self._like.lanes)}, ptr {self._slot}")


def when(condition: Bool) -> AbstractContextManager[None]:
    return builder().branch(as_register(condition, BOOL).ref)


def cases(condition: Bool) -> Iterator[bool]:
    """Write the body twice, for the condition true and false, and run the one that applies."""
    if isinstance(condition, Register):
        for truth in (True, False):
            with when(condition if truth else ~condition):
                yield truth
    else:
        yield condition


@contextmanager
def as_long_as(condition: Callable[[], Register]) -> Iterator[None]:
    b = builder()
    top = b.fresh()
    b.do(f"br label %{top}")
    b.enter(top)
    with b.branch(condition().ref, then=top):
        yield


def loop(stop: Int, start: Int = 0, step: int = 1) -> Iterator[Int]:
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
        yield from range(start, stop, step)
        return
    b = builder()
    counter = Variable(start)
    with when(start < stop):  # testing at the bottom leaves one branch in the loop
        top = b.fresh()
        b.do(f"br label %{top}")
        b.enter(top)
        i = counter.value
        yield i
        counter.value = i + step
        again = i + step < stop
        after = b.fresh()
        b.do(f"br {again}, label %{top}, label %{after}")
        b.enter(after)


def pieces(total: int, size: int) -> Iterator[tuple[Int, int]]:
    """The start and length of each piece of `size`. A shorter last piece gets a body of its own."""
    rest = total % size
    for start in loop(total - rest, step=size):
        yield start, size
    if rest:
        yield total - rest, rest


def piece_length(start: Int, total: int, size: int) -> Iterator[int]:
    """The length of the one piece at `start`, with a body for each length that it may have."""
    for whole in cases(total % size == 0 or (total > size and start + size <= total)):
        yield size if whole else total % size


def unravel(index: Int, extents: Sequence[Int]) -> list[Int]:
    """Row-major coordinates. The first extent is not needed."""
    coordinates = []
    for extent in reversed(extents[1:]):
        coordinates.append(index % extent)
        index = index // extent
    return [index, *reversed(coordinates)][: len(extents)]


def ravel(coordinates: Sequence[Int], extents: Sequence[Int]) -> Int:
    index: Int = 0
    for coordinate, extent in zip(coordinates, extents, strict=True):
        index = index * extent + coordinate
    return index


def grid(extents: Sequence[Int]) -> Iterator[tuple[Int, ...]]:
    """Nested loops."""
    if not extents:
        yield ()
        return
    for i in loop(extents[0]):
        for rest in grid(extents[1:]):
            yield (i, *rest)


def vectors(stop: Int, start: Int, lanes: int) -> Iterator[tuple[Int, Int]]:
    """The position and the number of lanes of each vector, in a range that is known only as the kernel runs."""
    whole = stop - (stop - start) % lanes
    for column in loop(whole, start, lanes):
        yield column, lanes
    with when(whole < stop):
        yield whole, stop - whole
