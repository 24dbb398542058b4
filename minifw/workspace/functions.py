"""Caffe2's functions, which act on the calling thread's current workspace."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from minifw.core.reference import blob_name
from minifw.core.scope import CurrentDeviceScope
from minifw.ops.quantized.int8.tensors import Int8Tensor
from minifw.ops.schema import REGISTRY
from minifw.proto.caffe2_pb2 import DeviceOption, OperatorDef, PlanDef, TensorProto
from minifw.proto.precision import Precision
from minifw.proto.tensors import data_type_of, dtype_of
from minifw.refusals import leniency, warn_user
from minifw.tensor_types import OPAQUE, TensorType
from minifw.workspace import benchmarking
from minifw.workspace.current import current
from minifw.workspace.explaining import Explanation, explain, infer_types
from minifw.workspace.workspace import as_message, as_net


def FeedBlob(name: Any, arr: Any, device_option: DeviceOption | None = None) -> bool:
    """Store a copy of an array, a number, a list, a string or an `Int8Tensor`, by default on the scope's device."""
    current.ws.feed(name, arr, CurrentDeviceScope() if device_option is None else device_option)
    return True


def FetchBlob(name: Any, on_device: bool = False) -> Any:
    """A NumPy copy of a tensor, or the bytes of a string. With `on_device`, a tensor on a GPU gives a CuPy copy."""
    if leniency.is_on and HasBlob(name) and not current.ws.has_value(text := blob_name(name)):
        warn_user(f"blob {text!r} has no value yet. As in Caffe2, fetching it gives a description")
        return f"{text}, a blob that is uninitialized".encode()
    ws = current.ws
    content = ws.blobs[name].fetch(on_device) if on_device and ws.has_blob(name) else ws.fetch(name)
    if isinstance(content, Int8Tensor):
        raise TypeError(f"blob {blob_name(name)!r} is an Int8 blob; use FetchInt8Blob or FetchInt8BlobRealVal")
    return content


def FetchInt8Blob(name: Any) -> Int8Tensor:
    """A copy of an Int8 blob's integers, with their scale and zero point."""
    return current.ws.fetch_int8_blob(name)


def FetchInt8BlobRealVal(name: Any) -> Any:
    """The float32 numbers that an Int8 blob stands for."""
    return FetchInt8Blob(name).real_values()


def FetchBlobs(names: Iterable[Any]) -> list[Any]:
    return list(map(FetchBlob, names))


def HasBlob(name: Any) -> bool:
    return current.ws.has_blob(name)


def Blobs() -> list[str]:
    return current.ws.names()


def CreateBlob(name: Any) -> bool:
    current.ws.create_blob(name)
    return True


def ResetBlob(name: Any) -> None:
    """Free a blob's value."""
    current.ws.blobs[name].content = None


class _Arrays(MutableMapping[str, Any]):
    """`workspace.blobs`, in which reading fetches and assigning feeds."""

    def __getitem__(self, name: str) -> Any:
        return current.ws.blobs[name].fetch()

    def __setitem__(self, name: str, value: Any) -> None:
        FeedBlob(name, value)

    def __delitem__(self, name: str) -> None:
        if not current.ws.remove_blob(name):
            raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return HasBlob(name)

    def __iter__(self) -> Iterator[str]:
        return iter(Blobs())

    def __len__(self) -> int:
        return len(Blobs())


blobs = _Arrays()


def ResetWorkspace(root_folder: str | None = None) -> bool:
    """Forget the current workspace's blobs and nets. Operators then find relative paths in `root_folder`."""
    current.ws.reset()
    if root_folder is not None:
        os.makedirs(root_folder, exist_ok=True)
        current.ws.root_folder = os.fspath(root_folder)
    return True


def RootFolder() -> str:
    return current.ws.root_folder


def RegisteredOperators() -> list[str]:
    return sorted(REGISTRY)


def RunOperatorOnce(operator: Any) -> bool:
    current.ws.one_off(as_message(operator, OperatorDef)).run()
    return True


def RunOperatorsOnce(operators: Iterable[Any]) -> bool:
    return all(map(RunOperatorOnce, operators))


def RunNetOnce(net: Any) -> bool:
    current.ws.one_off(net).run()
    return True


def CreateNet(
    net: Any, overwrite: bool = False, input_blobs: Iterable[Any] | None = None, precision: Precision | None = None
) -> bool:
    """Check a net and keep it for `RunNet`. Its inputs must exist; those in `input_blobs` may be fed later.

    With `precision` "bfloat16", its products may round their factors to that.
    """
    for name in input_blobs or ():
        CreateBlob(name)
    current.ws.create_net(net, overwrite, precision)
    return True


def RunNet(name: Any, num_iter: int = 1, allow_fail: bool = False) -> bool:
    """Run a created net. With `allow_fail`, a failure is logged and gives False."""
    net = current.ws.created_net(name)
    try:
        for _ in range(num_iter):
            net.run()
    except RuntimeError as problem:
        if not allow_fail:
            raise
        logging.getLogger("minifw").warning("%s", problem)
        return False
    return True


def RunPlan(plan_or_step: Any) -> bool:
    current.ws.run(PlanDef.FromString(plan_or_step) if isinstance(plan_or_step, bytes) else plan_or_step)
    return True


def Explain(net: Any, created: bool | None = None) -> Explanation:
    """The stages that running a net or an operator would take, as a list that prints as a table."""
    return explain(current.ws, net, created)


def BenchmarkNet(name: Any, warmup_runs: int = 1, main_runs: int = 10, run_individual: bool = False) -> list[float]:
    """Print a created net's timings, and return milliseconds: per run, then for each operator.

    The operators' times are zero without `run_individual`.
    """
    if warmup_runs < 0 or main_runs < 1:
        raise ValueError(f"a benchmark needs warmup_runs >= 0 and main_runs >= 1; got {warmup_runs} and {main_runs}")
    net = current.ws.created_net(name)
    RunNet(name, warmup_runs)
    seconds = benchmarking.seconds_per_run(net, main_runs)
    print(f"Milliseconds per iter: {1000 * seconds:.6g}. Iters per second: {1 / seconds:.6g}")
    stages = benchmarking.profile(net, main_runs) if run_individual else Explanation()
    if stages:
        print(stages)
    return [1000 * part for part in (seconds, *benchmarking.seconds_per_operator(net, stages))]


def InferShapesAndTypes(
    nets: Iterable[Any],
    blob_dimensions: Mapping[Any, Sequence[int]] | None = None,
    nets_proto: bool = False,
    blob_types: Mapping[Any, int] | None = None,
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """Each blob's shape and `DataType` after the nets, by the shape rules alone.

    The inputs are the workspace's blobs, or else those in `blob_dimensions`, float32 unless `blob_types` differs.
    """
    if blob_dimensions is None:
        tensors = (blob.tensor(with_elements=True) for blob in current.ws.blobs.values())
        given = {x.name: x.type for x in tensors if x}
    else:
        given = {
            blob_name(name): TensorType(
                tuple(map(int, shape)), dtype_of((blob_types or {}).get(name, TensorProto.FLOAT))
            )
            for name, shape in blob_dimensions.items()
        }
    inferred = infer_types((op for net in nets for op in as_net(net).op), given)
    types = {name: x for name, x in inferred.items() if x != OPAQUE}
    return {name: list(x.shape) for name, x in types.items()}, {
        name: data_type_of(x.dtype) for name, x in types.items()
    }
