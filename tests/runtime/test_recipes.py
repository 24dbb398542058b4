"""Every blob can be fetched, although a run of a created net stores few."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minifw import core, tuning
from minifw.backends.cpu import memory
from minifw.runtime import recipe
from minifw.runtime.plan import Plan
from minifw.runtime.recipe import Recipe
from minifw.tuning import PIN_LIFETIME
from minifw.workspace import Workspace


@pytest.fixture
def plans_run(monkeypatch):
    """The blobs that each plan stored, as the plans are run."""
    log, build = [], Plan.__init__

    def logging_build(self, *args, **options):
        build(self, *args, **options)
        run = self.run
        self.run = lambda inputs: log.append([y.name for y in self.outputs]) or run(inputs)

    monkeypatch.setattr(Plan, "__init__", logging_build)
    return log


def chain(ws):
    net = core.Net("chain")
    net.Scale("x", "a", scale=2.0).Scale([], "b", scale=3.0).Scale([], "y", scale=5.0)
    ws.feed("x", [1.0, 2.0])
    return ws.create_net(net)


def test_a_replay_computes_one_blob_from_the_inputs_of_its_run(plans_run):
    chain(ws := Workspace()).run()
    ws.feed("x", [0.0])
    assert [ws.fetch(name).tolist() for name in "babay"] == [[6, 12], [2, 4], [6, 12], [2, 4], [30, 60]]
    assert plans_run == [["y"], ["b"], ["a"]]


def test_one_replay_serves_all_that_another_net_reads(plans_run):
    chain(ws := Workspace()).run()
    ws.run(core.CreateOperator("Add", ["a", "b"], "sum"))
    assert ws.fetch("sum").tolist() == [8, 16]
    assert plans_run == [["y"], ["a", "b"], ["sum"]]


def deep(ws, depth, size):
    """Blob `i` is x + i + 1. Each takes a kernel, so that the run has working memory."""
    net, x = core.Net("deep"), "x"
    for i in range(depth):
        x = net.FC([x, "identity", "one"], f"h{i}")
    x.SumElements([], "total")
    ws.feed("x", np.zeros((size // 16, 16), "f")), ws.feed("identity", np.eye(16, dtype="f"))
    ws.feed("one", np.ones(16, "f"))
    return ws.create_net(net)


@pytest.mark.parametrize("order", [sorted, reversed, np.random.default_rng(0).permutation])
def test_fetching_every_blob_costs_a_few_runs(order, monkeypatch):
    monkeypatch.setattr(tuning, "FORESEEN_BYTES", 0)
    deep(ws := Workspace(), 200, 64).run()
    products, build = [], Plan.__init__
    monkeypatch.setattr(Plan, "__init__", lambda *args, **kw: products.append(len(args[1])) or build(*args, **kw))
    for i in order(range(200)):
        np.testing.assert_array_equal(ws.fetch(f"h{i}"), np.full((4, 16), i + 1))
    assert sum(products) <= 6 * 200
    assert len(products) <= 14


@pytest.fixture
def peak():
    """A function that gives the most bytes in use since its last call."""

    def read():
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        return most

    gc.collect()
    memory.release_spares()
    tracemalloc.start()
    yield read
    tracemalloc.stop()


def test_a_fetch_takes_the_memory_of_the_run_and_of_its_blob(peak):
    size, slack = 1 << 22, 4 << 20
    deep(ws := Workspace(), 12, size).run()
    of_the_run = peak()
    for i in (10, 0, 5):
        assert ws.fetch(f"h{i}")[-1, -1] == i + 1
        assert peak() < of_the_run + 4 * size + slack


def test_computed_blobs_stay_within_a_share_of_the_memory(peak, monkeypatch):
    size = 1 << 20
    monkeypatch.setattr(recipe, "usable_bytes", lambda: 4 * size * 5 / tuning.RECIPE_MEMORY_SHARE)
    deep(ws := Workspace(), 40, size).run()
    of_the_run = peak()
    for i in range(40):
        assert ws.fetch(f"h{i}")[-1, -1] == i + 1
    assert peak() < of_the_run + 4 * size * 10


def test_a_blob_that_is_read_on_every_run_is_pinned_until_it_goes_unread(plans_run):
    net = chain(ws := Workspace())
    for i in range(3 * PIN_LIFETIME):
        ws.feed("x", [i, 1.0])
        net.run()
        assert ws.fetch("a").tolist() == [2 * i, 2]
    assert plans_run[4:] == [["a", "y"]] * (3 * PIN_LIFETIME - 2)
    for _ in range(PIN_LIFETIME + 1):
        net.run()
    assert plans_run[-1] == ["y"]


def test_an_occasional_read_pins_nothing(plans_run):
    net = chain(ws := Workspace())
    for _ in range(3):
        net.run(), net.run()
        ws.fetch("a"), ws.fetch("a")
    assert ["a", "y"] not in plans_run


def test_a_run_frees_the_inputs_of_the_one_before():
    net = chain(ws := Workspace())
    first = weakref.ref(ws.blobs["x"].value.data)
    net.run()
    ws.feed("x", [3.0, 4.0])
    assert first() is not None
    net.run()
    gc.collect()
    assert first() is None


def test_a_shape_error_leaves_every_blob_as_it_was():
    net, ws = core.Net("sum"), Workspace()
    net.Add([net.Scale("x", "a", scale=2.0), "z"], "y")
    ws.feed("x", [1.0, 2.0]), ws.feed("z", [1.0, 1.0])
    (running := ws.create_net(net)).run()
    ws.feed("x", [1.0, 2.0, 3.0])
    with pytest.raises(RuntimeError, match="Add"):
        running.run()
    assert (ws.fetch("a").tolist(), ws.fetch("y").tolist()) == ([2, 4], [3, 5])


def noise(ws, seed):
    net = core.Net("noise")
    net.UniformFill([], "u", shape=[50], random_seed=seed).Scale([], "y", scale=2.0)
    return ws.create_net(net)


def draws(ws, net, count):
    return [net.run() or ws.fetch("y").tolist() for _ in range(count)]


def test_a_replay_sees_the_same_random_numbers():
    first, second = draws(ws := Workspace(), noise(ws, None), 2)
    assert isinstance(ws.blobs["u"].content, Recipe)
    assert first != second == (2 * ws.fetch("u")).tolist()


def test_a_new_net_starts_from_its_seed_unless_its_stream_was_restored():
    expected = draws(ws := Workspace(), noise(ws, 1), 3)
    assert draws(ws, noise(ws, 2), 1) != expected[:1]
    assert draws(ws, noise(ws, 1), 2) == expected[:2]
    ws.random_streams["u"] = int(ws.random_streams["u"])
    assert draws(ws, noise(ws, 1), 1) == expected[2:]


def test_a_child_follows_its_parents_reset():
    child = Workspace(parent := Workspace())
    parent.feed("x", [1.0])
    child.run(op := core.CreateOperator("Negative", "x", "y"))
    parent.reset()
    parent.feed("x", [2.0])
    child.run(op)
    assert child.fetch("y") == [-2]
    assert not parent.has_blob("y")


NAMES = st.sampled_from("abcde")
FUNCTIONS = {"Add": np.add, "Sub": np.subtract, "Max": np.maximum, "Python": lambda x, y: x - y / 2}
NETS = st.lists(st.tuples(st.sampled_from(list(FUNCTIONS)), NAMES, NAMES, NAMES), min_size=1, max_size=6)


def subtract_half(inputs, outputs):
    outputs[0].feed(inputs[0].data - inputs[1].data / 2)


@settings(max_examples=60)
@given(st.tuples(NETS, NETS), st.lists(st.tuples(st.sampled_from([0, 1, "feed", "fetch"]), NAMES), max_size=25))
def test_any_order_of_feeds_runs_and_fetches_matches_numpy(programs, actions):
    ws, rng, nets = Workspace(), np.random.default_rng(0), []
    expected = {name: rng.integers(-8, 8, 3).astype(np.float32) for name in "abcde"}
    for name, value in expected.items():
        ws.feed(name, value)
    programs = [[(kind, x, y, x if z == y else z) for kind, x, y, z in program] for program in programs]
    for program in programs:
        net = core.Net("random")
        for kind, x, y, z in program:
            (net.Python(subtract_half) if kind == "Python" else getattr(net, kind))([x, y], z)
        nets.append(ws.create_net(net))
    for action, name in [*actions, *(("fetch", name) for name in expected)]:
        if action == "fetch":
            np.testing.assert_array_equal(ws.fetch(name), expected[name])
        elif action == "feed":
            expected[name] = rng.integers(-8, 8, 3).astype(np.float32)
            ws.feed(name, expected[name])
        else:
            nets[action].run()
            for kind, x, y, z in programs[action]:
                expected[z] = FUNCTIONS[kind](expected[x], expected[y])
