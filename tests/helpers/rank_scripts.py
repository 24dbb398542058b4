"""What each rank does in test_data_parallel.py. The arguments name a function, whose result goes to a file."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

from helpers import parallel_runs
from minifw import brew, core, data_parallel, optimizer, tuning, workspace
from minifw.modeling.initializers import ExternalInitializer, Initializer
from minifw.modeling.model_helper import ModelHelper
from minifw.proto.caffe2_pb2 import CUDA
from minifw.system import mpi
from minifw.system.threads import get_num_threads
from minifw.workspace.current import current

RANK, SIZE = data_parallel.rank(), data_parallel.size()
BATCH = 12


def batch(step):
    rng = np.random.default_rng(step)
    labels, words = rng.integers(0, 3, BATCH), rng.integers(0, 5, (BATCH, 2))
    return {"data": rng.normal(size=(BATCH, 3, 6, 6)).astype("f4"), "label": labels, "words": words}


def classifier(noisy=False, width=16, rate=0.1, sparse_rule=optimizer.build_sgd):
    """With a sparse gradient, two parameters that share a gradient blob, and one that is fed from outside."""
    model = ModelHelper("classifier")
    x = brew.conv(model, "data", "conv", 3, width, 3)
    if noisy:
        x = brew.dropout(model, brew.spatial_bn(model, x, "bn", width), "dropped", is_test=False)
    x = brew.fc(model, brew.relu(model, x, "relu"), "fc", width * 16, 3)
    table = model.create_param("table", [5, 4], Initializer("GaussianFill"))
    y = brew.fc(model, model.Gather([table, "words"], "rows"), "embedded", 8, 3)
    terms = [
        model.create_param("u", [3], Initializer("GaussianFill")),
        model.create_param("v", [3], ExternalInitializer()),
    ]
    scores = model.Add([model.Sum([x, y], "sum"), model.Sum(terms, "offset")], "scores", broadcast=1)
    model.AddGradientOperators([model.SoftmaxWithLoss([scores, "label"], ["softmax", "loss"])[1]])
    data_parallel.parallelize(model)
    optimizer.add_weight_decay(model, 0.01)
    optimizer.build_sgd(model, rate, momentum=0.5, parameters=[p for p in model.params if p != table])
    sparse_rule(model, rate, parameters=[table])
    model.param_init_net.set_rand_seed(RANK)
    model.net.set_rand_seed(7)
    return model


def start(model):
    workspace.ResetWorkspace()
    workspace.FeedBlob("v", np.float32([1, 2, 3]) * (RANK + 1))
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, input_blobs=list(batch(0)))


def train(model, steps, rows=BATCH):
    for step in steps:
        workspace.blobs.update({name: data_parallel.shard(x)[:rows] for name, x in batch(step).items()})
        workspace.RunNet(model.net)
    return {str(name): workspace.FetchBlob(name) for name in model.GetAllParams()}


def trained(**options):
    start(model := classifier(**options))
    return train(model, range(4))


def run(kind, *inputs, **arguments):
    names = [f"x{i}" for i in range(len(inputs))]
    workspace.blobs.update(zip(names, inputs, strict=True))
    workspace.RunOperatorOnce(core.CreateOperator(kind, names, outputs := [f"y{name}" for name in names], **arguments))
    return workspace.FetchBlobs(outputs)


def mixed(rank):
    """Several types, shapes and buckets."""
    rng = np.random.default_rng(rank)
    kinds = [((5, 3), "f4"), ((), "f8"), ((40,), "f4"), ((0, 2), "f4"), ((3,), "f2"), ((2, 2), "i8"), ((4,), "f4")]
    return [np.asarray(rng.integers(-99, 99, shape), dtype) for shape, dtype in kinds]


def operators():
    tuning.BUCKET_BYTES = 100
    results = {"sum": run("Allreduce", *mixed(RANK)), "root": run("Broadcast", *mixed(RANK), root=SIZE - 1)}
    results["mean"] = run("Allreduce", np.float16([60000, 3 * RANK]), average=True)
    results["sparse"] = run("SparseAllreduce", np.full((RANK, 2), RANK), np.full((RANK, 2, 3), RANK, "f4"))
    return results


def on_a_gpu(route):
    from helpers.gpu import cupy_stand_in

    sys.modules["cupy"], mpi.job().cuda_aware = cupy_stand_in, route == "direct"
    if route == "direct":  # the stand-in's memory is the host's, so any MPI can follow this pointer
        cupy_stand_in.ndarray.__cuda_array_interface__ = property(lambda x: x._host.__array_interface__)
        del cupy_stand_in.ndarray.__dlpack__  # which mpi4py would prefer, but only the stand-in can read
    with core.DeviceScope(core.DeviceOption(CUDA, data_parallel.local_rank() % 2)):
        return trained()


def layouts():
    """A convolution's result is in a private layout on both ranks, and then on rank 1 alone."""
    workspace.blobs.update(x=np.arange(18, dtype="f4").reshape(1, 2, 3, 3), w=np.eye(2, dtype="f4")[..., None, None])
    results = []
    for engine in ("DIRECT", "DIRECT" if RANK == 1 else "NUMPY"):
        net = core.Net("layouts")
        net.Allreduce(net.Conv(["x", "w"], "y", kernel=1, engine=engine), "y")
        workspace.RunNetOnce(net)
        results.append((workspace.FetchBlob("y"), current.ws.blobs["y"].value.form.strides))
    return results


def gradient():
    net = core.Net("gradient")
    net.AddGradientOperators({net.Allreduce("x", "y"): "dy"})
    workspace.blobs.update(x=[1.0], dy=[RANK + 1.0])
    workspace.RunNetOnce(net)
    return workspace.FetchBlob("x_grad")


def plan():
    start(model := classifier())
    train(model, range(2))
    return [(stage.operators, stage.algorithm) for stage in workspace.Explain(model.net)]


def resuming():
    model = classifier(noisy=True, sparse_rule=optimizer.build_adam)
    model.TensorProtosDBInput([], ["record"], 1, "records", "minidb")
    model.Print("loss", [])
    model.Save(["fc_b"], [], db=f"saved_by_{RANK}")
    start(model)
    train(model, range(1))
    first = {name: workspace.FetchBlob(name) for name in ("conv", "bn_rm", "_dropped_mask", "record")}
    data_parallel.save(model, f"checkpoint_{RANK}")
    straight = train(model, range(1, 3)) | {"record": workspace.FetchBlob("record")}
    start(model)
    data_parallel.load(f"checkpoint_{RANK}")
    return first, straight, train(model, range(1, 3)) | {"record": workspace.FetchBlob("record")}


def refusals():
    attempts = {
        "parameter": lambda: start(classifier(width=16 + RANK)),
        "rate": lambda: trained(rate=0.1 * (1 + RANK)),
        "net": lambda: trained(noisy=RANK == 1),
        "batch": lambda: (start(model := classifier()), train(model, [0], rows=2 + RANK)),
        "type": lambda: run("Allreduce", np.ones(2, "f8" if RANK else "i8")),
        "operator": lambda: run("Broadcast" if RANK else "Allreduce", [1.0]),
        "rows": lambda: data_parallel.shard(range(8 + RANK)),
        "few": lambda: data_parallel.shard([1]),
    }
    messages = dict.fromkeys(attempts, "not refused")
    for name, attempt in attempts.items():
        try:
            attempt()
        except (RuntimeError, ValueError) as error:
            messages[name] = str(error)
    return messages


def towers():
    """Two devices on each rank, and then blockwise updates."""
    rendezvous = {"kv_handler": None, "shard_id": RANK, "num_shards": SIZE}
    results = {}
    for name in ("momentum", "bmuf"):
        workspace.ResetWorkspace()
        results[name] = parallel_runs.train(parallel_runs.minifw(), name, [0, 1], rendezvous=rendezvous, norm=False)
    return results


def everything():
    child = [sys.executable, "-c", "from minifw import data_parallel; print(data_parallel.size())"]
    results = {f.__name__: f() for f in (refusals, trained, operators, layouts, gradient, plan, resuming, towers)}
    results |= {"shard": data_parallel.shard(list(range(7))), "mean": data_parallel.mean(RANK)}
    results |= {"threads": get_num_threads(), "child": subprocess.check_output(child, text=True)}
    return results


def failing(how):
    if RANK == 1 and how == "raise":
        raise KeyError("the disk is on fire")
    if RANK == 1:
        {"exit": lambda: sys.exit(3), "return": sys.exit, "kill": lambda: os.kill(os.getpid(), 9)}[how]()
    run("Allreduce", [1.0])


if __name__ == "__main__":
    Path(f"rank_{RANK}").write_bytes(pickle.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
