"""A stage with phases gives the bits of the loops that it joins."""

import numpy as np
import pytest

from minifw import core, workspace
from minifw.codegen import target
from minifw.compiler.passes import pipeline
from minifw.workspace.explaining import explain


def softmax(net):
    net.Softmax("x", "y", axis=2)


def masked_softmax_into_a_concatenation(net):
    net.Concat([net.Softmax(net.Add(["x", "mask"], "s", broadcast=1), "p", axis=2), "x"], ["y", "sizes"], axis=2)


def layer_norm_in_place(net):
    """Its input and its result both lie in the arena."""
    net.FC(["narrow", "w", "gamma"], "wide", axis=2)
    net.LayerNorm(["wide", "gamma", "gamma"], ["n", "mean", "std"], axis=2, elementwise_affine=1)
    net.AddExternalOutput("mean")
    net.MatMul(["n", "w"], "y", axis_a=2)


def softmax_gradient(net):
    net.SoftmaxGradient(["x", net.Tanh("x", "dy")], "y", axis=2)


def run(build, shape):
    rng, ws, net = np.random.default_rng(0), workspace.Workspace(), core.Net("rows")
    batch, rows, columns = shape
    shapes = {"x": shape, "mask": (batch, 1, columns), "gamma": columns, "narrow": (batch, rows, 3), "w": (columns, 3)}
    for name, sizes in shapes.items():
        ws.feed(name, rng.standard_normal(sizes, "f"))
    build(net)
    with target.using(target.named(checked=True)):
        ws.create_net(net).run()
        return ws, any("phases" in stage.detail for stage in explain(ws, net.Name()))


@pytest.mark.parametrize("build", [softmax, masked_softmax_into_a_concatenation, layer_norm_in_place, softmax_gradient])
@pytest.mark.parametrize("shape", [(2, 3, 5), (3, 347, 11), (5, 7, 777), (2, 5, 4099)])
def test_phases_change_no_bit(build, shape, monkeypatch):
    joined, has_phases = run(build, shape)
    monkeypatch.setattr(pipeline, "join_phases", lambda stages, *_: stages)
    apart, still_has_phases = run(build, shape)
    assert has_phases and not still_has_phases
    for name in joined.names():
        np.testing.assert_array_equal(joined.fetch(name), apart.fetch(name), name)


def test_softmax_by_phases_is_right_and_writes_only_its_result():
    ws, _ = run(softmax, (3, 100, 50))
    grown = np.exp(ws.fetch("x").astype("d"))
    np.testing.assert_allclose(ws.fetch("y"), grown / grown.sum(2, keepdims=True), rtol=1e-5)
    [stage] = explain(ws, *ws.nets)
    assert stage.memory == ws.fetch("y").nbytes


@pytest.mark.parametrize(("shape", "axis"), [((1, 70_003), 1), ((5, 4099), 1), ((3, 2, 4100), 1), ((4, 5000), 0)])
@pytest.mark.parametrize("kind", ["Sum", "Max", "Min"])
def test_long_reductions_and_those_of_a_few_long_rows(ws, kind, shape, axis):
    x = np.random.default_rng(0).integers(-99, 100, shape).astype("f")
    net = core.Net("reduce")
    getattr(net, f"Reduce{kind}")("x", "y", axes=[axis], keepdims=0)
    ws.feed("x", x)
    with target.using(target.named(checked=True)):
        ws.create_net(net).run()
    np.testing.assert_array_equal(ws.fetch("y"), getattr(x, kind.lower())(axis))
