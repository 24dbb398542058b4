"""Errors: a rule states what is wrong, and the net adds where."""

import difflib
import os
import sys
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from types import FrameType

from minifw.proto.caffe2_pb2 import OperatorDef

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MAX_ORIGINS = 200_000

# Source lines stay out of the messages, so that a saved model does not reveal its author's paths.
_origins: OrderedDict[int, tuple[str, int]] = OrderedDict()


class Refusal(ValueError):
    """An operator's arguments or inputs break one of its rules."""


def require(condition: object, message: str) -> None:
    """Refuse unless `condition` holds. The message gives the rule and the values that broke it."""
    if not condition:
        raise Refusal(message)


def suggest(name: str, known: Iterable[str]) -> str:
    """A hint at the nearest known name, to append to a message."""
    return "".join(f" (did you mean {match!r}?)" for match in difflib.get_close_matches(name, list(known), n=1))


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name from a file cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _origin_keys(op: OperatorDef) -> tuple[int, int]:
    """The first key tells twins apart; the second still matches after the operator was edited."""
    return hash(op.SerializePartialToString()), hash((op.type, *op.input, "", *op.output))


def remember_origin(op: OperatorDef) -> None:
    """Note the line of the user's code that is creating `op`."""
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    for key in _origin_keys(op):
        _origins[key] = frame.f_code.co_filename, frame.f_lineno
        if len(_origins) > _MAX_ORIGINS:
            _origins.popitem(last=False)


def signature(op: OperatorDef) -> str:
    return printable(f"{op.type}({', '.join(op.input)}) -> {', '.join(op.output)}")


class OperatorError(RuntimeError):
    """An operator could not be built or run."""

    @classmethod
    def of(cls, op: OperatorDef, problem: object, inputs: Sequence[object] = ()) -> "OperatorError":
        """The error for `problem`, with the operator's blobs, their types and the line that created it."""
        lines = [f"{signature(op)}: {printable(str(problem))}"]
        lines += [f"  input {name!r}: {kind}" for name, kind in zip(op.input, inputs, strict=False)]
        if origin := next(filter(None, map(_origins.get, _origin_keys(op))), None):
            lines.append(f"  created at {origin[0]}:{origin[1]}")
        return cls("\n".join(lines))
