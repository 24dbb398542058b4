"""Int8 blobs as users and files see them."""

from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from minifw.refusals import require
from minifw.tensor_types import FLOAT32, INT32, INT64, UINT8, Array, DType, Quantization, limits_of

_LEAST_SCALE = float(np.finfo(FLOAT32).tiny)
_LARGEST_SCALE = float(np.finfo(FLOAT32).max)


class Int8Tensor(NamedTuple):
    """`data` stands for (data - zero_point) * scale. It is uint8, or for a bias int32."""

    data: Array
    scale: float
    zero_point: int

    @property
    def quantization(self) -> Quantization:
        return Quantization(self.scale, self.zero_point)

    def real_values(self) -> Array:
        return (self.data.astype(INT64) - self.zero_point).astype(FLOAT32) * np.float32(self.scale)


def checked_quantization(dtype: DType, scale: Any, zero_point: Any) -> Quantization:
    """For integers of that type. The scale is rounded to float32."""
    require(dtype in (UINT8, INT32), f"an Int8 blob holds uint8 or int32; got {dtype}")
    is_scale = isinstance(scale, Real) and _LEAST_SCALE <= float(scale) <= _LARGEST_SCALE
    require(is_scale, f"the scale must be a normal float32 above 0; got {scale!r:.80}")
    low, high = limits_of(dtype)
    is_zero_point = isinstance(zero_point, Integral) and low <= int(zero_point) <= high
    require(is_zero_point, f"the zero point must be an integer from {low} to {high}; got {zero_point!r:.80}")
    return Quantization(float(np.float32(scale)), int(zero_point))
