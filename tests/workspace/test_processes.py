"""Forks, exits and full disks, each in a process of its own."""

import os
import signal

import numpy as np
import pytest
from helpers.workloads import output_of, python

from minifw import core, workspace

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")

FORKS = """
import itertools, signal, threading, warnings
warnings.filterwarnings("ignore", ".*multi-threaded")
model = Perceptron()
predictor, x, done = model.predictor(), model.batch(64), threading.Event()

def repeat(work):
    for i in itertools.takewhile(lambda _: not done.is_set(), itertools.count(2)):
        work(i)

works = [lambda _: predictor.run([x]), lambda i: Perceptron((i, 3)).predictor().run([np.ones((1, i), "f4")])]
threads = [threading.Thread(target=repeat, args=[work]) for work in works]
for thread in threads:  # one is in kernels, and one in imports and LLVM
    thread.start()
statuses = []
for i in range(6):
    if not (child := os.fork()):
        signal.alarm(60)
        close(predictor.run([x]), [model.expected(x)])
        Perceptron((5, 9 + i)).check(1)
        os._exit(0)
    statuses.append(os.waitpid(child, 0)[1])
done.set()
print(statuses)
"""


def test_a_child_works_whatever_the_parent_was_doing(tmp_path):
    process = python(FORKS, MINIFW_THREADS=3, MINIFW_CACHE=tmp_path)
    assert output_of(process) == str([0] * 6)


def test_no_worker_is_left_at_a_fork():
    script = """
import threading
Perceptron().check()
before = threading.active_count()
if not os.fork():
    os._exit(0)
os.wait()
print(before, threading.active_count())
Perceptron().check()
print(threading.active_count())
"""
    assert output_of(python(script, MINIFW_THREADS=3)).split() == ["3", "1", "3"]


def test_spawn_on_one_core():
    script = """
import multiprocessing
Perceptron().check()
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
with multiprocessing.get_context("spawn").Pool(1) as pool:
    pool.apply(use_own_workspaces, [Perceptron, 16, [64]])
    print(pool.apply(workspace.get_num_threads))
    pool.apply(workspace.set_num_threads, [4])
    pool.apply(use_own_workspaces, [Perceptron, 16, [64]])
"""
    assert output_of(python(script, MINIFW_THREADS="")) == "1"


def test_exit_is_clean_while_daemon_threads_run_and_compile(tmp_path):
    script = """
import atexit, itertools, threading
atexit.register(lambda: print(Perceptron().check()))  # it runs after the workers have stopped
model, started = Perceptron(), threading.Semaphore(0)
predictor, x = model.predictor(), model.batch(64)

def repeat(work):
    for i in itertools.count(2):
        work(i)
        if i == 2:
            started.release()

for work in (lambda _: predictor.run([x]), lambda i: Perceptron((i, 3)).check(1)):
    threading.Thread(target=repeat, args=[work], daemon=True).start()
    started.acquire()
"""
    assert output_of(python(script, MINIFW_THREADS=3, MINIFW_CACHE=tmp_path)) == "None"


@pytest.mark.parametrize("db_type", ["minidb", "lmdb"])
@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_or_a_kill_loses_no_earlier_save(db_type, killed, tmp_path):
    """The limit on a file's size stands for the disk. Its signal, unless ignored, kills in the middle of a write."""
    if db_type == "lmdb":
        pytest.importorskip("lmdb")
    ws, where = workspace.Workspace(), {"db": str(tmp_path / "db"), "db_type": db_type, "absolute_path": 1}
    ws.feed("w", saved := np.arange(1000, dtype="f4"))
    ws.run(core.CreateOperator("Save", "w", [], **where))
    script = f"""
import resource, signal
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL if {killed} else signal.SIG_IGN)
workspace.FeedBlob("w", np.ones(100_000, "f4"))
os.chdir(sys.argv[1])
workspace.RunOperatorOnce(core.CreateOperator("Save", "w", [], **{where}))
"""
    process = python(script, tmp_path)
    errors = process.communicate(timeout=120)[1]
    if killed and db_type == "minidb":  # LMDB is given a short count, and stops there
        assert process.returncode == -signal.SIGXFSZ
    elif not killed:
        assert "OperatorError: Save(w)" in errors and os.listdir(tmp_path) == ["db"]
    assert process.returncode
    ws.reset()
    ws.run(core.CreateOperator("Load", [], "w", **where))
    np.testing.assert_array_equal(ws.fetch("w"), saved)


def test_importing_the_workspace_loads_no_kernels():
    script = """
assert not {"llvmlite", "minifw.backends.cpu.threads"} & sys.modules.keys()
print(workspace.get_num_threads(), "llvmlite" in sys.modules)
"""
    assert output_of(python(script, MINIFW_THREADS=5)) == "5 False"
