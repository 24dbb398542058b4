"""What plans and prepared weights that are shared must not confuse, keep or wait for."""

import threading

import numpy as np
import pytest

from minifw import core, tuning
from minifw.backends.cpu import linking
from minifw.ops import OperatorError
from minifw.workspace import Predictor, Workspace


def test_a_first_run_that_is_still_linking_does_not_hold_up_the_planner(monkeypatch):
    net = core.Net("net")
    net.Relu("x", "y")
    (ws := Workspace()).feed("x", x := np.float32([-1, 2]))
    running = ws.create_net(net)
    is_linking, has_planned = threading.Event(), threading.Event()
    arenas_for, waits = linking.arenas_for, []

    def slowly(nbytes):
        arenas = arenas_for(nbytes)
        if threading.current_thread() is other and not waits:
            is_linking.set()
            waits.append(has_planned.wait(20))
        return arenas

    monkeypatch.setattr(linking, "arenas_for", slowly)
    (other := threading.Thread(target=running.run)).start()
    assert is_linking.wait(20)
    assert Predictor(b"", net).run(x)[0].tolist() == [0, 2]
    has_planned.set()
    other.join()
    assert waits == [True]


def test_a_weight_in_a_private_layout_comes_back_whole(monkeypatch):
    monkeypatch.setattr(tuning, "LARGE_WORK", 0)
    rng = np.random.default_rng(0)
    a, x = rng.standard_normal((200, 300), "f"), rng.standard_normal((1, 200), "f")
    init_net, net = core.Net("init"), core.Net("net")
    init_net.GivenTensorFill([], "a", shape=a.shape, values=a.ravel()).Transpose([], "t").Relu([], "w")
    init_net.ConstantFill([], "b", shape=[300])
    net.FC(["x", "w", "b"], "y")
    predictor = Predictor(init_net, net)
    assert predictor._weights["w"].form.strides
    np.testing.assert_allclose(predictor.run(x)[0], x @ np.maximum(a, 0), atol=1e-4)
    np.testing.assert_array_equal(predictor.bind(x)[0].fetch("w"), np.maximum(a.T, 0))


def test_a_refused_input_stays_writable():
    net = core.Net("net")
    table = net.GivenTensorFill([], "table", shape=[400], values=np.arange(400.0))
    net.Gather([table, net.Alias("x", "indices")], "y")
    x = np.array([1000])
    with pytest.raises(OperatorError, match="got 1000"):
        Predictor(b"", net).run(x)
    assert x.flags.writeable


def test_the_sign_of_a_zero_tells_settings_apart():
    net = core.Net("net")
    net.Range(["zero", "stop", "one"], "unused")
    net.Range([net.Div(["one", "zero"], "infinite").Clip([], "start", min=-2.0, max=2.0), "stop", "one"], "y")
    ws = Workspace()
    for name, number in {"zero": 0, "one": 1, "stop": 4}.items():
        ws.feed(name, np.float32(number))
    running = ws.create_net(net)
    for zero, start in [(0.0, 2), (-0.0, -2)]:
        ws.feed("zero", np.float32(zero))
        running.run()
        assert ws.fetch("y").tolist() == list(range(start, 4))
