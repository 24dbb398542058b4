"""An update of some rows costs those rows, and nobody can tell that it writes into its table."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

from minifw import core, model_helper, optimizer, tuning, workspace

BUILDERS = [
    optimizer.build_sgd,
    partial(optimizer.build_sgd, momentum=0.9),
    partial(optimizer.build_sgd, max_gradient_norm=1.0),
    optimizer.build_adagrad,
    optimizer.build_adam,
]


def embedding(build, cut=False):
    model = model_helper.ModelHelper("embedding")
    model.AddParameter("table")
    rows = model.net.Gather(["table", "indices"], "rows")
    loss = rows.Tanh([], "rows").Sqr([], "squares").SumElements([], "loss")
    if cut:
        model.net.Python(lambda *_: None)([loss], [])
    model.AddGradientOperators([loss])
    build(model, 0.1)
    if cut:
        model.net.Checkpoint(["optimizer_iteration", "table"], [], db="never", every=1000)
    return model


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize(("build", "dtype"), [*((build, "f4") for build in BUILDERS), (optimizer.build_sgd, "f2")])
def test_a_step_needs_no_second_copy_of_the_table(build, cut, dtype, ws):
    model, table = embedding(build, cut), np.ones((1 << 20, 16), dtype)
    scoring = core.Net("scoring")
    scoring.Gather(["table", "indices"], "looked_up").Sqr([], "squared").SumElements([], "score")
    scoring.Slice("table", "first_rows", starts=[0, 0], ends=[9, -1]).Sqr([], "first_squared")
    scoring.Shape("table", "shape").Negative([], "negative_shape")
    ws.feed("table", table), ws.feed("indices", [5, 9, 5])
    ws.run(model.param_init_net)
    nets = ws.create_net(scoring), ws.create_net(model.net)
    tracemalloc.start()
    try:
        for _ in range(3):
            for net in nets:
                net.run()
            squares, squared = ws.fetch("squares"), ws.fetch("squared")
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 2
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(squares, np.tanh(np.sqrt(squared)) ** 2, rtol=3e-3)
    assert np.flatnonzero((ws.fetch("table") != 1).any(axis=1)).tolist() == [5, 9]


def add_to_row_1(net, device=None):
    net.ScatterWeightedSum(["table", "one", "row", "step", "one"], "table", device_option=device)


@pytest.fixture
def table(ws, device, monkeypatch):
    monkeypatch.setattr(tuning, "SMALL_TABLE", 0)
    table = np.arange(12, dtype="f").reshape(6, 2)
    for name, value in {"table": table, "one": [1.0], "row": [1], "step": [[100.0, 200.0]], "zeros": [0.0] * 6}.items():
        ws.feed(name, value, device)
    return table


def stepped(table, steps):
    return table + np.outer(np.arange(6) == 1, [100, 200]) * steps


READERS = {
    "alias": (lambda net: net.Alias("table", "seen"), lambda x: x),
    "view": (lambda net: net.Reshape("table", ["seen", "old_shape"], shape=[12]), np.ravel),
    "part": (lambda net: net.Slice("table", "seen", starts=[0, 0], ends=[2, -1]), lambda x: x[:2]),
    "rows": (lambda net: net.Gather(["table", "row"], "seen"), lambda x: x[1:2]),
    "whole": (lambda net: net.Negative("table", "seen"), np.negative),
    "weights": (lambda net: net.FC(["step", "table", "zeros"], "seen"), lambda x: [[100, 200]] @ x.T),
}


@pytest.mark.parametrize("created", [False, True])
@pytest.mark.parametrize("where", ["before", "between", "after", "another net"])
@pytest.mark.parametrize("reader", READERS)
def test_what_read_the_table_keeps_what_it_saw(reader, where, created, table, device, ws):
    read, expected = READERS[reader]
    updates, other = core.Net("updates"), core.Net("other")
    for place in ("before", "between", "after", "another net"):
        if place == where:
            net = other if place == "another net" else updates
            read(net)
            net.SumElements("seen", "total")
        if place in ("before", "between"):
            add_to_row_1(updates)
    for net in (other, updates):
        net.Proto().device_option.CopyFrom(device)
    runs = [ws.create_net(net).run if created else partial(ws.run, net) for net in (other, updates)]
    for turn in range(6):
        for run in runs:
            run()
        steps = 2 * turn + {"between": 1, "after": 2}.get(where, 0)
        np.testing.assert_array_equal(ws.fetch("seen"), expected(stepped(table, steps)))
        np.testing.assert_array_equal(ws.fetch("table"), stepped(table, 2 * turn + 2))


def test_a_table_that_nothing_else_holds_stays_where_it_is(table, device, ws):
    add_to_row_1(net := core.Net("updates"), device)
    address = ws.blobs["table"].value.address
    ws.create_net(net).run()
    ws.run(net)
    assert ws.blobs["table"].value.address == address
    np.testing.assert_array_equal(ws.fetch("table"), stepped(table, 2))


def test_a_reader_that_waits_for_another_device_still_comes_before_the_update(cuda, ws):
    net = core.Net("devices")
    add_to_row_1(net)
    on_gpu = net.CopyCPUToGPU(net.Gather(["table", "row"], "seen"), "there", device_option=cuda)
    index = net.CopyGPUToCPU(net.Cast(on_gpu, "cast", to=2, device_option=cuda), "index", device_option=cuda)
    net.Gather(["other", index], "before")
    net.ScatterWeightedSum(["other", "one", "row", "step", "one"], "other")
    for name, value in {"one": [1.0], "row": [1], "step": [[1.0, 1.0]]}.items():
        ws.feed(name, value)
    for name in ("table", "other"):
        ws.feed(name, np.zeros((1 << 17, 2), "f"))
    ws.create_net(net).run()
    assert not ws.fetch("before").any()


def test_a_label_that_is_refused_after_the_update_takes_it_back(table, device, ws):
    net = core.Net("late")
    add_to_row_1(net, device)
    net.Python(lambda *_: None)([], [])
    net.SoftmaxWithLoss(["step", "label"], ["p", "loss"], device_option=device)
    ws.feed("label", [2], device)
    with pytest.raises(RuntimeError, match="got 2"):
        ws.create_net(net).run()
        ws.fetch("loss")
    np.testing.assert_array_equal(ws.fetch("table"), table)


def test_a_run_on_an_update_that_was_undone_gives_no_wrong_blob(table, device, ws):
    def nested(*_):
        inner.run()
        raise ValueError

    reading, updates = core.Net("reading"), core.Net("updates")
    reading.Negative("table", "negative").SumElements([], "total")
    reading.Proto().device_option.CopyFrom(device)
    add_to_row_1(updates, device)
    updates.Python(nested)([], [])
    inner = ws.create_net(reading)
    with pytest.raises(RuntimeError, match="ValueError"):
        ws.create_net(updates).run()
    with pytest.raises(RuntimeError, match="'negative' is lost"):
        ws.fetch("negative")


def test_many_large_parts_of_an_input_are_not_stored(ws):
    net = core.Net("parts")
    parts = [net.Slice("x", f"part{i}", starts=[i, 0], ends=[i + 20, -1]) for i in range(5)]
    net.Sum(parts, "y")
    ws.feed("x", np.ones((100, 8), "f"))
    ws.create_net(net).run()
    assert [x.name for x in ws.blobs["part0"].content.known()] == ["x"]


def test_a_predictor_keeps_its_weights():
    init_net, net = core.Net("init"), core.Net("predict")
    init_net.ConstantFill([], "table", shape=[1 << 21, 2], value=1.0)
    init_net.Const([1.0], "one"), init_net.Const([1], "row")
    add_to_row_1(net)
    net.Python(lambda *_: None)([], [])
    net.Gather(["table", "row"], "y")
    predictor = workspace.Predictor(init_net, net, inputs=["step"], outputs=["y"])
    assert [predictor.run([np.float32([[2, 3]])])[0].tolist() for _ in range(2)] == [[[3, 4]]] * 2
