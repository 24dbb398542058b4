"""Lookups and updates on a number of ids that changes: against plain loops, on bad data, and with no new plans."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from helpers import recordings
from helpers.gpu import GPUS, cupy_stand_in

from minifw import core, model_helper, optimizer, tuning, workspace
from minifw.backends.cpu.backend import CpuBackend
from minifw.codegen import compiler, target
from minifw.compiler.trace.primitives.ragged import SpreadBags, find_distinct
from minifw.proto.caffe2_pb2 import CUDA
from minifw.runtime.segment import Segment

ROWS = 50
Op = core.CreateOperator


def batch(rng, bags=9, longest=6, rows=ROWS):
    lengths = rng.integers(0, longest + 1, bags).astype("i4")
    lengths[0] += 1
    return {"indices": rng.integers(0, rows, lengths.sum()), "lengths": lengths}


def bag_numbers(lengths):
    return np.repeat(np.arange(len(lengths)), lengths)


def sums_by_loop(table, indices, lengths, weights=None):
    sums = np.zeros((len(lengths), *table.shape[1:]), "f")
    for k, bag in enumerate(bag_numbers(lengths)):
        sums[bag] += table[indices[k]].astype("f") * (1 if weights is None else weights[k])
    return sums


@contextmanager
def everything_on(device):
    def feed(ws, name, array, option=None, original=workspace.Workspace.feed):
        return original(ws, name, array, option or device)

    with core.DeviceScope(device), mock.patch.object(workspace.Workspace, "feed", feed):
        yield


@pytest.fixture
def anywhere(device):
    with everything_on(device):
        yield


@pytest.fixture(params=["host", "avx2", *GPUS])
def every_way(request, use_cupy):
    """With checked accesses, with narrower vectors, and on a GPU."""
    if request.param == "stand-in":
        use_cupy(cupy_stand_in)
    if request.param in ("stand-in", "real"):
        way = everything_on(core.DeviceOption(CUDA))
    elif target.runs_here(processor := target.named(request.param, checked=request.param == "host")):
        way = target.using(processor)
    else:
        pytest.skip(f"needs {request.param}")
    with way:
        yield


@pytest.mark.parametrize(("width", "dtype"), [(1, "f4"), (5, "f4"), (48, "f2"), (147, "f4")])
def test_weighted_sums_and_their_gradients(width, dtype, every_way, monkeypatch):
    monkeypatch.setattr(tuning, "NEAR_TABLE_BYTES", 1000)
    rng = np.random.default_rng(width)
    ids = batch(rng)
    table = rng.standard_normal((ROWS, width)).astype(dtype)
    weights = rng.standard_normal(len(ids["indices"]), "f")
    dy = rng.standard_normal((len(ids["lengths"]), width), "f")
    op = Op("SparseLengthsWeightedSum", ["table", "weights", *ids], "y", grad_on_weights=1)
    backward, _ = core.GradientRegistry.GetGradientForOp(op, ["dy"])
    ws = recordings.run([op, *backward], {"table": table, "weights": weights, "dy": dy, **ids}, "created")
    shares = dy[bag_numbers(ids["lengths"])]
    np.testing.assert_array_equal(ws.fetch("y"), sums_by_loop(table, weights=weights, **ids), strict=True)
    np.testing.assert_array_equal(ws.fetch("table_grad_values"), shares * weights[:, None])
    np.testing.assert_allclose(ws.fetch("weights_grad"), (shares * table[ids["indices"]]).sum(1), atol=1e-4)


@pytest.mark.parametrize("kind", ["SparseAdagrad", "RowWiseSparseAdagrad"])
@pytest.mark.parametrize("width", [1, 5, 147])
def test_steps_follow_each_other(kind, width, every_way):
    rng = np.random.default_rng(width)
    indices = rng.integers(-ROWS, ROWS, 80).astype("i4")
    table = rng.standard_normal((ROWS, width), "f")
    moment = rng.random((ROWS, width) if kind == "SparseAdagrad" else ROWS, "f")
    grad = rng.standard_normal((len(indices), width), "f")
    inputs = {"table": table, "moment": moment, "indices": indices, "grad": grad, "lr": np.float32([-0.1])}
    ws = recordings.run([Op(kind, list(inputs), ["table", "moment"])], inputs, "created")
    for index, g in zip(indices, grad, strict=True):
        moment[index] += g * g if moment.ndim == 2 else np.mean(g * g)
        table[index] -= 0.1 * g / (np.sqrt(moment[index]) + 1e-5)
    np.testing.assert_allclose(ws.fetch("table"), table, atol=1e-5)
    np.testing.assert_allclose(ws.fetch("moment"), moment, rtol=1e-5)


@pytest.mark.parametrize("kind", ["SparseUnsortedSegmentWeightedSum", "SparseSortedSegmentWeightedSum"])
def test_many_segments_run_on_the_kernel(kind, anywhere):
    rng = np.random.default_rng(0)
    table = rng.standard_normal((ROWS, 5), "f")
    indices = rng.integers(0, ROWS, 9000)
    weights = rng.standard_normal(9000, "f")
    ids = rng.integers(0, 14, 9000) if "Unsorted" in kind else np.sort(rng.integers(0, 14, 9000))
    inputs = {"table": table, "weights": weights, "indices": indices, "ids": ids}
    with mock.patch("minifw.ops.sparse.segments.reduce_bags.definition", side_effect=AssertionError):
        y = recordings.run([Op(kind, list(inputs), "y")], inputs).fetch("y")
    order = np.argsort(ids, kind="stable")
    np.testing.assert_array_equal(y, sums_by_loop(table, indices[order], np.bincount(ids), weights[order]))


@pytest.mark.parametrize("reduction", ["Mean", "WeightedSum"])
def test_unsorted_segments_spread_their_gradient_on_the_kernel(reduction, every_way):
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 40, 60).astype("i4")
    dy = rng.standard_normal((40, 147), "f")
    weights = rng.standard_normal(60, "f")
    inputs = {"dy": dy, "ids": ids} if reduction == "Mean" else {"weights": weights, "dy": dy, "ids": ids}
    ops = [Op(f"UnsortedSegment{reduction}Gradient", list(inputs), "dx")]
    with mock.patch.object(SpreadBags, "definition", side_effect=AssertionError):
        dx = recordings.run(ops, inputs, "created").fetch("dx")
    sizes = np.bincount(ids).astype("f")
    np.testing.assert_array_equal(dx, dy[ids] / sizes[ids, None] if reduction == "Mean" else dy[ids] * weights[:, None])
    for bad in (-1, 40):
        ids[7] = bad
        with pytest.raises(RuntimeError, match=f"segment_ids must be from 0 to 39; got {bad}"):
            recordings.run(ops, inputs, "created")


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "u8"])
@pytest.mark.parametrize("every_way", ["host", "avx2"], indirect=True)
def test_unique_sorts_integers_of_any_size(dtype, every_way, monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_RAGGED_ELEMENTS", 1)
    rng = np.random.default_rng(0)
    limits = np.iinfo(dtype)
    spread = rng.choice(rng.integers(limits.min, limits.max, 200, dtype), 300)
    for x in (spread, spread >> 5 << 5, np.array([limits.max, 0, limits.min, 0], dtype), np.ones(1, dtype)):
        with mock.patch.object(find_distinct, "definition", side_effect=AssertionError):
            ws = recordings.run([Op("Unique", "x", ["distinct", "remapping"])], {"x": x})
        distinct = np.array(sorted(set(x.tolist())), dtype)
        np.testing.assert_array_equal(ws.fetch("distinct"), distinct, strict=True)
        np.testing.assert_array_equal(ws.fetch("remapping"), distinct.searchsorted(x).astype("i4"), strict=True)


def embedding(ws, build=optimizer.build_sgd, rows=ROWS, width=8, after=lambda net: None):
    """A net that takes a step on the loss sum(y^2) / 2, and its table."""
    model = model_helper.ModelHelper("embedding")
    model.AddParameter("table")
    y = model.net.SparseLengthsSum(["table", "indices", "lengths"], "y")
    model.AddGradientOperators([y.Sqr([], "squares").SumElements([], "total").Scale([], "loss", scale=0.5)])
    build(model, 0.01)
    after(model.net)
    table = np.random.default_rng(0).standard_normal((rows, width), "f")
    ws.feed("table", table)
    ws.run(model.param_init_net)
    ws.create_blob("indices"), ws.create_blob("lengths")
    return ws.create_net(model.net), table


def feed(ws, arrays):
    for name, array in arrays.items():
        ws.feed(name, array)


def test_a_new_number_of_ids_needs_no_plan_no_code_and_no_copy_of_the_table(ws, anywhere):
    net, table = embedding(ws)
    rng = np.random.default_rng(1)

    def step(longest):
        feed(ws, ids := batch(rng, longest=longest))
        net.run()
        y = sums_by_loop(table, **ids)
        np.add.at(table, ids["indices"], np.float32(-0.01) * y[bag_numbers(ids["lengths"])])
        np.testing.assert_array_equal(ws.fetch("y"), y)

    step(3), step(3)
    address = ws.blobs["table"].value.address
    functions = len(compiler.addresses)
    with mock.patch.object(Segment, "make_plan", side_effect=AssertionError):
        for longest in (0, 1, 5, 20, 400):
            step(longest)
    assert (len(compiler.addresses), ws.blobs["table"].value.address) == (functions, address)
    np.testing.assert_array_equal(ws.fetch("table"), table)
    on_definitions = {stage.operators[0] for stage in workspace.Explain(net.name) if stage.algorithm == "NUMPY"}
    assert on_definitions <= {"Iter", "LearningRate"}  # the host's work, beside a GPU


def test_numbers_of_ids_that_share_a_kernel(ws, every_way):
    """From 17 to 32, in a step that first adds up the gradients of each row."""
    net = core.Net("step")
    net.SparseLengthsWeightedSum(["table", "weights", "indices", "lengths"], "y")
    net.SparseLengthsIndicesInGradientSumGradient(["y", "lengths", "indices"], "values")
    net.Unique("indices", ["rows", "slots"])
    net.UnsortedSegmentSum(["values", "slots"], "sums")
    net.ScatterWeightedSum(["table", "one", "rows", "sums", "rate"], "table")
    rng = np.random.default_rng(0)
    table = rng.standard_normal((ROWS, 1000), "f")
    feed(ws, {"table": table, "one": [1.0], "rate": [-0.125], "weights": [], "indices": [], "lengths": []})
    running = ws.create_net(net)
    for count in (17, 32, 20):
        ids = {"weights": rng.random(count, "f"), "indices": rng.integers(0, ROWS, count), "lengths": [5, count - 5]}
        feed(ws, ids)
        running.run()
        sums = np.zeros_like(table)
        np.add.at(sums, ids["indices"], sums_by_loop(table, **ids)[bag_numbers(ids["lengths"])])
        table -= sums / 8
        np.testing.assert_array_equal(ws.fetch("table"), table)
    ws.feed("weights", ids["weights"][1:])
    with pytest.raises(RuntimeError, match="weights must have an entry for each of the 20 ids; got 19"):
        running.run()


def test_the_layers_around_a_shared_table_are_compiled_once(ws):
    """The weights' number depends on data, two gradients are joined, and their norm is taken."""
    model = model_helper.ModelHelper("shared")
    model.AddParameter("table")
    net = model.net
    weighted = net.SparseLengthsWeightedSum(["table", net.LengthsToWeights("lengths"), "indices", "lengths"], "u")
    means = net.SparseLengthsMean(["table", "indices", "lengths"], "v")
    model.AddGradientOperators([net.Mul([weighted, means], "products").SumElements([], "loss")], skip=1)
    optimizer.build_adagrad(model, 0.1, max_gradient_norm=1.0)
    rng = np.random.default_rng(0)
    feed(ws, {"table": rng.standard_normal((ROWS, 4), "f"), **batch(rng)})
    ws.run(model.param_init_net)
    running = ws.create_net(net)
    running.run(), running.run()
    assert {stage.algorithm for stage in workspace.Explain(running.name) if "products" in stage.outputs} == {"FUSED"}
    with mock.patch.object(CpuBackend, "compile", side_effect=AssertionError):
        for longest in (2, 9, 30):
            feed(ws, batch(rng, longest=longest))
            running.run()


@pytest.mark.parametrize("kind", ["LengthsSum", "UnsortedSegmentSum"])
def test_a_gather_into_bags_needs_no_plan_for_a_new_number_of_ids(kind, ws, anywhere):
    rng = np.random.default_rng(0)
    net = core.Net("gathered")
    rows = net.Gather(["table", "indices"], "rows")
    if kind == "LengthsSum":
        net.LengthsSum([rows, "lengths"], "y")
    else:
        net.UnsortedSegmentSum([rows, net.LengthsToSegmentIds("lengths")], "y", num_segments=9)
    table = rng.standard_normal((ROWS, 4), "f")
    feed(ws, {"table": table, **batch(rng)})
    running = ws.create_net(net)
    running.run()
    feed(ws, ids := batch(rng, longest=20))
    with mock.patch.object(Segment, "make_plan", side_effect=AssertionError):
        running.run()
    np.testing.assert_array_equal(ws.fetch("y"), sums_by_loop(table, **ids))


def test_a_predictor_takes_any_number_of_ids(anywhere):
    rng = np.random.default_rng(0)
    init_net, net = core.Net("init"), core.Net("predict")
    init_net.Const(table := rng.standard_normal((ROWS, 4), "f"), "table")
    net.SparseLengthsSum(["table", "indices", "lengths"], "sums").Negative([], "y")
    predictor = workspace.Predictor(init_net, net, inputs=["indices", "lengths"], outputs=["y", "sums"])
    batches = [batch(rng, longest=longest) for longest in (3, 9, 0, 30)]
    results = [predictor.run(list(batches[0].values()))]
    with mock.patch.object(Segment, "graph", side_effect=AssertionError):
        results += [predictor.run(list(ids.values())) for ids in batches[1:]]
    for ids, (y, sums) in zip(batches, results, strict=True):
        np.testing.assert_array_equal(sums, sums_by_loop(table, **ids))
        np.testing.assert_array_equal(y, -sums)
    with pytest.raises(RuntimeError, match=f"got {ROWS}"):
        predictor.run([np.array([ROWS]), np.int32([1])])


@pytest.mark.parametrize("build", [optimizer.build_sgd, optimizer.build_adagrad])
def test_threads_do_not_change_a_bit(build, set_threads):
    tables = []
    for count in (1, 2, 3):
        set_threads(count)
        net, _ = embedding(ws := workspace.Workspace(), build, rows=500)
        feed(ws, batch(np.random.default_rng(1), bags=301, longest=60, rows=500))
        net.run()
        tables.append(ws.fetch("table").tobytes())
    assert len(set(tables)) == 1


BAD = [
    ([1, ROWS], [2], f"indices must be from 0 to {ROWS - 1}; got {ROWS}"),
    ([1, -1], [1, 1], "indices must be from 0 to .*; got -1"),
    ([1, 2], [1], "lengths must add up to 2, the number of ids; got 1"),
    ([1, 2], [2, 1], "lengths must add up to 2, the number of ids; got 3"),
    ([1, 2], [3, -1], "lengths must be from 0 to .*; got -1"),
    ([1, 2], [2**63 - 1, 2**63 - 1, 4], "lengths must be from 0"),
    ([[1, 2]], [2], "indices must be a vector"),
    ([1.0, 2.0], [2], "indices must have integer elements"),
]


def test_bad_ids_are_refused_and_change_nothing(ws, every_way):
    net, _ = embedding(ws)
    feed(ws, batch(np.random.default_rng(0)))
    net.run()
    table = ws.fetch("table")
    for indices, lengths, message in BAD:
        feed(ws, {"indices": indices, "lengths": lengths})
        with pytest.raises(RuntimeError, match=f"SparseLengthsSum.*{message}"):
            net.run()
    np.testing.assert_array_equal(ws.fetch("table"), table)


@pytest.mark.parametrize(
    ("kind", "ids", "arguments", "message"),
    [
        ("SortedSegmentSum", [0, 1, 0], {}, "must be sorted; got 0 after 1"),
        ("SortedSegmentSum", [0, 2, 2], {}, "leave out no number from 0 to 2"),
        ("SortedSegmentMean", [0, 0, 2**31 - 1], {}, "leave out no number"),
        ("UnsortedSegmentSum", [0, -1, 0], {}, "must be from 0 to .*; got -1"),
        ("UnsortedSegmentSum", [0, 2, 0], {"num_segments": 2}, "must be from 0 to 1; got 2"),
        ("UnsortedSegmentMean", [0, 1], {}, "an entry for each of the 3 rows; got 2"),
        ("LengthsTile", [2**31 - 1] * 3, {}, "must add up to at most"),
    ],
)
def test_bad_segments_are_refused(kind, ids, arguments, message, anywhere):
    with pytest.raises(RuntimeError, match=message):
        recordings.run([Op(kind, ["x", "ids"], "y", **arguments)], {"x": np.ones((3, 2), "f"), "ids": ids})


@pytest.mark.parametrize("build", [optimizer.build_sgd, optimizer.build_adam])
def test_a_failed_run_takes_back_every_step_of_a_row(build, ws, anywhere):
    ws.feed("label", [0])
    ws.feed("scores", [[1.0, 2.0]])
    net, _ = embedding(ws, build, after=lambda net: net.SoftmaxWithLoss(["scores", "label"], ["p", "late"]))
    feed(ws, batch(np.random.default_rng(0), longest=30))
    net.run()
    before = {name: ws.fetch(name) for name in ws.blobs if name.startswith("table")}
    ws.feed("label", [2])
    with pytest.raises(RuntimeError, match="got 2"):
        net.run()
    for name, array in before.items():
        np.testing.assert_array_equal(ws.fetch(name), array, name)


@pytest.mark.parametrize(("kind", "ids"), [("LengthsMax", [3]), ("SortedSegmentRangeMax", [0, 0, 0])])
@pytest.mark.parametrize("engine", ["", "NUMPY"])
def test_the_first_of_tied_maxima_gets_the_gradient(kind, ids, engine, anywhere):
    op = Op(kind, ["x", "ids"], "y", engine=engine)
    backward, _ = core.GradientRegistry.GetGradientForOp(op, ["dy"])
    inputs = {"x": [[1.0, 0.0], [1.0, 2.0], [0.0, 2.0]], "ids": ids, "dy": [[3.0, 4.0]]}
    assert recordings.run([op, *backward], inputs, "created").fetch("x_grad").tolist() == [[3, 0], [0, 4], [0, 0]]


def test_a_profile_describes_the_run_that_it_timed(ws):
    """The first step makes floats of a moment that starts as integers."""
    ones = np.ones((2, 3), "f")
    inputs = {"table": ones, "moment": np.zeros((2, 3), int), "indices": [0, 1], "grad": ones, "lr": [-0.1]}
    feed(ws, inputs | {"lengths": [2]})
    net = core.Net("step")
    net.SparseLengthsSum(["table", "indices", "lengths"], "y")
    net.SparseAdagrad(list(inputs), ["table", "moment"])
    running = ws.create_net(net)
    for algorithm in ("NUMPY", "FUSED"):
        running.run(stages := [])
        assert stages[-1].algorithm == algorithm


@pytest.mark.parametrize("way", recordings.WAYS)
@pytest.mark.parametrize("kind", ["LengthsSum", "LengthsMean", "UnsortedSegmentSum"])
def test_a_long_bag_keeps_its_digits(kind, way, anywhere):
    lengths = np.int32([3, 300_000, 1025])
    grouping = lengths if kind.startswith("Lengths") else np.repeat(np.int32([0, 1, 2]), lengths)
    inputs = {"x": np.full((lengths.sum(), 3), 0.1, "f"), "grouping": grouping}
    ws = recordings.run([core.CreateOperator(kind, list(inputs), "y")], inputs, way)
    expected = np.full(3, 0.1) if kind == "LengthsMean" else 0.1 * lengths
    np.testing.assert_allclose(ws.fetch("y"), np.tile(expected[:, None], 3), rtol=3e-7)
