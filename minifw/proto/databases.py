"""Files of keys and values: minidb and LMDB."""

import os
import struct
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Literal, NamedTuple, get_args

from minifw.proto.files import FilePath, FormatError, atomic_write, is_minidb, refuse_foreign
from minifw.proto.lmdb_reading import lmdb_items, used_bytes

DatabaseType = Literal["minidb", "MiniDB", "lmdb", "LMDB"]

_LENGTHS = struct.Struct("<ii")
_LMDB_SPARE_BYTES = 1 << 24
_lmdb_in_use = threading.RLock()  # a process may have an LMDB folder open only once


class Record(NamedTuple):
    key: bytes
    value: bytes
    position: bytes
    """The `start` from which reading gives this record first."""


Records = Generator[Record, None, None]
Pairs = Iterable[tuple[bytes, bytes]]


def check_record(key: bytes, value: bytes) -> None:
    if not key or not 0 < len(value) < 2**31:
        name = key.decode(errors="replace")
        raise ValueError(f"a record needs a key and 1 byte to 2 GiB; got {name!r} and {len(value)} bytes")


def _minidb_bytes(pairs: Pairs) -> Iterator[bytes]:
    for key, value in pairs:
        check_record(key, value)
        yield from (_LENGTHS.pack(len(key), len(value)), key, value)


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


def _put_lmdb(path: FilePath, records: Pairs, replace: bool) -> None:
    try:
        import lmdb
    except ModuleNotFoundError:
        raise ModuleNotFoundError("writing LMDB needs the lmdb package: pip install 'minifw[lmdb]'") from None
    pairs = list(records)
    added = sum(3 * (len(key) + len(value) + 16) for key, value in pairs)  # a value may fill only half a page
    with _lmdb_in_use:
        # The old pages stay until the transaction commits, which may copy them all. The file's size does not tell how
        # many there are, because on Windows it is the last map's. LMDB would crash on a page that the file lacks.
        room = 2 * used_bytes(path) + added + _LMDB_SPARE_BYTES
        try:
            with lmdb.open(os.fsencode(path), map_size=room) as database, database.begin(write=True) as writing:
                if replace:
                    writing.drop(database.open_db(txn=writing), delete=False)
                writing.cursor().putmulti(pairs)
        except lmdb.Error as problem:
            raise FormatError(f"cannot use {path} as LMDB: {problem}") from None


def _read_lmdb(path: FilePath, start: bytes) -> Records:
    yield from (Record(key, value, key) for key, value in lmdb_items(path, start))


def _is_lmdb(path: FilePath, db_type: str) -> bool:
    if "\0" in os.fspath(path):
        raise OSError(f"a path cannot hold a zero byte; got {os.fspath(path)!r}")
    if db_type not in get_args(DatabaseType):
        raise ValueError(f"db_type must be 'minidb' or 'lmdb'; got {db_type!r}")
    return db_type.lower() == "lmdb"


def write_records(path: FilePath, records: Iterable[tuple[str, bytes]], db_type: str = "minidb") -> None:
    """Replace a database by these keys and values, all or nothing."""
    pairs = ((key.encode(), value) for key, value in records)
    if _is_lmdb(path, db_type):
        _put_lmdb(path, pairs, replace=True)
    else:
        with atomic_write(path) as file:
            file.writelines(_minidb_bytes(pairs))


def add_records(path: FilePath, pairs: Pairs, db_type: str = "minidb") -> None:
    """Add keys and values to a database, which is created if need be. Only minidb keeps an old record of such a key."""
    if _is_lmdb(path, db_type):
        _put_lmdb(path, pairs, replace=False)
    else:
        parts = list(_minidb_bytes(pairs))
        with open(path, "ab") as file:
            file.writelines(parts)


def read_records(path: FilePath, db_type: str = "minidb", start: bytes = b"") -> Records:
    """The records in their stored order. The database is open until the generator ends or is closed."""
    return (_read_lmdb if _is_lmdb(path, db_type) else _read_minidb)(path, start)
