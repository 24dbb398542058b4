import gzip
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minifw.io.idx import read_idx, read_images

FILE = b"\0\0\x08\x03" + struct.pack(">3I", 2, 1, 3) + bytes(range(6))
LABELS = b"\0\0\x08\x01\0\0\0\x02\x07\x09"


@pytest.mark.parametrize(
    "name",
    ["train-images-idx3-ubyte", "train-images-idx3-ubyte.gz", "train-images.idx3-ubyte", "TRAIN-IMAGES-IDX3-UBYTE.GZ"],
)
@pytest.mark.parametrize("content", [FILE, gzip.compress(FILE, mtime=0)], ids=["plain", "gzip"])
def test_the_content_and_not_the_name_says_whether_it_is_gzipped(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(LABELS)
    assert [part.tolist() for part in read_images(tmp_path, "train")] == [[[[0, 1, 2]], [[3, 4, 5]]], [7, 9]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no file train-images-idx3-ubyte"),
        (b"", "not an IDX file"),
        (b"<!DOCTYPE html>", "starts with b'<!DOCTYPE html>'"),
        (FILE[:9], "truncated in its header"),
        (FILE[:-1], "takes 6 bytes, but it is truncated after 5"),
        (FILE + b"!", "holds more"),
        (gzip.compress(FILE, mtime=0)[:-6], "gzip data is truncated"),
        (FILE[:4] + b"\xff" * 12, "past the limit"),
        (LABELS, r"should hold uint8 in 3 dimensions; it holds uint8 \(2,\)"),
        (FILE[:4] + struct.pack(">3I", 3, 1, 2) + bytes(6), "a label for each train image"),
    ],
)
def test_bad_files_are_named_with_the_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(LABELS)
    with pytest.raises((ValueError, FileNotFoundError), match=message) as error:
        read_images(tmp_path, "train")
    assert str(tmp_path) in str(error.value)


@settings(max_examples=150)
@given(st.sampled_from([FILE, gzip.compress(FILE, mtime=0)]), st.integers(0, 99), st.integers(1, 255))
def test_a_damaged_byte_gives_an_array_of_the_same_size_or_our_error(tmp_path, content, position, flip):
    damaged = bytearray(content)
    damaged[position % len(content)] ^= flip
    (path := tmp_path / "damaged").write_bytes(damaged)
    try:
        assert np.size(read_idx(path)) == 6
    except ValueError as error:
        assert str(error).startswith(f"cannot read {path}: ")
