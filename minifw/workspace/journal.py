"""What a run has changed so far, so that one that fails can leave the workspace as it found it."""

import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from operator import attrgetter, countOf

from minifw.runtime.random_keys import Draw, take_back
from minifw.runtime.row_updates import RowLog
from minifw.workspace.blob import Blob, Content
from minifw.workspace.sending import HeadStart
from minifw.workspace.store import BlobStore

_content = attrgetter("content")
_CONTENT = repeat("content")


class Journal:
    __slots__ = ("_created", "_writes", "draws", "head_start", "rows", "ws")

    def __init__(self, ws: BlobStore) -> None:
        self.ws = ws
        self.rows: RowLog | None = None
        self.head_start: HeadStart | None = None
        self._created: list[str] = []
        self._writes: list[tuple[Collection[Blob], list[Content], Collection[Content]]] = []  # with before and after
        self.draws: list[Draw] = []

    def create_blobs(self, names: Collection[str]) -> dict[str, Blob]:
        self._created += [name for name in names if self.ws.find(name) is None]
        return {name: self.ws.create_blob(name) for name in names}

    def write(self, blobs: Collection[Blob], contents: Collection[Content]) -> None:
        self._writes.append((blobs, list(map(_content, blobs)), contents))
        any(map(setattr, blobs, _CONTENT, contents))  # a loop in Python would take twice as long

    @contextmanager
    def watching(self, names: Sequence[str]) -> Iterator[None]:
        """For an operator that may write these blobs by itself."""
        before = {name: blob.content for name in names if (blob := self.ws.find(name))}
        self._created += [name for name in names if name not in before]
        try:
            yield
        finally:
            blobs = [blob for name in names if (blob := self.ws.find(name))]
            self._writes.append((blobs, [before.get(blob.name) for blob in blobs], list(map(_content, blobs))))

    def find_free(self, tables: Iterable[Blob]) -> None:
        """Note which of these blobs' values nothing else holds: no other blob, no recipe and no `Predictor`."""
        self.rows = rows = self.rows or RowLog()
        rows.free = set()
        for blob in tables:
            others = sys.getrefcount(blob.content) - 2  # than the blob, and the argument
            if not others or others == self._references(blob):
                rows.free.add(id(blob.content))

    def _references(self, blob: Blob) -> int:
        written = sum(countOf(before, blob.content) + countOf(after, blob.content) for _, before, after in self._writes)
        return written + (self.rows.references(blob.content) if self.rows else 0)

    def undo(self) -> None:
        """What has changed again since the run wrote it stays, for it comes from another thread."""
        if self.rows:
            self.rows.undo()
        for blobs, before, after in reversed(self._writes):
            for blob, old, new in zip(blobs, before, after, strict=True):
                if blob.content is new:
                    blob.content = old
        for name in self._created:
            if (created := self.ws.find(name)) and created.content is None:
                self.ws.remove_blob(name)
        take_back(self.ws.random_streams, self.draws)
        if self.head_start:
            self.head_start.exchange.give_up()
