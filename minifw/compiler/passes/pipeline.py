"""The passes in their order. `arena.py` comes last, once the back end's kernels have asked for their temporaries."""

from collections.abc import Sequence

from minifw.compiler.ir.expressions import Expr
from minifw.compiler.passes.addresses import Addressed, assign_addresses
from minifw.compiler.passes.bands import join_bands
from minifw.compiler.passes.caching import Caching
from minifw.compiler.passes.fusion import fuse
from minifw.compiler.passes.phases import join_phases
from minifw.compiler.passes.recompute import recompute
from minifw.compiler.passes.slicing import slice_batches


def to_stages(inputs: Sequence[Expr], outputs: Sequence[Expr], caching: Caching | None = None) -> Addressed:
    """The stages that compute `outputs`."""
    kept = {*inputs, *outputs}
    stages = fuse(set(outputs), given=set(inputs))
    stages = recompute(stages, kept)
    if caching:
        stages = join_phases(stages, kept, caching)
        stages = join_bands(stages, kept, caching)
        stages = slice_batches(stages, kept, caching.cache_bytes)
    return assign_addresses(stages, inputs, outputs)
