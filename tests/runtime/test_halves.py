"""A net that pauses between its forward and its backward pass, and what training keeps until then."""

import numpy as np
import pytest

from minifw import core, tuning
from minifw.backends.registry import backend_for
from minifw.ops.errors import OperatorError
from minifw.proto.declarations import declare_constants
from minifw.runtime.cutting import cut_into_segments
from minifw.runtime.halves import HalvedNet
from minifw.system.devices import CPU
from minifw.tensor_types import FLOAT32, TensorType

value = backend_for(CPU).adopt


def started(net, y, inputs, wanted):
    """The plan, its inputs, and the result of its first half."""
    count = len(net.Proto().op)
    net.ConstantFill(y, "dy", value=0.0)
    ops, gradients = core.GradientRegistry.GetBackwardPass(net.Proto().op[:count], {y: "dy"})
    net.Proto().op.extend(ops)
    halved = HalvedNet(net.Proto(), range(count, count + 1), [y], [str(gradients[x]) for x in wanted], inputs)
    scope = {name: value(x) for name, x in inputs.items()}
    halves, names = halved.plan(scope)
    values = [scope[name] for name in names]
    return halves, values, halves.start(values)


def test_the_second_half_needs_only_the_paused_arrays_and_the_inputs_that_it_names():
    rng = np.random.default_rng(0)
    x, w, dy = (rng.standard_normal(shape, "f") / 4 for shape in [(40, 16), (16, 24), (40, 24)])
    net = core.Net("layer")
    net.Add([net.MatMul(["x", "w"], "product"), "b"], "sum").Tanh([], "y")
    halves, values, ([y], paused) = started(net, "y", {"x": x, "w": w, "b": np.ones(24, "f")}, ["x", "w"])
    expected = np.tanh(x @ w + 1)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    y.fill(np.nan)
    moved = paused._replace(arrays=[array.copy() for array in paused.arrays])
    for array in paused.arrays:
        array.fill(255)
    dx, dw = halves.resume({i: values[i] for i in halves.read_later}, moved, [value(dy)])
    slopes = dy * (1 - expected**2)
    np.testing.assert_allclose(dx, slopes @ w.T, atol=1e-5)
    np.testing.assert_allclose(dw, x.T @ slopes, atol=1e-5)


def test_a_gradient_that_the_first_half_begins():
    net = core.Net("slice")
    net.Slice("x", "y", starts=[0, 1], ends=[-1, 3])
    halves, values, (_, paused) = started(net, "y", {"x": np.ones((2, 4), "f")}, ["x"])
    [dx] = halves.resume(dict(enumerate(values)), paused, [value(np.full((2, 2), 5, "f"))])
    assert dx.tolist() == [[0, 5, 5, 0]] * 2


def test_bad_data_is_refused_by_the_first_half():
    net = core.Net("lookup")
    net.Gather(["table", "ids"], "y", dense_gradient=1)
    with pytest.raises(OperatorError):
        started(net, "y", {"table": np.ones((3, 2), "f"), "ids": np.array([3])}, ["table"])


@pytest.mark.parametrize("activation", ["Gelu", "Swish"])
def test_of_an_activation_only_the_input_is_kept(activation):
    rows, width, depth = tuning.RECOMPUTED_ELEMENTS // 32, 32, 24
    net = core.Net("deep")
    inputs = {"x": np.ones((rows, width), "f")}
    y = "x"
    for i in range(depth):
        inputs[f"w{i}"] = np.eye(width, dtype="f")
        inputs[f"b{i}"] = np.zeros(width, "f")
        y = getattr(net, activation)(net.FC([y, f"w{i}", f"b{i}"], f"product{i}"), f"y{i}")
    _, _, (_, paused) = started(net, str(y), inputs, list(inputs)[1:])
    assert sum(array.nbytes for array in paused.arrays) < 1.5 * depth * inputs["x"].nbytes


def test_a_plan_does_not_depend_on_a_small_weight_whose_shape_a_gradient_reads():
    net = core.Net("scaling")
    row, _ = net.Reshape("w", ["row", "old_shape"], shape=[1, 3])
    net.AddGradientOperators([net.Mul(["x", row], "y")])
    declare_constants(net.Proto(), {"w": TensorType((3,), FLOAT32)})
    [segment] = cut_into_segments(net.Proto())
    assert "w" not in segment.shape_inputs
