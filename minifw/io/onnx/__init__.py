"""Models to and from ONNX. Each module of `mappings` has both directions for one family of operators."""

import importlib.util

if not importlib.util.find_spec("onnx"):
    raise ModuleNotFoundError("ONNX models need the onnx package: pip install 'minifw[onnx]'")

from minifw.io.building.tables import ConversionError
from minifw.io.onnx import mappings  # noqa: F401
from minifw.io.onnx.exporting import to_onnx
from minifw.io.onnx.importing import from_onnx
from minifw.io.onnx.reading import onnx_inputs

__all__ = ["ConversionError", "from_onnx", "onnx_inputs", "to_onnx"]
