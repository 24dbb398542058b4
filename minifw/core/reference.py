"""Blob names."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from minifw.core.scope import CurrentNameScope


class Owner(Protocol):
    """The `Net` that a blob belongs to, which has a method for each kind of operator."""

    def __getattr__(self, kind: str) -> Callable[..., Any]: ...


class BlobReference(str):
    """A blob's full name, which name scopes leave alone. `blob.Relu()` adds an operator to the blob's net."""

    _net: Owner | None

    def __new__(cls, name: str | bytes, net: Owner | None = None) -> "BlobReference":
        self = super().__new__(cls, name.decode() if isinstance(name, bytes) else name)
        self._net = net
        return self

    def __repr__(self) -> str:
        return f'BlobReference("{self}")'

    def __add__(self, suffix: str) -> "BlobReference":
        return BlobReference(str(self) + str.__str__(suffix), self._net)

    def __radd__(self, prefix: str) -> "BlobReference":
        return BlobReference(str.__str__(prefix) + str(self), self._net)

    def Net(self) -> Owner | None:
        return self._net

    def GetNameScope(self) -> str:
        return self[: self.rfind("/") + 1]

    def GetUnscopedName(self) -> str:
        return self[self.rfind("/") + 1 :]

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        if not kind[0].isupper():
            raise AttributeError(f"a BlobReference has no attribute {kind!r}")
        if self._net is None:
            raise AttributeError(f"blob {str(self)!r} belongs to no net; call net.{kind}(blob, ...) instead")
        add = getattr(self._net, kind)
        return lambda inputs=None, *args, **kwargs: add([self, *scoped_names(inputs)], *args, **kwargs)


def blob_name(blob: Any) -> str:
    """The plain string in a string, bytes or a `BlobReference`."""
    if isinstance(blob, str):
        return str(blob)
    if isinstance(blob, bytes):
        return blob.decode()
    raise TypeError(f"a blob is named by a string or a BlobReference; got {type(blob).__name__}")


def ScopedName(name: str | bytes) -> str:
    return CurrentNameScope() + blob_name(name)


def ScopedBlobReference(name: str | bytes, net: Owner | None = None) -> BlobReference:
    return BlobReference(ScopedName(name), net)


def scoped_names(blobs: Any) -> list[BlobReference]:
    """The full names of no blob, one blob or a list of them."""
    if blobs is None:
        return []
    listed = blobs if isinstance(blobs, Iterable) and not isinstance(blobs, str | bytes) else [blobs]
    return [blob if isinstance(blob, BlobReference) else ScopedBlobReference(blob) for blob in listed]


class UniqueNames:
    """Numbers the names that are asked for more than once: "a", "a_1", "a_2"."""

    def __init__(self, pattern: str = "{name}_{number}", first: int = 1) -> None:
        self._pattern = pattern
        self._first = first
        self._next: dict[str, int] = {}

    def free(self, name: str, is_taken: Callable[[str], object]) -> str:
        """`name`, or its next numbered form that is not taken."""
        candidate = name
        while is_taken(candidate):
            number = self._next.get(name, self._first)
            candidate = self._pattern.format(name=name, number=number)
            self._next[name] = number + 1
        return candidate

    def claim(self, name: str) -> str:
        """A name that no earlier call has returned."""
        name = self.free(name, self._next.__contains__)
        self._next[name] = self._first
        return name
