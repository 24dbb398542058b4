"""Attention runs a band of queries at a time, forward and backward, as one operator or in pieces."""

import numpy as np
import pytest

from minifw import core, workspace
from minifw.codegen import target
from minifw.compiler.passes import pipeline
from minifw.workspace.explaining import explain


def as_operator(net, size, masks):
    inputs = ["q", "k", "v", *(["keep"] if "padding" in masks else [])]
    return net.Attention(inputs, "y", is_causal="causal" in masks)


def in_pieces(net, size, masks):
    scores = net.Scale(net.BatchMatMul(["q", "k"], "products", trans_b=1, broadcast=1), "scores", scale=size**-0.5)
    if "padding" in masks:
        scores = net.Add([scores, net.StopGradient("hide", "hidden")], "masked")
    return net.BatchMatMul([net.Softmax(scores, "weights", axis=3), "v"], "y", broadcast=1)


def run(spell, masks, batch, heads, groups, queries, keys, size, training=True):
    rng, ws, net = np.random.default_rng(0), workspace.Workspace(), core.Net("attention")
    lengths = {"q": (heads, queries), "k": (groups, keys), "v": (groups, keys), "dy": (heads, queries)}
    for name, sides in lengths.items():
        ws.feed(name, rng.standard_normal((batch, *sides, size), "f"))
    keep = np.arange(keys) < rng.integers(1, keys + 1, (batch, 1, 1, 1))
    ws.feed("keep", keep)
    ws.feed("identity", np.eye(size, dtype="f"))
    ws.feed("hide", np.where(keep, 0, -np.inf).astype("f"))
    y = spell(net, size, masks)
    results = [y]
    if training:
        gradients = net.AddGradientOperators({y: "dy"})
        results += [gradients[name] for name in "qkv"]
    net.AddExternalOutput(*results)
    with target.using(target.named(checked=True)):
        ws.create_net(net).run()
        return ws, [ws.fetch(name) for name in results], explain(ws, net.Name())


def by_hand(ws, masks):
    """The result and the gradients of q, k and v, in float64."""
    q, k, v, dy = (ws.fetch(name).astype("d") for name in ("q", "k", "v", "dy"))
    batch, groups, keys, size = k.shape
    k, v = (x.repeat(q.shape[1] // groups, axis=1) for x in (k, v))
    scores = q @ k.mT / np.sqrt(size) + (ws.fetch("hide") if "padding" in masks else 0)
    if "causal" in masks:
        scores += np.triu(np.full(scores.shape[2:], -np.inf), 1)
    weights = np.exp(scores) / np.exp(scores).sum(3, keepdims=True)
    y = weights @ v
    dproducts = weights * (dy @ v.mT - (dy * y).sum(3, keepdims=True)) / np.sqrt(size)
    dk, dv = (x.reshape(batch, groups, -1, keys, size).sum(2) for x in (dproducts.mT @ q, weights.mT @ dy))
    return y, dproducts @ k, dk, dv


FORMS = [
    (as_operator, "", 2),
    (as_operator, "causal", 2),
    (as_operator, "causal padding", 1),
    (in_pieces, "", 2),
    (in_pieces, "padding", 1),
]
"""With the number of heads that have keys, of two."""


@pytest.mark.parametrize(("spell", "masks", "groups"), FORMS)
@pytest.mark.parametrize("sizes", [(7, 5, 3), (131, 197, 20), (150, 523, 8)])
def test_phases_are_right_and_change_no_bit(spell, masks, groups, sizes, monkeypatch, set_threads):
    set_threads(3)
    ws, joined, stages = run(spell, masks, 2, 2, groups, *sizes)
    assert any("matmul in" in stage.detail for stage in stages)
    for got, expected in zip(joined, by_hand(ws, masks), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * abs(expected).max())
    set_threads(1)
    monkeypatch.setattr(pipeline, "join_phases", lambda stages, *_: stages)
    _, apart, _ = run(spell, masks, 2, 2, groups, *sizes)
    np.testing.assert_equal(joined, apart)


@pytest.mark.parametrize(("spell", "masks", "groups"), FORMS)
@pytest.mark.parametrize("training", [False, True])
def test_no_array_has_a_score_for_each_pair(spell, masks, groups, training):
    length = 1500
    _, _, stages = run(spell, masks, 1, 2, groups, length, length, 8, training)
    assert max(stage.memory for stage in stages) < length * length


@pytest.mark.parametrize(("spell", "masks", "groups"), FORMS)
def test_a_distant_backward_pass_computes_the_weights_again(spell, masks, groups):
    def with_layers(net, size, masks):
        y = spell(net, size, masks)
        for i in range(3):
            y = net.BatchMatMul([y, "identity"], f"layer {i}", broadcast=1)
        return y

    length = 600
    ws, results, stages = run(with_layers, masks, 1, 2, groups, length, length, 8)
    assert sum("phases" in stage.detail for stage in stages) > 1
    assert max(stage.memory for stage in stages) < length * length
    for got, expected in zip(results, by_hand(ws, masks), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * abs(expected).max())


def test_more_keys_than_one_run_of_a_sum():
    queries, keys = 100, 40_000
    ws, results, stages = run(as_operator, "", 1, 1, 1, queries, keys, 4)
    assert max(stage.memory for stage in stages) < queries * keys
    for got, expected in zip(results, by_hand(ws, ""), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * abs(expected).max())
