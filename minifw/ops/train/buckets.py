"""One run of an operator whose tensors travel between the ranks packed in buckets.

The first buckets may leave in the background, while the tensors of the later ones are still being computed.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain
from typing import Protocol

import numpy as np

from minifw import tuning
from minifw.ops.context import Context
from minifw.refusals import require
from minifw.system.mpi import Job, Withdrawn
from minifw.tensor_types import Array, ArrayModule, DType, TensorType


class Collective(Protocol):
    def facts(self, types: Sequence[TensorType]) -> list[str]:
        """On which the ranks must agree."""

    def sent_type(self, dtype: DType) -> DType: ...

    def exchange(self, ranks: Job, bucket: Array, in_background: bool) -> None:
        """Replace the elements by the result."""


def _buckets(xs: Sequence[TensorType]) -> Iterator[list[int]]:
    """Positions in `xs`, in runs of one element type."""
    for dtype in dict.fromkeys(x.dtype for x in xs):
        bucket = list[int]()
        filled = 0
        for i in (i for i, x in enumerate(xs) if x.dtype == dtype):
            if bucket and filled + xs[i].nbytes > tuning.BUCKET_BYTES:
                yield bucket
                bucket = []
                filled = 0
            bucket.append(i)
            filled += xs[i].nbytes
        yield bucket


def _memory_order(x: Array) -> list[int]:
    """The axes from the outermost in memory. Packing in this order transposes nothing."""
    axes = list(range(x.ndim))
    return axes if x.flags.c_contiguous else sorted(axes, key=lambda axis: -x.strides[axis])


def for_mpi(xp: ArrayModule, ranks: Job, x: Array) -> Array:
    """`x` in memory that MPI can read, once the GPU has finished writing it."""
    if isinstance(x, np.ndarray):
        return x
    if not ranks.cuda_aware:
        return x.get()
    xp.cuda.get_current_stream().synchronize()
    return x


class _Stopped(Exception):
    """An earlier bucket has failed, or the run has."""


class Exchange:
    """Each bucket begins with an agreement, and one more ends the exchange. A rank may withdraw in place of any."""

    def __init__(self, op: Collective, ranks: Job, types: Sequence[TensorType]) -> None:
        self.buckets = list(_buckets(types))
        self._op = op
        self._ranks = ranks
        self._facts = op.facts(types)
        self._early: list[Future[list[Array]]] = []
        self._is_open = True
        """The other ranks expect another agreement."""
        self._is_complete = False
        self._is_given_up = False

    def _agree(self, facts: Sequence[str], detail: str = "") -> bool:
        if self._is_given_up:
            raise _Stopped
        self._is_open = False  # if it fails, it does on every rank
        has_same_detail = self._ranks.agree_once(facts, detail)
        self._is_open = True
        return has_same_detail

    def _packed(self, xp: ArrayModule, xs: Sequence[Array], orders: Sequence[list[int]]) -> Array:
        vectors = [x.transpose(order).ravel() for x, order in zip(xs, orders, strict=True)]
        return for_mpi(xp, self._ranks, xp.concatenate(vectors, dtype=self._op.sent_type(xs[0].dtype)))

    def _send(self, xp: ArrayModule, number: int, xs: Sequence[Array], in_background: bool) -> list[Array]:
        """Nothing that may fail on one rank alone comes between the agreement and the message."""
        facts = [f"bucket {number + 1} of {self._facts[0]}"] if number else self._facts
        orders = list(map(_memory_order, xs))
        bucket = self._packed(xp, xs, orders)
        if not self._agree(facts, f"{orders} {in_background}"):  # as when their processors led to other kernels
            orders = [sorted(order) for order in orders]
            in_background = False
            bucket = self._packed(xp, xs, orders)
            self._agree(facts)
        self._op.exchange(self._ranks, bucket, in_background)
        bucket = xp.asarray(bucket).astype(xs[0].dtype, copy=False)
        ys = []
        start = 0
        for x, order in zip(xs, orders, strict=True):
            shape = [x.shape[axis] for axis in order]
            ys.append(bucket[start : start + x.size].reshape(shape).transpose(np.argsort(order).tolist()))
            start += x.size
        return ys

    def _send_after(self, earlier: Sequence[Future[list[Array]]], xs: Sequence[Array]) -> list[Array]:
        if earlier and earlier[-1].exception():
            raise _Stopped
        return self._send(np, len(earlier), xs, in_background=True)

    def send_early(self, xs: Sequence[Array]) -> None:
        """The NumPy arrays of the next bucket."""
        self._early.append(self._ranks.in_background(self._send_after, self._early.copy(), xs))

    def _withdraw(self) -> None:
        if self._is_complete:
            self._ranks.undone_exchanges += 1
        elif self._is_open:
            self._ranks.withdraw()

    def give_up(self) -> None:
        """For a run that has failed. It returns at once, and the other ranks go on to wait for its next run."""
        self._is_given_up = True
        self._ranks.in_background(self._withdraw)

    def _send_rest(self, xp: ArrayModule, xs: Sequence[Array], done: list[list[Array]]) -> list[Array]:
        for number in range(len(done), len(self.buckets)):
            done.append(self._send(xp, number, [xs[i] for i in self.buckets[number]], in_background=False))
        is_in_step = self._agree([f"the end of {self._facts[0]}"], str(self._ranks.undone_exchanges))
        self._is_open = False
        self._ranks.undone_exchanges = 0
        require(is_in_step, "an earlier run failed on some ranks after the others had its results; load a checkpoint")
        self._is_complete = True
        ys = dict(zip(chain(*self.buckets), chain(*done), strict=True))
        return [ys[i] for i in range(len(xs))]

    def finish(self, ctx: Context, *xs: Array) -> list[Array]:
        """As the operator's `forward`. If a rank withdraws, all is sent again."""
        with suppress(Withdrawn):
            return self._send_rest(ctx.xp, xs, [sent.result() for sent in self._early])
        while True:
            with suppress(Withdrawn):
                return self._send_rest(ctx.xp, xs, [])

    def finish_in_background(self, ctx: Context, *xs: Array) -> list[Array]:
        """Likewise, but Ctrl-C stops only the wait for it, so that `give_up` can still withdraw."""
        return self._ranks.in_background(self.finish, ctx, *xs).result()
