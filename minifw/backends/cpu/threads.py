"""The thread pool, and the native loop that runs a table of launches on it.

Each thread has a counter that holds a range of tasks, as `end << 32 | next`. It takes its own first, so that
the same rows stay in the same core's cache from layer to layer, and then those of the others. Whoever gets a
task by an atomic addition may read the current launch, because that cannot end before the task does. The
caller takes tasks like any worker, so it can finish alone.
"""

import atexit
import ctypes
import os
import threading
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from numbers import Integral
from typing import Any, NamedTuple

from minifw import tuning
from minifw.backends.cpu.memory import allocate, bytes_address
from minifw.codegen import target
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, as_long_as, cases, loop, when
from minifw.codegen.kernel import kernel, task_index
from minifw.codegen.memory import Pointer, pointer_to
from minifw.codegen.values import Int, Register, as_register, equal, where
from minifw.system.cores import available_cores
from minifw.system.locks import planning
from minifw.tensor_types import INT32, INT64

MAX_THREADS = 1024
ROW = 4  # words in a row of the table: function, arguments, first task, end of the tasks

# In the table of bases.
SCRATCH_SLOT = 0
SCRATCH_STRIDE_SLOT = 1

# Words of the shared state. Those that different threads write are two cache lines apart.
_APART = 16
_ACTIVE, _STOP, _YIELD, _THREADS, _THREAD_NUMBER, _ROWS = range(6)
_LAUNCH, _BASES = range(_APART, _APART + 2)
_DONE = 2 * _APART
_COUNTERS = 3 * _APART


def _run_task(row: Pointer, bases: Pointer, task: Int, thread: Int) -> None:
    b = builder()
    scratch = (bases + SCRATCH_SLOT).load() + (bases + SCRATCH_STRIDE_SLOT).load() * thread
    function, words, own = (pointer_to(address, INT64).ref for address in (row.load(), (row + 1).load(), scratch))
    b.do(f"call void {function}({as_register(task)}, ptr {words}, ptr {bases.ref}, ptr {own})")


def _has_tasks(word: Register) -> Register:
    return (word & 0xFFFFFFFF) < (word >> 32)


def _take_tasks(state: Pointer, thread: Int) -> None:
    threads = (state + _THREADS).load()
    finished = Variable(0)
    for i in loop(threads):
        counter = state + _COUNTERS + where(thread + i < threads, thread + i, thread + i - threads) * _APART
        with as_long_as(lambda: _has_tasks(counter.atomic_load())), when(_has_tasks(word := counter.atomic_add(1))):  # noqa: B023
            row, bases = (pointer_to((state + at).atomic_load(), INT64) for at in (_LAUNCH, _BASES))
            _run_task(row, bases, word & 0xFFFFFFFF, thread)
            finished.value += 1
    (state + _DONE).atomic_add(finished.value)


def _wait(state: Pointer, spins: Variable) -> None:
    b = builder()
    b.do(
        b.call("void", "llvm.x86.sse2.pause") if b.target.is_x86 else b.call("void", "llvm.aarch64.hint", ("i32", "1"))
    )
    spins.value += 1
    with when(equal(spins.value % tuning.YIELD_SPINS, 0)):
        b.do(f"call void {pointer_to((state + _YIELD).load(), INT64).ref}()")


class TableRows(NamedTuple):
    """Consecutive rows of a table, which one native call runs."""

    where: bytes
    """Two words: the address of the first, and their number."""
    is_parallel: bool


@kernel
def _run_table(*, rows: Int, bases: Int, state: Int) -> None:
    """Without a state, the caller runs everything."""
    span, shared, base_table = (pointer_to(as_register(address), INT64) for address in (rows, state, bases))
    with when(state > 0):
        (shared + _BASES).atomic_store(bases)
        (shared + _ACTIVE).atomic_store(1)
    for i in loop((span + 1).load()):
        address = span.load() + i * (ROW * INT64.itemsize)
        row = pointer_to(address, INT64)
        first = (row + 2).load()
        end = (row + 3).load()
        for parallel in cases((end - first > 1) & (state > 0)):
            if not parallel:
                for task in loop(end, first):
                    _run_task(row, base_table, task, 0)
                continue
            threads = (shared + _THREADS).load()
            goal = (shared + _DONE).atomic_load() + (end - first)
            (shared + _LAUNCH).atomic_store(address)
            for t in loop(threads):
                start, stop = (first + ((end - first) * k + threads - 1) // threads for k in (t, t + 1))
                (shared + _COUNTERS + t * _APART).atomic_store((stop << 32) | start)
            _take_tasks(shared, 0)
            spins = Variable(0)
            with as_long_as(lambda: (shared + _DONE).atomic_load() < goal):  # noqa: B023
                _wait(shared, spins)
    with when(state > 0):
        (shared + _ACTIVE).atomic_store(0)


@kernel
def _serve(*, state: Int, thread: Int) -> None:
    """Take tasks until there has been no run for a while."""
    shared = pointer_to(as_register(state), INT64)
    spins = Variable(0)

    def wanted() -> Register:
        busy = (spins.value < tuning.IDLE_SPINS) | ((shared + _ACTIVE).atomic_load() > 0)
        return busy & equal((shared + _STOP).atomic_load(), 0)

    with as_long_as(wanted):
        with when(_has_tasks((shared + _COUNTERS + thread * _APART).atomic_load())):
            _take_tasks(shared, thread)
            spins.value = 0
        _wait(shared, spins)


@kernel
def _take_part() -> None:
    """What each thread of an OpenMP team calls. OpenMP's one argument, the state, comes in the place of the task."""
    b = builder()
    state = task_index()
    shared = pointer_to(state, INT64)
    number = Register(b.assign(f"call i32 {pointer_to((shared + _THREAD_NUMBER).load(), INT64).ref}()"), INT32)
    for is_caller in cases(equal(number, 0)):
        if is_caller:
            _run_table(rows=(shared + _ROWS).load(), bases=(shared + _BASES).load(), state=state).call()
            (shared + _STOP).atomic_store(1)
        else:
            _serve(state=state, thread=number.astype(INT64)).call()


@cache
def _native() -> tuple[Any, Any]:
    from minifw.codegen.compiler import address_of

    launches = _run_table(rows=0, bases=0, state=0), _serve(state=0, thread=0)
    run, serve = (address_of(launch.function(target.named())) for launch in launches)
    run_table = ctypes.CFUNCTYPE(None)(run)
    run_table.argtypes = None  # type: ignore[assignment]  # it is given only pointers, and checks would double a call's cost
    word = ctypes.c_void_p
    return run_table, ctypes.CFUNCTYPE(None, word, word, word)(serve)


def _wake(alarm: threading.Lock) -> None:
    with suppress(RuntimeError):  # another thread just has
        alarm.release()


class _Threads:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._run, self._serve = _native()
        address, block = allocate(INT64.itemsize * (_COUNTERS + threads * _APART))
        self._address = ctypes.c_void_p(address)
        self._state = block.view(INT64)
        self._state[:] = 0
        give_way = ctypes.windll.kernel32.SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield  # type: ignore[attr-defined]
        self._state[[_YIELD, _THREADS]] = ctypes.cast(give_way, ctypes.c_void_p).value, threads


class Pool(_Threads):
    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._in_use = threading.Lock()
        self._alarms = [threading.Lock() for _ in range(threads - 1)]  # released to wake a worker
        self._workers: list[threading.Thread] = []

    def start(self) -> None:
        """If the system refuses a thread, the others take its tasks."""
        with suppress(RuntimeError):
            for i, alarm in enumerate(self._alarms, 1):
                worker = threading.Thread(target=self._work, args=(i, alarm), name=f"minifw-{i}", daemon=True)
                worker.start()
                self._workers.append(worker)

    def _work(self, thread: int, alarm: threading.Lock) -> None:
        while alarm.acquire() and not self._state[_STOP]:
            self._serve(0, self._address, thread)

    def run(self, rows: TableRows, bases: bytes) -> None:
        """While another thread uses the workers, this one runs its rows alone."""
        if rows.is_parallel and not self._in_use.locked():
            with self._in_use:
                for alarm in self._alarms:
                    if alarm.locked():
                        _wake(alarm)
                self._run(None, rows.where, bases, self._address)
        else:
            self._run(None, rows.where, bases, None)

    def close(self) -> None:
        """Stop the workers. A run that is under way, or that comes later, finishes without them."""
        self._state[_STOP] = 1
        for alarm in self._alarms:
            _wake(alarm)
        for worker in self._workers:
            worker.join()


class Team(_Threads):
    """Another library's OpenMP threads, for one calling thread. After its work they spin on the cores."""

    def __init__(self, threads: int, openmp: ctypes.CDLL) -> None:
        from minifw.codegen.compiler import address_of

        super().__init__(threads)
        self._start = openmp.GOMP_parallel
        self._member = ctypes.c_void_p(address_of(_take_part().function(target.named())))
        self._state[_THREAD_NUMBER] = ctypes.cast(openmp.omp_get_thread_num, ctypes.c_void_p).value

    def run(self, rows: TableRows, bases: bytes) -> None:
        if not rows.is_parallel or self.threads == 1:
            self._run(None, rows.where, bases, None)
            return
        state = self._state
        state[_ACTIVE] = 1  # so that no worker leaves before the caller has begun
        state[_STOP] = 0
        state[_ROWS] = bytes_address(rows.where)
        state[_BASES] = bytes_address(bases)
        self._start(self._member, self._address, self.threads, 0)


team = ContextVar[Team | None]("team", default=None)
"""While one is set, it takes the place of the pool."""


class _Current:
    threads = 0
    pool: Pool | None = None


def _checked(count: object, name: str) -> int:
    if not isinstance(count, Integral) or not 1 <= int(count) <= MAX_THREADS:
        raise ValueError(f"{name} must be an integer from 1 to {MAX_THREADS}; got {count!r}")
    return int(count)


def get_num_threads() -> int:
    """What `set_num_threads` chose, or else `MINIFW_THREADS`, or else the cores that this process may use."""
    if guests := team.get():
        return guests.threads
    if not _Current.threads:
        given = os.environ.get("MINIFW_THREADS") or str(min(available_cores(), MAX_THREADS))
        _Current.threads = _checked(int(given) if given.isdecimal() else given, "MINIFW_THREADS")
    return _Current.threads


def _stop_workers() -> None:
    with planning:
        old = _Current.pool
        _Current.pool = None
        if old:
            old.close()


def set_num_threads(count: int) -> None:
    """Run kernels on this many threads from now on. Results do not depend on it."""
    _Current.threads = _checked(count, "the number of threads")
    _stop_workers()


def pool() -> Pool | Team:
    if (current := team.get() or _Current.pool) is None:
        with planning:
            if (current := _Current.pool) is None:
                current = _Current.pool = Pool(get_num_threads())
                current.start()
    return current


def _forget_workers() -> None:
    _Current.pool = None


atexit.register(set_num_threads, 1)  # workers that are still in native code as the interpreter exits would crash it
if hasattr(os, "register_at_fork"):  # Python warns of a fork beside threads. The next run starts new ones
    os.register_at_fork(before=_stop_workers, after_in_child=_forget_workers)
