"""Work for a GPU's current stream, and the kernels that ask for it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from math import prod
from typing import TYPE_CHECKING, Any

from minifw.backends.cuda.gpu import Gpu
from minifw.backends.rounding import ceil_div
from minifw.backends.stages import resolve
from minifw.codegen import ptx
from minifw.codegen.control import unravel, when
from minifw.codegen.kernel import Address, Function, Launch, task_index
from minifw.codegen.values import Int
from minifw.ops.types import DType

if TYPE_CHECKING:
    from minifw.backends.cuda.loops import Sink

WARP = 32
ENOUGH_THREADS = 1 << 17
"""About half of what a large GPU holds at once. Long sums are cut into parts until there are so many."""

Job = Callable[[Sequence[int]], None]
"""Queues some work, given a run's base address for each slot. It neither waits nor allocates, so it can be captured."""


def thread(extents: Sequence[int]) -> Iterator[list[Int]]:
    """The running thread's coordinates, if it has any: the last block may have threads to spare."""
    with when(task_index() < prod(extents)):
        yield unravel(task_index(), extents)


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
    """The job of running a kernel of ours in `count` threads."""

    gpu: Gpu
    launch: Launch
    count: int

    @cached_property
    def _function(self) -> Any:
        return load(self.gpu, self.launch)

    def __call__(self, bases: Sequence[int]) -> None:
        arguments = tuple(resolve(x, bases) if isinstance(x, Address) else x for x in self.launch.leaves)
        self._function((ceil_div(self.count, ptx.BLOCK),), (ptx.BLOCK,), arguments)


@dataclass
class Site:
    """What a stage's jobs are made for."""

    gpu: Gpu
    scratch: Callable[[DType, int], Address]
    """Gives memory that lasts until the stage's last job has run."""


class Kernel:
    """The `detail` of a KERNEL expression. Each also has an `algorithm` and a `summary`, for `Explain`."""

    reduces = False

    @property
    def columns(self) -> int:
        return 0

    def queue(self, site: Site, inputs: Sequence[Address], sink: "Sink") -> Iterator[Job]:
        raise NotImplementedError
