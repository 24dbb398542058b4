"""Operators with side effects, each of which cuts a net in two."""

from pathlib import Path

from helpers.whole_nets.families import adds
from minifw.proto.caffe2_pb2 import TensorProtos
from minifw.proto.databases import write_records
from minifw.proto.tensors import to_tensor


def negate(inputs, outputs):
    outputs[0].feed(-inputs[0].data)


def negate_gradient(inputs, outputs):
    outputs[0].feed(-inputs[-1].data)


@adds("Python")
def python(b, kind):
    x = b.x()
    y = b.target(x)
    b.net.Python(negate, negate_gradient)([x], [y])
    b.follow(b.net.Proto().op[-1])
    b.pool.append(y)
    return y


@adds("Print Replicated CreateMutex AtomicIter Checkpoint")
def interruption(b, kind):
    x = b.add("Negative", [b.x()])
    if kind == "Print":
        b.add(kind, [x], 0, to_file=1, limit=1)
    elif kind == "Replicated":
        b.add(kind, [], 0)
    elif kind == "Checkpoint":
        b.add(kind, [b.constant([2], "i8"), x], 0, db="checkpoint")
    else:
        count = b.constant([0], "i8")
        b.add("AtomicIter", [b.add("CreateMutex", []), count], [count])
    return b.add("Sqr", [x])


@adds("ZeroGradient")
def zero_gradient(b, kind):
    x = b.x()
    b.add(kind, [b.add("StopGradient", [x])], 0)
    return b.add("Sqr", [x])


@adds("Summarize")
def summary(b, kind):
    x = b.x()
    b.add(kind, [b.add("StopGradient", [x])], 0, to_file=1)
    return b.add("Sqr", [x])


def _through_a_queue(b, x):
    safe = b.pick("", "Safe")
    queue = b.add("CreateBlobsQueue", [])
    b.add(f"{safe}EnqueueBlobs", [queue, x], [x, b.name()][: 1 + bool(safe)], pooled=False)
    b.add("CloseBlobsQueue", [queue], 0)
    return b.add(f"{safe}DequeueBlobs", [queue], 1 + bool(safe))


@adds("Save Load")
def round_trip(b, kind):
    """Through a file, and then through a queue."""
    x = b.x()
    db = b.name("saved")
    b.add("Save", [x], 0, db=db)
    y = b.add("Load", [], db=db, source_blob_names=[x])
    return b.add("Add", [x, _through_a_queue(b, y)])


@adds("CreateDB TensorProtosDBInput")
def database(b, kind):
    x = b.x(1, 2, 3, 4)
    path = Path(b.folder, b.name("examples"))
    example = TensorProtos(protos=[to_tensor(b.rng.standard_normal(b.shape(x)[1:]).astype(b.dtype))])
    write_records(path, [("only", example.SerializeToString())])
    reader = b.add("CreateDB", [], db=str(path), db_type="minidb")
    return b.add("Mul", [x, b.add("TensorProtosDBInput", [reader], batch_size=b.shape(x)[0])])


@adds("Allreduce Broadcast SparseAllreduce")
def collective(b, kind):
    x = b.x(1, 2, 3, 4)
    if kind != "SparseAllreduce":
        return b.add(kind, [x], [b.target(x)])
    outputs = [b.name(), b.name()]
    b.add(kind, [b.constant(range(b.shape(x)[0]), "i8"), x], outputs)
    return outputs[1]
