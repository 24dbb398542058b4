"""The GPU path: on the stand-in for CuPy, and on a real GPU where there is one."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import recordings
from helpers.gpu import cupy_stand_in

from minifw import core, workspace
from minifw.proto.caffe2_pb2 import CPU, CUDA
from minifw.testing.case import Case

X = np.array([[-1, 2], [3, -4]], np.float32)


def test_invalid_recordings_are_refused(cuda):
    def refusal(case, device):
        try:
            Case([case.op], case.inputs, [], device).run()
        except RuntimeError as problem:
            return str(problem)

    cases = recordings.load("invalid")
    refusals = [refusal(case, cuda) for case in cases]
    assert refusals == [refusal(case, core.DeviceOption(CPU)) for case in cases]
    assert sum(map(bool, refusals)) > len(cases) / 2


@pytest.mark.parametrize("created", [False, True])
def test_a_net_moves_between_devices(created, cuda):
    net = core.Net("both")
    with core.DeviceScope(cuda):
        y = net.CopyGPUToCPU(net.CopyCPUToGPU("X", "there").Relu([], "positive"), "back")
    net.Negative(y, "Y")
    ws = recordings.run(net.Proto().op, {"X": X}, "created" if created else "once")
    assert [str(ws.blobs[name].value.form.device) for name in ("positive", "back")] == ["GPU 0", "the CPU"]
    np.testing.assert_array_equal(ws.fetch("Y"), [[0, -2], [-3, 0]])


@pytest.mark.parametrize("given", [X.T, X[::-1].astype(">f4"), np.float64(3), np.zeros((0, 2), np.int8), X > 0])
def test_feeding_and_fetching_copy(given, cuda):
    given, kept = np.array(given), np.array(given)
    workspace.FeedBlob("X", given, cuda)
    given[...] = 0
    workspace.FetchBlob("X")[...] = 0
    fetched = workspace.FetchBlob("X")
    np.testing.assert_array_equal(fetched, kept.astype(kept.dtype.newbyteorder("=")), strict=True)
    assert fetched.flags.c_contiguous


class Foreign:
    """An array of some other library, which offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("wrap", [lambda array: array, Foreign])
def test_arrays_of_a_gpu_are_fed_and_fetched_as_copies(wrap, cuda):
    import cupy

    given = cupy.array(X).T
    workspace.FeedBlob("there", wrap(given), cuda)
    workspace.FeedBlob("here", wrap(given))
    workspace.FeedBlob("from the host", wrap(X.T), cuda)
    given[...] = 0
    workspace.FetchBlob("there", on_device=True)[...] = 0
    for name in ("there", "from the host"):
        fetched = workspace.FetchBlob(name, on_device=True)
        assert isinstance(fetched, cupy.ndarray) and fetched.flags.c_contiguous
        np.testing.assert_array_equal(fetched.get(), X.T, strict=True)
    np.testing.assert_array_equal(workspace.FetchBlob("here", on_device=True), X.T, strict=True)
    with pytest.raises(RuntimeError, match="'absent' does not exist"):
        workspace.FetchBlob("absent", on_device=True)


def test_a_view_that_is_not_aligned_reaches_a_vector_kernel(cuda):
    x = np.arange(9, dtype="f")
    workspace.FeedBlob("X", x, cuda)
    workspace.RunOperatorOnce(core.CreateOperator("Slice", "X", "tail", starts=[1], ends=[-1], device_option=cuda))
    workspace.RunOperatorOnce(core.CreateOperator("Sqr", "tail", "Y", device_option=cuda, engine="FUSED"))
    np.testing.assert_array_equal(workspace.FetchBlob("Y"), x[1:] ** 2)


def test_a_blob_on_the_other_device_is_refused(cuda):
    workspace.FeedBlob("host", X)
    workspace.FeedBlob("device", X, cuda)
    with pytest.raises(RuntimeError, match="'host' is on the CPU but is needed on GPU 0; use CopyCPUToGPU"):
        workspace.RunOperatorOnce(core.CreateOperator("Relu", "host", "Y", device_option=cuda))
    with pytest.raises(RuntimeError, match="'device' is on GPU 0 but is needed on the CPU; use CopyGPUToCPU"):
        workspace.RunOperatorOnce(core.CreateOperator("Relu", "device", "Y"))


@pytest.mark.gpu_emulated
def test_each_gpu_does_its_own_work(use_cupy):
    use_cupy(cupy_stand_in)
    first, second = core.DeviceOption(CUDA, 0), core.DeviceOption(CUDA, 1)
    ws = workspace.Workspace()
    ws.feed("X", X, first)
    with pytest.raises(RuntimeError, match="on GPU 0 but is needed on GPU 1; use Copy"):
        ws.run(core.CreateOperator("Relu", "X", "Y", device_option=second))
    ws.run(core.CreateOperator("Copy", "X", "moved", device_option=second))
    ws.run(core.CreateOperator("Relu", "moved", "positive", device_option=second, engine="FUSED"))
    ws.feed("identity", np.eye(2, dtype="f"), second)
    ws.run(core.CreateOperator("MatMul", ["positive", "identity"], "Y", device_option=second, engine="CUBLAS"))
    assert ws.blobs["Y"].value.data.device.id == 1
    np.testing.assert_array_equal(ws.fetch("Y"), [[0, 2], [3, 0]])


@pytest.mark.gpu_emulated
def test_a_thread_opens_no_gpu_but_those_that_it_uses(use_cupy):
    def work(first):
        if first is not None:
            cupy_stand_in.cuda.Device(first).use()
        ws = recordings.run(
            [core.CreateOperator("Relu", "X", "Y")], {"X": X}, "created", device=core.DeviceOption(CUDA, 1)
        )
        ws.fetch("Y")
        return cupy_stand_in.cuda.opened_gpus(), cupy_stand_in.cuda.current_gpu()

    use_cupy(cupy_stand_in)
    for first, expected in [(None, ({1}, 1)), (0, ({0, 1}, 0))]:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(work, first).result() == expected


HUGE = 2**62 + 1
NANS = np.float32([1, 9, *[np.nan] * 5000])


@pytest.mark.parametrize("way", recordings.WAYS)
@pytest.mark.parametrize(
    ("kind", "inputs", "expected"),
    [
        ("Div", [np.int64([3 * 2**60 + 3, -HUGE]), np.int64([3, 1])], np.int64([2**60 + 1, -HUGE])),
        ("Pow", [np.int32([9, 49, 81, 10, 3]), np.float32([0.5, 1.5, 0.25, 0.5, 19])], np.int32([3, 343, 3, 3, 3**19])),
        ("SparseToDense", [np.int32([0, 0]), np.int8([-100, 7])], np.int8([-93])),
        ("ArgMax", [NANS], np.int64([2])),
        *(
            ("SparseToDense", [np.int32([2, 0, 2]), np.array([5, 6, 7], dtype)], np.array([6, 0, 12], dtype))
            for dtype in ("i1", "u1", "i2", "u2", "i8")
        ),
    ],
)
def test_where_cupy_differs_from_numpy(kind, inputs, expected, way, cuda):
    named = dict(zip("AB", inputs, strict=False))
    ws = recordings.run([core.CreateOperator(kind, [*named], "Y")], named, way, device=cuda)
    np.testing.assert_array_equal(ws.fetch("Y"), expected, strict=True)


def _no_driver():
    raise OSError("cudaErrorInsufficientDriver")


NO_DRIVER = SimpleNamespace(
    cuda=SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=_no_driver, CUDARuntimeError=OSError))
)


@pytest.mark.parametrize(
    ("cupy", "number", "count", "message"),
    [
        (None, 0, 0, r"cannot use GPU 0: CuPy cannot be imported .* install minifw\[cuda12\]"),
        (NO_DRIVER, 0, 0, r"cannot use GPU 0: CUDA finds no GPU \(cudaErrorInsufficientDriver\)"),
        (cupy_stand_in, 2, 2, "cannot use GPU 2: CUDA finds 2"),
    ],
)
def test_a_missing_gpu_is_an_error_and_nothing_runs(cupy, number, count, message, use_cupy):
    use_cupy(cupy)
    device = core.DeviceOption(CUDA, number)
    fill = core.CreateOperator("ConstantFill", [], "Y", shape=[2], device_option=device)
    assert workspace.NumCudaDevices() == count
    for attempt in (
        lambda ws: ws.feed("Y", X, device),
        lambda ws: ws.run(fill),
        lambda ws: recordings.run([fill], {}, "created", ws),
    ):
        with pytest.raises(RuntimeError, match=message):
            attempt(ws := workspace.Workspace())
        assert not any(blob.content for blob in ws.blobs.values())


def test_strings_are_refused_only_where_they_would_have_to_be_on_the_gpu(cuda, ws, tmp_path):
    ws.feed("words", words := np.array([b"a", b"b"], object))
    ws.run(core.CreateOperator("Save", "words", [], db=str(tmp_path / "db"), absolute_path=1, device_option=cuda))
    (other := workspace.Workspace()).run(core.CreateOperator("Load", [], "words", db=str(tmp_path / "db")))
    np.testing.assert_array_equal(other.fetch("words"), words)
    with pytest.raises(RuntimeError, match="'words' holds strings, which cannot be on a GPU"):
        ws.run(core.CreateOperator("Alias", "words", "other", device_option=cuda))
