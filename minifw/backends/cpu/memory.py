"""Aligned memory that is used again, because a fresh page costs more than most kernels spend on it."""

import threading
from collections.abc import Callable, Sequence
from ctypes import addressof, c_char
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from minifw.planner.values import Form, Value, form_of, next_serial

LINE = 64
LARGE_BYTES = 1 << 16
MIN_SPARE_BYTES = 64 << 20

Block = tuple[int, NDArray[np.uint8]]
"""An address, and the bytes there."""


def allocate(nbytes: int) -> Block:
    raw = np.empty(nbytes + LINE, np.uint8)
    skip = -(address := raw.ctypes.data) % LINE
    return address + skip, raw[skip : skip + nbytes]


def allocate_together(sizes: Sequence[int]) -> tuple[list[int], Block]:
    """One block is large enough for huge pages, which spare a stream of weights its page walks."""
    *starts, end = accumulate((size + -size % LINE for size in sizes), initial=0)
    block = allocate(end)
    return [block[0] + start for start in starts], block


class _Spares:
    """Blocks that values have given back, by size. They never outweigh those in use by much."""

    def __init__(self) -> None:
        self.blocks: dict[int, list[Block]] = {}
        self.spare = self.used = 0  # estimates, because threads race to count

    def take(self, nbytes: int) -> Block:
        self.used += nbytes
        try:
            block = self.blocks[nbytes].pop()
        except LookupError:
            return allocate(nbytes)
        self.spare -= nbytes
        return block

    def give(self, block: Block) -> None:
        nbytes = len(block[1])
        self.used -= nbytes
        self.spare += nbytes
        self.blocks.setdefault(nbytes, []).append(block)
        if self.spare > MIN_SPARE_BYTES + self.used or len(self.blocks) > 1024:
            self.blocks, self.spare = {}, 0


class Lease:
    """A block that is given back when the last value or array that uses it is gone."""

    __slots__ = ("block",)
    _spares = _Spares()

    def __init__(self, nbytes: int) -> None:
        self.block = self._spares.take(nbytes)

    def __del__(self) -> None:
        if hasattr(self, "block"):
            self._spares.give(self.block)

    def array(self, form: Form, writable: bool = False) -> NDArray[Any]:
        return np.asarray(_Exported(self, form, writable))


class _Exported:
    """NumPy keeps this object alive as the base of the array and of all its views."""

    def __init__(self, lease: Lease, form: Form, writable: bool) -> None:
        self.lease, dtype = lease, form.type.dtype
        self.__array_interface__ = {
            "version": 3,
            "shape": form.type.shape,
            "typestr": dtype.str,
            "data": (lease.block[0], not writable),
            "strides": form.strides and tuple(stride * dtype.itemsize for stride in form.strides),
        }


class Leased(Value):
    """A value in leased memory. Most go from kernel to kernel, so the array is made only when it is asked for."""

    __slots__ = ("lease",)

    def __init__(self, lease: Lease, form: Form) -> None:
        self.lease, self.form, self.address = lease, form, lease.block[0]
        self.serial, self.prepared = next_serial(), None

    def view(self) -> NDArray[Any]:
        """Quicker than `data`, but valid only while the value lives."""
        kind, strides = self.form.type, self.form.strides
        steps = strides and tuple(stride * kind.dtype.itemsize for stride in strides)
        return np.ndarray(kind.shape, kind.dtype, self.lease.block[1], 0, steps)

    def __getattr__(self, name: str) -> Any:
        if name != "data":
            raise AttributeError(name)
        self.data = self.lease.array(self.form)
        return self.data


def array_maker(form: Form) -> Callable[[], NDArray[Any]]:
    """Makes row-major arrays for a user."""
    if (nbytes := form.type.size * form.type.dtype.itemsize) < LARGE_BYTES:
        return partial(np.empty, form.type.shape, form.type.dtype)
    return lambda: Lease(nbytes).array(form, writable=True)


def array_address(array: NDArray[Any]) -> int:
    try:
        return addressof(c_char.from_buffer(array))  # type: ignore[arg-type]  # a third of the time
    except (TypeError, ValueError):
        return int(array.ctypes.data)


def address_of(value: Value) -> int:
    value.address = address = int(value.data.ctypes.data)
    return address


class Arenas:
    """Memory for the intermediate arrays of a run: one block for each run under way, shared by all plans that fit."""

    _alive: ClassVar["WeakValueDictionary[int, Arenas]"] = WeakValueDictionary()
    _lock = threading.Lock()

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.free: list[Block] = []

    @classmethod
    def holding(cls, nbytes: int) -> "Arenas":
        """Sizes are powers of two, so that similar plans share. Pages that are never touched cost nothing."""
        with cls._lock:
            if fitting := [arenas for size, arenas in cls._alive.items() if size >= nbytes]:
                return min(fitting, key=lambda arenas: arenas.nbytes)
            size = 1 << max(nbytes.bit_length(), 22) if nbytes < 1 << 30 else nbytes
            arenas = cls._alive[size] = cls(size)
            return arenas


def copied(array: NDArray[Any]) -> Leased:
    """A row-major copy of an array of numbers."""
    value = Leased(Lease(array.nbytes), form_of(array.shape, array.dtype))
    value.view()[...] = array
    return value
