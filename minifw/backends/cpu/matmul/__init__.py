"""Matrix products, in layers: the register tile, B as panels, the cut into tasks, and the kernels on top."""
