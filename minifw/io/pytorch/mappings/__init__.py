"""The rules for ATen's operators, by family. Importing registers them."""

from minifw.io.pytorch.mappings import (  # noqa: F401
    arithmetic,
    creation,
    elementwise,
    images,
    indexing,
    layers,
    movement,
    recurrent,
    reductions,
    windows,
)
