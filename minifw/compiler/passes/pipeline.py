"""The passes in their order. `arena.py` comes last, once the back end's kernels have asked for their temporaries."""

from collections.abc import Sequence

from minifw.compiler.ir.expressions import Expr
from minifw.compiler.passes.addresses import Addressed, assign_addresses
from minifw.compiler.passes.fusion import fuse
from minifw.compiler.passes.recompute import recompute
from minifw.compiler.passes.slicing import slice_batches


def to_stages(inputs: Sequence[Expr], outputs: Sequence[Expr], cache_bytes: int = 0) -> Addressed:
    """The stages that compute `outputs`. Batches are sliced only for a device that states the size of its cache."""
    stages = fuse(set(outputs), given=set(inputs))
    stages = recompute(stages, set(outputs))
    if cache_bytes:
        stages = slice_batches(stages, {*inputs, *outputs}, cache_bytes)
    return assign_addresses(stages, inputs, outputs)
