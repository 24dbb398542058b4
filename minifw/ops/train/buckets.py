"""One run of an operator whose tensors travel between the ranks packed in buckets.

The first buckets may leave in the background, while the tensors of the later ones are still being computed.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Protocol

import numpy as np

from minifw import tuning
from minifw.ops.context import Context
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


class Exchange:
    def __init__(self, op: Collective, ranks: Job, types: Sequence[TensorType]) -> None:
        self.buckets = list(_buckets(types))
        self._op = op
        self._ranks = ranks
        self._facts = op.facts(types)
        self._early: list[Future[list[Array]]] = []
        self._is_open = True
        """The other ranks expect more of this one."""
        self._is_given_up = False

    def _send(self, xp: ArrayModule, number: int, xs: Sequence[Array], in_background: bool) -> list[Array]:
        ranks = self._ranks
        facts = [f"bucket {number + 1} of {self._facts[0]}"] if number else self._facts
        orders = list(map(_memory_order, xs))
        if not ranks.agree_once(facts, f"{orders} {in_background}"):  # as when their processors led to other kernels
            orders = [sorted(order) for order in orders]
            in_background = False
        turned = [x.transpose(order) for x, order in zip(xs, orders, strict=True)]
        dtype = xs[0].dtype
        bucket = for_mpi(xp, ranks, xp.concatenate([x.ravel() for x in turned], dtype=self._op.sent_type(dtype)))
        self._op.exchange(ranks, bucket, in_background)
        bucket = xp.asarray(bucket).astype(dtype, copy=False)
        ys = []
        start = 0
        for x, order in zip(turned, orders, strict=True):
            ys.append(bucket[start : start + x.size].reshape(x.shape).transpose(np.argsort(order).tolist()))
            start += x.size
        return ys

    def _send_unless_ended(self, number: int, xs: Sequence[Array]) -> list[Array]:
        if self._is_given_up or not self._is_open:
            return []
        self._is_open = False  # if it fails, it does on every rank
        with np.errstate(all="ignore"):
            ys = self._send(np, number, xs, in_background=True)
        self._is_open = True
        return ys

    def send_early(self, xs: Sequence[Array]) -> None:
        """The NumPy arrays of the next bucket, which is not the last. Only a run that succeeds sends that."""
        self._early.append(self._ranks.in_background(self._send_unless_ended, len(self._early), xs))

    def _withdraw(self) -> None:
        if self._is_open:
            self._ranks.withdraw()

    def give_up(self) -> None:
        """For a run that has failed. It returns at once, and the other ranks go on to wait for its next run."""
        self._is_given_up = True
        self._ranks.in_background(self._withdraw)

    def _results(self, xp: ArrayModule, xs: Sequence[Array]) -> list[list[Array]]:
        """Of each bucket. If a rank withdraws, all are sent again."""
        done: list[list[Array]] = []
        with suppress(Withdrawn):
            done = [sent.result() for sent in self._early]
        self._is_open = False
        while (number := len(done)) < len(self.buckets):
            try:
                done.append(self._send(xp, number, [xs[i] for i in self.buckets[number]], in_background=False))
            except Withdrawn:
                done = []
        return done

    def finish(self, ctx: Context, *xs: Array) -> list[Array]:
        """As the operator's `forward`."""
        ys = list(xs)
        for members, results in zip(self.buckets, self._results(ctx.xp, xs), strict=True):
            for i, y in zip(members, results, strict=True):
                ys[i] = y
        return ys
