"""Each check passes a right operator, and fails one that is wrong on purpose."""

import numpy as np
import pytest

from minifw import core, workspace
from minifw.backends.registry import backend_for
from minifw.backends.stage_info import StageInfo
from minifw.ops import Operator, TensorType
from minifw.ops.schema import REGISTRY
from minifw.proto.caffe2_pb2 import OperatorDef
from minifw.runtime import partition
from minifw.runtime.definitions import Definition, Interpreted
from minifw.system.devices import CPU as HOST
from minifw.testing import DeviceChecker, GradientChecker, NetGradientChecker
from minifw.testing import hypothesis_test_util as hu

kit, CPU = hu.HypothesisTestCase(), hu.cpu_do
X = np.array([[-1.5, -0.01, 0.0], [0.02, 0.7, 2.0]], np.float32)


class _Ramp(Operator, inputs="X", outputs="Y", in_place="X:Y"):
    """Relu, with the fault that `fault` names."""

    fault: str = ""

    def infer(self, x):
        return [TensorType((1,), x.dtype) if self.fault == "rule" else x]

    def forward(self, ctx, x):
        off = self.fault == "value" or (self.fault == "device" and ctx.definition.device_option.device_type != 0)
        return [ctx.xp.maximum(x, 0) + 0.05 * off]

    def gradient(self, g):
        return [] if self.fault == "no gradient" else [g.op("RampGradient", [g.outputs[0], g.dy()], [g.dx()])]


class _RampGradient(Operator, inputs="Y dY", outputs="dX", in_place="dY:dX"):
    fault: str = ""

    def infer(self, y, dy):
        return [TensorType((y.size,), y.dtype) if self.fault == "shape" else y]

    def forward(self, ctx, y, dy):
        dx = dy * (y > 0)
        faults = {"slope": dx * 1.03, "unmasked": dy, "nan": dx * np.nan, "shape": dx.reshape(-1)}
        return [faults.get(self.fault, dx)]


@pytest.fixture(autouse=True)
def ramp_operators(monkeypatch):
    monkeypatch.setitem(REGISTRY, "Ramp", _Ramp)
    monkeypatch.setitem(REGISTRY, "RampGradient", _RampGradient)


def ramp(fault="", output="Y", **keywords):
    return core.CreateOperator("Ramp", "X", output, fault=fault, **keywords)


def relu(x):
    return [np.maximum(x, 0)]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("output", ["Y", "X"])
def test_a_right_operator_passes_even_on_its_kink(output, dtype):
    op, x = ramp(output=output), X.astype(dtype)
    [y] = kit.assertReferenceChecks(
        CPU, op, [x], relu, output_to_grad=output, grad_reference=lambda dy, *_: [dy], ensure_outputs_are_inferred=True
    )
    np.testing.assert_array_equal(y, np.maximum(x, 0), strict=True)
    kit.assertDeviceChecks([CPU], op, [x], [0])
    kit.assertGradientChecks(CPU, op, [x], 0, [0], ensure_outputs_are_inferred=True)


@pytest.mark.parametrize(
    ("fault", "reference", "error", "message"),
    [
        ("value", relu, AssertionError, "'Y' by NUMPY on the CPU, against the reference"),
        ("rule", relu, RuntimeError, "but its shape rule"),
        ("", lambda x: [np.maximum(x, 0).ravel()], AssertionError, r"has the shape \(2, 3\), not \(6,\)"),
        ("", lambda x: [], AssertionError, "gave 0 arrays"),
        ("", lambda x: relu(x) * 2, AssertionError, "more arrays"),
        ("", lambda x: np.maximum(x, 0), RuntimeError, "must return a list"),
    ],
)
def test_the_reference_check_fails(fault, reference, error, message):
    with pytest.raises(error, match=message):
        kit.assertReferenceChecks(CPU, ramp(fault), [X], reference)


def test_tolerances_are_the_callers():
    kit.assertReferenceChecks(CPU, ramp("value"), [X], relu, atol=0.06)
    kit.assertGradientChecks(CPU, ramp("slope"), [X], 0, [0], threshold=0.03)


def test_integers_must_be_equal():
    with pytest.raises(AssertionError, match="not equal"):
        hu.assert_close(np.int32(10**9), 10**9 + 1, "it", 0.01, 0.01)


def test_the_gradient_reference_fails():
    with pytest.raises(AssertionError, match="the gradient of 'X' by NUMPY"):
        kit.assertReferenceChecks(CPU, ramp("slope"), [X], relu, output_to_grad="Y", grad_reference=lambda dy, *_: [dy])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("slope", r"wrong in 2 of 6 elements: at \(1, 1\) it is 0.721, but finite differences give 0.7"),
        ("unmasked", r"at \(0, 0\)"),
        ("nan", "it is nan"),
        ("shape", r"has the shape \(6,\)"),
        ("no gradient", "gets no gradient"),
    ],
)
def test_the_gradient_check_fails(fault, message):
    with pytest.raises(AssertionError, match=message):
        kit.assertGradientChecks(CPU, ramp(fault), [X], 0, [0])


def test_the_gradient_check_takes_given_operators():
    given = [core.CreateOperator("RampGradient", ["Y", "Y_grad"], "X_grad")]
    kit.assertGradientChecks(CPU, ramp("slope"), [X], 0, [0], grad_ops=given)


@pytest.mark.parametrize(("fault", "factor"), [("", 1), ("slope", 1.03)])
def test_gradient_checker_returns_the_gradient_of_half_the_squares(fault, factor):
    right, gradient, estimate = GradientChecker(0.001, 0.005).CheckSimple(ramp(fault), [X], 0, [0])
    assert right == (not fault)
    np.testing.assert_allclose(gradient, factor * np.maximum(X, 0), 1e-6)
    np.testing.assert_allclose(estimate, np.maximum(X, 0), 1e-6)


def test_the_device_check_fails_on_a_gpu_that_differs(cuda):
    assert DeviceChecker(0.01, [CPU, cuda]).CheckSimple(ramp(), [X], [0])
    assert not DeviceChecker(0.01, [CPU, cuda]).CheckSimple(ramp("device"), [X], [0])
    with pytest.raises(AssertionError, match="on GPU 0, against the definition"):
        kit.assertDeviceChecks([CPU, cuda], ramp("device"), [X], [0])


class _Sloppy(Interpreted):
    """A tuned kernel that is a tenth too large."""

    def run(self, inputs):
        return [self.backend.adopt(1.1 * y) for y in Definition(self.node)(np, [x.data for x in inputs])]

    def explain(self):
        return [StageInfo((self.node.call.definition.type,), (), "SLOPPY")]


@pytest.fixture
def sloppy(monkeypatch):
    """The CPU has one more algorithm, which takes operators whose `fault` is "kernel"."""
    cpu = backend_for(HOST)

    def choose(nodes, wanted, compiled=partition._compiled):
        if nodes[0].call.engines != ["SLOPPY"] or nodes[0].call.op.fault != "kernel":
            return compiled(nodes, wanted)
        return [partition.Wired(_Sloppy(node), node.reads, node.outputs) for node in nodes]

    monkeypatch.setattr(cpu, "algorithms", [*cpu.algorithms, "SLOPPY"])
    monkeypatch.setattr(partition, "_compiled", choose)


@pytest.mark.parametrize(
    "check",
    [
        lambda op: kit.assertDeviceChecks([CPU], op, [X], [0]),
        lambda op: kit.assertReferenceChecks(CPU, op, [X], relu),
        lambda op: kit.assertGradientChecks(CPU, op, [X], 0, [0]),
    ],
)
def test_every_check_finds_a_wrong_algorithm_on_a_single_device(check, sloppy):
    check(ramp())
    check(ramp("kernel", engine="NUMPY"))
    with pytest.raises(AssertionError, match="by SLOPPY on the CPU"):
        check(ramp("kernel"))


def test_the_algorithm_check_fails_when_an_engine_falls_back(sloppy):
    kit.assertAlgorithm(CPU, ramp("kernel", engine="SLOPPY"), [X], "SLOPPY")
    with pytest.raises(AssertionError, match="runs on other algorithms"):
        kit.assertAlgorithm(CPU, ramp(engine="SLOPPY"), [X], "SLOPPY")


def test_an_operator_without_a_shape_rule_is_not_inferred():
    op = core.CreatePythonOperator(lambda inputs, outputs: outputs[0].feed(np.maximum(inputs[0].data, 0)), ["X"], ["Y"])
    kit.assertReferenceChecks(CPU, op, [X], relu)
    with pytest.raises(AssertionError, match="not inferred"):
        kit.assertReferenceChecks(CPU, op, [X], relu, ensure_outputs_are_inferred=True)


def test_the_validation_check():
    def validate(X, Y):
        assert Y.min() == 0 and Y.shape == X.shape

    kit.assertValidationChecks(CPU, ramp(), [X], validate)
    with pytest.raises(AssertionError):
        kit.assertValidationChecks(
            CPU, ramp("value"), [X], lambda inputs, outputs: validate(*inputs, *outputs), as_kwargs=False
        )


def test_the_check_for_an_error():
    kit.assertRunOpRaises(CPU, OperatorDef(type="Ramp", input=["X"]), [X], regexp="takes the outputs")
    for op, regexp in ((ramp(), None), (ramp("rule"), "other words")):
        with pytest.raises(AssertionError):
            kit.assertRunOpRaises(CPU, op, [X], regexp=regexp)


def two_layers(fault):
    """A net whose weights are in the current workspace."""
    net = core.Net("layers")
    workspace.FeedBlob("W", X[::-1])
    workspace.FeedBlob("b", X[1, :2])
    net.Ramp(net.FC(["X", "W", "b"], "H"), "Y", fault=fault)
    return net


def test_net_gradient_checker():
    NetGradientChecker.Check(two_layers(""), ["Y"], {"X": X}, "W")
    with pytest.raises(AssertionError, match="the gradient of 'X'"):
        NetGradientChecker.Check(two_layers("unmasked"), ["Y"], {"X": X}, "X")


@pytest.mark.parametrize(("fault", "message"), [("value", "output 0 of net 1"), ("slope", "gradient of 'X' of net 1")])
def test_comparing_nets(fault, message):
    NetGradientChecker.CompareNets([two_layers(""), two_layers("")], [["Y"], ["Y"]], [0], ["X"], {"X": X})
    with pytest.raises(AssertionError, match=message):
        NetGradientChecker.CompareNets([two_layers(""), two_layers(fault)], [["Y"], ["Y"]], [0], ["X"], {"X": X})


def test_checking_a_net_on_devices(cuda):
    net, checker = two_layers("device"), DeviceChecker(0.01, [CPU, cuda])
    inputs = {"X": X, "W": X, "b": X[1, :2]}
    assert checker.CheckNet(net, inputs, ignore={"Y"})
    assert not checker.CheckNet(net, inputs)
