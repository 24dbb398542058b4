"""Compiled kernels and plans on disk. The cache only saves time: whatever is wrong with it counts as a miss."""

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from typing import Literal

MAX_BYTES = 128 << 20
"""Of each shelf."""
Shelf = Literal["kernels", "plans"]
"""Plans are many and quickly made, so they lie apart, where they push no kernel out."""
_SUFFIX = ".minifw"  # of entries and their drafts. No other file in the folder is ever deleted


def _require_private(status: os.stat_result) -> None:
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError("others can write to code that we would run")


def _folder(shelf: Shelf) -> str:
    if not (cache_path := os.environ.get("MINIFW_CACHE")):
        import platformdirs  # only here, so that a checkout with a cache of its own runs without it

        cache_path = platformdirs.user_cache_dir("minifw")
    folder = os.path.join(cache_path, shelf)
    if not os.path.isdir(folder):
        os.makedirs(folder, 0o700, exist_ok=True)
    _require_private(os.stat(folder))
    return folder


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _open_at_once(path: str, flags: int) -> int:
    """A pipe in an entry's place would wait for a writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def read(key: str, shelf: Shelf = "kernels") -> bytes | None:
    with suppress(OSError), open(os.path.join(_folder(shelf), key + _SUFFIX), "rb", opener=_open_at_once) as file:
        _require_private(status := os.fstat(file.fileno()))
        checksum = file.read(32)
        code = file.read(min(status.st_size, MAX_BYTES // 16))
        if checksum == _checksum(key, code):
            return code
    return None


@cache
def _room(folder: str) -> list[int]:
    """Delete the oldest files beyond half the limit. Returns the bytes that may be written before the next look.

    That is an eighth of the other half, because other processes may be writing too.
    """
    files = []
    for path in (entry for entry in os.scandir(folder) if entry.name.endswith(_SUFFIX)):
        with suppress(OSError):  # another process may have just renamed or deleted it
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path.path))
    total = 0
    for _, size, name in sorted(files, reverse=True):
        total += size
        if total > MAX_BYTES // 2:
            with suppress(OSError):
                os.unlink(name)
    return [MAX_BYTES // 16]


def write(key: str, code: bytes, shelf: Shelf = "kernels") -> None:
    with suppress(OSError):
        folder = _folder(shelf)
        room = _room(folder)
        content = _checksum(key, code) + code
        room[0] -= len(content)
        if room[0] < 0:
            _room.cache_clear()
        descriptor, draft = tempfile.mkstemp(_SUFFIX, "draft-", folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
            os.replace(draft, os.path.join(folder, key + _SUFFIX))
        except BaseException:
            os.unlink(draft)
            raise
