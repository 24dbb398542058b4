"""Arguments that name an element type."""

from minifw.proto.caffe2_pb2 import TensorProto
from minifw.proto.tensors import dtype_of
from minifw.refusals import Refusal
from minifw.tensor_types import DType


def named_type(argument: str, value: int | str) -> DType:
    """The type with a `DataType` code, such as 2, or its name, such as "int32"."""
    try:
        return dtype_of(TensorProto.DataType.Value(value.upper()) if isinstance(value, str) else value)
    except ValueError:
        raise Refusal(f"{argument}={value!r} is not a supported DataType, such as FLOAT (1) or INT32 (2)") from None
