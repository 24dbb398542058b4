"""What a back end states, to have work arranged for the cache of one core."""

from collections.abc import Callable
from typing import NamedTuple

from minifw.compiler.ir.walks import ReducedAxes


class Caching(NamedTuple):
    cache_bytes: int
    threads: int
    sums_at_once: Callable[[ReducedAxes], bool]
    """Whether it sums each row in one part. Only then do phases keep the order of such a sum."""
