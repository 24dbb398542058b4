"""One GPU: its stream, its memory, and the values in it.

All work goes to the default stream, in the order in which it is asked for. So memory can be given back, and used
again, while the work that reads it is still waiting.
"""

import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from minifw import tuning
from minifw.backends.values import Form, Value, form_of, next_serial
from minifw.refusals import require
from minifw.system.devices import CPU, Device
from minifw.system.locks import cached_property
from minifw.tensor_types import INT32, INT64, STRING, Array, ArrayModule, DType, Shape

ALIGNMENT = 64
"""Every value starts at a multiple of this, so that kernels and libraries can read whole vectors."""


def load_cupy() -> tuple[ArrayModule, int]:
    """CuPy and the number of GPUs, or a `RuntimeError` that says what is missing."""
    try:
        import cupy
        from cupy import cuda
    except ImportError as problem:
        raise RuntimeError(f"CuPy cannot be imported ({problem}); install minifw[cuda12] or minifw[cuda13]") from None
    try:
        return cupy, cuda.runtime.getDeviceCount()
    except cuda.runtime.CUDARuntimeError as problem:
        raise RuntimeError(f"CUDA finds no GPU ({problem})") from None


class Arena:
    """Memory for the intermediate arrays of a run. Runs take turns, so all plans on a GPU share one."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._nbytes = 0
        self._memory: Any = None

    def address(self, nbytes: int) -> int:
        if nbytes > self._nbytes:
            self._memory, self._nbytes = None, 0  # first, so that there is room for the larger one
            self._memory = self._cuda.alloc(nbytes)
            self._nbytes = nbytes
        return int(self._memory.ptr) if nbytes else 0


class _Copied(Value):
    """A value in memory that was allocated for it alone."""

    __slots__ = ()


def _may_be_read_on_host(array: NDArray[Any]) -> bool:
    """Ids, lengths and single numbers, which ragged kernels check."""
    return array.size == 1 or (array.dtype in (INT32, INT64) and array.nbytes <= tuning.GPU_HOST_COPY_BYTES)


class Gpu:
    def __init__(self, device: Device) -> None:
        self.device = device
        try:
            self.xp, count = load_cupy()
        except RuntimeError as problem:
            raise RuntimeError(f"cannot use {device}: {problem}") from None
        if not 0 <= device.number < count:
            raise RuntimeError(f"cannot use {device}: CUDA finds {count}, numbered from 0")
        self.cuda = self.xp.cuda
        self.lock = threading.RLock()
        """Held while a run queues its work, and while the libraries' handles are in use."""
        self._arena: weakref.ref[Arena] | None = None

    @cached_property
    def capture_stream(self) -> Any:
        """Graphs are captured apart from the default stream, so that they take in no other thread's work."""
        return self.cuda.Stream(non_blocking=True)

    def as_current(self) -> Any:
        """A context. Leaving it opens the GPU from before, so a thread that has opened none stays with this one."""
        device = self.cuda.Device(self.device.number)
        if not self.cuda.driver.ctxGetCurrent():
            device.use()
        return device

    @contextmanager
    def activate(self) -> Iterator[None]:
        with self.as_current(), self.cuda.Stream.null:
            yield

    def synchronize(self) -> None:
        with self.activate():
            self.cuda.Stream.null.synchronize()

    def adopt(self, array: Array) -> Value:
        return self._hold(array, copy=False)

    def upload(self, array: Array) -> Value:
        value = self._hold(array, copy=True)
        if isinstance(array, np.ndarray):  # which the caller may change as soon as this returns
            self.synchronize()
        return value

    def _hold(self, array: Array, copy: bool) -> Value:
        require(array.dtype != STRING, "strings cannot be on a GPU")
        foreign = isinstance(array, self.xp.ndarray) and array.device.id != self.device.number
        if foreign:  # the streams of two GPUs do not wait for each other
            with array.device, self.cuda.Stream.null as source:
                array = self.xp.asarray(array, order="C")
                source.synchronize()
        with self.activate():
            held = (self.xp.array if copy else self.xp.asarray)(array, order="C")
            held = held.copy() if held.data.ptr % ALIGNMENT else held
        if foreign:
            self.synchronize()
        value = (_Copied if copy else Value)(held, form_of(held.shape, held.dtype, self.device))
        value.address = held.data.ptr
        if isinstance(array, np.ndarray) and _may_be_read_on_host(array):
            value.prepared = {CPU: array.copy()}
        return value

    def is_unshared(self, value: Value) -> bool:
        """Every view of a CuPy array holds that array, as its base."""
        return isinstance(value, _Copied) and sys.getrefcount(value.data) == 2  # the value, and the argument

    def download(self, value: Value) -> NDArray[np.generic]:
        with self.activate():
            return np.asarray(value.data.get(order="C"))

    def on_host(self, value: Value) -> NDArray[Any]:
        """The elements of a value on this GPU, to read. Unless they came from the host, the first call waits."""
        if value.prepared is None:
            value.prepared = {CPU: self.download(value)}
        return cast(NDArray[Any], value.prepared[CPU])

    def arena(self) -> Arena:
        """It lives as long as a plan holds it."""
        with self.lock:
            arena = (self._arena and self._arena()) or Arena(self.cuda)
            self._arena = weakref.ref(arena)
            return arena

    def array(self, memory: Any, shape: Shape, dtype: DType, strides: Shape | None = None) -> Array:
        """A view of the memory that one of CuPy's pointers leads to. `strides` are in elements."""
        steps = None if strides is None else tuple(stride * dtype.itemsize for stride in strides)
        return self.xp.ndarray(shape, dtype, memory, steps)


class Placed(Value):
    """A result of a run, in the block that holds them all. Its array is made only when it is asked for."""

    __slots__ = ("_gpu", "_start", "block")

    def __init__(self, gpu: Gpu, block: Any, start: int, form: Form) -> None:
        self._gpu = gpu
        self.block = block
        self._start = start
        self.form = form
        self.address = block.ptr + start
        self.serial = next_serial()
        self.prepared = None

    def __getattr__(self, name: str) -> Any:
        if name != "data":
            raise AttributeError(name)
        kind = self.form.type
        self.data = self._gpu.array(self.block + self._start, kind.shape, kind.dtype, self.form.strides)
        return self.data
