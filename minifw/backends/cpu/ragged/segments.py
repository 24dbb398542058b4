"""The reduction of segments, for an operator that runs alone because their number follows from the data."""

from collections.abc import Mapping
from functools import lru_cache
from operator import attrgetter

import numpy as np

from minifw import tuning
from minifw.backends.cpu.ragged.bags import bag_kernel
from minifw.backends.cpu.ragged.calling import CpuRaggedKernel, Sizes
from minifw.backends.interface import room_for
from minifw.codegen import target
from minifw.codegen.target import Target
from minifw.compiler.trace.primitives.ragged import ReduceBags, Reduction, reduce_bags
from minifw.system.threads import thread_count
from minifw.tensor_types import FLOAT16, Array, DType, Shape, TensorType

_dtype = attrgetter("dtype")


@lru_cache(maxsize=tuning.REMEMBERED_LAYERS)
def _kernel(
    reduction: Reduction,
    roles: tuple[str, ...],
    dtypes: tuple[DType, ...],
    row: Shape,
    room: tuple[int, ...],
    processor: Target,
    _threads: int,
) -> CpuRaggedKernel | None:
    """`dtypes` are those of the inputs and then of the result, and `room` is for each of the `Sizes`."""
    ids, rows, bags = room
    if not all((*room, *row)) or (FLOAT16 in dtypes and not processor.has_half):
        return None
    shapes = [(rows, *row) if role == "X" else (ids,) for role in roles]
    *inputs, y = map(TensorType, [*shapes, (bags, *row)], dtypes)
    return bag_kernel(ReduceBags(reduction, roles), inputs, [y])


def reduce_segments_now(reduction: Reduction, y: TensorType, given: Mapping[str, Array]) -> Array:
    """`reduce_bags` with "segment_ids"."""
    sizes = Sizes(len(given["segment_ids"]), len(given["X"]), y.shape[0])
    inputs = list(given.values())
    dtypes = tuple(map(_dtype, (*inputs, y)))
    room = tuple(map(room_for, sizes))
    kernel = _kernel(reduction, tuple(given), dtypes, y.shape[1:], room, target.current(), thread_count())
    if kernel and (done := kernel.on_arrays(inputs, *sizes)):
        [result], _ = done
        return result
    return reduce_bags(np, reduction, y, given)
