"""Caffe2's If, While and Do, and the ways to build them."""

import numpy as np
import pytest
from helpers.recordings import WAYS, check_net, load_nets, run
from minifw.model_helper import ModelHelper

from minifw import brew, core, rnn_cell, workspace
from minifw.compat.python.net_builder import NetBuilder, ops
from minifw.modeling.recurrent import recurrent_net
from minifw.ops import OperatorError
from minifw.proto.caffe2_pb2 import NetDef

every_way = pytest.mark.parametrize("way", WAYS)
X = np.float32([0.5, -1.5])
W = np.float32([2, 3])


def model_of(*lines):
    model = ModelHelper("part")
    for kind, inputs, outputs, *arguments in lines:
        getattr(model.net, kind)(inputs.split(), outputs.split(), **dict(*arguments))
    return model


def results(net, names, way="once", device=None, **inputs):
    ws = run(net.Proto().op, inputs, way, device=device)
    return [ws.fetch(name).tolist() for name in names]


@every_way
@pytest.mark.parametrize("case", load_nets("control"), ids=lambda case: case.note)
def test_a_net_that_caffe2_stored(case, way, device):
    check_net(case, core.Net(case.net), way, device)


@every_way
@pytest.mark.parametrize(("condition", "expected"), [(True, [X * W, W, X]), (False, [X, [1, 1], [0, 0]])])
def test_an_output_that_a_branch_does_not_write_keeps_its_value_and_gradient(condition, expected, way):
    model = model_of(("Copy", "x", "y"))
    brew.cond(model, "c", ["y", "w"], model_of(("Mul", "y w", "y")))
    gradients = model.AddGradientOperators(["y"])
    found = results(model.net, ["y", gradients["x"], gradients["w"]], way, c=condition, x=X, w=W)
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize(("condition", "slope"), [(True, 2), (False, 3)])
def test_two_ifs_of_which_one_writes_a_new_blob(condition, slope):
    model = model_of(("Not", "c", "d"))
    brew.cond(model, "c", ["x", "y"], model_of(("Scale", "x", "y", {"scale": 2.0})))
    brew.cond(model, "d", ["x", "y"], model_of(("Scale", "x", "y", {"scale": 3.0})))
    gradients = model.AddGradientOperators(["y"])
    assert results(model.net, ["y", gradients["x"]], c=condition, x=X) == [(slope * X).tolist(), [slope] * 2]


def test_local_blobs_leave_the_workspace_alone():
    model = model_of()
    brew.cond(model, "c", ["x", "y"], model_of(("Negative", "x", "w"), ("Abs", "w", "y")))
    assert results(model.net, ["w", "y"], c=True, x=X, w=W) == [W.tolist(), abs(X).tolist()]
    with pytest.raises(ValueError, match="reads 'x', which is not among the blobs that it may use"):
        brew.cond(model, "c", ["y"], model_of(("Abs", "x", "y")))


def counting(body, *visible):
    model = model_of(("ConstantFill", "", "i", {"value": 0, "dtype": core.DataType.INT64}))
    test = model_of(("LT", "i count", "c"))
    body.net.Add(["i", body.net.Const(1)], "i")
    brew.loop(model, "c", ["i", "count", *visible], body, test)
    return model


@every_way
@pytest.mark.parametrize("count", [0, 1, 4])
def test_the_gradient_of_a_loop_that_works_in_place(count, way):
    model = counting(model_of(("Mul", "x w", "x")), "x", "w")
    gradients = model.AddGradientOperators(["x"])
    found = results(model.net, ["x", gradients["x"], gradients["w"]], way, x=X, w=W, count=np.int64(count))
    np.testing.assert_allclose(found, [X * W**count, W**count, count * X * W ** (count - 1.0)], rtol=1e-6)


def test_a_blob_that_the_first_round_makes_for_later_ones():
    body = model_of()
    first = body.net.EQ(["i", body.net.Const(0)])
    brew.cond(body, first, ["x", "total"], model_of(("Copy", "x", "total")), model_of(("Add", "total x", "total")))
    model = counting(body, "x", "total")
    gradients = model.AddGradientOperators(["total"])
    assert results(model.net, ["total", gradients["x"]], x=X, count=np.int64(3)) == [(3 * X).tolist(), [3, 3]]


@every_way
def test_the_gradient_sees_the_random_numbers_of_each_round(way):
    body = model_of()
    brew.cond(body, "yes", ["x"], model_of(("Dropout", "x", "x mask", {"ratio": 0.5, "is_test": 0})))
    model = counting(body, "x", "yes")
    gradients = model.AddGradientOperators(["x"])
    y, dx = results(model.net, ["x", gradients["x"]], way, x=np.ones(4000, "f"), yes=True, count=np.int64(3))
    assert y == dx and {*y} == {0, 8}
    assert y.count(8) == pytest.approx(500, abs=120)


def test_side_effects_happen_once_in_each_round(ws):
    seen = []
    body = model_of(("Scale", "x", "x", {"scale": 2.0}))
    body.net.Python(lambda inputs, outputs: seen.append(inputs[0].data[0]))(["x"], [])
    model = counting(body, "x")
    del body
    gradients = model.AddGradientOperators(["x"])
    assert results(model.net, [gradients["x"]], x=X, count=np.int64(3)) == [[8, 8]]
    assert seen == [1, 2, 4]


def test_a_gradient_does_not_repeat_a_side_effect():
    then = model_of()
    then.net.Python(lambda inputs, outputs: None, lambda inputs, outputs: None)(["x"], ["y"])
    brew.cond(model := model_of(), "c", ["x", "y"], then)
    with pytest.raises(OperatorError, match="would repeat the side effects of Python"):
        model.AddGradientOperators(["y"])


def test_a_loop_that_fails_changes_nothing(ws):
    model = counting(model_of(("Gather", "w i", "x")), "x", "w")
    with pytest.raises(OperatorError, match=r"Gather.* got 2"):
        run(model.net.Proto().op, {"x": X, "w": W, "count": np.int64(3)}, ws=ws)
    assert ws.fetch("x").tolist() == X.tolist()


def test_a_predictor_has_the_weights_that_a_branch_may_overwrite():
    init = model_of(("ConstantFill", "", "y", {"shape": [2], "value": 7.0}))
    brew.cond(model := model_of(), "c", ["x", "y"], model_of(("Abs", "x", "y")))
    predictor = workspace.Predictor(init.net, model.net, outputs=["y"])
    assert [predictor.run({"c": c, "x": X})[0].tolist() for c in (True, False)] == [[0.5, 1.5], [7, 7]]


def test_a_model_may_not_hide_a_file_in_a_branch(tmp_path):
    saving = model_of(("Save", "x", "", {"db": str(tmp_path / "file"), "db_type": "minidb", "absolute_path": 1}))
    brew.cond(model := model_of(), "c", ["x"], saving)
    with pytest.raises(OperatorError, match="a model may not read or write files"):
        workspace.Predictor(NetDef(), model.net, outputs=["x"])


@pytest.mark.parametrize("trains_within", [False, True])
def test_a_recurrent_layer_in_a_branch_gives_what_it_gives_outside(trains_within):
    def layer(trains):
        model = model_of()
        model.net.Copy(rnn_cell.LSTM(model, "x", None, ("h", "h"), 3, 2, scope="lstm")[0], "y")
        if trains:
            model.AddGradientOperators(["y"])
        return model

    plain = layer(True)
    rng = np.random.default_rng(0)
    shapes = {"x": (4, 2, 3), "h": (1, 2, 2), "lstm/i2h_w": (8, 3), "lstm/gates_t_w": (8, 2)}
    shapes |= {"lstm/i2h_b": 8, "lstm/gates_t_b": 8}
    inputs = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    brew.cond(model := model_of(), "c", [*inputs, "y", "x_grad"], layer(trains_within))
    if not trains_within:
        model.AddGradientOperators(["y"])
    found, expected = (results(each.net, ["y", "x_grad"], c=True, **inputs) for each in (model, plain))
    for x, reference in zip(found, expected, strict=True):
        np.testing.assert_allclose(x, reference, rtol=1e-12)


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_python_operators_write_to_its_input_is_stored_or_refused(in_loop):
    def written(outputs):
        body = model_of()
        body.net.Python(lambda inputs, _: inputs[0].data.fill(7))(["x"], outputs)
        if in_loop:
            model = counting(body, "x")
        else:
            brew.cond(model := model_of(), "c", ["x"], body)
        return results(model.net, ["x"], x=X, c=True, count=np.int64(1))

    assert written(["x"]) == [[7, 7]]
    with pytest.raises(OperatorError, match="writes to 'x' must also have it as an output"):
        written([])


def test_a_branch_must_name_what_it_loads():
    brew.cond(model := model_of(), "c", [], model_of(("Load", "", "", {"db": "file", "load_all": 1})))
    with pytest.raises(OperatorError, match="can use only its inputs and outputs"):
        results(model.net, [], c=True)


def test_a_do_sees_the_local_blobs_of_an_earlier_one_in_its_scope():
    net = core.Net("net")
    scope = net.CreateScope([], "scope")
    negate, add = model_of(("Negative", "a", "local")), model_of(("Add", "local local", "b"))
    net.Do(["x", scope], scope, net=negate.Proto(), inner_blobs=["a"], outer_blobs_idx=[0])
    net.Do(scope, ["y", scope], net=add.Proto(), inner_blobs=["b"], outer_blobs_idx=[0], reuse_workspace=True)
    gradients = net.AddGradientOperators(["y"])
    assert results(net, ["y", gradients["x"]], x=X) == [(-2 * X).tolist(), [-2, -2]]


def run_builder(builder, *blobs):
    workspace.RunPlan(core.Plan(core.to_execution_step(builder)))
    return [workspace.FetchBlob(blob).item() for blob in blobs]


def test_blocks_of_a_plan(ws):
    with NetBuilder() as builder:
        small, middle, large = (ops.Const(0) for _ in range(3))
        with ops.loop(6) as outer, ops.loop(outer.iter()) as inner:
            value = ops.Mul([outer.iter(), inner.iter()])
            with ops.If(ops.GE([value, ops.Const(10)])) as first:
                ops.Add([large, value], large)
            with first.Elif(ops.GE([value, ops.Const(4)])) as second:
                ops.Add([middle, value], middle)
            with second.Else():
                ops.Add([small, value], small)
        with ops.stop_guard() as stopped:
            ops.stop()
            ops.Const(-1, small)
        with ops.stop_guard() as finished:
            ops.stop_if(ops.Const(False))
    values = [i * j for i in range(6) for j in range(i)]
    totals = [sum(x for x in values if low <= x < high) for low, high in ((0, 4), (4, 10), (10, 99))]
    assert run_builder(builder, small, middle, large) == totals
    assert run_builder(builder, stopped.has_stopped(), finished.has_stopped()) == [True, False]


def test_blocks_of_one_net(ws):
    with NetBuilder() as builder:
        number, steps, one, two = ops.Const(6), ops.Const(0), ops.Const(1), ops.Const(2)
        with ops.WhileNet():
            with ops.Condition():
                ops.GT([number, one])
            half = ops.Div([number, two])
            with ops.IfNet(ops.EQ([ops.Mul([half, two]), number])):
                ops.Copy(half, number)
            with ops.Else():
                ops.Add([ops.Mul([number, ops.Const(3)]), one], number)
            with ops.IfNet(ops.Const(True)):
                ops.Add([steps, one], steps)
    assert run_builder(builder, steps) == [8]  # Collatz's 6, 3, 10, 5, 16, 8, 4, 2, 1
    assert not workspace.HasBlob(half)


@pytest.mark.parametrize(
    ("block", "message"), [("Else", "straight after an IfNet"), ("WhileNet", "needs a Condition"), ("loop", "a count")]
)
def test_an_incomplete_block_is_refused(block, message):
    with pytest.raises(RuntimeError, match=message), NetBuilder(), getattr(ops, block)():
        ops.Const(1)
    assert NetBuilder.current(required=False) is None


def branch_around(ops, inputs, output):
    """A net in which the operators are both nets of a Branch on c."""
    inner = NetDef(op=ops, external_input=inputs, external_output=[output])
    (net := core.Net("outer")).Branch(["c", *inputs], "result", then_net=inner, else_net=inner)
    return net


@pytest.mark.parametrize(("condition", "expected"), [(True, [X * W, W]), (False, [X, [1, 1]])])
def test_an_if_within_a_branch_declares_its_blobs_and_has_a_gradient(condition, expected):
    inner = model_of()
    inner.net.If("d", [], then_net=model_of(("Mul", "x w", "product"), ("Copy", "product", "x")).Proto())
    inner.net.If("d", [], then_net=model_of(("Abs", "product", "unused")).Proto())
    net = branch_around(inner.Proto().op, ["d", "x", "w"], "x")
    gradients = net.AddGradientOperators(["result"])
    np.testing.assert_allclose(results(net, ["result", gradients["x"]], c=True, d=condition, x=X, w=W), expected)


def running_sum(net, sequence, name, *more):
    """Of the rows of a sequence, from the blob zero. `more` are further operators, which may change the row."""
    step = core.Net(NetDef(name="step", op=more))
    step.Add([f"{name}_old", f"{name}_row" if not more else more[-1].output[0]], f"{name}_new")
    states = [(f"{name}_old", net.Copy("zero", f"{name}_first"))]
    return recurrent_net(net, step, [(f"{name}_row", sequence)], states, {f"{name}_old": f"{name}_new"}, scope=name)[1]


ROWS = np.float32([1, 2, 4]).reshape(3, 1, 1)
ZERO = np.zeros((1, 1, 1), "f")


def test_a_recurrence_on_a_blob_that_its_branch_overwrites_has_a_gradient():
    inner = model_of(("Scale", "x", "x", {"scale": 2.0}))
    total = running_sum(inner.net, "x", "sum")
    net = branch_around(inner.Proto().op, ["x", "zero"], str(total))
    gradients = net.AddGradientOperators(["result"])
    assert results(net, ["result", gradients["x"]], c=True, x=ROWS, zero=ZERO) == [[[[14]]], [[[2]]] * 3]


@every_way
@pytest.mark.falls_back("a loop over time within another")
def test_a_recurrence_within_a_step(way):
    inner = core.Net("inner")
    inner.Copy(running_sum(inner, inner.Mul(["factors", "outer_row"], "scaled"), "inner"), "term")
    total = running_sum(net := core.Net("net"), "x", "outer", *inner.Proto().op)
    assert results(net, [total], way, x=ROWS, factors=ROWS, zero=ZERO) == [[[[49]]]]


def test_recurrences_that_list_their_shared_blobs_in_another_order_share_no_plan(tmp_path, monkeypatch):
    """The step finds them by name."""
    monkeypatch.setenv("MINIFW_CACHE", str(tmp_path))
    inner = model_of(("Mul", "sum_row a", "product"), ("Sub", "product b", "term"))
    total = running_sum(net := core.Net("net"), "x", "sum", *inner.Proto().op)
    inputs = {"x": ROWS, "zero": ZERO, "a": ZERO + 10, "b": ZERO + 1}
    for order in ("ab", "ba"):
        net.Proto().op[-1].input[-2:] = list(order)
        assert workspace.Predictor(NetDef(), net, inputs=inputs, outputs=[total]).run(inputs)[0] == 67


@every_way
def test_a_step_with_an_fc_of_what_all_steps_share_has_a_gradient(way):
    inner = model_of(("FC", "context w b", "hint", {"axis": 2}), ("Mul", "sum_row hint", "term"))
    total = running_sum(net := core.Net("net"), "x", "sum", *inner.Proto().op)
    gradients = net.AddGradientOperators([total])
    inputs = {"x": ROWS, "zero": ZERO, "context": ZERO + 3, "w": np.float32([[5]]), "b": np.float32([1])}
    found = results(net, [total, *(gradients[name] for name in ("context", "w", "b"))], way, **inputs)
    assert [np.sum(y) for y in found] == [7 * 16, 7 * 5, 7 * 3, 7]
