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
from minifw.codegen.kernel import Address, Function, Launch, task_index
from minifw.codegen.memory import Pointer
from minifw.codegen.values import Int, Register
from minifw.compiler.rounding import ceil_div
from minifw.system.locks import cached_property
from minifw.tensor_types import BOOL, UINT8

WARP = 32


def thread(extents: Sequence[Int]) -> Iterator[list[Int]]:
    """The running thread's coordinates, if it has any: the last block may have threads to spare."""
    with when(task_index() < reduce(mul, extents, 1)):
        yield unravel(task_index(), extents)


def step(number: int) -> AbstractContextManager[None]:
    """A part of a kernel, at its top level, that starts when all the threads of a block have ended the one before."""
    b = builder()
    return when(Register(b.assign(b.call("i1", ptx.STEP, ("i32", str(number)))), BOOL))


def shared_memory(nbytes: int) -> Pointer:
    """Where the threads of a block leave each other something for the next step. A kernel asks for it once."""
    b = builder()
    return Pointer(b.assign(b.call("ptr", ptx.SHARED, ("i32", str(nbytes)))), UINT8)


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
