"""Arrays to `TensorProto` messages and back, in bulk."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from minifw.proto.caffe2_pb2 import TensorProto

MAX_STORED_RANK = 64  # NumPy's own, so that whatever was fed and saved can be loaded

_STORAGE: dict[int, tuple[np.dtype[Any], str]] = {
    TensorProto.FLOAT: (np.dtype("f4"), "float_data"),
    TensorProto.DOUBLE: (np.dtype("f8"), "double_data"),
    TensorProto.FLOAT16: (np.dtype("f2"), "int32_data"),
    TensorProto.INT64: (np.dtype("i8"), "int64_data"),
    TensorProto.INT32: (np.dtype("i4"), "int32_data"),
    TensorProto.INT16: (np.dtype("i2"), "int32_data"),
    TensorProto.INT8: (np.dtype("i1"), "int32_data"),
    TensorProto.UINT16: (np.dtype("u2"), "int32_data"),
    TensorProto.BYTE: (np.dtype("u1"), "byte_data"),
    TensorProto.UINT8: (np.dtype("u1"), "int32_data"),
    TensorProto.BOOL: (np.dtype("?"), "int32_data"),
    TensorProto.STRING: (np.dtype("O"), "string_data"),
}
_DATA_TYPES = {dtype: code for code, (dtype, _) in _STORAGE.items()}


def dtype_of(data_type: int) -> np.dtype[Any]:
    """The NumPy type for a `TensorProto.DataType`."""
    if data_type not in _STORAGE:
        raise ValueError(f"data type {data_type} is not supported")
    return _STORAGE[data_type][0]


def data_type_of(dtype: np.dtype[Any]) -> Any:
    """The `TensorProto.DataType` for a NumPy type."""
    if (code := _DATA_TYPES.get(dtype.newbyteorder("="))) is None:
        raise ValueError(f"a tensor of {dtype} cannot be stored; the types are {', '.join(map(str, _DATA_TYPES))}")
    return code


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def extend_field(message: Message, name: str, elements: NDArray[Any]) -> None:
    """Append an array's elements to a repeated field."""
    field = message.DESCRIPTOR.fields_by_name[name]
    if width := {field.TYPE_FLOAT: "<f4", field.TYPE_DOUBLE: "<f8"}.get(field.type):
        # Packed floats are on the wire as they are in memory, and parsing them is 30 times faster than `extend`.
        packed = np.ascontiguousarray(elements, width).reshape(-1)
        message.MergeFromString(b"".join([_varint(field.number << 3 | 2), _varint(packed.nbytes), packed.data]))
    else:
        getattr(message, name).extend((elements.view("u1") if elements.dtype == bool else elements).ravel().tolist())


def fill_tensor(tensor: TensorProto, shape: Sequence[int], elements: NDArray[Any]) -> None:
    """Store a shape, and all of its elements or one chunk of them."""
    tensor.dims[:] = shape
    tensor.data_type = data_type_of(elements.dtype)
    if tensor.data_type == TensorProto.FLOAT16:
        elements = np.asarray(elements, "f2").view("u2")
    extend_field(tensor, _STORAGE[tensor.data_type][1], elements)


def to_tensor(array: NDArray[Any], name: str | None = None) -> TensorProto:
    """The message for an array of numbers, or of `bytes` objects."""
    tensor = TensorProto(name=name)
    fill_tensor(tensor, array.shape, array)
    return tensor


def tensor_elements(tensor: TensorProto) -> NDArray[Any]:
    """The elements that a message holds, flat."""
    dtype, field = dtype_of(tensor.data_type), _STORAGE[tensor.data_type][1]
    if tensor.data_format == TensorProto.FMT_BFLOAT16 and dtype == "f4":
        return np.asarray(np.frombuffer(tensor.raw_data, "<u2").astype("u4") << 16).view("f4")
    if tensor.data_format != TensorProto.FMT_PROTOBUF:
        raise ValueError(f"data format {tensor.data_format} is not supported for {dtype}")
    if field == "string_data":
        return np.fromiter(tensor.string_data, dtype)
    if tensor.byte_data and dtype.kind != "f":
        return np.frombuffer(tensor.byte_data, dtype.newbyteorder("<")).astype(dtype)
    stored = np.asarray(getattr(tensor, field) or ())
    return stored.astype("u2").view(dtype) if dtype == "f2" else stored.astype(dtype, copy=False)


def shaped(elements: NDArray[Any], dims: Sequence[int]) -> NDArray[Any]:
    """`elements` in the shape that their message claims."""
    if len(dims) > MAX_STORED_RANK:
        raise ValueError(f"it has {len(dims)} dimensions; the limit is {MAX_STORED_RANK}")
    if min(dims, default=0) < 0 or prod(dims) != elements.size or prod(filter(None, dims)) >= 1 << 60:
        raise ValueError(f"the shape is {tuple(dims)!r:.80}, but there are {elements.size} elements")
    return elements.reshape(tuple(dims))


def to_array(tensor: TensorProto) -> NDArray[Any]:
    """The array in a message that holds all of it."""
    return shaped(tensor_elements(tensor), tensor.dims)
