"""Counting iterations. A counter stays on the CPU, whichever device the net runs on."""

import threading

from minifw.ops.context import Context, Opaque
from minifw.ops.schema import Operator
from minifw.ops.shape_rules import INTEGERS, require_single
from minifw.refusals import Refusal
from minifw.tensor_types import OPAQUE, Array, TensorType, type_of


class _Counter(Operator, outputs="next", in_place="iter=next", host="iter next", any_device="iter"):
    def infer(self, *inputs: TensorType) -> list[TensorType]:
        require_single("iter", inputs[-1], INTEGERS)
        return [inputs[-1]]


class Iter(_Counter, inputs="iter"):
    """Adds 1 to an integer counter, in place."""

    def forward(self, ctx: Context, count: Array) -> list[Array]:
        return [count + 1]


class Mutex(Opaque):
    def __init__(self) -> None:
        self.lock = threading.Lock()


class CreateMutex(Operator, outputs="mutex", effect=True):
    """A lock, for AtomicIter."""

    def infer(self) -> list[TensorType]:
        return [OPAQUE]

    def forward(self, ctx: Context) -> list[Mutex]:
        return [Mutex()]


class AtomicIter(_Counter, inputs="mutex iter", opaque_inputs="mutex", effect=True):
    """Iter under a lock, for a counter that several threads share."""

    def forward(self, ctx: Context, mutex: object, count: Array) -> list[None]:
        if not isinstance(mutex, Mutex):
            raise Refusal("its first input must be a mutex from CreateMutex")
        self.infer(type_of(count))
        assert ctx.blobs is not None
        name = self.definition.output[0]
        with mutex.lock:  # `count` was read before the lock was taken, so it may be stale
            ctx.blobs.feed(name, ctx.blobs.fetch(name) + 1)
        return [None]
