"""Finding the blocks that a net repeats, such as a transformer's layers."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from minifw import tuning
from minifw.ops.control.renaming import SHARING
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.tensor_types import Array


class Repeat(NamedTuple):
    """`count` blocks of `length` operators in a row, which differ only in the blobs that they take from outside."""

    start: int
    length: int
    count: int  # type: ignore[assignment]

    @property
    def stop(self) -> int:
        return self.start + self.length * self.count

    @property
    def starts(self) -> range:
        return range(self.start, self.stop, self.length)


def kind_of(op: OperatorDef) -> bytes:
    """All of an operator but its names, unless its net finds its inputs by those."""
    bare = OperatorDef(type=op.type, arg=op.arg, engine=op.engine, device_option=op.device_option)
    bare.is_gradient_op = op.is_gradient_op
    if op.type in SHARING:
        bare.input.extend(op.input)
    return b"%d %d %b" % (len(op.input), len(op.output), bare.SerializePartialToString())


def wiring(ops: Sequence[OperatorDef]) -> list[int]:
    """The blobs of each operator in turn, numbered as they first occur."""
    numbers: dict[str, int] = {}
    return [numbers.setdefault(name, len(numbers)) for op in ops for name in (*op.input, *op.output)]


def _inner_wiring(ops: Sequence[OperatorDef]) -> list[int | None]:
    """For each input, which output of these operators it is, if any."""
    written: dict[str, int] = {}
    sources: list[int | None] = []
    for op in ops:
        sources += map(written.get, op.input)
        written.update((name, len(sources) + i) for i, name in enumerate(op.output))
        sources += [None] * len(op.output)
    return sources


def _periods(kinds: Sequence[int], least: int) -> list[int]:
    """The likely lengths of a block: the usual distances between equal runs of operators."""
    distances = Counter[int]()
    seen = defaultdict[tuple[int, ...], list[int]](list)
    for i in range(len(kinds) - least + 1):
        earlier = seen[tuple(kinds[i : i + least])]
        distances.update(i - j for j in earlier[-tuning.REPEAT_LOOKBACK :] if i - j >= least)
        earlier.append(i)
    return [length for length, _ in distances.most_common(tuning.REPEAT_PERIODS)]


def _stretches(kinds: Array, length: int) -> Iterator[tuple[int, int]]:
    """The start and the end of each stretch of two or more periods."""
    alike = np.concatenate([[False], kinds[:-length] == kinds[length:], [False]])
    for start, stop in np.flatnonzero(alike[1:] != alike[:-1]).reshape(-1, 2).tolist():
        if stop - start >= length:
            yield start, stop + length


def _crossings(ops: Sequence[OperatorDef]) -> list[int]:
    """For each position, how many blobs that were written before it are read from there on."""
    writers: dict[str, int] = {}
    last_readers: dict[tuple[str, int], int] = {}
    for i, op in enumerate(ops):
        last_readers.update(((name, writers[name]), i) for name in op.input if name in writers)
        writers.update(dict.fromkeys(op.output, i))
    changes = [0] * (len(ops) + 1)
    for (_, writer), reader in last_readers.items():
        changes[writer + 1] += 1
        changes[reader + 1] -= 1
    return list(accumulate(changes))


def _repeats_in(ops: Sequence[OperatorDef], crossings: Sequence[int], stretch: range, length: int) -> Iterator[Repeat]:
    """As many blocks as fit, cut where the fewest blobs cross, which is at the end of a layer."""
    count = len(stretch) // length
    choices = range(stretch.start, stretch.stop - count * length + 1)
    start = min(reversed(choices), key=lambda i: crossings[i + length])  # the last may leave nothing behind the blocks
    for _, equal in groupby(Repeat(start, length, count).starts, lambda i: _inner_wiring(ops[i : i + length])):
        if len(starts := list(equal)) > 1:
            yield Repeat(starts[0], length, len(starts))


def find_repeats(ops: Sequence[OperatorDef], least: int) -> list[Repeat]:
    """Repeats of at least so many operators a block, in order. Where they overlap, the one that saves most is taken."""
    numbers: dict[bytes, int] = {}
    kinds = [numbers.setdefault(kind_of(op), len(numbers)) for op in ops]
    crossings = _crossings(ops)
    found = [
        repeat
        for length in _periods(kinds, least)
        for start, stop in _stretches(np.array(kinds), length)
        for repeat in _repeats_in(ops, crossings, range(start, stop), length)
    ]
    chosen: list[Repeat] = []
    for repeat in sorted(found, key=lambda each: each.length * (each.count - 1), reverse=True):
        if all(repeat.stop <= other.start or other.stop <= repeat.start for other in chosen):
            chosen.append(repeat)
    return sorted(chosen)
