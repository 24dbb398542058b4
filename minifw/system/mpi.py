"""The processes of an MPI job, and how they keep in step.

Each exchange begins with all ranks saying what they are about to do, and a rank that exits says so in the same way.
So ranks that disagree, or wait for one that has gone, get an error where MPI would hang or mix up their data. A rank
whose run fails in the middle of an exchange says that it withdraws, which makes that exchange void for all.
"""

import atexit
import ctypes
import faulthandler
import hashlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, pairwise, zip_longest
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from minifw import tuning
from minifw.refusals import Refusal, require

_LAUNCHED = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_LAUNCHED_SIZE = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_JOINED = "MINIFW_JOINED"  # a rank's own subprocesses inherit the launcher's variables, but are not ranks
_EXIT = [("exit", "")]
_WITHDRAWAL = [("withdrawal", "")]

MAX_MESSAGE_BYTES = 1 << 30
"""Open MPI up to version 5 refuses counts of 2**31 and more."""

T = TypeVar("T")
Vector = Any
"""Of NumPy, or of CuPy if MPI can read that."""

Fact = tuple[str, str]
"""What the ranks compare, and how an error words it."""


class Withdrawn(Exception):
    """Another rank has given up the exchange."""


def _pieces(x: Vector) -> Iterator[Vector]:
    step = MAX_MESSAGE_BYTES // x.dtype.itemsize
    return (x[start : start + step] for start in range(0, len(x), step))


def _wait(request: Any) -> None:
    """A long wait sleeps, where MPI would spin."""
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        time.sleep(min(waited * tuning.MPI_SLEEP_SHARE, tuning.MPI_SLEEP_SECONDS))


def _settle(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as problem:
        future.set_exception(problem)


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
        self.has_background = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self.undone_exchanges = 0
        """Complete ones whose runs failed afterwards, since the ranks last compared this."""
        self._queue = SimpleQueue[tuple[Future[Any], Callable[[], Any]]]()
        self._background = threading.Thread(target=self._work, name="minifw-mpi", daemon=True)
        self._background.start()  # an executor would refuse work once the main thread has ended
        self._last_in_background: Future[Any] | None = None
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
            with suppress(Refusal):
                self.agree(*_EXIT)

    def in_background(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        """One thread does such work in order. Any later exchange waits for it."""
        future = Future[T]()
        self._queue.put((future, partial(work, *arguments)))
        self._last_in_background = future
        return future

    def _work(self) -> None:
        np.seterr(all="ignore")
        while True:
            _settle(*self._queue.get())

    def all_same(self, lines: Sequence[str]) -> bool:
        """Whether every rank has these lines."""
        if self._last_in_background and threading.current_thread() is not self._background:
            self._last_in_background.exception()
            self._last_in_background = None
        require(not self._gone, self._gone)
        digest = int.from_bytes(hashlib.blake2b(repr(list(lines)).encode(), digest_size=7).digest())
        extremes = np.array([digest, -digest], np.int64)
        _wait(self.comm.Iallreduce(self.mpi.IN_PLACE, extremes, self.mpi.MAX))
        return bool(extremes[0] == -extremes[1])

    def _compare(self, facts: list[Fact], detail: str = "") -> bool:
        """One round of `agree`. Returns whether all ranks have the same `detail` too."""
        if self.all_same([detail, *(key for key, _ in facts)]):
            return True
        everyone = self.comm.allgather(facts)
        if _WITHDRAWAL in everyone:
            raise Withdrawn
        if _EXIT in everyone:
            self._gone = f"rank {everyone.index(_EXIT)} has exited while others still need it"
            raise Refusal(self._gone)
        for row in zip_longest(*everyone, fillvalue=("", "nothing more")):
            first, wording = row[0]
            for rank, (key, other) in enumerate(row):
                if key != first:
                    raise Refusal(f"the ranks differ: rank 0 has {wording:.500}, but rank {rank} has {other:.500}")
        return False

    def agree(self, *facts: str | Fact) -> None:
        """Refuse on every rank, naming the first difference, unless all state the same."""
        while True:
            with suppress(Withdrawn):
                self._compare([(fact, fact) if isinstance(fact, str) else fact for fact in facts])
                return

    def agree_once(self, facts: Sequence[str], detail: str) -> bool:
        """Likewise, but it passes `Withdrawn` on. Returns whether all have the same `detail`, which may differ."""
        return self._compare([(fact, fact) for fact in facts], detail)

    def withdraw(self) -> None:
        """In place of the next agreement that the others expect."""
        with suppress(Withdrawn):
            self._compare(_WITHDRAWAL)

    def add_up(self, x: Vector, in_background: bool) -> None:
        """Each rank's vector becomes the sum of all. In the background, it leaves the core to others while it waits."""
        for piece in _pieces(x):
            if in_background:
                _wait(self.comm.Iallreduce(self.mpi.IN_PLACE, piece))
            else:
                self.comm.Allreduce(self.mpi.IN_PLACE, piece)

    def broadcast(self, x: Vector, root: int) -> None:
        for piece in _pieces(x):
            self.comm.Bcast([piece, self.mpi.BYTE], root)

    def gather(self, own: Vector, whole: Vector, sizes: Sequence[int]) -> None:
        """Every rank's vector, one after another. `sizes` has the length of each."""
        if whole.nbytes <= MAX_MESSAGE_BYTES:
            counts = [size * whole.dtype.itemsize for size in sizes]
            self.comm.Allgatherv([own, self.mpi.BYTE], [whole, counts, self.mpi.BYTE])
            return
        for root, (start, stop) in enumerate(pairwise(accumulate(sizes, initial=0))):
            if root == self.rank:
                whole[start:stop] = own
            self.broadcast(whole[start:stop], root)

    def from_rank_0(self, value: T) -> T:
        """Any object that pickles, however large."""
        from mpi4py.util import pkl5

        shared: T = pkl5.Intracomm(self.comm).bcast(value)
        return shared


def _srun_tasks() -> int:
    """How many processes Slurm started together with this one. A batch script has the number, but is alone."""
    is_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    if is_batch_script or "SLURM_NTASKS" not in os.environ:
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ["SLURM_NTASKS"])


def _join() -> Job:
    """MPI waits for ever, and without letting Python run, for a rank that died before it joined."""
    faulthandler.dump_traceback_later(float(os.environ.get("MINIFW_JOIN_SECONDS", 300)), exit=True, file=2)
    try:
        return Job()
    finally:
        faulthandler.cancel_dump_traceback_later()


@cache
def job() -> Job | None:
    """The job that an MPI launcher started this process in. One process alone has none, and never loads MPI."""
    launched = max(int(os.environ.get(name, 0)) for name in _LAUNCHED_SIZE)
    tasks = launched or _srun_tasks()
    has_rank = any(name in os.environ for name in _LAUNCHED)
    if launched == 1 or _JOINED in os.environ or not (has_rank or tasks > 1):
        return None
    joined = _join()
    if joined.size < launched:
        raise RuntimeError(f"{launched} ranks were launched, but MPI sees {joined.size}; use its library's own mpiexec")
    if joined.size == 1 < tasks:
        raise RuntimeError(
            f"srun started {tasks} tasks, but MPI starts each alone, so each would train as rank 0. Give srun the "
            "--mpi option that suits the MPI library, such as pmix or pmi2, or use mpiexec. If the tasks are meant to "
            "be separate, unset SLURM_NTASKS in each"
        )
    os.environ[_JOINED] = "1"
    return joined if joined.size > 1 else None
