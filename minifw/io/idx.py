"""The IDX format, in which MNIST and its relatives come.

A file is two zero bytes, a code for the element type, the number of dimensions, each dimension as a big-endian
uint32, and the elements.
"""

import gzip
import io
import re
import struct
import zlib
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minifw.system.capacity import shortage

MAX_BYTES = 1 << 33
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def _read_up_to(file: io.BufferedIOBase, count: int) -> bytearray:
    """In pieces, so that a header cannot reserve memory that the file does not fill."""
    data = bytearray()
    while piece := file.read(min(count - len(data), 1 << 24)):
        data += piece
    return data


def _parse(file: io.BufferedIOBase) -> NDArray[Any]:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not 0 < magic[3] <= 16:
        raise ValueError(f"it is not an IDX file: it starts with {magic + file.read(28)!r}")
    if len(header := file.read(4 * magic[3])) < 4 * magic[3]:
        raise ValueError("it is truncated in its header")
    shape, dtype = struct.unpack(f">{magic[3]}I", header), np.dtype(_DTYPES[magic[2]])
    if prod(filter(None, shape)) * dtype.itemsize > MAX_BYTES:
        raise ValueError(f"its shape {shape} is past the limit of {MAX_BYTES >> 30} GiB")
    size = prod(shape) * dtype.itemsize
    if problem := shortage(size):
        raise ValueError(f"its shape {shape} takes {problem}")
    if len(data := _read_up_to(file, size + 1)) != size:
        found = f"it is truncated after {len(data)}" if len(data) < size else "it holds more"
        raise ValueError(f"its shape {shape} takes {size} bytes, but {found}")
    return np.frombuffer(data, dtype).reshape(shape)


def read_idx(path: Path) -> NDArray[Any]:
    """The array in a file, gzipped or not, whatever its name says."""
    with path.open("rb") as file:
        try:
            return _parse(gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file)
        except (EOFError, gzip.BadGzipFile, zlib.error) as problem:
            raise ValueError(f"cannot read {path}: its gzip data is truncated or damaged ({problem})") from None
        except ValueError as problem:
            raise ValueError(f"cannot read {path}: {problem}") from None


class LabelledImages(NamedTuple):
    images: NDArray[np.uint8]
    labels: NDArray[np.uint8]


def _read_bytes(folder: Path, name: str, ndim: int) -> NDArray[np.uint8]:
    # Some archivers unpack "images-idx3" as "images.idx3".
    pattern = rf"{name}.idx{ndim}-ubyte(\.gz)?"
    found = sorted(path for path in folder.glob("*") if re.fullmatch(pattern, path.name.lower()) and path.is_file())
    if not found:
        raise FileNotFoundError(f"{folder} has no file {name}-idx{ndim}-ubyte, with or without .gz")
    if (array := read_idx(found[0])).ndim != ndim or array.dtype != np.uint8:
        raise ValueError(f"{found[0]} should hold uint8 in {ndim} dimensions; it holds {array.dtype} {array.shape}")
    return array


def read_images(folder: Path, split: str) -> LabelledImages:
    """The "train" or "t10k" part of a data set that is laid out as MNIST is."""
    images, labels = _read_bytes(folder, f"{split}-images", 3), _read_bytes(folder, f"{split}-labels", 1)
    if len(images) != len(labels) or not images.size:
        raise ValueError(f"{folder} needs a label for each {split} image; it has {images.shape} and {labels.shape}")
    return LabelledImages(images, labels)
