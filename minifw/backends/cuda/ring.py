"""The blocks for the results of an executable that reads those of its last run.

Its graphs depend on both blocks. The memory pool would pair its addresses in ever new ways, and a ring has few pairs.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from minifw import tuning
from minifw.backends.cuda.gpu import Gpu


@dataclass
class _Loan:
    """It lives as long as any value or array in its block, and the ring's blocks live as long as any loan."""

    blocks: "_Blocks"
    block: Any


_Blocks = deque[tuple[Any, weakref.ref[_Loan]]]
"""From the one that was lent the longest ago. One that drops out of a full ring stays with its loan."""


class Ring:
    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        self._gpu = gpu
        self._nbytes = nbytes
        self._blocks: Callable[[], _Blocks | None] = lambda: None

    def take(self) -> Any:
        cuda = self._gpu.cuda
        blocks = self._blocks() or deque(maxlen=tuning.GPU_MAX_GRAPHS)
        self._blocks = weakref.ref(blocks)
        free = next((i for i, (_, loan) in enumerate(blocks) if loan() is None), None)
        if free is None:
            block = cuda.alloc(self._nbytes)
        else:
            block, _ = blocks[free]
            del blocks[free]
        loan = _Loan(blocks, block)
        blocks.append((block, weakref.ref(loan)))
        return cuda.MemoryPointer(cuda.UnownedMemory(block.ptr, self._nbytes, loan, self._gpu.device.number), 0)
