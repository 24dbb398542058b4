"""Each optimizer against its formula in float64, on the loss sum(w * w * x) whose gradient is 2 * w * x."""

from contextlib import nullcontext

import numpy as np
import pytest
from minifw.initializers import Initializer, ParameterTags
from minifw.model_helper import ModelHelper

from minifw import core, optimizer, workspace

pytestmark = pytest.mark.usefixtures("ws")
W = np.array([[1.0, -2.0], [0.5, 3.0], [-1.5, 0.25]])
X = np.array([[0.5, 1.0], [2.0, -0.25], [1.5, 1.0]])
RATE, STEPS = 0.1, 4


def add_weight(model, name="w"):
    return model.create_param(name, W.shape, Initializer("GivenTensorFill", values=W), ParameterTags.WEIGHT)


def quadratic(sparse=False):
    model = ModelHelper()
    w = add_weight(model)
    rows = model.Gather([w, "rows"]) if sparse else w
    model.AddGradientOperators([model.Mul([rows, rows]).Mul("x", "loss")])
    workspace.blobs.update(x=X.astype(np.float32), rows=[0, 1, 2])
    return model


def trained(model, name="w"):
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, STEPS)
    return workspace.FetchBlob(name)


def descend(step):
    w, state = W, [0, 0]
    for t in range(1, STEPS + 1):
        w = w - step(2 * w * X, state, t, w)
    return w


def momentum(g, state, *_):
    state[0] = 0.9 * state[0] + RATE * g
    return state[0]


def nesterov(g, state, *_):
    return 0.9 * momentum(g, state) + RATE * g


def adagrad(g, state, *_):
    state[0] = state[0] + g * g
    return RATE * g / (np.sqrt(state[0]) + 1e-4)


def adam(g, state, t, _):
    t += 1  # as in Caffe2, whose counter is 1 during the first step, and whose Adam adds 1 to it
    state[:] = 0.9 * state[0] + 0.1 * g, 0.999 * state[1] + 0.001 * g * g
    return RATE * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * state[0] / (np.sqrt(state[1]) + 1e-8)


def rms_prop(g, state, *_):
    state[0] = 0.9 * state[0] + 0.1 * g * g
    return RATE * g / np.sqrt(state[0] + 1e-5)


RULES = {
    "sgd": (optimizer.build_sgd, {}, lambda g, *_: RATE * g),
    "policy": (
        optimizer.build_sgd,
        {"policy": "step", "stepsize": 2, "gamma": 0.5},
        lambda g, _, t, w: RATE * g / 2 ** (t // 2),
    ),
    "clipped": (optimizer.build_sgd, {"max_gradient_norm": 5}, lambda g, *_: RATE * g * min(1, 5 / np.linalg.norm(g))),
    "momentum": (optimizer.build_sgd, {"momentum": 0.9, "nesterov": False}, momentum),
    "nesterov": (optimizer.build_sgd, {"momentum": 0.9}, nesterov),
    "adagrad": (optimizer.build_adagrad, {}, adagrad),
    "adam": (optimizer.build_adam, {}, adam),
    "rms_prop": (optimizer.build_rms_prop, {}, rms_prop),
}


@pytest.mark.parametrize(
    ("rule", "sparse"), [(r, s) for r in RULES for s in (False, True) if (r, s) != ("rms_prop", True)]
)
def test_rules(rule, sparse):
    build, options, step = RULES[rule]
    build(model := quadratic(sparse), RATE, **options)
    np.testing.assert_allclose(trained(model), descend(step), rtol=1e-4)


@pytest.mark.parametrize("placing", ["scope", "net"])
@pytest.mark.parametrize("rule", ["clipped", "nesterov", "adam"])
def test_rules_on_a_gpu(rule, placing, cuda):
    build, options, step = RULES[rule]
    with core.DeviceScope(cuda) if placing == "scope" else nullcontext():
        model = quadratic()
    build(model, RATE, **options)
    if placing == "net":
        model.RunAllOnGPU()
        workspace.FeedBlob("x", workspace.FetchBlob("x"), cuda)
    np.testing.assert_allclose(trained(model), descend(step), rtol=1e-4)


def test_weight_decay():
    optimizer.add_weight_decay(model := quadratic(), 0.5)
    optimizer.build_sgd(model, RATE)
    np.testing.assert_allclose(trained(model), descend(lambda g, _, t, w: RATE * (g + 0.5 * w)), rtol=1e-5)


def test_two_optimizers_count_each_step_once_and_name_their_state():
    model = ModelHelper()
    model.AddGradientOperators([model.Mul([add_weight(model, "u"), add_weight(model)], "loss")])
    optimizer.build_sgd(model, RATE, parameters=["u"])
    state = optimizer.build_adam(model, RATE, parameters=["w"]).get_auxiliary_parameters()
    assert state == (["w_first_moment", "w_second_moment"], ["optimizer_iteration"])
    assert trained(model, "optimizer_iteration") == [STEPS]
    assert all(stage.detail != "side effect" for stage in workspace.Explain(model.net))


def test_an_optimizer_needs_gradients():
    add_weight(model := ModelHelper())
    with pytest.raises(RuntimeError, match="call AddGradientOperators first"):
        optimizer.build_sgd(model, RATE)
    model.AddGradientOperators([model.Relu("x", "y")])
    with pytest.raises(ValueError, match="no parameter with a gradient"):
        optimizer.build_sgd(model, RATE)
