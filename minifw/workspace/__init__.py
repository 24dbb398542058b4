"""Named blobs and running nets."""

from types import SimpleNamespace
from typing import Any

from minifw import core
from minifw.core import GlobalInit
from minifw.core.scope import CurrentNameScope as GetNameScope
from minifw.ops.quantized.int8.tensors import Int8Tensor
from minifw.proto.caffe2_pb2 import CUDA as GpuDeviceType
from minifw.system.threads import get_num_threads, set_num_threads
from minifw.workspace.background import RunPlanInBackground
from minifw.workspace.blob import Blob
from minifw.workspace.costs import GetBlobSizeBytes, GetOperatorCost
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
    FetchInt8Blob,
    FetchInt8BlobRealVal,
    HasBlob,
    InferShapesAndTypes,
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
from minifw.workspace.immediate import (
    FeedImmediate,
    FetchImmediate,
    ImmediateBlobs,
    IsImmediate,
    StartImmediate,
    StopImmediate,
)
from minifw.workspace.machine import GetCUDAVersion, GetCuDNNVersion, GetGpuPeerAccessPattern, NumCudaDevices
from minifw.workspace.predictor import Predictor
from minifw.workspace.serialization import DeserializeBlob, SerializeBlob, StringifyProto
from minifw.workspace.transforms import ApplyTransform, ApplyTransformIfFaster
from minifw.workspace.workspace import GetNetName, Workspace

__all__ = [
    "ApplyTransform", "ApplyTransformIfFaster", "BenchmarkNet", "Blobs", "C", "CreateBlob", "CreateNet",
    "CurrentWorkspace", "DeserializeBlob", "Explain", "FeedBlob", "FeedImmediate", "FetchBlob", "FetchBlobs",
    "FetchImmediate", "FetchInt8Blob", "FetchInt8BlobRealVal", "GetBlobSizeBytes", "GetCUDAVersion", "GetCuDNNVersion",
    "GetGpuPeerAccessPattern", "GetNameScope", "GetNetName", "GetOperatorCost", "GlobalInit", "GpuDeviceType",
    "HasBlob", "ImmediateBlobs", "InferShapesAndTypes", "Int8Tensor", "IsImmediate", "NumCudaDevices", "NumGpuDevices",
    "Predictor", "RegisteredOperators", "ResetBlob", "ResetWorkspace", "RootFolder", "RunNet", "RunNetOnce",
    "RunOperatorOnce", "RunOperatorsOnce", "RunPlan", "RunPlanInBackground", "SerializeBlob", "StartImmediate",
    "StopImmediate", "StringifyProto", "SwitchWorkspace", "Workspace", "WorkspaceGuard", "Workspaces", "blobs",
    "get_num_threads", "has_fbgemm", "has_hip_support", "set_num_threads",
]  # fmt: skip

C = SimpleNamespace(**vars(core.C), Workspace=Workspace, Blob=Blob, has_mkldnn=False, use_mkldnn=False)
"""What Caffe2 kept in its C++ extension."""

NumGpuDevices = NumCudaDevices
has_hip_support = has_fbgemm = False


def __getattr__(name: str) -> Any:
    """Names that are looked up on demand, because CuPy is slow to import."""
    if name in ("has_gpu_support", "has_cuda_support"):
        return NumCudaDevices() > 0
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
