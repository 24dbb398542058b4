"""PyTorch's modules as nets: the back end of `torch.compile`, and `from_torch`."""

import importlib.util

if not importlib.util.find_spec("torch"):
    raise ModuleNotFoundError("PyTorch models need the torch package: pip install 'minifw[torch]'")

from minifw.io.building.tables import ConversionError
from minifw.io.pytorch.importing import from_torch, to_state_dict

__all__ = ["ConversionError", "from_torch", "to_state_dict"]
