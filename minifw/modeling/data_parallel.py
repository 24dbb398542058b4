"""Training one model on several MPI ranks, each with its own part of every batch.

Under an MPI launcher, importing this module joins the job. In one process nothing here needs MPI.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from minifw.core import BlobReference, GradientSlice, Net
from minifw.core.scope import EmptyDeviceScope, EmptyNameScope
from minifw.modeling.model_helper import ModelHelper
from minifw.ops.context import Opaque
from minifw.ops.io.db_input import DBReader
from minifw.proto.arguments import make_argument
from minifw.proto.caffe2_pb2 import DBReaderProto, DeviceOption, OperatorDef
from minifw.proto.files import FilePath
from minifw.proto.nets import written_blobs
from minifw.workspace.current import current
from minifw.workspace.replicas import device_of_blob, join
from minifw.workspace.workspace import Workspace

Rows = TypeVar("Rows")

_OF_RANK = "!!RANK_"  # in a checkpoint, between the name of a reader and a rank other than 0
_job = join()  # now, so that an error in the rest of the script already ends the other ranks


def rank() -> int:
    """This process's number, from 0."""
    return _job.rank if _job else 0


def size() -> int:
    """The number of ranks."""
    return _job.size if _job else 1


def local_rank() -> int:
    """This process's number among those on its machine, with which to choose a GPU."""
    return int(_job.machine.rank) if _job else 0


def _gather(purpose: str, value: Any) -> list[Any]:
    """Every rank's value."""
    if not _job:
        return [value]
    _job.agree(purpose)
    return list(_job.comm.allgather(value))


def mean(value: Any) -> Any:
    """The mean over the ranks of a number or a small array, such as a loss."""
    return np.mean(_gather(f"the mean of the shape {np.shape(value)}", value), axis=0)


def shard(data: Rows) -> Rows:
    """This rank's rows of an array, a list or a range that is the same on every rank.

    Rows are dealt in turn. Those of an incomplete last round are left out, so all ranks get equally many.
    """
    rows: Any = data
    if _job:
        _job.agree(f"{len(rows)} rows to shard")
    if 0 < len(rows) < size():
        raise ValueError(f"{len(rows)} rows cannot be shared between {size()} ranks")
    own: Rows = rows[rank() : len(rows) - len(rows) % size() : size()]
    return own


def _by_device(net: Net, blobs: Iterable[str]) -> Iterator[tuple[list[str], DeviceOption | None]]:
    """The blobs, grouped by the device option of their last writer."""
    options = {name: op.device_option.SerializeToString() for op in net.Proto().op for name in op.output}
    groups = defaultdict(list)
    for name in dict.fromkeys(blobs):
        groups[options.get(name)].append(name)
    return ((names, DeviceOption.FromString(option) if option else None) for option, names in groups.items())


def broadcast(net: Net, blobs: Iterable[Any], init: Net) -> None:
    """Append operators that give the blobs rank 0's values, on the devices where `init` makes them."""
    for names, option in _by_device(init, blobs):
        net.Broadcast(names, names, device_option=option)


def _allreduce(net: Net, blobs: Iterable[Any], average: bool) -> None:
    """In the order in which the net finishes them, so that the first can leave while it computes the others."""
    finished = {name: i for i, op in enumerate(net.Proto().op) for name in op.output}
    for names, option in _by_device(net, sorted(blobs, key=lambda name: finished.get(name, -1))):
        net.Allreduce(names, names, average=average, device_option=option)


def _add_up_sparse(model: ModelHelper, params: Iterable[Any], average: bool) -> None:
    """The results get blobs of their own, because the indices are the net's input."""
    for param, gradient in model.get_param_to_grad(params).items():
        if isinstance(gradient, GradientSlice):
            [(_, option)] = _by_device(model.net, [gradient.values])
            outputs = [model.net.NextBlob(f"{param}_grad_all_{part}") for part in gradient._fields]
            joined = model.net.SparseAllreduce(list(gradient), outputs, average=average, device_option=option)
            model.grad_map[param] = model.param_to_grad[param] = GradientSlice(*joined)


def parallelize(model: ModelHelper) -> None:
    """Start every rank from rank 0's parameters, and average the gradients and batch norm's running statistics.

    Call it after `AddGradientOperators` and before the optimizer is built. With one process it changes nothing.
    """
    exchange(model, model.params, average=True)


def exchange(model: ModelHelper, params: Sequence[Any], average: bool) -> None:
    """As `parallelize`, for the gradients of `params` alone. Without `average` they are added up."""
    net, init = model.net, model.param_init_net
    gradients, ops = model.get_param_to_grad(params), list(net.Proto().op)
    if any(op.type == "Replicated" for op in ops):
        raise RuntimeError(f"model {model.name!r} is already parallelized")
    backward = next((i for i, op in enumerate(ops) if op.is_gradient_op), 0)
    if updated := [name for op in ops[backward:] for name in op.output if name in gradients]:
        raise RuntimeError(f"{updated[0]!r} is already updated; call parallelize before building the optimizer")
    if not _job:
        return
    statistics = [name for op in ops if op.type == "SpatialBN" for name in op.output[1:3]]
    state = list(dict.fromkeys(map(BlobReference, [*model.params, *model.computed_params, *statistics])))
    dense = [gradient for gradient in gradients.values() if not isinstance(gradient, GradientSlice)]
    filled = set(written_blobs(init.Proto().op))
    with EmptyNameScope(), EmptyDeviceScope():
        init.Replicated([], [])
        broadcast(init, filter(filled.__contains__, state), init)
        # Shared again as training starts, for the parameters that are fed or loaded after the init net.
        net.Replicated([], [], shared=list(filter(net.UsedBlobNames().__contains__, state)), own_random=True)
        if average:
            _allreduce(net, [*dense, *statistics], average=True)
        else:
            _allreduce(net, dense, average=False)
            _allreduce(net, statistics, average=True)
        _add_up_sparse(model, params, average)


def save(model: ModelHelper, path: FilePath) -> None:
    """Have rank 0 write a checkpoint of the parameters and all else that the init net creates. Every rank calls it."""
    ws, ops = current.ws, model.param_init_net.Proto().op
    names = list(dict.fromkeys([*model.params, *model.computed_params, *written_blobs(ops)]))
    readers = {op.output[0]: ws.fetch(op.output[0]).state.SerializeToString() for op in ops if op.type == "CreateDB"}
    everyone = _gather("a checkpoint to save", readers)
    if rank() == 0:
        scratch = Workspace(ws)
        scratch.random_streams = ws.random_streams
        for number, theirs in enumerate(everyone[1:], 1):
            for name, state in theirs.items():
                names.append(f"{name}{_OF_RANK}{number}")
                scratch.feed(names[-1], DBReader(DBReaderProto.FromString(state)))
        scratch.run(OperatorDef(type="Save", input=names, arg=[make_argument("db", str(path))]))
    _gather("a saved checkpoint", None)


def _read_checkpoint(path: FilePath) -> tuple[dict[str, Any], dict[str, bytes], dict[str, int]]:
    """Its tensors and strings, the states of its readers, and its random streams."""
    scratch = Workspace()
    scratch.root_folder = current.ws.root_folder
    scratch.run(OperatorDef(type="Load", arg=[make_argument("db", str(path)), make_argument("load_all", True)]))
    blobs = {name: scratch.fetch(name) for name in scratch.names()}
    readers = {name: x.state.SerializeToString() for name, x in blobs.items() if isinstance(x, DBReader)}
    return {name: x for name, x in blobs.items() if not isinstance(x, Opaque)}, readers, scratch.random_streams


def load(path: FilePath) -> None:
    """After the init net, resume every rank from a checkpoint that only rank 0 needs to see.

    A database reader continues if the checkpoint has its shard, and otherwise stays where it is.
    """
    ws = current.ws
    checkpoint: Any = _read_checkpoint(path) if rank() == 0 else None
    if _job:
        _job.agree("a checkpoint to load")
        _job.undone_exchanges = 0
        checkpoint = _job.from_rank_0(checkpoint)
    blobs, readers, streams = checkpoint
    for name, content in blobs.items():
        ws.feed(name, content, device_of_blob(ws, name))
    for stored, serialized in readers.items():
        name, _, number = stored.partition(_OF_RANK)
        if int(number or 0) == rank() and ws.has_blob(name):
            state = DBReaderProto.FromString(serialized)
            if state.num_shards in (ws.fetch(name).state.num_shards, size()):
                ws.feed(name, DBReader(state))
    ws.random_streams.update(streams)
