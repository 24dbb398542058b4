"""Whatever the planner fuses, reorders or leaves out, every blob has the value that the definitions give it."""

import numpy as np
import pytest
from helpers.random_nets import RandomNet
from hypothesis import given, settings
from hypothesis import strategies as st

from minifw import core, workspace
from minifw.codegen import target


class Pair:
    """The net on kernels in one workspace, and operator by operator on the definitions in another."""

    def __init__(self, model):
        self.model, self.planned, self.plain = model, workspace.Workspace(), workspace.Workspace()
        for name, array in model.arrays.items():
            self.feed(name, array)
        definitions = model.net.Clone("definitions")
        for op in definitions.Proto().op:
            op.engine = "NUMPY"
        self.nets = self.planned.create_net(model.net), self.plain.create_net(definitions)

    def feed(self, name, array):
        for ws in (self.planned, self.plain):
            ws.feed(name, array)

    def run(self):
        for net in self.nets:
            net.run()

    def check(self, name):
        got, expected = (ws.fetch(name) for ws in (self.planned, self.plain))
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), name
        # The floor is for gradients that cancel to 0, such as that of a bias before batch norm.
        error, scale = (np.linalg.norm(x) for x in (got.astype("d") - expected, expected.astype("d")))
        assert error <= 1e-4 * scale + 1e-6 * got.size**0.5, f"{name} in\n{self.model.net.Proto()}"


def exercise(model):
    pair = Pair(model)
    pair.run()
    names = pair.plain.names()
    for _ in range(12):
        action, name = model.pick("run", "run", "feed", "fetch", "fetch", "read"), model.pick(*names)
        if action == "run":
            pair.run()
        elif action == "feed":
            name = model.pick("data", model.pick(*model.parameters))
            pair.feed(name, model.rng.permutation(model.arrays[name].ravel()).reshape(model.arrays[name].shape))
        elif action == "read":
            for ws in (pair.planned, pair.plain):
                ws.run(core.CreateOperator("Copy", name, "copy"))
            pair.check("copy")
        else:
            pair.check(name)
    for name in names:
        pair.check(name)


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize("training", [False, True])
@settings(max_examples=max(settings.default.max_examples // 5, 1))
@given(seed=st.integers(0, 2**32))
def test_feeds_runs_and_fetches_in_any_order(training, checked, seed):
    with target.using(target.named(checked=checked)):
        exercise(RandomNet(seed + 2 * checked, training))


@pytest.mark.parametrize("name", ["avx2", "sse4", "neon"])
@settings(max_examples=max(settings.default.max_examples // 8, 1))
@given(seed=st.integers(0, 2**32))
def test_narrower_vectors(name, seed):
    if not target.runs_here(narrow := target.named(name)):
        pytest.skip(f"this processor cannot run {name}")
    with target.using(narrow):
        exercise(RandomNet(seed + 10, training=True))


@settings(max_examples=max(settings.default.max_examples // 5, 1))
@given(seed=st.integers(0, 2**32))
def test_what_is_stored_changes_no_bit(seed):
    model, found = RandomNet(seed, training=True), []
    names = sorted({name for op in model.net.Proto().op for name in op.output})
    for stored in ([], [name for name in names if model.pick(0, 1)], names):
        net, ws = model.net.Clone("storing"), workspace.Workspace()
        net.Proto().external_output.extend(stored)
        for name, array in model.arrays.items():
            ws.feed(name, array)
        running = ws.create_net(net)
        running.run()
        for name in model.arrays if stored is names else ():  # they lose their layouts
            ws.feed(name, ws.fetch(name))
        running.run()
        found.append({name: ws.fetch(name).tobytes() for name in model.rng.permutation(names)})
    assert [name for name in names if len({each[name] for each in found}) > 1] == []


def test_float64():
    exercise(RandomNet(3, training=True, dtype="d"))
