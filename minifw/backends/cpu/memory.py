"""Aligned memory that is used again, because a fresh page costs more than most kernels spend on it."""

import sys
import weakref
from bisect import bisect
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import c_void_p
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minifw import tuning
from minifw.backends.values import Form, Value, form_of, next_serial
from minifw.system.locks import planning
from minifw.tensor_types import DType, Shape

LINE = 64

Block = tuple[int, NDArray[np.uint8]]
"""An address, and the bytes there."""


def allocate(nbytes: int) -> Block:
    raw = np.empty(nbytes + LINE, np.uint8)
    address = raw.ctypes.data
    skip = -address % LINE
    return address + skip, raw[skip : skip + nbytes]


class Shelf(deque[Block]):
    """At most `maxlen` spare blocks of one size. They go with the last lease or plan that refers to the shelf."""

    def __init__(self, nbytes: int, most: int | None = None) -> None:
        super().__init__(maxlen=most)
        self.nbytes = nbytes
        self.most = most or 0


_shelves: dict[int, weakref.ref[Shelf]] = {}
_recent: list[Shelf] = []  # kept for work that frees all that it allocates
_arenas = weakref.WeakValueDictionary[int, Shelf]()
_lasting: dict[int, Shelf] = {}


def shelf_for(nbytes: int, most: int = 2) -> Shelf:
    """The shelf for work that takes so many blocks at a time. Threads that race here only reuse less."""
    if (known := _shelves.get(nbytes)) and (shelf := known()) is not None and shelf.most >= most:
        return shelf
    if len(_shelves) > tuning.KNOWN_SIZES:
        _shelves.clear()
    shelf = Shelf(nbytes, max(most, 2))
    _shelves[nbytes] = weakref.ref(shelf)
    if nbytes * shelf.most <= tuning.RECENT_BYTES:
        newest = [shelf, *_recent][: tuning.RECENT_SIZES]
        _recent[:] = newest[: bisect([*accumulate(each.nbytes * each.most for each in newest)], tuning.RECENT_BYTES)]
    return shelf


def size_class(nbytes: int) -> int:
    """A power of two, so that similar plans share. Pages that are never touched cost nothing."""
    return 1 << (nbytes - 1).bit_length() if nbytes < tuning.EXACT_BYTES else nbytes


def arenas_for(nbytes: int) -> Shelf:
    """Memory for the intermediate arrays of a run: one block for each run under way."""
    size = size_class(max(nbytes, tuning.LEAST_ARENA_BYTES))
    with planning:
        return _arenas.setdefault(size, Shelf(size))


def another_arena(empty: Shelf) -> tuple[Shelf, Block]:
    """A larger plan's idle block, or else a new one, with the shelf that it goes back to.

    So a replay needs no memory beside its run's, and yet no small plan keeps a large one's memory alive.
    """
    for known in _arenas.valuerefs() if empty.nbytes > tuning.LEAST_ARENA_BYTES else ():
        if (shelf := known()) and shelf.nbytes > empty.nbytes:
            with suppress(IndexError):
                return shelf, shelf.pop()
    return empty, allocate(empty.nbytes)


def lasting_arena(nbytes: int) -> "Lease":
    """For a run that pauses, of which several may be under way: the least idle block that is large enough.

    If there is none, the idle ones are freed, so that a growing size leaves no smaller ones behind.
    """
    with planning:
        for size in sorted(_lasting):
            if size >= nbytes and _lasting[size]:
                return Lease(_lasting[size])
        for shelf in _lasting.values():
            shelf.clear()
        return Lease(_lasting.setdefault(nbytes, Shelf(nbytes)))


def release_spares() -> None:
    """Free what is kept only for the speed of later runs."""
    _lasting.clear()
    _recent.clear()
    for known in (*_arenas.valuerefs(), *_shelves.copy().values()):
        if shelf := known():
            shelf.clear()


class Lease:
    """A block that goes back to its shelf when the last value or array that uses it is gone.

    The finalizer is a slot that holds a built-in, because Ctrl-C is lost if it arrives in one written in Python.
    """

    __slots__ = ("__del__", "block")

    def __init__(self, shelf: Shelf) -> None:
        try:
            self.block = block = shelf.pop()
        except IndexError:
            self.block = block = allocate(shelf.nbytes)
        self.__del__ = partial(shelf.append, block)

    def array(self, form: Form, writable: bool = False) -> NDArray[Any]:
        return array_at(self.block[0], form.type.shape, form.type.dtype, form.strides, writable, owner=self)


def lease_together(sizes: Sequence[int]) -> tuple[list[int], Lease]:
    """One block is large enough for huge pages, which spare a stream of weights its page walks."""
    *starts, end = accumulate((size + -size % LINE for size in sizes), initial=0)
    lease = Lease(shelf_for(end))
    return [lease.block[0] + start for start in starts], lease


def array_at(
    address: int, shape: Shape, dtype: DType, strides: Shape | None, writable: bool, owner: object = None
) -> NDArray[Any]:
    """`strides` are in elements. NumPy keeps the `owner` alive, in the base of the array and of all its views."""
    steps = strides and tuple(stride * dtype.itemsize for stride in strides)
    interface = {"version": 3, "shape": shape, "typestr": dtype.str, "data": (address, not writable), "strides": steps}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


class Leased(Value):
    """A value in leased memory. Most go from kernel to kernel, so the array is made only when it is asked for."""

    __slots__ = ("lease",)

    def __init__(self, lease: Lease, form: Form, start: int = 0) -> None:
        self.lease = lease
        self.form = form
        self.address = lease.block[0] + start
        self.serial = next_serial()
        self.prepared = None

    def view(self) -> NDArray[Any]:
        """Quicker than `data`, but valid only while the value lives."""
        kind = self.form.type
        strides = self.form.strides
        steps = strides and tuple(stride * kind.dtype.itemsize for stride in strides)
        address, memory = self.lease.block
        return np.ndarray(kind.shape, kind.dtype, memory, self.address - address, steps)

    def array(self, writable: bool = False) -> NDArray[Any]:
        kind = self.form.type
        return array_at(self.address, kind.shape, kind.dtype, self.form.strides, writable, self.lease)

    def is_sole_user(self) -> bool:
        """Every other value or array in this memory holds the lease."""
        with suppress(AttributeError):
            del self.data
        return sys.getrefcount(self.lease) == 2  # this value, and the argument

    def __getattr__(self, name: str) -> Any:
        if name != "data":
            raise AttributeError(name)
        self.data = self.array()
        return self.data


class Borrowed(Value):
    """A value in another library's memory, which its `owner` keeps alive and does not change while a run reads it."""

    __slots__ = ("owner",)

    def __init__(self, address: int, form: Form, owner: object) -> None:
        self.owner = owner
        self.form = form
        self.address = address
        self.serial = next_serial()
        self.prepared = None

    def __getattr__(self, name: str) -> Any:
        if name != "data":
            raise AttributeError(name)
        kind = self.form.type
        self.data = array_at(self.address, kind.shape, kind.dtype, self.form.strides, False, self.owner)
        return self.data


def array_maker(form: Form, most: int) -> Callable[[], NDArray[Any]]:
    """Makes arrays for a user, who takes so many at a time."""
    if (nbytes := form.type.nbytes) < tuning.LEASED_BYTES and not form.strides:
        return partial(np.empty, form.type.shape, form.type.dtype)
    shelf = shelf_for(size_class(nbytes), most)
    return lambda: Lease(shelf).array(form, writable=True)


_word_at = c_void_p.from_address
_DATA_FIELD = object.__basicsize__


def array_address(array: NDArray[Any]) -> int:
    """NumPy's C interface fixes it as the first field of the object. `ctypes.data` takes ten times as long."""
    return _word_at(id(array) + _DATA_FIELD).value or 0


def bytes_address(content: bytes) -> int:
    return array_address(np.frombuffer(content, np.uint8))


def address_of(value: Value) -> int:
    value.address = address = array_address(value.data)
    return address


def may_be_ids(array: NDArray[Any]) -> bool:
    """Such a vector may have another length in each run, so nothing is made for its exact size."""
    return array.ndim == 1 and array.nbytes < tuning.ID_VECTOR_BYTES


def copied(array: NDArray[Any]) -> Leased:
    """A row-major copy of an array of numbers."""
    nbytes = size_class(array.nbytes) if may_be_ids(array) else array.nbytes
    value = Leased(Lease(shelf_for(nbytes)), form_of(array.shape, array.dtype))
    value.view()[...] = array
    return value
