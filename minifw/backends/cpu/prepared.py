"""What follows from the weights alone, such as packed filters. It is computed once, and kept on the weights' values."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from minifw.backends.cpu.code import Preparation, Table
from minifw.backends.cpu.linking import LinkedTable
from minifw.backends.cpu.memory import Lease, array_address, array_at, lease_together
from minifw.backends.values import Form, Releasable, Value
from minifw.system.locks import cached_property
from minifw.tensor_types import FLOAT32, UINT32, Array


class _Key:
    """One object for each digest. What a value keeps under it goes when the last plan that has it does."""

    def __init__(self, table: Table | None = None) -> None:
        self.table = table

    @cached_property
    def linked(self) -> LinkedTable:
        assert self.table
        return LinkedTable(self.table)


_keys = WeakValueDictionary[Hashable, _Key]()


def known_table(digest: bytes) -> Table | None:
    """That of a preparation which a living plan has."""
    key = _keys.get(digest)
    return key.table if key else None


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


def _unpacked(key: _Key, kept: Kept, nbytes: int, form: Form) -> Array:
    """A weight from its rearrangement. Rearranging the numbers from 1 up shows where each element went."""
    numbers = np.arange(1, form.type.size + 1, dtype=UINT32)
    origins = np.zeros(nbytes // UINT32.itemsize, UINT32)
    key.linked.run(key.linked.bases([array_address(numbers), array_address(origins)]))
    weight = np.empty(1 + numbers.size, FLOAT32)  # the first takes the gaps
    weight[origins] = array_at(kept.addresses[0], origins.shape, FLOAT32, None, writable=False)
    return array_at(array_address(weight[1:]), form.type.shape, FLOAT32, form.strides, writable=False, owner=weight)


class Prepared:
    def __init__(self, preparations: Sequence[Preparation]) -> None:
        self._each = [(each, _keys.setdefault(each.digest, _Key(each.table))) for each in preparations]
        self.weights = sorted({i for each in preparations for i in each.sources})
        self._key = _keys.setdefault(tuple((each.digest, *each.sources) for each in preparations), _Key())

    def arrays(self, inputs: Sequence[Value]) -> Kept:
        """One for each preparation."""
        if not self.weights:
            return _NOTHING
        return _find(inputs, self.weights, self._key) or self._gather(inputs)

    def _gather(self, inputs: Sequence[Value]) -> Kept:
        """Another plan may have prepared some, and after a feed only those of that weight are outdated."""
        found = {i: kept for i, (each, key) in enumerate(self._each) if (kept := _find(inputs, each.sources, key))}
        if missing := [i for i in range(len(self._each)) if i not in found]:
            missing.sort(key=lambda i: self._each[i][0].is_rearrangement)  # after those, a weight is gone
            places, memory = lease_together([self._each[i][0].nbytes for i in missing])
            for i, place in zip(missing, places, strict=True):
                found[i] = _prepare(*self._each[i], inputs, place, memory)
        places = [found[i].addresses[0] for i in range(len(self._each))]
        together = Kept([inputs[i].serial for i in self.weights], places, list(found.values()))
        return _keep(inputs[self.weights[0]], self._key, together)


def _prepare(preparation: Preparation, key: _Key, inputs: Sequence[Value], place: int, memory: Lease) -> Kept:
    sources = [inputs[i] for i in preparation.sources]
    arrays = [x.borrowed() if isinstance(x, Releasable) else x.data for x in sources]
    key.linked.run(key.linked.bases([*map(array_address, arrays), place]))
    kept = _keep(sources[0], key, Kept([x.serial for x in sources], [place], memory))
    if preparation.is_rearrangement and isinstance(weight := sources[0], Releasable):
        weight.release(partial(_unpacked, key, kept, preparation.nbytes, weight.form))
    return kept


_NOTHING = Kept([], [], None)
