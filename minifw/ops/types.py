"""What a shape rule knows about a blob."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from minifw.ops.errors import require

Shape = tuple[int, ...]
DType = np.dtype[Any]

BOOL, INT8, UINT8, INT32, UINT32, INT64 = map(np.dtype, ("?", "i1", "u1", "i4", "u4", "i8"))
FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("f2", "f4", "f8"))
STRING = np.dtype(object)  # elements are bytes


@dataclass(frozen=True, slots=True)
class TensorType:
    shape: Shape
    dtype: DType
    value: tuple[Any, ...] | None = None
    """The elements, flattened, of a schema's `shape_inputs` and `constant_outputs`."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def elements(self) -> tuple[Any, ...]:
        require(self.value is not None, f"{self} is too large to describe a shape")
        return self.value or ()

    def __str__(self) -> str:
        if self == OPAQUE:
            return "not a tensor"
        return f"{'string' if self.dtype == STRING else self.dtype} {self.shape}"


OPAQUE = TensorType((), np.dtype("V0"))
"""The type of every blob that is not a tensor, such as a mutex or a plain string."""


def float_type(*inputs: TensorType | None) -> DType:
    """The one floating-point type that the given inputs share."""
    dtypes = [x.dtype for x in inputs if x is not None]
    if dtypes[0].kind != "f" or len(set(dtypes)) > 1:
        require(False, f"needs inputs of one floating-point type; got {', '.join(map(str, dtypes))}")
    return dtypes[0]


def resolve_axis(axis: int, ndim: int, name: str = "axis") -> int:
    """`axis` counted from the front."""
    require(-ndim <= axis < ndim, f"{name}={axis} is out of range for {ndim} dimensions")
    return axis % ndim
