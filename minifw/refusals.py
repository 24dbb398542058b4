"""Refusing bad input: a rule states what is wrong, and whoever catches the refusal adds where."""

import difflib
from collections.abc import Iterable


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
