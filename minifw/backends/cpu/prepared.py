"""What follows from the weights alone, such as packed filters. It is computed once, and kept on the weights' values."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from minifw.backends.cpu.code import Preparation, Table
from minifw.backends.cpu.linking import LinkedTable
from minifw.backends.cpu.memory import lease_together
from minifw.backends.values import Value


class _Key:
    """One object for each digest. What a value keeps under it goes when the last plan that has it does."""

    linked: LinkedTable


_keys = WeakValueDictionary[Hashable, _Key]()


def _key_of(preparation: Preparation) -> _Key:
    if (key := _keys.get(preparation.digest)) is None:
        key = _Key()
        key.linked = LinkedTable(preparation.table)
        key = _keys.setdefault(preparation.digest, key)
    return key


def known_table(digest: bytes) -> Table | None:
    """That of a preparation which a living plan has."""
    key = _keys.get(digest)
    return key.linked.table if key else None


class Kept(NamedTuple):
    """Prepared arrays, which live as long as this does."""

    serials: list[int]
    """Of the values that they were made from. The first of those keeps them."""
    addresses: list[int]
    memory: Any


def _keep(owner: Value, key: _Key, kept: Kept) -> Kept:
    if (shelf := owner.prepared) is None:
        shelf = owner.prepared = WeakKeyDictionary()
    shelf[key] = kept
    return kept


def _find(inputs: Sequence[Value], sources: Sequence[int], key: _Key) -> Kept | None:
    """What was made from the very values that are at `sources` now."""
    shelf = inputs[sources[0]].prepared
    kept: Kept | None = None if shelf is None else shelf.get(key)
    return kept if kept and kept.serials == [inputs[i].serial for i in sources] else None


class Prepared:
    def __init__(self, preparations: Sequence[Preparation]) -> None:
        self._each = [(each.sources, each.nbytes, _key_of(each)) for each in preparations]
        self.weights = sorted({i for each in preparations for i in each.sources})
        self._key = _keys.setdefault(tuple((each.digest, *each.sources) for each in preparations), _Key())

    def arrays(self, inputs: Sequence[Value], addresses: list[int]) -> Kept:
        """One for each preparation. `addresses` are those of the inputs."""
        if not self.weights:
            return _NOTHING
        return _find(inputs, self.weights, self._key) or self._gather(inputs, addresses)

    def _gather(self, inputs: Sequence[Value], addresses: list[int]) -> Kept:
        """Another plan may have prepared some, and after a feed only those of that weight are outdated."""
        found = {i: kept for i, (sources, _, key) in enumerate(self._each) if (kept := _find(inputs, sources, key))}
        if missing := {i: each for i, each in enumerate(self._each) if i not in found}:
            places, memory = lease_together([nbytes for _, nbytes, _ in missing.values()])
            for (i, (sources, _, key)), place in zip(missing.items(), places, strict=True):
                key.linked.run(key.linked.bases([*(addresses[source] for source in sources), place]))
                kept = Kept([inputs[source].serial for source in sources], [place], memory)
                found[i] = _keep(inputs[sources[0]], key, kept)
        places = [found[i].addresses[0] for i in range(len(self._each))]
        together = Kept([inputs[i].serial for i in self.weights], places, list(found.values()))
        return _keep(inputs[self.weights[0]], self._key, together)


_NOTHING = Kept([], [], None)
