"""Python values to `Argument` messages and back."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf.message import Message

from minifw.proto.caffe2_pb2 import Argument, NetDef
from minifw.proto.tensors import extend_field

_INTEGER = (int, np.integer, np.bool_)
_NUMBER = (*_INTEGER, float, np.floating)
_TEXT = (str, bytes, Message)


def _encode(value: str | bytes | Message) -> bytes:
    if isinstance(value, Message):
        return value.SerializeToString()
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value


def make_argument(name: str, value: Any) -> Argument:
    """The `Argument` that holds a number, string or net, or a sequence or array of them."""
    if isinstance(value, _INTEGER):
        return Argument(name=name, i=int(value))
    if isinstance(value, _NUMBER):
        return Argument(name=name, f=float(value))
    if isinstance(value, NetDef):
        return Argument(name=name, n=value)
    if isinstance(value, _TEXT):
        return Argument(name=name, s=_encode(value))
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "f":
            argument = Argument(name=name)
            extend_field(argument, "floats", value)
            return argument
        value = value.ravel().tolist()
    if isinstance(value, Iterable):
        items = list(value)
        if all(isinstance(item, _INTEGER) for item in items):
            return Argument(name=name, ints=[int(item) for item in items])
        if all(isinstance(item, _NUMBER) for item in items):
            return Argument(name=name, floats=[float(item) for item in items])
        if all(isinstance(item, NetDef) for item in items):
            return Argument(name=name, nets=items)
        if all(isinstance(item, _TEXT) for item in items):
            return Argument(name=name, strings=[_encode(item) for item in items])
    raise TypeError(f"argument {name!r} must be a number, a string, a net or a flat list of one kind; got {value!r}")


def argument_value(argument: Argument) -> Any:
    """What an `Argument` holds. A list stays in its message, because it may hold a whole weight."""
    return next((value for field, value in argument.ListFields() if field.name != "name"), ())
