"""The pool, on tables of kernels that watch each other. No test depends on how many cores there really are."""

import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.workloads import ConvNet, close, in_threads

from minifw import workspace
from minifw.backends.cpu import threads
from minifw.backends.cpu.linking import LinkedTable
from minifw.backends.cpu.sharing import give_way_address, spin
from minifw.backends.cpu.table import tabulate
from minifw.backends.cpu.tasks import Cut, scratch
from minifw.codegen import compiler
from minifw.codegen.builder import builder
from minifw.codegen.control import Variable, as_long_as, when
from minifw.codegen.kernel import ARENA_SLOT, Buffer, kernel, task_index
from minifw.codegen.values import Register, equal
from minifw.system import cores
from minifw.system.threads import on_own_threads
from minifw.tensor_types import INT64
from minifw.workspace.explaining import explain

WORDS = 1 << 12
SHARED = Buffer(WORDS * 8, ARENA_SLOT + 1).pointer(INT64)
PATIENCE = 1 << 30  # spins, which are many seconds


def linked(waves):
    table, functions = tabulate(launch for wave in waves for launch in wave)
    for function in functions:
        compiler.address_of(function)
    together = [len(wave) * (i == 0) for wave in waves for i in range(len(wave))]
    entries = [entry._replace(together=n) for entry, n in zip(table.entries, together, strict=True)]
    return LinkedTable(table._replace(entries=entries))


def run(table, words):
    table.run(table.bases([words.ctypes.data]))
    return words


@kernel
def count(*, words, first, due):
    """Word 0 counts all tasks, and word 1 those that began before the earlier waves had ended."""
    with when(words.atomic_load() < due):
        (words + 1).atomic_add(1)
    (words + 2 + first + task_index()).atomic_add(1)
    words.atomic_add(1)


@pytest.mark.parametrize(("thread_count", "callers"), [(2, 1), (3, 5), (9, 1), (20, 3), (70, 2)])
def test_each_task_runs_once_and_after_the_earlier_waves(thread_count, callers, set_threads):
    set_threads(thread_count)
    rng, waves, total = np.random.default_rng(thread_count), [], 0
    for _ in range(20):
        due, wave = total, []
        for tasks in rng.choice([1, 2, 7, 9, 64, 65], rng.integers(1, 4)).tolist():
            wave.append(count(words=SHARED, first=total, due=due).over(tasks))
            total += tasks
        waves.append(wave)
    table = linked(waves)

    def call(_):
        for _ in range(10):
            assert run(table, np.zeros(WORDS, INT64))[: total + 3].tolist() == [total, 0, *[1] * total, 0]

    in_threads(call, callers)


@kernel
def meet(*, words, own, due, give_way):
    """It waits until word 0 has counted so many tasks, or else counts in word 1. It notes its thread's memory."""
    number = words.atomic_add(1)
    (words + 2 + number).store(Register(builder().pure(f"ptrtoint ptr {own.ref} to i64")))
    spins = Variable(0)
    with as_long_as(lambda: (words.atomic_load() < due) & (spins.value < PATIENCE)):
        spin(give_way, spins)
    with when(equal(spins.value, PATIENCE)):
        (words + 1).atomic_add(1)


def meeting(tasks, due):
    return linked([[meet(words=SHARED, own=scratch(INT64, 1), due=due, give_way=give_way_address()).over(tasks)]])


def threads_that_met(words):
    assert not words[1], "some waited in vain"
    return len(set(words[2 : 2 + words[0]]))


def test_sleeping_workers_wake_without_the_gil(set_threads, monkeypatch):
    set_threads(23)
    table = meeting(23, 23)
    assert threads_that_met(run(table, np.zeros(WORDS, INT64))) == 23
    time.sleep(0.5)
    company = threads.for_caller()
    holding_the_gil = ctypes.PYFUNCTYPE(None)(ctypes.cast(company._lead, ctypes.c_void_p).value)
    holding_the_gil.argtypes = None
    monkeypatch.setattr(company, "_lead", holding_the_gil)
    assert threads_that_met(run(table, np.zeros(WORDS, INT64))) == 23


def test_callers_have_workers_at_the_same_time(set_threads):
    """They come one by one, because a worker that waits in a task cannot move to a new seat."""
    set_threads(7)
    words, arrived = np.zeros(WORDS, INT64), 0
    with ThreadPoolExecutor(3) as callers:
        for wanted in (2, 2, 3):
            call = callers.submit(on_own_threads, wanted, run, meeting(wanted, 7), words)
            arrived += wanted
            while words[0] < arrived and not call.done():
                time.sleep(0.001)
    assert threads_that_met(words) == 7


@pytest.mark.parametrize(("first_wants", "second_gets"), [(8, 4), (2, 6)])
def test_a_second_caller_gets_its_share_and_the_first_gives_back(first_wants, second_gets, set_threads):
    set_threads(8)
    held = np.zeros(WORDS, INT64)
    with ThreadPoolExecutor(1) as other:
        first = other.submit(on_own_threads, first_wants, run, meeting(1, 2), held)
        while not held[0] and not first.done():
            time.sleep(0.001)
        try:
            assert threads_that_met(run(meeting(500, second_gets), np.zeros(WORDS, INT64))) == second_gets
        finally:
            held[0] += 1
    assert threads_that_met(run(meeting(8, 8), np.zeros(WORDS, INT64))) == 8


def workers():
    return sum(thread.name.startswith("minifw-") and thread.name[7:].isdecimal() for thread in threading.enumerate())


def test_no_more_threads_run_than_there_are_processors(set_threads, monkeypatch):
    monkeypatch.setattr(cores, "available_processors", lambda: 5)
    set_threads(64)
    ConvNet().check()
    assert (workspace.get_num_threads(), workers()) == (64, 4)
    monkeypatch.undo()


def test_ctrl_c_while_the_workers_start_leaves_none_missing(set_threads, monkeypatch):
    set_threads(11)
    start = threading.Thread.start

    def interrupted(thread):
        if thread.name == "minifw-4":
            raise KeyboardInterrupt
        start(thread)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        threads.for_caller()
    assert threads_that_met(run(meeting(11, 11), np.zeros(WORDS, INT64))) == 11


@pytest.fixture
def most_tasks(monkeypatch):
    """A function that calls another, and gives the most tasks in a launch that it ran."""
    seen, run_calls = [], LinkedTable.run_calls

    def noting(self, *arguments):
        seen.extend(entry.stop - entry.first for entry in self.table.entries)
        run_calls(self, *arguments)

    def during(work):
        work()
        seen.clear()
        work()
        return max(seen)

    monkeypatch.setattr(LinkedTable, "run_calls", noting)
    return during


@pytest.mark.parametrize("kind", ["net", "predictor"])
def test_plans_follow_the_number_of_threads(kind, set_threads, most_tasks):
    model, ws = ConvNet(), workspace.Workspace()
    net, predictor = model.create(ws, x := model.batch(128)), model.predictor()
    found = []
    for thread_count in (1, 24, 1):
        set_threads(thread_count)
        found.append(most_tasks(net.run if kind == "net" else lambda: predictor.run([x])))
    assert found[0] == found[2] < 24 <= found[1]
    assert explain(ws, net.name)


def test_a_predictor_has_its_own_number_of_threads(set_threads, most_tasks):
    set_threads(2)
    model = ConvNet()
    x = model.batch(128)
    narrow, usual, wide = (model.predictor(threads=count) for count in (1, None, 24))
    tasks = [most_tasks(lambda p=p: close(p.run([x]), [model.expected(x)])) for p in (wide, usual, narrow)]
    assert tasks[0] >= 24 > max(tasks[1:])
    assert (workspace.get_num_threads(), workers()) == (2, 23)
    with pytest.raises(ValueError, match="threads must be an integer from 1 to 1024; got 0"):
        model.predictor(threads=0)


@pytest.mark.parametrize("seed", range(5))
def test_a_cut_is_even_and_nests(seed):
    rng = np.random.default_rng(seed)
    for total, unit, parts, factor in rng.integers(1, [2000, 13, 40, 5], (100, 4)).tolist():
        coarse, fine = (Cut.into(total, count, unit) for count in (parts, parts * factor))
        starts, stops = np.transpose([coarse.range(i) for i in range(coarse.parts)])
        lengths = stops - starts
        assert [0, *stops] == [*starts, total] and not any(starts % unit)
        assert min(lengths) >= min(unit, total) and np.ptp(lengths // unit) <= 1 and max(lengths) == coarse.longest
        if fine.parts == parts * factor:
            assert [fine.range(i * factor)[0] for i in range(parts)] == starts.tolist()
