"""What `Explain` says of one stage."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the kernel language is loaded only by programs that compile
    from minifw.codegen.kernel import Function

DEFINITION = "NUMPY"
"""The engine that forces an operator's definition, and the algorithm that such a stage reports."""


@dataclass(frozen=True)
class StageInfo:
    operators: tuple[str, ...]
    """The types of the operators whose work it does, in whole or in part."""
    outputs: tuple[str, ...]
    """The first output of each of those operators."""
    algorithm: str
    detail: str = ""
    layout: str = ""
    memory: int = 0
    """Bytes written."""
    work: int = 0
    """Arithmetic operations by the definition, with a multiply-add as two."""
    arithmetic: int = 0
    """Those that are left in its algorithm's products, which for Winograd's are fewer. A lane of terms is one."""
    traffic: int = 0
    """Bytes that it must read and write."""
    seconds: float | None = None
    """Filled in by profiling."""
    expressions: str = field(default="", repr=False, compare=False)
    """What it computes, a line for each expression."""
    functions: tuple["Function", ...] = field(default=(), repr=False, compare=False)
    """The kernel function of each of its launches."""

    def as_dict(self) -> dict[str, Any]:
        """For JSON, without the expressions and the code."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
