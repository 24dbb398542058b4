"""How many cores this process may use."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path, PurePosixPath


def quotas(root: Path = Path("/")) -> Iterator[float]:
    """The CPU quota, in cores, of each Linux control group that this process is in, up to the root."""
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        controllers, _, name = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        is_version_1 = bool(controllers)
        mount = "cpu" if is_version_1 else ""
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_version_1 else ["cpu.max"]
        own = PurePosixPath(name.lstrip("/"))
        # A container may see its own group as the root, under the name that the host knows it by.
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((root / "sys/fs/cgroup" / mount / group / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0 and period > 0:
                    yield quota / period


def processors() -> set[int]:
    """The numbers of those that this process may run on. Each hyperthread is one."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def available_processors(root: Path = Path("/")) -> int:
    """How many threads can run at once."""
    return ceil(min([len(processors()), *quotas(root)]))


def _core_of(processor: int, root: Path) -> str:
    """Linux names it by the processors that share it."""
    try:
        return (root / f"sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(processor)


def available_cores(root: Path = Path("/")) -> int:
    """A core's hyperthreads count once, because they share its multiply-add units and its cache."""
    cores = len({_core_of(processor, root) for processor in processors()})
    if sys.platform == "win32":
        import psutil

        cores = psutil.cpu_count(logical=False) or cores
    return min(cores, available_processors(root))
