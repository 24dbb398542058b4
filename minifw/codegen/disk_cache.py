"""Compiled kernels on disk. The cache only saves time: whatever is wrong with it counts as a miss."""

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

MAX_BYTES = 128 << 20


def _folder() -> Path:
    if not (cache_path := os.environ.get("MINIFW_CACHE")):
        import platformdirs  # only here, so that a checkout with a cache of its own runs without it

        cache_path = platformdirs.user_cache_dir("minifw")
    folder = Path(cache_path, "kernels")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"{folder} holds code that we would run, and others can write to it")
    return folder


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    with suppress(OSError):
        content = (_folder() / key).read_bytes()
        if content[:32] == _checksum(key, content[32:]):
            return content[32:]
    return None


@cache
def _room(folder: Path) -> list[int]:
    """Delete the oldest files beyond half the limit. Returns the bytes that may be written before the next look."""
    kept = 0
    for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime):
        if (kept := kept + entry.stat().st_size) > MAX_BYTES // 2:
            os.unlink(entry)
    return [MAX_BYTES // 2]


def write(key: str, code: bytes) -> None:
    with suppress(OSError):
        room = _room(folder := _folder())
        room[0] -= len(code)
        if room[0] < 0:
            _room.cache_clear()
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(_checksum(key, code) + code)
        os.replace(file.name, folder / key)
