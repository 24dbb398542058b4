"""The rules that the operators on bags and segments share."""

from minifw.ops.context import Context, checked_indices
from minifw.ops.shape_rules import INTEGERS, require_kind, require_size
from minifw.refusals import Refusal, require
from minifw.system.capacity import shortage
from minifw.tensor_types import INT64, Array, TensorType, type_of

MAX_IDS = (1 << 31) - 1
"""In one batch, so that Caffe2's int32 can count them."""


def require_vector(port: str, x: TensorType, kinds: str = INTEGERS) -> int:
    """Returns its length."""
    require_kind(port, x, kinds)
    if x.ndim != 1:  # `require` would write its message for each new number of ids
        raise Refusal(f"{port} must be a vector; got {x}")
    return x.size


def require_rows(port: str, x: TensorType) -> int:
    """Returns their number."""
    if not x.ndim:
        raise Refusal(f"{port} needs at least one dimension; got {x}")
    return x.shape[0]


def require_count(port: str, count: int, wanted: int, of: str) -> None:
    if count != wanted:
        raise Refusal(f"{port} must have an entry for each of the {wanted} {of}; got {count}")


def require_room(y: TensorType, beside: int = 0) -> None:
    """For a result whose size the data chose, and so many bytes that lead to it."""
    if problem := shortage(y.nbytes + beside):
        raise Refusal(f"its result, {y}, takes {problem}")
    require_size("its result", y)


def counted(ctx: Context, port: str, numbers: Array) -> Array:
    """Lengths or segment ids as int64, each from 0 to `MAX_IDS`."""
    return checked_indices(ctx, port, numbers, MAX_IDS + 1)


def extent(ctx: Context, port: str, indices: Array, size: int) -> int:
    """One more than the largest of some indices, which are below `size`. It is quicker than `checked_indices`."""
    if not indices.size:
        return 0
    largest = int(indices.max())
    if largest >= size or indices.min() < 0:
        checked_indices(ctx, port, indices, size)
    return largest + 1


def checked_lengths(ctx: Context, lengths: Array, count: int) -> Array:
    """As int64. They add up to `count`."""
    wide = counted(ctx, "lengths", lengths)
    total = int(wide.sum())
    require(total == count, f"lengths must add up to {count}, the number of ids; got {total}")
    return wide


def total_length(ctx: Context, lengths: Array) -> int:
    """For an operator without a shape rule, which gives something for each id."""
    require_vector("lengths", type_of(lengths))
    total = int(counted(ctx, "lengths", lengths).sum())
    require(total <= MAX_IDS, f"lengths must add up to at most {MAX_IDS}; got {total}")
    require_room(TensorType((total, 3), INT64))  # the result, and the positions that lead to it
    return total


def require_sorted(ids: Array) -> None:
    if (falls := ids[1:] < ids[:-1]).any():
        at = int(falls.argmax())
        raise Refusal(f"segment_ids must be sorted; got {int(ids[at + 1])} after {int(ids[at])}")
