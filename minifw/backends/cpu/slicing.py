"""Layers whose activations overflow the caches take a batch a few images at a time, through all of them in turn."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from minifw.backends.cpu.dense import Dense
from minifw.backends.cpu.sliding import Sliding
from minifw.backends.stages import Slice
from minifw.codegen import target
from minifw.planner import expressions as ex
from minifw.planner.expressions import Expr
from minifw.planner.groups import Group

MAX_SLICES = 64
SLICE_CACHES = 4  # what a layer reads and writes of a slice, in private caches


def _nbytes(expr: Expr) -> int:
    return expr.size * expr.dtype.itemsize


def _traffic(group: Group) -> int:
    assert group.head
    return _nbytes(group.head.args[0].expr) + sum(map(_nbytes, group.stores))


def _batch(group: Group) -> int:
    """The batch of a group that gains from slicing, or else 0. Its weights are read again for every slice."""
    kernel = group.head and group.head.detail
    if not group.head or not (isinstance(kernel, Dense) or (isinstance(kernel, Sliding) and kernel.join != "route")):
        return 0
    mixes_images = any(term.kind == ex.REDUCE or term.detail == "arange" for term in group.terms)
    weights = sum(_nbytes(arg.expr) for arg in group.head.args[1:2])  # a guard reads its copy only if it fires
    large = _traffic(group) > max(SLICE_CACHES * target.current().cache_bytes, 2 * kernel.batch * weights)
    return kernel.batch if large and not mixes_images and not getattr(kernel, "reads_tiles", False) else 0


def sliced(groups: Sequence[Group], kept: Collection[Expr]) -> Iterator[tuple[Group, Slice]]:
    """Each group once, or once for each slice."""
    last_reader = {view.expr: i for i, group in enumerate(groups) for view in group.reads()}
    done = 0
    for batch, members in groupby(groups, _batch):
        run, parts = list(members), 1
        done += len(run)
        stored = {expr for group in run for expr in group.stores}
        inner = {e for e in stored if e not in kept and e.kind != ex.PLACE and last_reader.get(e, 0) < done}
        reads = [view for group in run for view in group.reads() if view.expr in stored]
        as_weights = any(arg.expr in stored for group in run if group.head for arg in group.head.args[1:])
        if batch and inner and not as_weights and all(view.is_whole for view in reads):
            wanted = max(map(_traffic, run)) / (SLICE_CACHES * target.current().cache_bytes)
            parts = max(n for n in range(1, min(batch, MAX_SLICES) + 1) if batch % n == 0 and n <= max(wanted, 1))
        for number in range(parts):
            yield from ((group, Slice(number, parts, inner)) for group in run)
