"""What each rank does in test_data_parallel.py. The arguments name a function, whose result goes to a file."""

import os
import pickle
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np

from helpers import parallel_runs
from minifw import brew, core, data_parallel, optimizer, tuning, workspace
from minifw.backends.cpu.linking import LinkedTable
from minifw.modeling.initializers import ExternalInitializer, Initializer
from minifw.modeling.model_helper import ModelHelper
from minifw.ops.train.buckets import Exchange
from minifw.proto.caffe2_pb2 import CUDA
from minifw.system import mpi
from minifw.system.threads import get_num_threads
from minifw.workspace.current import current
from minifw.workspace.journal import Journal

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


@mock.patch.object(tuning, "BUCKET_BYTES", 100)
def operators():
    results = {"sum": run("Allreduce", *mixed(RANK)), "root": run("Broadcast", *mixed(RANK), root=SIZE - 1)}
    results["mean"] = run("Allreduce", np.float16([60000, 3 * RANK]), average=True)
    results["sparse"] = run("SparseAllreduce", np.full((RANK, 2), RANK), np.full((RANK, 2, 3), RANK, "f4"))
    return results


class Counting:
    """A communicator that notes the bytes of its longest message."""

    def __init__(self, comm):
        self.comm, self.longest = comm, 0

    def __getattr__(self, name):
        def call(*arguments):
            buffers = [x[0] if isinstance(x, list) else x for x in arguments]
            self.longest = max([self.longest, *(getattr(x, "nbytes", 0) for x in buffers)])
            return getattr(self.comm, name)(*arguments)

        return call if name[0].isupper() else getattr(self.comm, name)


def in_pieces():
    ranks = mpi.job()
    with (
        mock.patch.object(mpi, "MAX_MESSAGE_BYTES", 24),
        mock.patch.object(ranks, "comm", Counting(ranks.comm)) as comm,
    ):
        rows = np.arange(3 * (2 + RANK), dtype="f4").reshape(-1, 3)
        return operators(), run("SparseAllreduce", np.arange(2 + RANK), rows), comm.longest


def deep(width=8, layers=6):
    """Each layer's gradients are a bucket."""
    model, x = ModelHelper("deep"), "data"
    for i in range(layers):
        x = model.Tanh(brew.fc(model, x, f"fc{i}", width, width), f"tanh{i}")
    model.AddGradientOperators([model.SoftmaxWithLoss([x, "label"], ["softmax", "loss"])[1]])
    data_parallel.parallelize(model)
    optimizer.build_sgd(model, 0.1)
    model.param_init_net.set_rand_seed(1)
    workspace.ResetWorkspace()
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, input_blobs=["data", "label"])
    return model


def deep_step(model, step):
    rng = np.random.default_rng(step)
    data, label = rng.normal(size=(4096, 8)).astype("f4"), rng.integers(0, 8, 4096)
    workspace.blobs.update(data=data_parallel.shard(data), label=data_parallel.shard(label))
    return rerun(model)


def rerun(model):
    workspace.RunNet(model.net)
    return {str(name): workspace.FetchBlob(name) for name in model.params}


def before_native_calls(action):
    """Have `action` called with the number of each native call of a table."""
    run_calls = LinkedTable.run_calls

    def watched(calls):
        for number, call in enumerate(calls):
            action(number)
            yield call

    return mock.patch.object(
        LinkedTable, "run_calls", lambda self, calls, *rest: run_calls(self, watched(calls), *rest)
    )


@mock.patch.object(tuning, "BUCKET_BYTES", 300)
def overlapping():
    """The second native call of a step waits until a bucket has arrived, which fails unless one has left by then."""
    model, arrived, waits = deep(), threading.Event(), []
    send = Exchange._send

    def noting(*arguments, **keywords):
        results = send(*arguments, **keywords)
        arrived.set()
        return results

    deep_step(model, 0)
    waiting = before_native_calls(lambda number: number == 1 and waits.append(arrived.wait(20)))
    with mock.patch.object(Exchange, "_send", noting), waiting:
        return deep_step(model, 1), waits


@mock.patch.object(tuning, "BUCKET_BYTES", 300)
def withdrawing():
    """Each failure is followed by the same good step, or by a word of another kind."""

    def interrupt_at(moment):
        def action(number):
            if number == moment:
                raise KeyboardInterrupt

        return before_native_calls(action)

    results = {}
    for name, moments in {"one": (None, 3), "other": (1, None), "both": (1, 4), "alike": (2, 2)}.items():
        model = deep()
        deep_step(model, 0)
        if (moment := moments[RANK]) is not None:
            with suppress(KeyboardInterrupt), interrupt_at(moment):
                rerun(model)
                raise AssertionError("it was not interrupted")
        if None not in moments:
            data_parallel.mean(0)
        results[name] = rerun(model)
    deep_step(model := deep(), 0)
    if RANK == 1:
        good = workspace.FetchBlob("label")
        workspace.FeedBlob("label", good + 8)
        with suppress(RuntimeError):
            rerun(model)
            raise AssertionError("the label was not refused")
        workspace.FeedBlob("label", good)
    results["label"] = rerun(model)
    for name, failing in {"memory": no_memory_once, "waiting": interrupted_while_waiting}.items():
        deep_step(model := deep(), 0)
        failing(model)
        results[name] = rerun(model)
    return results


def no_memory_once(model):
    packed, turns = Exchange._packed, count()
    if RANK == 1:
        failing = mock.patch.object(Exchange, "_packed", lambda *xs: packed(*xs) if next(turns) != 2 else 1 // 0)
        with suppress(RuntimeError), failing:
            rerun(model)
            raise AssertionError("it did not fail")


def interrupted_while_waiting(model):
    """Rank 1 has computed all its gradients before rank 0 begins."""
    if RANK == 0:
        while not Path("interrupted").exists():
            time.sleep(0.01)
        return

    def submit_only(exchange, ctx, *xs):
        mpi.job().in_background(exchange.finish, ctx, *xs)
        raise KeyboardInterrupt

    with suppress(KeyboardInterrupt), mock.patch.object(Exchange, "finish_in_background", submit_only):
        rerun(model)
    Path("interrupted").touch()


def failing_late():
    """On rank 1 the update fails, after the exchange."""
    deep_step(model := deep(), 0)
    write, turns = Journal.write, count()
    failing = mock.patch.object(Journal, "write", lambda *xs: 1 // 0 if RANK and next(turns) == 1 else write(*xs))
    with suppress(ZeroDivisionError), failing:
        rerun(model)
    try:
        rerun(model)
    except RuntimeError as error:
        return str(error)


def outliving():
    """A thread trains on after the main thread has ended."""

    def train():
        threading.main_thread().join()
        tuning.BUCKET_BYTES = 300
        Path(f"trained_{RANK}").write_bytes(pickle.dumps(deep_step(deep(), 0)))

    threading.Thread(target=train).start()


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


def loaded_by_operator():
    model = classifier()
    model.TensorProtosDBInput([], ["record"], 1, "records", "minidb")
    start(model)
    train(model, range(1))
    data_parallel.save(model, "one_shard")
    workspace.RunOperatorOnce(core.CreateOperator("Load", [], [], db="one_shard", load_all=True))
    train(model, range(1))


def refusals():
    attempts = {
        "parameter": lambda: start(classifier(width=16 + RANK)),
        "rate": lambda: trained(rate=0.1 * (1 + RANK)),
        "net": lambda: trained(noisy=RANK == 1),
        "batch": lambda: (start(model := classifier()), train(model, [0], rows=2 + RANK)),
        "type": lambda: run("Allreduce", np.ones(2, "f8" if RANK else "i8")),
        "operator": lambda: run("Broadcast" if RANK else "Allreduce", [1.0]),
        "rows": lambda: data_parallel.shard(range(8 + RANK)),
        "shard": loaded_by_operator,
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
    parts = refusals, trained, operators, in_pieces, overlapping, withdrawing, failing_late
    parts += layouts, gradient, plan, resuming, towers
    results = {f.__name__: f() for f in parts}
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
