"""Named blobs and running nets."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from minifw.core import GlobalInit
from minifw.core.scope import CurrentNameScope as GetNameScope
from minifw.proto.caffe2_pb2 import CUDA as GpuDeviceType
from minifw.workspace.blob import Blob
from minifw.workspace.current import CurrentWorkspace, SwitchWorkspace, WorkspaceGuard, Workspaces
from minifw.workspace.functions import (
    BenchmarkNet,
    Blobs,
    CreateBlob,
    CreateNet,
    Explain,
    FeedBlob,
    FetchBlob,
    FetchBlobs,
    HasBlob,
    InferShapesAndTypes,
    NumCudaDevices,
    RegisteredOperators,
    ResetBlob,
    ResetWorkspace,
    RootFolder,
    RunNet,
    RunNetOnce,
    RunOperatorOnce,
    RunOperatorsOnce,
    RunPlan,
    blobs,
)
from minifw.workspace.predictor import Predictor
from minifw.workspace.serialization import DeserializeBlob, SerializeBlob
from minifw.workspace.workspace import Workspace

if TYPE_CHECKING:
    from minifw.backends.cpu.threads import get_num_threads, set_num_threads

__all__ = [
    "BenchmarkNet", "Blobs", "C", "CreateBlob", "CreateNet", "CurrentWorkspace", "DeserializeBlob", "Explain",
    "FeedBlob", "FetchBlob", "FetchBlobs", "GetNameScope", "GlobalInit", "GpuDeviceType", "HasBlob",
    "InferShapesAndTypes", "NumCudaDevices", "NumGpuDevices", "Predictor", "RegisteredOperators", "ResetBlob",
    "ResetWorkspace", "RootFolder", "RunNet", "RunNetOnce", "RunOperatorOnce", "RunOperatorsOnce", "RunPlan",
    "SerializeBlob", "SwitchWorkspace", "Workspace", "WorkspaceGuard", "Workspaces", "blobs", "get_num_threads",
    "has_hip_support", "set_num_threads",
]  # fmt: skip

C = SimpleNamespace(Workspace=Workspace, Blob=Blob)
"""The classes that Caffe2 kept in its C++ extension."""

NumGpuDevices = NumCudaDevices
has_hip_support = False


def __getattr__(name: str) -> Any:
    """Names that are looked up on demand, because CuPy and the kernel language are slow to import."""
    if name in ("has_gpu_support", "has_cuda_support"):
        return NumCudaDevices() > 0
    if name in ("get_num_threads", "set_num_threads"):
        from minifw.backends.cpu import threads

        return getattr(threads, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
