import gzip
import os
import subprocess
import sys

import pytest
from helpers.extras import DB_TYPES, needs_lmdb

from minifw.proto.caffe2_pb2 import DeviceOption, NetDef, OperatorDef
from minifw.proto.databases import add_records, read_records, write_records
from minifw.proto.files import FormatError, atomic_write
from minifw.proto.nets import encode_net, read_net

NET = NetDef(
    name="cuda_gpu_id: très",
    op=[OperatorDef(type="Relu", input=["x"], output=["y"], device_option=DeviceOption(device_type=1, device_id=2))],
)
TEXT = encode_net(NET, "net.pbtxt")


@pytest.mark.parametrize(
    "data",
    [
        NET.SerializeToString(),
        TEXT,
        b"\xef\xbb\xbf" + TEXT,
        b"\n# it's a {comment\n".replace(b"a", b"\xe0") + TEXT,
        TEXT.replace(b"\n", b"\r\n"),
        b"# old Mac\r" + TEXT.replace(b"\n", b"\r"),
        TEXT.replace(b"device_id", b"cuda_gpu_id"),
    ],
)
def test_every_spelling_reads_the_same(data, tmp_path):
    (path := tmp_path / "net").write_bytes(data)
    assert read_net(path) == read_net(str(path)) == read_net(data) == NET


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (NET.SerializeToString()[:-3], "truncated"),
        (TEXT[:-9], "truncated"),
        (TEXT.replace(b"input", b"inptu"), "inptu"),
        (TEXT.decode().encode("utf-16"), "UTF-16"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>", "web page"),
        (b"\x08\x0a\x12\x07pytorch", "ONNX model"),
        (gzip.compress(TEXT), "gzip"),
        (b"\1\0\0\0\1\0\0\0kv", "minidb"),
        (b'name: "x"\nlayer {\n type: "ReLU"\n}', "original Caffe"),
        (NET.SerializeToString().replace(b"Relu", b"Re\xff\xfe"), "not UTF-8"),
        (b"arg { n { " * 5000 + b"} } " * 5000, "deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(data, cause, tmp_path):
    (path := tmp_path / "model.pb").write_bytes(data)
    with pytest.raises(FormatError, match=rf"model\.pb .*{cause}"):
        read_net(path)


@pytest.mark.parametrize("brackets", ["{}", "<>"])
def test_text_nests_100_deep_whatever_its_strings_and_comments_hold(brackets):
    def nested(depth):
        fields = (["arg", "n"] * depth)[: depth - 1]
        opening = "".join(f'name: "}}\\"{{{{" {field} {brackets[0]} # >\n' for field in fields)
        return (opening + brackets[1] * len(fields)).encode()

    assert read_net(nested(100)).name == '}"{{'
    with pytest.raises(FormatError, match="too deep"):
        read_net(nested(101).replace(b'"{{', b'"'))


@pytest.mark.parametrize("db_type", DB_TYPES)
def test_a_database_is_replaced_and_read_from_any_record(db_type, tmp_path):
    write_records(path := tmp_path / "db", [("old", b"x")], db_type)
    write_records(path, [("a", b"1"), ("b", b"22"), ("c", b"333")], db_type)
    records = list(read_records(path, db_type))
    assert [record[:2] for record in records] == [(b"a", b"1"), (b"b", b"22"), (b"c", b"333")]
    assert list(read_records(path, db_type, records[1].position)) == records[1:]


def test_minidb_layout_and_every_truncation(tmp_path):
    write_records(path := tmp_path / "db", [("key", b"value")])
    data = path.read_bytes()
    assert data == b"\3\0\0\0\5\0\0\0keyvalue"
    for size in range(1, len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(FormatError, match="db is truncated"):
            list(read_records(path))


@needs_lmdb
def test_truncated_lmdb_is_refused(tmp_path):
    write_records(tmp_path, [(f"{i}", bytes(20_000)) for i in range(9)], "lmdb")
    os.truncate(tmp_path / "data.mdb", 70_000)
    with pytest.raises(FormatError, match="truncated"):
        list(read_records(tmp_path, "lmdb"))


@needs_lmdb
def test_writing_to_a_truncated_lmdb_is_refused(tmp_path):
    write_records(tmp_path, [(f"{i}", bytes(20_000)) for i in range(9)], "lmdb")
    os.truncate(tmp_path / "data.mdb", 70_000)
    with pytest.raises(FormatError, match="truncated"):
        add_records(tmp_path, [(b"key", b"value")], "lmdb")


@needs_lmdb
def test_lmdb_grows_with_its_records_where_the_file_is_as_large_as_its_map(tmp_path, monkeypatch):
    import lmdb

    def open_as_on_windows(path, map_size, real=lmdb.open):
        database = real(path, map_size=map_size)
        if file.stat().st_size < map_size:
            os.truncate(file, map_size)
        return database

    file = tmp_path / "data.mdb"
    monkeypatch.setattr(lmdb, "open", open_as_on_windows)
    for i in range(5):
        add_records(tmp_path, [(b"%d" % i, b"x")], "lmdb")
    assert len(list(read_records(tmp_path, "lmdb"))) == 5
    assert file.stat().st_size < 20 << 20


def test_a_kill_while_writing_leaves_the_old_file(tmp_path):
    write_records(path := tmp_path / "db", [("old", b"1")])
    script = (
        "import os, sys; from minifw.proto.databases import write_records\n"
        "write_records(sys.argv[1], ((str(i), bytes(10**6)) for i in range(9) if i < 5 or os._exit(7)))"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 7
    assert [record.key for record in read_records(path)] == [b"old"]


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    with pytest.raises(ValueError, match="a record needs"):
        write_records(tmp_path / "db", [("a", b"1"), ("b", b"")])
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_writing_keeps_links_and_permissions_and_spares_special_files(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    with atomic_write(link) as file:
        file.write(b"new")
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (True, b"new", 0o600)
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(FileExistsError, match="not an ordinary file"), atomic_write(pipe):
        pass


def test_a_broken_name_in_a_net_within_an_operator_is_refused():
    outer = NetDef()
    outer.op.add(type="If").arg.add(name="then_net").n.op.add(type="Relu", input=["name"])
    with pytest.raises(FormatError, match="names that are not UTF-8"):
        read_net(outer.SerializeToString().replace(b"name", b"\xffame"))
