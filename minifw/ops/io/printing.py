"""Showing a blob while a net runs."""

import itertools
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

from minifw.ops.context import Context
from minifw.ops.schema import Operator
from minifw.refusals import printable, require
from minifw.tensor_types import Array, TensorType, type_of

_DEFAULT_LIMIT = 1000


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
                assert ctx.blobs is not None
                path = Path(ctx.blobs.root_folder, f"{quote(name, safe='')}.log")  # no name leads out of the folder
                with path.open("a", encoding="utf-8") as log:
                    print(line, file=log)
            else:
                print(line, file=sys.stderr)
        return []

    def _describe(self, x: Any) -> str:
        if not hasattr(x, "shape"):
            return repr(x) if isinstance(x, bytes) else type(x).__name__
        shown = x.reshape(x.size)[: self.limit or _DEFAULT_LIMIT].tolist()
        elements = ", ".join(f"{item:g}" if isinstance(item, float) else repr(item) for item in shown)
        more = ", ..." if len(shown) < x.size else ""
        return f"{type_of(x)}: {elements}{more}"
