"""Arguments that name an element type, and the values that a type has."""

import numpy as np

from minifw.proto.caffe2_pb2 import TensorProto
from minifw.proto.tensors import dtype_of
from minifw.refusals import Refusal
from minifw.tensor_types import BOOL, DType


def named_type(argument: str, value: int | str) -> DType:
    """The type with a `DataType` code, such as 2, or its name, such as "int32"."""
    try:
        return dtype_of(TensorProto.DataType.Value(value.upper()) if isinstance(value, str) else value)
    except ValueError:
        raise Refusal(f"{argument}={value!r} is not a supported DataType, such as FLOAT (1) or INT32 (2)") from None


def limits_of(dtype: DType) -> tuple[float, float]:
    """The least and the largest value of a type."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)
