"""Files of keys and values: minidb and LMDB."""

import os
import struct
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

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


def _write_minidb(path: FilePath, records: Iterable[tuple[str, bytes]]) -> None:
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


@contextmanager
def _open_lmdb(path: FilePath, **options: Any) -> Iterator[Any]:
    try:
        import lmdb
    except ModuleNotFoundError:
        raise ModuleNotFoundError("LMDB needs the lmdb package: pip install 'minifw[lmdb]'") from None
    try:
        with _lmdb_in_use, lmdb.open(os.fsencode(path), **options) as database:
            # LMDB maps the file, so touching a page past its end would kill the process.
            needed = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
            if (size := Path(path, "data.mdb").stat().st_size) < needed:
                raise FormatError(f"{path} is truncated: data.mdb has {size} of its {needed} bytes")
            yield database
    except lmdb.Error as problem:
        raise FormatError(f"cannot use {path} as LMDB: {problem}") from None


def _write_lmdb(path: FilePath, records: Iterable[tuple[str, bytes]]) -> None:
    pairs = [(key.encode(), value) for key, value in records]
    # The old pages stay until the transaction commits, and a value may fill only half of its pages.
    room = sum(file.stat().st_size for file in Path(path).glob("data.mdb")) + (1 << 24)
    room += sum(3 * (len(key) + len(value) + 16) for key, value in pairs)
    with _open_lmdb(path, map_size=room) as database, database.begin(write=True) as writing:
        writing.drop(database.open_db(txn=writing), delete=False)
        writing.cursor().putmulti(pairs)


def _read_lmdb(path: FilePath, start: bytes) -> Records:
    with _open_lmdb(path, readonly=True, lock=False) as database, database.begin() as reading:
        if (cursor := reading.cursor()).set_range(start):
            yield from (Record(key, value, key) for key, value in cursor)


def _is_lmdb(path: FilePath, db_type: str) -> bool:
    if "\0" in os.fspath(path):
        raise OSError(f"a path cannot hold a zero byte; got {os.fspath(path)!r}")
    if db_type not in get_args(DatabaseType):
        raise ValueError(f"db_type must be 'minidb' or 'lmdb'; got {db_type!r}")
    return db_type.lower() == "lmdb"


def write_records(path: FilePath, records: Iterable[tuple[str, bytes]], db_type: str = "minidb") -> None:
    """Replace a database by these keys and values, all or nothing."""
    (_write_lmdb if _is_lmdb(path, db_type) else _write_minidb)(path, records)


def read_records(path: FilePath, db_type: str = "minidb", start: bytes = b"") -> Records:
    """The records in their stored order. The database is open until the generator ends or is closed."""
    return (_read_lmdb if _is_lmdb(path, db_type) else _read_minidb)(path, start)
