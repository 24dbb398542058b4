"""The rules. Importing this package fills the tables."""

from minifw.io.onnx.mappings import elementwise, images, layers, movement, reductions, windows

__all__ = ["elementwise", "images", "layers", "movement", "reductions", "windows"]
