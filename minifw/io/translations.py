"""The translation of an ONNX file, kept in the user's cache, so that a later process need not even import `onnx`.

An entry is found by the digest of the file. It holds the predict net, and for each weight only where its bytes are.
"""

import hashlib
import pickle
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minifw.codegen import disk_cache
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.declarations import InputShapes, declared_parameters
from minifw.proto.files import FilePath
from minifw.proto.nets import is_path
from minifw.runtime.cutting import MAX_SMALL_CONSTANT
from minifw.runtime.shared_plans import source_digest
from minifw.tensor_types import UINT8, Array, Shape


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


def _content(path: FilePath) -> Array:
    """A private copy. Mapping the file would let a later write to it change the weights, or crash the process."""
    with open(path, "rb", buffering=0) as file:
        return np.fromfile(file, UINT8)


def _digest(content: Array) -> bytes:
    return hashlib.sha256(content).digest()


def _other_files(path: FilePath, names: Iterable[str]) -> dict[str, Array]:
    """Those that ONNX would read too: ordinary files within the folder."""
    folder = Path(path).absolute().parent
    inside = [name for name in names if (folder / name).resolve().is_relative_to(folder.resolve())]
    return {name: _content(folder / name) for name in inside if (folder / name).is_file()}


def _located(net: NetDef, weights: Mapping[str, Array], contents: Sequence[Array]) -> dict[str, _Stored | Array] | None:
    """None if a weight is not there as it is in memory, as when its numbers are written one by one."""
    parameters = set(declared_parameters(net))
    files = [content.tobytes() for content in contents]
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


def _arrays(weights: Mapping[str, _Stored | Array], contents: Sequence[Array]) -> dict[str, Array]:
    return {
        name: np.ndarray(x.shape, x.dtype, contents[x.file], x.offset) if isinstance(x, _Stored) else x
        for name, x in weights.items()
    }


def translated(path: Any, input_shapes: InputShapes) -> tuple[NetDef, dict[str, Array]]:
    """The predict net for an ONNX model, and its weights. Only that of a file is kept."""
    if not is_path(path):
        from minifw.io.onnx.importing import translate

        return translate(path, input_shapes)[:2]
    content = _content(path)
    shapes = sorted((name, tuple(shape)) for name, shape in input_shapes.items())
    key = "model-" + hashlib.sha256(_digest(content) + f"{source_digest()} {shapes}".encode()).hexdigest()
    if cached := disk_cache.read(key):
        entry: _Entry = pickle.loads(cached)  # from the user's own folder, like the kernels' machine code
        others = _other_files(path, entry.digests)
        if {name: _digest(other) for name, other in others.items()} == entry.digests:
            return NetDef.FromString(entry.net), _arrays(entry.weights, [content, *others.values()])
    from minifw.io.onnx.importing import translate
    from minifw.io.onnx.reading import FileContent

    net, weights, files = translate(FileContent(path, content.data), input_shapes)
    others = _other_files(path, files)
    contents = [content, *others.values()]
    if len(others) < len(files) or (places := _located(net, weights, contents)) is None:
        return net, weights
    digests = {name: _digest(other) for name, other in others.items()}
    disk_cache.write(key, pickle.dumps(_Entry(net.SerializeToString(), places, digests)))
    return net, _arrays(places, contents)
