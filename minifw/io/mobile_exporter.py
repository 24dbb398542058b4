"""A trained model as two nets: one that fills the weights with their values, and one that predicts."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from minifw.core.reference import blob_name
from minifw.ops.quantized.int8.tensors import Int8Tensor
from minifw.proto.arguments import make_argument
from minifw.proto.caffe2_pb2 import NetDef, OperatorDef
from minifw.proto.declarations import FREE, declare_inputs
from minifw.proto.nets import read_net
from minifw.proto.tensors import data_type_of
from minifw.refusals import listed
from minifw.tensor_types import TensorType
from minifw.workspace.current import current
from minifw.workspace.model import needed_blobs, results, weight_blobs
from minifw.workspace.workspace import Workspace, as_net

_FILLS = {"float32": "", "int32": "Int", "int64": "Int64", "bool": "Bool", "object": "String"}


def make_op(kind: str, inputs: Iterable[str], outputs: Iterable[str], /, **arguments: Any) -> OperatorDef:
    """An operator with exactly these names, whatever name scope and device scope are open."""
    op = OperatorDef(type=kind, input=inputs, output=outputs)
    op.arg.extend(make_argument(name, value) for name, value in arguments.items() if value is not None)
    return op


def _double_fills(name: str, x: Any) -> list[OperatorDef]:
    """An argument holds only float32, so a float64 is stored as the sum of up to three of those."""
    if (np.isfinite(x) & (abs(x) > np.finfo("f4").max)).any():
        raise ValueError(f"blob {name!r} exceeds the range of float32, so a net cannot hold it; use a minidb file")
    ops = [make_op("GivenTensorDoubleFill", [], [name], shape=x.shape, values=x)]
    x = np.where(np.isfinite(x), x, 0)
    while len(ops) < 5 and (x := np.asarray(x - x.astype("f4"))).any():
        ops.append(make_op("GivenTensorDoubleFill", [], [rest := f"{name}/low_bits"], shape=x.shape, values=x))
        ops.append(make_op("Add", [name, rest], [name]))
    return ops


def _int8_fill(name: str, x: Int8Tensor) -> OperatorDef:
    are_bytes = x.data.dtype == np.uint8
    kind = "Int8GivenTensorFill" if are_bytes else "Int8GivenIntTensorFill"
    values = x.data.tobytes() if are_bytes else x.data
    return make_op(
        kind, [], [name], shape=x.data.shape, values=values, Y_scale=float(x.scale), Y_zero_point=x.zero_point
    )


def _fills(name: str, x: Any) -> list[OperatorDef]:
    if isinstance(x, Int8Tensor):
        return [_int8_fill(name, x)]
    if not isinstance(x, np.ndarray):
        raise ValueError(f"blob {name!r} is not a tensor, so a net cannot hold it")
    if x.dtype == np.float64:
        return _double_fills(name, x)
    if x.dtype == np.uint8:
        return [make_op("GivenTensorByteStringToUInt8Fill", [], [name], shape=x.shape, values=[x.tobytes()])]
    if x.dtype.name in _FILLS:
        return [make_op(f"GivenTensor{_FILLS[x.dtype.name]}Fill", [], [name], shape=x.shape, values=x)]
    if x.dtype == np.int8:  # as integers, a negative one would take ten bytes
        bits = f"{name}/bits"
        return [*_fills(bits, x.view(np.uint8)), make_op("Cast", [bits], [name], to=data_type_of(x.dtype))]
    wide = f"{name}/wide"
    if x.dtype == np.float16:  # Caffe2 cannot Cast to it
        return [*_fills(wide, x.astype("f4")), make_op("FloatToHalf", [wide], [name])]
    return [*_fills(wide, x.astype("i4")), make_op("Cast", [wide], [name], to=data_type_of(x.dtype))]


def add_tensor(net: NetDef, name: Any, blob: Any) -> None:
    """Append operators that fill a blob with an array or an `Int8Tensor`."""
    net.op.extend(_fills(blob_name(name), blob))


def fetch_all(ws: Workspace, names: Iterable[str]) -> dict[str, Any]:
    """The blobs that a model needs, or an error that lists those that are missing."""
    if missing := [name for name in dict.fromkeys(names) if not ws.has_blob(name)]:
        raise RuntimeError(f"the model needs {listed(missing)}, which the workspace does not have")
    return {name: ws.fetch(name) for name in names}


def any_batch(x: TensorType) -> TensorType:
    return TensorType((FREE, *x.shape[1:]), x.dtype) if x.ndim > 1 else x


def current_type(ws: Workspace, name: str) -> TensorType | None:
    """The type of the tensor that a blob holds, if there is one."""
    blob = ws.find(name)
    return x.form.type if blob and blob.is_tensor() and (x := blob.tensor()) else None


def assemble(net: NetDef, weights: Mapping[str, Any], inputs: Mapping[str, TensorType | None]) -> tuple[NetDef, NetDef]:
    """The init net and the predict net for a net with these weights and inputs."""
    init_net, predict_net = NetDef(name=f"{net.name}_init"), as_net(net)
    for name, x in weights.items():
        add_tensor(init_net, name, x)
    # CreateNet wants every input to exist, so scripts count on a placeholder.
    init_net.op.extend(make_op("GivenTensorFill", [], [name], shape=[1, 1], values=[0.0]) for name in inputs)
    predict_net.external_output[:] = results(net)
    predict_net.external_input[:] = [*inputs, *(name for name in needed_blobs(net) if name not in inputs)]
    declare_inputs(predict_net, inputs)
    return init_net, predict_net


def Export(
    workspace: Any, net: Any, params: Iterable[Any], inputs: Iterable[Any] | None = None
) -> tuple[NetDef, NetDef]:
    """An init net with the current values of every blob that `net` needs but for its inputs, and a predict net.

    `workspace` is the module or a `Workspace`. By default the inputs are the blobs that are not in `params` and that no
    operator takes as weights or statistics.
    """
    ws, net = workspace if isinstance(workspace, Workspace) else current.ws, read_net(net)
    needs, weights = needed_blobs(net), {*map(blob_name, params), *weight_blobs(net)}
    fed = [name for name in needs if name not in weights] if inputs is None else [*map(blob_name, inputs)]
    if unread := [name for name in fed if name not in needs]:
        raise ValueError(f"net {net.name!r} does not read {listed(unread)}")
    types = {name: any_batch(x) if (x := current_type(ws, name)) else None for name in fed}
    return assemble(net, fetch_all(ws, [name for name in needs if name not in fed]), types)
