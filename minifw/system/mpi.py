"""The processes of an MPI job, and how they keep in step.

Each exchange begins with all ranks saying what they are about to do, and a rank that exits says so in the same way.
So ranks that disagree, or wait for one that has gone, get an error where MPI would hang or mix up their data.
"""

import atexit
import ctypes
import faulthandler
import hashlib
import os
import sys
import time
from collections.abc import Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

import numpy as np

from minifw import tuning
from minifw.refusals import Refusal, require

_LAUNCHED = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_LAUNCHED_SIZE = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_JOINED = "MINIFW_JOINED"  # a rank's own subprocesses inherit the launcher's variables, but are not ranks
_EXIT = [("exit", "")]

Fact = tuple[str, str]
"""What the ranks compare, and how an error words it."""


class Job:
    """This process among the ranks."""

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as problem:
            raise RuntimeError(f"MPI cannot be loaded ({problem}); install minifw[mpi] and an MPI library") from None
        self.mpi: Any = MPI
        self.comm: Any = MPI.COMM_WORLD.Dup()  # so that the user's own messages cannot meet ours
        self.rank: int = self.comm.rank
        self.size: int = self.comm.size
        self.machine: Any = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
        self.cuda_aware = bool(query and query())
        self._gone = ""
        self._report = sys.excepthook
        sys.excepthook = self._abort
        atexit.register(self._leave)

    def _abort(self, *exception: Any) -> None:
        print(f"rank {self.rank} of {self.size} failed:", file=sys.stderr)
        self._report(*exception)
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # for the launcher to pass on the error before it is told to stop
        self.comm.Abort(1)

    def _leave(self) -> None:
        if not self._gone and not self.mpi.Is_finalized():
            self._difference(_EXIT)

    def all_same(self, lines: Sequence[str]) -> bool:
        """Whether every rank has these lines. A long wait for the others sleeps, where MPI would spin."""
        require(not self._gone, self._gone)
        digest = int.from_bytes(hashlib.blake2b(repr(list(lines)).encode(), digest_size=7).digest())
        extremes = np.array([digest, -digest], np.int64)
        start = time.monotonic()
        request = self.comm.Iallreduce(self.mpi.IN_PLACE, extremes, self.mpi.MAX)
        while not request.Test():
            waited = time.monotonic() - start
            time.sleep(min(waited * tuning.MPI_SLEEP_SHARE, tuning.MPI_SLEEP_SECONDS))
        return bool(extremes[0] == -extremes[1])

    def _difference(self, facts: list[Fact]) -> str:
        if self.all_same([key for key, _ in facts]):
            return ""
        everyone = self.comm.allgather(facts)
        if _EXIT in everyone:
            self._gone = f"rank {everyone.index(_EXIT)} has exited while others still need it"
            return self._gone
        rows = zip_longest(*everyone, fillvalue=("", "nothing more"))
        row, other = next((row, i) for row in rows for i, (key, _) in enumerate(row) if key != row[0][0])
        return f"the ranks differ: rank 0 has {row[0][1]:.500}, but rank {other} has {row[other][1]:.500}"

    def agree(self, *facts: str | Fact) -> None:
        """Refuse on every rank, naming the first difference, unless all state the same."""
        worded = [(fact, fact) if isinstance(fact, str) else fact for fact in facts]
        if difference := self._difference(worded):
            raise Refusal(difference)


@cache
def job() -> Job | None:
    """The job that an MPI launcher started this process in. One process alone has none, and never loads MPI."""
    launched = max(int(os.environ.get(name, 0)) for name in _LAUNCHED_SIZE)
    if launched == 1 or _JOINED in os.environ or not any(name in os.environ for name in _LAUNCHED):
        return None
    # MPI waits for ever, and without letting Python run, for a rank that died before it joined.
    faulthandler.dump_traceback_later(float(os.environ.get("MINIFW_JOIN_SECONDS", 300)), exit=True, file=2)
    try:
        joined = Job()
    finally:
        faulthandler.cancel_dump_traceback_later()
    if joined.size < launched:
        raise RuntimeError(f"{launched} ranks were launched, but MPI sees {joined.size}; use its library's own mpiexec")
    os.environ[_JOINED] = "1"
    return joined if joined.size > 1 else None
