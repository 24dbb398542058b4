"""Launches that run at the same time, and how much of a training step many threads can share."""

from itertools import combinations

import numpy as np
import pytest
from helpers.random_nets import RandomNet

from minifw import brew, optimizer, workspace
from minifw.backends.cpu import table
from minifw.backends.cpu.compiling import CompiledTrace
from minifw.codegen import compiler
from minifw.codegen.kernel import Address
from minifw.modeling.model_helper import ModelHelper


def spans(member, only_written):
    """From the arguments of its launches, as (slot, start, stop)."""
    given = {x.buffer for launch in member.launches for x in launch.leaves if isinstance(x, Address)}
    buffers = given.intersection(member.buffers_written) if only_written else given
    return [(x.slot, x.start, x.start + x.nbytes) for x in buffers if not x.per_thread]


@pytest.mark.parametrize("thread_count", [2, 64])
@pytest.mark.parametrize("seed", range(4))
def test_no_member_of_a_wave_writes_what_another_uses(seed, thread_count, set_threads, monkeypatch):
    set_threads(thread_count)
    waves, place = [], table.place_buffers
    monkeypatch.setattr(table, "place_buffers", lambda made: waves.extend(made) or place(made))
    monkeypatch.setattr(compiler, "address_of", lambda _: 0)
    model, ws = RandomNet(seed, training=True), workspace.Workspace()
    for name, array in model.arrays.items():
        ws.feed(name, array)
    workspace.explaining.explain(ws, ws.create_net(model.net).name)
    pairs = [pair for wave in waves for pair in combinations(wave, 2)]
    assert pairs
    for writer, user in pairs + [pair[::-1] for pair in pairs]:
        for slot, start, stop in spans(writer, True):
            assert not [x for x in spans(user, False) if x[0] == slot and x[1] < stop and start < x[2]]


def layer(model, x, name, channels, filters, kernel, stride=1, group=1, relu=True):
    options = {"stride": stride, "pad": kernel // 2, "group": group, "no_bias": True}
    y = brew.conv(model, x, name, channels, filters, kernel, **options)
    y = brew.spatial_bn(model, y, f"{name}_bn", filters, is_test=False)
    return brew.relu(model, y, y) if relu else y


def residual(model):
    x = brew.max_pool(model, layer(model, "data", "stem", 3, 64, 7, 2), "pool", kernel=3, stride=2, pad=1)
    for i, (c, m, stride) in enumerate([(64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)]):
        y = layer(model, layer(model, x, f"a{i}", c, m, 3, stride), f"b{i}", m, m, 3, relu=False)
        skip = x if c == m else layer(model, x, f"skip{i}", c, m, 1, stride, relu=False)
        x = model.Relu(model.Sum([y, skip], f"sum{i}"), f"out{i}")
    return x, m


def separable(model):
    x, c = layer(model, "data", "stem", 3, 16, 3, 2), 16
    for i, (m, stride) in enumerate([(24, 2), (32, 2), (64, 2), (96, 1), (160, 2), (160, 1)]):
        x = layer(model, layer(model, x, f"a{i}", c, 6 * c, 1), f"b{i}", 6 * c, 6 * c, 3, stride, 6 * c)
        x, c = layer(model, x, f"c{i}", 6 * c, m, 1, relu=False), m
    return x, c


def waves_of(entries):
    at = 0
    while at < len(entries):
        yield entries[at : at + max(entries[at].together, 1)]
        at += max(entries[at].together, 1)


@pytest.mark.parametrize("body", [residual, separable])
def test_little_of_a_training_step_cannot_be_divided(body, ws, set_threads, monkeypatch):
    """By the planner's own cycles, at batch 64. A wave takes at least as long as its longest task."""
    model = ModelHelper("step")
    x, channels = body(model)
    scores = brew.fc(model, model.AveragePool(x, "mean", global_pooling=True), "scores", channels, 1000)
    model.AddGradientOperators([model.SoftmaxWithLoss([scores, "label"], ["softmax", "loss"])[1]])
    optimizer.build_sgd(model, 0.1, momentum=0.9)
    workspace.RunNetOnce(model.param_init_net)
    workspace.blobs.update(data=np.zeros((64, 3, 112, 112), "f4"), label=np.zeros(64, "i4"))
    workspace.CreateNet(model.net)
    tables, make = [], CompiledTrace.__init__
    monkeypatch.setattr(CompiledTrace, "__init__", lambda self, x: make(self, x) or tables.append(self.code.table))
    monkeypatch.setattr(compiler, "address_of", lambda _: 0)
    set_threads(64)
    workspace.Explain(model.net)
    entries = [entry for each in tables for entry in each.entries if hasattr(entry, "together")]
    total = sum(entry.cycles for entry in entries)
    shared = [wave for wave in waves_of(entries) if wave[0].together]
    undivided = total - sum(entry.cycles for wave in shared for entry in wave)
    longest = (max(entry.cycles / (entry.stop - entry.first) for entry in wave) for wave in shared)
    least = undivided + sum(map(max, longest, (sum(entry.cycles for entry in wave) / 64 for wave in shared)))
    assert undivided / total < 0.001
    assert total / least > 58
    assert len(shared) < 0.35 * len(entries)
