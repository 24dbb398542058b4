"""Showing a blob while a net runs."""

import itertools
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from minifw.ops.context import Context
from minifw.ops.quantized.int8.tensors import Int8Tensor
from minifw.ops.schema import Operator
from minifw.ops.shape_rules import float_type
from minifw.refusals import printable, require
from minifw.tensor_types import FLOAT32, Array, TensorType, type_of

_DEFAULT_LIMIT = 1000


def _add_line(ctx: Context, suffix: str, line: str) -> None:
    """Write to the file in the workspace's root folder that is named after the operator's input."""
    assert ctx.blobs is not None
    name = quote(ctx.definition.input[0], safe="")  # no name leads out of the folder
    with Path(ctx.blobs.root_folder, name + suffix).open("a", encoding="utf-8") as file:
        print(line, file=file)


class Print(Operator, inputs="X", opaque_inputs="X", any_device="X", effect=True):
    """Writes X's name, type and first `limit` elements to standard error, on every `every_n`-th run.

    With `to_file` it adds that line to `<name>.log` in the workspace's root folder instead.
    """

    to_file: bool = False
    limit: int = 0
    every_n: int = 1

    def check(self) -> None:
        require(self.every_n >= 1, f"every_n must be at least 1; got {self.every_n}")
        require(self.limit >= 0, f"limit must not be negative; got {self.limit}")
        self.specialise(files=self.to_file)
        self.runs = itertools.count()

    def infer(self, x: TensorType) -> list[TensorType]:
        return []

    def forward(self, ctx: Context, x: Any) -> list[Array]:
        if next(self.runs) % self.every_n == 0:
            name = self.definition.input[0]
            line = printable(f"{name}: {self._describe(x)}")
            if self.to_file:
                _add_line(ctx, ".log", line)
            else:
                print(line, file=sys.stderr)
        return []

    def _describe(self, x: Any) -> str:
        if isinstance(x, Int8Tensor):
            return f"{x.quantization}, {self._describe(x.data)}"
        if not hasattr(x, "shape"):
            return repr(x) if isinstance(x, bytes) else type(x).__name__
        shown = x.reshape(x.size)[: self.limit or _DEFAULT_LIMIT].tolist()
        elements = ", ".join(f"{item:g}" if isinstance(item, float) else repr(item) for item in shown)
        more = ", ..." if len(shown) < x.size else ""
        return f"{type_of(x)}: {elements}{more}"


class Summarize(Operator, inputs="X", outputs="Y?", effect=True):
    """The minimum, maximum, mean and sample standard deviation of X's elements.

    With `to_file` it adds them as a line to `<name>.summary` in the workspace's root folder.
    """

    to_file: bool = False

    def check(self) -> None:
        self.specialise(effect=self.to_file or not self.n_outputs, files=self.to_file)

    def infer(self, x: TensorType) -> list[TensorType]:
        require(x.size, f"X must have an element; got {x}")
        return [TensorType((4,), float_type(x))][: self.n_outputs]

    def forward(self, ctx: Context, given: Array) -> list[Array]:
        xp = ctx.xp
        if self.traits.effect:
            self.infer(type_of(given))
        x = given.reshape(given.size).astype(np.promote_types(given.dtype, FLOAT32))
        mean = x.sum(keepdims=True) / x.size
        deviation = xp.sqrt(((x - mean) * (x - mean)).sum(keepdims=True) / max(x.size - 1, 1))
        y = xp.concatenate([x.min(keepdims=True), x.max(keepdims=True), mean, deviation])
        if self.to_file:
            _add_line(ctx, ".summary", " ".join(f"{number:g}" for number in y.tolist()))
        return [y.astype(given.dtype)][: self.n_outputs]
