"""A depthwise layer and the 1x1 layers around it give the same bits by bands as they do one after another."""

import numpy as np
import pytest

from minifw import core, tuning, workspace
from minifw.codegen import target
from minifw.compiler.passes import pipeline
from minifw.workspace.explaining import explain


def block(seed):
    rng, net = np.random.default_rng(seed), core.Net("block")
    batch, height, width = int(rng.choice([1, 1, 3])), int(rng.integers(45, 90)), int(rng.integers(13, 40))
    narrow, wide, kernel = int(rng.choice([3, 8])), int(rng.choice([16, 21])), int(rng.choice([3, 5]))
    shapes = {
        "x": (batch, height, width, narrow),
        "expand": (wide, 1, 1, narrow),
        "mix": (wide, kernel, kernel, 1),
        "project": (narrow, 1, 1, wide),
    }
    strides = rng.integers(1, 4, 2)
    window = {
        "strides": strides.tolist(),
        "dilations": np.where(strides == 2, 1, rng.integers(1, 3, 2)).tolist(),  # a common factor makes a copy between
        "pads": rng.integers(0, kernel + 1, 4).tolist(),
    }
    net.Conv(["x", "expand"], "wide", kernel=1, order="NHWC").Relu([], "wide")
    mixed = net.Conv(["wide", "mix"], "mixed", kernel=kernel, group=wide, order="NHWC", **window)
    if seed % 3 == 0:  # as in squeeze-and-excite
        mixed = net.Mul([mixed, net.AveragePool(mixed, "mean", global_pooling=True, order="NHWC")], "gated")
    net.Conv([mixed, "project"], "y", kernel=1, order="NHWC")
    return net, {name: rng.standard_normal(shape, "f") for name, shape in shapes.items()}


def run(net, arrays):
    ws = workspace.Workspace()
    for name, array in arrays.items():
        ws.feed(name, array)
    with target.using(target.named(checked=True)):
        ws.create_net(net).run()
        return ws.fetch("y"), any("phases" in stage.detail for stage in explain(ws, net.Name()))


@pytest.mark.parametrize("seed", range(12))
def test_bands_change_no_bit(seed, monkeypatch, set_threads):
    monkeypatch.setattr(tuning, "BANDED_CACHES", 0)
    monkeypatch.setattr(tuning, "BAND_CACHE_SHARE", 0.02)
    monkeypatch.setattr(tuning, "REPEATED_LINE_SHARE", 1)
    net, arrays = block(seed)
    set_threads(1 + seed % 4)
    joined, has_phases = run(net, arrays)
    monkeypatch.setattr(pipeline, "join_bands", lambda stages, *_: stages)
    apart, still_has_phases = run(net, arrays)
    assert has_phases and not still_has_phases
    np.testing.assert_array_equal(joined, apart)
