"""A decoder plans little for each new length of its key cache, and does not copy that for its checks."""

from unittest import mock

import numpy as np
import pytest

from minifw import core, workspace
from minifw.runtime.bound import BoundSegment
from minifw.workspace.explaining import explain

WIDTH = 8
LAYERS = 3
WEIGHTS = np.random.default_rng(0).standard_normal((LAYERS, 3, WIDTH, WIDTH), "f") / 3
SHAPE = (1, 1, -1, WIDTH)


def spelt_out(net, q, k, v, past, present):
    keys, values = (
        net.Concat([old, new], [y, f"{y}_sizes"], axis=2)[0] for old, new, y in zip(past, (k, v), present, strict=True)
    )
    weights = net.Softmax(net.Scale(net.BatchMatMul([q, keys], trans_b=1), scale=WIDTH**-0.5), axis=3)
    return net.BatchMatMul([weights, values])


def as_one_operator(net, q, k, v, past, present):
    return net.Attention([q, k, v, *past], [net.NextName(), *present], given=["past_key", "past_value"])[0]


def decoder(attend):
    init_net, net = core.Net("init"), core.Net("decoder")
    caches = [f"{kind}{layer}" for layer in range(LAYERS) for kind in "kv"]
    checked = [net.Alias(name, f"{name}_checked", required_shape=SHAPE) for name in caches]
    present = [f"{name}_new" for name in caches]
    x = "x"
    zeros = init_net.Const(np.zeros(WIDTH, "f"), "zeros")
    for layer, weights in enumerate(WEIGHTS):
        q, k, v = (net.FC([x, init_net.Const(w, f"w{layer}{i}"), zeros], axis=3) for i, w in enumerate(weights))
        own = slice(2 * layer, 2 * layer + 2)
        x = net.Tanh(attend(net, q, k, v, checked[own], present[own]))
    return workspace.Predictor(init_net, net, inputs=["x", *caches], outputs=[x, *present])


def by_numpy(x, *caches):
    present = []
    for weights, past_keys, past_values in zip(WEIGHTS, caches[::2], caches[1::2], strict=True):
        q, k, v = (x @ w.T for w in weights)
        keys, values = np.concatenate([past_keys, k], 2), np.concatenate([past_values, v], 2)
        scores = np.exp(q @ keys.mT / WIDTH**0.5)
        x = np.tanh(scores / scores.sum(3, keepdims=True) @ values)
        present += keys, values
    return x, *present


def first_inputs():
    return list(np.random.default_rng(1).standard_normal((1 + 2 * LAYERS, 1, 1, 1, WIDTH), "f"))


@pytest.mark.parametrize("attend", [spelt_out, as_one_operator])
def test_a_new_length_plans_one_attention_and_no_layer(attend, monkeypatch, tmp_path):
    monkeypatch.setenv("MINIFW_CACHE", str(tmp_path))
    model = decoder(attend)
    inputs = model.run(first_inputs())
    with mock.patch.object(BoundSegment, "_plan", autospec=True, side_effect=BoundSegment._plan) as plan:
        outputs = model.run(inputs)
    [planned] = (call.args[0].segment for call in plan.call_args_list)
    assert "FC" not in {call.definition.type for call in planned.calls}
    for y, expected in zip(outputs, by_numpy(*inputs), strict=True):
        np.testing.assert_allclose(y, expected, atol=1e-5)


def test_a_cache_is_checked_without_a_copy():
    model = decoder(spelt_out)
    ws, net = model.bind(inputs := first_inputs())
    assert ("Alias",) not in [stage.operators for stage in explain(ws, net.name)]
    with pytest.raises(RuntimeError, match=r"takes 'v2' in the shape .*; got \(1, 1, 1, 7\)"):
        model.run([*inputs[:-1], inputs[-1][..., 1:]])


def test_an_input_is_checked_before_a_side_effect():
    calls = []
    net = core.Net("guarded")
    checked = net.Alias("x", "checked", required_shape=[2])
    net.Python(lambda *_: calls.append(1))([], [])
    net.Negative(checked, "y")
    with pytest.raises(RuntimeError, match="in the shape"):
        workspace.Predictor(core.Net("init"), net).run(np.ones(3))
    assert not calls


def test_a_seed_gives_the_numbers_that_it_gives_in_a_workspace(ws):
    net = core.Net("seeded")
    checked = net.Alias("x", "checked")
    net.Unique("ids", "distinct")
    net.Add([checked, net.UniformFill([], "noise", shape=[2])], "y")
    net.set_rand_seed(1)
    inputs = {"x": np.zeros(2, "f"), "ids": np.arange(2)}
    [y] = workspace.Predictor(core.Net("init"), net, inputs=list(inputs), outputs=["y"]).run(inputs)
    workspace.blobs.update(inputs)
    ws.create_net(net).run()
    np.testing.assert_array_equal(y, ws.fetch("y"))
