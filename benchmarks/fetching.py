"""What it costs to fetch blobs that a run did not store. Two arguments replace the sides of the two nets' images."""

import statistics
import sys
import time
from tempfile import TemporaryDirectory

import numpy as np
from processes import in_new_process, status
from timing import race

from minifw import brew, model_helper, workspace

DEPTH = 16
CHANNELS = 16
ROUNDS = 5


def image(side):
    return np.random.default_rng(0).standard_normal((1, 3, side, side), "f")


def small_blob(side):
    """The peak MB of a process once it has run a deep net, and once it has also fetched 64 bytes from near its end."""
    model = model_helper.ModelHelper("deep")
    x = "data"
    for i in range(DEPTH):
        x = brew.conv(model, x, f"conv{i}", CHANNELS if i else 3, CHANNELS, 3, pad=1)
        x = brew.relu(model, x, f"relu{i}")
    brew.fc(model, brew.average_pool(model, x, "pooled", global_pooling=True), "scores", CHANNELS, 10)
    workspace.RunNetOnce(model.param_init_net)
    workspace.FeedBlob("data", image(side))
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net)
    of_the_run = status("VmHWM")
    workspace.FetchBlob("pooled")
    return of_the_run, status("VmHWM")


def all_blobs(name, side):
    """A net's count of blobs, and the seconds of a run, of first fetching them all, and of doing so again."""
    from models import MODELS, build
    from runtimes import nets, weights_of

    init_net, net = nets(build(MODELS[name]).eval(), image(side))
    workspace.blobs.update(weights_of(init_net), data=image(side))
    workspace.CreateNet(net)
    names = [blob for op in net.op for blob in op.output]
    [run] = race({"run": lambda: workspace.RunNet(net)}).values()

    def fetching():
        workspace.RunNet(net, 2)  # blobs that are fetched after two runs in a row would be stored
        start = time.perf_counter()
        for blob in names:
            workspace.FetchBlob(blob)
        return time.perf_counter() - start

    return len(names), run, fetching(), statistics.median(fetching() for _ in range(ROUNDS))


def table(deep_side=2048, resnet_side=224):
    of_the_run, with_the_fetch = in_new_process(small_blob, deep_side)
    rows = [
        (
            f"Peak memory with 64 bytes fetched after {DEPTH} convolutions at {deep_side}x{deep_side}",
            f"{with_the_fetch:,.0f} MB",
            f"{of_the_run:,.0f} MB",
            f"{with_the_fetch / of_the_run:.2f}",
        )
    ]
    for name in ("ResNet-18", "ResNet-50"):
        with TemporaryDirectory() as empty:
            count, run, first, again = in_new_process(all_blobs, name, resnet_side, MINIFW_CACHE=empty)
        for title, seconds in {f"All {count} blobs of {name}, one by one": again, "The first time": first}.items():
            rows.append((title, f"{seconds * 1e3:,.1f} ms", f"{run * 1e3:,.1f} ms", f"{seconds / run:.1f}"))
    header = ["| | Fetching | One run | Ratio |", "|---|---|---|---|"]
    return "\n".join([*header, *(f"| {' | '.join(row)} |" for row in rows)])


if __name__ == "__main__":
    print(table(*map(int, sys.argv[1:])))
