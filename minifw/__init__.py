"""minifw: Caffe2's nets, operators and workspaces on a current Python."""

import importlib
from typing import Any

from minifw.aliases import MODULES, add_aliases

add_aliases({f"minifw.{name}": target for name, target in MODULES.items() if target != f"minifw.{name}"})


_NAMES = {
    "load": "minifw.io.loading",
    "from_torch": "minifw.io.pytorch.importing",
    "to_state_dict": "minifw.io.pytorch.importing",
    "InferenceSession": "minifw.io.inference_session",
    "quantize": "minifw.io.quantizing.procedure",
}
"""With the module that defines each, which is imported on first use."""


def __getattr__(name: str) -> Any:
    if name in _NAMES:
        return getattr(importlib.import_module(_NAMES[name]), name)
    if name not in MODULES:
        raise AttributeError(f"module 'minifw' has no attribute {name!r}")
    return importlib.import_module(MODULES[name])
