"""Running a launch on a GPU, where each task is a thread."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, reduce
from operator import mul
from typing import Any

from minifw import tuning
from minifw.backends.cuda.gpu import Gpu
from minifw.codegen import ptx
from minifw.codegen.builder import builder
from minifw.codegen.control import unravel, when
from minifw.codegen.kernel import Address, Buffer, Function, Launch, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, Register, constant, equal
from minifw.compiler.rounding import ceil_div
from minifw.system.locks import cached_property
from minifw.tensor_types import BOOL, INT64, UINT8

WARP = 32
COUNTER_SLOT = 1
"""In a run's table of bases."""
_FENCE = 'fence syncscope("device") seq_cst'


def thread(extents: Sequence[Int]) -> Iterator[list[Int]]:
    """The running thread's coordinates, if it has any: the last block may have threads to spare."""
    with when(task_index() < reduce(mul, extents, 1)):
        yield unravel(task_index(), extents)


def step(number: int) -> AbstractContextManager[None]:
    """A part of a kernel, at its top level, that starts when all the threads of a block have ended the one before."""
    b = builder()
    return when(Register(b.assign(b.call("i1", ptx.STEP, ("i32", str(number)))), BOOL))


def shared_memory(nbytes: int) -> Pointer:
    """Where the threads of a block leave each other something for the next step. All calls give the same."""
    b = builder()
    return Pointer(b.assign(b.call("ptr", ptx.SHARED, ("i32", str(nbytes)))), UINT8)


def counter(count: int) -> Address:
    """Words for `is_last`. They hold 0 between launches."""
    return Buffer(count * INT64.itemsize, COUNTER_SLOT).pointer(INT64)


def is_last(arrivals: Pointer, count: int) -> Register:
    """Whether this is the last of `count` calls in a launch, each at the start of a step.

    In the following steps, its block then sees all that the other callers' blocks stored before their calls.
    """
    b = builder()
    b.do(_FENCE)
    before = Register(b.assign(f'atomicrmw add ptr {arrivals.ref}, i64 1 syncscope("device") monotonic'))
    b.do(_FENCE)
    arrivals.store(constant(0, INT64), when=(last := equal(before, count - 1)))
    return last


@cache
def _module(gpu: Gpu, function: Function) -> Any:
    module = gpu.cuda.Module()
    module.load(ptx.compiled(function))
    return module


def load(gpu: Gpu, launch: Launch) -> Any:
    function = ptx.entry(launch)
    return _module(gpu, function).get_function(function.symbol)


@dataclass
class Threads:
    """Queues a launch on the current stream. It neither waits nor allocates, so it can be captured."""

    gpu: Gpu
    launch: Launch

    @cached_property
    def _function(self) -> Any:
        return load(self.gpu, self.launch)

    def __call__(self, bases: Sequence[int]) -> None:
        arguments = tuple(x.resolve(bases) if isinstance(x, Address) else x for x in self.launch.leaves)
        self._function((ceil_div(self.launch.tasks, tuning.GPU_BLOCK),), (tuning.GPU_BLOCK,), arguments)
