"""A workspace's random state, and the blobs that must be saved and loaded with it for a training run to resume."""

from collections.abc import Iterable, Set
from typing import NamedTuple


class Roles(NamedTuple):
    """What a net does with its blobs."""

    inputs: frozenset[str]
    outputs: frozenset[str]
    parameters: frozenset[str]
    """No checkpoint of the net lacks any of these."""
    state: frozenset[str]
    """The parameters, and all else that one run hands to the next."""
    streams: frozenset[str]
    """The random streams that the net draws from."""


class SavedStream(NamedTuple):
    key: int
    needs: frozenset[str]
    """The blobs of the file that a resume loads. Empty if the file does not say."""


class _Progress(NamedTuple):
    """A resume that may take several `Load`s. It is abandoned when the stream is drawn from."""

    saved_key: int
    current_key: int | None
    loaded: Set[str]


class _Restored(NamedTuple):
    """How a stream was last restored, which is all that is known of it until its net is created."""

    stated: frozenset[str]
    blob_count: int


_NEVER = _Restored(frozenset(), 0)


class RandomStreams(dict[str, int]):
    """The next key of each random operator, by its first output."""

    def __init__(self) -> None:
        self._drawers: dict[str, Roles] = {}  # by stream, the newest net that draws from it
        self._readers: dict[str, Roles] = {}  # by blob, the newest net with parameters that reads it
        self._restored: dict[str, _Restored] = {}
        self._progress: dict[str, _Progress] = {}

    def clear(self) -> None:
        super().clear()
        for table in (self._drawers, self._readers, self._restored, self._progress):
            table.clear()

    def note_net(self, net: Roles) -> None:
        """Learn whose training the streams of a created net belong to."""
        self._drawers.update(dict.fromkeys(net.streams, net))
        if net.parameters:
            self._readers.update(dict.fromkeys(net.inputs, net))

    def _needs(self, net: Roles, stored: Set[str]) -> frozenset[str]:
        """Which of a file's blobs resume a net's streams. None do if the file is no checkpoint of it.

        A net without parameters, such as one that augments images, belongs to the nets that read its results.
        """
        owners: Iterable[Roles | None] = [net] if net.parameters else map(self._readers.get, net.outputs)
        whole = {owner.state for owner in owners if owner and owner.parameters <= stored}
        return frozenset[str]().union(*whole) & stored

    def to_save(self, stored: Set[str]) -> dict[str, SavedStream]:
        """The streams of the nets of which the blobs `stored` are a checkpoint."""
        saved = {}
        for stream, key in list(self.items()):
            if net := self._drawers.get(stream):
                if needs := self._needs(net, stored):
                    saved[stream] = SavedStream(key, needs)
            elif (needs := self._restored.get(stream, _NEVER).stated) <= stored:
                saved[stream] = SavedStream(key, needs)
        return saved

    def resume(self, saved: dict[str, SavedStream], stored: Set[str], loaded: Set[str]) -> None:
        """Restore the streams whose nets are resumed by loading `loaded` from files that hold `stored`."""
        for stream, (key, stated) in saved.items():
            progress = _Progress(key, self.get(stream), loaded)
            earlier = self._progress.pop(stream, None)
            if earlier and earlier.saved_key == key and earlier.current_key == progress.current_key:
                progress = progress._replace(loaded=earlier.loaded | loaded)
            if stated:
                resumes = stated <= progress.loaded
            elif net := self._drawers.get(stream):
                needs = self._needs(net, stored)
                resumes = bool(needs) and needs <= progress.loaded
            else:  # neither the file nor a net says, but a checkpoint has more blobs than a batch
                resumes = len(loaded) >= self._restored.get(stream, _NEVER).blob_count
            if resumes:
                self[stream] = key
                self._restored[stream] = _Restored(stated, len(progress.loaded))
            else:
                self._progress[stream] = progress
