"""Copies that lay a block of a matrix out in rows of whole vectors, as the register tile reads B."""

from functools import lru_cache
from typing import NamedTuple

from minifw import tuning
from minifw.backends.cpu.loops.transpose import transpose_block
from minifw.codegen.builder import builder
from minifw.codegen.control import loop, pieces
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Bool
from minifw.compiler.rounding import round_up

_NARROWEST = 4  # lanes of a vector register


@lru_cache(maxsize=tuning.REMEMBERED_LAYERS)
def slab_size(total: int, limit: int, lanes: int) -> int:
    """The largest divisor of `total` that is near or below `limit`, and if possible whole vectors."""
    if total <= limit:
        return total
    below = [n for n in range(limit, int(limit * tuning.LEAST_SLAB_SHARE), -1) if total % n == 0]
    if not below:
        return next(total // parts for parts in range(total // limit, 0, -1) if total % parts == 0)
    return next((n for n in below if n % lanes == 0), below[0])


def copy_run(source: Pointer, to: Pointer, length: int, exists: Bool = True) -> None:
    """The last few elements take the narrowest vector that holds them, which crosses fewer cache lines."""
    lanes = builder().target.lanes(source.dtype)
    for start, size in pieces(length, tuning.UNROLLED_COPIES * lanes):
        for j in range(0, size, lanes):
            left = size - j
            width = min(max(1 << (left - 1).bit_length(), _NARROWEST), lanes)
            (to + start + j).store((source + start + j).load(width, left, exists), left)


class Strides(NamedTuple):
    """Of a matrix. One of them is 1."""

    row: int
    column: int


def copy_block(source: Pointer, strides: Strides, to: Pointer, rows: int, columns: int) -> None:
    """Zeros fill the last vector of each row."""
    lanes = builder().target.lanes(source.dtype)
    pitch = round_up(columns, lanes)
    if strides.column == 1:
        for k in loop(rows):
            for left in range(0, columns, lanes):
                (to + k * pitch + left).store((source + k * strides.row + left).load(lanes, columns - left))
        return
    for j, width in pieces(columns, lanes):
        for k, height in pieces(rows, lanes):
            transpose_block(
                source + j * strides.column + k, strides.column, to + k * pitch + j, pitch, width, height, pads=True
            )
