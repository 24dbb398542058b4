"""What is known of a tensor without its elements: its shape and its element type."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from minifw.refusals import require

Array: TypeAlias = Any
"""A NumPy array, a CuPy array, or the compiler's symbolic stand-in for one."""

ArrayModule: TypeAlias = Any
"""`numpy`, `cupy`, or the compiler's symbolic stand-in for them."""

Shape = tuple[int, ...]
DType = np.dtype[Any]

BOOL, INT8, UINT8, INT32, UINT32, INT64, UINT64 = map(np.dtype, ("?", "i1", "u1", "i4", "u4", "i8", "u8"))
INT16, UINT16 = map(np.dtype, ("i2", "u2"))
FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("f2", "f4", "f8"))
STRING = np.dtype(object)  # elements are bytes


class Quantization(NamedTuple):
    """The integers of an Int8 blob stand for (integer - zero_point) * scale. The scale is a float32's value."""

    scale: float
    zero_point: int

    def __str__(self) -> str:
        return f"scale {np.float32(self.scale)!s} and zero point {self.zero_point}"


@dataclass(frozen=True, slots=True)
class TensorType:
    shape: Shape
    dtype: DType
    value: tuple[Any, ...] | None = None
    """The elements, flattened, of a setting or of what leads to one."""
    quantization: Quantization | None = None
    """What makes it one of Caffe2's Int8 blobs."""

    @classmethod
    def holding(cls, array: Array, quantization: Quantization | None = None) -> Self:
        return cls(array.shape, array.dtype, tuple(array.ravel().tolist()), quantization)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def elements(self) -> tuple[Any, ...]:
        require(self.value is not None, f"{self} is too large to describe a shape")
        return self.value or ()

    def __str__(self) -> str:
        if self == OPAQUE:
            return "not a tensor"
        plain = f"{'string' if self.dtype == STRING else self.dtype} {self.shape}"
        return f"{plain} with {self.quantization}" if self.quantization else plain


OPAQUE = TensorType((), np.dtype("V0"))
"""The type of every blob that is not a tensor, such as a mutex or a plain string."""


def type_of(x: Array) -> TensorType:
    return TensorType(x.shape, x.dtype)


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on this one is done."""
    return FLOAT32 if dtype == FLOAT16 else dtype


def limits_of(dtype: DType) -> tuple[float, float]:
    """The least and the largest value of a type."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The index that applies to one axis only."""
    return (*[slice(None)] * axis, index)
