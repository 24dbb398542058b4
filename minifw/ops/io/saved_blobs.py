"""Blobs as `BlobProto` messages, and databases of those."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minifw.ops.context import Opaque
from minifw.ops.io.db_input import DBReader
from minifw.ops.quantized.int8.tensors import Int8Tensor, checked_quantization
from minifw.ops.train.counters import Mutex
from minifw.proto.caffe2_pb2 import CUDA, BlobProto, DBReaderProto, DeviceOption, QTensorProto, TensorProto
from minifw.proto.databases import read_records, write_records
from minifw.proto.files import FilePath, FormatError, parse_message
from minifw.proto.tensors import data_type_of, dtype_of, extend_field, fill_tensor, shaped, tensor_elements
from minifw.refusals import Refusal
from minifw.tensor_types import INT32, UINT8, Array

CHUNK_ELEMENTS = 1 << 20

_TENSOR = "Tensor"
_INT8_TENSOR = "Int8TensorCPU"
_STRING = "std::string"
_READER = "DBReader"
_MUTEX = "std::unique_ptr<std::mutex>"
_CHUNK_MARK = "#%"


class Saved(NamedTuple):
    content: Any
    """A NumPy array, bytes, an `Int8Tensor` or an `Opaque`."""
    device: DeviceOption | None = None


def device_holding(x: Array) -> DeviceOption:
    """Where a NumPy or CuPy array is."""
    return DeviceOption() if isinstance(x, np.ndarray) else DeviceOption(device_type=CUDA, device_id=x.device.id)


def _to_qtensor(name: str, x: Int8Tensor) -> QTensorProto:
    """Caffe2 states 8 unsigned bits even for int32, and reads only `data_type`."""
    message = QTensorProto(name=name, dims=x.data.shape, precision=8, is_signed=False, scale=x.scale, bias=x.zero_point)
    message.data_type = TensorProto.UINT8 if x.data.dtype == UINT8 else TensorProto.INT32
    extend_field(message, "data", x.data)
    return message


def _from_qtensor(message: QTensorProto) -> Int8Tensor:
    dtype = dtype_of(message.data_type)
    zero_point = int(message.bias) if message.bias.is_integer() else message.bias
    try:
        quantization = checked_quantization(dtype, message.scale, zero_point)
    except Refusal as refusal:
        raise ValueError(refusal) from None
    stored = np.asarray(message.data, INT32)
    elements = stored.astype(dtype)
    if (changed := stored[elements != stored]).size:
        raise ValueError(f"it holds {changed[0]}, which does not fit {dtype}")
    return Int8Tensor(shaped(elements, message.dims), *quantization)


def encode_blob(name: str, x: Any, chunk: int = CHUNK_ELEMENTS) -> Iterator[BlobProto]:
    """A blob's content as messages of at most `chunk` elements, or as one message if `chunk` is negative."""
    if isinstance(x, bytes):
        yield BlobProto(name=name, type=_STRING, content=x)
    elif isinstance(x, Int8Tensor):
        yield BlobProto(name=name, type=_INT8_TENSOR, qtensor=_to_qtensor(name, x))
    elif isinstance(x, DBReader):
        yield BlobProto(name=name, type=_READER, content=x.state.SerializeToString())
    elif isinstance(x, Mutex):
        yield BlobProto(name=name, type=_MUTEX, content=b"")
    elif isinstance(x, Opaque):
        raise Refusal(f"blob {name!r} holds a {type(x).__name__}, which cannot be saved")
    else:
        try:
            data_type_of(x.dtype)
        except ValueError as problem:
            raise Refusal(f"blob {name!r} cannot be saved: {problem}") from None
        flat = (x if isinstance(x, np.ndarray) else x.get()).reshape(-1)
        end = flat.size or 1  # an empty tensor still takes one message
        step = chunk if chunk > 0 else end
        for begin in range(0, end, step):
            part = flat[begin : begin + step]
            message = BlobProto(name=name, type=_TENSOR)
            fill_tensor(message.tensor, x.shape, part)
            message.tensor.segment.begin = begin
            message.tensor.segment.end = begin + part.size
            message.tensor.device_detail.CopyFrom(device_holding(x))
            yield message


def _join(chunks: Sequence[BlobProto]) -> Array:
    """The tensor in the chunks. Memory is taken only for elements that are there, whatever shape the messages claim."""
    tensors = sorted((chunk.tensor for chunk in chunks), key=lambda tensor: tensor.segment.begin)
    parts = []
    filled = 0
    for tensor in tensors:
        if (tensor.dims, tensor.data_type) != (tensors[0].dims, tensors[0].data_type):
            raise ValueError("its chunks differ in shape or type")
        part = tensor_elements(tensor)
        parts.append(part)
        span = (tensor.segment.begin, tensor.segment.end) if tensor.HasField("segment") else (0, part.size)
        if span != (filled, filled + part.size):
            raise ValueError(f"after {filled} elements comes a chunk of {part.size} that claims the range {span}")
        filled += part.size
    return shaped(np.concatenate(parts) if len(parts) > 1 else parts[0], tensors[0].dims)


def decode_blob(chunks: Sequence[BlobProto], label: str) -> Saved:
    """The inverse of `encode_blob`. The chunks may come in any order."""
    first = chunks[0]
    try:
        if first.HasField("tensor"):  # old files call the type TensorCPU, or leave it out
            return Saved(_join(chunks), first.tensor.device_detail)
        if len(chunks) > 1:
            raise ValueError(f"it is stored {len(chunks)} times")
        if first.type == _INT8_TENSOR:
            return Saved(_from_qtensor(first.qtensor))
        if first.type == _READER:
            return Saved(DBReader(parse_message(DBReaderProto, first.content, label)))
        if first.type not in (_STRING, _MUTEX):
            raise ValueError(f"its type {first.type!r:.80} is not supported")
        return Saved(first.content if first.type == _STRING else Mutex())
    except ValueError as problem:
        raise FormatError(f"{label} cannot be read: {problem}") from None


def save_blobs(path: FilePath, db_type: str, blobs: Iterable[tuple[str, Any]], chunk: int = CHUNK_ELEMENTS) -> None:
    """Write named contents, all or nothing."""
    records = (
        (f"{name}{_CHUNK_MARK}{i}" if message.type == _TENSOR else name, message.SerializeToString())
        for name, x in blobs
        for i, message in enumerate(encode_blob(name, x, chunk))
    )
    write_records(path, records, db_type)


def load_blobs(path: FilePath, db_type: str, wanted: Callable[[str], bool] = lambda name: True) -> dict[str, Saved]:
    """The blobs of a database, by their stored names."""
    chunks: dict[str, list[BlobProto]] = {}
    for key, value, _ in read_records(path, db_type):
        text = key.decode(errors="replace")
        stem, mark, number = text.rpartition(_CHUNK_MARK)
        name = stem if mark and number.isdigit() else text
        if wanted(name):
            chunks.setdefault(name, []).append(parse_message(BlobProto, value, f"blob {name!r} of {path}"))
    return {name: decode_blob(chunks.pop(name), f"blob {name!r} of {path}") for name in list(chunks)}
