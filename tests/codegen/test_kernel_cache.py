import errno
import os

import pytest
from helpers.workloads import output_of, python

from minifw.codegen import disk_cache, target

CODE = bytes(range(256)) * 4
CHECK = "Perceptron((16, 8)).check()"

pytestmark = pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX permissions")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIFW_CACHE", str(tmp_path))
    return tmp_path / "kernels"


def test_any_damage_is_a_miss(folder):
    disk_cache.write("other", CODE[::-1])
    other = next(folder.iterdir())
    disk_cache.write("key", CODE)
    [path] = set(folder.iterdir()) - {other}
    whole = path.read_bytes()
    assert disk_cache.read("key") == CODE
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(0, len(whole), 31)]
    for damaged in [*flipped, *(whole[:size] for size in (0, 5, 32, 500)), whole + b"\0", other.read_bytes()]:
        path.write_bytes(damaged)
        assert disk_cache.read("key") is None
    path.unlink()
    os.mkfifo(path, 0o600)
    assert disk_cache.read("key") is None
    path.unlink()
    path.mkdir()
    disk_cache.write("key", CODE)
    assert disk_cache.read("key") is None and len(os.listdir(folder)) == 2


def test_processes_fill_it_at_once_and_survive_its_damage(folder):
    narrow = ["sse4"] if target.runs_here(target.named("sse4")) else []
    processes = [python(CHECK, MINIFW_TARGET=name) for name in ["host", "host", *narrow]]
    assert {*map(output_of, processes)} == {""}
    whole = {path: path.read_bytes() for path in folder.iterdir()}
    assert whole and not list(folder.glob("draft*"))
    for path, content in whole.items():
        path.write_bytes(content[: len(content) // 2])
    output_of(python(CHECK, MINIFW_TARGET="host"))
    mended = [path for path, content in whole.items() if path.read_bytes() == content]
    assert mended and (len(mended) < len(whole)) == bool(narrow)  # another processor's kernels have other names


def test_it_is_private(folder, monkeypatch):
    disk_cache.write("key", CODE)
    [path] = folder.iterdir()
    assert (folder.stat().st_mode | path.stat().st_mode) & 0o077 == 0
    for opened in (folder, path):
        opened.chmod(0o777)
        assert disk_cache.read("key") is None
        opened.chmod(0o700)
    assert disk_cache.read("key") == CODE
    monkeypatch.setattr(os, "getuid", lambda: path.stat().st_uid + 1)
    disk_cache.write("new", CODE)
    assert disk_cache.read("key") is None and list(folder.iterdir()) == [path]


@pytest.mark.parametrize(("call", "error"), [("open", errno.EROFS), ("replace", errno.ENOSPC)])
def test_a_read_only_or_full_disk_only_loses_the_new_kernel(call, error, folder, monkeypatch):
    def fail(*_):
        raise OSError(error, os.strerror(error))

    disk_cache.write("old", CODE)
    with monkeypatch.context() as patch:
        patch.setattr(os, call, fail)
        disk_cache.write("new", CODE)
    assert (disk_cache.read("old"), disk_cache.read("new"), len(os.listdir(folder))) == (CODE, None, 1)


def test_a_folder_that_cannot_be_made_is_a_miss(folder):
    folder.write_text("a file")
    disk_cache.write("key", CODE)
    assert disk_cache.read("key") is None


def test_it_is_bounded_and_deletes_only_its_own_files(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", limit := 40_000)
    folder.mkdir(0o700)
    for name in ("notes.txt", "draft-of-a-killed-process.minifw"):
        (folder / name).write_bytes(CODE)
        os.utime(folder / name, (0, 0))
    for i in range(100):
        disk_cache.write(str(i), CODE)
        assert disk_cache.read(str(i)) == CODE
        assert sum(path.stat().st_size for path in folder.iterdir()) <= limit
    assert (folder / "notes.txt").exists() and not list(folder.glob("draft*"))
