"""The stand-in refuses what CuPy refuses, and offers nothing that CuPy lacks."""

import numpy as np
import pytest
from helpers.gpu import cupy_stand_in as cp

from minifw.backends.cuda.threads import Threads, thread
from minifw.backends.registry import backend_for
from minifw.codegen.kernel import Buffer, kernel
from minifw.system.devices import Device
from minifw.tensor_types import FLOAT32

pytestmark = pytest.mark.gpu_emulated


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x + np.ones(3),
        lambda x: np.ones(3) * x,
        lambda x: x @ np.ones(3),
        lambda x: cp.maximum(x, [1, 2, 3]),
        lambda x: cp.where(x > 0, x, np.zeros(3)),
        lambda x: cp.concatenate([x, np.ones(3)]),
        lambda x: cp.sum([1, 2]),
        lambda x: x.__setitem__(slice(None), np.ones(3)),
        lambda x: np.asarray(x),
        lambda x: np.zeros(3).__setitem__(slice(None), x),
        lambda x: range(x[0].astype(int)),
        lambda x: x.max(initial=0),
        lambda x: cp.add(x, x, where=x > 0),
        lambda x: x.setflags(write=False),
        lambda x: cp.errstate,
        lambda x: cp.asarray(np.array([b"text"], object)),
    ],
)
def test_misuse_is_refused(misuse):
    with pytest.raises(
        (TypeError, AttributeError, ValueError), match=r"nsupported|conversion|CuPy|no attr|keyword|integer"
    ):
        misuse(cp.ones(3))


def test_arrays_stay_on_their_gpu():
    x = cp.ones(3)
    with cp.cuda.Device(1):
        assert (cp.asarray(x) + 1).device.id == 1
        with pytest.raises(ValueError, match="is on GPU 0"):
            x + 1


def test_an_index_that_cupy_would_wrap_fails_the_test():
    with pytest.raises(pytest.fail.Exception, match="wrap"):
        cp.ones(3)[cp.asarray([3])]


def test_a_reduction_stays_on_the_gpu():
    total = (np.float32(2) * cp.ones(3, cp.float32)).sum()
    assert (type(total), total.dtype, total.get()) == (cp.ndarray, np.float32, 6)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x.get(),
        lambda x: x @ x,
        lambda x: float(x[0]),
        lambda x: cp.asarray([1.0]),
        lambda x: cp.cuda.alloc(8),
        lambda x: cp.cuda.get_current_stream().synchronize(),
        lambda x: cp.cuda.queue(print, cp.cuda.Stream.null.ptr),
    ],
)
def test_a_capture_refuses_what_waits_or_allocates_and_is_then_void(misuse):
    x = cp.ones(3)
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="CaptureUnsupported"):
            misuse(x)
        with pytest.raises(RuntimeError, match="CaptureInvalidated"):
            stream.end_capture()


def test_a_graph_runs_only_when_launched_and_keeps_its_addresses():
    source, target = cp.ones(3), cp.zeros(3)
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        target.data.copy_from_device_async(source.data, source.nbytes)
        graph = stream.end_capture()
    assert target.tolist() == [0, 0, 0]
    graph.launch()
    assert target.tolist() == [1, 1, 1]
    del source
    with pytest.raises(RuntimeError, match="IllegalAddress"):
        graph.launch()


@kernel
def shift(by, lanes, threads, *, x):
    for [i] in thread([threads]):
        (x + i * lanes).store((x + i * lanes + by).load(lanes))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0, 1, 9), "outside its buffer"), ((1, 4, 1), "not aligned"), ((1, 1, 7), "order of its threads")],
)
def test_a_faulty_kernel_fails_the_test(arguments, message, use_cupy):
    use_cupy(cp)
    x, gpu = cp.arange(16, dtype=FLOAT32), backend_for(Device("cuda"))
    at = Buffer(8 * FLOAT32.itemsize).pointer(FLOAT32)
    Threads(gpu, shift(4, 4, 1, x=at))([x.data.ptr])
    assert x.tolist()[:8] == [4, 5, 6, 7] * 2
    with pytest.raises(pytest.fail.Exception, match=message):
        Threads(gpu, shift(*arguments, x=at).over(arguments[-1]))([x.data.ptr])


def test_real_cupy_has_every_name():
    real = pytest.importorskip("cupy")
    assert [name for name in f"{cp.FROM_HOST} {cp.ON_DEVICE} {cp.AS_IN_NUMPY}".split() if not hasattr(real, name)] == []
    operators = [name for name, value in vars(cp.ndarray).items() if name[:2] == "__" and callable(value)]
    members = {*cp.METHODS.split(), *cp.ATTRIBUTES.split(), *operators} - {"__getattr__"}
    used = (
        "Device MemoryPointer Module Stream UnownedMemory alloc alloc_pinned_memory get_current_stream get_elapsed_time"
    )
    assert [name for name in used.split() if not hasattr(real.cuda, name)] == []
    assert hasattr(real.cuda.driver, "ctxGetCurrent")
    for kind in ("Device", "Event", "Graph", "MemoryPointer", "Module", "Stream"):
        methods = {name for name, x in vars(getattr(cp.cuda, kind)).items() if name[0] != "_" and callable(x)}
        assert methods <= {*dir(getattr(real.cuda, kind))}
    assert [name for name in members if not hasattr(real.ndarray, name)] == []
