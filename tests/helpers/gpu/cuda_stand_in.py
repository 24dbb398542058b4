"""The stand-in's `cupy.cuda`: two GPUs whose memory is the host's, with streams, events and graph capture.

Work runs as it is queued, unless its stream is being captured. Then it is recorded with the addresses of that moment,
and whatever waits, allocates, or goes to another stream is refused. New memory is full of NaN.
"""

import ctypes
import threading
import time
import weakref
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np

GPUS = 2
counts = Counter()
"""The launches, the graphs that were captured and replayed, and the waits that left the device without work."""


class CUDARuntimeError(RuntimeError):
    pass


runtime = SimpleNamespace(getDeviceCount=lambda: GPUS, CUDARuntimeError=CUDARuntimeError)


class _State(threading.local):
    def __init__(self):
        self.devices, self.streams, self.capture = [0], [], None
        self.opened = set()


_state = _State()


driver = SimpleNamespace(ctxGetCurrent=lambda: len(_state.opened))


def opened_gpus():
    """Those on which this thread has opened a context."""
    return _state.opened


def current_gpu():
    return _state.devices[-1]


def outside_capture(what):
    if _state.capture:
        _state.capture.broken = True
        raise CUDARuntimeError(f"cudaErrorStreamCaptureUnsupported: {what} while a stream is capturing")


def wait():
    outside_capture("a wait")
    counts["waits"] += 1
    Event.finished = Event.recorded


class Device:
    def __init__(self, number):
        assert 0 <= number < GPUS
        self.id = number

    def use(self):
        _state.devices[-1] = self.id
        _state.opened.add(self.id)

    def __enter__(self):
        _state.devices.append(self.id)
        self.use()
        return self

    def __exit__(self, *_):
        _state.devices.pop()
        Device(current_gpu()).use()


class Event:
    """The device is always a few events behind the host."""

    recorded = finished = 0

    def __init__(self):
        Event.recorded += 1
        self.number, self.time = Event.recorded, time.perf_counter()
        self.launches = counts["launches"]

    @property
    def done(self):
        return self.number <= max(Event.finished, Event.recorded - 3)

    def synchronize(self):
        if counts["launches"] == self.launches:
            wait()
        outside_capture("a wait")
        Event.finished = max(Event.finished, self.number)


def get_elapsed_time(start_event, end_event):
    if not end_event.done:
        raise CUDARuntimeError("cudaErrorNotReady")
    return (end_event.time - start_event.time) * 1000


class Graph:
    def __init__(self):
        self.work, self.broken, self.gpu = [], False, current_gpu()

    def launch(self):
        assert self.gpu == current_gpu()
        counts["replays"] += 1
        for work in self.work:
            queue(work)


_streams = weakref.WeakValueDictionary()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.non_blocking, self.graph = 0 if null else id(self), non_blocking, None
        _streams[self.ptr] = self

    def __enter__(self):
        _state.streams.append((current_gpu(), self))
        return self

    def __exit__(self, *_):
        _state.streams.pop()

    def synchronize(self):
        wait()

    def record(self):
        outside_capture("an event")
        return Event()

    def begin_capture(self):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        assert self.non_blocking, "work on the default stream, from any thread, would break this capture"
        self.graph = _state.capture = Graph()

    def end_capture(self):
        graph, self.graph, _state.capture = self.graph, None, None
        if graph.broken:
            raise CUDARuntimeError("cudaErrorStreamCaptureInvalidated")
        counts["captures"] += 1
        return graph


Stream.null = Stream(null=True)


def get_current_stream():
    return next((stream for gpu, stream in reversed(_state.streams) if gpu == current_gpu()), Stream.null)


def queue(work, stream=None):
    """Run a function without arguments, or record it."""
    stream = get_current_stream() if stream is None else _streams[stream]
    if stream.graph:
        stream.graph.work.append(work)
    else:
        outside_capture("work on another stream")
        counts["launches"] += 1
        work()


_live = {}  # the end and the GPU of each allocation, by its start
_pool = defaultdict(list)


def register(owner, start, nbytes, gpu):
    """Make the memory usable by kernels for as long as its owner lives."""
    if start not in _live:
        _live[start] = start + nbytes, gpu
        weakref.finalize(owner, _live.pop, start, None)


def memory_at(address, nbytes):
    """The bytes at an address, which must lie in one allocation on the current GPU."""
    found = [gpu for start, (end, gpu) in _live.copy().items() if start <= address and address + nbytes <= end]
    if current_gpu() not in found:
        raise CUDARuntimeError("cudaErrorIllegalAddress")
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


def strided_at(address, dtype, shape, strides):
    """An array in device memory, with strides in elements."""
    size = np.dtype(dtype).itemsize
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return np.ndarray(shape, dtype, memory_at(address, span * size), strides=[stride * size for stride in strides])


def aligned_bytes(nbytes):
    raw = np.empty(nbytes + 256, np.uint8)
    return raw[-raw.ctypes.data % 256 :][:nbytes]


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self.owner, self.device_id = ptr, size, owner, device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    def copy_from_device_async(self, src, size):
        target, source = self.ptr, src.ptr
        queue(lambda: np.copyto(memory_at(target, size), memory_at(source, size)))

    def copy_to_host_async(self, mem, size):
        outside_capture("a copy to the host")
        assert len(_pinned[mem]) >= size
        ctypes.memmove(mem, memory_at(self.ptr, size).ctypes.data, size)


def alloc(size):
    """Like CuPy's pool, it hands out again what was given back."""
    outside_capture("an allocation")
    spare = _pool[size, current_gpu()]
    block = spare.pop() if spare else aligned_bytes(size)
    block[:] = 255
    memory = UnownedMemory(block.ctypes.data, size, block, current_gpu())
    weakref.finalize(memory, spare.append, block)
    register(memory, memory.ptr, size, current_gpu())
    return MemoryPointer(memory, 0)


class PinnedMemoryPointer(bytearray):
    @property
    def ptr(self):
        return np.frombuffer(self, np.uint8).ctypes.data


_pinned = weakref.WeakValueDictionary()


def alloc_pinned_memory(size):
    memory = PinnedMemoryPointer(size)
    _pinned[memory.ptr] = memory
    return memory
