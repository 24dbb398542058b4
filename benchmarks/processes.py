"""Measuring in a new process, and that process's memory."""

import json
import os
import subprocess
import sys
from pathlib import Path


def status(field):
    """A line of the kernel's account of this process, in MB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def forget_peak():
    """Let `status("VmHWM")` start again from the memory now in use."""
    Path("/proc/self/clear_refs").write_text("5")


def in_new_process(function, *arguments, **variables):
    """The result of a function of a benchmark's script, with these environment variables. Both go through JSON."""
    script = Path(function.__code__.co_filename)
    command = [sys.executable, __file__, script.stem, function.__name__, json.dumps(arguments)]
    return json.loads(subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.PIPE).stdout)


if __name__ == "__main__":
    module, name, encoded = sys.argv[1:]
    print(json.dumps(getattr(__import__(module), name)(*json.loads(encoded))))
