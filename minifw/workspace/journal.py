"""What a run has changed so far, so that one that fails can leave the workspace as it found it."""

import sys
from collections.abc import Collection, Iterable
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import TYPE_CHECKING

from minifw.backends.cuda import verdicts
from minifw.planner.row_updates import RowLog
from minifw.planner.values import next_serial
from minifw.workspace.blob import Blob, Content

if TYPE_CHECKING:
    from minifw.workspace.workspace import Workspace

_content = attrgetter("content")
_CONTENT = repeat("content")


def assign(blobs: Iterable[Blob], contents: Iterable[Content]) -> None:
    """All at once. Ctrl-C could cut a loop in Python."""
    any(map(setattr, blobs, _CONTENT, contents))


class Journal:
    __slots__ = ("_created", "_draws", "_overwritten", "_started", "rows", "ws")

    def __init__(self, ws: "Workspace") -> None:
        self.ws, self._started = ws, next_serial()
        self.rows: RowLog | None = None
        self._created: list[str] = []
        self._overwritten: list[tuple[Collection[Blob], list[Content]]] = []
        self._draws: list[tuple[str, int | None, int]] = []

    def before_creating(self, names: Iterable[str]) -> None:
        self._created += [name for name in names if self.ws.find(name) is None]

    def before_writing(self, blobs: Collection[Blob]) -> None:
        self._overwritten.append((blobs, list(map(_content, blobs))))

    def advance(self, stream: str, key: int) -> None:
        """Give a random stream its next key."""
        self._draws.append((stream, self.ws.random_streams.get(stream), key))
        self.ws.random_streams[stream] = key

    def find_free(self, tables: Iterable[Blob]) -> None:
        """Note which of these blobs' values nothing else holds: no other blob, recipe, `Predictor` or thread."""
        self.rows = rows = self.rows or RowLog()
        rows.free = set()
        for blob in tables:
            ours = rows.references(blob.content) + sum(old.count(blob.content) for _, old in self._overwritten)
            if sys.getrefcount(blob.content) == ours + 2:  # the blob, and the argument
                rows.free.add(id(blob.content))

    def undo(self) -> None:
        if self.rows:
            self.rows.undo()
        self._restore(self._written())

    def await_verdicts(self) -> None:
        """A GPU refuses data only after the run has returned."""
        verdicts.if_refused(self._started, partial(self._restore, self._written()))

    def _written(self) -> dict[Blob, Content]:
        blobs = [*map(self.ws.find, self._created), *(blob for blobs, _ in self._overwritten for blob in blobs)]
        return {blob: blob.content for blob in blobs if blob}

    def _restore(self, written: dict[Blob, Content]) -> None:
        """What has changed again since the run stays, for it comes from a later run or from another thread."""
        unchanged = {blob for blob, content in written.items() if blob.content is content}
        pairs = (pair for blobs, contents in reversed(self._overwritten) for pair in zip(blobs, contents, strict=True))
        before = {blob: content for blob, content in pairs if blob in unchanged}
        assign(before, before.values())
        for name in self._created:
            if self.ws.find(name) in unchanged:
                self.ws.remove_blob(name)
        streams = self.ws.random_streams
        for stream, old, new in reversed(self._draws):
            if streams.get(stream) is not new:
                continue
            if old is None:
                del streams[stream]
            else:
                streams[stream] = old
