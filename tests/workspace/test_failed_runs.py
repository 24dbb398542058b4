"""A run happens whole or not at all."""

import numpy as np
import pytest

from minifw import brew, core, model_helper, optimizer, tuning, workspace


@pytest.fixture(autouse=True)
def every_table_is_large(monkeypatch):
    monkeypatch.setattr(tuning, "SMALL_TABLE", 0)


LABELS, ROWS = np.int32([0, 1, 2, 0]), np.int32([3, 7, 7, 1])


class Trainer:
    """An embedding, batch norm and dropout, with a side effect before the loss if it is `cut`, and one at the end."""

    def __init__(self, build, cut):
        self.ws, self.failure = workspace.Workspace(), None
        optimizer.reset_optimizer_instance_count()
        model = model_helper.ModelHelper("trainer")
        for net in (model.net, model.param_init_net):
            net.Proto().device_option.random_seed = 5
        model.AddParameter(table := model.param_init_net.GaussianFill([], "table", shape=[50, 8]))
        x = brew.fc(model, model.net.Gather([table, "rows"], "embedded"), "hidden", 8, 16)
        x = brew.dropout(model, brew.spatial_bn(model, x, "normal", 16, is_test=False), "dropped", is_test=False)
        x = brew.fc(model, x, "scores", 16, 3)
        if cut:
            model.net.Python(lambda inputs, outputs: outputs[0].feed(inputs[0].data))(x, "seen")
        model.AddGradientOperators([model.net.SoftmaxWithLoss([x, "label"], ["softmax", "loss"])[1]])
        build(model, 0.1)
        model.net.Python(self.fail)([], [])
        self.ws.run(model.param_init_net)
        self.ws.feed("rows", ROWS), self.ws.feed("label", LABELS)
        self.net = self.ws.create_net(model.net)

    def fail(self, *_):
        if self.failure:
            raise self.failure

    def step(self, rows=ROWS, label=LABELS, failure=None):
        self.ws.feed("rows", rows), self.ws.feed("label", label)
        self.failure = failure
        self.net.run()

    def blobs(self):
        return {name: self.ws.fetch(name) for name in self.ws.names() if name not in ("rows", "label")}


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize("build", [optimizer.build_sgd, optimizer.build_adam])
@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ({"label": LABELS + 1}, RuntimeError),
        ({"rows": ROWS * 10}, RuntimeError),
        ({"failure": ValueError()}, RuntimeError),
        ({"failure": KeyboardInterrupt()}, KeyboardInterrupt),
    ],
)
def test_training_goes_on_as_if_a_failed_run_had_never_begun(fault, error, build, cut, tmp_path):
    steady, troubled = Trainer(build, cut), Trainer(build, cut)
    for _ in range(2):
        steady.step(), troubled.step()
        with pytest.raises(error):
            troubled.step(**fault)
        troubled.ws.run(core.CreateOperator("Save", troubled.ws.names(), [], db=str(tmp_path / "db"), absolute_path=1))
        np.testing.assert_equal(troubled.blobs(), steady.blobs())


def test_a_net_that_fails_at_its_first_run_leaves_no_blob(ws):
    net = core.Net("once")
    net.Python(lambda inputs, outputs: outputs[0].feed(inputs[0].data))(net.Negative("x", "a"), "b")
    net.Gather(["b", "i"], "y")
    ws.feed("x", [1.0]), ws.feed("i", [1])
    with pytest.raises(RuntimeError, match="Gather"):
        ws.run(net)
    assert ws.names() == ["i", "x"]


def test_a_bad_index_for_one_table_leaves_the_other(ws):
    net = core.Net("updates")
    for table in "ab":
        net.ScatterWeightedSum([table, "one", f"{table}_rows", "step", "one"], table)
        ws.feed(table, np.zeros((3, 2), "f"))
    ws.feed("a_rows", [1]), ws.feed("b_rows", [3]), ws.feed("one", [1.0]), ws.feed("step", [[5.0, 6.0]])
    with pytest.raises(RuntimeError, match="indices must be from -3 to 2; got 3"):
        ws.create_net(net).run()
    assert not ws.fetch("a").any()
