"""How much memory this process can have, so that a request for more is refused before any of it is touched."""

import os
from contextlib import suppress
from pathlib import Path

from minifw import tuning

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_bytes() -> int:
    """The least of the machine's memory, its container's share and the process's own limit."""
    limits = [1 << 62]
    with suppress(ImportError):  # Windows never promises memory that it lacks, so there the allocation itself fails
        import resource

        limits += [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for name in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(name).read_text()))
    return min(limit for limit in limits if limit > 0)


def shortage(nbytes: int) -> str:
    """The end of an error message if `nbytes` is too much, or else ""."""
    if nbytes < tuning.UNCHECKED_BYTES:
        return ""
    usable = usable_bytes()
    if nbytes <= usable:
        return ""
    return f"{nbytes / 2**30:.1f} GiB, but this process can have only {usable / 2**30:.1f} GiB of memory"
