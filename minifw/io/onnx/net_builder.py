"""What ONNX's import rules build operators with."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minifw.io.building.fusions import fuse
from minifw.io.building.operator_builder import OperatorBuilder, Rewrite
from minifw.io.building.symbols import Symbol


class NetBuilder(OperatorBuilder):
    def __init__(self, taken: Iterable[str], rewrite: Rewrite) -> None:
        super().__init__(taken, fuse, rewrite)
        self.opset = 0
        self.output_count = 1
        """Of the node that is being converted, as is the opset."""
        self.inline: Callable[[Any, Sequence[Symbol]], list[Symbol]]
        """Converts one of that node's graphs, from a symbol for each of its inputs to one for each output."""
