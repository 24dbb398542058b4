"""Run seeded cases of bad input, under a cap on memory and on the time of each, and list the kinds of fault found."""

import faulthandler
import os
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import chdir
from importlib import import_module
from random import Random

import click

MEMORY_CAP = 3 << 30
CASE_SECONDS = 10
FURTHER_TURNS = 200


class TooSlow(BaseException):
    """Not an `Exception`, which the code under test might take for a refusal."""


def _interrupt(*_):
    raise TooSlow(f"it took more than {CASE_SECONDS} s of processor time")


@click.command(help=__doc__)
@click.argument("subject", type=click.Choice(["operators", "files", "control", "plans"]))
@click.argument("cases", type=int)
@click.option("--first", default=0, help="The number of the first case, which is its seed.")
@click.option("--kernels", default=0.1, help="The share of cases that also run on compiled kernels.")
@click.option("--only", default="", help="A regular expression for the operators, or the kinds of file or of case.")
@click.option("--reach", is_flag=True, help="Go on with each operator until it has had every outcome that it can have.")
def main(subject, cases, first, kernels, only, reach):
    os.environ |= {"MINIFW_CHECKED": "1", "OPENBLAS_NUM_THREADS": "1"}
    os.environ.setdefault("MINIFW_THREADS", "1")
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    signal.signal(signal.SIGPROF, _interrupt)
    faulthandler.enable()
    warnings.filterwarnings("ignore", "Ignoring unknown external data key")
    fuzzer, counts, faults = import_module(f"helpers.fuzz_{subject}"), Counter(), Counter()
    topics = [topic for topic in fuzzer.TOPICS if re.search(only, topic)]
    goals = {topic: fuzzer.goals(topic) if reach else set() for topic in topics}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for number in range(first, first + cases + reach * FURTHER_TURNS * len(topics)):
            topic, rng = topics[number % len(topics)], Random(number)
            if number >= first + cases and not goals[topic]:
                continue
            compiled = rng.random() < kernels
            if reach and not compiled and fuzzer.ON_KERNELS in goals[topic]:
                compiled = fuzzer.ONCE
            signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
            try:
                counts.update(outcomes := [*fuzzer.check(topic, rng, compiled)])
                goals[topic].difference_update(outcomes)
            except (Exception, TooSlow) as fault:
                kind = re.sub(r"[\d.]+|\(.*\)|'.*'", "", f"{type(fault).__name__}: {fault}".partition("\n")[0])
                faults[kind := f"{topic}: {kind[:100]}"] += 1
                if faults[kind] == 1:
                    print(
                        f"case {number}, {topic}:",
                        "".join(traceback.format_exception(fault, limit=-2, chain=False)),
                        flush=True,
                    )
        signal.setitimer(signal.ITIMER_PROF, 0)
    faults.update(f"{topic}: it never {goal.strip()}" for topic, left in goals.items() for goal in left)
    for outcome, count in sorted(counts.items()):
        print(f"{count:8} {outcome}")
    for kind, count in sorted(faults.items()):
        print(f"{count:8} FAULT {kind}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
