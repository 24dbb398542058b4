"""The policies that have no recordings, against values worked out by hand."""

import numpy as np
import pytest
from helpers.recordings import assert_matches, run

from minifw.core import CreateOperator, Net

WARMUPS = {"start_warmup_multiplier": 0.2, "constant_warmup_num_iter": 2, "linear_warmup_num_iter": 4}
STAGES = {
    "sub_policy_num_iters": [2, 3, 1],
    "sub_policy_0_policy": "linearWarmup",
    "sub_policy_0_num_iter": 4,
    "sub_policy_1_policy": "exp",
    "sub_policy_1_gamma": 0.5,
    "sub_policy_1_lr_scale": 8,
    "sub_policy_2_policy": "fixed",
}
RATES = [
    ("slope", {"num_iter_1": 2, "num_iter_2": 6, "multiplier_1": 1, "multiplier_2": 0.2}, {1: 1, 3: 0.8, 9: 0.2}),
    ("slope", {"num_iter_1": 2, "num_iter_2": 6, "multiplier_1": 0.2, "multiplier_2": 1}, {1: 0.2, 3: 0.4, 9: 1}),
    ("pieceWarmup", {"m1": 0.1, "n1": 2, "m2": 0.3, "n2": 4}, {1: 0.1, 2: 0.3, 4: 0.5}),
    ("poly", {"max_iter": 4, "power": 2}, {2: 0.25, 4: 0, 12: 0}),
    ("alter", {"active_period": 1, "inactive_period": 2, "active_first": 0}, {0: 0, 1: 0, 2: 1, 3: 0}),
    ("cyclical", {"stepsize": 2, "max_lr": 1.5, "decay": 0.5}, {0: 1, 1: 2, 2: 3, 3: 2, 4: 1, 6: 2}),
    ("cosine", {"period": 2, "t_mult": 2, "lr_shrink": 0.5}, {0: 0.5, 1: 0.3, 2: 0.25, 4: 0.15, 6: 0.125}),
    ("constantThenLinearWarmup", WARMUPS, {0: 0.2, 2: 0.2, 3: 0.4, 7: 1}),
    ("compositeCyclical", WARMUPS | {"cyclical_step_size": 2, "cyclical_max_lr": 1.5}, {3: 0.4, 6: 1, 8: 3}),
    ("compositeCosine", WARMUPS | {"cosine_period": 2}, {5: 0.8, 6: 0.5, 7: 0.3, 8: 0.495}),
    ("composite", STAGES, {1: 0.25, 2: 0.5, 3: 1, 5: 0.25, 6: 1, 99: 1}),
]


def rate(count, **arguments):
    return run([CreateOperator("LearningRate", "i", "lr", base_lr=-0.5, **arguments)], {"i": count}).fetch("lr")


@pytest.mark.parametrize(("policy", "arguments", "factors"), RATES)
def test_policy(policy, arguments, factors):
    for i, factor in factors.items():
        assert_matches(rate([i], policy=policy, **arguments), np.float32(-0.5 * factor), f"at {i}", 1e-6)


@pytest.mark.parametrize(("policy", "arguments", "factors"), RATES)
def test_policy_compiled(ws, policy, arguments, factors):
    net = Net("rate")
    net.LearningRate("i", "lr", base_lr=-0.5, policy=policy, **arguments)
    ws.feed("i", np.int64([0]))
    running = ws.create_net(net)
    for i, factor in factors.items():
        ws.feed("i", np.int64([i]))
        running.run()
        assert_matches(ws.fetch("lr"), np.float32(-0.5 * factor), f"at {i}", 1e-6)


@pytest.mark.parametrize("factor", [2, 3])
def test_each_growing_cycle_starts_on_its_first_iteration(factor):
    arguments = {"policy": "cosine", "period": 7, "t_mult": factor, "lr_shrink": 1, "min_lr": 0, "max_lr": 1}
    for cycle in range(1, 14):
        start = 7 * sum(factor**k for k in range(cycle))
        assert rate([start], **arguments) == -0.5
        assert rate([start - 1], **arguments) > -0.03


@pytest.mark.parametrize("dtype", ["i4", "u1", "i8"])
def test_any_integer_counter(dtype):
    assert rate(np.array([25], dtype), policy="step", stepsize=10, gamma=0.5) == -0.125


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy": "stepp"}, "did you mean 'step'"),
        ({"policy": "step", "gamma": 0.5}, "needs the argument 'stepsize'"),
        ({"policy": "step", "gamma": 0.5, "stepsize": 0}, "stepsize must be above 0"),
        ({"policy": "exp", "gamma": 1e30}, "no value at iteration 50"),
        ({"policy": "composite", "sub_policy_num_iters": [1]}, r"sub_policy_0_\*, argument 'policy' is required"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        rate([50], **arguments)


def test_an_iteration_that_float64_cannot_count_is_refused():
    arguments = {"policy": "alter", "active_period": 3, "inactive_period": 7}
    assert rate([2**53 - 1], **arguments) == -0.5  # which ends in 1
    with pytest.raises(RuntimeError, match=f"no value at iteration {2**63 - 1}"):
        rate([2**63 - 1], **arguments)
