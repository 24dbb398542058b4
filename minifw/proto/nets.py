"""Nets from files and bytes, in binary or text, and back, and the blobs that their operators read and write."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from google.protobuf.message import EncodeError

from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.proto.files import FilePath, FormatError, is_minidb, parse_message, refuse_foreign

MAX_OPERATORS = 1_000_000
MAX_NESTING = 100
"""Messages within messages. It is also protobuf's own limit for binary files."""
TEXT_SUFFIXES = (".pbtxt", ".prototxt", ".txt")

_BINARY = re.compile(rb"[\x00-\x08\x0e-\x19]")  # the tag of every operator is 0x12
_STRING_OR_COMMENT = r""""(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|#.*"""
_OLD_DEVICE_FIELD = re.compile(rf"({_STRING_OR_COMMENT})|\bcuda_gpu_id\b")
_BRACKET = re.compile(_STRING_OR_COMMENT + "|([{<>}])")


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _nesting(text: str) -> int:
    """The depth of the deepest message, where the net's own is 1. Protobuf's parser would recurse that far."""
    steps = (1 if bracket in "{<" else -1 for bracket in _BRACKET.findall(text) if bracket)
    return max(accumulate(steps, initial=1))


def _parse_text(data: bytes, label: str) -> NetDef:
    from google.protobuf import text_format

    text = "\n".join(line.decode("utf-8-sig", "replace") for line in data.splitlines())
    if "cuda_gpu_id" in text:
        text = _OLD_DEVICE_FIELD.sub(lambda match: match[1] or "device_id", text)
    try:
        if _nesting(text) > MAX_NESTING:
            raise ValueError(f"its messages are nested too deep; the limit is {MAX_NESTING}")
        return text_format.Parse(text, NetDef())
    except (text_format.ParseError, ValueError) as problem:
        if re.search(r"^layers? *\{", text, re.MULTILINE):
            raise FormatError(f"{label} is a net of the original Caffe, which is not supported") from None
        cause = "is truncated" if text.count("{") > text.count("}") else "is not a net in text format"
        raise FormatError(f"{label} {cause}: {str(problem)!r:.200}") from None


def _parse(data: bytes, label: str) -> NetDef:
    if is_minidb(data):
        raise FormatError(f"{label} is a minidb file; read it with Load or predictor_exporter.prepare_prediction_net")
    refuse_foreign(data[:256], label)
    return check_net(parse_message(NetDef, data, label) if _BINARY.search(data) else _parse_text(data, label), label)


def check_net(net: NetDef, label: str) -> NetDef:
    """Refuse a parsed net that is past the limits or has broken names."""
    if len(net.op) > MAX_OPERATORS:
        raise FormatError(f"{label} has {len(net.op)} operators; the limit is {MAX_OPERATORS}")
    names = [net.name, *net.external_input, *net.external_output, *(argument.name for argument in net.arg)]
    for op in net.op:
        names += [op.type, op.name, op.engine, *op.input, *op.output, *(argument.name for argument in op.arg)]
    if not all(isinstance(name, str) for name in names):  # protobuf gives bytes for these
        raise FormatError(f"{label} is damaged: it has names that are not UTF-8")
    for inner in (inner for op in net.op for inner in nets_in(op)):
        check_net(inner, label)
    return net


def read_net(source: Any, label: str = "the net") -> NetDef:
    """The net in a file, in bytes or in a `Net`, or a `NetDef` itself. Errors call it by its path, or by `label`."""
    if is_path(source):
        return _parse(Path(source).read_bytes(), os.fspath(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source), label)
    if not isinstance(net := source.Proto() if hasattr(type(source), "Proto") else source, NetDef):
        raise TypeError(f"{label} must be a NetDef, a Net, bytes or a path; got {type(source).__name__}")
    return net


def encode_net(net: NetDef, path: FilePath) -> bytes:
    """The content of a file of that name: text if its suffix says so, and otherwise binary."""
    if Path(path).suffix.lower() in TEXT_SUFFIXES:
        return str(net).encode()
    try:
        return net.SerializeToString()
    except EncodeError:
        raise FormatError(f"cannot write {path}: a net holds at most 2 GiB; use a predictor minidb") from None


def free_blobs(ops: Iterable[OperatorDef]) -> list[str]:
    """The blobs that operators read before writing them, in the order of use."""
    written: set[str] = set()
    free: dict[str, None] = {}
    for op in ops:
        free.update((name, None) for name in op.input if name not in written)
        written.update(op.output)
    return list(free)


def written_blobs(ops: Iterable[OperatorDef]) -> list[str]:
    return list(dict.fromkeys(name for op in ops for name in op.output))


def touched_blobs(ops: Iterable[OperatorDef]) -> set[str]:
    return {name for op in ops for name in (*op.input, *op.output)}


def positions_between(ops: Sequence[OperatorDef], inputs: Iterable[str], outputs: Iterable[str]) -> list[int]:
    """The operators that compute the last values of `outputs`, if the last values of `inputs` are given."""
    given = set(inputs)  # those that no operator after this one writes
    needed = set(outputs) - given
    positions = []
    for i, op in reversed(list(enumerate(ops))):
        given.difference_update(op.output)
        if not needed.isdisjoint(op.output):
            positions.append(i)
            needed.difference_update(op.output)
            needed.update(name for name in op.input if name not in given)
    return positions[::-1]


def leading_to(ops: Sequence[OperatorDef], outputs: Iterable[str]) -> list[OperatorDef]:
    return [ops[i] for i in positions_between(ops, (), outputs)]


def nets_in(op: OperatorDef) -> list[NetDef]:
    return [argument.n for argument in op.arg if argument.HasField("n")]


def with_nested(ops: Iterable[OperatorDef]) -> Iterator[OperatorDef]:
    """The operators, and those of the nets among their arguments."""
    for op in ops:
        yield op
        for net in nets_in(op):
            yield from with_nested(net.op)
