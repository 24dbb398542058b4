"""Writing a file all at once, and saying what is wrong with one that cannot be read."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from google.protobuf.message import DecodeError, Message

FilePath = str | os.PathLike[str]
M = TypeVar("M", bound=Message)

_SIGNATURES: dict[tuple[bytes, ...], str] = {
    (b"version https://git-lfs",): "a Git LFS pointer; fetch the real file with `git lfs pull`",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "a web page; download the raw file instead",
    (b"PK\x03\x04",): "a zip archive, such as a PyTorch checkpoint or an .npz file",
    (b"\x1f\x8b\x08",): "compressed with gzip; unpack it first",
    (b"\xff\xfe", b"\xfe\xff"): "UTF-16 text; save it as UTF-8",
    (b"\x93NUMPY",): "a NumPy array",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a Python pickle, which is never loaded",
}


class FormatError(RuntimeError):
    """A file, or bytes, that do not hold what they should. The message names the file and the cause."""


def _is_safetensors(head: bytes) -> bool:
    """Whether a file starts with a length in 8 bytes and then JSON. That length can look like ONNX's or a minidb's."""
    return head[4:9] == b"\0\0\0\0{"


def is_onnx(head: bytes) -> bool:
    """Whether a file starts with ONNX's version number and then another field, as no net or minidb does."""
    return head[:1] == b"\x08" and head[2:3] not in (b"", b"\0") and not _is_safetensors(head)


def is_minidb(head: bytes) -> bool:
    """Whether a file starts with the length of a key."""
    return len(head) > 8 and head[2:4] == b"\0\0" and head[:2] != b"\0\0" and not _is_safetensors(head)


def refuse_foreign(head: bytes, label: object) -> None:
    """Refuse a file whose first bytes show it to be of a kind that is often mistaken for a model."""
    if is_onnx(head):
        raise FormatError(f"{label} is an ONNX model; read it with minifw.load or minifw.io.onnx.from_onnx")
    if _is_safetensors(head):
        raise FormatError(f"{label} is a safetensors file, which holds weights but no net; export the model to ONNX")
    for starts, kind in _SIGNATURES.items():
        if head.lstrip().startswith(starts):
            raise FormatError(f"{label} is {kind}")


def parse_message(kind: type[M], data: bytes, label: object) -> M:
    """The message that `data` encodes."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise FormatError(f"{label} is truncated or damaged, or is not a {kind.__name__} ({len(data)} bytes)") from None
    except UnicodeDecodeError:  # from protobuf in pure Python
        raise FormatError(f"{label} is damaged: it has names that are not UTF-8") from None


@contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """A file that replaces `path` once it is whole and on the disk. Until then the old one stays as it was."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"cannot write {path}: it exists, and is not an ordinary file")
    draft = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.part")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
