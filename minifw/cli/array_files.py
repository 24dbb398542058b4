"""The files from which `minifw run` takes inputs, and to which it writes outputs."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minifw.cli.inputs import by_input
from minifw.proto.files import FormatError, atomic_write
from minifw.refusals import listed

_SIGNATURES = {"array": (np.lib.format.MAGIC_PREFIX,), "archive": (b"PK",), "image": (b"\x89PNG", b"\xff\xd8\xff")}
_OTHER_IMAGES = {b"ftyphei": "HEIC", b"ftypmif1": "HEIF", b"ftypavif": "AVIF", b"WEBP": "WebP"}
"""What phones and browsers save, at times under a JPEG's name, by a mark in the first bytes."""
_HEAD_BYTES = 12
_SUFFIXES = (".npy", ".npz", ".png", ".jpg", ".jpeg")
"""Of the files that are taken from a folder."""
_UNNAMED = "arr_0"
"""What `np.savez` calls the first array that is given without a name."""


def _split(option: str) -> tuple[str, str]:
    """The name, which may be empty, and the path of `[NAME=]FILE`. Both may hold "=", so the file system decides."""
    readings = [("", option), *((option[:i], option[i + 1 :]) for i, letter in enumerate(option) if letter == "=")]
    for name, path in readings:
        if os.path.exists(expanded := os.path.expanduser(path)):  # not every shell expands "~" after "="
            return name, expanded
    raise FileNotFoundError(f"there is no file {' or '.join(repr(path) for _, path in readings)}")


@contextmanager
def _reading(label: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as problem:
        raise FormatError(f"cannot read {label}: {problem}") from None


def _kind(path: str) -> str:
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    for kind, signatures in _SIGNATURES.items():
        if head.startswith(signatures):
            return kind
    for mark, kind in _OTHER_IMAGES.items():
        if mark in head:
            raise FormatError(f"{path} is an image in the format {kind}; convert it to PNG or JPEG")
    raise FormatError(f"{path} is not an .npy, .npz, PNG or JPEG file")


def _keys(path: str) -> list[str]:
    """The names of an archive's arrays. Nothing in it is read."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        keys = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
    if not keys:
        raise FormatError(f"{path} is a zip archive of other things than arrays")
    return keys


class Place(NamedTuple):
    path: str
    key: str | None = None
    """Within an archive."""

    @property
    def is_image(self) -> bool:
        return _kind(self.path) == "image"

    def read_array(self) -> Any:
        with _reading(self.path if self.key is None else f"{self.key!r} in {self.path}"):
            if self.key is None:
                return np.load(self.path, allow_pickle=False)
            with zipfile.ZipFile(self.path) as archive, archive.open(f"{self.key}.npy") as member:
                return np.lib.format.read_array(member, allow_pickle=False)


def _places(option: str, inputs: Sequence[str]) -> dict[str, Place]:
    """Where one `--input` has its inputs. The empty name stands for the model's only input."""
    name, path = _split(option)
    if _kind(path) != "archive":
        return {name: Place(path)}
    keys = _keys(path)
    if named := [key for key in keys if key in ([name] if name else inputs)]:
        return {key: Place(path, key) for key in named}
    if name and len(keys) == 1:
        return {name: Place(path, keys[0])}
    if _UNNAMED in keys and "arr_1" not in keys:
        return {name: Place(path, _UNNAMED)}
    if name:
        raise ValueError(f"{path} holds {listed(keys)}, so it cannot be the one input {name!r}")
    return {}


def find_inputs(options: Sequence[str], inputs: Sequence[str]) -> dict[str, Place]:
    """Where each of a model's inputs is. Whatever else the files hold is never read."""
    places: dict[str, Place] = {}
    for option in options:
        found = by_input(_places(option, inputs), inputs)
        if twice := places.keys() & found.keys():
            raise ValueError(f"two files give {listed(sorted(twice))}")
        places |= found
    if lacking := [name for name in inputs if name not in places]:
        paths = [path for _, path in map(_split, options)]
        held = "".join(f" ({path} holds {listed(_keys(path))})" for path in paths if _kind(path) == "archive")
        raise ValueError(f"input {lacking[0]!r} is not given{held}; add --input {lacking[0]}=FILE")
    return {name: places[name] for name in inputs}


def _with_folders_opened(options: Sequence[str]) -> Iterator[str]:
    for option in options:
        name, path = _split(option)
        if not os.path.isdir(path):
            yield option
            continue
        files = sorted(x for x in Path(path).rglob("*") if x.suffix.lower() in _SUFFIXES and not x.name.startswith("."))
        if not files:
            raise ValueError(f"{path} holds no .npy, .npz, PNG or JPEG file")
        yield from (f"{name}={file}" if name else str(file) for file in files)


def find_batches(options: Sequence[str], inputs: Sequence[str]) -> list[dict[str, Place]]:
    """Many sets of a model's inputs. The first file for each input makes the first, and so on."""
    places: dict[str, list[Place]] = {name: [] for name in inputs}
    for option in _with_folders_opened(options):
        found = by_input(_places(option, inputs), inputs)
        if not found:
            _, path = _split(option)
            raise ValueError(f"{path} holds {listed(_keys(path))}, but the model's inputs are {listed(inputs)}")
        for name, place in found.items():
            places[name].append(place)
    if len({*map(len, places.values())}) > 1:
        counts = ", ".join(f"{len(files)} for {name!r}" for name, files in places.items())
        raise ValueError(f"each input needs as many files as the others; got {counts}")
    return [dict(zip(inputs, batch, strict=True)) for batch in zip(*places.values(), strict=True)]


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        if path.suffix.lower() == ".npy":
            return np.save(file, *arrays.values())
        with zipfile.ZipFile(file, "w") as archive:  # as np.savez does, which cannot take every name
            for name, y in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, y)
