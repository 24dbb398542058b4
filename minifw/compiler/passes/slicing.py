"""Layers whose activations overflow the caches take a batch a few images at a time, through all of them in turn."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from minifw import tuning
from minifw.compiler.ir.expressions import Elementwise, Expr, KernelCall, Place, Reduce
from minifw.compiler.ir.stage import Slice, Stage, last_readers


def _other_inputs(stage: Stage) -> list[Expr]:
    """Those that every slice needs whole."""
    return [arg.expr for arg in stage.head.args[1:]] if stage.head else []


def _traffic(stage: Stage) -> int:
    """The bytes that slicing divides: the head's first input, and the stores."""
    assert stage.head
    return stage.head.args[0].expr.nbytes + sum(expr.nbytes for expr in stage.stores)


def _mixes_images(term: Expr) -> bool:
    return isinstance(term, Reduce) or (isinstance(term, Elementwise) and term.operation == "position")


def _batch(stage: Stage, room: int) -> int:
    """The batch of a stage that gains from slicing, or else 0."""
    batch = stage.head.kernel.images if isinstance(stage.head, KernelCall) else 0
    if not batch or any(map(_mixes_images, stage.terms)):
        return 0
    # The filter is read again for every slice. Winograd's further inputs are small, or read only if its guard fires.
    filter_bytes = sum(expr.nbytes for expr in _other_inputs(stage)[:1])
    return batch if _traffic(stage) > max(room, 2 * batch * filter_bytes) else 0


def _parts(run: Sequence[Stage], batch: int, room: int) -> int:
    """Into how many slices consecutive stages can be cut."""
    stored = {expr for stage in run for expr in stage.stores}
    in_step = all(view.is_whole for stage in run for view in stage.reads if view.expr in stored)
    if not in_step or any(expr in stored for stage in run for expr in _other_inputs(stage)):
        return 1
    most = min(batch, tuning.MAX_SLICES, max(map(_traffic, run)) // room)
    return max((n for n in range(1, most + 1) if batch % n == 0), default=1)


def slice_batches(stages: Sequence[Stage], kept: Collection[Expr], cache_bytes: int) -> list[Stage]:
    """Each stage once, or once for each slice. The arrays that are `kept` must exist as a whole."""
    room = tuning.SLICE_CACHES * cache_bytes
    last_reader = last_readers(stages)
    result: list[Stage] = []
    done = 0
    for batch, members in groupby(stages, partial(_batch, room=room)):
        run = list(members)
        done += len(run)
        private = [expr for stage in run for expr in stage.stores if expr not in kept and not isinstance(expr, Place)]
        inner = {expr for expr in private if last_reader.get(expr, 0) < done}
        parts = _parts(run, batch, room) if batch and inner else 1
        if parts == 1:
            result += run
            continue
        for number in range(parts):
            result += [replace(stage, part=Slice(number, parts, inner), slice_of=stage) for stage in run]
    return result
