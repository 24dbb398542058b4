"""A training step that looks up 256 rows of a table, beside PyTorch. Arguments choose the tables' numbers of rows."""

import itertools
import sys
from functools import partial

import numpy as np
from processes import forget_peak, in_new_process, status
from timing import check_close, race

from minifw import model_helper, optimizer, workspace
from minifw.backends.cpu.threads import get_num_threads

SIZES = (10**4, 10**5, 10**6, 10**7)
WIDTH = 16
LOOKUPS = 256
BATCHES = 1024
RATE = 0.1
MOMENTUM = 0.9
BUILDERS = {
    "SGD": optimizer.build_sgd,
    "momentum": partial(optimizer.build_sgd, momentum=MOMENTUM, nesterov=False),
    "Adagrad": partial(optimizer.build_adagrad, epsilon=1e-10),
    "Adam": optimizer.build_adam,
}


def on_minifw(table, update):
    model = model_helper.ModelHelper("embedding")
    model.AddParameter("table")
    model.AddGradientOperators(
        [model.net.Gather(["table", "indices"], "rows").Sqr([], "squares").SumElements([], "loss")]
    )
    BUILDERS[update](model, RATE)
    workspace.FeedBlob("table", table)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, input_blobs=["indices"])

    def step(indices):
        workspace.FeedBlob("indices", indices)
        workspace.RunNet(model.net)
        return workspace.FetchBlob("loss").item()

    return step


def momentum_on_rows(table):
    """`torch.optim.SGD` would go on moving every row that it has ever seen, which is another and a slower rule."""
    moment = table.new_zeros(table.shape)

    def update():
        [indices], gradient = table.grad._indices(), table.grad._values()
        rows = moment.index_select(0, indices).mul_(MOMENTUM).add_(gradient)
        moment.index_copy_(0, indices, rows)
        table.data.index_add_(0, indices, rows, alpha=-RATE)

    return update


def on_pytorch(table, update):
    import torch

    torch.set_num_threads(get_num_threads())
    torch.sparse.check_sparse_tensor_invariants.disable()
    table = torch.tensor(table, requires_grad=True)
    kinds = {"SGD": torch.optim.SGD, "Adagrad": torch.optim.Adagrad, "Adam": torch.optim.SparseAdam}
    apply = momentum_on_rows(table) if update == "momentum" else kinds[update]([table], RATE).step

    def step(indices):
        table.grad = None
        loss = torch.nn.functional.embedding(torch.from_numpy(indices), table, sparse=True).square().sum()
        loss.backward()
        apply()
        return loss.item()

    return step


RUNTIMES = {"minifw": on_minifw, "PyTorch": on_pytorch}


def measure(runtime, update, size):
    """The seconds of a step, the peak MB while training beyond what the runtime takes, and the first two losses."""
    rng = np.random.default_rng(0)
    batches = [rng.choice(size, LOOKUPS, replace=False) for _ in range(BATCHES)]
    RUNTIMES[runtime](np.ones((LOOKUPS, WIDTH), "f"), update)(np.arange(LOOKUPS))  # it loads its libraries
    workspace.ResetWorkspace()
    before = status("VmRSS")
    step = RUNTIMES[runtime](rng.random((size, WIDTH), "f"), update)
    forget_peak()
    losses = [step(batches[0]) for _ in range(2)]
    stream = itertools.cycle(batches)
    [seconds] = race({runtime: lambda: step(next(stream))}, rounds=4).values()
    return seconds, status("VmHWM") - before, losses


def table(sizes=SIZES):
    lines = [
        "| Optimizer | Rows | Table (MB) | minifw (us) | PyTorch (us) | Peak: minifw (MB) | PyTorch (MB) |",
        "|---" * 7 + "|",
    ]
    for update, size in itertools.product(BUILDERS, sizes):
        times, peaks, losses = zip(*(in_new_process(measure, name, update, size) for name in RUNTIMES), strict=True)
        compared = 1 if update == "Adam" else 2  # Caffe2's bias correction is one step ahead
        check_close(f"{update} on {size} rows", *(each[:compared] for each in losses))
        figures = [size, size * WIDTH * 4 / 2**20, *(seconds * 1e6 for seconds in times), *peaks]
        lines.append(f"| {update} | {' | '.join(f'{figure:,.0f}' for figure in figures)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table([*map(int, sys.argv[1:])] or SIZES))
