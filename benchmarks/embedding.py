"""Embeddings beside PyTorch: a training step that looks up 256 rows of a table, and sums over bags of rows.

Arguments choose the first's numbers of rows. The argument "bags" gives the second alone.
"""

import itertools
import sys
from functools import partial

import numpy as np
from processes import forget_peak, in_new_process, status
from timing import check_close, race

from minifw import core, model_helper, optimizer, workspace
from minifw.system.threads import get_num_threads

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


BAG_CASES = [
    (10**3, 16, 128, 4),
    (10**4, 64, 128, 20),
    (10**4, 16, 2048, 40),
    (10**6, 16, 2048, 1),
    (10**6, 16, 2048, 40),
    (10**6, 64, 128, 20),
    (10**6, 64, 2048, 1),
    (10**6, 64, 2048, 40),
    (10**6, 128, 512, 100),
    (10**5, 512, 512, 20),
]
"""The table's rows and columns, the number of bags, and their mean length."""
BAG_BATCHES = 64
BAG_RATE = 1e-4
BAG_UPDATES = (None, "SGD", "Adagrad")


def bag_batches(rng, rows, bags, mean):
    """Indices and lengths. Unless each bag has one, the number of indices differs from batch to batch."""
    for _ in range(BAG_BATCHES):
        lengths = rng.integers(1, 2 * mean, bags, "i4")
        yield rng.integers(0, rows, lengths.sum()), lengths


def table_net(shape):
    """It fills the table with the same numbers each time."""
    net = core.Net("table")
    net.UniformFill([], "table", shape=shape, device_option=core.DeviceOption(0, random_seed=1))
    return net


def bags_on_minifw(shape, batches, dy, update):
    """A function of a batch's number that gives its sums, and takes a step for the gradient dy of those."""
    model = model_helper.ModelHelper("bags")
    model.AddParameter("table")
    sums = model.net.SparseLengthsSum(["table", "indices", "lengths"], "sums")
    if not update:
        predictor = workspace.Predictor(table_net(shape), model.net, inputs=["indices", "lengths"], outputs=["sums"])
        return lambda number: predictor.run(batches[number])[0]
    model.AddGradientOperators({sums: "dy"})
    BUILDERS[update](model, BAG_RATE)
    ws = workspace.Workspace()
    ws.feed("dy", dy)
    ws.run(table_net(shape))
    ws.run(model.param_init_net)
    indices = ws.create_blob("indices")
    lengths = ws.create_blob("lengths")
    net = ws.create_net(model.net)

    def step(number):
        indices.feed(batches[number][0])
        lengths.feed(batches[number][1])
        net.run()
        return ws.fetch("sums")

    return step


def bags_on_pytorch(shape, batches, dy, update):
    import torch

    torch.set_num_threads(get_num_threads())
    torch.sparse.check_sparse_tensor_invariants.disable()
    ws = workspace.Workspace()
    ws.run(table_net(shape))
    bag = torch.nn.EmbeddingBag.from_pretrained(
        torch.tensor(ws.fetch("table")), freeze=not update, mode="sum", sparse=True, include_last_offset=True
    )
    batches = [(indices, np.r_[0, lengths.cumsum()]) for indices, lengths in batches]
    dy = torch.from_numpy(dy)
    descent = update and getattr(torch.optim, update)(bag.parameters(), BAG_RATE)

    def step(number):
        sums = bag(*map(torch.from_numpy, batches[number]))
        if not update:
            return sums.numpy()
        bag.weight.grad = None
        sums.backward(dy)
        descent.step()
        return sums.detach().numpy()

    return step


def bag_steps(update, rows, width, bags, mean):
    """For each runtime, a function that takes the next batch."""
    rng = np.random.default_rng(0)
    given = (rows, width), list(bag_batches(rng, rows, bags, mean)), rng.random((bags, width), "f")
    steps = {"minifw": bags_on_minifw(*given, update), "PyTorch": bags_on_pytorch(*given, update)}
    compared = 1 if update == "Adagrad" else 2  # PyTorch adds up the gradients of a repeated row first
    check_close(f"{update} on {rows} rows", *([step(0) for _ in range(compared)] for step in steps.values()))
    streams = {name: map(step, itertools.cycle(range(BAG_BATCHES))) for name, step in steps.items()}
    return {name: partial(next, stream) for name, stream in streams.items()}


def measure_bags(*case):
    return race(bag_steps(*case), seconds=0.15, rounds=3)


REDUCTION_CASES = [(10**3, 16, 128, 4), (10**4, 64, 128, 20), (10**6, 64, 2048, 40)]
REDUCTIONS = {
    "sum": "`SparseLengthsSum`, `EmbeddingBag`",
    "mean": "`SparseLengthsMean`, `EmbeddingBag`",
    "max": "`Gather` and `LengthsMax`, `EmbeddingBag`",
    "segments": "`UnsortedSegmentSum`, `index_add_`",
}


def net_on_batches(net, batches):
    """A function that feeds the next batch, runs the net, and fetches its result."""
    stream = itertools.cycle(batches)
    workspace.CreateNet(net, input_blobs=list(batches[0]))

    def step():
        for name, array in next(stream).items():
            workspace.FeedBlob(name, array)
        workspace.RunNet(net)
        return workspace.FetchBlob("y")

    return step


def reduction_steps(kind, rows, width, bags, mean):
    """For each runtime, a function that takes the next batch. Segments have new ids for the same rows."""
    import torch

    torch.set_num_threads(get_num_threads())
    rng = np.random.default_rng(0)
    workspace.RunNetOnce(table_net((bags * mean if kind == "segments" else rows, width)))
    table = torch.tensor(workspace.FetchBlob("table"))
    net = core.Net("reduction")
    if kind == "segments":
        net.UnsortedSegmentSum(["table", "ids"], "y", num_segments=bags)
        batches = [{"ids": rng.integers(0, bags, bags * mean)} for _ in range(BAG_BATCHES)]
        theirs = (
            torch.zeros(bags, width).index_add_(0, torch.from_numpy(batch["ids"]), table)
            for batch in itertools.cycle(batches)
        )
    else:
        if kind == "max":
            net.Gather(["table", "indices"], "rows").LengthsMax("lengths", "y")
        else:
            getattr(net, f"SparseLengths{kind.title()}")(["table", "indices", "lengths"], "y")
        pairs = list(bag_batches(rng, rows, bags, mean))
        batches = [{"indices": indices, "lengths": lengths} for indices, lengths in pairs]
        bag = torch.nn.EmbeddingBag.from_pretrained(table, mode=kind, include_last_offset=True)
        offsets = [(indices, np.r_[0, lengths.cumsum()]) for indices, lengths in pairs]
        theirs = (bag(*map(torch.from_numpy, batch)) for batch in itertools.cycle(offsets))
    return {"minifw": net_on_batches(net, batches), "PyTorch": lambda: next(theirs).numpy()}


def measure_reduction(*case):
    steps = reduction_steps(*case)
    check_close(str(case), *(step() for step in steps.values()))
    return race(steps, seconds=0.15, rounds=3)


def reduction_table():
    cases = [f"{bags} bags of {mean} from {rows:,} x {width}" for rows, width, bags, mean in REDUCTION_CASES]
    lines = [f"| minifw / PyTorch (us) | {' | '.join(cases)} |", "|---" * (1 + len(cases)) + "|"]
    for kind, title in REDUCTIONS.items():
        results = [in_new_process(measure_reduction, kind, *case) for case in REDUCTION_CASES]
        cells = [" / ".join(f"{seconds * 1e6:,.0f}" for seconds in result.values()) for result in results]
        lines.append(f"| {title} | {' | '.join(cells)} |")
    return "\n".join(lines)


def bag_table():
    names = [update or "Forward" for update in BAG_UPDATES]
    lines = [
        f"| Table | Bags | {' | '.join(f'{name}: minifw (us) | PyTorch (us)' for name in names)} |",
        "|---" * (2 + 2 * len(names)) + "|",
    ]
    for rows, width, bags, mean in BAG_CASES:
        results = [in_new_process(measure_bags, update, rows, width, bags, mean) for update in BAG_UPDATES]
        times = " | ".join(f"{seconds * 1e6:,.0f}" for result in results for seconds in result.values())
        lines.append(f"| {rows:,} x {width} | {bags} of {mean} | {times} |")
    return "\n".join([*lines, "", reduction_table()])


if __name__ == "__main__":
    print(bag_table() if sys.argv[1:] == ["bags"] else table([*map(int, sys.argv[1:])] or SIZES))
