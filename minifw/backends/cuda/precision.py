"""How exactly a library must form a product."""

from typing import NamedTuple, Self

from minifw.compiler.trace.hints import Hints
from minifw.tensor_types import FLOAT16, FLOAT32, INT8, INT32, DType


class Precision(NamedTuple):
    operands: DType
    sums: DType
    tf32: bool = False
    """float32 operands may be rounded to 10 bits, for the tensor cores."""

    @classmethod
    def of(cls, dtype: DType, hints: Hints) -> Self:
        """For traced operands of `dtype`. Those that were widened from float16 are read as they were stored."""
        if dtype == INT8:
            return cls(INT8, INT32)
        if hints.from_halves:
            return cls(FLOAT16, FLOAT16 if hints.sums_in_halves else dtype)
        return cls(dtype, dtype, dtype == FLOAT32 and hints.allows_tf32)

    @property
    def tolerance(self) -> float:
        """The relative error beyond which a result is wrong, and not just rounded."""
        return 1e-2 if self.tf32 or FLOAT16 in (self.operands, self.sums) else 1e-4
