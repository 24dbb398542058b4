"""The translation of an ONNX file, kept in the user's cache, so that a later process need not even import `onnx`.

An entry is found by the digest of the file. It holds the predict net, and for each weight only where its bytes are.
"""

import hashlib
import pickle
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, cast

import numpy as np

from minifw.codegen import disk_cache
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.declarations import InputShapes, declared_parameters
from minifw.proto.files import FilePath
from minifw.proto.nets import is_path
from minifw.runtime.cutting import MAX_SMALL_CONSTANT
from minifw.runtime.shared_plans import SOURCE_DIGEST
from minifw.tensor_types import Array, Shape

if TYPE_CHECKING:
    from minifw.io.onnx.importing import Translation


class _Stored(NamedTuple):
    """An array that lies in one of the model's files, of which the first is the ONNX file."""

    file: int
    offset: int
    shape: Shape
    dtype: str


class _Entry(NamedTuple):
    net: bytes
    weights: dict[str, _Stored | Array]
    """The arrays are shapes, axes and single numbers."""
    digests: dict[str, bytes]
    """Of the other files, by their paths within the model's folder."""


def _other_paths(path: FilePath, names: Iterable[str]) -> dict[str, Path]:
    """Those that ONNX would read too: ordinary files within the folder."""
    folder = Path(path).absolute().parent
    inside = [name for name in names if (folder / name).resolve().is_relative_to(folder.resolve())]
    return {name: folder / name for name in inside if (folder / name).is_file()}


def _digest(file: BinaryIO) -> bytes:
    return hashlib.file_digest(cast(Any, file), "sha256").digest()


def _located(net: NetDef, weights: Mapping[str, Array], files: Sequence[bytes]) -> dict[str, _Stored | Array] | None:
    """None if a weight is not there as it is in memory, as when its numbers are written one by one."""
    parameters = set(declared_parameters(net))
    ends = [0] * len(files)  # of the last match in each, since the next is likely to follow it
    found: dict[str, _Stored | Array] = {}
    for name, array in weights.items():
        if name not in parameters and array.size <= (1 if array.dtype.kind == "f" else MAX_SMALL_CONSTANT):
            found[name] = array
            continue
        wanted = array.tobytes()
        searches = [*enumerate(ends)][::-1] + [(file, 0) for file in range(len(files))]
        matches = ((file, offset) for file, start in searches if (offset := files[file].find(wanted, start)) >= 0)
        if array.dtype.hasobject or (match := next(matches, None)) is None:
            return None
        file, offset = match
        ends[file] = offset + len(wanted)
        found[name] = _Stored(file, offset, array.shape, array.dtype.str)
    return found


def _read(x: _Stored, files: Sequence[BinaryIO]) -> Array:
    """A private copy. Mapping the file would let a later write to it change the weights, or crash the process."""
    files[x.file].seek(x.offset)
    return np.fromfile(files[x.file], x.dtype, prod(x.shape)).reshape(x.shape)


def _restored(entry: _Entry, path: FilePath, main: BinaryIO) -> tuple[NetDef, dict[str, Array]] | None:
    """None if one of the other files has changed."""
    with ExitStack() as stack:
        paths = _other_paths(path, entry.digests)
        others = {name: stack.enter_context(other.open("rb", buffering=0)) for name, other in paths.items()}
        if {name: _digest(file) for name, file in others.items()} != entry.digests:
            return None
        files = [main, *others.values()]
        weights = {name: _read(x, files) if isinstance(x, _Stored) else x for name, x in entry.weights.items()}
    return NetDef.FromString(entry.net), weights


def _entry(path: FilePath, digest: bytes, net: NetDef, weights: Mapping[str, Array], names: list[str]) -> _Entry | None:
    """None if the file no longer has the digest, and so may not be what was translated."""
    others = {name: other.read_bytes() for name, other in _other_paths(path, names).items()}
    content = Path(path).read_bytes()
    if len(others) < len(names) or hashlib.sha256(content).digest() != digest:
        return None
    if (places := _located(net, weights, [content, *others.values()])) is None:
        return None
    return _Entry(net.SerializeToString(), places, {name: hashlib.sha256(x).digest() for name, x in others.items()})


def _translate(model: Any, input_shapes: InputShapes) -> "Translation":
    from minifw.io.onnx.importing import translate

    return translate(model, input_shapes)


def translated(model: Any, input_shapes: InputShapes) -> tuple[NetDef, dict[str, Array]]:
    """The predict net for an ONNX model, and its weights. Only that of a file is kept."""
    if not is_path(model):
        return _translate(model, input_shapes)[:2]
    shapes = sorted((name, tuple(shape)) for name, shape in input_shapes.items())
    with open(model, "rb", buffering=0) as file:
        digest = _digest(file)
        key = "model-" + hashlib.sha256(digest + f"{SOURCE_DIGEST} {shapes}".encode()).hexdigest()
        # The entry is from the user's own folder, like the kernels' machine code.
        if (cached := disk_cache.read(key, "plans")) and (found := _restored(pickle.loads(cached), model, file)):
            return found
    net, weights, others = _translate(model, input_shapes)
    if entry := _entry(model, digest, net, weights, others):
        disk_cache.write(key, pickle.dumps(entry), "plans")
    return net, weights
