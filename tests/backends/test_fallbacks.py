"""Only a declared refusal keeps a built-in operator on its definition, and the tests notice even that."""

import numpy as np
import pytest
from fallbacks import UnnamedFallback

from minifw import core, workspace
from minifw.ops import Operator
from minifw.ops.errors import OperatorError, Refusal
from minifw.ops.schema import REGISTRY
from minifw.planner.symbolic import Untraceable

X = np.float32([-1, 2])


class UsersNegative(Operator, abstract=True, inputs="X", outputs="Y"):
    def infer(self, x):
        return [x]


def break_tracing(monkeypatch, operator, problem):
    def forward(self, ctx, x):
        if not hasattr(ctx.xp, "argsort"):
            raise problem
        return [-x]

    monkeypatch.setattr(operator, "forward", forward)
    monkeypatch.setitem(REGISTRY, "Negative", operator)


def negate(device=None):
    net = core.Net("net")
    net.Negative("x", "y", device_option=device)
    workspace.FeedBlob("x", X, device)
    workspace.CreateNet(net)
    workspace.RunNet(net)
    assert workspace.FetchBlob("y").tolist() == [1, -2]
    return [(step.algorithm, step.detail) for step in workspace.Explain(net)]


@pytest.mark.parametrize(("problem", "message"), [(KeyError("slip"), "KeyError: 'slip'"), (Refusal("no"), "no")])
def test_any_other_exception_is_the_operators_error(ws, monkeypatch, problem, message):
    break_tracing(monkeypatch, REGISTRY["Negative"], problem)
    with pytest.raises(OperatorError, match=rf"^Negative\(x\) -> y: {message}\n"):
        negate()


def test_a_users_operator_falls_back_on_anything(ws, monkeypatch):
    break_tracing(monkeypatch, UsersNegative, TypeError("slip"))
    assert negate() == [("NUMPY", "slip")]


@pytest.mark.falls_back("on purpose")
def test_a_declared_refusal_falls_back(ws, monkeypatch):
    break_tracing(monkeypatch, REGISTRY["Negative"], Untraceable("on purpose"))
    assert negate() == [("NUMPY", "on purpose")]


def test_a_fallback_that_is_not_named_fails_the_test(ws, monkeypatch):
    break_tracing(monkeypatch, REGISTRY["Negative"], Untraceable("on purpose"))
    with pytest.raises(UnnamedFallback, match=r"Negative on float32 .* on purpose"):
        negate()


def test_so_does_one_on_a_gpu(ws, cuda, monkeypatch):
    monkeypatch.setattr("minifw.backends.cuda.step._stays_on_gpu", lambda node: False)
    with pytest.raises(UnnamedFallback, match="did not trace it"):
        negate(cuda)
