import importlib
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import fallbacks
from helpers.gpu import GPUS, cupy_stand_in, gpu_emulator
from hypothesis import HealthCheck, settings

from minifw import core, refusals, workspace
from minifw.backends import registry
from minifw.backends.cpu.threads import _stop_workers
from minifw.backends.registry import gpu_count
from minifw.ops.io import python_functions
from minifw.proto import caffe2_pb2
from minifw.proto.caffe2_pb2 import CUDA
from minifw.system import cores
from minifw.system.devices import CPU
from minifw.system.threads import MAX_THREADS
from minifw.workspace.workspace import _one_off_parts

SHARED = Path(os.environ.get("MINIFW_SHARED") or Path(__file__).resolve().parents[2] / "shared")
"""Other people's work, which is not part of this repository: Caffe2's own tests, and nets from its model zoo."""

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=1000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip(f"needs Caffe2's own tests and model zoo; {SHARED} is absent, and MINIFW_SHARED can name another")
    return SHARED


@pytest.fixture
def ws():
    """An empty workspace, which is the current one during the test."""
    with workspace.WorkspaceGuard(fresh := workspace.Workspace()):
        yield fresh


@pytest.fixture
def set_threads():
    """As on a machine with any number of processors."""
    before = workspace.get_num_threads()
    with mock.patch.object(cores, "available_processors", return_value=MAX_THREADS):
        yield workspace.set_num_threads
    workspace.set_num_threads(before)
    _stop_workers()  # later plans would have scratch memory for all of them


@pytest.fixture(autouse=True)
def only_named_fallbacks(request):
    """A test fails if an operator that it means to compile stays on its definition, for a reason that is not named."""
    reasons = [reason for mark in request.node.iter_markers("falls_back") for reason in mark.args]
    with fallbacks.only_named(*reasons):
        yield


@pytest.fixture(autouse=True)
def strict_again():
    """`compat.install()` makes minifw lenient until the end of the test that calls it."""
    yield
    refusals.leniency.is_on = False


def pytest_runtest_setup(item):
    """While a function is parked, each `ResetWorkspace` walks the heap, which PyTorch's libraries make large."""
    python_functions._permanent.update(python_functions._parked)
    python_functions._parked.clear()
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs a GPU")


def pytest_runtest_teardown(item):
    """After a fault on a GPU, CUDA refuses all that the process asks. So it ends, and xdist starts another."""
    if item.get_closest_marker("gpu") and gpu_count() and "PYTEST_XDIST_WORKER" in os.environ:
        runtime = importlib.import_module("cupy_backends.cuda.api.runtime")
        try:
            runtime.deviceSynchronize()
        except runtime.CUDARuntimeError:
            os._exit(1)


def _forget_gpus():
    """Drop whatever refers to a GPU's back end. The CPU's stays, because it owns threads."""
    workspace.ResetWorkspace()
    _one_off_parts.cache_clear()
    with mock.patch.object(registry, "CpuBackend", return_value=registry.backend_for(CPU)):
        registry.backend_for.cache_clear()
        registry.backend_for(CPU)


@pytest.fixture
def use_cupy(monkeypatch):
    """A function that makes a module this test's `cupy`. With None, CuPy is not installed. Nor is cuDNN."""

    def use(module):
        monkeypatch.setitem(sys.modules, "cupy", module)
        monkeypatch.setitem(sys.modules, "cudnn", None)

    _forget_gpus()
    cupy_stand_in.cuda.Device(0).use()
    yield use
    _forget_gpus()
    gpu_emulator.assemble()


@pytest.fixture(params=GPUS)
def cuda(request, use_cupy):
    """The device option of GPU 0."""
    if request.param == "stand-in":
        use_cupy(cupy_stand_in)
    return core.DeviceOption(CUDA)


@pytest.fixture
def emulated(cuda):
    return sys.modules.get("cupy") is cupy_stand_in


@pytest.fixture(params=["cpu", *GPUS])
def device(request, use_cupy):
    """Like `cuda`, and first on the CPU."""
    if request.param == "stand-in":
        use_cupy(cupy_stand_in)
    return core.DeviceOption(caffe2_pb2.CPU if request.param == "cpu" else CUDA)
