"""ResNet-18 training on one and on two ranks of one thread, beside PyTorch's DistributedDataParallel on Gloo.

Usage: python benchmarks/distributed.py [--batch 32] [--size 224] [--steps 8] [--rounds 2]
Everything stays on this machine. It ends with an estimate for clusters.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from models import build, resnet
from runtimes import nets

from minifw import data_parallel, optimizer, tuning, workspace
from minifw.io.fine_tuning import trainable

WARM_UP_STEPS = 3
GIGABITS, LATENCY = (1, 10, 100), 50e-6


def minifw_step(module, images, labels, _):
    model = trainable(*nets(module, images))
    model.AddGradientOperators([model.SoftmaxWithLoss([model.scores, "label"], ["softmax", "loss"])[1]])
    data_parallel.parallelize(model)
    optimizer.build_sgd(model, 0.01, momentum=0.9, nesterov=False)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, input_blobs=["data", "label"])

    def step():
        workspace.blobs.update(data=images, label=labels)
        workspace.RunNet(model.net)
        return workspace.FetchBlob("loss").item()

    return step


def torch_step(module, images, labels, folder):
    torch.set_num_threads(1)
    module = module.to(memory_format=torch.channels_last)
    images, labels = torch.from_numpy(images).to(memory_format=torch.channels_last), torch.from_numpy(labels)
    if (size := data_parallel.size()) > 1:
        torch.distributed.init_process_group(
            "gloo", f"file://{folder}/store", rank=data_parallel.rank(), world_size=size
        )
        module = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    sgd = torch.optim.SGD(module.parameters(), 0.01, momentum=0.9, fused=True)

    def step():
        sgd.zero_grad()
        (loss := torch.nn.functional.cross_entropy(module(images), labels)).backward()
        sgd.step()
        return loss.item()

    return step


STEPS = {"minifw": minifw_step, "PyTorch": torch_step}


def run_rank(options):
    """Rank 0 prints its median step time, its first loss and the gradients' size."""
    rng, module = np.random.default_rng(data_parallel.rank()), build(resnet)
    images, labels = (
        rng.random((options.batch, 3, options.size, options.size), "f4"),
        rng.integers(0, 1000, options.batch),
    )
    step = STEPS[options.framework](module, images, labels, options.folder)
    losses, seconds = [step() for _ in range(WARM_UP_STEPS)], []
    for _ in range(options.steps):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    if data_parallel.rank() == 0:
        print(json.dumps([statistics.median(seconds), losses[0], sum(x.nbytes for x in module.parameters())]))


def launch(framework, ranks):
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
    env = os.environ | dict.fromkeys(["MINIFW_THREADS", "OMP_NUM_THREADS"], "1")
    env |= {"GLOO_SOCKET_IFNAME": "lo", "MPIEXEC_TIMEOUT": "600"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *sys.argv, "--framework", framework, "--folder", folder]
        command = [*mpiexec, "-n", str(ranks), *command] if ranks > 1 else command
        return json.loads(subprocess.check_output(command, env=env, timeout=610).splitlines()[-1])


def efficiency(alone, together, gradient_bytes, machines, gigabits):
    """A ring allreduce takes 2 (n - 1) turns for each bucket. Half a step hides all buckets but the last."""
    buckets = gradient_bytes / tuning.BUCKET_BYTES
    ring = 2 * (machines - 1) * (buckets * LATENCY + gradient_bytes / machines / (gigabits * 1e9 / 8))
    return alone / (max(alone, together) + max(ring / buckets, ring - alone / 2))


def main(options):
    cases = [(framework, ranks) for framework in STEPS for ranks in (1, 2)]
    rounds = [{case: launch(*case) for case in cases} for _ in range(options.rounds)]
    seconds = {case: min(results[case][0] for results in rounds) for case in cases}
    _, losses, (gradient_bytes, *_) = zip(*rounds[0].values(), strict=True)
    np.testing.assert_allclose(losses, losses[0], rtol=1e-3)

    print(f"ResNet-18, {options.batch} images of {options.size}x{options.size} per rank, one thread per rank\n")
    print("| Framework | One rank, images/s | Two ranks, images/s | Speed-up |\n|---|---|---|---|")
    for framework in STEPS:
        one, two = (ranks * options.batch / seconds[framework, ranks] for ranks in (1, 2))
        print(f"| {framework} | {one:.1f} | {two:.1f} | {two / one:.2f}x |")

    alone, together = seconds["minifw", 1], seconds["minifw", 2]
    print(f"\nEstimated efficiency, from steps of {alone:.2f} s on one rank and {together:.2f} s on two,", end=" ")
    print(f"and {gradient_bytes / 1e6:.1f} MB of gradients\n\n| Network | 8 machines | 64 machines |\n|---|---|---|")
    for gigabits in GIGABITS:
        cells = (f"{efficiency(alone, together, gradient_bytes, n, gigabits):.0%}" for n in (8, 64))
        print(f"| {gigabits} Gbit/s | {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch": 32, "size": 224, "steps": 8, "rounds": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("framework", "folder"):
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    (run_rank if arguments.framework else main)(arguments)
