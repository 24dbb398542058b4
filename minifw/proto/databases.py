"""Files of keys and values: minidb, and LMDB for reading."""

import os
import struct
import threading
from collections.abc import Generator, Iterable
from typing import Literal, NamedTuple

from minifw.proto.files import FilePath, FormatError, atomic_write, is_minidb, refuse_foreign

DatabaseType = Literal["minidb", "MiniDB", "lmdb", "LMDB"]

_LENGTHS = struct.Struct("<ii")
_lmdb_in_use = threading.RLock()  # a process may have an LMDB folder open only once


class Record(NamedTuple):
    key: bytes
    value: bytes
    position: bytes
    """The `start` from which reading gives this record first."""


Records = Generator[Record, None, None]


def write_minidb(path: FilePath, records: Iterable[tuple[str, bytes]]) -> None:
    """Write keys and values, all or nothing."""
    with atomic_write(path) as file:
        for name, value in records:
            key = name.encode()
            if not key or not 0 < len(value) < 2**31:
                raise ValueError(f"a record needs a key and 1 byte to 2 GiB; got {name!r} and {len(value)} bytes")
            file.writelines([_LENGTHS.pack(len(key), len(value)), key, value])


def _read_minidb(path: FilePath, start: bytes) -> Records:
    with open(path, "rb") as file:
        size, head = os.fstat(file.fileno()).st_size, file.read(256)
        if size > 8 and not is_minidb(head):
            refuse_foreign(head, path)
            raise FormatError(f"{path} is not a minidb file")
        file.seek(int(start or 0))
        while (offset := file.tell()) < size:
            key, value = _LENGTHS.unpack(file.read(_LENGTHS.size).ljust(_LENGTHS.size, b"\1"))
            if min(key, value) <= 0:
                raise FormatError(f"{path} is damaged: the record at byte {offset} has the lengths {key} and {value}")
            if file.tell() + key + value > size:
                raise FormatError(f"{path} is truncated: it ends at byte {size}, within the record at byte {offset}")
            yield Record(file.read(key), file.read(value), b"%d" % offset)


def _read_lmdb(path: FilePath, start: bytes) -> Records:
    try:
        import lmdb
    except ModuleNotFoundError:
        raise ModuleNotFoundError("reading LMDB needs the lmdb package: pip install 'minifw[lmdb]'") from None
    try:
        with _lmdb_in_use, lmdb.open(os.fspath(path), readonly=True, lock=False) as folder, folder.begin() as reading:
            # LMDB maps the file, so touching a page past its end would kill the process.
            needed = (folder.info()["last_pgno"] + 1) * folder.stat()["psize"]
            if (size := os.path.getsize(os.path.join(path, "data.mdb"))) < needed:
                raise FormatError(f"{path} is truncated: data.mdb has {size} of its {needed} bytes")
            if (cursor := reading.cursor()).set_range(start):
                yield from (Record(bytes(key), bytes(value), bytes(key)) for key, value in cursor)
    except lmdb.Error as problem:
        raise FormatError(f"cannot read {path} as LMDB: {problem}") from None


def read_records(path: FilePath, db_type: str = "minidb", start: bytes = b"") -> Records:
    """The records in their stored order. The database is open until the generator ends or is closed."""
    if (read := {"minidb": _read_minidb, "lmdb": _read_lmdb}.get(db_type.lower())) is None:
        raise ValueError(f"db_type must be 'minidb' or 'lmdb'; got {db_type!r}")
    return read(path, start)
