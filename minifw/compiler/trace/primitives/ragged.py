"""Primitives over ids whose number changes from run to run. They are not traced: a kernel takes the number as it runs.

Each id is in a *bag*. Either bags are runs of consecutive ids and `lengths` has the size of each, or `segment_ids` has
the bag of each id. A primitive's `roles` name its inputs in order. A kernel checks the ids and the bags, and declines
bad ones. A definition is given good ones.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, Literal, NamedTuple

from minifw.compiler.trace.primitives.indexing import add_at, put, take
from minifw.compiler.trace.primitives.primitive import Primitive
from minifw.tensor_types import FLOAT64, INT32, INT64, Array, ArrayModule, TensorType

Reduction = Literal["sum", "mean", "max"]

LONGEST_NARROW_SUM = 1024
"""A bag with more rows is added up in float64, since the error of a sum in order grows with its length."""


def bag_of_each(xp: ArrayModule, lengths: Array, count: int) -> Array:
    """For each of `count` ids, the number of its bag."""
    return xp.searchsorted(xp.cumsum(lengths.astype(INT64)), xp.arange(count), side="right")


def sizes_of(xp: ArrayModule, segment_ids: Array, bags: int) -> Array:
    """The number of ids in each bag."""
    return add_at(xp, xp.full(len(segment_ids), 1, INT64), segment_ids, 0, bags)


def per_row(numbers: Array, like: Array) -> Array:
    """A number for each row, as a factor for `like`."""
    return numbers.astype(like.dtype).reshape(len(numbers), *[1] * (like.ndim - 1))


def as_matrix(x: Array) -> Array:
    return x.reshape(len(x), prod(x.shape[1:]))


def _bags_and_lengths(xp: ArrayModule, given: Mapping[str, Array], count: int, bags: int) -> tuple[Array, Array]:
    if "lengths" in given:
        return bag_of_each(xp, given["lengths"], count), given["lengths"]
    ids = given["segment_ids"].astype(INT64)
    return ids, sizes_of(xp, ids, bags)


def _rows(xp: ArrayModule, given: Mapping[str, Array]) -> Array:
    return take(xp, given["X"], given["indices"].astype(INT64), 0) if "indices" in given else given["X"]


@Primitive
def reduce_bags(xp: ArrayModule, reduction: Reduction, y: TensorType, given: Mapping[str, Array]) -> Array:
    """A row for each bag, from the rows of "X" or those that the "indices" name, times their "weights".

    The last two may be left out. A sum takes its terms in order, each rounded. An empty bag gives zeros.
    """
    if not (count := len(given.get("indices", given["X"]))):
        return xp.zeros(y.shape, y.dtype)
    rows = _rows(xp, given).astype(y.dtype, copy=False)
    if "weights" in given:
        rows = rows * per_row(given["weights"], rows)
    bags, lengths = _bags_and_lengths(xp, given, count, y.shape[0])
    if reduction == "max":
        least = xp.full((len(lengths), prod(y.shape[1:])), -xp.inf, y.dtype)
        most = put(xp, least, bags, as_matrix(rows), "maximum")
        return xp.where(lengths[:, None] > 0, most, 0).reshape(y.shape)
    sums = add_at(xp, rows, bags, 0, len(lengths))
    if bool((is_long := lengths > LONGEST_NARROW_SUM).any()):
        wide = add_at(xp, rows.astype(FLOAT64), bags, 0, len(lengths))
        sums = xp.where(per_row(is_long, sums), wide.astype(sums.dtype), sums)
    return sums / per_row(xp.maximum(lengths, 1), sums) if reduction == "mean" else sums


@Primitive
def find_distinct(xp: ArrayModule, ids: Array) -> tuple[Array, Array]:
    """Those of a vector of integers, sorted, and as int32 the position of each id among them."""
    distinct, positions = xp.unique(ids, return_inverse=True)
    return distinct, positions.astype(INT32)


def _are_first_maxima(xp: ArrayModule, x: Array, y: Array, bags: Array) -> Array:
    """In each column of the matrix x, whether a row is the first of its bag that equals the bag's row of y."""
    positions = xp.arange(len(x))[:, None]
    candidates = xp.where(x == take(xp, y, bags, 0), positions, len(x))
    firsts = put(xp, xp.full(y.shape, len(x), INT64), bags, candidates, "minimum")
    return take(xp, firsts, bags, 0) == positions


class ReduceBags(NamedTuple):
    """`reduce_bags` of all the inputs."""

    reduction: Reduction
    roles: tuple[str, ...]

    @property
    def detail(self) -> str:
        return f"{self.reduction} of bags"


class SpreadBags(NamedTuple):
    """The gradient of `reduce_bags`: for each id its bag's row of "dY", times its weight or over the bag's length.

    For a maximum, only the first row of "X" in a bag that equals "Y" gets it, in each column.
    With `of_weights`, a second result has that row of dY times the id's row of X.
    """

    reduction: Reduction
    roles: tuple[str, ...]
    of_weights: bool = False

    @property
    def detail(self) -> str:
        return "spread over bags"

    def definition(self, xp: ArrayModule, count: int, given: Mapping[str, Array]) -> list[Array]:
        dy = given["dY"]
        if not count:
            return [xp.zeros((0, *dy.shape[1:]), dy.dtype), xp.zeros(0, dy.dtype)]
        bags, lengths = _bags_and_lengths(xp, given, count, len(dy))
        if self.reduction == "mean":
            dy = dy / per_row(xp.maximum(lengths, 1), dy)
        shares = take(xp, dy, bags, 0)
        if self.reduction == "max":
            are_first = _are_first_maxima(xp, as_matrix(given["X"]), as_matrix(given["Y"]), bags)
            shares = xp.where(are_first.reshape(shares.shape), shares, 0)
        dx = shares * per_row(given["weights"], shares) if "weights" in given else shares
        if not self.of_weights:
            return [dx]
        return [dx, as_matrix(shares * _rows(xp, given).astype(shares.dtype)).sum(axis=1)]


class StepRows(NamedTuple):
    """For each index in turn, `rule` takes that row of each table to its next value. A negative index wraps.

    The rule gets `xp` and an argument for each input, and gives one for each output. Of `xp` it may use the elementwise
    functions, and `mean` along a row.
    """

    rule: Callable[..., Sequence[Any]]
    roles: tuple[str, ...]
    """Each is "table", "indices", "rows" (one for each index), "number", or "one": a number that must be 1."""
    tables: tuple[int | None, ...]
    """For each output, the position of the table that it replaces, or None if it has a row for each index."""

    @property
    def detail(self) -> str:
        return "steps of rows, in place"


RaggedPrimitive = ReduceBags | SpreadBags | StepRows


def per_id_inputs(roles: Sequence[str]) -> list[int]:
    """The positions of the inputs with a row for each id. The indices come first."""
    per_id = ["indices", "segment_ids", "weights", "rows", *(() if "indices" in roles else ("X",))]
    return [i for wanted in per_id for i, role in enumerate(roles) if role == wanted]
