"""What a recurrent layer's gradient shares with its forward pass."""

import numpy as np
import pytest

from minifw import core
from minifw.workspace.explaining import explain


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_training_step_does_each_product_once(ws, kind, gates):
    steps, batch, features, hidden = 5, 3, 16, 8
    shapes = {"x": (steps, batch, features), "w": (1, gates * hidden, features), "r": (1, gates * hidden, hidden)}
    for name, shape in shapes.items():
        ws.feed(name, np.ones(shape, "f"))
    net = core.Net("train")
    gradients = net.AddGradientOperators([getattr(net, kind)(["x", "w", "r"], "y").AveragedLoss([], "loss")])
    for name in "wr":
        net.Sub([name, gradients[name]], name)
    ws.create_net(net).run()
    work = sum(stage.work for stage in explain(ws, net.Name()) if stage.algorithm == "DIRECT")
    # W has a product forward and one for its gradient. R has one more, to go back in time.
    assert work == 2 * steps * batch * gates * hidden * (2 * features + 3 * hidden)
