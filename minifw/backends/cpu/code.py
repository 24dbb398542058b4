"""What a trace is compiled to. Without callbacks it is plain data, which another process can link and run."""

from typing import NamedTuple

from minifw.codegen.kernel import Callback
from minifw.tensor_types import Shape


class Entry(NamedTuple):
    """The tasks from `first` up to `stop` of one launch."""

    symbol: str
    first_word: int
    """Where its arguments start among the table's words."""
    first: int
    stop: int
    cycles: float
    together: int
    """The entries from this one on whose tasks all threads share as one wave, or 0 if no such wave begins here."""


class Table(NamedTuple):
    entries: list[Entry | Callback]
    symbols: list[str]
    """Of all the functions that it needs, each after those that it calls."""
    words: bytes
    data: list[bytes]
    arena_bytes: int
    scratch_bytes: int
    """For each thread."""
    is_checked: bool

    @property
    def is_plain(self) -> bool:
        return all(isinstance(entry, Entry) for entry in self.entries)


class Preparation(NamedTuple):
    """How to compute an array that follows from weights alone."""

    digest: bytes
    """Equal in every plan that prepares the same array from such sources."""
    sources: list[int]
    """The positions of the inputs that its table takes."""
    nbytes: int
    table: Table
    is_rearrangement: bool
    """It holds each float32 of its one source once, with maybe gaps between them."""


class Code(NamedTuple):
    table: Table
    """It takes the inputs, then the prepared arrays, and then the blocks."""
    reads: frozenset[int]
    """The inputs that the table reads, and not only the preparations."""
    preparations: list[Preparation]
    blocks: list[tuple[int, int]]
    """The bytes of each array that a run gives, and how many such it takes or frees at once."""
    outputs: list[tuple[int, Shape, str, Shape | None]]
    """The block, shape, element type and strides of each. The flags of the checks come last."""
    small_state: list[int]
    """Small blocks that take an input's place in every run, as most parameters do. They come and go together."""

    @property
    def tables(self) -> list[Table]:
        return [self.table, *(each.table for each in self.preparations)]
