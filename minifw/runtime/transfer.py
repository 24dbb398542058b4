"""From what users feed to values, and from values to what users fetch."""

from typing import Any

import numpy as np
from google.protobuf.message import Message

from minifw.backends.registry import backend_for
from minifw.backends.values import OPAQUE_FORM, Value
from minifw.ops.context import Opaque
from minifw.ops.quantized.int8.tensors import Int8Tensor, checked_quantization
from minifw.refusals import Refusal, require
from minifw.runtime.int8_values import as_content, marked
from minifw.system.devices import CPU, Device
from minifw.tensor_types import STRING

_DLPACK_ON_GPU = (2, 13)  # in device memory, and in managed memory


def _to_bytes(item: object) -> bytes:
    if not isinstance(item, str | bytes):
        raise TypeError(f"it holds a {type(item).__name__}, which is neither a number nor a string")
    return item.encode() if isinstance(item, str) else bytes(item)


def to_array(name: str, given: Any) -> np.ndarray[Any, Any]:
    """`given` as an array of numbers in this machine's byte order, or of bytes objects. It may share memory."""
    try:
        array = np.asarray(given)
        if array.dtype.kind in "OSU":
            # Through `given` again, because NumPy's own string types drop trailing zero bytes.
            items = np.asarray(given, STRING)
            return np.fromiter(map(_to_bytes, items.ravel()), STRING, items.size).reshape(items.shape)
        if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
            raise TypeError(f"its type {array.dtype} is not supported")
    except (TypeError, ValueError) as problem:
        raise TypeError(f"cannot feed blob {name!r}: {problem}") from None
    if array.dtype == np.float64 and isinstance(given, float | list | tuple) and not _holds_numpy(given):
        return array.astype(np.float32)  # Python's floats have no stated width, and nets are float32
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _holds_numpy(given: Any) -> bool:
    while isinstance(given, list | tuple) and given:
        given = given[0]
    return isinstance(given, np.ndarray | np.generic)


def _from_dlpack(name: str, given: Any) -> Any:
    """Another library's array as one of NumPy's or CuPy's, in the same memory."""
    try:
        kind, number = given.__dlpack_device__()
        home = backend_for(Device("cuda", number) if kind in _DLPACK_ON_GPU else CPU)
        if (array := home.borrow(given)).dtype.kind not in "biuf":
            raise TypeError(f"its type {array.dtype} is not supported")
    except (BufferError, RuntimeError, TypeError, ValueError) as problem:
        raise TypeError(f"cannot feed blob {name!r}: {problem}") from None
    return array


def _int8_value(name: str, given: Int8Tensor, device: Device) -> Value:
    try:
        require(hasattr(given.data, "dtype"), f"its data must be an array; got {type(given.data).__name__}")
        value = to_value(name, given.data, device)
        return marked(value, checked_quantization(value.form.type.dtype, given.scale, given.zero_point))
    except Refusal as refusal:
        raise TypeError(f"cannot feed blob {name!r}: {refusal}") from None


def to_value(name: str, given: Any, device: Device) -> Value:
    """A private copy of `given` on a device. Strings, and blobs that are not tensors, stay on the CPU."""
    if not isinstance(given, np.ndarray):
        if isinstance(given, Int8Tensor):
            return _int8_value(name, given, device)
        if isinstance(given, Message):
            given = given.SerializeToString()
        if isinstance(given, str | bytes):
            return Value(_to_bytes(given), OPAQUE_FORM)
        if isinstance(given, Opaque):
            return Value(given, OPAQUE_FORM)
        if hasattr(given, "__dlpack_device__") and not isinstance(given := _from_dlpack(name, given), np.ndarray):
            value = backend_for(device).upload(given.get() if device == CPU else given)
            backend_for(device).synchronize()  # because the caller may change the array as soon as this returns
            return value
    array = to_array(name, given)
    return backend_for(CPU if array.dtype == STRING else device).upload(array)


def to_user(value: Value, on_device: bool = False) -> Any:
    """A NumPy copy of a tensor, or `on_device` one in its device's array module. Anything else is given as it is."""
    if value.form is OPAQUE_FORM:
        return value.data
    backend = backend_for(value.form.device)
    return as_content(backend.export(value) if on_device else backend.download(value), value.form)
