"""Reading an LMDB folder's data file, which is a B+ tree of pages.

The `lmdb` package lets a process open a database only once, and that handle is the script's to hold. So we read the
file without it. That also makes a damaged page an error, where LMDB would crash on it.
"""

import os
import struct
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from minifw.proto.files import FilePath, FormatError


class _Format(NamedTuple):
    header: int
    """The bytes at the start of a page, which end with its kind and the bounds of its free space."""
    origin: int
    """The place in a page from which its offsets count."""
    key_alignment: int


_FORMATS = {1: _Format(16, 0, 1), 3: _Format(24, 24, 2)}
"""By the version in the file: those of LMDB 0.9 and 1.0, on a 64-bit machine."""

_MAGIC = 0xBEEFC0DE
_META = struct.Struct("<II 16x I44x 4xH34xq QQ")
_HEADER_END = struct.Struct("<HH2x")
_NODE = struct.Struct("<IHH")
_BRANCH, _LEAF = 1, 2
_OVERFLOWS, _DATABASE = 1, 2
_MAX_DEPTH = 32


class _Meta(NamedTuple):
    """What the first two pages hold. Commits write to them in turn."""

    magic: int
    version: int
    page_size: int
    flags: int
    root: int
    last_page: int
    commit: int


class _Node(NamedTuple):
    key: bytes
    size: int
    """Of a leaf's value. In a branch, this and `flags` are the number of the page below."""
    flags: int
    rest: memoryview


class _Tree:
    def __init__(self, file: BinaryIO, path: FilePath) -> None:
        self.file = file
        self.path = path
        self.size = os.fstat(file.fileno()).st_size
        for version, self.format in _FORMATS.items():
            if (first := self._meta(0))[:2] == (_MAGIC, version):
                break
        else:
            raise FormatError(f"cannot use {path} as LMDB: data.mdb is not in the format of LMDB 0.9 or 1.0")
        self.meta = max(first, self._meta(first.page_size), key=lambda meta: meta.commit)
        if self.meta.flags:
            raise FormatError(f"{path} has duplicate keys or an order of its own, which is not supported")
        self.pages_left = self.size // max(self.meta.page_size, self.format.header)

    def require_size(self, size: int) -> None:
        if size > self.size:
            raise FormatError(f"{self.path} is truncated: data.mdb has {self.size} of its {size} bytes")

    def _read(self, offset: int, count: int) -> bytes:
        self.require_size(offset + count)
        self.file.seek(offset)
        return self.file.read(count)

    def _meta(self, offset: int) -> _Meta:
        return _Meta(*_META.unpack(self._read(offset + self.format.header, _META.size)))

    def _nodes(self, page: bytes, table_end: int) -> Iterator[_Node]:
        header, origin, alignment = self.format
        for [offset] in struct.iter_unpack("<H", page[header : origin + table_end]):
            size, flags, key_size = _NODE.unpack_from(page, origin + offset)
            body = memoryview(page)[origin + offset + _NODE.size :]
            yield _Node(bytes(body[:key_size]), size, flags, body[key_size + -key_size % alignment :])

    def _value(self, node: _Node) -> bytes:
        if node.flags & _DATABASE:
            raise FormatError(f"{self.path} holds the named database {node.key!r}; only the main one can be read")
        if not node.flags & _OVERFLOWS:
            return bytes(struct.unpack_from(f"{node.size}s", node.rest)[0])
        [page] = struct.unpack_from("<Q", node.rest)
        return self._read(page * self.meta.page_size + self.format.header, node.size)

    def items(self, number: int, start: bytes, depth: int = 0) -> Iterator[tuple[bytes, bytes]]:
        """The records under a page, from the key `start` on."""
        page = self._read(number * self.meta.page_size, self.meta.page_size)
        kind, table_end = _HEADER_END.unpack_from(page, self.format.header - _HEADER_END.size)
        self.pages_left -= 1
        if not kind & (_BRANCH | _LEAF) or depth > _MAX_DEPTH or self.pages_left < 0:
            raise FormatError(f"{self.path} is damaged: page {number} does not belong in its tree")
        nodes = list(self._nodes(page, table_end))
        if kind & _LEAF:
            yield from ((node.key, self._value(node)) for node in nodes if node.key >= start)
            return
        first = bisect_right([node.key for node in nodes[1:]], start)  # a branch's first key is left out
        for node in nodes[first:]:
            yield from self.items(node.size | node.flags << 32, start, depth + 1)


def used_bytes(path: FilePath) -> int:
    """The size of the pages in use, all of which the file must have. It is 0 if there is no database yet."""
    data = Path(path, "data.mdb")
    if not data.is_file() or not data.stat().st_size:
        return 0
    with data.open("rb") as file:
        tree = _Tree(file, path)
    used = (tree.meta.last_page + 1) * tree.meta.page_size
    tree.require_size(used)
    return used


def lmdb_items(path: FilePath, start: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values of the last commit, in order, from the key `start` on."""
    if not (data := Path(path, "data.mdb")).is_file():
        raise FormatError(f"cannot use {path} as LMDB: it is not a folder with a file data.mdb")
    with data.open("rb") as file:
        tree = _Tree(file, path)
        try:
            if tree.meta.root >= 0:
                yield from tree.items(tree.meta.root, start)
        except struct.error:
            raise FormatError(f"{path} is damaged: a record does not fit in its page") from None
