"""Check the random nets of a range of seeds. Each failure gets a line, and the run goes on."""

import faulthandler
import sys
import time
import traceback
from collections import Counter, defaultdict
from tempfile import TemporaryDirectory

import click
from helpers import fallbacks
from helpers.gpu import cupy_stand_in, gpu_emulator
from helpers.whole_nets import checks, models
from helpers.whole_nets.checks import Fault, check
from helpers.whole_nets.models import build

from minifw.ops.errors import signature
from minifw.proto.arguments import argument_value


def show(seed):
    with TemporaryDirectory() as folder:
        b = build(seed, folder)
    for name, x in b.feeds.items():
        print(f"{name}: {x.dtype} {x.shape}")
    for op in b.net.Proto().op:
        print(signature(op), op.engine, {argument.name: argument_value(argument) for argument in op.arg})


@click.command(help=__doc__)
@click.argument("count", type=int)
@click.option("--first", default=0, help="The first seed.")
@click.option("--verbose", is_flag=True, help="Print each net, and the traceback of each failure.")
@click.option("--gpu", is_flag=True, help="Put every net on a real GPU.")
def main(count, first, verbose, gpu):
    faulthandler.enable()
    if gpu:
        models.place_of = checks.place_of = lambda seed: "gpu"
    else:
        sys.modules.update(cupy=cupy_stand_in, cudnn=None)
    counts, failures = Counter(), defaultdict(list)
    for seed in range(first, first + count):
        try:
            if verbose:
                show(seed)
            with fallbacks.only_named():
                counts += check(seed)
        except (Exception, fallbacks.UnnamedFallback) as problem:
            line = str(problem).partition("\n")[0]
            line = line if isinstance(problem, Fault) else f"{type(problem).__name__}: {line}"
            failures[line.partition(":")[0]].append(seed)
            print(f"seed {seed} ({models.place_of(seed)}): {line}", flush=True)
            if verbose:
                traceback.print_exc()
        gpu_emulator.unassembled.clear()
    for outcome, number in sorted(counts.items()):
        print(f"{number:10} {outcome}")
    for kind, seeds in sorted(failures.items()):
        print(f"{len(seeds):10} FAILED, {kind}: seeds {', '.join(map(str, seeds[:10]))}")
    print(f"{count:10} nets, at {time.process_time() / count:.3f} s of processor time each")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
