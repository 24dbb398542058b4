"""Taking and adding slices at indices, against plain loops."""

import numpy as np
import pytest
from helpers.recordings import run
from hypothesis import given
from hypothesis import strategies as st

from minifw import core
from minifw.codegen import target
from minifw.workspace import Predictor


@given(
    shape=st.lists(st.sampled_from([1, 2, 5, 17, 70]), min_size=1, max_size=3),
    count=st.sampled_from([1, 3, 16, 40]),
    near=st.booleans(),
    seed=st.integers(0, 99),
)
def test_gather_and_its_gradient(shape, count, near, seed):
    rng = np.random.default_rng(seed)
    x, axis = rng.standard_normal(shape, "f"), seed % len(shape)
    indices = rng.integers(-shape[axis], shape[axis], count)
    indices = np.sort(indices % shape[axis]) if near else indices
    dy, dx = rng.standard_normal(np.take(x, indices, axis).shape, "f"), np.zeros(shape)
    for k, index in enumerate(indices):
        np.moveaxis(dx, axis, 0)[index] += np.take(dy, k, axis)
    ops = [
        core.CreateOperator("Gather", ["x", "indices"], "y", axis=axis),
        core.CreateOperator("BatchGatherGradient", ["x", "indices", "dy"], "dx", axis=axis),
    ]
    with target.using(target.named(checked=True)):
        ws = run(ops, {"x": x, "indices": indices, "dy": dy}, "created")
    np.testing.assert_array_equal(ws.fetch("y"), np.take(x, indices, axis))
    np.testing.assert_allclose(ws.fetch("dx"), dx, atol=1e-5)


@pytest.mark.parametrize("shape", [(4,), (4, 20)])
@pytest.mark.parametrize("index", [4, -5, 2**40, -(2**63)])
@pytest.mark.parametrize("kind", ["Gather", "BatchGatherGradient"])
def test_an_index_out_of_range_is_refused_and_touches_nothing(kind, index, shape):
    inputs = {"x": np.ones(shape, "f"), "indices": np.array([0, index]), "dy": np.ones((2, *shape[1:]), "f")}
    op = core.CreateOperator(kind, list(inputs)[: 2 if kind == "Gather" else 3], "y", axis=0)
    with target.using(target.named(checked=True)), pytest.raises(RuntimeError, match=f"from -4 to 3; got {index}"):
        run([op], inputs, "created")


@pytest.mark.parametrize("seed", range(30))
def test_a_chain_of_reshapes_and_transposes(seed):
    rng = np.random.default_rng(seed)
    factors = [2, 2, 3, 4, 5]
    expected = x = np.arange(240, dtype="f")
    net = core.Net("chain")
    y = net.Negative("x", "negated")
    for i in range(4):
        shape = [int(part.prod()) for part in np.array_split(rng.permutation(factors), rng.integers(2, 6))]
        axes = rng.permutation(len(shape)).tolist()
        y = net.Reshape(y, [f"reshaped {i}", f"old {i}"], shape=shape)[0].Transpose([], f"turned {i}", axes=axes)
        expected = expected.reshape(shape).transpose(axes)
    net.AddExternalOutput(net.BatchMatMul([y, y], "y", trans_b=1))
    with target.using(target.named(checked=True)):
        [got] = Predictor(core.Net("init"), net, inputs=["x"]).run([x])
    np.testing.assert_array_equal(got, expected @ expected.mT)
